"""Reductions. A reduced axis stays, with size 1."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.graph.node import TABLE, Node, Operator, Type, apply, broadcast, full, require
from pydnn.graph.operators.elementwise import cast, where
from pydnn.graph.operators.views import narrow

COMBINE = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
"""The elementwise operator that each reduction repeats."""


def reduce(op: str, x: Node, axes: Iterable[int]) -> Node:
    if not (axes := tuple(sorted(axes))):
        return x
    node = apply(op, x, axes=axes)
    if 0 in x.shape:
        return full(node.shape, identity(op, x.dtype), x.dtype)
    long = tuple(axis for axis in axes if x.shape[axis] != 1)
    return node if long == axes else reduce(op, x, long)


def identity(op: str, dtype: np.dtype[Any]) -> float:
    """The result for no elements."""
    if op in ("sum", "prod"):
        return int(op == "prod")
    low, high = (
        (-math.inf, math.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    return low if op == "max" else high


def _entry(op: str, pullback: Callable[..., list[Node]] | None) -> None:
    def infer(x: Node, axes: tuple[int, ...]) -> Type:
        is_right = x.dtype.kind in "fiu" and [*axes] == [a for a in range(x.ndim) if a in axes]
        require(is_right, op, x, axes=axes)
        return Type(tuple(1 if a in axes else size for a, size in enumerate(x.shape)), x.dtype)

    def numpy(x: Array, axes: tuple[int, ...]) -> Any:
        # NumPy sums pairwise only along the axis that is dense.
        wide = np.float64 if op == "sum" and x.dtype.kind == "f" else x.dtype
        ufunc = getattr(np, COMBINE[op])
        return ufunc.reduce(x, axes, wide, keepdims=True, initial=identity(op, x.dtype))

    TABLE[op] = Operator("reduce", infer, numpy, pullback)


def _extreme_pullback(g: Node, y: Node, x: Node, axes: tuple[int, ...]) -> list[Node]:
    """Ties get equal parts."""
    is_extreme = x.equals(y)
    return [where(is_extreme, g / reduce("sum", cast(is_extreme, x.dtype), axes), 0)]


_entry("sum", lambda g, y, x, axes: [broadcast(g, x.shape)])
_entry("prod", None)
_entry("max", _extreme_pullback)
_entry("min", _extreme_pullback)


def cumsum(x: Node, axis: int) -> Node:
    return apply("cumsum", x, axis=axis)


def _cumsum_type(x: Node, axis: int) -> Type:
    require(0 <= axis < x.ndim and x.dtype.kind in "fiu", "cumsum", x, axis=axis)
    return x.type


def _cumsum_pullback(g: Node, y: Node, x: Node, axis: int) -> list[Node]:
    def flipped(z: Node) -> Node:
        return narrow(z, axis, x.shape[axis] - 1, x.shape[axis], -1)

    return [flipped(cumsum(flipped(g), axis))]


TABLE["cumsum"] = Operator(
    "reduce", _cumsum_type, lambda x, axis: np.cumsum(x, axis, x.dtype), _cumsum_pullback
)
