"""The reference implementation of every operator: its equation, in float64 NumPy."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.core.primitive import Executor, Implementation
from pydnn.core.signature import Tensors
from pydnn.ops.base import OpDesc, OpProblem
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


class RefOp(Implementation[OpProblem[Any]], Executor):
    family = "ref"

    def create(self) -> Executor:
        return self

    def run(self, tensors: Tensors) -> None:
        if not tensors["dst"].size:
            return
        with np.errstate(all="ignore"):
            inputs = {name: t.astype(np.float64) for name, t in tensors.items() if name != "dst"}
            if step := self.problem.filter_step:
                inputs["weights"] *= step
            tensors["dst"][...] = _compute(self.problem.desc, **inputs)


@functools.singledispatch
def _compute(desc: OpDesc, **inputs: Array) -> Array:
    raise NotImplementedError(type(desc).__name__)


@_compute.register
def _filter(
    desc: FilterDesc,
    src: Array,
    weights: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    residual: Array | None = None,
) -> Array:
    N, G = len(src), desc.groups
    depth = src.shape[1] // G
    filters = weights.reshape(G, len(weights) // G, depth, -1)
    total = sum(
        np.ascontiguousarray(filters[..., tap]) @ seen.reshape(N, G, depth, -1)
        for tap, seen in enumerate(_taps(src, desc.axes, 0.0))
    )
    y = np.reshape(total, desc.dst.dims)
    y = y if scale is None else y * _along_channels(scale, y)
    y = y if bias is None else y + _along_channels(bias, y)
    return _relu_if(desc.relu, y if residual is None else y + residual)


@_compute.register
def _pool(desc: PoolDesc, src: Array) -> Array:
    if desc.kind is PoolKind.max:
        return _relu_if(desc.relu, functools.reduce(np.maximum, _taps(src, desc.axes, -np.inf)))
    counts = []
    for axis in desc.axes:
        starts, counted = np.arange(axis.out) * axis.stride - axis.before, desc._counted(axis)
        places = starts[:, None] + np.arange(axis.kernel) * axis.dilation
        counts.append(((places >= counted.start) & (places < counted.stop)).sum(1))
    divisor = np.maximum(functools.reduce(np.multiply.outer, counts), 1)
    return _relu_if(desc.relu, sum(_taps(src, desc.axes, 0.0)) / divisor)


@_compute.register
def _batch_norm(desc: BatchNormDesc, src: Array, **vectors: Array) -> Array:
    a = vectors["scale"] / np.sqrt(vectors["variance"] + desc.epsilon)
    b = vectors["shift"] - a * vectors["mean"]
    return _relu_if(desc.relu, src * _along_channels(a, src) + _along_channels(b, src))


@_compute.register
def _softmax(desc: SoftmaxDesc, src: Array) -> Array:
    e = np.exp(src - src.max(desc.axis, keepdims=True))
    return e / e.sum(desc.axis, keepdims=True)


@_compute.register
def _l2_norm(desc: L2NormDesc, src: Array) -> Array:
    return src / np.sqrt(desc.epsilon + (src * src).sum(desc.axis, keepdims=True))


@_compute.register
def _add(desc: AddDesc, src_0: Array, src_1: Array) -> Array:
    return _relu_if(desc.relu, src_0 + src_1)


@_compute.register
def _concat(desc: ConcatDesc, **sources: Array) -> Array:
    return np.concatenate(list(sources.values()), desc.axis)


@_compute.register
def _relu(desc: ReluDesc, src: Array) -> Array:
    return _relu_if(True, src)


@_compute.register
def _reorder(desc: ReorderDesc, src: Array) -> Array:
    return src


def _taps(src: Array, axes: Sequence[Axis], padding: float) -> Iterator[Array]:
    """For each tap of the kernel in turn, what it sees from every output position."""
    widths = [(axis.before, max(0, axis.extent - axis.before - axis.size)) for axis in axes]
    padded = np.pad(src, [(0, 0), (0, 0), *widths], constant_values=padding)
    slices = [
        [slice(at, at + a.out * a.stride, a.stride) for at in range(0, a.reach, a.dilation)]
        for a in axes
    ]
    return (padded[:, :, *tap] for tap in itertools.product(*slices))


def _along_channels(vector: Array, like: Array) -> Array:
    return vector.reshape(-1, *[1] * (like.ndim - 2))


def _relu_if(wanted: bool, x: Array) -> Array:
    return np.maximum(x, 0) if wanted else x
