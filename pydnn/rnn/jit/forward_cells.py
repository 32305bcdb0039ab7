"""The forward equations of each cell, as epilogues of the recurrent product."""

import functools
from typing import NamedTuple

from pydnn.codegen.compile import kernel
from pydnn.codegen.dsl import (
    F32,
    F32_FORMAT,
    I32,
    Arguments,
    Format,
    Span,
    Type,
    Value,
    first_lanes,
    fma,
    loop,
    minimum,
    select,
)
from pydnn.codegen.gemm import gate_columns
from pydnn.codegen.isa import Isa
from pydnn.core.dtypes import DataType
from pydnn.rnn.jit.rows import Row
from pydnn.rnn.jit.stage import CellSpec, Site, Stage, sweep
from pydnn.rnn.kinds import CellKind


def vanilla_rnn(at: "ForwardSite") -> None:
    at.emit_h(at.gate(0, at.total(0)))


def lstm(at: "ForwardSite") -> None:
    def peeping(gate: int, peephole: int, c: Value) -> Value:
        x = at.total(gate)
        return fma(at.parameter("peephole", peephole), c, x) if at.cell.has_peephole else x

    c = at.load("c")
    i = at.gate(0, peeping(0, 0, c))
    f = at.keep(1, 1 - i) if at.cell.input_forget else at.gate(1, peeping(1, 1, c))
    g = at.gate(2, at.total(2))
    c = at.emit_c(fma(f, c, i * g))
    o = at.gate(3, peeping(3, 2, c))
    h = o * at.activate(4, c)
    if at.cell.has_projection:
        at.pass_on("inner", h, at.spec.inner)
    else:
        at.emit_h(h)


def lstm_projection(at: "ForwardSite") -> None:
    h = at.sums[0]
    at.emit_h(h if h.type.is_float else at.real(h, 0))


def gru_gates(at: "ForwardSite") -> None:
    at.store("update", at.gate(0, at.total(0)))
    at.pass_on("inner", at.gate(1, at.total(1)) * at.load("h"), at.spec.inner)


def gru_candidate(at: "ForwardSite") -> None:
    _blend(at, at.load("update"), at.gate(2, at.real(at.input_sum(0) + at.sums[0], 2)))


def lbr_gru(at: "ForwardSite") -> None:
    u, r = at.gate(0, at.total(0)), at.gate(1, at.total(1))
    recurrent = at.real(at.sums[2], 3)
    if at.spec.is_training:
        at.write("grid", recurrent)
    _blend(at, u, at.gate(2, fma(r, recurrent, at.real(at.input_sum(2), 2))))


def _blend(at: "ForwardSite", u: Value, o: Value) -> None:
    if at.cell.kind.has_attention:
        u = (1 - at.attention()) * u
    at.emit_h(fma(1 - u, o, u * at.load("h")))


def stages(cell: CellSpec) -> list[Stage["ForwardSite"]]:
    """One for each group of gates, and then one for the projection."""
    if cell.kind is CellKind.lstm:
        projection = [Stage(lstm_projection, 1, "inner")] if cell.has_projection else []
        return [Stage(lstm, 4, "operand"), *projection]
    if cell.kind.is_lbr:
        return [Stage(lbr_gru, 3, "operand")]
    if cell.kind.is_gru:
        return [Stage(gru_gates, 2, "operand"), Stage(gru_candidate, 1, "inner")]
    return [Stage(vanilla_rnn, 1, "operand")]


class ForwardSpec(NamedTuple):
    cell: CellSpec
    is_training: bool
    operand: Format
    """How the tile wants h."""
    inner: Format
    """How it wants the operand of a step's second stage."""
    c: DataType
    dst: DataType
    adds_to_dst: bool

    @property
    def sum_type(self) -> Type:
        return F32 if self.cell.data.is_float else I32


class ForwardSite(Site):
    def __init__(
        self, spec: ForwardSpec, isa: Isa, row: Row, span: Span, sums: list[Value]
    ) -> None:
        super().__init__(spec.cell, isa, row, span, sums)
        self.spec = spec

    def input_sum(self, gate: int) -> Value:
        """x·W, which was computed for many steps at once, in the order of the tile's sums."""
        gates, lanes = len(self.sums), self.isa.lanes
        start = self.row.of("input_sums").view(self.sums[0].type.scalar) + self.span.at * gates
        return gate_columns(start, self.span, gate, gates, lanes)

    def total(self, gate: int) -> Value:
        """xW + hU + b."""
        if self.cell.data.is_float:  # hU comes last, since the step waits for it
            return self.real(self.input_sum(gate), gate) + self.sums[gate]
        return self.real(self.input_sum(gate) + self.sums[gate], gate)

    def real(self, sums: Value, bias: int) -> Value:
        """Sums plus a row of the bias. For 8 bits, `fold_shift` has put the shift into that."""
        if sums.type.is_float:
            return sums + self.parameter("bias", bias)
        return fma(sums.to(F32), self.parameter("steps", bias), self.parameter("bias", bias))

    def gate(self, gate: int, x: Value) -> Value:
        y = self.activate(gate, self.clipped(x))
        self.keep(gate, x if self.cell.keeps_preactivation[gate] else y)
        return y

    def keep(self, gate: int, value: Value) -> Value:
        if self.spec.is_training:
            self.write("gates", value, gate)
        return value

    def pass_on(self, view: str, value: Value, format: Format, ahead: int = 0) -> None:
        """Leave an operand for a later product. A dot product may read a lane past the last."""
        if self.span.count is not None and format.size < F32.size:
            value = select(first_lanes(self.span.count, self.span.lanes), value, 0)
        self.publish(view, value, ahead, format)

    def emit_c(self, c: Value) -> Value:
        self.store("c", c := Format.of(self.spec.c).round(c))
        if self.spec.is_training:
            self.write("states", c, set=1, ahead=1)
        return c

    def emit_h(self, exact: Value) -> None:
        self.pass_on("operand", exact, self.spec.operand, ahead=1)
        self.store("h", h := Format.of(self.cell.data).round(exact, self.scales))
        if self.spec.is_training:
            self.write("states", h, ahead=1)
        dst = Format.of(self.spec.dst)
        if self.spec.adds_to_dst:
            self.write("dst", self.read("dst", format=dst) + h, format=dst)
        else:
            self.write("dst", h if dst == F32_FORMAT else exact, format=dst)


@kernel
def forward_stage(args: Arguments, isa: Isa, stage: Stage[ForwardSite], spec: ForwardSpec) -> None:
    make_site = functools.partial(ForwardSite, spec, isa)
    sweep(args, isa, stage, spec.cell.is_ragged, spec.sum_type, make_site)


@kernel
def fold_shift(args: Arguments, isa: Isa) -> None:
    """Σ (q − shift)·w = Σ q·w − shift·Σ w. Move the last term into one row of the bias."""
    bias, steps = args.pointer("bias", F32), args.pointer("steps", F32)
    column_sums, gates, lanes = args.pointer("column_sums", I32), args.integer("gates"), isa.lanes
    first, stop = args.integers("units", 2)
    with loop(first, stop, lanes) as unit:
        column = unit * gates + args.integer("gate") * minimum(stop - unit, lanes)
        sums = (column_sums + column).load(lanes, minimum(stop - unit, lanes))
        excess = sums.to(F32) * args.real("shift")
        (bias + unit).store(fma(-excess, (steps + unit).load(lanes), (bias + unit).load(lanes)))
