"""The pass. It goes through the graph once to learn how each history is read, and then once for
each kind of call."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.core.sizes import Dim
from pydnn.graph.graph import Graph, in_order
from pydnn.graph.node import Node, name_of
from pydnn.graph.operators.elementwise import where
from pydnn.graph.operators.views import along
from pydnn.graph.streaming import lengths
from pydnn.graph.streaming.flow import Flow, NotCausal, Still
from pydnn.graph.streaming.rules import follow
from pydnn.graph.streaming.signals import POSITION, Pulses, Signal, Survey


class Track(NamedTuple):
    """How an output runs along time."""

    axis: int
    rate: int
    """Frames for each pulse."""
    delay: int
    """So many frames of zeros come first."""
    length: Dim
    known: Array
    """How many frames the first 0, 1, … frames of input determine. It ends with a whole pulse that
    all later ones are like."""


class Streamed(NamedTuple):
    """One call, as nodes. Inputs keep their names, and those with time have the call's frames."""

    outputs: Mapping[str, Node]
    states: Mapping[Node, Node]
    """The next value of each. All begin as zeros."""
    labels: Mapping[Node, str]


class Streamer:
    """For a graph whose only symbol is `TIME`. Outputs without an axis of time are left out if they
    are last states, and kept if they are `fed` back. A mirrored border delays nothing, if it lies
    in the `lead` frames that the first call can be made to take."""

    def __init__(
        self, graph: Graph, names: Sequence[str], fed: Collection[str] = (), lead: float = 0
    ) -> None:
        self._graph = graph = lengths.without_idle_lengths(graph)
        self._outputs, self._fed = dict(zip(names, graph.outputs, strict=True)), fed
        self._lead = lead
        sizes = {size for x in graph.nodes for size in x.shape if lengths.varies(size)}
        self.stride = math.lcm(*(lengths.slope(size).denominator for size in sizes))
        """The frames of input in a pulse."""
        self._survey = self._derived(1, 1, True, Survey())[0].found
        self.first_pulses = self._survey.first_pulses
        """The fewest that the first call may take."""
        pulses, flow, outputs, self.tracks = self._derived(1, 1, True, self._survey)
        live = _live(outputs.values(), pulses.states)
        self._states = [name_of(x) for x in pulses.states if x in live]
        self.rings = frozenset(name_of(x) for x in pulses.rings & live)
        """The states that a call may write in place, even if it is then given up."""
        roots = [*outputs.values(), *(pulses.states[x] for x in live)]
        later = {name_of(x) for x in in_order(roots, pulses.starts) if x.op == "parameter"}
        self.first_inputs = frozenset(map(name_of, graph.inputs)) - later
        """Those that only the first call reads."""
        stills = (x for x in flow.values.values() if isinstance(x, Still))
        self.shortest = max((int(np.argmax(x.is_known)) for x in stills), default=0)
        """The fewest frames that a stream can end after."""

    def call(self, count: Dim, room: int, is_ending: bool = False) -> Streamed:
        """Of `count` pulses. If there are rings, no call on the same states has more than `room`.
        One that `is_ending` takes `END`, and filler for the frames beyond that."""
        pulses, flow, outputs, _ = self._derived(count, room, is_ending, self._survey)
        by_name = {name_of(x): x for x in pulses.states}
        states = {by_name[name]: pulses.states[by_name[name]] for name in self._states}
        return Streamed(outputs, states, flow.labels)

    def _derived(
        self, count: Dim, room: int, is_ending: bool, survey: Survey
    ) -> tuple[Pulses, Flow, dict[str, Node], dict[str, Track]]:
        pulses = Pulses(self.stride, count, room, is_ending, survey, self._lead)
        flow, outputs, tracks = Flow(pulses, self._graph.labels), {}, {}
        follow(flow, self._graph.nodes)
        for name, y in self._outputs.items():
            value = flow.values.get(y)
            if name in self._fed:
                if isinstance(value, Signal) or y.op == "size":
                    raise NotCausal(f"feedback: {name!r} runs along time, and cannot be a state")
                outputs[name] = value.value if value else y
            elif isinstance(value, Signal) and value.outer == 1:
                outputs[name], tracks[name] = _emitted(value, pulses, survey)
            elif not (isinstance(value, Still) and value.ends and value.is_state):
                source = f", from {label}," if (label := self._graph.labels.get(y)) else ""
                raise NotCausal(f"the output {name!r}{source} has no axis of time, and is no state")
        return pulses, flow, outputs, tracks


def _emitted(signal: Signal, pulses: Pulses, survey: Survey) -> tuple[Node, Track]:
    lag = max(pulses.earliest(signal), pulses.slack(signal))
    y = signal.read(lag, 0)
    if lag:
        y = where(along(pulses.indices(signal, lag) >= 0, signal.axis, y.ndim), y, 0)
    done = pulses.times // pulses.stride
    known = np.maximum(signal.known, (done * signal.rate - lag) * (done >= survey.first_pulses))
    return y, Track(signal.axis, signal.rate, lag, signal.length, known * (pulses.times > 0))


def _live(outputs: Collection[Node], states: Mapping[Node, Node]) -> set[Node]:
    live, seen, roots = {POSITION}, set[Node](), [*outputs]
    while roots:
        nodes = {*in_order(roots, seen)} - seen
        seen |= nodes
        live |= (found := nodes & states.keys())
        roots = [states[x] for x in found]
    return live
