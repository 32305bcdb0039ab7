"""The forward program. For each crew and layer:

    fetch the initial state and the bias
    for each chunk of steps:
        x·W for the whole chunk, a real GEMM even at batch 1
        for each step, for each stage:  h·U and the gate math
    deliver the final state

Its scratch does not grow with T, except for what passes from one layer to the next.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from pydnn.codegen.formats import F32_FORMAT, Format
from pydnn.codegen.isa import Isa
from pydnn.codegen.kernel import Address, Call
from pydnn.codegen.matmul import raw_product
from pydnn.codegen.planning import Planning
from pydnn.codegen.program import Node, Repeat, side_by_side
from pydnn.core.arithmetic import ceil_div
from pydnn.core.memory import Scaling
from pydnn.core.reorder import scale_array
from pydnn.rnn.jit.crew import F32_SIZE, Pass, Share
from pydnn.rnn.jit.forward_cells import ForwardSpec, fold_shift, forward_stage, stages
from pydnn.rnn.jit.partition import block_vectors
from pydnn.rnn.jit.rows import View
from pydnn.rnn.jit.weights import gate_groups
from pydnn.rnn.kinds import CellKind, Direction
from pydnn.rnn.problem import RnnProblem


class ForwardPass(Pass):
    def __init__(self, problem: RnnProblem, isa: Isa, planning: Planning) -> None:
        desc = problem.desc
        # The second direction of a sum adds to what the first wrote, so it comes after it.
        super().__init__(problem, isa, planning, 2 if desc.direction is Direction.concat else 1)
        inner = "weights_projection" if self.cell.has_projection else "weights_iter"
        operand, inner_operand = (
            self.matrix(name, 0, 0)[0].precision.operand(desc.dtype)
            for name in ("weights_iter", inner)
        )
        self.spec = ForwardSpec(
            self.cell, problem.is_training, operand, inner_operand, desc.c_dtype, desc.dst_layer.dtype, False
        )  # fmt: skip
        self.bias_rows = desc.cell.gates + desc.cell.is_lbr
        # A layer has taken a chunk of its input before it writes there, so one buffer serves all.
        self.between = [
            self.sequence(self.sizes.DIC * (self.sizes.L > 1), desc.dst_layer.dtype.size)
            for _ in range(self.partition.directions)
        ]

    def program(self) -> list[Node]:
        nodes = self.packing + (self.cleared("dst_layer") if self.cell.is_ragged else [])
        together, shares, _, turns = self.partition
        teams = [[_ForwardShare(self) for _ in range(shares)] for _ in range(together)]
        for first in range(0, len(self.reversals) if self.batches else 0, together):
            nodes += side_by_side([
                share.program(range(index * turns, (index + 1) * turns), d)
                for d, team in enumerate(teams, first)
                for index, share in enumerate(team)
            ])  # fmt: skip
        return nodes

    def step_table(self, name: str, scaling: Scaling, rows: int) -> Address:
        """What one unit of an integer sum is worth, for each row of the bias."""
        dims, attr = getattr(self.desc, name).dims, self.problem.attr
        scales = np.broadcast_to(scale_array(dims, attr, scaling), dims[3:]).reshape(-1, dims[-1])
        table = np.zeros((rows, self.set_pitch // F32_SIZE), np.float32)
        table[:, : dims[-1]] = 1 / (attr.data_scale * scales[[*range(len(scales)), -1][:rows]])
        return self.planning.constant(table)


class _ForwardShare(Share):
    whole: ForwardPass

    def __init__(self, whole: ForwardPass) -> None:
        super().__init__(whole)
        _, _, _, SLC, SIC, DHC, DIC = whole.sizes
        spec, self.groups = whole.spec, gate_groups(whole.cell.kind)
        self.buffers = {
            "h": self.state_buffer(max(SIC, DIC)),
            "operand": self.state_buffer(max(SIC, DIC), spec.operand.size, slots=2),
        }
        if whole.cell.kind is CellKind.lstm:
            self.buffers["c"] = self.state_buffer(DHC)
        if len(stages(whole.cell)) > 1:
            self.buffers["inner"] = self.state_buffer(DHC, spec.inner.size)
        if len(self.groups) > 1:
            self.buffers["update"] = self.state_buffer(DHC)
        self.bias = self.planning.scratch((whole.bias_rows + 1) * whole.set_pitch)
        self.projection_bias = self.bias.plus(whole.bias_rows * whole.set_pitch)
        self.peephole = self.planning.scratch(3 * whole.cell.has_peephole * whole.set_pitch)
        # Each part copies x for itself. That is little work, and spares them a meeting.
        self.inputs = [self.chunk_buffer(SLC, spec.operand.size) for _ in self.parts]
        self.input_sums = [
            [self.chunk_buffer(whole.padded(len(self.columns(DHC, part))) * len(gates)) for gates in self.groups]
            for part in self.parts
        ]  # fmt: skip

    def program(self, crews: range, d: int) -> list[Node]:
        nodes = []
        for crew in crews:
            self.enlist(crew)
            for l in range(self.whole.sizes.L):
                nodes += self._layer(l, d)
        return nodes

    def _layer(self, l: int, d: int) -> list[Node]:
        T, chunk = self.whole.sizes.T, self.whole.chunk
        arguments = self.layer_arguments(l, d) | self.buffers | {"dst": self._output(l, d)}
        begin, multiply_inputs = (
            partial(self._begin, l, d, arguments),
            partial(self._multiply_inputs, l, d),
        )
        step: list[Node] = []
        for index in range(len(stages(self.whole.cell))):
            step += self.together(partial(self._stage, l, d, index, arguments))
        steps = Repeat(step, chunk, limit=T)
        if chunk >= T:
            nodes = [*self.together(lambda part: [*begin(part), *multiply_inputs(part)]), steps]
        else:
            chunks = Repeat([*self.together(multiply_inputs), steps], ceil_div(T, chunk), chunk)
            nodes = [*self.together(begin), chunks]
        return nodes + self.together(partial(self._end, l, d))

    def _begin(self, l: int, d: int, arguments: dict[str, Any], part: int) -> Iterator[Call]:
        whole, buffers, format = self.whole, self.buffers, self.whole.spec.operand
        state, units = self.columns(whole.sizes.SIC, part), self.columns(whole.sizes.DHC, part)
        yield self.fetch("src_iter", l, d, buffers["operand"], state, format)
        # By way of the operand, so that an f32 state is quantized like any other.
        yield whole.copy(
            self.rows, buffers["operand"], buffers["h"], state, (format, F32_FORMAT), is_padded=True
        )
        if "c" in buffers:
            yield self.fetch("src_iter_c", l, d, buffers["c"], units)
        if whole.problem.is_training:
            yield whole.copy(self.rows, buffers["h"], arguments["states"], state)
            if "c" in buffers:
                c_states = arguments["states"].plus(arguments["states_set_pitch"])
                yield whole.copy(self.rows, buffers["c"], c_states, units)
        yield self.fetch_table("bias", l, d, self.bias, whole.bias_rows, units)
        if whole.cell.has_peephole:
            yield self.fetch_table("weights_peephole", l, d, self.peephole, 3, units)
        if not whole.cell.data.is_float:
            yield from self._fold_shifts(l, d, part)

    def _fold_shifts(self, l: int, d: int, part: int) -> Iterator[Call]:
        whole = self.whole
        shift = whole.problem.attr.data_shift + whole.spec.operand.offset

        def fold(name: str, group: int, gate: int, tables: dict[str, Address], row: int) -> Call:
            panels, at = whole.matrix(name, l, d, group)
            units = self.columns(panels.units, part)
            return fold_shift(self.isa)(
                column_sums=at.plus(panels.column_sums + gate * self.isa.lanes * F32_SIZE),
                gates=panels.gates, units=(units.start, units.stop), shift=shift,
                **{key: table.plus(row * whole.set_pitch) for key, table in tables.items()},
            )  # fmt: skip

        tables = self._tables(is_projection=False)
        for group, gates in enumerate(self.groups):
            for index, gate in enumerate(gates):
                is_apart = whole.cell.kind.is_lbr and gate == 2
                yield fold("weights_layer", group, index, tables, gate)
                yield fold("weights_iter", group, index, tables, gate + is_apart)
        if whole.cell.has_projection:
            channels = self.columns(whole.sizes.DIC, part)
            yield self.fetch_table("zeros", l, d, self.projection_bias, 1, channels)
            yield fold("weights_projection", 0, 0, self._tables(is_projection=True), 0)

    def _multiply_inputs(self, l: int, d: int, part: int) -> Iterator[Call]:
        whole, lanes, x = self.whole, self.isa.lanes, self.inputs[part]
        if l == 0:
            tensor, format = whole.tensor("src_layer")
            source = self.by_time(tensor, d)
        else:
            source, format = self._output(l - 1, d), Format.of(whole.spec.dst)
        columns, formats = range(whole.sizes.SLC), (format, whole.spec.operand)
        yield whole.copy(
            self.rows, source, self.by_chunk(x), columns, formats, span=whole.chunk, is_padded=True
        )

        units = self.columns(whole.sizes.DHC, part)
        for group, sums in enumerate(self.input_sums[part]):
            panels, at = whole.matrix("weights_layer", l, d, group)
            yield raw_product(self.isa)(
                operand=x.address, operand_pitch=x.pitch, sums=sums.address, sums_pitch=sums.pitch,
                rows=self.rows.in_steps(whole.chunk),
                vectors=(units.start // lanes * panels.gates, ceil_div(units.stop, lanes) * panels.gates),
                block=block_vectors(whole.chunk_rows, 1, self.isa.geometry),
                **panels.product(at).arguments(),
            )  # fmt: skip

    def _stage(
        self, l: int, d: int, index: int, arguments: dict[str, Any], part: int
    ) -> list[Call]:
        whole, stage = self.whole, stages(self.whole.cell)[index]
        is_projection = index == len(self.groups)
        if is_projection:
            panels, at = whole.matrix("weights_projection", l, d)
        else:
            panels, at = whole.matrix("weights_iter", l, d, index)
        units = self.columns(panels.units, part)
        arguments = arguments | self._tables(is_projection) | panels.product(at).arguments()
        if not is_projection:
            sums = self.by_chunk(self.input_sums[part][index])
            arguments["input_sums"] = sums.plus(-units.start * stage.gates * F32_SIZE)
        adds = whole.desc.direction is Direction.sum and d == 1 and l == whole.sizes.L - 1
        kernel = forward_stage(self.isa, stage, whole.spec._replace(adds_to_dst=adds))
        return [
            kernel(**arguments, **self.sweep_arguments(units, stage.gates), peephole=self.peephole)
        ]

    def _end(self, l: int, d: int, part: int) -> Iterator[Call]:
        _, _, _, _, _, DHC, DIC = self.whole.sizes
        yield from self.deliver(self.buffers["h"], "dst_iter", l, d, self.columns(DIC, part))
        if "c" in self.buffers:
            yield from self.deliver(self.buffers["c"], "dst_iter_c", l, d, self.columns(DHC, part))

    def _output(self, l: int, d: int) -> View:
        whole = self.whole
        if l < whole.sizes.L - 1:
            return self.by_time(whole.between[d % len(whole.between)], d)
        first_channel = d * whole.sizes.DIC if whole.desc.direction is Direction.concat else 0
        return self.by_time(whole.tensor("dst_layer")[0], d, first_channel)

    def _tables(self, is_projection: bool) -> dict[str, Address]:
        whole = self.whole
        tables = {"bias": self.projection_bias if is_projection else self.bias}
        if whole.cell.data.is_float:
            return tables
        if is_projection:
            return tables | {"steps": whole.step_table("weights_projection", "projection", 1)}
        return tables | {"steps": whole.step_table("weights_iter", "weights", whole.bias_rows)}
