"""Normalizations."""

from onnx import TensorProto

import pydnn.graph as G
from pydnn.core.sizes import equal
from pydnn.frontends.onnx.model import Operation
from pydnn.frontends.onnx.operators.indexing import flat
from pydnn.frontends.onnx.operators.reductions import REDUCTIONS
from pydnn.frontends.onnx.table import axis_of, expect, operator
from pydnn.frontends.onnx.tensors import widened
from pydnn.graph import Node
from pydnn.graph.node import are_equal
from pydnn.graph.operators.views import along


def per_channel(values: Node, x: Node) -> Node:
    is_right = x.ndim > 1 and are_equal(values.shape, x.shape[1:2])
    expect(is_right, f"expected one value for each channel of {x.type}, got {values.type}")
    return along(G.cast(values, x.dtype), 1, x.ndim)


@operator("BatchNormalization", is_test=None, consumed_inputs=None)
def batch_normalization(
    x: Node,
    *stored: Node,
    op: Operation,
    epsilon: float,
    momentum: float,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Node]:
    shape, x = x.shape, G.reshape(x, (x.size, 1)) if x.ndim == 1 else x
    gain, shift, mean, variance = (
        per_channel(each, x) if spatial else G.reshape(each, x.shape[1:]) for each in stored
    )
    running = []
    if training_mode or any(op.outputs[1:]):  # before opset 14, the outputs told
        axes = [0, *range(2, x.ndim)]
        old, (mean, variance) = (mean, variance), (G.mean(x, axes), G.variance(x, axes))
        pairs = zip(old, (mean, variance), strict=True)
        running = [flat(a * momentum + b * (1 - momentum)) for a, b in pairs]
        running += [flat(mean), flat(1 / G.sqrt(variance + epsilon))]
    scale = gain / G.sqrt(variance + epsilon)
    return [G.reshape(x * scale + (shift - mean * scale), shape), *running]


@operator("InstanceNormalization")
def instance_normalization(x: Node, gain: Node, shift: Node, *, epsilon: float) -> Node:
    normal = G.standardize(x, range(2, x.ndim), epsilon)
    return normal * per_channel(gain, x) + per_channel(shift, x)


_STASHES = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)


@operator("GroupNormalization", stash_type=_STASHES)
def group_normalization(
    x: Node,
    gain: Node,
    shift: Node,
    *,
    op: Operation,
    epsilon: float,
    num_groups: int,
    stash_type: int = 1,
) -> Node:
    is_right = x.ndim > 1 and num_groups > 0 and equal(x.shape[1] % num_groups, 0)
    expect(is_right, f"cannot divide the channels of {x.type} into {num_groups} groups")
    groups = G.reshape(x, (x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
    y = G.standardize(groups, range(2, groups.ndim), epsilon)
    y = G.reshape(y, x.shape) if op.opset >= 21 else y  # before that, each group has one gain
    return G.reshape(y * per_channel(gain, y) + per_channel(shift, y), x.shape)


@operator("LayerNormalization", is_typed=True, stash_type=(TensorProto.FLOAT,))
def layer_normalization(
    x: Node, gain: Node, shift: Node | None = None, *, axis: int = -1, epsilon: float = 1e-5
) -> list[Node]:
    dtype, x, axes = x.dtype, widened(x), range(axis_of(x, axis), x.ndim)
    mean, inverse = G.mean(x, axes), 1 / G.sqrt(G.variance(x, axes) + epsilon)
    y = (x - mean) * inverse * G.broadcast(widened(gain), x.shape)
    y = y if shift is None else y + G.broadcast(widened(shift), x.shape)
    return [G.cast(y, dtype), G.cast(mean, G.F32), G.cast(inverse, G.F32)]


@operator("RMSNormalization", "SimplifiedLayerNormalization", stash_type=_STASHES)
def rms_normalization(x: Node, gain: Node, *, axis: int = -1, epsilon: float = 1e-5) -> list[Node]:
    root = G.sqrt(G.mean(x * x, range(axis_of(x, axis), x.ndim)) + epsilon)
    return [G.cast(x / root, gain.dtype) * G.broadcast(gain, x.shape), 1 / root]


@operator("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    x: Node,
    skip: Node,
    gain: Node,
    shift: Node | None = None,
    bias: Node | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Node]:
    total = _total(x, skip, bias)
    return [*layer_normalization(total, gain, shift, epsilon=epsilon), total]


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_normalization(
    x: Node, skip: Node, gain: Node, bias: Node | None = None, *, epsilon: float = 1e-12
) -> list[Node]:
    y, inverse = rms_normalization(total := _total(x, skip, bias), gain, epsilon=epsilon)
    return [y, G.full(inverse.shape, 0), inverse, total]


def _total(x: Node, *others: Node | None) -> Node:
    return sum((G.broadcast(y, x.shape) for y in others if y is not None), x)


@operator("LpNormalization", p=(1, 2))
def lp_normalization(x: Node, *, axis: int, p: int) -> Node:
    norm = REDUCTIONS[f"ReduceL{p}"](x, [axis_of(x, axis)])
    return G.where(norm.equals(0), 0, x / norm)


@operator("LRN")
def local_response_normalization(
    x: Node, *, size: int, alpha: float, beta: float, bias: float
) -> Node:
    widths = [((size - 1) // 2, size // 2) if axis == 1 else (0, 0) for axis in range(x.ndim)]
    total = G.reshape(G.reduce("sum", G.windows(G.pad(x * x, widths), 1, size), [x.ndim]), x.shape)
    return x * G.power(total * (alpha / size) + bias, -beta)
