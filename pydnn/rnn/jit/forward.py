"""The forward program. For each crew and layer:

    fetch the initial state and the bias
    x·W for the first chunk of steps
    for each step, for each stage:  h·U and the gate math, and a slice of the next chunk's x·W
    deliver the final state

Its scratch does not grow with T, except for what passes from one layer to the next.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pydnn.codegen.compile import Call
from pydnn.codegen.dsl import F32_FORMAT, Address, Format
from pydnn.codegen.isa import Isa
from pydnn.codegen.runtime import Node, Parallel, Planning, Repeat, side_by_side
from pydnn.core.arithmetic import ceil_div
from pydnn.core.memory import Scaling
from pydnn.core.reorder import scale_array
from pydnn.rnn.jit.crew import F32_SIZE, Pass, Share
from pydnn.rnn.jit.forward_cells import ForwardSpec, fold_shift, forward_stage, stages
from pydnn.rnn.jit.hoisting import Hoisting
from pydnn.rnn.jit.rows import View
from pydnn.rnn.jit.solo import solo_call, solo_steps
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
        types = operand, inner_operand, desc.c_dtype, desc.dst_layer.dtype
        self.spec = ForwardSpec(self.cell, problem.is_training, *types, adds_to_dst=False)
        self.bias_rows = desc.cell.gates + desc.cell.is_lbr
        # A layer copies each step of its input before it writes there, so one buffer serves all.
        self.between = [
            self.sequence(self.sizes.DIC * (self.sizes.L > 1), desc.dst_layer.dtype.size)
            for _ in range(self.partition.directions)
        ]

    def program(self) -> list[Node]:
        nodes = self.packing + (self.cleared("dst_layer") if self.cell.is_ragged else [])
        together, shares, turns = self.partition.directions, self.partition.shares, self.turns
        teams = [[_ForwardShare(self) for _ in range(shares)] for _ in range(together)]
        for first in range(0, len(self.reversals) if self.batches else 0, together):
            nodes += side_by_side([
                share.program(range(index * turns, (index + 1) * turns), d)
                for d, team in enumerate(teams, first)
                for index, share in enumerate(team)
            ])  # fmt: skip
        return nodes

    def spec_for(self, l: int, d: int) -> ForwardSpec:
        adds = self.desc.direction is Direction.sum and d == 1 and l == self.sizes.L - 1
        return self.spec._replace(adds_to_dst=adds)

    def step_table(self, name: str, scaling: Scaling, rows: int) -> Address:
        """What one unit of an integer sum is worth, for each row of the bias."""
        dims, attr = getattr(self.desc, name).dims, self.problem.attr
        scales = np.broadcast_to(scale_array(dims, attr, scaling), dims[3:]).reshape(-1, dims[-1])
        table = np.zeros((rows, self.set_pitch // F32_SIZE), np.float32)
        table[:, : dims[-1]] = 1 / (attr.data_scale * scales[[*range(len(scales)), -1][:rows]])
        return self.planning.constant(table)


class _Part(NamedTuple):
    """What no other part touches. Side by side, each core would prefetch the other's lines."""

    states: dict[str, View]
    hoisting: Hoisting


class _ForwardShare(Share):
    whole: ForwardPass

    def __init__(self, whole: ForwardPass) -> None:
        super().__init__(whole)
        _, _, _, _, SIC, DHC, DIC = whole.sizes
        spec, self.stages = whole.spec, stages(whole.cell)
        self.groups = gate_groups(whole.cell.kind)
        self.operands = {"operand": self.state_buffer(max(SIC, DIC), spec.operand.size, slots=2)}
        if len(self.stages) > 1:
            self.operands["inner"] = self.state_buffer(DHC, spec.inner.size)
        self.bias = self.planning.scratch((whole.bias_rows + 1) * whole.set_pitch)
        self.projection_bias = self.bias.plus(whole.bias_rows * whole.set_pitch)
        self.peephole = self.planning.scratch(3 * whole.cell.has_peephole * whole.set_pitch)
        widths = {"h": max(SIC, DIC)}
        if whole.cell.kind is CellKind.lstm:
            widths["c"] = DHC
        if len(self.groups) > 1:
            widths["update"] = DHC
        self.own = [
            _Part(
                {name: self.state_buffer(n) for name, n in widths.items()},
                Hoisting(self, part, spec.operand),
            )
            for part in self.parts
        ]

    def program(self, crews: range, d: int) -> list[Node]:
        nodes = []
        for crew in crews:
            self.enlist(crew)
            for l in range(self.whole.sizes.L):
                nodes += self._layer(l, d)
        return nodes

    def _layer(self, l: int, d: int) -> list[Node]:
        T = self.whole.sizes.T
        for part in self.own:
            part.hoisting.aim(l, d, *self._input(l, d))
        arguments = self.layer_arguments(l, d) | self.operands | {"dst": self._output(l, d)}
        begin, end = partial(self._begin, l, d, arguments), partial(self._end, l, d)
        step = [partial(self._stage, l, d, index, arguments) for index in range(len(self.stages))]
        code = solo_steps(self.isa, self.whole.spec_for(l, d))
        if self.whole.work.may_go_solo:
            code.load()  # whatever T and MB are, so that others compile nothing
        if self.whole.partition.is_solo:
            steps = solo_call(
                code, [call for stage in step for call in stage(0)], self.whole.chunk, T
            )
            return self._solo([*begin(0), *self._first_chunk(0)], steps, [*end(0)])
        nodes = self.together(begin, self._first_chunk)
        if T == 1:  # a part delivers only its own units, so it need not wait for the others
            nodes += [node for stage in step[:-1] for node in self.together(stage)]
            return nodes + self.together(step[-1], end)
        body = list[Node]()
        for index, stage in enumerate(step):
            body += self.together(stage, partial(self._after_stage, index))
        return [*nodes, Repeat(body, T), *self.together(end)]

    def _solo(self, begin: list[Call], steps: Call, end: list[Call]) -> list[Node]:
        chunk, hoist = self.whole.chunk, self.own[0].hoisting.next_chunk()
        each_chunk = partial(Repeat, turns=ceil_div(self.whole.sizes.T, chunk), stride=chunk)
        if not self.whole.partition.is_fed:
            return [*begin, each_chunk([steps, hoist]), *end]
        both = Parallel([[steps], [hoist]])
        return [Parallel([begin, []]), each_chunk([both]), Parallel([end, []])]

    def _first_chunk(self, part: int) -> list[Call]:
        return self.own[part].hoisting.start()

    def _begin(self, l: int, d: int, arguments: dict[str, Any], part: int) -> Iterator[Call]:
        whole, format, states = self.whole, self.whole.spec.operand, self.own[part].states
        channels, units = self.columns(whole.sizes.SIC, part), self.columns(whole.sizes.DHC, part)
        operand, h = self.operands["operand"], states["h"]
        yield self.fetch("src_iter", l, d, operand, channels, format)
        # By way of the operand, so that an f32 state is quantized like any other.
        yield whole.copy(self.rows, operand, h, channels, (format, F32_FORMAT), is_padded=True)
        if "c" in states:
            yield self.fetch("src_iter_c", l, d, states["c"], units)
        if whole.problem.is_training:
            yield whole.copy(self.rows, h, arguments["states"], channels)
            if "c" in states:
                c_states = arguments["states"].plus(arguments["states_set_pitch"])
                yield whole.copy(self.rows, states["c"], c_states, units)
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
                column_sums=at.plus(panels.column_sums), gate=gate,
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

    def _stage(
        self, l: int, d: int, index: int, arguments: dict[str, Any], part: int
    ) -> list[Call]:
        whole, stage, (states, hoisting) = self.whole, self.stages[index], self.own[part]
        is_projection = index == len(self.groups)
        name, group = ("weights_projection", 0) if is_projection else ("weights_iter", index)
        panels, at = whole.matrix(name, l, d, group)
        units, product, calls = self.columns(panels.units, part), panels.product(at), list[Call]()
        arguments = arguments | states | self._tables(is_projection)
        arguments |= self.sweep_arguments(units, stage.gates, self.operands[stage.operand])
        if not is_projection:
            calls, rider = hoisting.before(index)
            arguments["input_sums"] = sums = hoisting.sums(index)
            product = product._replace(rider=rider)
            if whole.partition.is_fed:  # two steps are time enough for the way from another core
                arguments |= {"foreign": sums.plus(2 * sums.stride), "foreign_size": sums.stride}
        kernel = forward_stage(self.isa, stage, whole.spec_for(l, d))
        return [*calls, kernel(arguments, {"peephole": self.peephole}, product=product)]

    def _after_stage(self, index: int, part: int) -> list[Node]:
        return self.own[part].hoisting.after(index) if index < len(self.groups) else []

    def _end(self, l: int, d: int, part: int) -> Iterator[Call]:
        _, _, _, _, _, DHC, DIC = self.whole.sizes
        states = self.own[part].states
        yield from self.deliver(states["h"], "dst_iter", l, d, self.columns(DIC, part))
        if "c" in states:
            yield from self.deliver(states["c"], "dst_iter_c", l, d, self.columns(DHC, part))

    def _input(self, l: int, d: int) -> tuple[View, Format]:
        if l > 0:
            return self._output(l - 1, d), Format.of(self.whole.spec.dst)
        tensor, format = self.whole.tensor("src_layer")
        return self.by_time(tensor, d), format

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
