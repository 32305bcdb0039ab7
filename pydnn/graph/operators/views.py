"""Views: other ways to index the same elements. Strides count elements."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pydnn.core.dtypes import Array
from pydnn.core.sizes import Dim, equal
from pydnn.graph.node import (
    TABLE,
    Node,
    Operator,
    Shape,
    Type,
    apply,
    broadcast,
    require,
    reshape,
    volume,
    with_axis,
)


def strided(
    node: Node, strides_of: Callable[[Node], Shape | None]
) -> tuple[Node, Dim, Shape] | None:
    """A chain of views as one: the node in memory below it, an offset into that, and strides.

    `strides_of` tells the strides of the nodes that are in memory, and None for others.
    None, if a reshape on the way needs a copy.
    """
    chain = []
    while (strides := strides_of(node)) is None:
        if node.operator.view is None:
            return None
        chain.append((node, node.operator.view))
        node = node.inputs[0]
    offset: Dim = 0
    for each, view in reversed(chain):
        if (seen := view(each.inputs[0], strides, **each.attrs)) is None:
            return None
        offset, strides = offset + seen[0], seen[1]
    return node, offset, strides


def _reshape_type(x: Node, shape: Shape) -> Type:
    is_right = all(size in x.shape or size >= 0 for size in shape) and (
        [n for n in shape if n != 1] == [n for n in x.shape if n != 1]
        or equal(volume(shape), x.size)
    )
    require(is_right, "reshape", x, shape=list(shape))
    return Type(shape, x.dtype)


def reshape_view(x: Node, strides: Shape, shape: Shape) -> tuple[Dim, Shape] | None:
    """Neighbouring axes that are dense among themselves form a run, which new axes may divide."""
    runs: list[tuple[Dim, Dim]] = []
    for size, stride in zip(x.shape, strides, strict=True):
        if runs and runs[-1][1] == size * stride:
            runs[-1] = (runs[-1][0] * size, stride)
        elif size != 1:
            runs.append((size, stride))
    if x.size == 0 or not runs:
        return 0, (0,) * len(shape)
    new: list[Dim] = []
    taken: Dim = 1
    for size in reversed(shape):
        if size != 1 and len(runs) > 1 and taken == runs[-1][0]:
            runs, taken = runs[:-1], 1
        new.append(taken * runs[-1][1])
        taken *= size
    return (0, tuple(reversed(new))) if len(runs) == 1 else None


TABLE["reshape"] = Operator(
    "view",
    _reshape_type,
    lambda x, shape: x.reshape(shape),
    lambda g, y, x, shape: [reshape(g, x.shape)],
    view=reshape_view,
)


def _broadcast_type(x: Node, shape: Shape) -> Type:
    is_right = x.ndim == len(shape) and all(
        old == new or (old == 1 and (not isinstance(new, int) or new >= 0))
        for old, new in zip(x.shape, shape, strict=True)
    )
    require(is_right, "broadcast", x, shape=list(shape))
    return Type(shape, x.dtype)


def _broadcast_pullback(g: Node, y: Node, x: Node, shape: Shape) -> list[Node]:
    return [apply("sum", g, axes=tuple(a for a in range(x.ndim) if x.shape[a] != shape[a]))]


TABLE["broadcast"] = Operator(
    "view",
    _broadcast_type,
    lambda x, shape: np.broadcast_to(x, shape),
    _broadcast_pullback,
    view=lambda x, strides, shape: (
        0,
        tuple(0 if size == 1 else stride for size, stride in zip(x.shape, strides, strict=True)),
    ),
)


def transpose(x: Node, axes: Iterable[int]) -> Node:
    if (axes := tuple(axes)) == tuple(range(x.ndim)):
        return x
    node = apply("transpose", x, axes=axes)
    if x.op == "transpose":
        return transpose(x.inputs[0], (x.attrs["axes"][axis] for axis in axes))
    wide = [axis for axis in axes if x.shape[axis] != 1]
    return reshape(x, node.shape) if wide == sorted(wide) or x.number is not None else node


def transposed(x: Node) -> Node:
    """With the last two axes swapped."""
    return transpose(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def without_repeated_matrices(x: Node) -> Node:
    """From below a broadcast that leaves the last two axes as they are."""
    return x.inputs[0] if x.op == "broadcast" and x.inputs[0].shape[-2:] == x.shape[-2:] else x


def moved(x: Node, source: int, target: int) -> Node:
    """NumPy's `moveaxis`."""
    order = [axis for axis in range(x.ndim) if axis != source % x.ndim]
    order.insert(target % x.ndim, source % x.ndim)
    return transpose(x, order)


def along(x: Node, axis: int, rank: int) -> Node:
    """A vector, as one axis of `rank`."""
    return reshape(x, (x.size if each == axis else 1 for each in range(rank)))


def _transpose_type(x: Node, axes: tuple[int, ...]) -> Type:
    require(sorted(axes) == [*range(x.ndim)], "transpose", x, axes=axes)
    return Type(tuple(x.shape[axis] for axis in axes), x.dtype)


TABLE["transpose"] = Operator(
    "view",
    _transpose_type,
    lambda x, axes: x.transpose(axes),
    lambda g, y, x, axes: [transpose(g, map(axes.index, range(x.ndim)))],
    view=lambda x, strides, axes: (0, tuple(strides[axis] for axis in axes)),
)


def narrow(x: Node, axis: int, start: Dim, count: Dim, step: int = 1) -> Node:
    """`count` elements along an axis, from `start` on. The step may be negative."""
    node = apply("slice", x, axis=axis, start=start, count=count, step=1 if count == 1 else step)
    if (start, count, node.attrs["step"]) == (0, x.shape[axis], 1):
        return x
    if x.op == "slice" and x.attrs["axis"] == axis and count != 0:
        first, by = x.attrs["start"], x.attrs["step"]
        return narrow(x.inputs[0], axis, first + start * by, count, step * by)
    if x.op == "broadcast" and x.inputs[0].shape[axis] == 1:
        return broadcast(x.inputs[0], node.shape)
    return node


def split(x: Node, sizes: Sequence[Dim], axis: int) -> list[Node]:
    return [narrow(x, axis, sum(sizes[:index]), size) for index, size in enumerate(sizes)]


def _slice_type(x: Node, axis: int, start: Dim, count: Dim, step: int) -> Type:
    is_right = 0 <= axis < x.ndim and step != 0
    if is_right and count != 0:
        low, high = (start, start + (count - 1) * step)[:: 1 if step > 0 else -1]
        is_whole = (low, high + 1) == (0, x.shape[axis])
        is_right = is_whole or (count >= 0 and (not count or (low >= 0 and high < x.shape[axis])))
    require(is_right, "slice", x, axis=axis, start=start, count=count, step=step)
    return Type(with_axis(x.shape, axis, count), x.dtype)


def _slice(x: Array, axis: int, start: int, count: int, step: int) -> Array:
    before = (slice(None),) * axis
    return x[(*before, slice(start, None, step))][(*before, slice(count))]


def _slice_pullback(
    g: Node, y: Node, x: Node, axis: int, start: Dim, count: Dim, step: int
) -> list[Node | None]:
    def padded(z: Node, along: int, before: Dim, after: Dim) -> Node:
        widths = tuple((before, after) if a == along else (0, 0) for a in range(z.ndim))
        return apply("pad", z, widths=widths, value=0)

    if count == 0:
        return [None]
    if step < 0:
        g, start, step = narrow(g, axis, count - 1, count, -1), start + (count - 1) * step, -step
    if step > 1:
        spread = reshape(g, (*g.shape[: axis + 1], 1, *g.shape[axis + 1 :]))
        g = reshape(padded(spread, axis + 1, 0, step - 1), with_axis(g.shape, axis, count * step))
        g = narrow(g, axis, 0, (count - 1) * step + 1)
    return [padded(g, axis, start, x.shape[axis] - start - g.shape[axis])]


TABLE["slice"] = Operator(
    "view",
    _slice_type,
    _slice,
    _slice_pullback,
    view=lambda x, strides, axis, start, count, step: (
        start * strides[axis],
        with_axis(strides, axis, step * strides[axis]),
    ),
)


def windows(x: Node, axis: int, width: int, stride: int = 1, dilation: int = 1) -> Node:
    """`axis` comes to count the windows that fit, and a new last axis runs through each."""
    return apply("windows", x, axis=axis, width=width, stride=stride, dilation=dilation)


def _windows_type(x: Node, axis: int, width: int, stride: int, dilation: int) -> Type:
    span = (width - 1) * dilation + 1
    is_right = 0 <= axis < x.ndim and min(width, stride, dilation) > 0 and x.shape[axis] >= span
    require(is_right, "windows", x, axis=axis, width=width, stride=stride, dilation=dilation)
    return Type((*with_axis(x.shape, axis, (x.shape[axis] - span) // stride + 1), width), x.dtype)


def _windows(x: Array, axis: int, width: int, stride: int, dilation: int) -> Array:
    every = sliding_window_view(x, (width - 1) * dilation + 1, axis)
    return every[(*(slice(None),) * axis, slice(None, None, stride))][..., ::dilation]


TABLE["windows"] = Operator(
    "view",
    _windows_type,
    _windows,
    view=lambda x, strides, axis, width, stride, dilation: (
        0,
        (*with_axis(strides, axis, stride * strides[axis]), dilation * strides[axis]),
    ),
)
