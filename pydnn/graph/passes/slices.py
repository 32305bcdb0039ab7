"""Take slices before concatenations, so that what is only taken apart again is never put together.

A streaming model's cache is typical: it is joined to a new frame, and most of it is sliced off.
"""

import functools

from pydnn.core.arithmetic import ceil_div
from pydnn.core.sizes import Dim
from pydnn.graph.graph import Graph
from pydnn.graph.node import Node, reshape, volume, with_axis
from pydnn.graph.operators.moves import concat, pad
from pydnn.graph.operators.views import narrow, transpose

_DEEPEST = 64


def sink_slices(graph: Graph) -> Graph:
    def rule(node: Node) -> Node:
        return sliced(node.inputs[0], **node.attrs) if node.op == "slice" else node

    return graph.rewritten(rule)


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
