"""Packed RNN weights. They depend on cell, channels, type, geometry and pass, and on nothing else.

Forward, a matrix's gates are columns: x·W gives all of them. Backward it is transposed and its
gates are segments of the reduction: d·Wᵀ sums over them. Gradients are f32, so those weights are.
"""

import functools
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from pydnn.codegen.dsl import Address
from pydnn.codegen.gemm import PANEL, Panels, Precision, Source, precision_for
from pydnn.codegen.isa import Geometry, Isa, current_isa
from pydnn.codegen.runtime import Node, Planning, Tensor, parallel, run_once
from pydnn.core.arithmetic import split
from pydnn.core.dtypes import Array, DataType
from pydnn.core.memory import streaming_zeros
from pydnn.rnn.kinds import CellKind, Prop
from pydnn.rnn.problem import RnnProblem

_BYTES_WORTH_A_THREAD = 128 * 1024


def gate_groups(cell: CellKind) -> tuple[range, ...]:
    """The gates that one product computes. A plain GRU's candidate has to wait for r."""
    return (range(2), range(2, 3)) if cell.is_gru and not cell.is_lbr else (range(cell.gates),)


@dataclass(frozen=True)
class WeightsLayout:
    """For each layer and direction, one packed matrix for each group of gates."""

    owner: str
    dims: tuple[int, ...]
    dtype: DataType
    geometry: Geometry
    groups: tuple[range, ...]
    is_transposed: bool

    @classmethod
    def of(cls, problem: RnnProblem, name: str, geometry: Geometry) -> "WeightsLayout":
        md, cell, is_backward = (
            getattr(problem.desc, name),
            problem.desc.cell,
            problem.prop is Prop.backward,
        )
        if name == "weights_projection":
            groups: tuple[range, ...] = (range(1),)
        elif name == "weights_layer" and is_backward:
            groups = (range(cell.gates),)
        else:
            groups = gate_groups(cell)
        return cls(problem.owner(name), md.dims, md.dtype, geometry, groups, is_backward)

    def pack(self, plain: Array) -> Array:
        matrices = Matrices(self, self._host_isa())
        data = streaming_zeros(matrices.size)

        def program(planning: Planning) -> list[Node]:
            source, to = planning.tensor("plain", contiguous=None), planning.tensor("packed")
            return matrices.pack(source, to.address, planning.threads)

        run_once(program, {"plain": plain}, {"packed": data})
        return data

    def unpack(self, data: Array) -> Array:
        matrices = Matrices(self, self._host_isa())
        L, D, channels, *_, units = self.dims
        plain = np.empty((L, D, channels, self.groups[-1].stop, units), self.dtype.numpy)
        for l, d in np.ndindex(L, D):
            for group, (gates, panels) in enumerate(zip(self.groups, matrices.panels, strict=True)):
                values = panels.unpack(data[matrices.offset(l, d, group) :])
                plain[l, d, :, gates.start : gates.stop] = (
                    values[:, :, 0].transpose(2, 0, 1) if self.is_transposed else values[0]
                )
        return plain.reshape(self.dims)

    def _host_isa(self) -> Isa:
        return Isa(self.geometry, current_isa().target)


class Matrices:
    """Where each matrix of a layout lies, and how to fill them."""

    def __init__(self, layout: WeightsLayout, isa: Isa) -> None:
        self.layout, self._lanes = layout, isa.lanes
        self._L, self._D, channels, *_, units = layout.dims
        if layout.is_transposed:
            shape = functools.partial(Panels, isa, Precision(), units, channels, 1)
        else:
            precision = precision_for(layout.dtype, isa.geometry)
            shape = functools.partial(Panels, isa, precision, channels, units)
        self.panels = [shape(len(gates)) for gates in layout.groups]
        self._starts = [0, *accumulate(panels.size for panels in self.panels)]
        self.size = self.offset(self._L, 0, 0)

    def offset(self, l: int, d: int, group: int) -> int:
        return (l * self._D + d) * self._starts[-1] + self._starts[group]

    def pack(self, plain: Tensor, to: Address, threads: int) -> list[Node]:
        threads = min(threads, 1 + self.size // _BYTES_WORTH_A_THREAD)
        parts = split(self.panels[0].units, threads, PANEL * self._lanes)
        return parallel([self._pack_units(plain, to, units) for units in parts])

    def _pack_units(self, plain: Tensor, to: Address, units: range) -> list[Node]:
        layout, calls = self.layout, list[Node]()
        channel_stride, unit_stride = plain.strides[2], plain.strides[-1]
        gate_stride = plain.strides[3] if len(layout.dims) == 5 else 0
        for l, d in np.ndindex(self._L, self._D):
            for group, (gates, panels) in enumerate(zip(layout.groups, self.panels, strict=True)):
                at = to.plus(self.offset(l, d, group))
                for segment, gate in enumerate(gates if layout.is_transposed else gates[:1]):
                    first = plain.at(l, d).plus(gate * gate_stride)
                    if layout.is_transposed:
                        source = Source(first, unit_stride, channel_stride)
                    else:
                        source = Source(first, channel_stride, unit_stride, gate_stride)
                    calls.append(panels.pack(source, layout.dtype, at, units, segment))
        return calls
