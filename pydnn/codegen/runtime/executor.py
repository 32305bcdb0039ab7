"""The base of every generated implementation: from checked tensors to one native call.

An implementation only writes `program`. That runs once for each class of sizes, strides and
threads; a call then just fills in addresses.
"""

import abc
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import TypeAlias

from pydnn.codegen.host import current_isa
from pydnn.codegen.machine import Isa
from pydnn.codegen.program.commands import Command
from pydnn.codegen.program.planning import Planning
from pydnn.codegen.runtime.loader import KernelFailure, Program
from pydnn.codegen.runtime.plans import Plans
from pydnn.codegen.runtime.team import why_no_code
from pydnn.codegen.runtime.threads import allowed_threads
from pydnn.core.arithmetic import ceil_div
from pydnn.core.errors import InvalidArguments, Unimplemented
from pydnn.core.memory import MemoryDesc, addresses_of
from pydnn.core.primitive import Executor, Implementation, Problem
from pydnn.core.signature import Slot, Tensors
from pydnn.core.sizes import Size, evaluator, symbol

Strides: TypeAlias = tuple[tuple[int, ...], ...]
Builder: TypeAlias = Callable[[Planning], Sequence[Command]]

_MOST_STRIDES = 8
_STRIDES = operator.attrgetter("strides")


class TensorPlans:
    """The plans of a program on named tensors, whose dims may be sizes in `symbols`.

    Where they are, the strides are symbols too. Those of other tensors are part of a plan's key.
    """

    def __init__(
        self, slots: Iterable[Slot], program: Builder, isa: Isa, symbols: Sequence[str] = ()
    ) -> None:
        self._slots, self._symbols = slots, symbols = list(slots), tuple(symbols)
        self.names = tuple(slot.name for slot in slots)
        self._varies = [_varies(slot) for slot in slots]
        self._is_fixed = [not varies for varies in self._varies]
        strides = {slot.name: _stride_names(slot) for slot in compress(slots, self._varies)}
        fixed = list(compress(slots, self._is_fixed))
        self._usual_strides: Callable[..., Strides] | None = None

        def build(planning: Planning, key: Strides) -> Sequence[Command]:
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
        self.plans = Plans(
            build, isa, [*symbols, *(s for names in strides.values() for s in names)]
        )

    def find(self, sizes: tuple[int, ...], strides: Strides) -> Program:
        """`strides` has those of each tensor in bytes, and () for packed weights."""
        sizes = sum(compress(strides, self._varies), sizes)
        return self.plans.find(sizes, self._canonical(tuple(compress(strides, self._is_fixed))))

    def usual_strides(self, sizes: tuple[int, ...], is_packed: Callable[[str], object]) -> Strides:
        """Those of the slots' own descriptors, with weights packed where they can be."""
        if self._usual_strides is None:
            strides = [
                () if slot.packed_for and is_packed(slot.name) else byte_strides(slot.md)
                for slot in self._slots
            ]
            self._usual_strides = evaluator(tuple(strides), self._symbols)
        return self._usual_strides(*sizes)


class NativeExecutor(Executor):
    """`plans` at one value of their symbols."""

    def __init__(self, plans: TensorPlans, sizes: tuple[int, ...] = ()) -> None:
        self._plans, self._sizes = plans, sizes
        self._last: tuple[Strides, int, Program] | None = None

    def at(self, sizes: tuple[int, ...]) -> "NativeExecutor":
        return NativeExecutor(self._plans, sizes)

    def program(self, strides: Strides) -> Program:
        last, threads = self._last, allowed_threads()
        if last is None or last[0] != strides or last[1] != threads:
            self._last = last = strides, threads, self._plans.find(self._sizes, strides)
        return last[2]

    def run(self, tensors: Tensors) -> None:
        _launch(*self._prepared(tensors))

    def bind(self, tensors: Tensors) -> Callable[[], None]:
        threads, (program, launch) = allowed_threads(), self._prepared(tensors)

        def call() -> None:
            nonlocal threads, program, launch
            if threads != allowed_threads():
                threads, (program, launch) = allowed_threads(), self._prepared(tensors)
            _launch(program, launch)

        return call

    def _prepared(self, tensors: Tensors) -> tuple[Program, bytes]:
        given = [*map(tensors.__getitem__, self._plans.names)]
        program = self.program(tuple(map(_STRIDES, given)))
        return program, program.pack(*addresses_of(given))


def _launch(program: Program, launch: bytes) -> None:
    try:
        program.launch(launch)
    except KernelFailure as failure:
        if messages := program.plan.image.failures:
            raise InvalidArguments(messages[failure.code]) from None
        raise


class JitImplementation(Implementation[Problem]):
    family = "jit"

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        if reason := why_no_code():
            raise Unimplemented(reason)
        self.isa = current_isa()

    @property
    def name(self) -> str:
        return f"jit:{self.isa.name}"

    @property
    def variant(self) -> Isa:
        return self.isa

    @abc.abstractmethod
    def slots(self) -> Iterable[Slot]:
        """The same slots that the primitive descriptor has."""

    def program(self, planning: Planning) -> Sequence[Command]:
        """The commands for exactly this problem's sizes."""
        raise NotImplementedError

    def plans(self) -> tuple[TensorPlans, tuple[int, ...]]:
        """With the values of their symbols. To serve many sizes, override this, not `program`."""
        return TensorPlans(self.slots(), self.program, self.isa), ()

    def scratchpad_size(self) -> int:
        """In 4-byte elements, for packed weights and the present number of threads."""
        plans, sizes = self.plans()
        return ceil_div(plans.find(sizes, plans.usual_strides(sizes, self.layout)).scratch_size, 4)

    def create(self) -> NativeExecutor:
        plans, sizes = self.plans()
        executor = NativeExecutor(plans, sizes)
        executor.program(plans.usual_strides(sizes, self.layout))
        return executor


def byte_strides(md: MemoryDesc) -> tuple[int, ...]:
    size = md.dtype.size
    return tuple([step * size for step in md.strides])


def _varies(slot: Slot) -> bool:
    return any(isinstance(size, Size) for size in slot.md.dims)


def _stride_names(slot: Slot) -> list[str]:
    return [f"{slot.name}.strides[{axis}]" for axis in range(len(slot.md.dims))]


def _canonical(slot: Slot, strides: tuple[int, ...]) -> tuple[int, ...]:
    """An axis of one element may come with any stride. That is no reason to plan again."""
    axes = zip(slot.md.dims, strides, byte_strides(slot.md), strict=False)
    return tuple([usual if size == 1 else stride for size, stride, usual in axes])
