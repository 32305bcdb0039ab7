"""Which rule each node falls under."""

from collections.abc import Sequence

from pydnn.graph.node import Node
from pydnn.graph.operators.control import grouped, results
from pydnn.graph.streaming.ends import gathered, joined, padded, sliced
from pydnn.graph.streaming.flow import Flow, Value
from pydnn.graph.streaming.frames import begun, frame_by_frame, reshaped
from pydnn.graph.streaming.lengths import time_axes, varies
from pydnn.graph.streaming.recurrences import recurrence, summed
from pydnn.graph.streaming.signals import Signal
from pydnn.graph.streaming.windows import convolved, windowed


def follow(flow: Flow, nodes: Sequence[Node]) -> None:
    """Enter what these nodes become, in their order."""
    several = dict[Node, Sequence[Value]]()
    for node in nodes:
        if node.op == "item" and node.inputs[0] in several:
            flow.values[node] = several[node.inputs[0]][node.attrs["index"]]
        elif made := _made_of(flow, node):
            made = [flow.pulses.noted(x) if isinstance(x, Signal) else x for x in made]
            if node.results:
                several[node] = made
            else:
                flow.values[node] = made[0]


def _made_of(flow: Flow, node: Node) -> Sequence[Value]:
    if any(x.op == "size" and varies(x.attrs["size"]) for x in node.inputs):
        flow.refuse(node, "it takes the whole length as a number")
    if any(isinstance(flow.values.get(x), Signal) for x in node.inputs):
        return _of_signals(flow, node)
    if varies((node.shape, node.results)):
        return [begun(flow, node)]
    if node.op != "size" and varies((*node.attrs.values(),)):
        flow.refuse(node, "it takes the whole length as a number")
    return _of_stills(flow, node) if any(x in flow.values for x in node.inputs) else []


def _of_stills(flow: Flow, node: Node) -> list[Value]:
    inputs, together = flow.together(node, node.inputs)
    is_moved = node.kind in ("view", "move") or node.op in ("cast", "where")
    together = together._replace(is_state=together.is_state and is_moved)
    new = node.on(*inputs)
    return [together._replace(value=y) for y in (results(new) if node.results else [new])]


def _of_signals(flow: Flow, node: Node) -> Sequence[Value]:
    x, attrs = node.inputs[0], node.attrs
    axis = next(iter(time_axes(x.shape)), None)
    match node.op:
        case "reshape":
            return [reshaped(flow, node)]
        case "slice" if attrs["axis"] == axis:
            return [sliced(flow, node)]
        case "pad" if axis is not None and attrs["widths"][axis] != (0, 0):
            return [padded(flow, node)]
        case "concat" if attrs["axis"] in time_axes(node.shape):
            return [joined(flow, node)]
        case "windows" if attrs["axis"] == axis:
            return [windowed(flow, node)]
        case "conv" | "conv_transpose" if axis != 0:
            return [convolved(flow, node)]
        case "cumsum" if attrs["axis"] == axis:
            return [summed(flow, node)]
        case "gather" if attrs["axis"] == axis:
            return [gathered(flow, node)]
        case "scan" | "sweep" if varies(attrs["steps"]):
            return recurrence(flow, node)
        case "matmul" if axis == x.ndim - 1:
            flow.refuse(node, "it sums over time")
        case "solve" if axis is None or axis >= x.ndim - 2:
            flow.lack(node, "this system of equations")
        case "conv" | "conv_transpose":
            flow.fixed(node, node.inputs[1:])
        case "scan":
            flow.fixed(node, grouped(node.inputs, attrs["counts"])[3])
        case "sweep" | "loop" | "branch" | "scatter":
            flow.lack(node, f"a {node.op} that holds whole sequences")
    return frame_by_frame(flow, node)
