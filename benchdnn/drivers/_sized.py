"""A base for drivers whose problem string is a few sizes, each with a default."""

from collections.abc import Mapping
from typing import ClassVar

from benchdnn.driver import Problem
from benchdnn.options import UsageError, format_sizes, parse_sizes


class Sized(Problem[tuple[dict[str, int], str]]):
    defaults: ClassVar[Mapping[str, int | None]]
    """In the order of printing. None stands for a size that has to be given."""
    may_be_zero: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def parse(cls, text: str) -> tuple[dict[str, int], str]:
        given, name = parse_sizes(text, list(cls.defaults))
        sizes = {}
        for key, default in cls.defaults.items():
            if (size := given.get(key, default)) is None:
                raise UsageError(f"expected a problem with {key}, such as {key}64")
            if not size and key not in cls.may_be_zero:
                raise UsageError(f"{key}: expected at least 1, got 0")
            sizes[key] = size
        return sizes, name

    @property
    def sizes(self) -> dict[str, int]:
        """With the overrides, which are the options that are named like a size."""
        return {key: self.values.get(key) or size for key, size in self.shape[0].items()}

    @property
    def name(self) -> str:
        return self.shape[1]

    def desc(self) -> str:
        return format_sizes(self.sizes, self.name)

    def field(self, name: str) -> object:
        return self.sizes[name] if name in self.defaults else super().field(name)
