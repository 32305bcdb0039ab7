"""The backward equations of each cell, as epilogues of the product d·Uᵀ from the step after.

A step's gate gradients go into one row of the view "d", as sets of units: first the gates, then
what `Sets` lists. Later products turn many steps of those into the gradients of x and the weights.
The view "dh" carries the part of h's gradient that does not pass through U, and "dc" all of c's.
"""

import functools
from typing import NamedTuple

from pydnn.codegen.compile import kernel
from pydnn.codegen.dsl import F32, Arguments, Format, Value, constant, fma, select
from pydnn.codegen.isa import Isa
from pydnn.rnn.jit.activations import slope
from pydnn.rnn.jit.stage import CellSpec, Site, Stage, sweep
from pydnn.rnn.kinds import CellKind


class Sets:
    """The sets of a row of "d" that follow the gates."""

    RECURRENT = 3  # linear-before-reset GRU: the gradient of hU_o + b_3
    RESET_STATE = 3  # plain GRU: r·h
    ATTENTION = 4  # each unit's part of the attention's gradient
    PEEPHOLES = (4, 5, 6)  # each row's part of their gradients

    @staticmethod
    def unprojected(cell: CellSpec) -> int:
        """o·tanh(c)."""
        return 7 if cell.has_peephole else 4

    @staticmethod
    def count(cell: CellSpec) -> int:
        if cell.kind is CellKind.lstm:
            return Sets.unprojected(cell) + cell.has_projection
        return 4 + cell.kind.has_attention if cell.kind.is_gru else 1


class Gate(NamedTuple):
    value: Value
    slope: Value


def vanilla_rnn(at: "BackwardSite") -> None:
    at.store("d", at.take_dh() * at.gate(0).slope)


def lstm(at: "BackwardSite") -> None:
    cell = at.cell
    dh = at.sums[0] if cell.has_projection else at.take_dh()
    i, f, g, o = map(at.gate, range(4))
    c_before, c = at.read("states", set=1), at.read("states", set=1, ahead=1)
    squashed = at.activate(4, c)

    d_o = dh * squashed * o.slope
    dc = fma(dh * o.value, at.slope(4, c, squashed), at.load("dc"))
    if cell.has_peephole:
        dc = fma(d_o, at.parameter("peephole", 2), dc)
    d_g = dc * i.value * g.slope
    if cell.input_forget:
        d_i, d_f = dc * (g.value - c_before) * i.slope, at.zero
    else:
        d_i, d_f = dc * g.value * i.slope, dc * c_before * f.slope
    dc *= f.value

    if cell.has_peephole:
        dc = fma(d_i, at.parameter("peephole", 0), dc)
        dc = dc if cell.input_forget else fma(d_f, at.parameter("peephole", 1), dc)
        for set, part in zip(
            Sets.PEEPHOLES, (d_i * c_before, d_f * c_before, d_o * c), strict=True
        ):
            at.store("d", part, set)
    if cell.has_projection:
        at.store("d", at.rounded(o.value * squashed), Sets.unprojected(cell))
    for gate, gradient in enumerate((d_i, d_f, d_g, d_o)):
        at.store("d", gradient, gate)
    at.store("dc", dc)


def lstm_projection(at: "BackwardSite") -> None:
    at.store("d_projected", at.take_dh())


def gru_update(at: "BackwardSite") -> Value:
    """h' = ũ·h + (1 − ũ)·o with ũ = (1 − a)·u. Gives the candidate's gradient."""
    dh, u, o = at.dh(), at.gate(0), at.gate(2)
    d_kept, kept = (at.read("states") - o.value) * dh, u.value
    if at.cell.kind.has_attention:
        at.store("d", -d_kept * u.value, Sets.ATTENTION)
        d_kept, kept = (part * (1 - at.attention()) for part in (d_kept, kept))
    at.store("d", d_kept * u.slope, 0)
    at.store("d", d_o := (1 - kept) * dh * o.slope, 2)
    at.store("dh", kept * dh)
    return d_o


def gru_reset(at: "BackwardSite") -> None:
    r, h, d_reset_state = at.gate(1), at.read("states"), at.sums[0]
    at.store("d", h * d_reset_state * r.slope, 1)
    at.store("d", at.rounded(r.value * h), Sets.RESET_STATE)
    at.store("dh", fma(r.value, d_reset_state, at.load("dh")))


def lbr_gru(at: "BackwardSite") -> None:
    d_o, r = gru_update(at), at.gate(1)
    at.store("d", d_o * at.read("grid") * r.slope, 1)
    at.store("d", d_o * r.value, Sets.RECURRENT)


def stages(cell: CellSpec) -> list[Stage["BackwardSite"]]:
    """The first multiplies by U's first group of gates; a second, by the rest or the projection."""
    if cell.has_projection:
        return [Stage(lstm_projection, 1, "d", ahead=1), Stage(lstm, 1, "d_projected")]
    if cell.kind.is_gru and not cell.kind.is_lbr:
        return [Stage(gru_update, 1, "d", ahead=1), Stage(gru_reset, 1, "d_candidate")]
    equations = lbr_gru if cell.kind.is_lbr else lstm if cell.kind is CellKind.lstm else vanilla_rnn
    return [Stage(equations, 1, "d", ahead=1)]


class BackwardSite(Site):
    @property
    def zero(self) -> Value:
        return constant(0, F32.vector(self.span.lanes))

    def dh(self) -> Value:
        """The whole gradient of this step's output."""
        return self.read("diff_dst") + self.load("dh") + self.sums[0]

    def take_dh(self) -> Value:
        """`dh`, for a cell whose old state reaches the new one through U alone."""
        dh = self.dh()
        self.store("dh", self.zero)
        return dh

    def gate(self, gate: int) -> Gate:
        kept = self.read("gates", gate)
        if not self.cell.keeps_preactivation[gate]:
            return Gate(kept, self.slope(gate, kept, kept))
        x = self.clipped(kept)
        y = self.activate(gate, x)
        inner = self.slope(gate, x, y)
        if self.cell.clips:
            inner = select(abs(kept) > self.args.real("clip"), 0, inner)
        return Gate(y, inner)

    def slope(self, index: int, x: Value, y: Value) -> Value:
        return slope(self.cell.functions[index], x, y, *self.alpha_and_beta(index))

    def rounded(self, operand: Value) -> Value:
        """As the forward pass multiplied it."""
        return Format.of(self.cell.data).round(operand)


@kernel
def backward_stage(args: Arguments, isa: Isa, stage: Stage[BackwardSite], cell: CellSpec) -> None:
    sweep(args, isa, stage, cell.is_ragged, F32, functools.partial(BackwardSite, cell, isa))
