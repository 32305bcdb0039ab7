"""Checks that turn what a user passed into a plain value, or into an error that names it."""

import contextlib
import difflib
import enum
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from pydnn.core.errors import InvalidArguments

_LARGEST_F32 = float(np.finfo(np.float32).max)


class Choice(enum.StrEnum):
    """One of a fixed set of words. The plain strings work wherever a member does."""

    @classmethod
    def parse(cls, name: str, value: object) -> Self:
        try:
            return cls(value)  # type: ignore[arg-type]
        except ValueError:
            raise unknown(name, value, cls) from None

    def __repr__(self) -> str:
        return repr(self.value)


def unknown(name: str, value: object, choices: Iterable[str]) -> InvalidArguments:
    """The error for a word that is not among `choices`."""
    words = [str(choice) for choice in choices]
    near = difflib.get_close_matches(str(value).lower(), words, n=1)
    hint = f" (did you mean {near[0]!r}?)" if near else ""
    return InvalidArguments(f"{name}: expected one of {', '.join(words)}; got {value!r}{hint}")


def integer(name: str, value: object, least: int = 0) -> int:
    if type(value) is int and value >= least:
        return value
    if isinstance(value, int | np.integer) and not isinstance(value, bool) and value >= least:
        return int(value)
    raise InvalidArguments(f"{name}: expected an integer of at least {least}, got {value!r}")


def real(name: str, value: object) -> float:
    """A number that is finite in f32, where the kernels will hold it."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):
            if abs(number := float(value)) <= _LARGEST_F32:
                return number
    raise InvalidArguments(f"{name}: expected a finite number, got {value!r}")


def positive(name: str, value: object) -> float:
    if np.float32(number := real(name, value)) > 0:
        return number
    raise InvalidArguments(f"{name}: expected a positive number, got {value!r}")


def flag(name: str, value: object) -> bool:
    if isinstance(value, int | np.bool_ | np.integer) and value in (0, 1):
        return bool(value)
    raise InvalidArguments(f"{name}: expected True or False, got {value!r}")


def mapping(name: str, value: object) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise InvalidArguments(f"{name}: expected a dict, got {type(value).__name__}")
    return value


def sequence(name: str, value: object) -> tuple[object, ...]:
    if isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim):
        return tuple(value)
    raise InvalidArguments(f"{name}: expected a sequence, got {value!r}")
