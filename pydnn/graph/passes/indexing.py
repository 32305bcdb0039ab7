"""Gathers and scatters whose constant indices are regular need no indices.

Exporters write `x[:, 1]`, `unfold` and `x[:, 2:6] = y` that way. They become views and
concatenations, which cost nothing or fuse.
"""

import math

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.graph.graph import Graph
from pydnn.graph.node import Node, reshape
from pydnn.graph.operators.moves import concat
from pydnn.graph.operators.views import narrow, transpose, windows

_MOST_RUNS = 4


def indices_as_views(graph: Graph) -> Graph:
    def rule(node: Node) -> Node:
        if node.op not in ("gather", "scatter") or node.inputs[1].op != "constant":
            return node
        x, indices = node.inputs[0], node.inputs[1].attrs["value"].array
        count = x.shape[node.attrs.get("axis", 0)]
        if not indices.size or indices.min() < 0 or not count > int(indices.max()):
            return node
        simpler = _gathered(node, indices) if node.op == "gather" else _scattered(node, indices)
        return node if simpler is None else reshape(simpler, node.shape)

    return graph.rewritten(rule)


def _gathered(node: Node, indices: Array) -> Node | None:
    x, axis, flat = node.inputs[0], node.attrs["axis"], indices.reshape(-1)
    if len(runs := _runs(flat)) == 1:
        return narrow(x, axis, *runs[0])
    if (table := indices.squeeze()).ndim == 2:
        first, (rows, columns) = int(flat[0]), table.shape
        down, along = int(table[1, 0]) - first, int(table[0, 1]) - first
        grid = first + np.add.outer(np.arange(rows) * down, np.arange(columns) * along)
        if min(down, along) > 0 and np.array_equal(table, grid):
            covered = narrow(x, axis, first, int(flat[-1]) - first + 1)
            order = [*range(axis + 1), x.ndim, *range(axis + 1, x.ndim)]
            return transpose(windows(covered, axis, columns, down, along), order)
    return concat([narrow(x, axis, *run) for run in runs], axis) if runs else None


def _runs(indices: Array) -> list[tuple[int, int, int]]:
    """The start, count and step of each of a few slices that give these. Else none."""
    runs: list[tuple[int, int, int]] = []
    while indices.size and len(runs) < _MOST_RUNS:
        steps = np.diff(indices)
        step = int(steps[0]) if steps.size else 0
        count = 1 + int(np.argmax(np.append(steps != step, True))) if step else 1
        runs.append((int(indices[0]), count, step or 1))
        indices = indices[count:]
    return [] if indices.size else runs


def _scattered(node: Node, indices: Array) -> Node | None:
    """If the indices run in order through a box of x, as it was before a reshape flattened it."""
    x, _, updates = node.inputs
    if node.attrs["combine"] or not isinstance(count := x.shape[0], int):
        return None
    for whole in [x.inputs[0], x] if x.op == "reshape" else [x]:
        if box := _in_axes(whole, indices, count):
            starts, counts = box
            part = reshape(updates, (*counts, *whole.shape[len(counts) :]))
            return _updated(whole, part, starts)
    return None


def _in_axes(x: Node, indices: Array, count: int) -> tuple[list[int], list[int]] | None:
    for rank in range(1, x.ndim + 1):
        shape = [size for size in x.shape[:rank] if isinstance(size, int)]
        if len(shape) == rank and math.prod(shape) == count:
            return _corners(indices, shape)
    return None


def _corners(indices: Array, shape: list[int]) -> tuple[list[int], list[int]] | None:
    first, last = (np.array(np.unravel_index(indices[end], shape)) for end in (0, -1))
    counts = last - first + 1
    if counts.min() < 1 or counts.prod() != indices.size:
        return None
    places = np.indices(counts).reshape(len(shape), -1) + first[:, None]
    is_box = np.array_equal(np.ravel_multi_index(tuple(places), shape), indices)
    return (first.tolist(), counts.tolist()) if is_box else None


def _updated(x: Node, part: Node, starts: list[int], axis: int = 0) -> Node:
    if axis == len(starts):
        return part
    start, count = starts[axis], part.shape[axis]
    middle = _updated(narrow(x, axis, start, count), part, starts, axis + 1)
    after = narrow(x, axis, start + count, x.shape[axis] - start - count)
    return concat([narrow(x, axis, 0, start), middle, after], axis)
