"""Views and joins of traced values."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, cast

import numpy as np

import pydnn.graph as G
from pydnn.core.sizes import Dim
from pydnn.frontends.tracing.refusal import Refusal, mixing
from pydnn.frontends.tracing.values import (
    Traced,
    aligned,
    checked_axes,
    checked_axis,
    common_type,
    filled_like,
    over_rows,
    partwise,
    where,
    without,
)
from pydnn.graph.node import with_axis


def _filled(sizes: Sequence[Dim], count: int) -> tuple[int, ...] | None:
    """The sizes with their -1 worked out, if they can hold exactly so many elements."""
    if G.ROWS in sizes or sizes.count(-1) > 1:
        return None
    plain = cast(Sequence[int], sizes)
    known = math.prod(size for size in plain if size != -1)
    filled = tuple(count // max(known, 1) if size == -1 else size for size in plain)
    return filled if math.prod(filled) == count and min(filled, default=0) >= 0 else None


def _count(sizes: Sequence[Dim]) -> int:
    return math.prod(cast(Sequence[int], sizes))


@partwise(0)
def reshape(x: Traced, shape: Sequence[Dim]) -> Traced:
    what = f"reshaping {list(x.shape)} to {list(shape)}"
    if x.axis is None:
        if (filled := _filled(shape, _count(x.shape))) is None:
            raise Refusal(f"{what} changes the number of elements")
        return x.on(G.reshape(x.node, x.prefix + filled))
    before, after = _count(x.shape[: x.axis]), _count(x.shape[x.axis + 1 :])
    for axis, size in enumerate(shape):
        if size in (G.ROWS, -1) or size in x.batch.counts:
            left, right = _filled(shape[:axis], before), _filled(shape[axis + 1 :], after)
            if left is not None and right is not None:
                return Traced(G.reshape(x.node, (G.ROWS, *left, *right)), axis, x.batch)
    raise mixing(what, "give them an axis of their own, as in x.reshape(x.shape[0], heads, -1)")


@partwise(0)
def transpose(x: Traced, axes: Iterable[int]) -> Traced:
    if len(order := checked_axes(axes, x.ndim)) != x.ndim:
        raise Refusal(f"expected an order of all {x.ndim} axes, got {order}")
    own = [x.node_axis(axis, "transposing") for axis in order if axis != x.axis]
    node = G.transpose(x.node, [0] * x.has_rows + own)
    return Traced(node, None if x.axis is None else order.index(x.axis), x.batch)


def swap_axes(x: Traced, a: int, b: int) -> Traced:
    a, b = checked_axis(a, x.ndim), checked_axis(b, x.ndim)
    return transpose(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


def move_axes(x: Traced, source: int | Iterable[int], target: int | Iterable[int]) -> Traced:
    moved = checked_axes(source, x.ndim)
    order = [axis for axis in range(x.ndim) if axis not in moved]
    for place, axis in sorted(zip(checked_axes(target, x.ndim), moved, strict=True)):
        order.insert(place, axis)
    return transpose(x, order)


def expand_dims(x: Traced, axes: int | Sequence[int]) -> Traced:
    shape = [*x.shape]
    for axis in sorted(
        checked_axes(axes, x.ndim + (len(axes) if isinstance(axes, Sequence) else 1))
    ):
        shape.insert(axis, 1)
    return reshape(x, shape)


def squeeze(x: Traced, axes: int | Iterable[int] | None) -> Traced:
    if axes is None:
        axes = [axis for axis, size in enumerate(x.shape) if size == 1]
    return reshape(x, without(x.shape, checked_axes(axes, x.ndim)))


@partwise(0)
def broadcast_to(x: Traced, shape: Sequence[Dim]) -> Traced:
    shape, added = [*shape], len(shape) - x.ndim
    if x.axis is not None and added >= 0 and shape[x.axis + added] in x.batch.counts:
        shape[x.axis + added] = G.ROWS
    axis = shape.index(G.ROWS) if G.ROWS in shape else None
    if shape.count(G.ROWS) > 1:
        raise mixing(f"broadcasting to {shape}")
    own = without(tuple(shape), [axis])
    target = Traced(G.full(own if axis is None else (G.ROWS, *own), 0), axis, x.batch)
    (node, _), found = aligned([x, target])
    if added < 0 or found != axis:
        raise Refusal(f"cannot broadcast {list(x.shape)} to {shape}")
    return Traced(G.broadcast(node, (x.prefix or target.prefix) + own), axis, x.batch)


@partwise(0)
def narrow(x: Traced, axis: int, part: slice) -> Traced:
    inner = x.node_axis(axis, "slicing")
    taken = range(cast(int, x.node.shape[inner]))[part]
    return x.on(G.narrow(x.node, inner, taken.start if taken else 0, len(taken), taken.step))


def size_along(x: Traced, axis: int, what: str) -> int:
    x.node_axis(axis, what)
    return cast(int, x.shape[axis])


def split(x: Traced, cuts: Iterable[int], axis: int) -> list[Traced]:
    x.node_axis(axis, "splitting")
    return [narrow(x, axis, slice(*ends)) for ends in pairwise([0, *cuts, None])]


def unstack(x: Traced, axis: int) -> list[Traced]:
    parts = split(x, range(1, size_along(x, axis, "iterating")), axis)
    return [squeeze(part, axis) for part in parts]


@partwise(0)
def concatenate(parts: Sequence[Traced], axis: int) -> Traced:
    parts = common_type(parts)
    shapes = " and ".join(str(list(x.shape)) for x in parts)
    axes = {x.axis for x in parts} - {None}
    if len({x.ndim for x in parts}) > 1:
        raise Refusal(f"cannot join {shapes}, whose numbers of axes differ")
    if len(axes) > 1 or checked_axis(axis, parts[0].ndim) in axes:
        raise mixing(f"joining {shapes} along axis {axis}", "name another axis, such as -1")
    if (rows := next(iter(axes), None)) is not None:
        parts = [over_rows(x, rows) if x.axis is None else x for x in parts]
    elif any(x.has_rows for x in parts):
        parts = [x.on(G.broadcast(x.node, (G.ROWS, *x.shape))) for x in parts]
    return parts[0].on(G.concat([x.node for x in parts], parts[0].node_axis(axis, "joining")))


def stack(parts: Sequence[Traced], axis: int) -> Traced:
    rows = next((x for x in parts if x.axis is not None), None)
    if rows is not None and rows.axis is not None:
        is_loose = [x.axis is None and x.ndim == rows.ndim for x in parts]
        parts = [
            over_rows(x, rows.axis) if loose else x
            for x, loose in zip(parts, is_loose, strict=True)
        ]
    return concatenate([expand_dims(x, axis) for x in parts], axis)


def flattened(x: Traced, axis: Any) -> tuple[Traced, Any]:
    """For the functions that work along all elements if they are given no axis."""
    return (reshape(x, [-1]), 0) if axis is None else (x, axis)


def roll(x: Traced, shifts: Any, axes: Any) -> Traced:
    y, axes = flattened(x, axes)
    for shift, axis in np.broadcast(shifts, axes):
        if cut := -int(shift) % size_along(y, axis := int(axis), "rolling"):
            y = concatenate(split(y, [cut], axis)[::-1], axis)
    return reshape(y, x.shape)


def pad(x: Traced, axis: int, widths: Sequence[int], mode: str, value: float = 0) -> Traced:
    """The modes are NumPy's. A negative width cuts."""
    if not any(widths):
        return x
    (before, after), size = widths, size_along(x, axis, "padding")
    if mode not in ("constant", "edge", "wrap", "reflect") or (
        mode in ("wrap", "reflect") and max(widths) > size - (mode == "reflect")
    ):
        raise Refusal(f"padding by {max(widths)} in mode {mode!r} cannot be compiled; join slices")

    def rim(width: int, edge: int, wrapped: slice, reflected: slice) -> Traced:
        if mode in ("wrap", "reflect"):
            return narrow(x, axis, wrapped if mode == "wrap" else reflected)
        last = narrow(x, axis, slice(edge, edge + 1))
        wide = broadcast_to(last, with_axis(x.shape, checked_axis(axis, x.ndim), width))
        return wide if mode == "edge" else filled_like(wide, value, x.dtype)

    parts = [narrow(x, axis, slice(max(-before, 0), size + min(after, 0)))]
    if before > 0:
        parts.insert(0, rim(before, 0, slice(-before, None), slice(before, 0, -1)))
    if after > 0:
        parts.append(rim(after, size - 1, slice(after), slice(-2, -2 - after, -1)))
    return concatenate(parts, axis)


def banded(x: Traced, low: float, high: float) -> Traced:
    """With zeros outside the diagonals from `low` to `high`."""
    rows, columns = (np.arange(size_along(x, axis, "masking")) for axis in (-2, -1))
    offsets = columns - rows[:, None]
    return where(x.batch.constant((low <= offsets) & (offsets <= high)), x, False)


def diagonal(x: Traced, offset: int = 0, first: int = -2, second: int = -1) -> Traced:
    """It becomes the last axis."""
    x = move_axes(x, [first, second], [-2, -1])
    rows, columns = (size_along(x, axis, "taking a diagonal") for axis in (-2, -1))
    start = offset if offset >= 0 else -offset * columns
    count = min(rows + min(offset, 0), columns - max(offset, 0))
    places = slice(start, start + max(count, 0) * (columns + 1), columns + 1)
    return narrow(reshape(x, [*x.shape[:-2], rows * columns]), -1, places)


def diagonal_matrix(x: Traced, offset: int = 0) -> Traced:
    """With the last axis on this diagonal."""
    x = pad(x, -1, (max(offset, 0), max(-offset, 0)), "constant")
    square = [*x.shape, size_along(x, -1, "making a diagonal")]
    return banded(broadcast_to(expand_dims(x, -2), square), offset, offset)


def diag(x: Traced, offset: int = 0) -> Traced:
    return (diagonal_matrix if x.ndim == 1 else diagonal)(x, offset)
