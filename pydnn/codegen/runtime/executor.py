"""The base of every generated implementation: from checked tensors to one native call.

An implementation only writes `program`. That runs once for each combination of strides and
threads; a call then just fills in addresses.
"""

import abc
import ctypes
import functools
import struct
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from pydnn.codegen.isa import current_isa
from pydnn.codegen.runtime.openmp import OpenMp, lender
from pydnn.codegen.runtime.planning import FIRST_TENSOR, Planning, byte_strides
from pydnn.codegen.runtime.program import Node, Program
from pydnn.codegen.runtime.team import team
from pydnn.codegen.runtime.walker import FrameField
from pydnn.core.arithmetic import ceil_div
from pydnn.core.dtypes import Array
from pydnn.core.errors import Unimplemented
from pydnn.core.memory import address_of, streaming_zeros
from pydnn.core.primitive import Executor, Implementation, Problem
from pydnn.core.settings import get_num_threads
from pydnn.core.signature import Slot, Tensors

_PLANS_PER_PRIMITIVE = 8
_TENSORS_AT = (FrameField.BUFFERS + FIRST_TENSOR) * ctypes.sizeof(ctypes.c_size_t)

Strides: TypeAlias = tuple[tuple[int, ...], ...]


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

    @abc.abstractmethod
    def program(self, planning: Planning) -> Sequence[Node]: ...

    def scratchpad_size(self) -> int:
        """In 4-byte elements, for packed weights and the present number of threads."""
        strides = dict(zip(self._slots, self._usual_strides(), strict=True))
        self.program(planning := Planning(self._slots, strides, get_num_threads()))
        return ceil_div(planning.scratch_size, 4)

    def create(self) -> "NativeExecutor":
        executor = NativeExecutor(self._slots, self.program)
        executor.plan(self._usual_strides(), get_num_threads())
        return executor

    @functools.cached_property
    def _slots(self) -> dict[str, Slot]:
        return {slot.name: slot for slot in self.slots()}

    def _usual_strides(self) -> Strides:
        return tuple(
            () if slot.packed_for and self.layout(name) else byte_strides(slot.md)
            for name, slot in self._slots.items()
        )


class Plan:
    """A program with all that it needs to run. Any number of threads may run it at once."""

    def __init__(
        self, slots: Mapping[str, Slot], planning: Planning, nodes: Sequence[Node]
    ) -> None:
        self.program, self.constants = Program(nodes), planning.constants()
        self.threads = min(planning.threads, self.program.width)
        self.is_brief = planning.is_brief
        self.scratch_size, self.derivations = planning.scratch_size, planning.derivations
        self.staged = [(slots[name], md) for name, md in planning.staged.items()]
        self.names = tuple(slots)
        self.spare_frames: list[Frame] = []


class Frame:
    """The memory of one running call: its scratch, and the table of its buffers' addresses."""

    def __init__(self, plan: Plan) -> None:
        # Not the plan itself, which holds its spare frames: without a cycle, both go at once.
        self._program, self._constants, self._threads = plan.program, plan.constants, plan.threads
        self._names, self._derivations = plan.names, plan.derivations
        self._team, self._is_worth_lending = team(), plan.threads > 1 and not plan.is_brief
        self._scratch = streaming_zeros(plan.scratch_size)
        self._staging = {slot.name: (md.allocate(), slot.is_output) for slot, md in plan.staged}
        self._end = FrameField.BUFFERS + FIRST_TENSOR + len(plan.names)
        self._words = (ctypes.c_size_t * (self._end + len(plan.derivations)))(
            self._team.address,
            address_of(plan.program.words),
            plan.threads,
            plan.is_brief,
            address_of(plan.constants),
            address_of(self._scratch),
        )
        self._start = functools.partial(self._team.run, ctypes.byref(self._words))
        self._table = struct.Struct(f"{len(plan.names)}N")

    def point_at(self, tensors: Tensors) -> None:
        if self._staging:
            tensors = tensors | {name: copy for name, (copy, _) in self._staging.items()}
        addresses = [
            address_of(tensor) if type(tensor := tensors[name]) is np.ndarray else tensor.address
            for name in self._names
        ]
        self._table.pack_into(self._words, _TENSORS_AT, *addresses)

    def run(self, tensors: Tensors, openmp: OpenMp | None = None) -> None:
        """Run on the tensors last pointed at."""
        start = self._start
        if openmp and self._is_worth_lending and openmp.can_lend(self._threads):
            start = functools.partial(openmp.run, ctypes.addressof(self._words), self._threads)
        elif self._threads > self._team.size:
            self._team.grow(self._threads)
        if not (self._staging or self._derivations):
            start()
            return
        for name, (copy, _) in self._staging.items():
            copy[...] = tensors[name]
        derived: list[Array] = [derive(tensors) for derive in self._derivations]
        self._words[self._end :] = [address_of(array) for array in derived]
        start()
        for name, (copy, is_output) in self._staging.items():
            if is_output:
                tensors[name][...] = copy


class NativeExecutor(Executor):
    def __init__(
        self, slots: Mapping[str, Slot], program: Callable[[Planning], Sequence[Node]]
    ) -> None:
        @functools.lru_cache(_PLANS_PER_PRIMITIVE)
        def new_plan(strides: Strides, threads: int) -> Plan:
            planning = Planning(slots, dict(zip(slots, strides, strict=True)), threads)
            return Plan(slots, planning, program(planning))

        @functools.lru_cache(_PLANS_PER_PRIMITIVE)
        def plan(strides: Strides, threads: int) -> Plan:
            return new_plan(tuple(map(_canonical, slots.values(), strides)), threads)

        self.plan, self._names = plan, tuple(slots)

    def run(self, tensors: Tensors) -> None:
        plan = self.plan(self._strides(tensors), get_num_threads())
        try:
            frame = plan.spare_frames.pop()
        except IndexError:
            frame = Frame(plan)
        frame.point_at(tensors)
        frame.run(tensors, lender.get())
        plan.spare_frames.append(frame)

    def bind(self, tensors: Tensors) -> Callable[[], None]:
        def prepare(threads: int) -> tuple[int, Frame]:
            frame = Frame(self.plan(self._strides(tensors), threads))
            frame.point_at(tensors)
            return threads, frame

        prepared = prepare(get_num_threads())

        def call() -> None:
            nonlocal prepared
            if prepared[0] != get_num_threads():
                prepared = prepare(get_num_threads())
            prepared[1].run(tensors)

        return call

    def _strides(self, tensors: Tensors) -> Strides:
        return tuple([tensors[name].strides for name in self._names])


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
