"""Each operator as nodes of a graph. All compute in f32."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

import pydnn.graph as G
from pydnn.codegen.gemm import weight_format
from pydnn.codegen.machine import GENERIC
from pydnn.core.dtypes import DataType
from pydnn.graph.operators.tiles import contiguous, panel_product
from pydnn.lower.nests.passes import panels
from pydnn.ops.base import OpDesc
from pydnn.ops.pointwise import (
    AddDesc,
    BatchNormDesc,
    ConcatDesc,
    L2NormDesc,
    ReluDesc,
    ReorderDesc,
    SoftmaxDesc,
)
from pydnn.ops.spatial import FilterDesc, PoolDesc, PoolKind
from pydnn.ops.window import Axis


class Operands(NamedTuple):
    parameters: Mapping[str, G.Node]
    is_packed: bool
    """Whether the weights are."""
    filter_step: float | None
    lanes: int

    def real(self, name: str) -> G.Node:
        return G.cast(self.parameters[name], G.F32)


def is_depthwise(desc: FilterDesc) -> bool:
    return 1 < desc.groups == desc.src.dims[1] == desc.dst.dims[1]


@functools.singledispatch
def result(desc: OpDesc, given: Operands) -> G.Node:
    raise NotImplementedError(type(desc).__name__)


@result.register
def _filter(desc: FilterDesc, given: Operands) -> G.Node:
    axes, groups, weights = desc.axes, desc.groups, given.parameters["weights"]
    kernel, rank = [axis.kernel for axis in axes], len(axes) + 2
    image = _extended(panels.channel_last(given.real("src")), axes, 1, 0)
    steps = kernel, [axis.stride for axis in axes], [axis.dilation for axis in axes]
    if not given.is_packed:
        plain = G.reshape(weights, (desc.dst.dims[1], desc.src.dims[1] // groups, *kernel))
        weights = panels.filters_for_patches(plain, groups)
    if is_depthwise(desc):
        filters = weights if given.is_packed else _by_tap(G.cast(weights, G.F32))
        sums = panels.summed(panels.patches(image, *steps, groups), _by_channel(filters), rank)
    else:
        filters = weights if given.is_packed else panels.packed(weights, rank, given.lanes)
        seen = panels.patches(contiguous(image), *steps, groups)
        format = weight_format(DataType.of("weights", filters.dtype), DataType.f32, GENERIC)
        sums = panel_product(seen, filters, desc.dst.dims[1] // groups, format)
    y = G.reshape(
        panels.channel_first(G.reshape(sums, (*sums.shape[:-2], desc.dst.dims[1]))), desc.dst.dims
    )
    y = y * given.filter_step if given.filter_step else y
    y = y * _along_channels(given.real("scale"), y) if desc.with_scale else y
    y = y + _along_channels(given.real("bias"), y) if desc.with_bias else y
    return _relu_if(desc.relu, y + given.real("residual") if desc.with_residual else y)


def _by_tap(filters: G.Node) -> G.Node:
    """Depthwise filters as they are packed, [taps…, channel]."""
    rank = (filters.ndim - 2) // 2
    by_channel = G.reshape(filters, filters.shape[rank:-2])
    return contiguous(G.transpose(by_channel, (*range(1, rank), 0)))


def _by_channel(by_tap: G.Node) -> G.Node:
    """The inverse of that, as a view."""
    rank = by_tap.ndim
    filters = G.transpose(by_tap, (rank - 1, *range(rank - 1)))
    return G.reshape(filters, (*[1] * rank, *filters.shape, 1, 1))


@result.register
def _pool(desc: PoolDesc, given: Operands) -> G.Node:
    is_max = desc.kind is PoolKind.max
    x = _extended(given.real("src"), desc.axes, 2, -math.inf if is_max else 0)
    for index, axis in enumerate(desc.axes, 2):
        x = G.windows(x, index, axis.kernel, axis.stride, axis.dilation)
    taps = range(len(desc.dst.dims), x.ndim)
    y = G.reshape(G.reduce("max" if is_max else "sum", x, taps), desc.dst.dims)
    if not is_max:
        counts = [_taps_among(axis, desc._counted(axis)) for axis in desc.axes]
        y = y / G.constant(np.maximum(functools.reduce(np.multiply.outer, counts), 1), G.F32)
    return _relu_if(desc.relu, y)


def _taps_among(axis: Axis, places: range) -> np.ndarray:
    """How many each window has there. One number, if all have the same."""
    starts = np.arange(axis.out) * axis.stride - axis.before
    first, stop = (
        np.clip(-((starts - edge) // axis.dilation), 0, axis.kernel)
        for edge in (places.start, places.stop)
    )
    counts = (stop - first).astype(np.float64)
    return counts if np.ptp(counts) else counts[:1]


@result.register
def _batch_norm(desc: BatchNormDesc, given: Operands) -> G.Node:
    x = given.real("src")
    slope = given.real("scale") / G.sqrt(given.real("variance") + desc.epsilon)
    offset = -slope * given.real("mean") + given.real("shift")
    return _relu_if(desc.relu, x * _along_channels(slope, x) + _along_channels(offset, x))


@result.register
def _softmax(desc: SoftmaxDesc, given: Operands) -> G.Node:
    return G.softmax(given.real("src"), [desc.axis])


@result.register
def _l2_norm(desc: L2NormDesc, given: Operands) -> G.Node:
    """Squares may be out of f32's range, so they are added in f64. So may the norm's inverse be, so
    it is applied as two factors."""
    x = given.real("src")
    wide = G.cast(x, np.float64)
    norm = G.sqrt(G.reduce("sum", wide * wide, [desc.axis]) + desc.epsilon)
    factor = G.cast(G.sqrt(1 / norm), G.F32)
    return x * factor * factor


@result.register
def _add(desc: AddDesc, given: Operands) -> G.Node:
    return _relu_if(desc.relu, given.real("src_0") + given.real("src_1"))


@result.register
def _concat(desc: ConcatDesc, given: Operands) -> G.Node:
    return G.concat([G.cast(x, desc.dst.dtype.numpy) for x in given.parameters.values()], desc.axis)


@result.register
def _relu(desc: ReluDesc, given: Operands) -> G.Node:
    return G.relu(given.real("src"))


@result.register
def _reorder(desc: ReorderDesc, given: Operands) -> G.Node:
    return given.parameters["src"]


def _extended(x: G.Node, axes: Sequence[Axis], first: int, value: float) -> G.Node:
    """Padded or cut to what the windows span."""
    widths = [(0, 0)] * x.ndim
    for index, axis in enumerate(axes, first):
        x = G.narrow(x, index, 0, len(axis.covered))
        widths[index] = axis.covered.start, axis.extent - axis.covered.stop
    return G.pad(x, widths, value)


def _along_channels(vector: G.Node, like: G.Node) -> G.Node:
    return G.reshape(vector, (*vector.shape, *[1] * (like.ndim - 2)))


def _relu_if(wanted: bool, x: G.Node) -> G.Node:
    return G.relu(x) if wanted else x
