"""The operators from codes to codes that ONNX Runtime's static quantizer adds to the standard's.

Each operand and each result has one scale, and a zero point that may be left out.
"""

from collections.abc import Callable
from typing import Any

import pydnn.graph as G
from pydnn.frontends.onnx.model import Operation
from pydnn.frontends.onnx.operators.quantized import (
    centred,
    encoded,
    matmul_integer,
    spread,
)
from pydnn.frontends.onnx.operators.spatial import WINDOW, average_pool
from pydnn.frontends.onnx.table import axis_of, expect, operator
from pydnn.graph import Node
from pydnn.graph.operators.views import moved


def _one(x: Node) -> Node:
    expect(x.size == 1, f"expected one scale or zero point, got {x.type}")
    return G.reshape(x, ())


def _real(codes: Node, scale: Node, zero: Node | None) -> Node:
    return centred(codes, None if zero is None else _one(zero)) * _one(scale)


def _codes(real: Node, scale: Node, zero: Node | None, like: Node) -> Node:
    return encoded(real / _one(scale), G.constant(0, like.dtype) if zero is None else _one(zero))


def _through(
    function: Callable[[Node], Node],
    x: Node,
    x_scale: Node,
    x_zero: Node | None,
    scale: Node,
    zero: Node | None = None,
) -> Node:
    return _codes(function(_real(x, x_scale, x_zero)), scale, zero, x)


@operator("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def arithmetic(
    a: Node,
    a_scale: Node,
    a_zero: Node | None,
    b: Node,
    b_scale: Node,
    b_zero: Node | None,
    scale: Node,
    zero: Node | None = None,
    *,
    op: Operation,
) -> Node:
    left, right = _real(a, a_scale, a_zero), _real(b, b_scale, b_zero)
    return _codes(left + right if op.op_type == "QLinearAdd" else left * right, scale, zero, a)


@operator("com.microsoft.QLinearSigmoid")
def sigmoid(*inputs: Any) -> Node:
    return _through(G.logistic, *inputs)


@operator("com.microsoft.QLinearLeakyRelu")
def leaky_relu(*inputs: Any, alpha: float = 0.01) -> Node:
    return _through(lambda x: G.where(x < 0, x * alpha, x), *inputs)


@operator("com.microsoft.QLinearSoftmax")
def softmax(*inputs: Any, opset: int, axis: int = -1) -> Node:
    first = axis_of(inputs[0], axis)
    axes = range(first, inputs[0].ndim if opset < 13 else first + 1)
    return _through(lambda x: G.softmax(x, axes), *inputs)


def _channels_first(pool: Callable[[Node], Node], channels_last: int) -> Callable[[Node], Node]:
    return (lambda x: moved(pool(moved(x, -1, 1)), 1, -1)) if channels_last else pool


@operator("com.microsoft.QLinearAveragePool", **WINDOW)
def pool(
    *inputs: Any,
    op: Operation,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    channels_last: int = 0,
) -> Node:
    def mean(x: Node) -> Node:
        return average_pool(x, op=op, ceil_mode=ceil_mode, count_include_pad=count_include_pad)

    return _through(_channels_first(mean, channels_last), *inputs)


@operator("com.microsoft.QLinearGlobalAveragePool")
def global_pool(*inputs: Any, channels_last: int = 0) -> Node:
    return _through(_channels_first(lambda x: G.mean(x, range(2, x.ndim)), channels_last), *inputs)


@operator("com.microsoft.QLinearWhere")
def where(condition: Node, *inputs: Any) -> Node:
    expect(len(inputs) == 8, f"expected 9 inputs, got {len(inputs) + 1}")
    y = G.where(condition, _real(*inputs[:3]), _real(*inputs[3:6]))
    return _codes(y, inputs[6], inputs[7], inputs[0])


@operator("com.microsoft.QLinearConcat")
def concat(scale: Node, zero: Node, *inputs: Any, axis: int) -> Node:
    is_right = inputs and len(inputs) % 3 == 0
    expect(is_right, "expected codes, a scale and a zero point for each part")
    parts = [_real(*inputs[n : n + 3]) for n in range(0, len(inputs), 3)]
    return _codes(G.concat(parts, axis_of(parts[0], axis)), scale, zero, zero)


@operator("com.microsoft.QGemm")
def gemm(
    a: Node,
    a_scale: Node,
    a_zero: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node,
    bias: Node | None = None,
    scale: Node | None = None,
    zero: Node | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    """Without a `scale`, the result is real."""
    expect(a.ndim == b.ndim == 2, f"expected two matrices, got {a.type} and {b.type}")
    a, b = G.transposed(a) if transA else a, G.transposed(b) if transB else b
    sums = matmul_integer(a, b, _one(a_zero), spread(b_zero, b, 1))
    sums = sums if bias is None else sums + G.broadcast(bias, sums.shape)
    y = G.cast(sums, G.F32) * (_one(a_scale) * spread(b_scale, sums, 1) * alpha)
    return y if scale is None else _codes(y, scale, zero, a)
