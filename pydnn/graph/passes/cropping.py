"""A convolution computes only the places that the slices of it take."""

from pydnn.graph.graph import Graph
from pydnn.graph.node import Node, apply
from pydnn.graph.operators.moves import pad
from pydnn.graph.operators.views import narrow


def crop_convolutions(graph: Graph) -> Graph:
    """The rest becomes padding, which `sink_slices` then removes."""
    margins: dict[tuple[Node, int], tuple[int, int]] = {}
    for node in reversed(graph.nodes):
        if node.op in ("conv", "slice") and node not in graph.outputs:
            for axis in range(2, node.ndim):
                unread = [_unread(user, axis, margins) for user in graph.users[node]]
                margins[node, axis] = min(n for n, _ in unread), min(n for _, n in unread)

    def rule(old: Node, node: Node) -> Node:
        widths = [margins.get((old, axis), (0, 0)) for axis in range(node.ndim)]
        return _cropped(node, widths) if node.op == "conv" and any(map(any, widths)) else node

    return graph.mapped(rule)


def _unread(
    user: Node, axis: int, margins: dict[tuple[Node, int], tuple[int, int]]
) -> tuple[int, int]:
    """How many places at each end of its input's axis a node does not need."""
    if user.op != "slice" or user.attrs["axis"] != axis:
        return margins.get((user, axis), (0, 0)) if user.op == "slice" else (0, 0)
    start, count, step = (user.attrs[name] for name in ("start", "count", "step"))
    after = user.inputs[0].shape[axis] - 1 - start - (count - 1) * step
    is_known = isinstance(start, int) and isinstance(after, int) and step > 0 and count > 0
    return (start, after) if is_known else (0, 0)


def _cropped(conv: Node, widths: list[tuple[int, int]]) -> Node:
    (x, w), pads = conv.inputs, []
    steps = zip(widths[2:], conv.attrs["strides"], conv.attrs["pads"], strict=True)
    for axis, (unread, stride, old) in enumerate(steps, 2):
        before, after = (width - n * stride for width, n in zip(old, unread, strict=True))
        count = x.shape[axis] + min(before, 0) + min(after, 0)
        if count <= 0:
            return conv
        x = narrow(x, axis, -min(before, 0), count)
        pads.append((max(before, 0), max(after, 0)))
    return pad(apply("conv", x, w, **{**conv.attrs, "pads": tuple(pads)}), widths)
