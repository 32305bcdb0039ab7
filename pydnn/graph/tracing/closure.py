"""What a step can reach besides its arguments, and whether running it changed any of that."""

import contextlib
import dis
import functools
import inspect
import itertools
import operator
import sys
from collections import deque
from collections.abc import Callable
from types import (
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    GeneratorType,
    MethodType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from pydnn.graph.tracing.generators import Mark, global_generators, is_generator
from pydnn.graph.tracing.refusal import is_library, place_of_function

# This runs on every call from PyTorch, so it must not wander through a data set.
_DEPTH, _WIDTH, _MOST_HOLDERS = 6, 64, 200
_ITERATORS = {type(iter([0])), type(iter((0,))), type(iter(range(0)))}
_MOST_KINDS = 1024
_ATOMS = {int, float, bool, str, bytes, type(None)}

Reader = Callable[[Any], list[Any]]
"""From an object, all that it holds now."""


def _of_cell(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _of_collection(items: Any) -> list[Any]:
    """A long one is known by its length alone."""
    if len(items) > _WIDTH:
        return [len(items)]
    return [*items.values()] if isinstance(items, dict) else [*items]


@functools.lru_cache(1024)
def _global_names(code: CodeType) -> tuple[str, ...]:
    own = (each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL"))
    inner = (_global_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return tuple(set(own).union(*inner))


def _of_function(function: FunctionType) -> list[Any]:
    held = [*map(_of_cell, function.__closure__ or ())]
    if not is_library(function.__module__):
        held += map(function.__globals__.get, _global_names(function.__code__))
        held += function.__defaults__ or ()
        held += (function.__kwdefaults__ or {}).values()
    return held


def reader_of(kind: type) -> Reader | None:
    """None for what is not looked into, such as the objects of libraries."""
    if issubclass(kind, list | tuple | dict | set | deque):
        return _of_collection
    if kind is np.ndarray:
        return lambda array: [array.tobytes()] if array.size <= _WIDTH else []
    if kind is GeneratorType:
        return lambda generator: [*inspect.getgeneratorlocals(generator).values()]
    if kind is itertools.count:
        return lambda counter: [repr(counter)]
    if kind in _ITERATORS:
        return lambda iterator: [operator.length_hint(iterator)]
    if kind is FunctionType:
        return _of_function
    if kind is MethodType:
        return lambda method: [method.__func__, method.__self__]
    if kind is functools.partial:
        return lambda partial: [partial.func, *partial.args, *partial.keywords.values()]
    if kind is SimpleNamespace or (kind.__dictoffset__ and not is_library(kind.__module__)):
        methods = [each for each in vars(kind).values() if isinstance(each, FunctionType)]
        # A method without globals or a closure reaches only the instance.
        methods = [each for each in methods if _of_function(each)]
        return lambda instance: [*vars(instance).values(), *methods]
    return None


class Readers(dict[type, Reader | None]):
    """`reader_of`, or another such function, remembered for each kind."""

    def __init__(self, function: Callable[[type], Reader | None]) -> None:
        self._function = function

    def __missing__(self, kind: type) -> Reader | None:
        if len(self) >= _MOST_KINDS:
            self.clear()
        reader = self[kind] = _of_generator if is_generator(kind) else self._function(kind)
        return reader


def _of_generator(generator: object) -> list[Any]:
    return []


_READERS = Readers(reader_of)


class Closure:
    """A snapshot of the variables, collections and random generators that a function reaches."""

    def __init__(self, function: Callable[..., object], readers: Readers = _READERS) -> None:
        self._function, self._readers = function, readers
        held: dict[int, tuple[Reader, object, list[Any]]] = {}
        level: list[object] = [function]
        for _ in range(_DEPTH):
            found = []
            for each in level:
                if (read := readers[type(each)]) and id(each) not in held:
                    held[id(each)] = read, each, (contents := read(each))
                    found += contents
                    if len(held) >= _MOST_HOLDERS:
                        break
            level = found if len(held) < _MOST_HOLDERS else []
        self._held = held.values()
        generators = [each for read, each, _ in self._held if read is _of_generator]
        self._marks = [*map(Mark, global_generators() + generators)]

    def has_changed(self) -> bool:
        for read, holder, before in self._held:
            now = read(holder)
            if len(now) != len(before) or not (
                all(map(operator.is_, now, before)) or all(map(_is_equal_atom, now, before))
            ):
                return True
        return False

    def has_drawn(self) -> bool:
        return any(map(Mark.has_moved, self._marks))

    def undo_draws(self) -> None:
        for mark in self._marks:
            mark.restore()

    def place_of(self, is_found: Callable[["Closure"], bool], run: Callable[[], object]) -> str:
        """Run the function once more, line by line, to see where a change or a draw happens."""
        fresh = Closure(self._function, self._readers)
        lines: list[str] = []
        found: list[str] = []

        def follow(frame: FrameType, event: str, _: object) -> Any:
            if found or is_library(frame.f_globals.get("__name__")):
                return None
            if lines and is_found(fresh):
                found.append(lines[-1])
            if event == "call":
                lines.append("")
            lines[-1] = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            if event == "return":
                lines.pop()
            return follow

        debugger = sys.gettrace()
        sys.settrace(follow)
        try:
            with contextlib.suppress(Exception):
                run()
        finally:
            sys.settrace(debugger)
        return found[0] if found else place_of_function(self._function)


def _is_equal_atom(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and type(a) in _ATOMS and a == b)
