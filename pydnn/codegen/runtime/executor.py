"""The base of every generated implementation: from checked tensors to one native call.

An implementation only writes `program`. That runs once for each class of sizes, strides and
threads; a call then just fills in addresses.
"""

import abc
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from pydnn.codegen.isa import current_isa
from pydnn.codegen.runtime.planning import Planning
from pydnn.codegen.runtime.plans import Plans, Program
from pydnn.codegen.runtime.program import Node
from pydnn.codegen.runtime.team import team
from pydnn.codegen.runtime.threads import allowed_threads
from pydnn.core.arithmetic import ceil_div
from pydnn.core.dtypes import Array
from pydnn.core.errors import Unimplemented
from pydnn.core.memory import MemoryDesc, address_of
from pydnn.core.primitive import Executor, Implementation, Problem
from pydnn.core.signature import Slot, Tensors
from pydnn.core.sizes import Size, symbol

Strides: TypeAlias = tuple[tuple[int, ...], ...]
Builder: TypeAlias = Callable[[Planning], Sequence[Node]]

_MOST_STRIDES = 8


class TensorPlans:
    """The plans of a program on named tensors, whose dims may be sizes in `symbols`.

    Where they are, the strides are symbols too. Those of other tensors are part of a plan's key.
    """

    def __init__(
        self, slots: Iterable[Slot], program: Builder, symbols: Sequence[str] = ()
    ) -> None:
        slots = list(slots)
        self.names = tuple(slot.name for slot in slots)
        varies = [any(isinstance(size, Size) for size in slot.md.dims) for slot in slots]
        self._varying = [index for index, flag in enumerate(varies) if flag]
        self._fixed = [index for index, flag in enumerate(varies) if not flag]
        strides = {slots[index].name: _stride_names(slots[index]) for index in self._varying}
        fixed = [slots[index] for index in self._fixed]

        def build(planning: Planning, key: Strides) -> Sequence[Node]:
            given = {slot.name: steps for slot, steps in zip(fixed, key, strict=True)}
            for slot in slots:
                name, md = slot.name, slot.md
                steps = tuple(map(symbol, strides[name])) if name in strides else given[name]
                planning.declare(name, md.dims, steps, md.dtype.numpy, slot.is_output)
            return program(planning)

        @functools.lru_cache(_MOST_STRIDES)
        def canonical(key: Strides) -> Strides:
            return tuple(map(_canonical, fixed, key))

        self._canonical = canonical
        self.plans = Plans(build, [*symbols, *(s for names in strides.values() for s in names)])

    def find(self, sizes: tuple[int, ...], strides: Strides) -> Program:
        """`strides` has those of each tensor in bytes, and () for packed weights."""
        for index in self._varying:
            sizes += strides[index]
        return self.plans.find(sizes, self._canonical(tuple([strides[i] for i in self._fixed])))


class NativeExecutor(Executor):
    """`plans` at one value of their symbols."""

    def __init__(self, plans: TensorPlans, sizes: tuple[int, ...] = ()) -> None:
        self._plans, self._sizes, self._names = plans, sizes, plans.names
        self._last: tuple[object, int, Program] | None = None

    def run(self, tensors: Tensors) -> None:
        program, launch = self._prepared(tensors)
        program.launch(launch)

    def bind(self, tensors: Tensors) -> Callable[[], None]:
        threads, (program, launch) = allowed_threads(), self._prepared(tensors)

        def call() -> None:
            nonlocal threads, program, launch
            if threads != allowed_threads():
                threads, (program, launch) = allowed_threads(), self._prepared(tensors)
            program.launch(launch)

        return call

    def _prepared(self, tensors: Tensors) -> tuple[Program, bytes]:
        given, threads, last = (
            [tensors[name] for name in self._names],
            allowed_threads(),
            self._last,
        )
        strides = [tensor.strides for tensor in given]
        if last is None or last[0] != strides or last[1] != threads:
            self._last = last = strides, threads, self._plans.find(self._sizes, tuple(strides))
        addresses = [address_of(t) if type(t) is np.ndarray else t.address for t in given]
        return last[2], last[2].pack(*addresses)


class JitImplementation(Implementation[Problem]):
    family = "jit"

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        if reason := _why_no_code():
            raise Unimplemented(reason)
        self.isa = current_isa()

    @property
    def name(self) -> str:
        return f"jit:{self.isa.name}"

    @abc.abstractmethod
    def slots(self) -> Iterable[Slot]:
        """The same slots that the primitive descriptor has."""

    def program(self, planning: Planning) -> Sequence[Node]:
        """The nodes for exactly this problem's sizes."""
        raise NotImplementedError

    def plans(self) -> tuple[TensorPlans, tuple[int, ...]]:
        """With the values of their symbols. To serve many sizes, override this and not `program`,
        and give the same plans for all problems that differ only in those."""
        return TensorPlans(self.slots(), self.program), ()

    def scratchpad_size(self) -> int:
        """In 4-byte elements, for packed weights and the present number of threads."""
        plans, sizes = self.plans()
        return ceil_div(plans.find(sizes, self._usual_strides()).scratch_size, 4)

    def create(self) -> NativeExecutor:
        plans, sizes = self.plans()
        plans.find(sizes, self._usual_strides())
        return NativeExecutor(plans, sizes)

    def _usual_strides(self) -> Strides:
        return tuple(
            () if slot.packed_for and self.layout(slot.name) else byte_strides(slot.md)
            for slot in self.slots()
        )


def run_once(program: Builder, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> None:
    """Plan and run a program on some arrays, such as one that packs weights."""
    arrays = {**inputs, **outputs}
    slots = [Slot(name, MemoryDesc.of(name, a), name in outputs) for name, a in arrays.items()]
    NativeExecutor(TensorPlans(slots, program)).run(arrays)


def byte_strides(md: MemoryDesc) -> tuple[int, ...]:
    size = md.dtype.size
    return tuple([step * size for step in md.strides])


def _stride_names(slot: Slot) -> list[str]:
    return [f"{slot.name}.strides[{axis}]" for axis in range(len(slot.md.dims))]


def _canonical(slot: Slot, strides: tuple[int, ...]) -> tuple[int, ...]:
    """An axis of one element may come with any stride. That is no reason to plan again."""
    axes = zip(slot.md.dims, strides, byte_strides(slot.md), strict=False)
    return tuple([usual if size == 1 else stride for size, stride, usual in axes])


@functools.cache
def _why_no_code() -> str | None:
    """The team's own code is the trial: it has to compile, load and be executable."""
    try:
        team()
    except (ImportError, OSError, RuntimeError) as error:
        reason = f"machine code cannot be generated here ({type(error).__name__}: {error})"
        warnings.warn(f"pydnn: {reason}; using the slow reference kernels", RuntimeWarning, 2)
        return reason
    return None
