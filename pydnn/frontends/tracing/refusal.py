"""The error for a step that cannot be compiled, and the search for the user's line."""

import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FrameType
from typing import Any

from pydnn.core.errors import InvalidArguments, Unimplemented

MOST_OPERATIONS = 2000
"""In one step. The time to compile grows faster than their number."""

ADVICE = "write it with the functions that a step may use, which docs/cells.md lists"

_LIBRARIES = sys.stdlib_module_names | {"numpy", "scipy", "torch", "pydnn", "pytest", "_pytest"}


class Refusal(InvalidArguments, Unimplemented):
    """Whether such a step is wrong, or only beyond the compiler, is for its author to say."""

    def __init__(self, cause: str, place: str | None = None) -> None:
        super().__init__(f"{place}: {cause}" if place else cause)
        self.cause, self.place = cause, place


def mixing(what: str, advice: str = "work along the other axes") -> Refusal:
    return Refusal(f"{what} would mix the rows of the batch, which must stay apart; {advice}")


def too_large() -> Refusal:
    return Refusal(
        f"the step has more than {MOST_OPERATIONS:,} operations; "
        "replace Python loops by operations on whole arrays, or divide it into several scans"
    )


def meant(
    spelling: str, meaning: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    """The meaning's result. Its signature has only the arguments that can be compiled."""
    try:
        return meaning(*args, **options)
    except TypeError:
        taken = inspect.signature(meaning).parameters
        given = ", ".join(f"{name}=" for name in options if name not in taken) or "these arguments"
        raise Refusal(f"{spelling} with {given} cannot be compiled; {ADVICE}") from None


@functools.lru_cache(1024)
def is_library(module: str | None) -> bool:
    return module is not None and module.partition(".")[0] in _LIBRARIES


def _first_of_user(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    places = (
        f"{frame.f_code.co_filename}:{line}"
        for frame, line in frames
        if not is_library(frame.f_globals.get("__name__"))
    )
    return next(places, None)


def current_place() -> str | None:
    """The user's file and line that are running."""
    return _first_of_user(traceback.walk_stack(inspect.currentframe()))


def unwrapped(function: Callable[..., object]) -> Callable[..., object]:
    while hasattr(function, "__wrapped__") or isinstance(function, functools.partial):
        function = (
            function.func if isinstance(function, functools.partial) else inspect.unwrap(function)
        )
    return function


def place_of_function(function: Callable[..., object]) -> str:
    function = unwrapped(function)
    for each in (function, getattr(function, "forward", None), type(function).__call__):
        if code := getattr(each, "__code__", None):
            return f"{code.co_filename}:{code.co_firstlineno}"
    return repr(function)


def place_of_error(error: Exception) -> str | None:
    return _first_of_user(reversed([*traceback.walk_tb(error.__traceback__)]))


def located(error: Exception, step: Callable[..., object]) -> Refusal:
    """An error from tracing, at the user's innermost line, or else where the step starts."""
    if isinstance(error, Refusal) and error.place:
        return error
    return Refusal(str(error), place_of_error(error) or place_of_function(step))
