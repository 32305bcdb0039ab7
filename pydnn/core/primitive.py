"""The steps that every primitive shares.

A descriptor says what to compute. A `PrimitiveDesc` picks the first `Implementation` that accepts
it, and answers queries. `create()` has that implementation compile an `Executor`, and wraps it in
a `Primitive`, which checks every argument before the executor sees it.
"""

import abc
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, Generic, TypeAlias, TypeVar

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.core.errors import Unimplemented
from pydnn.core.memory import Layout, MemoryDesc, is_torch_tensor, torch_placement
from pydnn.core.settings import is_verbose
from pydnn.core.signature import Signature, Slot, Tensors
from pydnn.core.values import unknown
from pydnn.core.verbose import logged

Problem = TypeVar("Problem")
Outputs: TypeAlias = dict[str, Array]


class Executor(abc.ABC):
    """Computes a primitive's outputs in place, from checked tensors. Serves many threads."""

    @abc.abstractmethod
    def run(self, tensors: Tensors) -> None: ...

    def bind(self, tensors: Tensors) -> Callable[[], object]:
        """`run` on these tensors, with whatever can be prepared once."""
        return functools.partial(self.run, tensors)

    def at(self, sizes: tuple[int, ...]) -> "Executor | None":
        """The one for other values of the signature's symbols, if that needs no new problem."""
        return None


class Implementation(abc.ABC, Generic[Problem]):
    """One way to solve a problem. The constructor raises `Unimplemented` to decline it."""

    family: ClassVar[str]
    """What users select with `impl=`: "jit" or "ref"."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    @property
    def name(self) -> str:
        return self.family

    @property
    def variant(self) -> Hashable:
        """All that decides its layouts, apart from the problem."""
        return self.family

    def layout(self, name: str) -> Layout | None:
        """The packed layout in which this implementation likes to get a tensor."""
        return None

    def laid_out(self, slots: Iterable[Slot]) -> list[Slot]:
        """The slots, with the layouts that this implementation likes."""
        return [
            replace(s, md=s.md.replace(layout=self.layout(s.name))) if s.packed_for else s
            for s in slots
        ]

    def scratchpad_size(self) -> int:
        """The temporary memory of one call, in elements."""
        return 0

    @abc.abstractmethod
    def create(self) -> Executor: ...


def choose(
    candidates: Sequence[type[Implementation[Problem]]], problem: Problem, family: str | None
) -> Implementation[Problem]:
    """The first candidate that accepts the problem, of the given family if there is one."""
    if family is not None and family not in (families := [each.family for each in candidates]):
        raise unknown("impl", family, dict.fromkeys(families))
    reasons = []
    for candidate in candidates:
        if family in (None, candidate.family):
            try:
                return candidate(problem)
            except Unimplemented as reason:
                reasons.append(f"{candidate.family}: {reason}")
    raise Unimplemented("; ".join(reasons))


class PrimitiveDesc(abc.ABC, Generic[Problem]):
    """A problem together with its implementation. It answers queries, and prints as a table."""

    _optional_tensors: ClassVar[Collection[str]] = ()
    """The tensors that only some primitives of this kind have."""

    def __init__(
        self, implementation: Implementation[Problem], slots: Iterable[Slot] | Signature
    ) -> None:
        self._implementation = implementation
        if not isinstance(slots, Signature):
            slots = Signature(implementation.laid_out(slots), self._optional_tensors)
        self._signature = slots

    @property
    @abc.abstractmethod
    def repro(self) -> str:
        """The benchdnn arguments that repeat this problem."""

    def _repro_of_call(self, tensors: Tensors) -> str:
        """Those that repeat a call, whose weights may be plain or packed."""
        return self.repro

    @property
    def impl_name(self) -> str:
        return self._implementation.name

    @property
    def inputs(self) -> tuple[str, ...]:
        return self._signature.inputs

    @property
    def outputs(self) -> tuple[str, ...]:
        return self._signature.outputs

    @property
    def n_inputs(self) -> int:
        return len(self.inputs)

    @property
    def n_outputs(self) -> int:
        return len(self.outputs)

    @property
    def scratchpad_size(self) -> int:
        """The temporary memory of one call, in elements."""
        return self._implementation.scratchpad_size()

    def md(self, name: str) -> MemoryDesc:
        """A tensor's descriptor. For weights it is the layout to `reorder` them into."""
        if not isinstance(name, str) or name not in self._signature.slots:
            raise unknown("tensor name", name, self._signature.slots)
        return self._signature.md(name)

    def create(self) -> "Primitive":
        """Compile the kernels, or find them in the cache."""
        if not is_verbose():
            return Primitive(self._signature, self._implementation.create())
        executor = logged(self._implementation.create, "create", self.impl_name, self.repro)()
        executor = _LoggedExecutor(executor, self.impl_name, self._repro_of_call)
        return Primitive(self._signature, executor)

    def __repr__(self) -> str:
        from tabulate import tabulate  # slow to import

        rows = [
            (name, "out" if name in self.outputs else "in", md.dims, md.dtype, _order(md))
            for name in self._signature.slots
            for md in [self.md(name)]
        ]
        table = tabulate(rows, ["tensor", "role", "shape", "type", "layout"])
        return f"{self.impl_name}  {self.repro}\n{table}"


def _order(md: MemoryDesc) -> str:
    return "packed" if md.layout else "plain" if md.is_dense else f"strides {md.strides}"


class _LoggedExecutor(Executor):
    def __init__(self, executor: Executor, impl_name: str, repro: Callable[[Tensors], str]) -> None:
        self._executor, self._impl_name, self._repro = executor, impl_name, repro

    def run(self, tensors: Tensors) -> None:
        logged(self._executor.run, "exec", self._impl_name, self._repro(tensors))(tensors)

    def bind(self, tensors: Tensors) -> Callable[[], object]:
        return logged(self._executor.bind(tensors), "exec", self._impl_name, self._repro(tensors))


class Primitive:
    """A compiled problem."""

    def __init__(self, signature: Signature, executor: Executor) -> None:
        self._signature, self._executor = signature, executor

    def execute(self, /, **args: object) -> Outputs:
        """Run once, and return the outputs by name. Safe from many threads.

        An output that is passed in is written in place; the others are fresh.
        """
        signature = self._signature
        tensors = signature.complete(args)
        for name in signature.bounded:
            tensors[name] = signature.checked_indices(name, tensors[name])
        for name in signature.sums_to_clear(args) if signature.sums else ():
            tensors[name].fill(0)
        self._executor.run(tensors)
        return {name: tensors[name] for name in signature.outputs}

    def bind(self, /, **args: object) -> Callable[[], Outputs]:
        """Check and allocate once. The result is a call that serves one thread at a time.

        Each call rereads the bound inputs, and overwrites the same output arrays.
        """
        given, to_clear = self._signature.complete(args), self._signature.sums_to_clear(args)
        movable = {name: tensor for name, tensor in args.items() if is_torch_tensor(tensor)}
        if movable:
            return self._bind_movable(given, to_clear, movable)
        return self._bind(given, to_clear)

    def _bind_movable(
        self, given: Tensors, to_clear: list[str], movable: Mapping[str, object]
    ) -> Callable[[], Outputs]:
        """PyTorch frees a tensor's memory whoever views it, so each call looks where it is now."""
        placements = [*map(torch_placement, movable.values())]
        bound = self._bind(given, to_clear)

        def call() -> Outputs:
            nonlocal placements, bound
            if (now := [*map(torch_placement, movable.values())]) != placements:
                bound = self._bind(self._signature.complete({**given, **movable}), to_clear)
                placements = now
            return bound()

        return call

    def _bind(self, given: Tensors, to_clear: list[str]) -> Callable[[], Outputs]:
        signature = self._signature
        outputs = {name: given[name] for name in signature.outputs}
        # Views of our own keep the memory alive, and keep their shape if the caller's changes.
        tensors = {n: t.view() if isinstance(t, np.ndarray) else t for n, t in given.items()}
        sums = [tensors[name] for name in to_clear]
        indices = [(name, tensors[name]) for name in signature.bounded]
        tensors |= {name: signature.checked_indices(name, source) for name, source in indices}
        run = self._executor.bind(tensors)

        def call() -> Outputs:
            run()
            return outputs.copy()

        def prepare_and_call() -> Outputs:
            for name, source in indices:
                tensors[name][...] = signature.checked_indices(name, source)
            for array in sums:
                array.fill(0)
            return call()

        return prepare_and_call if indices or sums else call


class AnySize:
    """The primitives that `create(*sizes)` gives, which differ only in their signature's symbols.

    It keeps the last. The next comes from that in a few microseconds, if it is a generated one.
    """

    def __init__(self, create: Callable[..., Primitive]) -> None:
        self._create = create
        self._last: tuple[tuple[int, ...], Primitive] | None = None

    def at(self, sizes: tuple[int, ...]) -> Primitive:
        last = self._last
        if last and last[0] == sizes:
            return last[1]
        if last and (executor := last[1]._executor.at(sizes)):
            primitive = Primitive(last[1]._signature.at(*sizes), executor)
        else:
            primitive = self._create(*sizes)
        self._last = sizes, primitive
        return primitive
