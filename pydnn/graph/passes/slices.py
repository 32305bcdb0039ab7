"""Passes on slices, so that what is only taken apart again is never put together or computed.

A streaming model's cache is typical: it is joined to a new frame, and most of it is sliced off.
"""

import functools
from itertools import accumulate

from pydnn.core.arithmetic import ceil_div
from pydnn.core.sizes import Dim
from pydnn.graph.graph import Graph
from pydnn.graph.node import Node, full, reshape, volume, with_axis
from pydnn.graph.operators.moves import concat, pad
from pydnn.graph.operators.views import narrow, transpose

_DEEPEST = 64


def sink_slices(graph: Graph) -> Graph:
    def rule(node: Node) -> Node:
        return sliced(node.inputs[0], **node.attrs) if node.op == "slice" else node

    return graph.rewritten(rule)


def crop_products(graph: Graph) -> Graph:
    """A product computes only the columns that its one reader takes, as where a gradient is wanted
    for one part of a concatenation."""

    def has_one_reader(x: Node) -> bool:
        while len(graph.users[x]) == 1 and x not in graph.outputs:
            if x.op not in ("reshape", "transpose"):
                return True
            x = x.inputs[0]
        return False

    def rule(old: Node, node: Node) -> Node:
        is_alone = node.op == "slice" and has_one_reader(old.inputs[0])
        cropped = _columns(node.inputs[0], **node.attrs) if is_alone else None
        return node if cropped is None else cropped

    return graph.mapped(rule)


def _columns(x: Node, axis: int, start: Dim, count: Dim, step: int) -> Node | None:
    """None, unless x is a view of a product, whose columns lie along this axis."""
    if x.op in ("reshape", "transpose"):
        inner = x.attrs["axes"][axis] if x.op == "transpose" else _same_axis(x, axis)
        if inner is None or (below := _columns(x.inputs[0], inner, start, count, step)) is None:
            return None
        return (
            x.on(below) if x.op == "transpose" else reshape(below, with_axis(x.shape, axis, count))
        )
    is_conv = x.op == "conv" and (axis, x.attrs["groups"]) == (1, 1)
    if count == 0 or not (is_conv or (x.op == "matmul" and axis == x.ndim - 1)):
        return None
    return x.on(x.inputs[0], narrow(x.inputs[1], 0 if is_conv else axis, start, count, step))


def join_pads(graph: Graph) -> Graph:
    """The gradients of a value's parts are padded with zeros and added. They are concatenated."""

    def rule(node: Node) -> Node:
        pieces = [_pieces(x) for x in node.inputs] if node.op == "add" else []
        if not pieces or None in pieces:
            return node
        (axis, first), (other, second) = filter(None, pieces)
        parts, end = list[Node](), 0
        for start, x in sorted([*first, *second], key=lambda piece: piece[0]):
            if axis != other or start < end:
                return node
            parts += full(with_axis(x.shape, axis, start - end), 0, x.dtype), x
            end = start + int(x.shape[axis])
        rest = full(with_axis(node.shape, axis, node.shape[axis] - end), 0, node.dtype)
        return concat([*parts, rest], axis)

    return graph.rewritten(rule)


def _pieces(x: Node) -> tuple[int, list[tuple[int, Node]]] | None:
    """If x is zeros but for some parts along one axis: that, and each part with its start."""
    if x.op == "concat" and isinstance(x.shape[axis := x.attrs["axis"]], int):
        sizes = [part.shape[axis] for part in x.inputs]
        if all(isinstance(size, int) for size in sizes):
            starts = accumulate(map(int, sizes), initial=0)
            return axis, [
                pair for pair in zip(starts, x.inputs, strict=False) if pair[1].number != 0
            ]
    if x.op == "pad" and x.attrs["value"] == 0:
        match [(a, pair) for a, pair in enumerate(x.attrs["widths"]) if pair != (0, 0)]:
            case [(axis, (int(before), int()))] if isinstance(x.shape[axis], int):
                return axis, [(before, x.inputs[0])]
    return None


def sliced(x: Node, axis: int, start: Dim, count: Dim, step: int = 1) -> Node:
    """`narrow`, on the parts if x is a concatenation, a padding or a view of one."""

    @functools.cache
    def sunk(x: Node, axis: int, start: Dim, count: Dim, depth: int) -> Node:
        plain = narrow(x, axis, start, count, step)
        if plain is x or count == 0 or depth == _DEEPEST or not _is_assembled(x):
            return plain
        inner = x.inputs[0]
        if x.op == "transpose":
            axes = x.attrs["axes"]
            return transpose(sunk(inner, axes[axis], start, count, depth + 1), axes)
        if x.op == "reshape":
            same = _same_axis(x, axis)
            below = None if same is None else sunk(inner, same, start, count, depth + 1)
            return plain if below is None else reshape(below, with_axis(x.shape, axis, count))
        if x.op == "pad":
            widths = [*x.attrs["widths"]]
            (before, after), widths[axis] = widths[axis], (0, 0)
            ends = start - before, inner.shape[axis] + before - 1 - start - (count - 1) * step
            is_inside = step > 0 and all(isinstance(n, int) and n >= 0 for n in ends)
            if (before, after) == (0, 0) or is_inside:
                below = sunk(inner, axis, start - before, count, depth + 1)
                return pad(below, widths, x.attrs["value"])
            return plain
        if (along := x.attrs["axis"]) != axis:
            return concat([sunk(part, axis, start, count, depth + 1) for part in x.inputs], along)
        numbers = [start, count, *(part.shape[axis] for part in x.inputs)]
        if step < 0 or not all(isinstance(number, int) for number in numbers):
            return plain
        pieces = []
        for part in x.inputs:
            taken = max(0, min(int(count), ceil_div(int(part.shape[axis] - start), step)))
            pieces += [sunk(part, axis, start, taken, depth + 1)] if taken else []
            start, count = start + taken * step - part.shape[axis], count - taken
        return concat(pieces, axis)

    return sunk(x, axis, start, count, 0)


def _is_assembled(x: Node) -> bool:
    while x.op in ("reshape", "transpose"):
        x = x.inputs[0]
    return x.op in ("concat", "pad")


def _same_axis(reshaped: Node, axis: int) -> int | None:
    """The axis of its input that a reshape leaves as it is."""
    old, wanted = reshaped.inputs[0].shape, (volume(reshaped.shape[:axis]), reshaped.shape[axis])
    return next((a for a, size in enumerate(old) if (volume(old[:a]), size) == wanted), None)
