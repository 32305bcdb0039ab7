"""PyTorch's arithmetic, reductions and products on traced values, with PyTorch's signatures.

Each call has first been made on real tensors, so its arguments are known to be valid.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

import pydnn.graph as G
from pydnn.frontends.tracing import products, shapes, ufuncs, values
from pydnn.frontends.tracing.refusal import Refusal
from pydnn.frontends.tracing.ufuncs import call
from pydnn.frontends.tracing.values import Complex, Operand, Traced, elementwise, reduced
from pydnn.graph import Node

Table = dict[str, Callable[..., Any]]
Axes = int | Sequence[int] | None


def listed(items: Sequence[Any]) -> list[Any]:
    """Both `f(2, 3)` and `f((2, 3))`."""
    return [*items[0]] if len(items) == 1 and isinstance(items[0], Sequence) else [*items]


def _named(name: str) -> Callable[..., Traced]:
    return lambda input, other=None: call(name, *([input] if other is None else [input, other]))


def _reflected(name: str) -> Callable[..., Traced]:
    return lambda input, other: call(name, other, input)


def _scaled(x: Operand, factor: float) -> Operand:
    return (
        x if factor == 1 else call("multiply", x, factor) if isinstance(x, Traced) else x * factor
    )


def _add(input: Operand, other: Operand, *, alpha: float = 1) -> Traced:
    return call("add", input, _scaled(other, alpha))


def _sub(input: Operand, other: Operand, *, alpha: float = 1) -> Traced:
    return call("subtract", input, _scaled(other, alpha))


def _div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Traced:
    if rounding_mode == "trunc":
        return call("floor_divide", call("subtract", input, call("fmod", input, other)), other)
    return call("floor_divide" if rounding_mode else "divide", input, other)


def _pow(input: Operand, exponent: Operand) -> Traced:
    return call("power", input, exponent)


def _slope_at_bound(bound: Any) -> float:
    """That of `clamp`, which differs between releases: 1 up to 2.13, and then 0 or a half."""
    with torch.inference_mode(False), torch.enable_grad():
        y = torch.zeros((), device="cpu", requires_grad=True).clamp_min(bound)
        slopes = y.grad_fn(torch.ones_like(y))  # type: ignore[misc, operator]
    return float((slopes[0] if isinstance(slopes, tuple) else slopes).detach())


_AT_A_NUMBER, _AT_A_TENSOR = map(_slope_at_bound, (0.0, torch.zeros((), device="cpu")))


def _is_number(x: object) -> bool:
    """It may have been made a weight, since it changes from call to call."""
    return not isinstance(x, Traced) or (x.node.op == "detach" and not x.has_rows)


def _clamp(input: Operand, min: Any = None, max: Any = None) -> Traced:
    slope = _AT_A_NUMBER if _is_number(min) and _is_number(max) else _AT_A_TENSOR
    for bound, name, sign in (min, "maximum", 1), (max, "minimum", -1):
        if bound is not None and slope == 0.5:
            input = call(name, input, bound)
        elif bound is not None:
            input = elementwise(
                functools.partial(_bounded, sign, slope), input, bound, is_real=False
            )
    assert isinstance(input, Traced)
    return input


def _bounded(sign: int, slope: float, x: Node, bound: Node) -> Node:
    """From below if `sign` is 1. The slope at the bound is 1 or 0."""
    clipped = G.clip(x, bound, None) if sign > 0 else G.clip(x, None, bound)
    return clipped if slope else G.where(x.equals(bound), bound, clipped)


def _lerp(input: Operand, end: Operand, weight: Operand) -> Traced:
    """From the nearer end, so that both ends are exact."""

    def between(a: Node, b: Node, w: Node) -> Node:
        is_near = abs(w) < 0.5
        return G.where(is_near, a, b) + G.where(is_near, w, w - 1) * (b - a)

    return elementwise(between, input, end, weight)


def _addcmul(input: Traced, tensor1: Traced, tensor2: Traced, *, value: float = 1) -> Traced:
    operands = input, tensor1, tensor2, value
    return elementwise(lambda a, b, c, v: a + v * b * c, *operands, is_real=False)


def _addcdiv(input: Traced, tensor1: Traced, tensor2: Traced, *, value: float = 1) -> Traced:
    return elementwise(lambda a, b, c, v: a + v * b / c, input, tensor1, tensor2, value)


ARITHMETIC: Table = {
    "add __add__ __radd__": _add,
    "sub subtract __sub__": _sub,
    "rsub __rsub__": _reflected("subtract"),
    "mul multiply __mul__ __rmul__": _named("multiply"),
    "div divide true_divide __truediv__": _div,
    "floor_divide __floordiv__": _named("floor_divide"),
    "remainder __mod__": _named("remainder"),
    "fmod": _named("fmod"),
    "__rtruediv__ __rdiv__": lambda input, other: call(
        "multiply", call("reciprocal", input), other
    ),
    "lt less __lt__": _named("less"),
    "le less_equal __le__": _named("less_equal"),
    "gt greater __gt__": _named("greater"),
    "ge greater_equal __ge__": _named("greater_equal"),
    "eq __eq__": _named("equal"),
    "ne not_equal __ne__": _named("not_equal"),
    "clamp clip": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min),
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "where": lambda condition, input, other: values.where(condition, input, other),
    "masked_fill": lambda input, mask, value: values.where(mask, value, input),
    "lerp": _lerp,
    "addcmul": _addcmul,
    "addcdiv": _addcdiv,
    "pow __pow__": _pow,
    "__rpow__": _reflected("power"),
}
"""By the names of functions and methods. To these, a number and a scalar weight are the same."""

_AS_IN_NUMPY = (
    "exp expm1 log log1p tanh sinh cosh sin cos sqrt square reciprocal erf expit maximum "
    "minimum logaddexp isnan logical_and logical_or logical_xor logical_not log2 log10 exp2 tan "
    "hypot isinf isfinite floor ceil trunc"
)


def _axes(dim: Axes) -> Axes:
    """To PyTorch, no axes means all."""
    return None if dim == () else dim


def _reduction(function: Callable[[Node, list[int]], Node]) -> Callable[..., Traced]:
    def reduce(input: Traced, dim: Axes = None, keepdim: bool = False) -> Traced:
        return reduced(function, input, _axes(dim), keepdim)

    return reduce


def _repeating(op: str) -> Callable[..., Traced]:
    def reduce(input: Traced, dim: Axes = None, keepdim: bool = False) -> Traced:
        return values.repeated(op, input, _axes(dim), keepdim)

    return reduce


def _logical(op: str) -> Callable[..., Traced]:
    """Unlike other reductions, these take no axes for none."""

    def reduce(input: Traced, dim: Axes = None, keepdim: bool = False) -> Traced:
        return values.repeated(op, values.converted(input, G.BOOL), dim, keepdim)

    return reduce


def _var(
    input: Traced,
    dim: Axes = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Traced:
    if isinstance(dim, bool):
        return _var(input, None, dim)
    lost = int(unbiased) if correction is None else correction
    return reduced(lambda x, axes: G.variance(x, axes, lost), input, _axes(dim), keepdim)


def _vector_norm(x: Traced, ord: Any = 2, dim: Axes = None, keepdim: bool = False) -> Traced:
    return reduced(functools.partial(values.norm, order=ord), x, _axes(dim), keepdim)


def _norm(
    input: Traced,
    p: Any = "fro",
    dim: Axes = None,
    keepdim: bool = False,
    out: None = None,
    dtype: None = None,
) -> Traced:
    return _vector_norm(input, 2 if p in ("fro", None) else p, dim, keepdim)


def _matrix_or_vector_norm(
    input: Traced, ord: Any = None, dim: Axes = None, keepdim: bool = False
) -> Traced:
    if ord not in (None, "fro") and len(values.checked_axes(dim, input.ndim)) > 1:
        raise Refusal(f"a matrix norm of order {ord} cannot be compiled; leave `ord` out")
    return _norm(input, ord, dim, keepdim)


def _extreme(op: str) -> Callable[..., Any]:
    def extreme(input: Traced, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
        if isinstance(other := other or dim, Traced):
            return call(f"{op}imum", input, other)
        return _repeating(op)(input) if dim is None else values.extreme(op, input, dim, keepdim)

    return extreme


def _place_of(op: str) -> Callable[..., Traced]:
    def place(input: Traced, dim: int | None = None, keepdim: bool = False) -> Traced:
        return values.extreme(op, *shapes.flattened(input, dim), keepdim)[1]

    return place


def _einsum(equation: str, *operands: Any) -> Traced:
    return products.einsum(equation, *listed(operands))


def _addmm(
    input: Traced, mat1: Traced, mat2: Traced, *, beta: float = 1, alpha: float = 1
) -> Traced:
    product = _scaled(products.matmul(mat1, mat2), alpha)
    is_read = input.batch.constant(beta != 0)  # otherwise its NaN does not count
    return call("add", product, _scaled(input, beta) if beta else values.where(is_read, input, 0))


def _solve(A: Traced, B: Traced) -> Traced:
    """Unlike NumPy, PyTorch also takes a batch of vectors."""
    if B.ndim == A.ndim - 1 and all(
        a == b or (G.ROWS in (a, b) and (a in A.batch.counts or b in A.batch.counts))
        for a, b in zip(A.shape, B.shape, strict=False)
    ):
        return shapes.squeeze(products.solve(A, shapes.expand_dims(B, -1)), -1)
    return products.solve(A, B)


COMPUTING: Table = {
    **ARITHMETIC,
    **{name: _named(name) for name in _AS_IN_NUMPY.split()},
    **{
        f"a{name} arc{name}": _named(f"arc{name}") for name in ("sin", "cos", "tan", "tan2", "tanh")
    },
    "round": lambda input, *, decimals=0: ufuncs.rounded(input, decimals),
    "complex": lambda real, imag: Complex(real, imag),
    "polar": lambda abs, angle: ufuncs.polar(abs, angle),
    "angle": lambda input: ufuncs.angle(input),
    "sigmoid": _named("expit"),
    "sign": lambda input: values.where(call("isnan", input), 0, call("sign", input)),
    "neg negative __neg__": _named("negative"),
    "abs absolute __abs__": _named("absolute"),
    "rsqrt": lambda input: elementwise(lambda x: 1 / G.sqrt(x), input),
    "bitwise_and __and__ __rand__": _named("bitwise_and"),
    "bitwise_or __or__ __ror__": _named("bitwise_or"),
    "bitwise_xor __xor__ __rxor__": _named("bitwise_xor"),
    "bitwise_not __invert__": _named("invert"),
    "sum": _repeating("sum"),
    "amax": _repeating("max"),
    "amin": _repeating("min"),
    "any": _logical("max"),
    "all": _logical("min"),
    "max": _extreme("max"),
    "min": _extreme("min"),
    "argmax": _place_of("max"),
    "argmin": _place_of("min"),
    "cumsum": lambda input, dim: values.cumsum(input, dim),
    "mean": lambda input, dim=None, keepdim=False: values.mean(input, _axes(dim), keepdim),
    "logsumexp": _reduction(G.log_sum_exp),
    "var": _var,
    "std": lambda *args, **options: elementwise(G.root, _var(*args, **options)),
    "norm": _norm,
    "linalg.norm": _matrix_or_vector_norm,
    "vector_norm": _vector_norm,
    "matmul mm bmm mv dot __matmul__": lambda input, other: products.matmul(input, other),
    "__rmatmul__": lambda input, other: products.matmul(other, input),
    "outer": lambda input, vec2: products.einsum("i,j->ij", input, vec2),
    "einsum": _einsum,
    "addmm baddbmm": _addmm,
    "inv inverse": lambda input: products.inverse(input),
    "solve": _solve,
}
