"""Operators whose indices may be data. Each index is checked before it is used."""

import contextlib

import numpy as np

import pydnn.graph as G
from pydnn.core.sizes import Dim, equal
from pydnn.frontends.onnx.known import DependsOnData, dim, fixed, floats
from pydnn.frontends.onnx.model import Operation
from pydnn.frontends.onnx.operators.shapes import positions
from pydnn.frontends.onnx.table import axis_of, expect, operator
from pydnn.frontends.onnx.tensors import widened
from pydnn.graph import Node
from pydnn.graph.node import are_equal, volume
from pydnn.graph.operators.views import along

_COMBINATIONS = {
    "none": None,
    "add": "add",
    "mul": "multiply",
    "max": "maximum",
    "min": "minimum",
    "mean": "add",
}


def _valid(indices: Node, count: Dim, op: Operation) -> Node:
    expect(indices.dtype.kind == "i", f"expected integers as indices, got {indices.dtype}")
    values = fixed(indices)
    if values is None or not values.size:
        return G.valid_indices(indices, count, op.label)
    low, high = int(values.min()), int(values.max())
    expect(low >= -count and high < count, "an index is out of range")
    places = G.constant(values, G.S64)
    return places if low >= 0 else G.where(places < 0, places + G.size_value(count), places)


def _progression(indices: Node) -> tuple[int, int] | None:
    """The start and the step, if the indices are constants that are evenly spaced."""
    if (values := fixed(indices)) is None or not values.size:
        return None
    steps = set(np.diff(values.ravel()).tolist()) or {1}
    return (int(values.flat[0]), steps.pop()) if len(steps) == 1 and 0 not in steps else None


def _taken(x: Node, indices: Node, axis: int) -> Node:
    gathered = G.gather(x, indices, axis)
    if (run := _progression(indices)) is None:
        return gathered
    return G.reshape(G.narrow(x, axis, run[0], indices.size, run[1]), gathered.shape)


def _put(x: Node, indices: Node, updates: Node, reduction: str) -> Node:
    """Along axis 0. PyTorch exports the assignment to a slice in this way."""
    scattered = G.scatter(x, indices, updates, _COMBINATIONS[reduction])
    if reduction == "mean":
        ones, more = (G.full(each.shape, 1, x.dtype) for each in (x, updates))
        counts = G.scatter(ones, indices, more, "add")
        if x.dtype.kind == "f":
            return scattered / counts
        return G.quotient(scattered, counts) - G.cast(G.remainder(scattered, counts) < 0, x.dtype)
    if reduction != "none" or (run := _progression(indices)) is None or run[1] != 1:
        return scattered
    before, _, after = G.split(x, [run[0], indices.size, x.shape[0] - run[0] - indices.size], 0)
    return G.concat([before, updates, after], 0)


@operator("Gather")
def gather(x: Node, indices: Node, *, op: Operation, axis: int) -> Node:
    size = x.shape[axis := axis_of(x, axis)]
    if indices.size == 1:
        with contextlib.suppress(DependsOnData):
            index = dim(indices)
            expect(-size <= index < size, "an index is out of range")
            chosen = G.narrow(x, axis, index + size if index < 0 else index, 1)
            return G.reshape(chosen, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    return _taken(x, _valid(indices, size, op), axis)


def _offsets(coordinates: list[Node], shape: G.Shape) -> Node:
    total = G.size_value(0)
    for coordinate, size in zip(coordinates, shape, strict=True):
        total = total * G.size_value(size) + coordinate
    return total


def element_offsets(x: Node, places: Node, axis: int) -> Node:
    """Where the elements of x lie whose indices are `places` along one axis, and their own else."""
    others = (a for a in range(x.ndim) if a != axis)
    is_right = places.ndim == x.ndim and all(places.shape[a] <= x.shape[a] for a in others)
    expect(is_right, f"the indices {places.type} do not fit the data {x.type}")
    return _offsets([places if a == axis else positions(places, a) for a in range(x.ndim)], x.shape)


def flat(x: Node) -> Node:
    return G.reshape(x, (x.size,))


@operator("GatherElements")
def gather_elements(x: Node, indices: Node, *, op: Operation, axis: int) -> Node:
    axis = axis_of(x, axis)
    return _taken(flat(x), element_offsets(x, _valid(indices, x.shape[axis], op), axis), 0)


@operator("ScatterElements", "Scatter", reduction=_COMBINATIONS)
def scatter_elements(
    x: Node, indices: Node, updates: Node, *, op: Operation, axis: int, reduction: str = "none"
) -> Node:
    axis = axis_of(x, axis)
    expect(are_equal(indices.shape, updates.shape), "the indices and updates differ in shape")
    offsets = element_offsets(x, _valid(indices, x.shape[axis], op), axis)
    return G.reshape(_put(flat(x), flat(offsets), flat(updates), reduction), x.shape)


def _rows(x: Node, indices: Node, batch: int, op: Operation) -> tuple[Node, Node]:
    """x with all indexed axes as one, and the indices into that."""
    depth = int(indices.shape[-1])
    is_right = 0 <= batch < indices.ndim and batch + depth <= x.ndim
    is_right = is_right and are_equal(indices.shape[:batch], x.shape[:batch])
    expect(is_right, f"the indices {indices.type} do not fit the data {x.type}")
    columns = G.split(indices, [1] * depth, indices.ndim - 1)
    coordinates = [positions(indices, axis) for axis in range(batch)]
    coordinates += [_valid(c, n, op) for c, n in zip(columns, x.shape[batch:], strict=False)]
    indexed, rest = x.shape[: batch + depth], x.shape[batch + depth :]
    offsets = G.broadcast(_offsets(coordinates, indexed), (*indices.shape[:-1], 1))
    return G.reshape(x, (volume(indexed), *rest)), G.reshape(offsets, indices.shape[:-1])


@operator("GatherND")
def gather_nd(x: Node, indices: Node, *, op: Operation, batch_dims: int = 0) -> Node:
    return _taken(*_rows(x, indices, batch_dims, op), 0)


@operator("ScatterND", reduction=_COMBINATIONS)
def scatter_nd(
    x: Node, indices: Node, updates: Node, *, op: Operation, reduction: str = "none"
) -> Node:
    rows, offsets = _rows(x, indices, 0, op)
    is_right = are_equal(updates.shape, offsets.shape + rows.shape[1:])
    expect(is_right, f"the updates {updates.type} do not fit the indices {indices.type}")
    updates = G.reshape(updates, (offsets.size, *rows.shape[1:]))
    return G.reshape(_put(rows, flat(offsets), updates, reduction), x.shape)


@operator("OneHot", is_typed=True)
def one_hot(indices: Node, depth: Node, values: Node, *, axis: int) -> Node:
    indices, depth = widened(indices), widened(depth)
    count = int(*floats(depth)) if depth.dtype.kind == "f" else dim(depth)
    expect(count > 0 and equal(values.size, 2), "expected a positive depth, and two values")
    axis = axis_of(indices.ndim + 1, axis)
    places = G.reshape(G.cast(indices, G.S64), (*indices.shape[:axis], 1, *indices.shape[axis:]))
    places = G.where(places < 0, places + G.size_value(count), places)
    off, on = G.split(flat(widened(values)), [1, 1], 0)
    is_on = places.equals(along(G.iota(count), axis, places.ndim))
    return G.cast(G.where(is_on, on, off), values.dtype)


def valid_lengths(lengths: Node, rows: Dim, steps: Dim, op: Operation) -> Node:
    is_right = lengths.dtype.kind == "i" and are_equal(lengths.shape, (rows,))
    expect(is_right, f"sequence_lens: expected {rows} integers, got {lengths.type}")
    lengths = G.cast(lengths, G.S64)
    is_valid = (lengths >= 0) & (lengths <= G.size_value(steps))
    return G.checked(lengths, is_valid, f"{op.label}: sequence_lens: a length is out of range")


@operator("ReverseSequence")
def reverse_sequence(
    x: Node, lengths: Node, *, op: Operation, batch_axis: int, time_axis: int
) -> Node:
    expect(x.ndim >= 2 and {batch_axis, time_axis} == {0, 1}, "expected the axes 0 and 1")
    lengths = valid_lengths(lengths, x.shape[batch_axis], x.shape[time_axis], op)
    ends, t = along(lengths, batch_axis, 2), along(G.iota(x.shape[time_axis]), time_axis, 2)
    coordinates = {
        time_axis: G.where(t < ends, ends - 1 - t, t),
        batch_axis: positions(ends, batch_axis),
    }
    rows = G.reshape(x, (volume(x.shape[:2]), *x.shape[2:]))
    return G.gather(rows, _offsets([coordinates[0], coordinates[1]], x.shape[:2]), 0)
