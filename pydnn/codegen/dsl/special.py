"""Functions on traced vectors over the whole range of their type, with NumPy's results at zero,
infinity and NaN. Floats are f32, unless `doubles` has no twin of a function.
Nothing here calls a library, or can raise a signal."""

import math
from collections.abc import Sequence

from pydnn.codegen.dsl import functions
from pydnn.codegen.dsl.values import (
    BOOL,
    F32,
    F64,
    I32,
    I64,
    U64,
    RegisterType,
    Value,
    clamp,
    constant,
    fma,
    instruction,
    intrinsic,
    maximum,
    minimum,
    select,
)

_SMALLEST_NORMAL = 2.0**-126


def convert(x: Value, element: RegisterType) -> Value:
    if element == BOOL:
        return ~x.equals(0)
    if x.type.is_float and not element.is_float:
        # Out of range the conversion is poison, which must not reach a branch or an address.
        whole = x.to(I32 if element.bits < 32 or element == I32 else I64)
        if element == U64:
            whole = select(x >= 2.0**63, x.to(U64), whole.to(U64))
        return instruction(whole.type, f"freeze {whole}").to(element)
    return x.to(element)


def absolute(x: Value) -> Value:
    return x if x.type.kind == "u" else abs(x)


def sign(x: Value) -> Value:
    return select(x > 0, 1, x if x.type.kind == "u" else select(x < 0, -1, x))


def larger(a: Value, b: Value) -> Value:
    return select(b.is_nan(), b, maximum(a, b)) if a.type.is_float else maximum(a, b)


def smaller(a: Value, b: Value) -> Value:
    return select(b.is_nan(), b, minimum(a, b)) if a.type.is_float else minimum(a, b)


def quotient(a: Value, b: Value) -> Value:
    """Of integers, toward zero. 0 where b is."""
    is_negation = b.equals(-1) if b.type.kind == "s" else b.equals(0)
    divisor = select(b.equals(0) | is_negation, 1, b)
    result = instruction(a.type, f"{a.type.kind}div {a}, {divisor.name}")
    return select(b.equals(0), 0, select(is_negation, -a, result))


def floor_quotient(a: Value, b: Value) -> Value:
    """Of sizes, downward, and 0 where b is. The instruction would trap there, and at the least
    number over -1."""
    is_trivial = abs(b) <= 1
    divisor = select(is_trivial, 1, b)
    truncated = instruction(I64, f"sdiv {a}, {divisor.name}")
    rest = a - truncated * divisor
    return select(is_trivial, a * b, truncated - select(~rest.equals(0) & ((rest ^ b) < 0), 1, 0))


def remainder(a: Value, b: Value) -> Value:
    """With the sign of a. For floats it is exact while a / b is below 2²⁹."""
    if not a.type.is_float:
        return select(b.equals(0), 0, a - quotient(a, b) * b)
    above, below = abs(a).to(F64), abs(b).to(F64)
    rest = clamp(above - floor(above / below) * below, 0, below).to(F32)
    return select(abs(a) < abs(b), a, with_sign(rest, a))


def rint(x: Value) -> Value:
    whole = 2.0 ** (23 if x.type.bits == 32 else 52)
    rounded = select(abs(x) < whole, (abs(x) + whole) - whole, abs(x))
    return select(x < 0, -rounded, rounded)


def floor(x: Value) -> Value:
    nearest = rint(x)
    return select(nearest > x, nearest - 1, nearest)


def sqrt(x: Value) -> Value:
    return intrinsic(f"llvm.sqrt.{x.type.suffix}", x.type, x)


def expm1(x: Value) -> Value:
    return select(x > 80, functions.exp(x), functions.expm1(x))


def log(x: Value) -> Value:
    is_tiny = x < _SMALLEST_NORMAL
    usual = functions.log(select(is_tiny, x * 2.0**32, x)) - select(is_tiny, 32 * math.log(2), 0.0)
    at_ends = select(x.equals(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), usual, at_ends)


def log1p(x: Value) -> Value:
    """The logarithm of the rounded sum, corrected by what the rounding lost."""
    total = x + 1
    return log(total) + select((total > 0) & (x < 2.0**24), (x - (total - 1)) / total, 0.0)


def power(a: Value, b: Value) -> Value:
    """It works in f64, to about 10⁻¹⁰, and rounds once. So a result that f32 holds is exact."""
    return signed_power(_wide_exp2(b.to(F64) * _wide_log2(abs(a))).to(F32), a, b)


def signed_power(magnitude: Value, a: Value, b: Value) -> Value:
    """a to the power of b, from that of |a|."""
    is_whole = rint(b).equals(b)
    is_odd = is_whole & ~rint(b * 0.5).equals(b * 0.5)
    signed = select(is_odd, with_sign(magnitude, a), magnitude)
    result = select((a < 0) & (a > -math.inf) & ~is_whole, math.nan, signed)
    is_one = b.equals(0) | a.equals(1) | (a.equals(-1) & abs(b).equals(math.inf))
    return select(is_one, 1, result)


def _wide_log2(x: Value) -> Value:
    """Of an f32 that is not negative, as an f64."""
    is_tiny = x < _SMALLEST_NORMAL
    mantissa, exponent = functions.split_exponent(select(is_tiny, x * 2.0**32, x))
    whole = exponent - select(is_tiny, 32.0, 0.0)
    whole = select(x.equals(0), -math.inf, select(x < math.inf, whole, x))
    s = (mantissa.to(F64) - 1) / (mantissa.to(F64) + 1)
    series = polynomial(s * s, [2 / math.log(2) / (2 * k + 1) for k in range(7)])
    return fma(s, series, whole.to(F64))


def _wide_exp2(x: Value) -> Value:
    """Of an f64, for results that are rounded to f32."""
    x, rounder = clamp(x, -200.0, 200.0), 1.5 * 2**52 + 1023
    rounded = x + rounder  # whose low bits are the biased exponent
    terms = [math.log(2) ** k / math.factorial(k) for k in range(10)]
    return polynomial(x - (rounded - rounder), terms) * (rounded.bits_as(U64) << 52).bits_as(F64)


def sin(x: Value) -> Value:
    return _sine(x, 0.0)


def cos(x: Value) -> Value:
    return _sine(x, 0.5)


def atan(x: Value) -> Value:
    """Above tan(π/8) and tan(3π/8), the angle is measured from π/4 and from π/2."""
    size, one = abs(x), constant(1, x.type)
    is_middle, is_far = size > math.tan(math.pi / 8), size > math.tan(3 * math.pi / 8)
    above = select(is_far, -one, select(is_middle, size - 1, size))
    t = above / select(is_far, size, select(is_middle, size + 1, one))
    base = select(is_far, math.pi / 2, select(is_middle, constant(math.pi / 4, x.type), 0))
    terms = [(-1) ** k / (2 * k + 1) for k in range(9 if x.type.bits == 32 else 20)]
    return with_sign(fma(t, polynomial(t * t, terms), base), x)


def erf(x: Value) -> Value:
    """Its series near 0, and Abramowitz and Stegun's formula 7.1.26 beyond."""
    size = minimum(abs(x), 4.0)
    terms = [2 / math.pi**0.5 * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(7)]
    t = 1 / fma(size, 0.3275911, 1)
    tail = polynomial(t, [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    far = 1 - t * tail * functions.exp(-size * size)
    return with_sign(select(size < 0.6, size * polynomial(size * size, terms), far), x)


def _sine(x: Value, phase: float) -> Value:
    """sin(x + phase·π). Half turns are taken off in f64, which keeps 1e-6 up to about 2³²."""
    turns = x.to(F64) * (1 / math.pi) + phase
    whole = rint(turns)
    rest = ((turns - whole) * math.pi).to(F32)
    terms = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]
    sine = rest * polynomial(rest * rest, terms)
    return select(rint(whole * 0.5).equals(whole * 0.5), sine, -sine)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = constant(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def with_sign(magnitude: Value, x: Value) -> Value:
    word, sign_bit = RegisterType("u", x.type.bits), 1 << x.type.bits - 1
    return (magnitude.bits_as(word) | (x.bits_as(word) & sign_bit)).bits_as(x.type.scalar)
