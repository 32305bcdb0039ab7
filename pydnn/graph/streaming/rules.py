"""What each operator makes of signals.

Views and borders only pass a reader's request on, so a history is kept where a value is computed,
and once for all its readers.
"""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple, NoReturn, TypeAlias

import numpy as np

from pydnn.core.arithmetic import ceil_div, round_up
from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments, Unimplemented
from pydnn.core.sizes import Dim
from pydnn.graph.composite import stack
from pydnn.graph.graph import Graph, in_order
from pydnn.graph.node import (
    BOOL,
    F32,
    Node,
    Operand,
    Type,
    apply,
    broadcast,
    full,
    name_of,
    parameter,
    reshape,
    volume,
    with_axis,
)
from pydnn.graph.operators.control import ROWS, grouped, results
from pydnn.graph.operators.elementwise import cast, checked, where
from pydnn.graph.operators.leaves import size_value
from pydnn.graph.operators.moves import concat, gather, pad
from pydnn.graph.operators.reductions import cumsum
from pydnn.graph.operators.views import narrow
from pydnn.graph.streaming import lengths
from pydnn.graph.streaming.lengths import time_axes, varies
from pydnn.graph.streaming.signals import AT_ANY_TIME, END, Pulses, Reader, Signal, along

_LEAST_GAP = 4
"""Taps that lie so many pulses apart are read one by one."""


class NotCausal(InvalidArguments):
    """A node needs the whole sequence."""


class Snapshot(NamedTuple):
    """A value without an axis of time, which is made of some frames or of a last state."""

    value: Node
    wait: int = 0
    """The pulses that must have come."""
    is_known: Array | bool = True
    """After 0, 1, … frames of input."""
    ends: frozenset[Node] = frozenset()
    """The nodes at whose end it is taken."""
    is_state: bool = True
    """Whether it has only been moved since."""


Value: TypeAlias = Signal | Snapshot


class Rules:
    """`values` has the nodes that depend on time. All others stay as they are."""

    def __init__(self, pulses: Pulses, labels: Mapping[Node, str]) -> None:
        self._pulses, self._labels = pulses, labels
        self.values: dict[Node, Value] = {}
        self.origins = {**labels}
        """The labels, also of what has been computed for the nodes."""
        self._results: dict[Node, Sequence[Value]] = {}

    def add(self, node: Node) -> None:
        if node.op == "item" and node.inputs[0] in self._results:
            self.values[node] = self._results[node.inputs[0]][node.attrs["index"]]
            return
        has_signal = any(isinstance(self.values.get(x), Signal) for x in node.inputs)
        if any(x.op == "size" and varies(x.attrs["size"]) for x in node.inputs):
            self._refuse(node, "it takes the whole length as a number")
        if has_signal or varies((node.shape, node.results)):
            made = self._of_signals(node) if has_signal else [self._source(node)]
        elif any(x in self.values for x in node.inputs):
            made = self._of_snapshots(node)
        elif node.op != "size" and varies((*node.attrs.values(),)):
            self._refuse(node, "it takes the whole length as a number")
        else:
            return
        made = [self._pulses.noted(x) if isinstance(x, Signal) else x for x in made]
        if node.results:
            self._results[node] = made
        else:
            self.values[node] = made[0]

    def _label(self, node: Node) -> str:
        return self._labels.get(node) or (name_of(node) if node.op == "parameter" else node.op)

    def _stored(self, node: Node, new: Node, like: Signal) -> Signal:
        self.origins.setdefault(new, label := self._label(node))
        return self._pulses.stored(label, new, like)

    def _refuse(self, node: Node, reason: str) -> NoReturn:
        raise NotCausal(f"{self._label(node)}: it cannot be streamed, since {reason}")

    def _lack(self, node: Node, what: str) -> NoReturn:
        raise Unimplemented(f"{self._label(node)}: pydnn cannot stream {what}")

    def _axis(self, node: Node, type: Type) -> int:
        if len(axes := time_axes(type.shape)) != 1:
            reason = "relates all frames to each other" if axes else "reduces over time"
            self._refuse(node, f"it {reason}")
        return axes[0]

    def _rate(self, node: Node, rate: Fraction) -> int:
        if rate.denominator != 1 or rate <= 0:
            self._lack(node, "an axis that does not grow evenly with time")
        return rate.numerator

    def _number(self, node: Node, size: Dim) -> int:
        if (value := lengths.steady_value(size)) is None:
            self._refuse(node, "where it begins depends on the whole length")
        return value

    def _sequence(self, node: Node, x: Node) -> Signal:
        """The operand of a node that works along time."""
        if not isinstance(signal := self.values.get(x), Signal) or signal.outer != 1:
            self._refuse(node, "it works along an axis that holds more than time")
        return signal

    def _fixed(self, node: Node, operands: Sequence[Node]) -> tuple[list[Node], Snapshot]:
        """Operands that are the same for all frames, and what they wait for together."""
        if any(isinstance(self.values.get(x), Signal) for x in operands):
            self._refuse(node, "each frame of its result needs all frames of an input")
        nodes, together = self._together(node, operands)
        if together.ends:
            self._refuse(node, "it needs a value from the end of the sequence")
        return nodes, together

    def _together(self, node: Node, operands: Sequence[Node]) -> tuple[list[Node], Snapshot]:
        found = {x: value for x in operands if isinstance(value := self.values.get(x), Snapshot)}
        each = found.values()
        return [found[x].value if x in found else x for x in operands], Snapshot(
            node,
            max((x.wait for x in each), default=0),
            functools.reduce(operator.and_, (x.is_known for x in each), True),
            frozenset[Node]().union(*(x.ends for x in each)),
            all(x.is_state for x in each),
        )

    def _of_snapshots(self, node: Node) -> list[Value]:
        inputs, together = self._together(node, node.inputs)
        is_moved = node.kind in ("view", "move") or node.op in ("cast", "where")
        together = together._replace(is_state=together.is_state and is_moved)
        new = node.on(*inputs)
        return [together._replace(value=y) for y in (results(new) if node.results else [new])]

    def _source(self, node: Node) -> Signal:
        """An input, or what only has the length of one."""
        pulses = self._pulses
        if node.op not in ("parameter", "iota", "broadcast", "slice"):
            self._lack(node, "a sequence that is made without one")
        length = node.shape[axis := self._axis(node, node.type)]
        rate = self._rate(node, lengths.slope(length) * pulses.stride)
        inputs, given = self._fixed(node, node.inputs)

        def read(lag: int, extra: int) -> Node:
            indices = pulses.indices(signal, lag, extra)
            if node.op == "broadcast":
                return broadcast(inputs[0], with_axis(node.shape, axis, indices.size))
            if node.op == "iota":
                return indices
            places = indices * node.attrs["step"] + self._number(node, node.attrs["start"])
            is_right = places < size_value(inputs[0].shape[axis])
            if pulses.is_ending:
                is_right |= indices >= lengths.as_node(length, END)
            complaint = f"{self._label(node)}: the stream is longer than this table"
            return gather(inputs[0], checked(places, is_right, complaint), axis)

        known = lengths.at_each(length, pulses.times) * given.is_known
        signal = Signal(axis, rate, AT_ANY_TIME, length, known, read, wait=given.wait)
        if node.op != "parameter":
            return signal
        chunk = parameter(
            name_of(node), with_axis(node.shape, axis, pulses.frames(signal)), node.dtype
        )
        return self._stored(node, chunk, replace(signal, delay=0))

    def _of_signals(self, node: Node) -> Sequence[Value]:
        x, attrs = node.inputs[0], node.attrs
        axis = next(iter(time_axes(x.shape)), None)
        match node.op:
            case "reshape":
                return [self._reshaped(node)]
            case "slice" if attrs["axis"] == axis:
                return [self._sliced(node)]
            case "pad" if axis is not None and attrs["widths"][axis] != (0, 0):
                return [self._padded(node)]
            case "concat" if attrs["axis"] in time_axes(node.shape):
                return [self._joined(node)]
            case "windows" if attrs["axis"] == axis:
                return [self._windows(node)]
            case "conv" | "conv_transpose" if axis != 0:
                return [self._convolved(node)]
            case "cumsum" if attrs["axis"] == axis:
                return [self._summed(node)]
            case "gather" if attrs["axis"] == axis:
                return [self._gathered(node)]
            case "scan" | "sweep" if varies(attrs["steps"]):
                return self._recurrence(node)
            case "matmul" if axis == x.ndim - 1:
                self._refuse(node, "it sums over time")
            case "solve" if axis is None or axis >= x.ndim - 2:
                self._lack(node, "this system of equations")
            case "conv" | "conv_transpose":
                self._fixed(node, node.inputs[1:])
            case "scan":
                self._fixed(node, grouped(node.inputs, attrs["counts"])[3])
            case "sweep" | "loop" | "branch" | "scatter":
                self._lack(node, f"a {node.op} that holds whole sequences")
        return self._frame_by_frame(node)

    def _aligned(self, node: Node, operands: Sequence[Node]) -> tuple[Signal, list[Reader]]:
        """What the operands have in common, and how to read each."""
        signals = {x: value for x in operands if isinstance(value := self.values.get(x), Signal)}
        others = [x for x in operands if x not in signals]
        nodes, given = self._fixed(node, others)
        # What repeats one frame fits any way of laying sequences along its axis.
        uniform = {x for x in signals if x.op == "broadcast" and not varies(x.inputs[0].shape)}
        leading = [signal for x, signal in signals.items() if x not in uniform]
        lead = (leading or [*signals.values()])[0]
        if any((x.rate, x.outer) != (lead.rate, lead.outer) for x in leading):
            self._refuse(node, "it pairs frames that lie ever further apart")

        def reader(x: Node) -> Reader:
            if x not in signals:
                return lambda lag, extra: nodes[others.index(x)]
            scale = lead.outer if x in uniform else 1
            return lambda lag, extra: signals[x].read(lag, extra * scale)

        known = functools.reduce(np.minimum, (x.known for x in signals.values())) * given.is_known
        delay = max(x.delay for x in signals.values())
        wait = max(given.wait, *(x.wait for x in signals.values()))
        common = replace(lead, delay=delay, known=known, wait=wait, is_zero_before=False)
        return common, [*map(reader, operands)]

    def _frame_by_frame(self, node: Node) -> list[Signal]:
        pulses, attrs = self._pulses, node.attrs
        axes = [self._axis(node, type) for type in node.results or [node.type]]
        if node.op != "broadcast" and varies((*attrs.values(),)):
            self._refuse(node, "it takes the whole length as a number")
        common, readers = self._aligned(node, node.inputs)

        def read(lag: int, extra: int) -> Node:
            inputs = [reader(lag, extra) for reader in readers]
            if node.op == "broadcast":
                return broadcast(
                    inputs[0], with_axis(node.shape, axes[0], inputs[0].shape[axes[0]])
                )
            return node.on(*inputs)

        is_moved = node.kind == "view" or node.op == "pad"
        is_ahead = max(common.delay, pulses.slack(common)) < 0 and not node.results
        if is_moved or is_ahead:  # Stored, what runs ahead would have to wait.
            source = self.values.get(node.inputs[0])
            is_zero = is_moved and isinstance(source, Signal) and source.is_zero_before
            is_zero = is_zero and attrs.get("value", 0) == 0
            return [replace(common, axis=axes[0], read=read, is_zero_before=is_zero)]
        new = read(lag := pulses.earliest(common), 0)
        return [
            self._stored(node, y, replace(common, axis=axis, delay=lag))
            for y, axis in zip(results(new) if node.results else [new], axes, strict=True)
        ]

    def _reshaped(self, node: Node) -> Signal:
        (x,), axis = node.inputs, self._axis(node, node.type)
        source = self.values[x]
        assert isinstance(source, Signal)
        sequences = int(volume(x.shape[: source.axis])) * source.outer
        outer, rest = divmod(sequences, int(volume(node.shape[:axis])) or 1)
        old, new = (int(volume(y.shape[a + 1 :])) for y, a in ((x, source.axis), (node, axis)))
        if rest or not outer * old * new:
            self._refuse(node, "it cuts the sequence into a fixed number of parts")
        rate = self._rate(node, Fraction(source.rate * old, new))
        known, length = source.known * old // new, node.shape[axis] // outer
        signal = replace(source, axis=axis, rate=rate, length=length, known=known, outer=outer)

        def shaped(y: Node, extra: int) -> Node:
            count = outer * self._pulses.frames(signal, extra)
            return reshape(y, with_axis(node.shape, axis, count))

        if old == new:
            return replace(signal, read=lambda lag, extra: shaped(source.read(lag, extra), extra))
        lag = round_up(self._pulses.earliest(source), new // math.gcd(old, new))
        frames = shaped(source.read(lag, 0), 0)
        return self._stored(node, frames, replace(signal, delay=lag * old // new))

    def _sliced(self, node: Node) -> Value:
        source = self._sequence(node, node.inputs[0])
        axis, start, count, step = (node.attrs[key] for key in ("axis", "start", "count", "step"))
        if not varies(count):
            return self._excerpt(node, source, start, int(count), step)
        if step < 0:
            self._refuse(node, "it turns time around")
        first = self._number(node, start)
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
        frames, _, _, like = self._under_windows(node, rest, 1, step, 1)
        taken = narrow(frames, axis, 0, self._pulses.frames(like), step)
        return self._stored(node, taken, like)

    def _excerpt(self, node: Node, source: Signal, start: Dim, count: int, step: int) -> Snapshot:
        """Some frames at the beginning, or at the end."""
        pulses, axis = self._pulses, source.axis
        if not count:
            return Snapshot(full(node.shape, 0, node.dtype))
        name, span = pulses.name(self._label(node), "frames"), abs(step) * (count - 1) + 1
        low, lag = start - (span - 1) * (step < 0), pulses.earliest(source)
        if (first := lengths.steady_value(low)) is not None:
            stop = first + span
            frames = pulses.held(name, source, lag, span, size_value(stop))
            when = Snapshot(frames, ceil_div(stop + lag, source.rate), source.known >= stop)
            pulses.noted(replace(source, wait=when.wait))
        else:
            depth, lag = (
                self._number(node, source.length - low),
                max(source.delay, pulses.slack(source)),
            )
            end = lengths.as_node(source.length, END) if pulses.is_ending else None
            when = Snapshot(pulses.held(name, source, lag, depth, end), ends=frozenset(node.inputs))
        return when._replace(value=narrow(when.value, axis, (span - 1) * (step < 0), count, step))

    def _padded(self, node: Node) -> Signal:
        source = self._sequence(node, node.inputs[0])
        axis, widths, value = source.axis, [*node.attrs["widths"]], node.attrs["value"]
        (before, after), widths[axis] = widths[axis], (0, 0)
        tail = None if after == 0 else value
        inner = self._pulses.bordered(
            source, self._number(node, before), value, tail, node.shape[axis]
        )
        return replace(inner, read=lambda lag, extra: pad(inner.read(lag, extra), widths, value))

    def _joined(self, node: Node) -> Signal:
        """One sequence, between frames that are given or taken from its own ends."""
        pulses, axis = self._pulses, node.attrs["axis"]
        first, *others = (n for n, x in enumerate(node.inputs) if varies(x.shape))
        if others:
            self._refuse(node, "it puts one whole sequence after another")
        source = self._sequence(node, node.inputs[first])
        heads, start = self._fixed(node, node.inputs[:first])
        tails, end = self._together(node, node.inputs[first + 1 :])
        if end.ends - {node.inputs[first]}:
            self._lack(node, "frames from the end of another sequence")

        def border(parts: Sequence[Node]) -> Operand:
            numbers = {x.number for x in parts}
            number = numbers.pop() if len(numbers) == 1 else None
            return concat(parts, axis) if number is None else number

        head = border(heads) if heads else 0
        if isinstance(head, Node) and any(x.op == "parameter" for x in in_order([head])):
            state, head = pulses.carried(pulses.name(self._label(node), "head"), head, start.wait)
            pulses.states[state] = head
        delay = pulses.earliest(source) if end.ends else source.delay
        source = replace(source, delay=delay, wait=max(source.wait, start.wait, end.wait))
        before = sum(int(x.shape[axis]) for x in heads)
        tail = border(tails) if tails else None
        signal = pulses.bordered(source, before, head, tail, node.shape[axis])
        return replace(signal, known=signal.known * start.is_known)

    def _under_windows(
        self, node: Node, source: Signal, width: int, stride: int, dilation: int
    ) -> tuple[Node, int, int, Signal]:
        """The frames that a call's windows cover, their stride and dilation in those, and the
        signal that the windows make."""
        pulses, axis, span = self._pulses, source.axis, (width - 1) * dilation + 1
        rate = self._rate(node, Fraction(source.rate, stride))
        delay, known = (
            ceil_div(source.delay + span, stride) - 1,
            (source.known - span) // stride + 1,
        )
        like = replace(source, rate=rate, delay=delay, length=node.shape[axis], known=known)
        like = replace(like, delay=pulses.earliest(like))
        lag, count = like.delay * stride, pulses.frames(like)
        if width == 1 or dilation < _LEAST_GAP * source.rate:
            return source.read(lag, span - stride), stride, dilation, like
        taps = (source.read(lag - tap * dilation, 1 - stride) for tap in range(width))
        frames = stack([narrow(x, axis, 0, count, stride) for x in taps], axis + 1)
        shape = *frames.shape[:axis], count * width, *frames.shape[axis + 2 :]
        return reshape(frames, shape), width, 1, like

    def _windows(self, node: Node) -> Signal:
        source, attrs = self._sequence(node, node.inputs[0]), node.attrs
        form = attrs["width"], attrs["stride"], attrs["dilation"]
        frames, stride, dilation, like = self._under_windows(node, source, *form)
        new = apply("windows", frames, **{**attrs, "stride": stride, "dilation": dilation})
        return self._stored(node, new, like)

    def _convolved(self, node: Node) -> Signal:
        """Filler is made 0 also without padding, since a fast form may mix it into real frames."""
        pulses, ((w,), given) = self._pulses, self._fixed(node, node.inputs[1:])
        source = self._sequence(node, node.inputs[0])
        source = replace(
            source, wait=max(source.wait, given.wait), known=source.known * given.is_known
        )
        if (axis := source.axis) == 1:
            self._refuse(node, "it takes time for its channels")
        strides, dilations, pads = ([*node.attrs[key]] for key in ("strides", "dilations", "pads"))
        n, taps = axis - 2, int(w.shape[axis])
        before, after, span = (
            self._number(node, pads[n][0]),
            pads[n][1],
            (taps - 1) * dilations[n] + 1,
        )
        if node.op == "conv":
            length = source.length + before + after
            padded = pulses.bordered(source, before, 0, None if after == 0 else 0, length)
            form = taps, strides[n], dilations[n]
            frames, strides[n], dilations[n], like = self._under_windows(node, padded, *form)
            pads[n] = 0, 0
        else:
            stride, past = strides[n], (span - 1) // strides[n]
            padded = pulses.bordered(source, 0, 0, 0, source.length)
            lag = max(pulses.earliest(padded), ceil_div(-before, stride))
            frames, pads[n] = padded.read(lag + past, past), (past * stride, span - stride)
            rate, delay, known = source.rate * stride, lag * stride + before, source.known * stride
            like = replace(
                source, rate=rate, delay=delay, length=node.shape[axis], known=known - before
            )
        steps = {"strides": (*strides,), "dilations": (*dilations,), "pads": (*pads,)}
        new = apply(node.op, frames, w, **{**node.attrs, **steps})
        return self._stored(node, new, like)

    def _summed(self, node: Node) -> Signal:
        pulses, source = self._pulses, self._sequence(node, node.inputs[0])
        axis, lag, count = source.axis, pulses.earliest(source), pulses.frames(source)
        frames = pulses.bordered(source, 0, 0, None, source.length).read(lag, 0)
        name = pulses.name(self._label(node), "sum")
        state = parameter(name, with_axis(frames.shape, axis, 1), node.dtype)
        sums = cumsum(concat([state, frames], axis), axis)
        pulses.states[state] = narrow(sums, axis, count, 1)
        new = narrow(sums, axis, 1, count)
        return self._stored(node, new, replace(source, delay=lag))

    def _gathered(self, node: Node) -> Value:
        """One frame near the beginning."""
        source, indices = self._sequence(node, node.inputs[0]), node.inputs[1]
        if indices.size == 1 and (index := lengths.value_at(indices, 0)) is not None:
            frame = self._excerpt(node, source, index.item(), 1, 1)
            return frame._replace(value=reshape(frame.value, node.shape))
        self._lack(node, "a gather along time")

    def _recurrence(self, node: Node) -> list[Value]:
        pulses, attrs, is_scan = self._pulses, node.attrs, node.op == "scan"
        if attrs["reverse"]:
            self._refuse(node, "it runs backward in time")
        if varies(attrs["body"]):
            self._refuse(node, "its steps depend on the whole length")
        if is_scan and len(node.inputs) > sum(attrs["counts"]):
            self._lack(node, "rows that have lengths of their own")
        sequences, firsts, others = grouped(node.inputs, attrs["counts"][:2])
        if not sequences or any(self._sequence(node, x).axis for x in sequences):
            self._lack(node, "a loop that takes no frames")
        fixed, given = self._fixed(node, [*firsts, *others])
        common, readers = self._aligned(node, sequences)
        common = replace(
            common, wait=max(common.wait, given.wait), known=common.known * given.is_known
        )
        lag, label = pulses.earliest(common), self._label(node)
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
            *(Snapshot(last, ends=frozenset([node])) for last in lasts),
            *(self._stored(node, y, replace(common, axis=0, delay=lag)) for y in outputs),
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
