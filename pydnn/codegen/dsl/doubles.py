"""Elementary functions on traced f64 vectors, over the whole range of the type.

Each is within about 10⁻¹⁵ of its value, and has NumPy's results at zero, infinity and NaN. Their
series are those of the textbook, as long as that accuracy takes.
"""

import functools
import math

import numpy as np

from pydnn.codegen.dsl.special import polynomial, rint, signed_power, with_sign
from pydnn.codegen.dsl.values import F64, I64, U64, Value, clamp, constant, fma, minimum, select

_BIAS, _MANTISSA_BITS = 1023, 52
_ROUNDER = 1.5 * 2**52  # Adding this leaves the nearest integer in the low bits.
_SQRT_HALF = 0x3FE6_A09E_667F_3BCD
# These two are sums. A small integer times the first part is exact.
_LN2 = 0.693147180369123816490, 1.90821492927058770002e-10
_PI = 3.1415926218032837, 3.1786509424591713e-08, 1.2246467991473532e-16
_MOST_SQUARINGS = 6


def exp(x: Value) -> Value:
    """The power of 2 comes in halves, since it may be out of range where the result is not."""
    count, excess = _reduced(clamp(x, -746.0, 710.0))
    half = _nearest(count * 0.5)
    return (excess + 1) * _power_of_2(half) * _power_of_2(count - half)


def expm1(x: Value) -> Value:
    return select(x > 40, exp(x), _moderate_expm1(clamp(x, -40.0, 40.0)))


def tanh(x: Value) -> Value:
    excess = _moderate_expm1(2 * minimum(abs(x), 20.0))
    return with_sign(excess / (excess + 2), x)


def logistic(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def softplus(x: Value) -> Value:
    return select(x > 0, x, 0.0) + log1p(exp(-abs(x)))


def log(x: Value) -> Value:
    is_tiny = x < 2.0**-1022
    bits = select(is_tiny, x * 2.0**64, x).bits_as(I64)
    whole = (bits - _SQRT_HALF) >> _MANTISSA_BITS
    mantissa = (bits - (whole << _MANTISSA_BITS)).bits_as(F64)
    exponent = select(is_tiny, whole - 64, whole).to(F64)
    s = (mantissa - 1) / (mantissa + 1)
    series = s * polynomial(s * s, [2 / (2 * k + 1) for k in range(11)])
    usual = fma(exponent, _LN2[0], fma(exponent, _LN2[1], series))
    at_ends = select(x.equals(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), usual, at_ends)


def log1p(x: Value) -> Value:
    total = x + 1
    return log(total) + select((total > 0) & (x < 2.0**53), (x - (total - 1)) / total, 0.0)


def power(a: Value, b: Value) -> Value:
    """A small whole exponent is multiplied out, so that a result which f64 holds is exact. Others
    lose as many digits as the result's exponent has."""
    product, square, left = constant(1, a.type), abs(a), b
    for _ in range(_MOST_SQUARINGS):
        half = _nearest(fma(left, 0.5, -0.25))
        product = select(left.equals(half + half), product, product * square)
        square, left = square * square, half
    is_small = (b >= 0) & left.equals(0) & rint(b).equals(b)
    return signed_power(select(is_small, product, exp(b * log(abs(a)))), a, b)


def sin(x: Value) -> Value:
    return _sine(x, 0.0)


def cos(x: Value) -> Value:
    return _sine(x, 0.5)


def erf(x: Value) -> Value:
    """Its series near 0. Beyond, erfc(x)·exp(x²) is a polynomial in 1 / (x + 2)."""
    size = minimum(abs(x), 6.0)
    terms = [2 / math.pi**0.5 * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(13)]
    far = 1 - polynomial(_tail_variable(size), _tail_terms()) * exp(-size * size)
    return with_sign(select(size < 0.5, size * polynomial(size * size, terms), far), x)


def _tail_variable(x: Value) -> Value:
    """It runs from 1 to −1 as x runs from 0.4 to 6."""
    return (48 / 7) / (x + 2) - 13 / 7


@functools.cache
def _tail_terms() -> list[float]:
    def tail(t: float) -> float:
        x = 48 / (7 * t + 13) - 2
        return math.erfc(x) * math.exp(x * x)

    chebyshev = np.polynomial.chebyshev
    return chebyshev.cheb2poly(chebyshev.chebinterpolate(np.vectorize(tail), 17)).tolist()


def _sine(x: Value, phase: float) -> Value:
    """sin(x + phase·π). Far from 0, the error is less than the spacing of x."""
    whole, rest = rint(fma(x, 1 / math.pi, phase)), x
    for part in _PI:
        rest = fma(whole - phase, -part, rest)
    terms = [(-1) ** k / math.factorial(2 * k + 1) for k in range(12)]
    rest = clamp(rest, -2.0, 2.0)
    sine = rest * polynomial(rest * rest, terms)
    return select(rint(whole * 0.5).equals(whole * 0.5), sine, -sine)


def _moderate_expm1(x: Value) -> Value:
    count, excess = _reduced(x)
    scale = _power_of_2(count)
    return fma(scale, excess, scale - 1)


def _reduced(x: Value) -> tuple[Value, Value]:
    """n and exp(r) − 1, for x = n·ln 2 + r."""
    count = _nearest(x * (1 / math.log(2)))
    rest = fma(count, -_LN2[1], fma(count, -_LN2[0], x))
    series = polynomial(rest, [1 / math.factorial(k) for k in range(2, 14)])
    return count, fma(rest * rest, series, rest)


def _nearest(x: Value) -> Value:
    return (x + _ROUNDER) - _ROUNDER


def _power_of_2(whole: Value) -> Value:
    return ((whole + (_ROUNDER + _BIAS)).bits_as(U64) << _MANTISSA_BITS).bits_as(F64)
