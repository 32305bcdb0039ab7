"""Packed filters. `reorder` packs with NumPy, once; a plain filter is packed natively each call."""

import math
from dataclasses import dataclass

import numpy as np

from pydnn.codegen.dsl import F32, Address, Pointer, Value
from pydnn.codegen.gemm import PANEL, Panels, Precision, Source, precision_for
from pydnn.codegen.isa import Isa
from pydnn.codegen.runtime import Planning
from pydnn.core.arithmetic import ceil_div, split
from pydnn.core.dtypes import Array, DataType
from pydnn.core.memory import aligned_zeros, streaming_zeros
from pydnn.ops.jit import blocking
from pydnn.ops.jit.nest import Shares
from pydnn.ops.jit.views import View
from pydnn.ops.spatial import FilterDesc
from pydnn.ops.window import as_plane


@dataclass(frozen=True)
class Int8AsF32(Precision):
    """int8 weights for real data: they become f32 in registers."""

    weights = DataType.s8

    def load(self, row: Pointer, half: int, lanes: int) -> Value:
        return self._vector(row, half, lanes).load(lanes).to(F32)


@dataclass(frozen=True)
class FilterLayout:
    """[group][panel][tap][input channel][the panel's output channels].

    A pixel's channels and then its neighbours follow one another in a channel-last image too, so
    several taps can form one segment of the reduction, without another packing.
    """

    owner: str
    isa: Isa
    dtype: DataType
    dims: tuple[int, ...]
    groups: int
    kernel: tuple[int, int]

    @classmethod
    def of(cls, desc: FilterDesc, isa: Isa) -> "FilterLayout":
        height, width = as_plane(desc.axes)
        md, kernel = desc.weights, (height.kernel, width.kernel)
        return cls(desc._owner, isa, md.dtype, md.dims, desc.groups, kernel)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def depth(self) -> int:
        """Input channels per group."""
        return math.prod(self.dims[1:]) // self.taps

    @property
    def units(self) -> int:
        """Output channels per group."""
        return self.dims[0] // self.groups

    def panels(self, merged: int = 1) -> Panels:
        """One group's matrix, with `merged` taps in each segment."""
        is_int8 = self.dtype is DataType.s8
        precision = Int8AsF32() if is_int8 else precision_for(self.dtype, self.isa.geometry)
        return Panels(self.isa, precision, self.depth * merged, self.units, 1, self.taps // merged)

    def pack(self, plain: Array) -> Array:
        data = streaming_zeros(self.groups * self.panels().size)
        packed = self._by_panel(data)
        filters = plain.reshape(self.groups, self.units, self.depth, self.taps)
        for panel, first in enumerate(range(0, self.units, width := packed.shape[2])):
            part = filters[:, first : first + width]
            packed[:, panel, : part.shape[1]] = part
        return data

    def unpack(self, data: Array) -> Array:
        filters = self._by_panel(data).reshape(self.groups, -1, self.depth, self.taps)
        return filters[:, : self.units].reshape(self.dims)

    def packing(self, planning: Planning, plain: View) -> tuple[Address, Shares]:
        """Where the packed filter will be, and the calls that put it there."""
        if not plain.strides:
            return plain.address, []
        panels, (KH, KW) = self.panels(), self.kernel
        if len(plain.dims) == 2:  # flattened channel-first
            step = plain.strides[1]
            unit, channel, down, along = plain.strides[0], step * KH * KW, step * KW, step
        else:
            unit, channel, down, along = plain.as_image().strides
        at = planning.scratch(self.groups * panels.size)
        cycles = blocking.cycles(plain.size, 1, 2 * plain.size * self.dtype.size)
        threads = blocking.useful_threads(cycles, planning.threads)
        return at, [
            [
                panels.pack(source, self.dtype, at.plus(group * panels.size), units, tap)
                for group in range(self.groups)
                for tap in range(self.taps)
                for offset in [group * self.units * unit + tap // KW * down + tap % KW * along]
                for source in [Source(plain.address.plus(offset), channel, unit)]
            ]
            for units in split(self.units, threads, PANEL * self.isa.lanes)
        ]

    def _by_panel(self, data: Array) -> Array:
        """A view of packed bytes as [group, panel, output channel, input channel, tap]."""
        count, width = ceil_div(self.units, PANEL * self.isa.lanes), PANEL * self.isa.lanes
        values = data.reshape(self.groups, -1)[:, : count * self.panels().pitch]
        shape = self.groups, count, self.taps, self.depth, width
        return values.view(self.dtype.numpy).reshape(shape).transpose(0, 1, 4, 3, 2)


@dataclass(frozen=True)
class DepthwiseLayout:
    """[tap][channel] in f32, which holds each type of filter exactly. It is small in any case."""

    owner: str
    dtype: DataType
    dims: tuple[int, ...]

    def pack(self, plain: Array) -> Array:
        data = aligned_zeros(plain.size, np.float32)
        data.reshape(-1, len(plain))[...] = plain.reshape(len(plain), -1).T
        return data

    def unpack(self, data: Array) -> Array:
        return data.reshape(-1, self.dims[0]).T.reshape(self.dims).astype(self.dtype.numpy)
