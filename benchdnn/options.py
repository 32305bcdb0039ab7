"""The lowest layer: options, and the parsers of values and problem strings that drivers share."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

MAX_DIGITS = 18  # fits 64 bits
_LARGEST_F32 = 3.4028234663852886e38


class UsageError(Exception):
    """A mistake in the arguments. The state machine adds its place, and the exit status is 2."""


def quoted(text: str) -> str:
    """A user's text for a message: on one line, and short."""
    escaped = repr(text)
    return escaped if len(escaped) <= 100 else f"{escaped[:60]}...{escaped[-30:]}"


def suggestion(word: str, choices: Iterable[str]) -> str:
    spellings = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(word[:80].lower(), spellings, n=1)
    return f" (did you mean {spellings[near[0]]}?)" if near else ""


def spell(value: object) -> str:
    """A value as the command line writes it."""
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value)


@dataclass(frozen=True)
class Option:
    """`--name=VALUE`. As a driver's option it also takes a comma list, which sweeps."""

    name: str
    default: str
    """As a user would write it. The empty text stands for None, and never reaches `parse`."""
    parse: Callable[[str], Any]
    """One value from its text, or `UsageError`. Values are compared and pickled."""
    help: str
    show: Callable[[Any], str] = spell
    """The inverse of `parse`. It is never given None."""
    printed: Literal["always", "changed", "never"] = "changed"
    """When a repro line has it. "never" suits an override that the problem string takes in."""
    accumulates: bool = False
    """Its value is a tuple, to which commas and repeats add. It does not sweep."""

    @cached_property
    def default_value(self) -> Any:
        return self.parse(self.default) if self.default else None

    def value(self, text: str) -> Any:
        return self.parse(text) if text else self.default_value

    def text(self, value: object) -> str:
        return "" if value is None else self.show(value)


def one_of(*choices: str, **aliases: str) -> Callable[[str], str]:
    """A parser of a word in any letter case. It returns the spelling in `choices`."""
    meanings = {word.lower(): word for word in choices}
    meanings |= {alias.lower(): word for alias, word in aliases.items()}

    def parse(text: str) -> str:
        if text.lower() in meanings:
            return meanings[text.lower()]
        near = suggestion(text, [*aliases, *choices])
        raise UsageError(f"expected one of {', '.join(choices)}; got {quoted(text)}{near}")

    return parse


_truth = one_of("true", "false", **{"1": "true", "0": "false"})


def boolean(text: str) -> bool:
    return _truth(text) == "true"


def integer(text: str, least: int = 0, most: int = 10**MAX_DIGITS - 1) -> int:
    if re.fullmatch(rf"[-+]?[0-9]{{1,{MAX_DIGITS}}}", text) and least <= int(text) <= most:
        return int(text)
    limit = f"to {most}" if most < 10**MAX_DIGITS - 1 else f"up, of at most {MAX_DIGITS} digits"
    raise UsageError(f"expected a whole number from {least} {limit}; got {quoted(text)}")


def real(text: str) -> float:
    is_decimal = re.fullmatch(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?", text)
    if is_decimal and abs(float(text)) <= _LARGEST_F32:
        return float(text)
    raise UsageError(f"expected a finite number; got {quoted(text)}")


def choice(name: str, choices: Sequence[str], help: str = "", **aliases: str) -> Option:
    """An option that takes one of some words. The first is the default."""
    listed = ", ".join(choices)
    parse = one_of(*choices, **aliases)
    return Option(name, choices[0], parse, f"{help}: {listed}" if help else listed)


def switch(name: str, default: bool, help: str) -> Option:
    return Option(name, spell(default), boolean, help)


def override(name: str) -> Option:
    """An option such as --mb: unless it is 0, it replaces that size of the problem string."""
    return Option(name, "0", integer, f"unless 0, replaces the problem's {name}", printed="never")


def parse_sizes(
    text: str, keys: Sequence[str], signed: Sequence[str] = ()
) -> tuple[dict[str, int], str]:
    """The sizes that a string like `mb2_ic16n"name"` gives, and its name.

    They come in any order, `_` is ignored, and the name takes the rest. Only those in `signed`
    may be negative.
    """
    key = re.compile("|".join(sorted(keys, key=len, reverse=True)), re.IGNORECASE | re.ASCII)
    sizes: dict[str, int] = {}
    rest = text
    while rest := rest.lstrip("_"):
        found = key.match(rest)
        number = found and re.match(r"-?[0-9]+", rest[found.end() :])
        if not found or not number:
            if rest[0] in "nN":
                return sizes, checked_name(rest[1:])
            word = re.split("[0-9_]", rest)[0]
            raise UsageError(
                f"expected one of {', '.join(keys)} with a number, or n with a name; "
                f"got {quoted(rest)}{'' if word in keys else suggestion(word, keys)}"
            )
        if (size := found[0].lower()) in sizes:
            raise UsageError(f"expected {size} once, got it twice")
        try:
            sizes[size] = integer(number[0], -(10**MAX_DIGITS) if size in signed else 0)
        except UsageError as error:
            raise UsageError(f"{size}: {error}") from None
        rest = rest[found.end() + number.end() :]
    return sizes, ""


def format_sizes(sizes: Mapping[str, int], name: str = "") -> str:
    """The inverse of `parse_sizes`."""
    return "".join(f"{key}{size}" for key, size in sizes.items()) + (name and f"n{name}")


def checked_name(name: str) -> str:
    """A problem's name, which must not be able to break a line of the output."""
    if re.search("[\0-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]", name):
        raise UsageError(f"expected a name of printable characters, got {quoted(name)}")
    return name
