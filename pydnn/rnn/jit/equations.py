"""One layer of an RNN as a recurrence, which also says what goes where in the public workspace.

Its parameters have the names of the primitive's tensors, and those of the workspace begin with ws_.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pydnn.codegen.gemm import WeightFormat, weight_format
from pydnn.codegen.machine import Geometry
from pydnn.core.attr import FpMath
from pydnn.core.dtypes import DataType
from pydnn.core.prop import Prop
from pydnn.core.reorder import scale_array
from pydnn.graph import ROWS, Node, Step, constant, full, narrow, parameter, reshape
from pydnn.graph.cells import Advanced, CellEquations, Function, Kind, Weights
from pydnn.lower.scans import (
    Carry,
    Numerics,
    Recurrence,
    Schedule,
    Write,
    column_sums,
    differentiated,
    rounded,
    schedule,
)
from pydnn.rnn.activations import Activation
from pydnn.rnn.desc import RnnDesc
from pydnn.rnn.kinds import CellKind
from pydnn.rnn.problem import SCALINGS, RnnProblem
from pydnn.rnn.tensors import DESTINATIONS, WEIGHTS

_KINDS: dict[CellKind, Kind] = {
    CellKind.vanilla_rnn: "rnn",
    CellKind.lstm: "lstm",
    CellKind.gru: "gru",
    CellKind.augru: "gru",
    CellKind.lbr_gru: "lbr_gru",
    CellKind.lbr_augru: "lbr_gru",
}


class LayerScan(NamedTuple):
    schedule: Schedule
    parameters: Mapping[str, Node]
    numbers: Mapping[str, Node]
    """The values of parameters such as alpha and the scales, so that no kernel depends on them."""


def layer_of(problem: RnnProblem, geometry: Geometry) -> LayerScan:
    desc, attr = problem.desc, problem.attr
    fpmath = attr.fpmath if desc.dtype is DataType.f32 else FpMath.strict
    numerics = Numerics(weight_format(fpmath.matrices, DataType.f32, geometry))  # gradients are f32
    if problem.prop is not Prop.backward:
        projection = desc.weights_projection or desc.weights_iter
        usual, other = (
            weight_format(fpmath.matrices if held is DataType.f32 else held, desc.dtype, geometry)
            for held in (desc.weights_iter.dtype, projection.dtype)
        )
        exceptions = () if other == usual else (("weights_projection", other),)
        numerics = Numerics(usual, exceptions, desc.dtype, attr.data_scale, attr.data_shift)
    equations = _Equations(problem, numerics.format)
    recurrence = equations.backward() if problem.prop is Prop.backward else equations.forward()
    return LayerScan(schedule(recurrence, numerics), equations.parameters, equations.numbers)


@dataclass(frozen=True)
class _NarrowCell(CellEquations):
    types: Mapping[str, DataType] = field(default_factory=dict)
    quantization: Sequence[Node] = ()
    steps: Mapping[Node, Node] = field(default_factory=dict)
    """For each matrix of 8 bits, what one unit of a sum of codes is worth."""
    zero: Node | None = None
    """The code for 0 that the tile sees."""

    def rounded(self, what: Literal["h", "c", "operand"], value: Node) -> Node:
        dtype = self.types[what]
        return rounded(value, dtype, *(() if dtype.is_float else self.quantization))

    def linear(self, products: Sequence[tuple[Node, Node]], bias: Node | None) -> Node:
        """Σ (q − zero)·w = Σ q·w − zero·Σ w, and the last term joins the bias."""
        if self.zero is None:
            return super().linear(products, bias)
        first, *others = (column_sums(matrix) for _, matrix in products)
        step = self.steps[products[0][1]]
        excess = sum(others, first) * self.zero * step
        return super().linear(products, None) * step + (-excess if bias is None else bias - excess)


class _Equations:
    def __init__(self, problem: RnnProblem, format: WeightFormat) -> None:
        self._problem, self._desc = problem, problem.desc
        desc, self.numbers = problem.desc, dict[str, Node]()
        self.parameters = {
            name: parameter(name, md.dims[2:] if name in WEIGHTS else (ROWS, md.dims[-1]))
            for name, md in desc.tensors.items()
            if name != "lengths"
        }
        _, _, _, _, SIC, DHC, DIC = desc.sizes
        self.parameters["dst_layer"] = parameter("dst_layer", (ROWS, DIC))
        weights = _weights_of(self.parameters)
        self._cell = cell = self._narrow_cell(weights, format)

        first = self.parameters.get("src_iter", full((ROWS, SIC), 0))
        self._firsts = {"h": first if desc.dtype.is_float else cell.rounded("h", first)}
        # With a projection, a single step may give a state of another size than it takes.
        self._olds = {"h": parameter("%h", first.shape) if SIC == DIC else self._firsts["h"]}
        if desc.cell is CellKind.lstm:
            self._firsts["c"] = self.parameters.get("src_iter_c", full((ROWS, DHC), 0))
            self._olds["c"] = parameter("%c", (ROWS, DHC))
        x, attention = self.parameters["src_layer"], self.parameters.get("attention")
        self._step: Advanced = cell(weights, x, self._olds["h"], self._olds.get("c"), attention)

    def forward(self, saves: bool = True) -> Recurrence:
        h, is_narrow = self._step.h, self._desc.dst_layer.dtype is not DataType.f32
        output = self._cell.rounded("operand", h) if is_narrow and h.op != "rounded" else h
        carries, writes = list[Carry](), [Write(self.parameters["dst_layer"], output)]
        before, after = list[Write](), list[Write]()
        for (name, old), new in zip(self._olds.items(), self._step, strict=False):
            assert isinstance(new, Node)
            last = self.parameters.get("dst_iter" if name == "h" else "dst_iter_c")
            if is_carried := old is not self._firsts[name]:
                carries.append(Carry(old, self._firsts[name], new))
            if last is not None:
                (after if is_carried else writes).append(Write(last, old if is_carried else new))
            if saves and self._problem.is_training:
                before.append(Write(parameter(f"ws_first_{name}", old.shape), self._firsts[name]))
                writes.append(Write(parameter(f"ws_new_{name}", new.shape), new))
        if saves and self._problem.is_training:
            writes += self._kept()
        return Recurrence(tuple(carries), tuple(writes), tuple(before), tuple(after))

    def backward(self) -> Recurrence:
        step, known = self._step, {value: to for to, value in self._kept()}
        for gate, (z, y) in enumerate(zip(step.z, step.gates, strict=True)):
            if y in known and self._desc.functions[gate].name == "relu":
                known[z] = known[y]  # it has the same sign
        known |= {old: parameter(f"ws_old_{name}", old.shape) for name, old in self._olds.items()}
        if step.c is not None:
            known[step.c] = parameter("ws_new_c", step.c.shape)
        wanted = [x for name, x in self.parameters.items() if name not in DESTINATIONS]
        return differentiated(self.forward(saves=False), wanted, DESTINATIONS, known=known).backward

    def _kept(self) -> list[Write]:
        step, desc = self._step, self._desc
        gates = parameter("ws_gates", (ROWS, desc.cell.gates * desc.sizes.DHC))
        writes = [
            Write(
                narrow(gates, 1, gate * y.shape[1], y.shape[1]),
                z if desc.keeps_preactivation(gate) else y,
            )
            for gate, (z, y) in enumerate(zip(step.z, step.gates, strict=True))
        ]
        if step.grid is not None:
            writes.append(Write(parameter("ws_grid", step.grid.shape), step.grid))
        return writes

    def _narrow_cell(self, weights: Weights, format: WeightFormat) -> _NarrowCell:
        desc, attr = self._desc, self._problem.attr
        is_exact = attr.exact_state and not desc.dtype.is_float
        types = {
            "h": DataType.f32 if is_exact else desc.dtype,
            "c": desc.c_dtype,
            "operand": desc.dtype,
        }
        cell = _NarrowCell(
            _KINDS[desc.cell],
            [self._function(index, function) for index, function in enumerate(desc.functions)],
            None if desc.clip is None else self._number("clip", desc.clip),
            desc.input_forget,
            types=types,
        )
        if desc.dtype.is_float:
            return cell
        by_gate = _by_gate(self._steps("weights_iter"))
        steps = dict(zip([*weights.W, *weights.U], by_gate * 2, strict=True))
        if weights.projection is not None:
            steps[weights.projection] = self._steps("weights_projection")
        scale, shift = np.float32(attr.data_scale), attr.data_shift
        numbers: dict[str, ArrayLike] = {"scale": scale, "shift": shift, "step": 1 / scale}
        zero = self._number("zero", shift + format.operand(desc.dtype).offset)
        quantization = [self._number(*each) for each in numbers.items()]
        return replace(cell, quantization=quantization, steps=steps, zero=zero)

    def _function(self, index: int, function: Activation) -> Function:
        name, alpha, beta = function
        if name in ("relu", "leaky_relu") and alpha == 0:
            return Function(name)
        return Function(
            name, self._number(f"alpha{index}", alpha), self._number(f"beta{index}", beta)
        )

    def _steps(self, name: str) -> Node:
        dims, attr = getattr(self._desc, name).dims, self._problem.attr
        scales = np.broadcast_to(scale_array(dims, attr, SCALINGS[name]), dims[3:])
        return self._number(f"steps of {name}", 1 / (attr.data_scale * scales))

    def _number(self, name: str, value: ArrayLike) -> Node:
        self.numbers[name] = constant(value, np.float32)
        return parameter(name, self.numbers[name].shape)


def plain_step(desc: RnnDesc) -> tuple[Step, Advanced]:
    """One step that rounds nothing, whose output is h, and all that it computes."""
    (_, _, _, SLC, SIC, DHC, _), dtype = desc.sizes, desc.dtype.numpy
    widths = {"src_layer": SLC, "attention": 1, "src_iter": SIC, "src_iter_c": DHC}
    x, attention, h, c = (parameter(name, (ROWS, n), dtype) for name, n in widths.items())
    weights = {
        name: parameter(name, md.dims[2:], dtype)
        for name, md in desc.tensors.items()
        if name in WEIGHTS
    }
    functions = [Function(*each) for each in desc.functions]
    equations = CellEquations(_KINDS[desc.cell], functions, desc.clip, desc.input_forget)
    new = equations(_weights_of(weights), x, h, c, attention if desc.attention else None)
    inputs = (x, attention) if desc.attention else (x,)
    states, nexts = ((h,), (new.h,)) if new.c is None else ((h, c), (new.h, new.c))
    return Step(inputs, states, (), (*weights.values(),), nexts, (new.h,)), new


def _weights_of(parameters: Mapping[str, Node]) -> Weights:
    W, U, b, peephole = (
        _by_gate(parameters[name]) if name in parameters else ()
        for name in ("weights_layer", "weights_iter", "bias", "weights_peephole")
    )
    return Weights(W, U, b, peephole, parameters.get("weights_projection"))


def _by_gate(weight: Node) -> list[Node]:
    """The gates lie on the last axis but one."""
    *rows, gates, units = weight.shape
    return [
        reshape(narrow(weight, len(rows), gate, 1), (*rows, units)) for gate in range(int(gates))
    ]
