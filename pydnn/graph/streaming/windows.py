"""Pools, convolutions and transposed convolutions along time."""

from dataclasses import replace
from fractions import Fraction

from pydnn.core.arithmetic import ceil_div
from pydnn.graph.composite import stack
from pydnn.graph.node import Node, apply, reshape
from pydnn.graph.operators.views import narrow
from pydnn.graph.streaming.flow import Flow
from pydnn.graph.streaming.signals import Signal

_LEAST_GAP = 4
"""Taps that lie so many pulses apart are read one by one."""


def under_windows(
    flow: Flow, node: Node, source: Signal, width: int, stride: int, dilation: int
) -> tuple[Node, int, int, Signal]:
    """The frames that a call's windows cover, their stride and dilation in those, and the
    signal that the windows make."""
    pulses, axis, span = flow.pulses, source.axis, (width - 1) * dilation + 1
    rate = flow.rate(node, Fraction(source.rate, stride))
    delay = ceil_div(source.delay + span, stride) - 1
    known = (source.known - span) // stride + 1
    like = replace(source, rate=rate, delay=delay, length=node.shape[axis], known=known)
    like = replace(like, delay=pulses.earliest(like))
    lag, count = like.delay * stride, pulses.frames(like)
    if width == 1 or dilation < _LEAST_GAP * source.rate:
        return source.read(lag, span - stride), stride, dilation, like
    taps = (source.read(lag - tap * dilation, 1 - stride) for tap in range(width))
    frames = stack([narrow(x, axis, 0, count, stride) for x in taps], axis + 1)
    shape = *frames.shape[:axis], count * width, *frames.shape[axis + 2 :]
    return reshape(frames, shape), width, 1, like


def windowed(flow: Flow, node: Node) -> Signal:
    source, attrs = flow.sequence(node, node.inputs[0]), node.attrs
    form = attrs["width"], attrs["stride"], attrs["dilation"]
    frames, stride, dilation, like = under_windows(flow, node, source, *form)
    new = apply("windows", frames, **{**attrs, "stride": stride, "dilation": dilation})
    return flow.stored(node, new, like)


def convolved(flow: Flow, node: Node) -> Signal:
    """Filler is made 0 also without padding, since a fast form may mix it into real frames."""
    (w,), given = flow.fixed(node, node.inputs[1:])
    source = given.delaying(flow.sequence(node, node.inputs[0]))
    if source.axis == 1:
        flow.refuse(node, "it takes time for its channels")
    strides, dilations, pads = ([*node.attrs[key]] for key in ("strides", "dilations", "pads"))
    n, taps = source.axis - 2, int(w.shape[source.axis])
    before, after = flow.number(node, pads[n][0]), pads[n][1]
    if node.op == "conv":
        length = source.length + before + after
        padded = flow.pulses.bordered(source, before, 0, None if after == 0 else 0, length)
        form = taps, strides[n], dilations[n]
        frames, strides[n], dilations[n], like = under_windows(flow, node, padded, *form)
        pads[n] = 0, 0
    else:
        span = (taps - 1) * dilations[n] + 1
        frames, pads[n], like = _overlapping(flow, node, source, span, strides[n], before)
    steps = {"strides": (*strides,), "dilations": (*dilations,), "pads": (*pads,)}
    return flow.stored(node, apply(node.op, frames, w, **{**node.attrs, **steps}), like)


def _overlapping(
    flow: Flow, node: Node, source: Signal, span: int, stride: int, cut: int
) -> tuple[Node, tuple[int, int], Signal]:
    """For a transposed convolution: the frames that reach into a call's result, what to cut from
    theirs, and the signal that this makes."""
    padded, past = flow.pulses.bordered(source, 0, 0, 0, source.length), (span - 1) // stride
    lag = max(flow.pulses.earliest(padded), ceil_div(-cut, stride))
    like = replace(
        source,
        rate=source.rate * stride,
        delay=lag * stride + cut,
        length=node.shape[source.axis],
        known=source.known * stride - cut,
    )
    return padded.read(lag + past, past), (past * stride, span - stride), like
