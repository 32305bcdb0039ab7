"""A part of a model that runs as one native program, and the short way from inputs to that."""

import functools
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pydnn.codegen.program import Timing
from pydnn.codegen.runtime.loader import Program
from pydnn.codegen.runtime.runner import Runner
from pydnn.codegen.runtime.threads import allowed_threads
from pydnn.core.dtypes import Array
from pydnn.core.recent import Recent
from pydnn.frontends.onnx.model import Interrupted
from pydnn.onnx.engines import Engines, Evaluation, NativeEngine
from pydnn.onnx.parts import Adaptation, Subgraph, kinds_and_numbers
from pydnn.onnx.store import ModelStore

Values: TypeAlias = Sequence[Any]
"""Arrays. A sequence is a list of them, and an absent optional is None."""
OnValues: TypeAlias = Callable[[Values], list[Any]]

_MOST_CALLS = 64
_KIND = attrgetter("__class__", "shape", "dtype")
_NO_TENSOR = np.empty(0, object)


def unchecked(values: Values) -> None:
    pass


class Native(NamedTuple):
    """A program that takes a part's values as they are."""

    program: Program
    taken: tuple[int, ...]
    deciding: tuple[int, ...]
    threads: int
    """The most that the model may use."""
    for_block: Callable[[int], Program]


class KnownCall(NamedTuple):
    """For inputs like some that have passed the check."""

    run: OnValues
    attempt: Callable[[Values], list[Any] | None] = lambda values: None
    """Quicker, and it takes any inputs: it gives None for those that it does not serve."""
    native: Native | None = None


class _Known(NamedTuple):
    deciding: tuple[int, ...]
    """The inputs whose values decide a shape or a branch."""
    functions: Recent[Hashable, KnownCall]


class Compiled:
    """`check` sees the inputs whenever their types or shapes are new. Calls raise `Interrupted`
    if the operations make no one graph. Threads that race here only repeat each other's work."""

    def __init__(
        self,
        part: Subgraph,
        engines: Engines,
        store: ModelStore,
        check: Callable[[Values], None] = unchecked,
    ) -> None:
        self._part, self._store, self._check = part, store, check
        self._engine = engines(part, store)
        self._known = _Known(store.read(part.name, "deciding") or (), Recent(_MOST_CALLS))

    def __call__(self, values: Values) -> list[Any]:
        try:
            call = self.recall(values)
        except (KeyError, AttributeError):
            call = None
        return (call or self._new_function(values)).run(values)

    def recall(self, values: Values) -> KnownCall:
        """For inputs that are new it raises KeyError or AttributeError."""
        deciding, functions = self._known
        key: tuple[Any, ...] = allowed_threads(), *map(_KIND, values)
        for index in deciding:
            key += (values[index].tobytes(),)
        return functions[key]

    def native(self, values: Values) -> Native | None:
        """For values like some that it has run."""
        try:
            return self.recall(values).native
        except (KeyError, AttributeError):
            return None

    def profile(self, values: Values) -> list[Timing]:
        _, runner, adaptation = self._runner(_arrays(values), is_timed=True)
        return runner.profile(_arguments(adaptation, values))

    def _new_function(self, values: Values) -> KnownCall:
        self._check(values)
        threads = allowed_threads()
        (deciding, functions), runner, adaptation = self._runner(arrays := _arrays(values))
        call = KnownCall(functools.partial(_picking, runner, picker(adaptation.taken)))
        if adaptation.widened or any(dtype is not None for dtype in adaptation.narrowed):
            call = KnownCall(functools.partial(_converting, runner, adaptation))
        elif isinstance(runner, Runner) and all(x.dtype.kind in "biuf" for x in arrays):
            call = call._replace(attempt=runner.shortcut(arrays, adaptation.taken, deciding))
            if (
                isinstance(engine := self._engine, NativeEngine)
                and not runner.program.plan.image.numpy_steps
            ):
                for_block = functools.partial(
                    engine.for_block, *kinds_and_numbers(arrays, deciding)
                )
                form = adaptation.taken, deciding, engine.threads, for_block
                call = call._replace(native=Native(runner.program, *form))
        functions[(threads, *map(_KIND, arrays), *(arrays[n].tobytes() for n in deciding))] = call
        return call

    def _runner(
        self, arrays: Sequence[Array], is_timed: bool = False
    ) -> tuple[_Known, Runner | Evaluation, Adaptation]:
        known = self._known
        while True:
            try:
                kinds, numbers = kinds_and_numbers(arrays, known.deciding)
                runner, adaptation = self._engine.runner(kinds, numbers, is_timed)
                return known, runner, adaptation
            except Interrupted as interruption:
                if not interruption.inputs:
                    raise
                more = map(self._part.inputs.index, interruption.inputs)
                known = self._known = _Known((*known.deciding, *more), Recent(_MOST_CALLS))
                self._store.write(known.deciding, self._part.name, "deciding")


def _arrays(values: Values) -> list[Array]:
    return [x if isinstance(x, np.ndarray) else _NO_TENSOR for x in values]


def picker(keys: Sequence[Any]) -> Callable[[Any], Any]:
    """From a container to a tuple of its items under these keys."""
    if len(keys) == 1:
        (key,) = keys
        return lambda items: (items[key],)
    return itemgetter(*keys) if keys else lambda items: ()


def _arguments(adaptation: Adaptation, values: Values) -> list[Array]:
    return [
        values[n].astype("f") if n in adaptation.widened else values[n] for n in adaptation.taken
    ]


def _picking(runner: OnValues, pick: OnValues, values: Values) -> list[Any]:
    return runner(pick(values))


def _converting(runner: OnValues, adaptation: Adaptation, values: Values) -> list[Any]:
    outputs = zip(runner(_arguments(adaptation, values)), adaptation.narrowed, strict=True)
    with np.errstate(over="ignore"):
        return [y if dtype is None else y.astype(dtype) for y, dtype in outputs]
