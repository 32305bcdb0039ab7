"""The backward program. For each direction and layer from the top, and each crew:

    fetch the gradient of the final state
    for each chunk of steps, from the last:
        for each step, for each stage:  d·Uᵀ and the gate math, which gives that step's d
        transpose the chunk's x and h
        diff_W += xᵀ·d,  diff_U += hᵀ·d,  diff_b += 1ᵀ·d,  diff_x = d·Wᵀ,  each a large GEMM
    deliver the gradient of the initial state

Threads that divide the batch keep weight gradients of their own, which are summed after each layer.
Directions take turns, since both add to the gradients of the input and of the attention.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pydnn.codegen.compile import Call
from pydnn.codegen.dsl import F32_FORMAT, Address, Count
from pydnn.codegen.gemm import (
    Panels,
    Precision,
    Product,
    Source,
    added_product,
    raw_product,
    transpose,
)
from pydnn.codegen.isa import Isa
from pydnn.codegen.runtime import Node, Planning, Repeat, Tensor, parallel, row_pitch, side_by_side
from pydnn.core.arithmetic import ceil_div, split
from pydnn.core.dtypes import DataType
from pydnn.rnn.jit.backward_cells import Sets, backward_stage, stages
from pydnn.rnn.jit.crew import F32_SIZE, Pass, Share
from pydnn.rnn.jit.partition import block_vectors
from pydnn.rnn.jit.rows import Rows, View, add_row_sums
from pydnn.rnn.kinds import CellKind, Direction
from pydnn.rnn.problem import RnnProblem
from pydnn.rnn.tensors import WEIGHTS


class _Gradient(NamedTuple):
    """One layer's gradient of some weights, as [rows][sets][units]."""

    address: Address
    row_pitch: int
    set_pitch: int


class _Term(NamedTuple):
    """The set `set` of the gradient of `weights` gets `left`ᵀ times a set of d."""

    weights: str
    set: int
    left: str


class BackwardPass(Pass):
    def __init__(self, problem: RnnProblem, isa: Isa, planning: Planning) -> None:
        super().__init__(problem, isa, planning, directions=1)
        # A layer has taken a chunk of its diff_dst before it writes diff_src there.
        self.between = self.sequence(self.sizes.DIC * (self.sizes.L > 1), F32_SIZE)
        self.ones = View(planning.constant(np.ones(self.chunk_rows, np.float32)))
        self.shapes = {name: self._shape(name) for name in WEIGHTS if name in planning}
        self.terms = self._terms()

    def program(self) -> list[Node]:
        nodes = self.packing
        if self.cell.is_ragged:
            nodes += self.cleared("diff_src_layer")
        if self.cell.kind.has_attention:
            nodes += self.cleared("diff_attention")
        count, turns = self.partition.shares, self.turns
        shares = [_BackwardShare(self, is_first=index == 0) for index in range(count)]
        for d in range(len(self.reversals) if self.batches else 0):
            for l in reversed(range(self.sizes.L)):
                nodes += side_by_side([
                    share.program(range(index * turns, (index + 1) * turns), l, d)
                    for index, share in enumerate(shares)
                ])  # fmt: skip
                nodes += self._gather_gradients(shares, l, d)
        return nodes

    def gradient(self, name: str, l: int, d: int) -> _Gradient:
        tensor = self.planning.tensor(f"diff_{name}")
        if name == "weights_projection":
            return _Gradient(tensor.at(l, d), tensor.strides[2], 0)
        return _Gradient(tensor.at(l, d), tensor.strides[-3], tensor.strides[-2])

    def _shape(self, name: str) -> tuple[int, int, int]:
        dims = getattr(self.desc, name).dims
        if name == "weights_projection":
            return dims[2], 1, dims[3]
        return dims[2] if len(dims) == 5 else 1, dims[-2], dims[-1]

    def _terms(self) -> dict[int, list[_Term]]:
        """By set of d."""
        kind, terms = self.cell.kind, dict[int, list[_Term]]()
        for gate in range(kind.gates):
            terms[gate] = [_Term("weights_layer", gate, "x"), _Term("bias", gate, "ones")]
            if kind.is_lbr and gate == 2:
                terms[Sets.RECURRENT] = [_Term("weights_iter", 2, "h"), _Term("bias", 3, "ones")]
            else:
                terms[gate].append(
                    _Term("weights_iter", gate, "inner" if kind.is_gru and gate == 2 else "h")
                )
        if self.cell.has_peephole:
            for index, set in enumerate(Sets.PEEPHOLES):
                terms[set] = [_Term("weights_peephole", index, "ones")]
        return {set: [t for t in some if t.weights in self.shapes] for set, some in terms.items()}

    def _gather_gradients(self, shares: list["_BackwardShare"], l: int, d: int) -> list[Node]:
        calls: list[list[Node]] = [[] for _ in range(self.partition.threads)]
        for name, (rows, sets, units) in self.shapes.items():
            for mine, some in zip(calls, split(rows, len(calls)), strict=False):
                to, *sources = (
                    View(at.address.plus(some.start * at.row_pitch), at.set_pitch, at.row_pitch)
                    for at in (share.gradient(name, l, d) for share in shares)
                )
                extent = Rows(sets, len(some))
                mine += (
                    self.copy(extent, source, to, range(units), span=rows, adds=True)
                    for source in sources
                )
        return parallel([mine for mine in calls if mine])


class _BackwardShare(Share):
    whole: BackwardPass

    def __init__(self, whole: BackwardPass, is_first: bool) -> None:
        super().__init__(whole)
        _, _, _, SLC, SIC, DHC, DIC = whole.sizes
        cell, scratch = whole.cell, self.planning.scratch
        self.dh, self.dc = self.state_buffer(max(SIC, DIC)), self.state_buffer(DHC)
        self.peephole = scratch(3 * cell.has_peephole * whole.set_pitch)
        self.d = self.chunk_buffer(Sets.count(cell) * whole.set_pitch // F32_SIZE)
        self.d_projected = self.chunk_buffer(DIC * cell.has_projection)
        self.x, self.h = self.chunk_buffer(SLC), self.chunk_buffer(SIC)
        self.widths = {"x": SLC, "h": SIC, "inner": DHC * (len(stages(cell)) > 1)}
        pitch = row_pitch(whole.padded(whole.chunk_rows) * F32_SIZE)
        self.lefts = {
            name: View(scratch(whole.padded(n) * pitch), pitch) for name, n in self.widths.items()
        }
        self.lefts["ones"] = whole.ones
        self.packed_d = [
            scratch(max(self._panels(self.columns(width, part)).size for width in (DHC, DIC)))
            for part in self.parts
        ]
        self.own_gradients = {
            name: _Gradient(
                scratch(rows * sets * whole.set_pitch), sets * whole.set_pitch, whole.set_pitch
            )
            for name, (rows, sets, _) in ({} if is_first else whole.shapes).items()
        }

    def gradient(self, name: str, l: int, d: int) -> _Gradient:
        return self.own_gradients.get(name) or self.whole.gradient(name, l, d)

    def program(self, crews: range, l: int, d: int) -> list[Node]:
        T, chunk = self.whole.sizes.T, self.whole.chunk
        nodes = self.together(self._clear_own_gradients)
        for crew in crews:
            self.enlist(crew)
            arguments, step = self._arguments(l, d), list[Node]()
            for index in range(len(stages(self.whole.cell))):
                step += self.together(partial(self._stage, l, d, index, arguments))
            body = [
                Repeat(step, chunk, limit=T, backwards=True),
                *self.together(partial(self._transpose_inputs, l, d)),
                *self.together(partial(self._multiply_chunk, l, d)),
            ]
            nodes += self.together(partial(self._begin, l, d))
            nodes.append(Repeat(body, ceil_div(T, chunk), chunk, backwards=True))
            nodes += self.together(partial(self._end, l, d))
        return nodes

    def _clear_own_gradients(self, part: int) -> Iterator[Call]:
        whole = self.whole
        for name, gradient in self.own_gradients.items():
            rows, sets, units = whole.shapes[name]
            to = View(gradient.address, gradient.set_pitch)
            yield whole.copy(Rows(rows * sets), whole.zeros, to, self.columns(units, part))

    def _begin(self, l: int, d: int, part: int) -> Iterator[Call]:
        whole, (_, _, _, _, SIC, DHC, DIC) = self.whole, self.whole.sizes
        channels = self.columns(max(SIC, DIC), part)
        if SIC > DIC:
            yield whole.copy(self.rows, whole.zeros, self.dh, channels)
        yield self.fetch(
            "diff_dst_iter",
            l,
            d,
            self.dh,
            range(channels.start, max(channels.start, min(channels.stop, DIC))),
        )
        if whole.cell.kind is CellKind.lstm:
            yield self.fetch("diff_dst_iter_c", l, d, self.dc, self.columns(DHC, part))
        if whole.cell.has_peephole:
            yield self.fetch_table(
                "weights_peephole", l, d, self.peephole, 3, self.columns(DHC, part)
            )

    def _arguments(self, l: int, d: int) -> dict[str, Any]:
        whole, gradients = self.whole, self.by_chunk(self.d)
        if l < whole.sizes.L - 1:
            diff_dst = self.by_time(whole.between, d)
        else:
            first_channel = d * whole.sizes.DIC if whole.desc.direction is Direction.concat else 0
            diff_dst = self.by_time(whole.tensor("diff_dst_layer")[0], d, first_channel)
        return self.layer_arguments(l, d) | {
            "diff_dst": diff_dst, "dh": self.dh, "dc": self.dc, "peephole": self.peephole,
            "d": gradients, "d_set_pitch": whole.set_pitch,
            "d_candidate": gradients.plus(2 * whole.set_pitch),
            "d_projected": self.by_chunk(self.d_projected),
        }  # fmt: skip

    def _stage(
        self, l: int, d: int, index: int, arguments: dict[str, Any], part: int
    ) -> list[Call]:
        whole, stage = self.whole, stages(self.whole.cell)[index]
        if index == 0:
            width, product = whole.sizes.DIC, self._recurrent_product(l, d)
        else:
            name, group = (
                ("weights_projection", 0) if whole.cell.has_projection else ("weights_iter", 1)
            )
            panels, at = whole.matrix(name, l, d, group)
            width, product = whole.sizes.DHC, panels.product(at)
        sweep = self.sweep_arguments(self.columns(width, part), 1, arguments[stage.operand])
        return [backward_stage(self.isa, stage, whole.cell)(arguments, sweep, product=product)]

    def _recurrent_product(self, l: int, d: int) -> Product:
        panels, at = self.whole.matrix("weights_iter", l, d)
        sets = (0, 1, Sets.RECURRENT) if self.whole.cell.kind.is_lbr else range(panels.segments)
        return panels.product(at, self._offsets(*sets))

    def _transpose_inputs(self, l: int, d: int, part: int) -> Iterator[Call]:
        whole = self.whole
        if l == 0:
            tensor, format = whole.tensor("src_layer")
            x = self.by_time(tensor, d)
        else:
            x, format = self._states(l - 1, d, first_step=1), F32_FORMAT
        columns = {name: self.columns(width, part) for name, width in self.widths.items()}
        fetch = partial(whole.copy, self.rows, span=whole.chunk, is_padded=True)
        yield fetch(x, self.by_chunk(self.x), columns["x"], (format, F32_FORMAT))
        yield fetch(self._states(l, d, first_step=0), self.by_chunk(self.h), columns["h"])
        inner = Sets.unprojected(whole.cell) if whole.cell.has_projection else Sets.RESET_STATE
        sources = {"x": self.x, "h": self.h, "inner": self.d.plus(inner * whole.set_pitch)}
        for name, source in sources.items():
            if some := columns[name]:
                to = self.lefts[name]
                yield transpose(self.isa)(
                    source=source.address.plus(some.start * F32_SIZE), source_pitch=source.pitch,
                    to=to.address.plus(some.start * to.pitch), to_pitch=to.pitch,
                    rows=self.rows.in_steps(whole.chunk), columns=len(some),
                )  # fmt: skip

    def _multiply_chunk(self, l: int, d: int, part: int) -> Iterator[Call]:
        whole, units = self.whole, self.columns(self.whole.sizes.DHC, part)
        for set, terms in whole.terms.items():
            yield from self._add_terms(l, d, part, self.d.plus(set * whole.set_pitch), units, terms)
        if whole.cell.has_projection:
            channels, terms = (
                self.columns(whole.sizes.DIC, part),
                [_Term("weights_projection", 0, "inner")],
            )
            yield from self._add_terms(l, d, part, self.d_projected, channels, terms)
        if whole.cell.kind.has_attention and part == 0:
            yield add_row_sums(self.isa, whole.cell.is_ragged)(
                rows=self.rows, span=whole.chunk, columns=whole.sizes.DHC,
                source=self.by_chunk(self.d).plus(Sets.ATTENTION * whole.set_pitch),
                to=self.by_time(whole.tensor("diff_attention")[0], d),
            )  # fmt: skip
        yield from self._input_gradient(l, d, self.columns(whole.sizes.SLC, part))

    def _add_terms(
        self, l: int, d: int, part: int, right: View, units: range, terms: list[_Term]
    ) -> Iterator[Call]:
        if not units:
            return
        panels, at, depth = (
            self._panels(units),
            self.packed_d[part],
            self.rows.in_steps(self.whole.chunk),
        )
        source = Source(right.address.plus(units.start * F32_SIZE), right.pitch, F32_SIZE)
        yield panels.pack(source, DataType.f32, at, depth=depth)
        for term in terms:
            left, to = self.lefts[term.left], self.gradient(term.weights, l, d)
            rows, _, _ = self.whole.shapes[term.weights]
            yield added_product(self.isa)(
                operand=left.address,
                operand_pitch=left.pitch,
                rows=Count(rows),
                columns=len(units),
                to=to.address.plus(term.set * to.set_pitch + units.start * F32_SIZE),
                to_pitch=to.row_pitch,
                block=block_vectors(rows, 1, self.isa.geometry),
                **panels.product(at, depth=depth).arguments(),
            )

    def _input_gradient(self, l: int, d: int, channels: range) -> Iterator[Call]:
        """It takes the place of the chunk's x, which is transposed by now."""
        whole, lanes = self.whole, self.isa.lanes
        panels, at = whole.matrix("weights_layer", l, d)
        yield raw_product(self.isa)(
            operand=self.d.address,
            operand_pitch=self.d.pitch,
            rows=self.rows.in_steps(whole.chunk),
            sums=self.x.address,
            sums_pitch=self.x.pitch,
            vectors=(channels.start // lanes, ceil_div(channels.stop, lanes)),
            block=block_vectors(whole.chunk_rows, 1, self.isa.geometry),
            **panels.product(at, self._offsets(*range(panels.segments))).arguments(),
        )
        to: Tensor = whole.between if l > 0 else whole.tensor("diff_src_layer")[0]
        source, adds = self.by_chunk(self.x), l == 0 and d == 1
        yield whole.copy(
            self.rows, source, self.by_time(to, d), channels, span=whole.chunk, adds=adds
        )

    def _end(self, l: int, d: int, part: int) -> Iterator[Call]:
        whole = self.whole
        if whole.desc.src_iter is None:
            return
        channels, product = self.columns(whole.sizes.SIC, part), self._recurrent_product(l, d)
        skipped = channels.start // (2 * self.isa.lanes) * product.panel_pitch
        yield added_product(self.isa)(
            operand=self.d.address, operand_pitch=self.d.pitch, rows=self.rows.in_steps(1),
            to=self.dh.address.plus(channels.start * F32_SIZE), to_pitch=self.dh.pitch,
            columns=len(channels), block=block_vectors(self.rows.size, 1, self.isa.geometry),
            **product._replace(weights=product.weights.plus(skipped)).arguments(),
        )  # fmt: skip
        yield from self.deliver(self.dh, "diff_src_iter", l, d, channels)
        yield from self.deliver(
            self.dc, "diff_src_iter_c", l, d, self.columns(whole.sizes.DHC, part)
        )

    def _states(self, l: int, d: int, first_step: int) -> View:
        states = self.whole.region("states", l + 1, d)
        return self.by_step(states.at(first_step), states.strides[0], states.strides[2])

    def _panels(self, units: range) -> Panels:
        return Panels(self.isa, Precision(), self.whole.chunk_rows, self.whole.padded(len(units)))

    def _offsets(self, *sets: int) -> Address:
        return self.planning.constant(np.array(sets, np.int64) * self.whole.set_pitch)
