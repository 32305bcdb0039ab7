"""Operators that copy elements to other places."""

from collections.abc import Iterable, Sequence

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.core.errors import Unimplemented
from pydnn.core.sizes import Dim, equal
from pydnn.graph.node import (
    S64,
    TABLE,
    Node,
    Operator,
    Type,
    apply,
    are_equal,
    full,
    require,
    reshape,
    with_axis,
)
from pydnn.graph.operators.elementwise import cast, checked, where
from pydnn.graph.operators.leaves import size_value
from pydnn.graph.operators.views import narrow, split, transpose

Widths = tuple[tuple[Dim, Dim], ...]


def concat(parts: Sequence[Node], axis: int) -> Node:
    node = apply("concat", *parts, axis=axis)
    filled = [x for x in parts if x.shape[axis] != 0] or parts[:1]
    return filled[0] if len(filled) == 1 else node.on(*filled)


def _concat_type(*parts: Node, axis: int) -> Type:
    first = parts[0]
    rest = with_axis(first.shape, axis, 0)
    is_right = 0 <= axis < first.ndim and all(
        (x.dtype, x.ndim) == (first.dtype, first.ndim)
        and are_equal(with_axis(x.shape, axis, 0), rest)
        for x in parts
    )
    require(is_right, "concat", *parts, axis=axis)
    return Type(with_axis(first.shape, axis, sum(x.shape[axis] for x in parts)), first.dtype)


TABLE["concat"] = Operator(
    "move",
    _concat_type,
    lambda *parts, axis: np.concatenate(parts, axis),
    lambda g, y, *parts, axis: split(g, [x.shape[axis] for x in parts], axis),
)


def pad(x: Node, widths: Iterable[tuple[Dim, Dim]], value: float = 0) -> Node:
    """`value` before and after each axis."""
    node = apply("pad", x, widths=tuple(widths), value=value)
    return x if node.shape == x.shape else node


def _pad_type(x: Node, widths: Widths, value: float) -> Type:
    is_right = len(widths) == x.ndim and all(width >= 0 for pair in widths for width in pair)
    require(is_right, "pad", x, widths=widths)
    return Type(tuple(sum(pair, size) for size, pair in zip(x.shape, widths, strict=True)), x.dtype)


def _pad_pullback(g: Node, y: Node, x: Node, widths: Widths, value: float) -> list[Node]:
    for axis, (before, _) in enumerate(widths):
        g = narrow(g, axis, before, x.shape[axis])
    return [g]


TABLE["pad"] = Operator(
    "move",
    _pad_type,
    lambda x, widths, value: np.pad(x, widths, constant_values=value),
    _pad_pullback,
)


def valid_indices(indices: Node, count: Dim, label: str, wraps: bool = True) -> Node:
    """As s64. If it `wraps`, negative ones count from the end. One out of range is an error."""
    indices, limit = cast(indices, S64), size_value(count)
    indices = where(indices < 0, indices + limit, indices) if wraps else indices
    return checked(
        indices, (indices >= 0) & (indices < limit), f"{label}: an index is out of range"
    )


def gather(x: Node, indices: Node, axis: int) -> Node:
    """NumPy's `take`. Indices are clamped, so data should go through `valid_indices`."""
    return apply("gather", x, indices, axis=axis)


def _gather_type(x: Node, indices: Node, axis: int) -> Type:
    is_right = 0 <= axis < x.ndim and indices.dtype == S64
    is_right = is_right and (x.shape[axis] > 0 or equal(indices.size, 0))
    require(is_right, "gather", x, indices, axis=axis)
    return Type((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)


def _gather_pullback(g: Node, y: Node, x: Node, indices: Node, axis: int) -> list[Node | None]:
    others = *x.shape[:axis], *x.shape[axis + 1 :]
    flat = reshape(g, with_axis(x.shape, axis, indices.size))
    updates = transpose(flat, (axis, *range(axis), *range(axis + 1, x.ndim)))
    zeros = full((x.shape[axis], *others), 0, x.dtype)
    total = scatter(zeros, reshape(indices, [indices.size]), updates, "add")
    return [transpose(total, (*range(1, axis + 1), 0, *range(axis + 1, x.ndim))), None]


TABLE["gather"] = Operator(
    "move",
    _gather_type,
    lambda x, indices, axis: np.take(x, indices, axis, mode="clip"),
    _gather_pullback,
)


def scatter(x: Node, indices: Node, updates: Node, combine: str | None = None) -> Node:
    """x, with updates[i] put at x[indices[i]] in turn, or combined with what is there by the
    elementwise operator of that name. Indices are clamped, as for `gather`."""
    return apply("scatter", x, indices, updates, combine=combine)


def _scatter_type(x: Node, indices: Node, updates: Node, combine: str | None) -> Type:
    is_right = (
        (indices.dtype, indices.ndim, updates.dtype) == (S64, 1, x.dtype)
        and x.ndim > 0
        and are_equal(updates.shape, indices.shape + x.shape[1:])
        and (x.shape[0] > 0 or equal(indices.size, 0))
        and combine in (None, "add", "multiply", "maximum", "minimum")
    )
    require(is_right, "scatter", x, indices, updates, combine=combine)
    return x.type


def _scatter(x: Array, indices: Array, updates: Array, combine: str | None) -> Array:
    result, places = x.copy(), np.clip(indices, 0, len(x) - 1)
    if combine is None:
        result[places] = updates
    else:
        getattr(np, combine).at(result, places, updates)
    return result


def _scatter_pullback(
    g: Node, y: Node, x: Node, indices: Node, updates: Node, combine: str | None
) -> list[Node | None]:
    """As in PyTorch, an update has a gradient even if a later one overwrites it."""
    if combine not in (None, "add"):
        raise Unimplemented(f"a scatter by {combine} has no derivative")
    kept = g if combine else scatter(g, indices, full(updates.shape, 0, g.dtype))
    return [kept, None, gather(g, indices, 0)]


TABLE["scatter"] = Operator("move", _scatter_type, _scatter, _scatter_pullback)
