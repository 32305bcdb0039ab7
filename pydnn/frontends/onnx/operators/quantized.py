"""The standard's quantized operators, and those of ONNX Runtime's dynamic quantizer."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto

import pydnn.graph as G
from pydnn.core.sizes import equal, example
from pydnn.frontends.onnx.model import Operation
from pydnn.frontends.onnx.operators.norms import per_channel
from pydnn.frontends.onnx.operators.products import matmul
from pydnn.frontends.onnx.operators.recurrent import ATTRIBUTES, recurrent
from pydnn.frontends.onnx.operators.spatial import WINDOW, convolved
from pydnn.frontends.onnx.table import axis_of, expect, operator
from pydnn.frontends.onnx.tensors import dtype_of, widened
from pydnn.graph import Node
from pydnn.graph.node import S32, volume, with_axis
from pydnn.graph.operators.views import along
from pydnn.graph.passes.constants import is_constant

_CODES = (0, TensorProto.UINT8, TensorProto.INT8, TensorProto.UINT16, TensorProto.INT16)
_REALS = (0, TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_EXACT_TERMS = 2**24 // 255**2
"""f32 sums this many products of 8-bit codes, less their zero points, exactly."""


def spread(values: Node, x: Node, axis: int, block_size: int = 0) -> Node:
    """Scales or zero points for x: one for all, one for each index of an axis, or one a block."""
    if not block_size and equal(values.size, 1):
        return G.reshape(values, ())
    axis = axis_of(x, axis)
    if not block_size:
        expect(values.ndim == 1, f"expected a vector of scales, got {values.type}")
        return G.broadcast(along(values, axis, x.ndim), x.shape)
    shape, blocks = values.shape, -(-x.shape[axis] // block_size)
    expect(equal(shape[axis], blocks), f"expected {blocks} blocks, got {values.type}")
    single = G.reshape(values, (*shape[: axis + 1], 1, *shape[axis + 1 :]))
    repeated = G.broadcast(single, with_axis(single.shape, axis + 1, block_size))
    joined = G.reshape(repeated, with_axis(shape, axis, shape[axis] * block_size))
    return G.broadcast(G.narrow(joined, axis, 0, x.shape[axis]), x.shape)


def encoded(real: Node, zero: Node) -> Node:
    limits = np.iinfo(zero.dtype)
    codes = G.rint(real) + G.cast(zero, real.dtype)
    codes = G.where(codes > limits.min, G.minimum(codes, limits.max), limits.min)  # also for NaN
    return G.cast(codes, zero.dtype)


def centred(codes: Node, zero: Node | None, dtype: np.dtype[np.generic] = G.F32) -> Node:
    is_right = codes.dtype.kind in "iu" and (zero is None or zero.dtype == codes.dtype)
    expect(is_right, f"expected integers and a zero point of their type, got {codes.dtype}")
    return G.cast(codes, dtype) if zero is None else G.cast(codes, dtype) - G.cast(zero, dtype)


@operator("com.microsoft.QuantizeLinear")
@operator("QuantizeLinear", output_dtype=_CODES, precision=(0, TensorProto.FLOAT), saturate=None)
def quantize(
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Node:
    if zero is None:
        zero = G.full(scale.shape, 0, dtype_of(output_dtype or TensorProto.UINT8))
    scale, zero = (spread(each, x, axis, block_size) for each in (scale, zero))
    return encoded(G.cast(x, G.F32) / G.cast(scale, G.F32), zero)


@operator("DequantizeLinear", "com.microsoft.DequantizeLinear", is_typed=True, output_dtype=_REALS)
def dequantize(
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Node:
    y = centred(x, None if zero is None else spread(zero, x, axis, block_size))
    y *= spread(widened(scale), x, axis, block_size)
    return G.cast(y, dtype_of(output_dtype) if output_dtype else scale.dtype)


@operator("DynamicQuantizeLinear")
def quantize_dynamically(x: Node) -> tuple[Node, Node, Node]:
    # Rows come first, so that both of their extremes are found while they are in the cache.
    rows = G.reshape(x, (volume(x.shape[:-1]), *(x.shape[-1:] or [1])))
    ends = G.concat([-G.reduce("min", rows, [1]), G.reduce("max", rows, [1])], 1)
    depth, high = (
        G.reshape(end, ()) for end in G.split(G.maximum(G.reduce("max", ends, [0]), 0), [1, 1], 1)
    )
    scale = G.where(high.equals(-depth), 1, (high + depth) / 255)
    zero = encoded(depth / scale, G.constant(0, np.uint8))
    return encoded(x / scale, zero), scale, zero


def _exactly(
    product: Callable[[Node, Node], Node], a: Node, b: Node, axes: tuple[int, int], taps: int = 1
) -> Node:
    """A product of centred codes, as s32. Where they are f32, it is made of products over short
    runs of the two axes that it sums, for each index of which it has `taps` terms."""
    depth, run = a.shape[axes[0]], _EXACT_TERMS // taps
    expect(equal(depth, b.shape[axes[1]]), f"cannot multiply {a.type} and {b.type}")
    if a.dtype == S32 or not run or example(depth) > 64 * run:
        return product(G.cast(a, S32), G.cast(b, S32))
    if depth <= run:
        return G.cast(product(a, b), S32)
    sizes = [min(run, int(depth) - start) for start in range(0, int(depth), run)]
    pairs = zip(G.split(a, sizes, axes[0]), G.split(b, sizes, axes[1]), strict=True)
    return functools.reduce(Node.__add__, (G.cast(product(*pair), S32) for pair in pairs))


def _type_of_sums(x: Node, w: Node, w_zero: Node | None) -> np.dtype[np.generic]:
    """The tile multiplies integers only by weights that are known ahead."""
    expect(x.dtype.itemsize == w.dtype.itemsize == 1, "expected 8-bit integers")
    is_known = w.ndim > 1 and is_constant(w) and (w_zero is None or is_constant(w_zero))
    return S32 if is_known else G.F32


def _by_row(values: Node) -> Node:
    return G.reshape(values, (values.size, 1)) if values.ndim == 1 and values.size != 1 else values


@operator("MatMulInteger")
def matmul_integer(
    a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None
) -> Node:
    dtype = _type_of_sums(a, b, b_zero)
    left = G.broadcast(centred(a, None if a_zero is None else _by_row(a_zero), dtype), a.shape)
    right = G.broadcast(centred(b, b_zero, dtype), b.shape)
    return _exactly(matmul, left, right, (a.ndim - 1, max(b.ndim - 2, 0)))


@operator("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Node,
    b: Node,
    a_scale: Node,
    b_scale: Node,
    a_zero: Node | None = None,
    b_zero: Node | None = None,
    bias: Node | None = None,
) -> Node:
    y = G.cast(matmul_integer(a, b, a_zero, b_zero), G.F32)
    y = y * G.broadcast(_by_row(a_scale) * b_scale, y.shape)
    return y if bias is None else y + G.broadcast(bias, y.shape)


@operator("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(
    a: Node, b: Node, b_scale: Node, b_zero: Node | None = None, bias: Node | None = None
) -> Node:
    codes, scale, zero = quantize_dynamically(a)
    return matmul_integer_to_float(codes, b, scale, b_scale, zero, b_zero, bias)


@operator("QLinearMatMul")
def qlinear_matmul(*inputs: Node) -> Node:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    y = G.cast(matmul_integer(a, b, a_zero, b_zero), G.F32)
    factor = G.broadcast(_by_row(a_scale) * b_scale / scale, y.shape)
    return encoded(y * factor, G.broadcast(zero, y.shape))


@operator("ConvInteger", group=None, **WINDOW)
def conv_integer(
    x: Node, w: Node, x_zero: Node | None = None, w_zero: Node | None = None, *, op: Operation
) -> Node:
    dtype, groups = _type_of_sums(x, w, w_zero), op.attrs.get("group", 1)
    dtype = dtype if groups == 1 else G.F32
    x = centred(x, None if x_zero is None else G.reshape(x_zero, ()), dtype)
    w = centred(w, None if w_zero is None else spread(w_zero, w, 0), dtype)
    grouped = G.reshape(x, (x.shape[0], groups, w.shape[1], *x.shape[2:]))

    def product(x: Node, w: Node) -> Node:
        return convolved(G.reshape(x, (x.shape[0], groups * w.shape[1], *x.shape[3:])), w, op)

    return _exactly(product, grouped, w, (2, 1), int(volume(w.shape[2:])))


@operator("QLinearConv", group=None, **WINDOW)
def qlinear_conv(*inputs: Node, op: Operation) -> Node:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    y = conv_integer(x, w, x_zero, w_zero, op=op)
    y = y + per_channel(bias[0], y) if bias else y
    factor = G.reshape(x_scale, ()) * spread(w_scale, y, 1) / G.reshape(scale, ())
    return encoded(G.cast(y, G.F32) * factor, G.reshape(zero, ()))


@operator("com.microsoft.DynamicQuantizeLSTM", input_forget=None, **ATTRIBUTES)
def dynamic_lstm(x: Node, W: Node, R: Node, *others: Any, op: Operation) -> list[Node]:
    """x is rounded as in ONNX Runtime. The state is not, which would mix the rows of a batch."""

    def weights(codes: Node, scale: Node, zero: Node) -> Node:
        shape = (codes.shape[0], 1, scale.size // codes.shape[0])
        return G.transposed(centred(codes, G.reshape(zero, shape)) * G.reshape(scale, shape))

    codes, scale, zero = quantize_dynamically(x)
    W, R = weights(W, *others[5:7]), weights(R, *others[7:])
    return recurrent(centred(codes, zero) * scale, W, R, *others[:5], op=op)
