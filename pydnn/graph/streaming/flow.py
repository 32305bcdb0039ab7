"""What the nodes of a graph have become so far, and what every rule asks of its operands."""

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple, NoReturn, TypeAlias

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments, Unimplemented
from pydnn.core.sizes import Dim
from pydnn.graph.node import Node, Type, name_of
from pydnn.graph.streaming import lengths
from pydnn.graph.streaming.lengths import time_axes, varies
from pydnn.graph.streaming.signals import Pulses, Reader, Signal


class NotCausal(InvalidArguments):
    """A node needs the whole sequence."""


class Still(NamedTuple):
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

    def delaying(self, signal: Signal) -> Signal:
        """The signal, as one that needs this value."""
        return replace(signal, wait=max(signal.wait, self.wait), known=signal.known * self.is_known)


Value: TypeAlias = Signal | Still


class Flow:
    """`values` has the nodes that depend on time. All others stay as they are."""

    def __init__(self, pulses: Pulses, labels: Mapping[Node, str]) -> None:
        self.pulses, self.values = pulses, dict[Node, Value]()
        self.labels = {**labels}
        """They pass on to what is computed for the nodes."""

    def label(self, node: Node) -> str:
        return self.labels.get(node) or (name_of(node) if node.op == "parameter" else node.op)

    def stored(self, node: Node, new: Node, like: Signal) -> Signal:
        self.labels.setdefault(new, label := self.label(node))
        return self.pulses.stored(label, new, like)

    def refuse(self, node: Node, reason: str) -> NoReturn:
        raise NotCausal(f"{self.label(node)}: it cannot be streamed, since {reason}")

    def lack(self, node: Node, what: str) -> NoReturn:
        raise Unimplemented(f"{self.label(node)}: pydnn cannot stream {what}")

    def axis(self, node: Node, type: Type) -> int:
        if len(axes := time_axes(type.shape)) != 1:
            reason = "relates all frames to each other" if axes else "reduces over time"
            self.refuse(node, f"it {reason}")
        return axes[0]

    def rate(self, node: Node, rate: Fraction) -> int:
        if rate.denominator != 1 or rate <= 0:
            self.lack(node, "an axis that does not grow evenly with time")
        return rate.numerator

    def number(self, node: Node, size: Dim) -> int:
        if (value := lengths.steady_value(size)) is None:
            self.refuse(node, "where it begins depends on the whole length")
        return value

    def sequence(self, node: Node, x: Node) -> Signal:
        """The operand of a node that works along time."""
        if not isinstance(signal := self.values.get(x), Signal) or signal.outer != 1:
            self.refuse(node, "it works along an axis that holds more than time")
        return signal

    def fixed(self, node: Node, operands: Sequence[Node]) -> tuple[list[Node], Still]:
        """Operands that are the same for all frames, and what they wait for together."""
        if any(isinstance(self.values.get(x), Signal) for x in operands):
            self.refuse(node, "each frame of its result needs all frames of an input")
        nodes, together = self.together(node, operands)
        if together.ends:
            self.refuse(node, "it needs a value from the end of the sequence")
        return nodes, together

    def together(self, node: Node, operands: Sequence[Node]) -> tuple[list[Node], Still]:
        found = {x: value for x in operands if isinstance(value := self.values.get(x), Still)}
        each = found.values()
        return [found[x].value if x in found else x for x in operands], Still(
            node,
            max((x.wait for x in each), default=0),
            functools.reduce(operator.and_, (x.is_known for x in each), True),
            frozenset[Node]().union(*(x.ends for x in each)),
            all(x.is_state for x in each),
        )

    def aligned(self, node: Node, operands: Sequence[Node]) -> tuple[Signal, list[Reader]]:
        """What the operands have in common, and how to read each."""
        signals = {x: value for x in operands if isinstance(value := self.values.get(x), Signal)}
        others = [x for x in operands if x not in signals]
        nodes, given = self.fixed(node, others)
        # What repeats one frame fits any way of laying sequences along its axis.
        uniform = {x for x in signals if x.op == "broadcast" and not varies(x.inputs[0].shape)}
        leading = [signal for x, signal in signals.items() if x not in uniform]
        lead = (leading or [*signals.values()])[0]
        if any((x.rate, x.outer) != (lead.rate, lead.outer) for x in leading):
            self.refuse(node, "it pairs frames that lie ever further apart")

        def reader(x: Node) -> Reader:
            if x not in signals:
                return lambda lag, extra: nodes[others.index(x)]
            scale = lead.outer if x in uniform else 1
            return lambda lag, extra: signals[x].read(lag, extra * scale)

        known = functools.reduce(np.minimum, (x.known for x in signals.values()))
        delay, wait = max(x.delay for x in signals.values()), max(x.wait for x in signals.values())
        common = replace(lead, delay=delay, known=known, wait=wait, is_zero_before=False)
        return given.delaying(common), [*map(reader, operands)]
