"""Arithmetic, logic, casts and activations."""

import functools
import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

import pydnn.graph as G
from pydnn.core.errors import Unimplemented
from pydnn.frontends.onnx.known import floats, folded, truth
from pydnn.frontends.onnx.model import Operation
from pydnn.frontends.onnx.table import axis_of, expect, operator
from pydnn.frontends.onnx.tensors import F16, HALVES, dtype_of, is_supported, widened
from pydnn.graph import Node

SIMPLE: dict[str, Callable[..., Node]] = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Neg": lambda x: -x,
    "Abs": lambda x: abs(x),
    "Sign": G.sign,
    "Sqrt": G.sqrt,
    "Reciprocal": lambda x: 1 / x,
    "Exp": G.exp,
    "Expm1": G.expm1,
    "Log": G.log,
    "Log1p": G.log1p,
    "Sin": G.sin,
    "Cos": G.cos,
    "Tan": G.tan,
    "Atan": G.atan,
    "Erf": G.erf,
    "Floor": G.floor,
    "Ceil": G.ceil,
    "Round": G.rint,
    "Min": lambda *parts: functools.reduce(G.minimum, parts),
    "Max": lambda *parts: functools.reduce(G.maximum, parts),
    "Sum": lambda first, *others: sum(others, first),
    "Mean": lambda first, *others: sum(others, first) / (1 + len(others)),
    "Where": G.where,
    "IsNaN": lambda x: ~x.equals(x),
    "Equal": lambda a, b: a.equals(b),
    "Less": lambda a, b: a < b,
    "LessOrEqual": lambda a, b: a <= b,
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "And": lambda a, b: a & b,
    "Or": lambda a, b: a | b,
    "Xor": G.xor,
    "Not": lambda x: ~x,
    "Relu": G.relu,
    "LeakyRelu": lambda x, alpha: G.leaky_relu(x, alpha),
    "PRelu": lambda x, slope: G.leaky_relu(x, G.broadcast(slope, x.shape)),
    "Elu": lambda x, alpha: G.elu(x, alpha),
    "Selu": lambda x, alpha, gamma: G.elu(x, alpha) * gamma,
    "Sigmoid": G.logistic,
    "HardSigmoid": lambda x, alpha, beta: G.clip(x * alpha + beta, 0, 1),
    "HardSwish": lambda x: x * G.clip(x * (1 / 6) + 0.5, 0, 1),
    "Tanh": G.tanh,
    "Softplus": G.softplus,
    "Softsign": lambda x: x / (1 + abs(x)),
}
SIMPLE |= {f"Bitwise{name}": SIMPLE[name] for name in ("And", "Or", "Xor", "Not")}
for _name, _function in SIMPLE.items():
    operator(_name)(_function)

operator("Identity", is_typed=True)(lambda x: x)


def _divisor(b: Node, op: Operation) -> Node:
    if b.dtype.kind == "f" or (b := folded(b)).number:
        return b
    return G.checked(b, ~b.equals(0), f"{op.label}: integer division by zero")


@operator("Div")
def divide(a: Node, b: Node, *, op: Operation) -> Node:
    return a / b if a.dtype.kind == "f" else G.quotient(a, _divisor(b, op))


@operator("Mod")
def modulo(a: Node, b: Node, *, op: Operation, fmod: int) -> Node:
    return (G.remainder if fmod else G.modulo)(a, _divisor(b, op))


@operator("Pow")
def power(x: Node, exponent: Node) -> Node:
    exponent = folded(exponent)
    if x.dtype.kind == "f":
        return G.power(x, folded(G.cast(exponent, x.dtype)))
    if exponent.number in range(1, 9):
        x = G.broadcast(x, G.node.common_shape([x.shape, exponent.shape]))
        return functools.reduce(Node.__mul__, [x] * int(exponent.number or 0))
    return G.cast(G.power(G.cast(x, np.float64), G.cast(exponent, np.float64)), x.dtype)


@operator("Clip", is_typed=True)
def clip(x: Node, min: Node | float | None = None, max: Node | float | None = None) -> Node:
    """A missing bound is the type's last finite number, and a bound of NaN has no effect."""
    y = widened(x)
    if y.dtype.kind == "f":
        largest = float(ml_dtypes.finfo(x.dtype).max)
        min, max = -largest if min is None else min, largest if max is None else max
    low, high = (G.reshape(widened(b), ()) if isinstance(b, Node) else b for b in (min, max))
    y = y if low is None else G.where(y < low, low, y)
    return G.cast(y if high is None else G.where(y > high, high, y), x.dtype)


@operator("IsInf")
def is_infinite(x: Node, *, detect_negative: int, detect_positive: int) -> Node:
    sides = [(-math.inf, detect_negative), (math.inf, detect_positive)]
    found = [x.equals(infinity) for infinity, is_wanted in sides if is_wanted]
    return functools.reduce(Node.__or__, found) if found else G.full(x.shape, False, G.BOOL)


@operator("Gelu", "com.microsoft.Gelu", approximate=("none", "tanh"))
def gelu(x: Node, *, approximate: str = "none") -> Node:
    return G.gelu(x, approximate != "none")


@operator("com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def biased_gelu(x: Node, bias: Node | None = None, *, op: Operation) -> Node:
    return G.gelu(x if bias is None else x + G.broadcast(bias, x.shape), op.op_type == "FastGelu")


@operator("com.microsoft.QuickGelu")
def quick_gelu(x: Node, *, alpha: float = 1.702) -> Node:
    return x * G.logistic(x * alpha)


@operator("Softmax", "LogSoftmax")
def softmax(x: Node, *, op: Operation, axis: int) -> Node:
    first = axis_of(x, axis)
    axes = range(first, x.ndim if op.opset < 13 else first + 1)
    if op.op_type == "Softmax":
        return G.softmax(x, axes)
    # The largest term, 1, stays out of the sum, so that a result near 0 keeps its digits.
    shifted = x - G.reduce("max", x, axes)
    is_top = shifted.equals(0)
    ties = G.reduce("sum", G.cast(is_top, x.dtype), axes) - 1
    return shifted - G.log1p(G.reduce("sum", G.where(is_top, 0, G.exp(shifted)), axes) + ties)


@operator("Dropout")
def dropout(
    x: Node,
    ratio: Node | float | None = None,
    training_mode: Node | None = None,
    *,
    op: Operation,
    seed: int = 0,
) -> list[Node]:
    is_training = training_mode is not None and truth(training_mode)
    if is_training and (ratio is None or floats(ratio) != [0]):
        raise Unimplemented("Dropout in training mode")
    return [x, G.full(x.shape, 1, G.BOOL if op.opset >= 10 else x.dtype)]


def converted(x: Node, dtype: np.dtype[Any]) -> Node:
    """A cast that the model asks for. It rounds to f16, though operators do not."""
    if x.dtype == dtype:
        return x
    if dtype in HALVES and dtype != F16:
        raise Unimplemented(f"a cast to {dtype}")
    y = G.cast(widened(x), dtype)
    return G.cast(G.cast(y, G.F32), dtype) if dtype == F16 else y


_TARGETS = [
    code
    for code in helper.get_all_tensor_dtypes()
    if is_supported(dtype_of(code)) and code != TensorProto.BFLOAT16
]


# The last two attributes bear only on 8-bit floats.
@operator("Cast", is_typed=True, to=_TARGETS)
def cast(x: Node, *, to: int, saturate: int = 1, round_mode: str = "") -> Node:
    expect(isinstance(x, Node), "expected a tensor")
    return converted(x, dtype_of(to))


@operator("CastLike", is_typed=True)
def cast_like(x: Node, like: Node, *, saturate: int = 1, round_mode: str = "") -> Node:
    return converted(x, like.dtype)
