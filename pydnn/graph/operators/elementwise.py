"""Elementwise operators: meaning, code, derivative and cost, side by side.

All inputs of such a node have its shape. In a derivative, g is the gradient of the result y.
At a kink, each spelling has PyTorch's gradient. Truth values are masks in generated code.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from pydnn.codegen.dsl import doubles, functions, special, values
from pydnn.codegen.dsl.values import Value, select
from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments
from pydnn.graph.node import (
    BOOL,
    TABLE,
    Node,
    Operand,
    Operator,
    Type,
    constant,
    elementwise,
    require,
)

Function = Callable[..., Any]
_FLOATS, _INTEGERS, _NUMBERS, _BITS, _ALL = "f", "iu", "fiu", "biu", "bfiu"


def _entry(
    op: str,
    kinds: str,
    numpy: Function,
    emit: Function,
    pullback: Function | None = None,
    result: np.dtype[Any] | None = None,
    cycles: float = 0.5,
) -> Callable[..., Node]:
    """Add an operator on inputs of one type, whose NumPy kind is in `kinds`."""

    def infer(x: Node, *others: Node) -> Type:
        require(x.dtype.kind in kinds and all(y.type == x.type for y in others), op, x, *others)
        return Type(x.shape, x.dtype if result is None else result)

    TABLE[op] = Operator("elementwise", infer, numpy, pullback, emit, cycles=cycles)
    return lambda *operands: elementwise(op, *operands)


def _unary(
    op: str, numpy: Function, emit: Function, slope: Function, cycles: float
) -> Callable[[Node], Node]:
    """Add a function of one float. `slope(x, y)` is dy/dx."""
    code = _by_width(op, emit)
    return _entry(op, _FLOATS, numpy, code, lambda g, y, x: [g * slope(x, y)], cycles=cycles)


def _by_width(op: str, emit: Function) -> Function:
    """For f64, the function's twin in `doubles`, if it needs one."""
    wide = getattr(doubles, op, emit)
    return lambda x, *others: (wide if x.type.bits == 64 else emit)(x, *others)


def _flat(g: Node, y: Node, *inputs: Node) -> list[None]:
    return [None] * len(inputs)


def _scipy(name: str) -> Function:
    def call(x: Array) -> Any:
        import scipy.special  # slow to import, and most programs never need it

        return getattr(scipy.special, name)(x)

    return call


def _same(x: Any) -> Any:
    return x


def _truncated(a: Array, b: Array) -> Array:
    return np.where(b == 0, 0, (a - np.fmod(a, b)) // b)


def _wide_power(a: Array, b: Array) -> Array:
    """NumPy's own f32 power may miss a whole result by its last bit."""
    return np.power(a.astype(np.float64), b.astype(np.float64))


def _tied(g: Node, a: Node, b: Node) -> list[Node]:
    """For the maximum of a and b."""
    tie = where(a.equals(b), g * 0.5, g)
    return [where(a < b, 0, tie), where(b < a, 0, tie)]


def _power_pullback(g: Node, y: Node, a: Node, b: Node) -> list[Node]:
    by_base = where(b.equals(0), 0, b * power(a, b - 1))
    return [g * by_base, g * where(a.equals(0) & (b >= 0), 0, y * log(a))]


def _remainder_pullback(g: Node, y: Node, a: Node, b: Node) -> list[Node]:
    return [g, -g * rint((a - y) / b)]


_entry("add", _NUMBERS, np.add, lambda a, b: a + b, lambda g, y, a, b: [g, g])
_entry("subtract", _NUMBERS, np.subtract, lambda a, b: a - b, lambda g, y, a, b: [g, -g])
_entry("multiply", _NUMBERS, np.multiply, lambda a, b: a * b, lambda g, y, a, b: [g * b, g * a])
_entry(
    "divide",
    _FLOATS,
    np.divide,
    lambda a, b: a / b,
    lambda g, y, a, b: [g / b, -(g / b) * y],
    cycles=8,
)
_entry("negative", _NUMBERS, np.negative, lambda x: -x, lambda g, y, x: [-g])
_entry("abs", _NUMBERS, np.abs, special.absolute, lambda g, y, x: [g * sign(x)])
sign: Callable[[Node], Node] = _entry("sign", _NUMBERS, np.sign, special.sign, _flat)
# These two round toward zero, and give 0 for an integer divisor of 0.
quotient = _entry("quotient", _INTEGERS, _truncated, special.quotient, cycles=30)
remainder = _entry(
    "remainder", _NUMBERS, np.fmod, special.remainder, _remainder_pullback, cycles=30
)
maximum = _entry("maximum", _NUMBERS, np.maximum, special.larger, lambda g, y, a, b: _tied(g, a, b))
minimum = _entry(
    "minimum", _NUMBERS, np.minimum, special.smaller, lambda g, y, a, b: _tied(g, b, a)
)
_power = _entry(
    "power", _FLOATS, _wide_power, _by_width("power", special.power), _power_pullback, cycles=60
)

_entry("less", _NUMBERS, np.less, lambda a, b: a < b, result=BOOL)
_entry("less_equal", _NUMBERS, np.less_equal, lambda a, b: a <= b, result=BOOL)
_entry("equal", _ALL, np.equal, Value.equals, result=BOOL)
_entry("and", _BITS, np.bitwise_and, lambda a, b: a & b)
_entry("or", _BITS, np.bitwise_or, lambda a, b: a | b)
xor = _entry("xor", _BITS, np.bitwise_xor, lambda a, b: a ^ b)
_entry("not", _BITS, np.invert, lambda x: ~x)

exp = _unary("exp", np.exp, functions.exp, lambda x, y: y, 14)
expm1 = _unary("expm1", np.expm1, special.expm1, lambda x, y: exp(x), 14)
log = _unary("log", np.log, special.log, lambda x, y: 1 / x, 14)
log1p = _unary("log1p", np.log1p, special.log1p, lambda x, y: 1 / (1 + x), 14)
sqrt = _unary("sqrt", np.sqrt, special.sqrt, lambda x, y: 0.5 / y, 10)
# The root in a norm or a standard deviation, whose slope at 0 counts as 0.
root = _unary("root", np.sqrt, special.sqrt, lambda x, y: where(y.equals(0), 0, 0.5 / y), 10)
sin = _unary("sin", np.sin, special.sin, lambda x, y: cos(x), 30)
cos: Callable[[Node], Node] = _unary("cos", np.cos, special.cos, lambda x, y: -sin(x), 30)
atan = _unary("atan", np.arctan, special.atan, lambda x, y: 1 / (1 + x * x), 14)
erf = _unary("erf", _scipy("erf"), special.erf, lambda x, y: exp(-(x * x)) * (2 / math.pi**0.5), 30)
tanh = _unary("tanh", np.tanh, functions.tanh, lambda x, y: 1 - y * y, 14)
logistic = _unary("logistic", _scipy("expit"), functions.logistic, lambda x, y: y * (1 - y), 14)
softplus = _unary(
    "softplus", lambda x: np.logaddexp(x, 0), functions.softplus, lambda x, y: logistic(x), 30
)
relu = _entry(
    "relu",
    _NUMBERS,
    lambda x: np.maximum(x, 0),
    lambda x: values.maximum(x, 0),
    lambda g, y, x: [where(y <= 0, 0, g)],
)
floor: Callable[[Node], Node] = _entry("floor", _FLOATS, np.floor, special.floor, _flat)
rint: Callable[[Node], Node] = _entry("rint", _FLOATS, np.rint, special.rint, _flat)
detach = _entry("detach", _ALL, _same, _same, _flat)


def power(x: Node, exponent: Operand) -> Node:
    """Roots and small whole exponents need no logarithm."""
    known = exponent.number if isinstance(exponent, Node) else exponent
    general = _power(x, exponent)
    base = general.inputs[0]
    if known is not None and known in (0.5, 1, 2, 3, 4, -0.5, -1, -2):
        result = sqrt(base) if abs(known) == 0.5 else base
        for _ in range(int(abs(known)) - 1):
            result = result * base
        return result if known > 0 else 1 / result
    return general


def where(condition: Node, a: Operand, b: Operand) -> Node:
    """At least one choice is a node."""
    like = a if isinstance(a, Node) else b
    assert isinstance(like, Node)
    choices = (x if isinstance(x, Node) else constant(x, like.dtype) for x in (a, b))
    return elementwise("where", condition, *choices)


def _where_type(condition: Node, a: Node, b: Node) -> Type:
    require(condition.type == (a.shape, BOOL) and a.type == b.type, "where", condition, a, b)
    return a.type


TABLE["where"] = Operator(
    "elementwise",
    _where_type,
    np.where,
    lambda g, y, condition, a, b: [None, where(condition, g, 0), where(condition, 0, g)],
    select,
)


def cast(x: Node, dtype: DTypeLike) -> Node:
    """Floats are truncated to integers. Where one does not fit, some integer comes out."""
    return x if x.dtype == dtype else elementwise("cast", x, dtype=np.dtype(dtype))


def element_of(dtype: np.dtype[Any]) -> values.RegisterType:
    """The type of a lane in generated code."""
    if dtype == BOOL:
        return values.BOOL
    return values.RegisterType({"f": "f", "i": "s", "u": "u"}[dtype.kind], 8 * dtype.itemsize)


TABLE["cast"] = Operator(
    "elementwise",
    lambda x, dtype: Type(x.shape, dtype),
    lambda x, dtype: x.astype(dtype),
    lambda g, y, x, dtype: [cast(g, x.dtype)],
    lambda x, dtype: special.convert(x, element_of(dtype)),
)


def checked(x: Node, is_valid: Node, message: str) -> Node:
    """x, or an error unless `is_valid` holds everywhere. The lowering reports it."""
    return elementwise("checked", is_valid, x, message=message)


def _checked_type(is_valid: Node, x: Node, message: str) -> Type:
    require(is_valid.type == (x.shape, BOOL), "checked", is_valid, x)
    return x.type


def _check(is_valid: Array, x: Array, message: str) -> Array:
    if not is_valid.all():
        raise InvalidArguments(message)
    return x


TABLE["checked"] = Operator(
    "elementwise",
    _checked_type,
    _check,
    lambda g, y, is_valid, x, message: [None, g],
    lambda is_valid, x, message: x,
)
