"""What a step can reach besides its arguments, and whether running it changed any of that."""

import contextlib
import functools
import inspect
import itertools
import operator
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable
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

from pydnn.graph.tracing.refusal import is_library, place_of_function

# This runs on every call from PyTorch, so it must not wander through a data set.
_DEPTH, _WIDTH, _MOST_HOLDERS = 6, 64, 200
_ITERATORS = {type(iter([0])), type(iter((0,))), type(iter(range(0)))}
_ATOMS = {int, float, bool, str, bytes, type(None)}

Reader = Callable[[Any], list[Any]]
"""From an object, all that it holds now."""


def _of_cell(cell: CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


def _of_collection(items: Any) -> list[Any]:
    """A long one is known by its length alone."""
    if len(items) > _WIDTH:
        return [len(items)]
    return [*items.values()] if isinstance(items, dict) else [*items]


def _of_object(instance: object) -> list[Any]:
    return [*vars(instance).values()]


@functools.lru_cache(1024)
def _global_names(code: CodeType) -> tuple[str, ...]:
    inner = (_global_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return tuple(set(code.co_names).union(*inner))


def _of_function(function: FunctionType) -> list[Any]:
    held = [value for cell in function.__closure__ or () for value in _of_cell(cell)]
    if not is_library(function.__module__):
        names = function.__globals__
        held += [names[name] for name in _global_names(function.__code__) if name in names]
        held += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return held


@functools.lru_cache(1024)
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
        return lambda instance: _of_object(instance) + methods
    return None


def _state_of(generator: Any) -> Any:
    return generator.getstate() if isinstance(generator, random.Random) else generator.state


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return all(map(_is_same, a.values(), b.values()))
    return bool(a.tobytes() == b.tobytes() if isinstance(a, np.ndarray) else a == b)


class Closure:
    """A snapshot of the variables, collections and random generators that a function reaches."""

    def __init__(
        self, function: Callable[..., object], readers: Callable[[type], Reader | None] = reader_of
    ) -> None:
        self._function, self._readers = function, readers
        self._held: list[tuple[Reader, object, list[Any]]] = []
        generators: list[Any] = [random._inst, np.random.get_bit_generator()]  # type: ignore[attr-defined]
        level: Iterable[object] = [function]
        seen = set()
        for _ in range(_DEPTH):
            found = []
            for each in level:
                kind: type = type(each)
                if kind in _ATOMS or id(each) in seen:
                    continue
                seen.add(id(each))
                if (bits := _generator_of(kind)) is not None:
                    generators.append(bits(each))
                elif len(self._held) < _MOST_HOLDERS and (read := readers(kind)) is not None:
                    self._held.append((read, each, contents := read(each)))
                    found += contents
            level = found
        self._states = [(generator, _state_of(generator)) for generator in generators]

    def has_changed(self) -> bool:
        for read, holder, before in self._held:
            now = read(holder)
            if len(now) != len(before) or not (
                all(map(operator.is_, now, before)) or all(map(_is_equal_atom, now, before))
            ):
                return True
        return False

    def has_drawn(self) -> bool:
        return not all(_is_same(_state_of(each), state) for each, state in self._states)

    def undo_draws(self) -> None:
        for generator, state in self._states:
            if isinstance(generator, random.Random):
                generator.setstate(state)
            else:
                generator.state = state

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


@functools.lru_cache(1024)
def _generator_of(kind: type) -> Callable[[Any], Any] | None:
    """How to get at the thing with the state, for a kind of random generator."""
    if issubclass(kind, np.random.Generator):
        return operator.attrgetter("bit_generator")
    if issubclass(kind, np.random.RandomState):
        return operator.attrgetter("_bit_generator")
    has_state = issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom)
    return (lambda each: each) if has_state or issubclass(kind, np.random.BitGenerator) else None
