"""Operators that make shapes, or give elements another one."""

import math

import numpy as np

import pydnn.graph as G
from pydnn.core.dtypes import Array
from pydnn.core.sizes import Dim, equal
from pydnn.frontends.onnx.known import Numbers, dims, floats, folded, from_dims, ints, whole
from pydnn.frontends.onnx.model import Operation
from pydnn.frontends.onnx.table import axes_of, axis_of, expect, operator, without
from pydnn.frontends.onnx.tensors import literal, widened
from pydnn.graph import Node
from pydnn.graph.node import common_shape, volume, with_axis
from pydnn.graph.operators.views import along

_BEYOND_ANY_SIZE = 1 << 48


def sizes_of(shape: Numbers) -> list[Dim]:
    sizes = dims(shape)
    expect(all(size >= 0 for size in sizes), f"the sizes {sizes} must not be negative")
    return sizes


@operator("Shape")
def shape_of(x: Node, *, start: int = 0, end: int | None = None) -> Node:
    return from_dims(x.shape[start:end])


operator("Size")(lambda x: G.size_value(x.size))


@operator("ConstantOfShape", is_typed=True)
def constant_of_shape(shape: Node, *, value: Array | None = None) -> Node:
    number = G.constant(0, G.F32) if value is None else literal(value.reshape(()))
    return G.cast(G.broadcast(widened(number), sizes_of(shape)), number.dtype)


@operator("Range")
def arange(start: Node, limit: Node, delta: Node, *, stash_type: int = 1) -> Node:
    count: Dim
    if None in (bounds := [*map(whole, (start, limit, delta))]):
        (first,), (last,), (step,) = floats(start), floats(limit), floats(delta)
        count = math.ceil((last - first) / step)
    else:
        low, high, by = (bound for bound in bounds if bound is not None)
        expect(by := int(by), "delta is 0")
        count = -((low - high) // by)
    places = G.cast(G.iota(max(count, 0)), start.dtype)
    return places * folded(G.reshape(delta, ())) + folded(G.reshape(start, ()))


@operator("Reshape")
def reshape(x: Node, shape: Node, *, allowzero: int = 0) -> Node:
    sizes = dims(shape)
    if not allowzero:
        sizes = [
            x.shape[axis] if size not in x.shape[axis : axis + 1] and not size else size
            for axis, size in enumerate(sizes)
        ]
    if open_axes := [a for a, size in enumerate(sizes) if size not in x.shape and equal(size, -1)]:
        rest = volume(with_axis(tuple(sizes), open_axes[0], 1))
        expect(len(open_axes) == 1 and rest > 0, f"{sizes} does not fix a shape for {x.type}")
        sizes[open_axes[0]] = x.size // rest
    return G.reshape(x, sizes)


@operator("Flatten")
def flatten(x: Node, *, axis: int) -> Node:
    expect(abs(axis) <= x.ndim, f"there is no axis {axis} among {x.ndim}")
    return G.reshape(x, (volume(x.shape[:axis]), volume(x.shape[axis:])))


@operator("Squeeze")
def squeeze(x: Node, axes: Numbers = ()) -> Node:
    chosen = {axis_of(x, axis) for axis in ints(axes)}
    expect(all(equal(x.shape[a], 1) for a in chosen), f"{x.type} is not 1 along {sorted(chosen)}")
    return without(x, chosen or [axis for axis, size in enumerate(x.shape) if equal(size, 1)])


@operator("Unsqueeze")
def unsqueeze(x: Node, axes: Numbers) -> Node:
    rank = x.ndim + len(ints(axes))
    added, sizes = axes_of(rank, axes), iter(x.shape)
    return G.reshape(x, [1 if axis in added else next(sizes) for axis in range(rank)])


@operator("Transpose")
def transpose(x: Node, *, perm: tuple[int, ...] | None = None) -> Node:
    return G.transpose(x, reversed(range(x.ndim)) if perm is None else perm)


@operator("Expand")
def expand(x: Node, shape: Node) -> Node:
    return G.broadcast(x, common_shape([x.shape, tuple(sizes_of(shape))]))


@operator("Tile")
def tile(x: Node, repeats: Node) -> Node:
    pairs = list(zip(sizes_of(repeats), x.shape, strict=True))
    spread = G.reshape(x, (size for n in x.shape for size in (1, n)))
    copies = G.broadcast(spread, (size for pair in pairs for size in pair))
    return G.reshape(copies, map(volume, pairs))


@operator("Concat")
def concat(*parts: Node, axis: int) -> Node:
    axis = axis_of(parts[0], axis)
    # ONNX Runtime passes over the other sizes of a part that is empty along the axis.
    filled = [x for x in parts if x.ndim != parts[0].ndim or x.shape[axis] != 0]
    return G.concat(filled or parts, axis)


@operator("Split")
def split(
    x: Node, split: Numbers = (), *, op: Operation, axis: int, num_outputs: int | None = None
) -> list[Node]:
    size, count = x.shape[axis := axis_of(x, axis)], len(op.outputs)
    if not (sizes := sizes_of(split)):
        each = size // count if num_outputs is None else (size + count - 1) // count
        sizes = [each] * (count - 1) + [each if num_outputs is None else size - each * (count - 1)]
    is_right = len(sizes) == count and num_outputs in (None, count) and equal(sum(sizes), size)
    expect(is_right, f"cannot split {size} into {count} parts of {sizes}")
    return G.split(x, sizes, axis)


def _clamped(index: Dim, size: Dim, low: int, high: Dim) -> Dim:
    if isinstance(index, int) and abs(index) >= _BEYOND_ANY_SIZE:
        return high if index > 0 else min(low, high)
    if index in (high, size):
        return high
    return min(max(index + size if index < 0 else index, low), high)


@operator("Slice")
def sliced(
    x: Node,
    starts: Numbers,
    ends: Numbers,
    axes: Numbers | None = None,
    steps: Numbers | None = None,
) -> Node:
    firsts = dims(starts)
    chosen = axes_of(x, range(len(firsts)) if axes is None else axes)
    strides = [1] * len(firsts) if steps is None else ints(steps)
    for axis, start, end, step in zip(chosen, firsts, dims(ends), strides, strict=True):
        expect(step, "a step is 0")
        size = x.shape[axis]
        if step > 0:
            start, end = _clamped(start, size, 0, size), _clamped(end, size, 0, size)
        else:
            # ONNX Runtime takes the largest integers to mean "to the end" in both directions.
            end = -_BEYOND_ANY_SIZE if end in (2**31 - 1, 2**63 - 1) else end
            start, end = _clamped(start, size, 0, size - 1), _clamped(end, size, -1, size - 1)
        count = -((start - end) // step)
        x = G.narrow(x, axis, start, count, step) if count > 0 else G.narrow(x, axis, 0, 0)
    return x


@operator("Pad", mode=("constant", "reflect", "edge", "wrap"))
def pad(
    x: Node,
    pads: Numbers,
    value: Node | float | None = None,
    axes: Numbers | None = None,
    *,
    mode: str,
) -> Node:
    chosen, amounts = axes_of(x, range(x.ndim) if axes is None else axes), dims(pads)
    expect(len(amounts) == 2 * len(chosen), f"expected {2 * len(chosen)} pads, got {amounts}")
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * x.ndim
    for axis, before, after in zip(chosen, amounts, amounts[len(chosen) :], strict=False):
        size = x.shape[axis]
        expect(size + before + after >= 0, f"the pads {amounts} cut more than there is")
        first, kept = max(-before, 0), size + min(before, 0) + min(after, 0)
        if kept >= 0:
            x, widths[axis] = G.narrow(x, axis, first, kept), (max(before, 0), max(after, 0))
        else:
            x, widths[axis] = G.narrow(x, axis, 0, 0), (0, size + before + after)
    if mode != "constant":
        for axis, (before, after) in enumerate(widths):
            x = x if (before, after) == (0, 0) else _continued(x, axis, before, after, mode)
        return x
    if not isinstance(value, Node):
        return G.pad(x, widths, value or 0)
    if (value := folded(G.reshape(value, ()))).number is not None:
        return G.pad(x, widths, value.number)
    return G.where(G.pad(G.full(x.shape, True, G.BOOL), widths), G.pad(x, widths), value)


def _continued(x: Node, axis: int, before: Dim, after: Dim, mode: str) -> Node:
    size = x.shape[axis]
    expect(size > 0, f"cannot {mode}-pad an empty axis")
    if mode == "edge" or equal(size, 1):
        head, tail = (
            G.broadcast(G.narrow(x, axis, place, 1), with_axis(x.shape, axis, count))
            for place, count in ((0, before), (size - 1, after))
        )
    elif before >= size or after >= size:
        period = size if mode == "wrap" else 2 * size - 2
        places = G.iota(before + size + after) + G.size_value(-before % period)
        places = G.remainder(places, G.size_value(period))
        mirrored = G.minimum(places, G.size_value(period) - places)
        return G.gather(x, places if mode == "wrap" else mirrored, axis)
    elif mode == "wrap":
        head, tail = G.narrow(x, axis, size - before, before), G.narrow(x, axis, 0, after)
    else:
        head, tail = G.narrow(x, axis, before, before, -1), G.narrow(x, axis, size - 2, after, -1)
    return G.concat([head, x, tail], axis)


def positions(x: Node, axis: int) -> Node:
    """Each element's index along an axis, ready to broadcast against x."""
    return along(G.iota(x.shape[axis]), axis % x.ndim, x.ndim)


@operator("Trilu")
def triangle(x: Node, k: Node | None = None, *, upper: int) -> Node:
    distance = positions(x, -1) - positions(x, -2)
    diagonal = G.constant(np.int64(0)) if k is None else G.reshape(k, ())
    return G.where(distance >= diagonal if upper else distance <= diagonal, x, 0)
