"""The scan on generated code."""

import functools
import math
import string
from collections.abc import Iterable
from itertools import accumulate, starmap

import pydnn.graph as G
from pydnn.codegen.machine import Isa
from pydnn.codegen.program import Command, Planning, Tensor
from pydnn.codegen.runtime.executor import JitImplementation, TensorPlans
from pydnn.core.arithmetic import ceil_div
from pydnn.core.dtypes import DataType
from pydnn.core.memory import dense_strides
from pydnn.core.prop import Prop
from pydnn.core.signature import Slot
from pydnn.core.sizes import Dim, substitute, symbol
from pydnn.graph.graph import in_order
from pydnn.graph.node import name_of
from pydnn.lower.graphs import lowered
from pydnn.lower.nests.context import Context
from pydnn.lower.scans import (
    PanelLayout,
    Recurrence,
    Scan,
    Scans,
    differentiated,
    listing,
    schedule,
    takes,
    tensor_for,
)
from pydnn.scan import chunks
from pydnn.scan.cell import TracedCell
from pydnn.scan.chunks import Chunks
from pydnn.scan.problem import Pass, ScanImplementation, ScanProblem
from pydnn.scan.sweeps import Sweeps

_T, _N = symbol("T"), symbol("N")
_F32_SIZE = 4
_MATRIX_RATIO, _LEAST_MATRIX_BYTES = 4, 4096
_MOST_HISTORY_BYTES = 48 << 20
"""Up to here, memory is not worth the work of going by chunks."""


class JitScan(JitImplementation[ScanProblem], ScanImplementation):
    def __init__(self, problem: ScanProblem) -> None:
        super().__init__(problem)
        pass_, T, *_ = problem
        self._lowered = _lowered(pass_, self.isa, False)
        is_long = pass_.wanted and T > chunks.STEPS and isinstance(self._lowered, _AsASweep)
        if is_long and self.workspace_size() * pass_.cell.dtype.size > _MOST_HISTORY_BYTES:
            self._lowered = _lowered(pass_, self.isa, True)

    def layout(self, name: str) -> PanelLayout | None:
        return self._lowered.layouts.get(name)

    def slots(self) -> Iterable[Slot]:
        pass_, T, MB, _ = self.problem
        return pass_.slots(T, MB, self.workspace_size())

    def plans(self) -> tuple[TensorPlans, tuple[int, ...]]:
        return self._lowered.plans, (*self.problem[1:3], *self.problem.sizes)

    def workspace_size(self) -> int:
        pass_, T, MB, sizes = self.problem
        values = {"T": T, "N": MB} | dict(zip(pass_.cell.symbols, sizes, strict=True))
        return int(substitute(self._lowered.workspace_size, values))

    def schedule(self) -> str:
        return self._lowered.listing()


class _OnTheEngine:
    """One pass, for all T and MB."""

    def __init__(self, pass_: Pass, isa: Isa) -> None:
        cell, step = pass_.cell, pass_.cell.step
        self._cell = cell
        recurrence = Recurrence.of(step, cell.outputs, [f"dst_{name_of(x)}" for x in step.states])
        self.saved: tuple[G.Node, ...] = ()
        if pass_.prop is not Prop.forward_inference:
            wanted = [cell.parameters[name] for name in pass_.wanted]
            derived = functools.partial(
                differentiated, recurrence, wanted, constant_in_time=[*map(name_of, step.rows)]
            )
            # The forward pass cannot know which results will get gradients, and saves for all.
            recurrence, _, self.saved = derived(cell.results)
            if pass_.prop is Prop.backward:
                known = {x: to for to, x in recurrence.writes if to in self.saved}
                recurrence = derived(pass_.seeded, known=known).backward
        self.schedule = schedule(recurrence)
        self.starts = [
            *accumulate((math.prod(map(int, x.shape[1:])) for x in self.saved), initial=0)
        ]
        """Of each saved value, in one row of one step of the workspace."""
        self.workspace_size = _T * _N * self.starts[-1]
        self.layouts = {
            name: PanelLayout.of(self.schedule, x, DataType.f32, isa, f"scan {name}")
            for name, x in zip(map(name_of, step.weights), step.weights, strict=True)
        }
        self._slots = pass_.slots(_T, _N, self.workspace_size)
        self.plans = TensorPlans(self._slots, self._program, isa, ("T", "N"))

    def listing(self) -> str:
        return listing(self.schedule, self.saved)

    def _program(self, planning: Planning) -> list[Command]:
        names = (slot.name for slot in self._slots)
        used = {name: tensor_for(self.schedule, planning, name) for name in names}
        tensors = {name: tensor for name, tensor in used.items() if tensor}
        for x, start in zip(self.saved, self.starts, strict=False):
            pitch, address = self.starts[-1] * _F32_SIZE, planning.tensor("workspace").address
            strides = _N * pitch, pitch, *dense_strides(x.shape[1:], _F32_SIZE)
            tensors[name_of(x)] = Tensor(address.plus(start * _F32_SIZE), strides)
        scan = Scan(self.schedule, tensors, self._cell.reverse, [*map(name_of, self.saved)])
        lengths = planning.tensor("lengths") if self._cell.with_lengths else None
        scans = Scans(planning, _T, _N, lengths, is_eager=True)
        commands = scans.commands([scan])
        planning.cycles = scans.cycles
        return commands


class _AsASweep:
    """The same, for any step."""

    def __init__(self, pass_: Pass, isa: Isa, in_chunks: bool) -> None:
        self._pass, self.layouts = pass_, dict[str, PanelLayout | None]()
        cell, wanted = pass_.cell, pass_.wanted
        self._recomputes = in_chunks and _has_matrix_state(cell)
        self._sweeps = Chunks(cell, wanted, self._recomputes) if in_chunks else Sweeps(cell, wanted)
        self._records = (chunks.count_of(_T) if self._recomputes else _T) * _N
        self._starts = [*accumulate(map(_row_bytes, self._sweeps.saved), initial=0)]
        self.workspace_size = self._records * ceil_div(self._starts[-1], pass_.cell.dtype.size)
        slots = pass_.slots(_T, _N, self.workspace_size)
        self.plans = TensorPlans(slots, self._program, isa, ("T", "N", *pass_.cell.symbols))

    def listing(self) -> str:
        saved = ", ".join(str(x.type) for x in self._sweeps.saved) or "nothing"
        when = f" every {chunks.STEPS} steps" if self._recomputes else ""
        return f"saved{when}: {saved}\na sweep of {G.listing(self._pass.cell.step.graph)}"

    def _program(self, planning: Planning) -> list[Command]:
        is_backward, sweeps = self._pass.prop is Prop.backward, self._sweeps
        made = sweeps.backward(_T, _N, self._pass.seeded) if is_backward else sweeps.forward(_T, _N)
        given = {name_of(x): x for x in in_order(made.values()) if x.op == "parameter"}
        starts = dict(zip(map(name_of, sweeps.saved), self._starts, strict=False))

        def tensor(name: str, x: G.Node) -> Tensor:
            if name not in starts:
                return planning.tensor(name, tag=string.ascii_lowercase[: x.ndim])
            address = planning.tensor("workspace").address.plus(self._records * starts[name])
            return Tensor(address, dense_strides(x.shape, x.dtype.itemsize), *x.type)

        graph = G.Graph((*given.values(),), (*made.values(),))
        inputs, outputs = ([*starmap(tensor, each.items())] for each in (given, made))
        return lowered(graph, inputs, outputs, Context(planning))


def _row_bytes(x: G.Node) -> Dim:
    return substitute(x.size, {"rows": 1}) * x.dtype.itemsize


@functools.lru_cache(128)
def _has_matrix_state(cell: TracedCell) -> bool:
    """Whether a row's states are much larger than what a step takes and gives."""
    step = cell.step
    states, frames = (sum(map(_row_bytes, x)) for x in (step.states, step.inputs + step.outputs))
    return not cell.symbols and states >= max(_MATRIX_RATIO * frames, _LEAST_MATRIX_BYTES)


@functools.lru_cache(128)
def _lowered(pass_: Pass, isa: Isa, in_chunks: bool) -> _OnTheEngine | _AsASweep:
    """The engine's loops do not share a state of several axes among threads, nor tile it."""
    if takes(pass_.cell.step) and not _has_matrix_state(pass_.cell):
        return _OnTheEngine(pass_, isa)
    return _AsASweep(pass_, isa, in_chunks)
