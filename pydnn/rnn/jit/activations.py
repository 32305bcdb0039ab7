"""The gates' activations and their slopes, on traced vectors. NaN comes through each."""

import math

from pydnn.codegen.dsl import (
    Value,
    clamp,
    constant,
    exp,
    expm1,
    fma,
    logistic,
    maximum,
    select,
    softplus,
    tanh,
)

_SOFTSIGN_IS_ONE = 1e30  # beyond this, ∞/∞ would give NaN


def activate(name: str, x: Value, alpha: Value, beta: Value) -> Value:
    match name:
        case "logistic":
            return logistic(x)
        case "tanh":
            return tanh(x)
        case "relu" | "leaky_relu":
            floor = select(alpha.equals(0), 0.0, -math.inf)  # 0·∞ would give NaN
            return select(x < 0, alpha * maximum(x, floor), x)
        case "thresholded_relu":
            return select(x <= alpha, 0, x)
        case "linear":
            return alpha * x
        case "affine":
            return fma(alpha, x, beta)
        case "scaled_tanh":
            return alpha * tanh(beta * x)
        case "hard_sigmoid":
            return clamp(fma(alpha, x, beta), 0, 1)
        case "elu":
            return select(x <= 0, alpha * expm1(x), x)
        case "softsign":
            x = clamp(x, -_SOFTSIGN_IS_ONE, _SOFTSIGN_IS_ONE)
            return x / (1 + abs(x))
        case "softplus":
            return softplus(x)
    raise AssertionError(name)


def slope(name: str, x: Value, y: Value, alpha: Value, beta: Value) -> Value:
    """dy/dx. Where the slope follows from the output, y may be passed for x."""
    one = constant(1, y.type)
    match name:
        case "logistic":
            return y * (1 - y)
        case "tanh":
            return fma(-y, y, 1)
        case "relu" | "leaky_relu":
            return select(x <= 0, alpha, one)
        case "thresholded_relu":
            return select(x <= alpha, 0, one)
        case "linear" | "affine":
            return alpha * one
        case "scaled_tanh":
            inner = tanh(beta * x)
            return alpha * beta * fma(-inner, inner, 1)
        case "hard_sigmoid":
            line = alpha * x + beta
            return select((line > 0) & (line < 1), alpha * one, 0)
        case "elu":
            return select(x <= 0, alpha * exp(x), one)
        case "softsign":
            return 1 / ((1 + abs(x)) * (1 + abs(x)))
        case "softplus":
            return logistic(x)
    raise AssertionError(name)
