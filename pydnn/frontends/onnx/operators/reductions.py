"""Reductions, and the search for extremes."""

from collections.abc import Callable, Sequence

import numpy as np

import pydnn.graph as G
from pydnn.core.sizes import equal, example
from pydnn.frontends.onnx.known import DependsOnData, Numbers, dim, ints
from pydnn.frontends.onnx.model import Operation
from pydnn.frontends.onnx.operators.indexing import element_offsets, flat
from pydnn.frontends.onnx.operators.shapes import positions
from pydnn.frontends.onnx.table import axis_of, expect, operator, without
from pydnn.graph import Node
from pydnn.graph.node import volume
from pydnn.graph.operators.reductions import identity
from pydnn.graph.operators.views import moved

Axes = Sequence[int]
Reduction = Callable[[Node, Axes], Node]
_MOST_RANKED = 128
_MOST_PICKED = 16
"""TopK compares all pairs of a short row, or picks a few from a long one. Otherwise NumPy sorts."""


def _sum(x: Node, axes: Axes) -> Node:
    return G.reduce("sum", x, axes)


def _extreme(name: str) -> Reduction:
    def reduction(x: Node, axes: Axes) -> Node:
        return G.cast(G.reduce(name, G.cast(x, "u1") if x.dtype == G.BOOL else x, axes), x.dtype)

    return reduction


def _mean(x: Node, axes: Axes) -> Node:
    count = volume(x.shape[axis] for axis in axes)
    if x.dtype.kind != "f":
        return G.cast(G.quotient(_sum(G.cast(x, G.S64), axes), G.size_value(count)), x.dtype)
    return G.mean(x, axes) if count > 0 else _sum(x, axes)


def _in_floats(reduction: Reduction) -> Reduction:
    return lambda x, axes: G.cast(
        reduction(x if x.dtype.kind == "f" else G.cast(x, "f8"), axes), x.dtype
    )


def _length(x: Node, axes: Axes) -> Node:
    """A power of two brings elements whose squares would overflow or vanish into range."""
    peak, range_ = G.reduce("max", abs(x), axes), np.finfo(x.dtype).maxexp
    large, shift = 2.0 ** (range_ * 3 // 8), 2.0 ** (range_ * 3 // 4)
    scale = G.where(
        peak > large, 1 / shift, G.where(peak < 1 / large, shift, G.full((), 1, x.dtype))
    )
    return G.sqrt(_sum((x * scale) * (x * scale), axes)) / scale


REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": _sum,
    "ReduceMean": _mean,
    "ReduceMax": _extreme("max"),
    "ReduceMin": _extreme("min"),
    "ReduceProd": lambda x, axes: G.reduce("prod", x, axes),
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
    "ReduceL1": lambda x, axes: _sum(abs(x), axes),
    "ReduceL2": _in_floats(_length),
    "ReduceLogSum": _in_floats(lambda x, axes: G.log(_sum(x, axes))),
    "ReduceLogSumExp": _in_floats(G.log_sum_exp),
}


@operator(*REDUCTIONS)
def reduce(
    x: Node, axes: Numbers = (), *, op: Operation, keepdims: int, noop_with_empty_axes: int = 0
) -> Node:
    chosen = sorted({axis_of(x, axis) for axis in ints(axes)})
    chosen = chosen if chosen or noop_with_empty_axes else [*range(x.ndim)]
    y = REDUCTIONS[op.op_type](x, chosen)
    return y if keepdims else without(y, chosen)


operator("GlobalAveragePool")(lambda x: _mean(x, range(2, x.ndim)))
operator("GlobalMaxPool")(lambda x: G.reduce("max", x, range(2, x.ndim)))


@operator("GlobalLpPool")
def global_lp_pool(x: Node, *, p: int) -> Node:
    return G.power(_sum(G.power(abs(x), p), range(2, x.ndim)), 1 / p)


def first_true(is_found: Node, axis: int) -> Node:
    """Its index along the axis. Where none is true, it is the last index."""
    last = G.size_value(is_found.shape[axis] - 1)
    return G.reduce("min", G.where(is_found, positions(is_found, axis), last), [axis])


def place_of(extreme: str, x: Node, axis: int, is_last: bool = False) -> Node:
    """The index of the "max" or the "min". NaN counts as either."""
    expect(x.shape[axis] > 0, f"{x.type} is empty along axis {axis}")
    is_found = x.equals(G.reduce(extreme, x, [axis])) | ~x.equals(x)
    if is_last:
        return G.reduce("max", G.where(is_found, positions(x, axis), 0), [axis])
    return first_true(is_found, axis)


@operator("ArgMax", "ArgMin")
def arg_extreme(
    x: Node, *, op: Operation, axis: int, keepdims: int, select_last_index: int = 0
) -> Node:
    places = place_of(op.op_type[3:].lower(), x, axis := axis_of(x, axis), bool(select_last_index))
    return places if keepdims else without(places, [axis])


@operator("Hardmax")
def hardmax(x: Node, *, op: Operation, axis: int) -> Node:
    axis = axis_of(x, axis)
    if equal(x.size, 0):
        return x
    rows = x if op.opset >= 13 else G.reshape(x, (*x.shape[:axis], volume(x.shape[axis:])))
    is_top = positions(rows, axis).equals(place_of("max", rows, axis))
    return G.reshape(G.cast(is_top, x.dtype), x.shape)


@operator("TopK")
def top_k(x: Node, k: Numbers, *, axis: int, largest: int = 1, sorted: int = 1) -> list[Node]:
    """NaN is larger than any number, and equal elements keep their order."""
    count, size = dim(k), x.shape[axis := axis_of(x, axis)]
    expect(0 <= count <= size, f"k is {count}, for {size} elements")
    if size <= _MOST_RANKED and count > 1 and example(x.size * size) <= 1 << 20:
        order = _order(moved(x, axis, -1), largest)
        places = moved(G.narrow(order, x.ndim - 1, 0, count), -1, axis)
    elif 0 < count <= _MOST_PICKED:
        places = _picked("max" if largest else "min", x, axis, int(count))
    else:
        raise DependsOnData
    return [G.gather(flat(x), element_offsets(x, places, axis), 0), places]


def _picked(extreme: str, x: Node, axis: int, count: int) -> Node:
    """The places of the first few, one after another."""
    own, worst = positions(x, axis), identity(extreme, x.dtype)
    is_left, is_number, places = G.constant(True), x.equals(x), list[Node]()
    for _ in range(count):
        if extreme == "max":  # the maximum is NaN for as long as one is left
            best = G.reduce("max", G.where(is_left, x, worst), [axis])
            is_found = x.equals(best) | ~is_number
        else:
            is_candidate = is_left & is_number
            best = G.reduce("min", G.where(is_candidate, x, worst), [axis])
            is_found = x.equals(best) | ~REDUCTIONS["ReduceMax"](is_candidate, [axis])
        places.append(first_true(is_left & is_found, axis))
        is_left &= ~own.equals(places[-1])
    return G.concat(places, axis)


def _is_below(a: Node, b: Node) -> Node:
    return (a < b) | (a.equals(a) & ~b.equals(b)) if a.dtype.kind == "f" else a < b


def _order(x: Node, is_descending: int) -> Node:
    """A stable `argsort` of the last axis. An element's rank is the count of those before it."""
    own, other = G.reshape(x, (*x.shape, 1)), G.reshape(x, (*x.shape[:-1], 1, x.shape[-1]))
    row, column = positions(own, -2), positions(other, -1)
    low, high = (own, other) if is_descending else (other, own)
    is_before = _is_below(low, high) | (~_is_below(high, low) & (column < row))
    rank = _sum(G.cast(is_before, G.S64), [x.ndim])
    return G.reshape(_sum(G.where(rank.equals(column), row, 0), [x.ndim - 1]), x.shape)


@operator("CumSum")
def cumulative_sum(x: Node, axis: Node, *, exclusive: int, reverse: int) -> Node:
    size = x.shape[a := axis_of(x, int(dim(axis)))]

    def turned(y: Node) -> Node:
        return G.narrow(y, a, size - 1, size, -1) if reverse else y

    x = turned(x)
    if exclusive:
        x = G.narrow(G.pad(x, [(int(each == a), 0) for each in range(x.ndim)]), a, 0, size)
    return turned(G.cumsum(x, a))
