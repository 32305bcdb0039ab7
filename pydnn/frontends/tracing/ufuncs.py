"""Elementwise functions on traced values, under NumPy's and SciPy's names."""

import functools
import math
import operator
from collections.abc import Callable

import pydnn.graph as G
from pydnn.frontends.tracing.refusal import Refusal
from pydnn.frontends.tracing.values import (
    INTEGERS,
    Complex,
    Operand,
    Traced,
    bilinear,
    common_type,
    elementwise,
    is_complex,
    part,
    partwise,
)
from pydnn.graph.node import Node, common_shape


def _numeric(function: Callable[..., Node], on_truths: Callable[..., Node]) -> Callable[..., Node]:
    return lambda *nodes: (on_truths if nodes[0].dtype == G.BOOL else function)(*nodes)


def _ordering(function: Callable[..., Node]) -> Callable[..., Node]:
    return _numeric(function, lambda *nodes: function(*(G.cast(x, INTEGERS[0]) for x in nodes)))


def _logical(function: Callable[..., Node]) -> Callable[..., Node]:
    return lambda *nodes: function(*(G.cast(x, G.BOOL) for x in nodes))


def _equal(a: Node, b: Node) -> Node:
    """Python may swap the operands, and the graph must not depend on that."""
    return Node.equals(*sorted((a, b), key=lambda x: x.digest))


def _rounding(function: Callable[[Node], Node]) -> Callable[[Node], Node]:
    return lambda x: function(x) if x.dtype.kind == "f" else x


def _dividing(function: Callable[[Node, Node], Node]) -> Callable[[Node, Node], Node]:
    def divide(a: Node, b: Node) -> Node:
        is_safe = b.dtype.kind == "f" or b.number
        return function(a, b if is_safe else G.checked(b, ~b.equals(0), "integer division by zero"))

    return divide


def _floor_divide(a: Node, b: Node) -> Node:
    whole = a - G.modulo(a, b)
    if a.dtype.kind != "f":
        return G.quotient(whole, b)
    return G.rint(G.where(b.equals(0), a, whole) / b)


def _is_infinite(x: Node) -> Node:
    return abs(x).equals(math.inf) if x.dtype.kind == "f" else G.full(x.shape, False, G.BOOL)


def _scale(x: Node, y: Node) -> Node:
    """Of two numbers, for a sum of their squares. It has no gradient, since it cancels out."""
    largest = G.detach(G.maximum(abs(x), abs(y)))
    return G.where((largest > 0) & (largest < math.inf), largest, 1)


def _hypot(x: Node, y: Node) -> Node:
    a, b = x / (scale := _scale(x, y)), y / scale
    return G.where(_is_infinite(x) | _is_infinite(y), math.inf, scale * G.root(a * a + b * b))


OF_ANY_TYPE: dict[str, Callable[..., Node]] = {
    "add": _numeric(operator.add, operator.or_),
    "subtract": operator.sub,
    "multiply": _numeric(operator.mul, operator.and_),
    "negative": operator.neg,
    "positive": lambda x: x,
    "absolute": abs,
    "sign": G.sign,
    "square": lambda x: x * x,
    "maximum": _numeric(G.maximum, operator.or_),
    "minimum": _numeric(G.minimum, operator.and_),
    "less": _ordering(operator.lt),
    "less_equal": _ordering(operator.le),
    "greater": _ordering(operator.gt),
    "greater_equal": _ordering(operator.ge),
    "equal": _equal,
    "not_equal": lambda a, b: ~_equal(a, b),
    "isnan": lambda x: ~x.equals(x),
    "isinf": _is_infinite,
    "isfinite": lambda x: x.equals(x) & ~_is_infinite(x),
    "conjugate": lambda x: x,
    "floor": _rounding(G.floor),
    "ceil": _rounding(G.ceil),
    "rint": _rounding(G.rint),
    "trunc": _rounding(lambda x: G.where(x < 0, G.ceil(x), G.floor(x))),
    "fmod": _dividing(G.remainder),
    "remainder": _dividing(G.modulo),
    "floor_divide": _dividing(_floor_divide),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": G.xor,
    "invert": operator.invert,
    "logical_and": _logical(operator.and_),
    "logical_or": _logical(operator.or_),
    "logical_xor": _logical(G.xor),
    "logical_not": _logical(operator.invert),
}
"""These keep integers and truth values."""

OF_REALS: dict[str, Callable[..., Node]] = {
    "divide": operator.truediv,
    "power": G.power,
    "reciprocal": lambda x: 1 / x,
    "fabs": abs,
    "exp": G.exp,
    "expm1": G.expm1,
    "log": G.log,
    "log1p": G.log1p,
    "log2": lambda x: G.log(x) * (1 / math.log(2)),
    "log10": lambda x: G.log(x) * (1 / math.log(10)),
    "exp2": lambda x: G.power(G.full((), 2, x.dtype), x),
    "logit": lambda x: G.log(x / (1 - x)),
    "hypot": _hypot,
    "tan": G.tan,
    "arctan": G.atan,
    "arctan2": G.atan2,
    "arcsin": lambda x: G.atan2(x, G.sqrt((1 - x) * (1 + x))),
    "arccos": lambda x: G.atan2(G.sqrt((1 - x) * (1 + x)), x),
    "arctanh": lambda x: 0.5 * (G.log1p(x) - G.log1p(-x)),
    "sqrt": G.sqrt,
    "sin": G.sin,
    "cos": G.cos,
    "tanh": G.tanh,
    "sinh": lambda x: 0.5 * (G.expm1(x) - G.expm1(-x)),
    "cosh": lambda x: 0.5 * (G.exp(x) + G.exp(-x)),
    "logaddexp": G.logaddexp,
    "expit": G.logistic,
    "log_expit": lambda x: -G.softplus(-x),
    "erf": G.erf,
}


def call(name: str, *operands: Operand) -> Traced:
    """A function from this module's tables."""
    if is_complex(operands) and name in OF_COMPLEX:
        batch = next(x.batch for x in operands if isinstance(x, Traced))
        given = (x if isinstance(x, Traced) else batch.constant(x) for x in operands)
        return OF_COMPLEX[name](*given)
    if name == "power" and (whole := _whole_power(*operands)):
        return whole
    function = OF_REALS.get(name) or OF_ANY_TYPE[name]
    return elementwise(function, *operands, is_real=name in OF_REALS)


def _whole_power(base: Operand, exponent: Operand) -> Traced | None:
    """Of integers, which floats would round. None if either is a float."""
    base, exponent = common_type([base, exponent])
    if base.dtype.kind == "f":
        return None
    count = exponent.node.number
    if count is None or count < 0:
        raise Refusal("integers can only be raised to a fixed power; make one of them a float")

    def raised(x: Node, like: Node) -> Node:
        result = G.full(common_shape([x.shape, like.shape]), 1, x.dtype)
        for bit in f"{count:b}":
            result = result * result * x if bit == "1" else result * result
        return result

    return elementwise(raised, base, exponent, is_real=False)


def _on_parts(function: Callable[[Node, Node], Node], z: Traced) -> Traced:
    return elementwise(function, part(z, 0), part(z, 1))


def _conjugate(z: Traced) -> Traced:
    return Complex(z.parts[0], call("negative", z.parts[1])) if is_complex(z) else z


def polar(length: Traced, angle: Traced) -> Traced:
    return call("multiply", length, Complex(call("cos", angle), call("sin", angle)))


def _complex_quotient(a: Traced, b: Traced) -> Traced:
    """The divisor is scaled first, so that its square neither overflows nor vanishes."""
    divided = partwise(0)(functools.partial(call, "divide"))
    if not is_complex(b):
        return divided(a, b)
    scale = _on_parts(_scale, b)
    unit = divided(b, scale)
    square = _on_parts(lambda x, y: x * x + y * y, unit)
    return divided(call("multiply", a, _conjugate(unit)), call("multiply", square, scale))


def _complex_power(a: Traced, b: Traced) -> Traced:
    if not is_complex(b) and (count := b.node.number) in (1, 2, 3, 4):
        return functools.reduce(functools.partial(call, "multiply"), [a] * int(count or 0))
    raise Refusal("this power of complex numbers cannot be compiled; write exp(b * log(a))")


OF_COMPLEX: dict[str, Callable[..., Traced]] = {
    **{name: partwise(0, 1)(functools.partial(call, name)) for name in ("add", "subtract")},
    **{name: partwise(0)(functools.partial(call, name)) for name in ("negative", "positive")},
    "multiply": functools.partial(bilinear, functools.partial(call, "multiply")),
    "divide": _complex_quotient,
    "reciprocal": lambda z: _complex_quotient(z.batch.constant(1.0), z),
    "square": lambda z: call("multiply", z, z),
    "power": _complex_power,
    "conjugate": _conjugate,
    "absolute": functools.partial(_on_parts, _hypot),
    "exp": lambda z: polar(call("exp", z.parts[0]), z.parts[1]),
    "log": lambda z: Complex(call("log", call("absolute", z)), angle(z)),
}


def angle(z: Traced) -> Traced:
    return _on_parts(lambda x, y: G.atan2(y, x), z)


def rounded(x: Traced, decimals: int) -> Traced:
    if not decimals:
        return call("rint", x)
    return elementwise(lambda x: G.rint(x * 10.0**decimals) / 10.0**decimals, x)
