"""Operators that take each frame by itself.

A view only passes its reader's request on. So a history is kept where a value is computed, and once
for all its readers.
"""

import math
from dataclasses import replace
from fractions import Fraction

from pydnn.core.arithmetic import round_up
from pydnn.graph.node import Node, broadcast, name_of, parameter, reshape, volume, with_axis
from pydnn.graph.operators.control import results
from pydnn.graph.operators.elementwise import checked
from pydnn.graph.operators.leaves import size_value
from pydnn.graph.operators.moves import gather
from pydnn.graph.streaming import lengths
from pydnn.graph.streaming.flow import Flow
from pydnn.graph.streaming.lengths import varies
from pydnn.graph.streaming.signals import AT_ANY_TIME, END, Signal


def begun(flow: Flow, node: Node) -> Signal:
    """An input, or what only has the length of one."""
    pulses = flow.pulses
    if node.op not in ("parameter", "iota", "broadcast", "slice"):
        flow.lack(node, "a sequence that is made without one")
    length = node.shape[axis := flow.axis(node, node.type)]
    rate = flow.rate(node, lengths.slope(length) * pulses.stride)
    inputs, given = flow.fixed(node, node.inputs)

    def read(lag: int, extra: int) -> Node:
        indices = pulses.indices(signal, lag, extra)
        if node.op == "broadcast":
            return broadcast(inputs[0], with_axis(node.shape, axis, indices.size))
        if node.op == "iota":
            return indices
        places = indices * node.attrs["step"] + flow.number(node, node.attrs["start"])
        is_right = places < size_value(inputs[0].shape[axis])
        if pulses.is_ending:
            is_right |= indices >= lengths.as_node(length, END)
        complaint = f"{flow.label(node)}: the stream is longer than this table"
        return gather(inputs[0], checked(places, is_right, complaint), axis)

    known = lengths.at_each(length, pulses.times)
    signal = given.delaying(Signal(axis, rate, AT_ANY_TIME, length, known, read))
    if node.op != "parameter":
        return signal
    chunk = parameter(name_of(node), with_axis(node.shape, axis, pulses.frames(signal)), node.dtype)
    return flow.stored(node, chunk, replace(signal, delay=0))


def frame_by_frame(flow: Flow, node: Node) -> list[Signal]:
    pulses, attrs = flow.pulses, node.attrs
    axes = [flow.axis(node, type) for type in node.results or [node.type]]
    if node.op != "broadcast" and varies((*attrs.values(),)):
        flow.refuse(node, "it takes the whole length as a number")
    common, readers = flow.aligned(node, node.inputs)

    def read(lag: int, extra: int) -> Node:
        inputs = [reader(lag, extra) for reader in readers]
        if node.op == "broadcast":
            return broadcast(inputs[0], with_axis(node.shape, axes[0], inputs[0].shape[axes[0]]))
        return node.on(*inputs)

    is_moved = node.kind == "view" or node.op == "pad"
    is_ahead = max(common.delay, pulses.slack(common)) < 0 and not node.results
    if is_moved or is_ahead:  # Stored, what runs ahead would have to wait.
        source = flow.values.get(node.inputs[0])
        is_zero = is_moved and isinstance(source, Signal) and source.is_zero_before
        is_zero = is_zero and attrs.get("value", 0) == 0
        return [replace(common, axis=axes[0], read=read, is_zero_before=is_zero)]
    new = read(lag := pulses.earliest(common), 0)
    return [
        flow.stored(node, y, replace(common, axis=axis, delay=lag))
        for y, axis in zip(results(new) if node.results else [new], axes, strict=True)
    ]


def reshaped(flow: Flow, node: Node) -> Signal:
    (x,), axis = node.inputs, flow.axis(node, node.type)
    source = flow.values[x]
    assert isinstance(source, Signal)
    sequences = int(volume(x.shape[: source.axis])) * source.outer
    outer, rest = divmod(sequences, int(volume(node.shape[:axis])) or 1)
    old, new = (int(volume(y.shape[a + 1 :])) for y, a in ((x, source.axis), (node, axis)))
    if rest or not outer * old * new:
        flow.refuse(node, "it cuts the sequence into a fixed number of parts")
    rate = flow.rate(node, Fraction(source.rate * old, new))
    known, length = source.known * old // new, node.shape[axis] // outer
    signal = replace(source, axis=axis, rate=rate, length=length, known=known, outer=outer)

    def shaped(y: Node, extra: int) -> Node:
        count = outer * flow.pulses.frames(signal, extra)
        return reshape(y, with_axis(node.shape, axis, count))

    if old == new:
        return replace(signal, read=lambda lag, extra: shaped(source.read(lag, extra), extra))
    lag = round_up(flow.pulses.earliest(source), new // math.gcd(old, new))
    frames = shaped(source.read(lag, 0), 0)
    return flow.stored(node, frames, replace(signal, delay=lag * old // new))
