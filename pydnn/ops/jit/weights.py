"""Packed filters. `reorder` packs with NumPy, once. A plain filter is packed in each call."""

import math
from dataclasses import dataclass

import numpy as np

from pydnn.codegen.dsl import Address
from pydnn.codegen.gemm import PANEL
from pydnn.codegen.isa import Isa
from pydnn.codegen.runtime import Tensor, dense_strides
from pydnn.core.arithmetic import ceil_div
from pydnn.core.dtypes import Array, DataType
from pydnn.core.memory import aligned_zeros, streaming_zeros
from pydnn.ops.jit.graphs import is_depthwise
from pydnn.ops.spatial import FilterDesc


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
    kernel: tuple[int, ...]

    def pack(self, plain: Array) -> Array:
        data = streaming_zeros(math.prod(self._shape) * self.dtype.size)
        packed = self._by_panel(data)
        filters = plain.reshape(self.groups, self._units, *packed.shape[3:])
        for panel, first in enumerate(range(0, self._units, width := packed.shape[2])):
            part = filters[:, first : first + width]
            packed[:, panel, : part.shape[1]] = part
        return data

    def unpack(self, data: Array) -> Array:
        packed = self._by_panel(data)
        filters = packed.reshape(self.groups, -1, *packed.shape[3:])
        return filters[:, : self._units].reshape(self.dims)

    def tensor(self, address: Address) -> Tensor:
        """As the panels of a product."""
        dims = *[1] * (len(self.kernel) + 1), *self._shape
        return Tensor(address, dense_strides(dims, self.dtype.size), dims, self.dtype.numpy)

    @property
    def _units(self) -> int:
        """Output channels per group."""
        return self.dims[0] // self.groups

    @property
    def _shape(self) -> tuple[int, int, int, int]:
        width = PANEL * self.isa.lanes
        return self.groups, ceil_div(self._units, width), math.prod(self.dims[1:]), width

    def _by_panel(self, data: Array) -> Array:
        """A view of packed bytes as [group, panel, output channel, input channel, tap]."""
        groups, count, _, width = self._shape
        shape = groups, count, math.prod(self.kernel), -1, width
        return data.view(self.dtype.numpy).reshape(shape).transpose(0, 1, 4, 3, 2)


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

    def tensor(self, address: Address) -> Tensor:
        dims = *self.dims[2:], self.dims[0]
        return Tensor(address, dense_strides(dims, DataType.f32.size), dims)


def layout_for(desc: FilterDesc, isa: Isa) -> FilterLayout | DepthwiseLayout:
    md, kernel = desc.weights, tuple(axis.kernel for axis in desc.axes)
    if is_depthwise(desc):
        return DepthwiseLayout(desc._owner, md.dtype, md.dims)
    return FilterLayout(desc._owner, isa, md.dtype, md.dims, desc.groups, kernel)
