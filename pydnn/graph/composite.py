"""Functions that are made of the table's operators, and so need no entry of their own."""

import math
from collections.abc import Sequence

from pydnn.graph.node import BOOL, Node, Operand, full, reshape, volume
from pydnn.graph.operators.elementwise import (
    atan,
    cast,
    cos,
    detach,
    erf,
    exp,
    expm1,
    floor,
    log,
    logistic,
    maximum,
    minimum,
    remainder,
    sign,
    sin,
    softplus,
    sqrt,
    where,
    xor,
)
from pydnn.graph.operators.leaves import size_value
from pydnn.graph.operators.moves import concat
from pydnn.graph.operators.reductions import reduce


def clip(x: Node, low: Operand | None, high: Operand | None) -> Node:
    """The slope at a bound is 1, and NaN in x or in a bound comes through."""
    x = x if low is None else where(_or_nan(x < low, low), low, x)
    return x if high is None else where(_or_nan(x > high, high), high, x)


def _or_nan(is_beyond: Node, bound: Operand) -> Node:
    if isinstance(bound, Node) and bound.number is None:
        return is_beyond | ~bound.equals(bound) if bound.dtype.kind == "f" else is_beyond
    number = bound.number if isinstance(bound, Node) else bound
    return is_beyond if number == number else full(is_beyond.shape, True, BOOL)


def ceil(x: Node) -> Node:
    return -floor(-x)


def tan(x: Node) -> Node:
    return sin(x) / cos(x)


def atan2(y: Node, x: Node) -> Node:
    """The quotient is at most 1, so its slope stays finite. At the origin that is 0."""
    is_steep, is_infinite = abs(y) > abs(x), minimum(abs(x), abs(y)).equals(math.inf)
    small, large = where(is_steep, x, y), where(is_steep, y, x)
    is_origin = large.equals(0) & small.equals(0)
    ratio = where(is_origin, 0, small) / where(is_origin, 1, large)
    angle = atan(where(is_infinite, sign(x) * sign(y), ratio))
    half_turn = where(_is_negative(y), -math.pi, full((), math.pi, x.dtype))
    return where(
        is_steep, 0.5 * half_turn - angle, where(_is_negative(x), angle + half_turn, angle)
    )


def _is_negative(x: Node) -> Node:
    """-0 counts too."""
    return (x < 0) | (1 / x < 0)


def modulo(a: Node, b: Node) -> Node:
    """The remainder with the sign of b."""
    rest = remainder(a, b)
    return where(~rest.equals(0) & xor(rest < 0, b < 0), rest + b, rest)


def leaky_relu(x: Node, slope: Operand) -> Node:
    return where(x > 0, x, x * slope)


def elu(x: Node, scale: Operand) -> Node:
    # The clip keeps an infinite slope out of the side that is not taken.
    return where(x > 0, x, expm1(clip(x, None, 0)) * scale)


def gelu(x: Node, is_approximate: bool = False) -> Node:
    if is_approximate:
        # 1 + tanh(u) is 2·logistic(2u), which keeps its digits far below 0.
        return x * logistic(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


def logaddexp(a: Node, b: Node) -> Node:
    if a.number == 0 or b.number == 0:
        return softplus(a + b)
    return maximum(a, b) + softplus(-abs(where(a.equals(b), 0, a - b)))


def mean(x: Node, axes: Sequence[int], correction: float = 0) -> Node:
    count, total = volume(x.shape[axis] for axis in axes), reduce("sum", x, axes)
    if isinstance(count, int):
        return total / max(count - correction, 0)
    return total / (cast(size_value(count), x.dtype) - correction)


def variance(x: Node, axes: Sequence[int], correction: float = 0) -> Node:
    centred = x - mean(x, axes)
    return mean(centred * centred, axes, correction)


def standardize(x: Node, axes: Sequence[int], epsilon: float) -> Node:
    """The norms of ONNX and PyTorch are defined with the reciprocal."""
    return (x - mean(x, axes)) * (1 / sqrt(variance(x, axes) + epsilon))


def softmax(x: Node, axes: Sequence[int]) -> Node:
    """The reciprocal does not show: the sum is at least 1, and the only exact power is 1."""
    powers = exp(x - detach(reduce("max", x, axes)))
    return powers * (1 / reduce("sum", powers, axes))


def log_softmax(x: Node, axes: Sequence[int]) -> Node:
    shifted = x - detach(reduce("max", x, axes))
    return shifted - log(reduce("sum", exp(shifted), axes))


def log_sum_exp(x: Node, axes: Sequence[int]) -> Node:
    peak = detach(reduce("max", x, axes))
    peak = where(abs(peak) < math.inf, peak, 0)
    return log(reduce("sum", exp(x - peak), axes)) + peak


def stack(parts: Sequence[Node], axis: int) -> Node:
    return concat([reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)
