"""Operators that carry a state from frame to frame."""

from collections.abc import Sequence
from dataclasses import replace

from pydnn.graph.graph import Graph
from pydnn.graph.node import BOOL, F32, Node, apply, broadcast, parameter, with_axis
from pydnn.graph.operators.control import ROWS, grouped, results
from pydnn.graph.operators.elementwise import cast, where
from pydnn.graph.operators.moves import concat
from pydnn.graph.operators.reductions import cumsum
from pydnn.graph.operators.views import along, narrow
from pydnn.graph.streaming.flow import Flow, Still, Value
from pydnn.graph.streaming.lengths import varies
from pydnn.graph.streaming.signals import Signal


def summed(flow: Flow, node: Node) -> Signal:
    pulses, source = flow.pulses, flow.sequence(node, node.inputs[0])
    axis, lag, count = source.axis, pulses.earliest(source), pulses.frames(source)
    frames = pulses.bordered(source, 0, 0, None, source.length).read(lag, 0)
    name = pulses.name(flow.label(node), "sum")
    state = parameter(name, with_axis(frames.shape, axis, 1), node.dtype)
    sums = cumsum(concat([state, frames], axis), axis)
    pulses.states[state] = narrow(sums, axis, count, 1)
    new = narrow(sums, axis, 1, count)
    return flow.stored(node, new, replace(source, delay=lag))


def recurrence(flow: Flow, node: Node) -> list[Value]:
    pulses, attrs, is_scan = flow.pulses, node.attrs, node.op == "scan"
    if attrs["reverse"]:
        flow.refuse(node, "it runs backward in time")
    if varies(attrs["body"]):
        flow.refuse(node, "its steps depend on the whole length")
    if is_scan and len(node.inputs) > sum(attrs["counts"]):
        flow.lack(node, "rows that have lengths of their own")
    sequences, firsts, others = grouped(node.inputs, attrs["counts"][:2])
    if not sequences or any(flow.sequence(node, x).axis for x in sequences):
        flow.lack(node, "a loop that takes no frames")
    fixed, given = flow.fixed(node, [*firsts, *others])
    common, readers = flow.aligned(node, sequences)
    common = given.delaying(common)
    lag, label = pulses.earliest(common), flow.label(node)
    frames, body, counts = [read(lag, 0) for read in readers], attrs["body"], attrs["counts"]
    states = [
        pulses.carried(pulses.name(label, "state"), x, given.wait) for x in fixed[: len(firsts)]
    ]
    if lag:
        is_real = pulses.indices(common, lag) >= 0
        if is_scan:
            is_real = broadcast(along(cast(is_real, F32), 0, 3), (*frames[0].shape[:2], 1))
        frames, body = [is_real, *frames], _holding(body, counts[:2], is_scan)
        counts = counts[0] + 1, *counts[1:]
    operands = *frames, *(value for _, value in states), *fixed[len(firsts) :]
    form = {"body": body, "counts": counts, "steps": pulses.frames(common), "reverse": False}
    lasts, outputs = grouped(results(apply(node.op, *operands, **form)), [len(firsts)])
    pulses.states |= {state: last for (state, _), last in zip(states, lasts, strict=True)}
    return [
        *(Still(last, ends=frozenset([node])) for last in lasts),
        *(flow.stored(node, y, replace(common, axis=0, delay=lag)) for y in outputs),
    ]


def _holding(body: Graph, counts: Sequence[int], has_rows: bool) -> Graph:
    """With a new first input. Where that is 0, the frame is filler and the states stay."""
    flag = parameter("%is_real", (ROWS, 1) if has_rows else (), F32 if has_rows else BOOL)
    olds, (news, outputs) = grouped(body.inputs, counts)[1], grouped(body.outputs, counts[1:])
    kept = (
        where(along(flag, 0, old.ndim) > 0 if has_rows else flag, new, old)
        for old, new in zip(olds, news, strict=True)
    )
    return Graph((flag, *body.inputs), (*kept, *outputs), body.labels)
