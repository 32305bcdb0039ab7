"""The reference's activations and their slopes.

Some functions consist of pieces that meet at kinks. For those, `side` picks the piece. It is x
itself, except in a gradient check, which holds each element to the piece that a kernel took.
"""

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.rnn.activations import Activation

_HUGE = 1e30  # softsign is ±1 from here on, and ∞/∞ would be NaN


def logistic(x: Array) -> Array:
    from scipy.special import expit  # slow to import

    return expit(x)


def clamp(x: Array, side: Array, low: float, high: float) -> Array:
    return np.where(side < low, low, np.where(side > high, high, x))


def value(function: Activation, x: Array, side: Array) -> Array:
    name, alpha, beta = function
    match name:
        case "logistic":
            return logistic(x)
        case "tanh":
            return np.tanh(x)
        case "relu" | "leaky_relu":
            return np.where(side <= 0, alpha * x if alpha else 0, x)
        case "thresholded_relu":
            return np.where(side <= alpha, 0, x)
        case "linear":
            return alpha * x
        case "affine":
            return alpha * x + beta
        case "scaled_tanh":
            return alpha * np.tanh(beta * x)
        case "hard_sigmoid":
            return clamp(alpha * x + beta, alpha * side + beta, 0, 1)
        case "elu":
            return np.where(side <= 0, alpha * np.expm1(x), x)
        case "softsign":
            x = np.clip(x, -_HUGE, _HUGE)
            return x / (1 + np.abs(x))
        case "softplus":
            return np.logaddexp(x, 0)
    raise AssertionError(name)


def slope(function: Activation, x: Array, y: Array, side: Array) -> Array:
    """dy/dx. Where `slope_follows_from_output`, x is not read and y may stand for `side`."""
    name, alpha, beta = function
    one = np.ones_like(y)
    match name:
        case "logistic":
            return y * (1 - y)
        case "tanh":
            return 1 - y * y
        case "relu" | "leaky_relu":
            return np.where(side <= 0, alpha, one)
        case "thresholded_relu":
            return np.where(side <= alpha, 0, one)
        case "linear" | "affine":
            return alpha * one
        case "scaled_tanh":
            return alpha * beta * (1 - np.tanh(beta * x) ** 2)
        case "hard_sigmoid":
            line = alpha * side + beta
            return np.where((line > 0) & (line < 1), alpha * one, 0)
        case "elu":
            return np.where(side <= 0, alpha * np.exp(x), one)
        case "softsign":
            return 1 / (1 + np.abs(x)) ** 2
        case "softplus":
            return logistic(x)
    raise AssertionError(name)


def kinks(function: Activation) -> tuple[float, ...]:
    """The values of x at which two pieces meet."""
    name, alpha, beta = function
    if name == "hard_sigmoid":
        return (-beta / alpha, (1 - beta) / alpha) if alpha else ()
    if name == "thresholded_relu":
        return (alpha,)
    return (0.0,) if name in ("relu", "leaky_relu", "elu") else ()
