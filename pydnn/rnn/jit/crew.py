"""What the forward and the backward program share: the division of work, and a crew's memory."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from pydnn.codegen.compile import Call
from pydnn.codegen.dsl import F32_FORMAT, Address, Format
from pydnn.codegen.gemm import Panels, tile_rows
from pydnn.codegen.isa import Isa, l2_bytes
from pydnn.codegen.runtime import Node, Planning, Tensor, parallel, ragged_tables, row_pitch
from pydnn.core.arithmetic import ceil_div, round_up, split
from pydnn.rnn.jit.partition import (
    MAX_SOLO_UNITS,
    Work,
    block_vectors,
    chunk_steps,
    crews_per_share,
    is_brief,
    partition,
)
from pydnn.rnn.jit.rows import Rows, View, copy
from pydnn.rnn.jit.stage import CellSpec, cell_numbers
from pydnn.rnn.jit.weights import Matrices, WeightsLayout, gate_groups
from pydnn.rnn.kinds import Prop
from pydnn.rnn.problem import RnnProblem
from pydnn.rnn.tensors import MATRICES

F32_SIZE = 4


class Pass:
    """One pass over all layers and directions."""

    def __init__(self, problem: RnnProblem, isa: Isa, planning: Planning, directions: int) -> None:
        """`directions` is how many may run at the same time."""
        self.problem, self.isa, self.planning = problem, isa, planning
        self.desc = desc = problem.desc
        self.sizes = T, MB, L, SLC, SIC, DHC, DIC = desc.sizes
        self.cell = CellSpec.of(desc)
        self.reversals = desc.direction.reversals
        self.numbers = cell_numbers(desc)
        self.numbers |= {
            "data_scale": problem.attr.data_scale,
            "data_shift": problem.attr.data_shift,
        }
        self.set_pitch = self.padded(max(DHC, DIC)) * F32_SIZE
        self.zeros = View(planning.constant(np.zeros(max(SLC, SIC, DHC, 2 * DIC), np.float32)))

        is_backward = problem.prop is Prop.backward
        stages = len(gate_groups(desc.cell)) + self.cell.has_projection
        size = F32_SIZE if is_backward else desc.weights_iter.dtype.size
        is_simple = not (problem.is_training or self.cell.is_ragged)
        may_go_solo = is_simple and max(DHC, DIC) <= MAX_SOLO_UNITS
        gates = desc.cell.gates
        self.work = work = Work(T, L, MB, DHC, SLC, gates, stages, size, is_backward, may_go_solo)
        machine, self.grain = (isa.geometry, l2_bytes()), work.grain(isa.geometry)
        self.partition = partition(work, directions, planning.threads, *machine)
        planning.cycles = 0 if is_brief(work, *machine) else planning.cycles
        self.turns = crews_per_share(MB, self.partition.shares)
        self.batches = split(MB, self.partition.shares * self.turns)
        self.most_rows = max(map(len, self.batches), default=0)
        self.chunk = chunk_steps(work, self.partition, self.most_rows, *machine)
        self.chunk_rows = min(self.chunk, T) * self.most_rows

        self.packing: list[Node] = []
        if self.cell.is_ragged and MB:
            deal, self._tables = ragged_tables(
                planning, planning.tensor("lengths"), T, len(self.batches)
            )
            planning.prologue.append(deal)
        self._matrices = {name: self._packed(name) for name in MATRICES if name in planning}

    def padded(self, units: int) -> int:
        return round_up(units, self.isa.lanes)

    def matrix(self, name: str, l: int, d: int, group: int = 0) -> tuple[Panels, Address]:
        matrices, address = self._matrices[name]
        return matrices.panels[group], address.plus(matrices.offset(l, d, group))

    def tensor(self, name: str) -> tuple[Tensor, Format]:
        md = getattr(self.desc, name, None)
        return self.planning.tensor(name), Format.of(md.dtype) if md else F32_FORMAT

    def sequence(self, width: int, size: int) -> Tensor:
        """Scratch for [T, MB, width]."""
        T, MB, pitch = self.sizes.T, self.sizes.MB, width * size
        return Tensor(self.planning.scratch(T * MB * pitch), (MB * pitch, pitch, size))

    def region(self, name: str, *index: int) -> Tensor:
        """What remains of a region of the workspace after some leading indices."""
        region = getattr(self.problem.ws_layout, name)
        strides = [F32_SIZE]
        for size in reversed(region.shape[1:]):
            strides.insert(0, strides[0] * size)
        start = self.planning.tensor("workspace").address.plus(region.offset * F32_SIZE)
        return Tensor(Tensor(start, tuple(strides)).at(*index), tuple(strides[len(index) :]))

    def crew_rows(self, index: int) -> Rows:
        T, MB, crews = self.sizes.T, self.sizes.MB, len(self.batches)
        if not self.cell.is_ragged:
            return Rows(len(self.batches[index]), T)
        return Rows(len(range(index, MB, crews)), T, self._tables[index])

    def copy(
        self,
        rows: Rows,
        source: View,
        to: View,
        columns: range,
        formats: tuple[Format, Format] = (F32_FORMAT, F32_FORMAT),
        *,
        span: int = 0,
        is_padded: bool = False,
        adds: bool = False,
    ) -> Call:
        return copy(self.isa, rows.is_ragged, *formats, adds)(
            self.numbers, rows=rows, source=source, to=to, columns=(columns.start, columns.stop),
            span=span, is_padded=int(is_padded),
        )  # fmt: skip

    def cleared(self, name: str) -> list[Node]:
        """Fill a whole [T, MB, channels] output with zeros."""
        (to, format), T, MB = self.tensor(name), self.sizes.T, self.sizes.MB
        columns = range(getattr(self.desc, name.removeprefix("diff_")).dims[-1])
        shares = []
        for steps in split(T, self.partition.threads):
            view, rows = (
                View(to.at(steps.start), to.strides[1], to.strides[0]),
                Rows(MB, len(steps)),
            )
            shares.append(
                [self.copy(rows, self.zeros, view, columns, (F32_FORMAT, format), span=T)]
            )
        return parallel(shares)

    def _packed(self, name: str) -> tuple[Matrices, Address]:
        matrices = Matrices(WeightsLayout.of(self.problem, name, self.isa.geometry), self.isa)
        weights = self.planning.tensor(name, contiguous=None)
        if weights.is_packed:
            return matrices, weights.address
        room = self.planning.scratch(matrices.size)
        self.packing += matrices.pack(weights, room, self.planning.threads)
        return matrices, room


class Share:
    """The threads that run some of the batch, one crew after another, and their scratch."""

    def __init__(self, whole: Pass) -> None:
        self.whole, self.isa, self.planning = whole, whole.isa, whole.planning
        self.parts = range(whole.partition.parts)
        self.rows, self._first_row = Rows(0), 0

    def enlist(self, crew: int) -> None:
        self.rows, self._first_row = self.whole.crew_rows(crew), self.whole.batches[crew].start

    def columns(self, count: int, part: int) -> range:
        """A part's own columns of so many. They may be none."""
        return _parts_of(count, len(self.parts), self.whole.grain)[part]

    def together(self, *works: Callable[[int], Iterable[Node]]) -> list[Node]:
        """Each part does its piece of these, one after another, and then all meet."""
        return parallel([[node for work in works for node in work(part)] for part in self.parts])

    def state_buffer(self, width: int, size: int = F32_SIZE, slots: int = 1) -> View:
        """Scratch for a row of each of the crew. Steps take turns at its `slots`."""
        pitch, rows = row_pitch(self.whole.padded(width) * size), self.whole.most_rows
        return View(self.planning.scratch(slots * rows * pitch), pitch, rows * pitch, slots - 1)

    def chunk_buffer(self, width: int, size: int = F32_SIZE, chunks: int = 1) -> View:
        """Scratch for so many chunks in turn, whose rows follow each other closely."""
        whole, pitch = self.whole, row_pitch(self.whole.padded(width) * size)
        # A backward pass looks at the place of the step after the last.
        rows = whole.padded(min(chunks * whole.chunk, whole.sizes.T + 1) * whole.most_rows)
        return View(self.planning.scratch(rows * pitch), pitch, mask=chunks * whole.chunk - 1)

    def by_chunk(self, buffer: View) -> View:
        """A chunk buffer, for the present crew."""
        if self.rows.is_ragged:
            return buffer._replace(packed_pitch=buffer.pitch)
        return buffer._replace(stride=self.rows.size * buffer.pitch)

    def by_step(self, address: Address, stride: int, pitch: int) -> View:
        """The crew's rows in an array that has all rows of the batch."""
        if self.rows.is_ragged:
            return View(address, stride=stride, batch_pitch=pitch)
        return View(address.plus(self._first_row * pitch), pitch, stride)

    def by_time(self, tensor: Tensor, d: int, first_channel: int = 0) -> View:
        """The same for [T, MB, channels] in the order of time, as direction d meets it."""
        (stride, pitch, _), address = tensor.strides, tensor.at(0, 0, first_channel)
        if not self.whole.reversals[d]:
            return self.by_step(address, stride, pitch)
        if self.rows.is_ragged:
            return self.by_step(address.plus(-stride), -stride, pitch)._replace(
                length_stride=stride
            )
        return self.by_step(address.plus((self.rows.steps - 1) * stride), -stride, pitch)

    def state(self, name: str, l: int, d: int) -> tuple[View, Format]:
        """The crew's rows of an [L, D, MB, channels] tensor. One that is absent reads as zeros."""
        if name not in self.planning:
            return self.whole.zeros, F32_FORMAT
        tensor, format = self.whole.tensor(name)
        return self.by_step(tensor.at(l, d), 0, tensor.strides[2]), format

    def fetch(
        self, name: str, l: int, d: int, to: View, columns: range, to_format: Format = F32_FORMAT
    ) -> Call:
        source, format = self.state(name, l, d)
        return self.whole.copy(self.rows, source, to, columns, (format, to_format), is_padded=True)

    def deliver(self, source: View, name: str, l: int, d: int, columns: range) -> list[Call]:
        if name not in self.planning:
            return []
        to, format = self.state(name, l, d)
        return [self.whole.copy(self.rows, source, to, columns, (F32_FORMAT, format))]

    def fetch_table(self, name: str, l: int, d: int, to: Address, sets: int, units: range) -> Call:
        """Copy the bias or the peepholes into padded f32 rows. Absent ones are zeros."""
        whole, source, format = self.whole, self.whole.zeros, F32_FORMAT
        if name in self.planning:
            tensor, format = whole.tensor(name)
            source = View(tensor.at(l, d), tensor.strides[2])
        table = View(to, whole.set_pitch)
        return whole.copy(Rows(sets), source, table, units, (format, F32_FORMAT), is_padded=True)

    def layer_arguments(self, l: int, d: int) -> dict[str, Any]:
        """What the stages of either pass are told about a layer."""
        whole = self.whole
        arguments: dict[str, Any] = {
            "rows": self.rows,
            "set_pitch": whole.set_pitch,
            **whole.numbers,
        }
        if whole.cell.kind.has_attention:
            arguments["attention"] = self.by_time(whole.tensor("attention")[0], d)
        if whole.problem.is_training:
            gates, states = whole.region("gates", l, d), whole.region("states", l + 1, d)
            arguments |= {
                "gates": self.by_step(gates.address, *gates.strides[:2]),
                "gates_set_pitch": gates.strides[2],
                "states": self.by_step(states.address, states.strides[0], states.strides[2]),
                "states_set_pitch": states.strides[1],
            }
            if whole.cell.kind.is_lbr:
                grid = whole.region("grid_comp", l, d)
                arguments["grid"] = self.by_step(grid.address, *grid.strides[:2])
        return arguments

    def sweep_arguments(self, units: range, gates: int, operand: View) -> dict[str, Any]:
        rows, is_shared = self.rows.size, len(self.parts) > 1
        block = block_vectors(rows, gates, self.isa.geometry) * self.isa.lanes
        return {
            "units": (units.start, units.stop),
            "blocks": (ceil_div(len(units), block), block),
            # One row on one core is a stream that the hardware follows.
            "prefetches": int(rows > 1 or is_shared),
            "foreign": operand,
            "foreign_size": is_shared * min(rows, tile_rows(self.isa.geometry)) * operand.pitch,
        }


@functools.lru_cache(64)
def _parts_of(count: int, parts: int, grain: int) -> Sequence[range]:
    ranges = split(count, parts, grain)
    return ranges + [range(0)] * (parts - len(ranges))
