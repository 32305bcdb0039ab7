"""Operators that cut frames from the ends of a sequence, or add some there."""

from collections.abc import Sequence
from dataclasses import replace

from pydnn.core.arithmetic import ceil_div
from pydnn.core.sizes import Dim
from pydnn.graph.graph import in_order
from pydnn.graph.node import Node, Operand, full, reshape
from pydnn.graph.operators.leaves import size_value
from pydnn.graph.operators.moves import concat, pad
from pydnn.graph.operators.views import narrow
from pydnn.graph.streaming import lengths
from pydnn.graph.streaming.flow import Flow, Still, Value
from pydnn.graph.streaming.lengths import varies
from pydnn.graph.streaming.signals import END, Signal
from pydnn.graph.streaming.windows import under_windows


def sliced(flow: Flow, node: Node) -> Value:
    source = flow.sequence(node, node.inputs[0])
    axis, start, count, step = (node.attrs[key] for key in ("axis", "start", "count", "step"))
    if not varies(count):
        return _excerpt(flow, node, source, start, int(count), step)
    if step < 0:
        flow.refuse(node, "it turns time around")
    first = flow.number(node, start)
    rest = replace(
        source,
        delay=source.delay + first,
        length=count if step == 1 else source.length - first,
        known=source.known - first,
        read=lambda lag, extra: source.read(lag - first, extra),
        is_zero_before=source.is_zero_before and not first,
    )
    if step == 1:
        return rest
    frames, _, _, like = under_windows(flow, node, rest, 1, step, 1)
    taken = narrow(frames, axis, 0, flow.pulses.frames(like), step)
    return flow.stored(node, taken, like)


def gathered(flow: Flow, node: Node) -> Value:
    """One frame near the beginning."""
    source, indices = flow.sequence(node, node.inputs[0]), node.inputs[1]
    if indices.size == 1 and (index := lengths.value_at(indices, 0)) is not None:
        frame = _excerpt(flow, node, source, max(index.item(), 0), 1, 1)
        return frame._replace(value=reshape(frame.value, node.shape))
    flow.lack(node, "a gather along time")


def _excerpt(flow: Flow, node: Node, source: Signal, start: Dim, count: int, step: int) -> Still:
    """Some frames at the beginning, or at the end."""
    pulses, axis = flow.pulses, source.axis
    if not count:
        return Still(full(node.shape, 0, node.dtype))
    name, span = pulses.name(flow.label(node), "frames"), abs(step) * (count - 1) + 1
    low, lag = start - (span - 1) * (step < 0), pulses.earliest(source)
    if (first := lengths.steady_value(low)) is not None:
        stop = first + span
        frames = pulses.held(name, source, lag, span, size_value(stop))
        pulses.noted(replace(source, wait=(wait := ceil_div(stop + lag, source.rate))))
        when = Still(frames, pulses.waited(wait), source.known >= stop)
    else:
        depth = flow.number(node, source.length - low)
        lag = max(source.delay, pulses.slack(source))
        end = lengths.as_node(source.length, END) if pulses.is_ending else None
        when = Still(pulses.held(name, source, lag, depth, end), ends=frozenset(node.inputs))
    return when._replace(value=narrow(when.value, axis, (span - 1) * (step < 0), count, step))


def padded(flow: Flow, node: Node) -> Signal:
    source = flow.sequence(node, node.inputs[0])
    axis, widths, value = source.axis, [*node.attrs["widths"]], node.attrs["value"]
    (before, after), widths[axis] = widths[axis], (0, 0)
    tail = None if after == 0 else value
    inner = flow.pulses.bordered(source, flow.number(node, before), value, tail, node.shape[axis])
    return replace(inner, read=lambda lag, extra: pad(inner.read(lag, extra), widths, value))


def joined(flow: Flow, node: Node) -> Signal:
    """One sequence, between frames that are given or taken from its own ends."""
    pulses, axis = flow.pulses, node.attrs["axis"]
    first, *others = (n for n, x in enumerate(node.inputs) if varies(x.shape))
    if others:
        flow.refuse(node, "it puts one whole sequence after another")
    source = flow.sequence(node, node.inputs[first])
    heads, start = flow.fixed(node, node.inputs[:first])
    tails, end = flow.together(node, node.inputs[first + 1 :])
    if end.ends - {node.inputs[first]}:
        flow.lack(node, "frames from the end of another sequence")

    def border(parts: Sequence[Node]) -> Operand:
        numbers = {x.number for x in parts}
        number = numbers.pop() if len(numbers) == 1 else None
        return concat(parts, axis) if number is None else number

    head = border(heads) if heads else 0
    if isinstance(head, Node) and any(x.op == "parameter" for x in in_order([head])):
        state, head = pulses.carried(pulses.name(flow.label(node), "head"), head, start.wait)
        pulses.states[state] = head
    delay = pulses.earliest(source) if end.ends else source.delay
    source = replace(source, delay=delay, wait=max(source.wait, start.wait, end.wait))
    before = sum(int(x.shape[axis]) for x in heads)
    tail = border(tails) if tails else None
    signal = pulses.bordered(source, before, head, tail, node.shape[axis])
    return replace(signal, known=signal.known * start.is_known)
