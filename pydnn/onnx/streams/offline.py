"""A model over whole sequences, as graphs for some pulses. Sessions and exports share this."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import pydnn.graph as G
from pydnn.core.errors import InvalidArguments
from pydnn.core.sizes import Dim, Size, guarding, substitute
from pydnn.graph.node import are_equal, name_of
from pydnn.graph.streaming import END, TIME, NotCausal, Streamer

if TYPE_CHECKING:
    from pydnn.frontends.onnx.reader import Reading

_LENGTHS = 115_200, 1920, 96
"""Examples at which to read a model. Most strides divide them, and the shorter ones fit a table of
positions."""


def last(name: str) -> str:
    """The state that holds an input without time as it was last fed, for the flush."""
    return f"last {name}"


class Offline:
    """`read` gives the model with `TIME` for the size of its axes of time. It is read at a length
    that has the same remainder by the stride as `like`, since a model may crop or pad by that.
    `lead` is the `Streamer`'s."""

    def __init__(
        self,
        read: Callable[[], "Reading"],
        outputs: Sequence[str],
        feedback: Mapping[str, str],
        lead: float,
        like: int = 0,
    ) -> None:
        self._read, self._feedback, self._lead = read, feedback, lead
        self._outputs, errors = outputs, []
        for length in _LENGTHS:
            try:
                self._take(length)
                break
            except NotCausal:
                raise
            except InvalidArguments as error:
                errors.append(error)
        else:
            raise InvalidArguments(f"along: the model must take any length there; {errors[0]}")
        stride = self.streamer.stride
        self.length = length - (length - like) % stride
        if not holds(self.guards, self.length):
            self._take(self.length)
        if not any(holds(self.guards, self.length + step) for step in (-stride, stride)):
            raise NotCausal("along: the model computes a shape that holds for one length only")
        if not self.streamer.tracks:
            raise NotCausal("along: no output has an axis of time")

    def _take(self, length: int) -> None:
        with guarding({repr(TIME): length}) as guards:
            self._graph, dtypes = self._read()
            self.streamer = Streamer(self._graph, self._outputs, self._feedback, self._lead)
        self.guards = guards.required
        self.dtypes: dict[str, np.dtype[Any]] = dict(zip(self._outputs, dtypes, strict=True))

    def call(self, pulses: Dim, room: int, is_ending: bool = False) -> G.Graph:
        """An ordinary model with state. It takes the inputs that are not fed back, the states, and
        `END` if it `is_ending`. It gives the outputs that have time, and the next states."""
        streamer, targets = self.streamer, {name: output for output, name in self._feedback.items()}
        outputs, states, labels = streamer.call(pulses, room, is_ending)
        inputs, own = list[G.Node](), dict[G.Node, G.Node]()
        for x in self._graph.inputs:
            if (name := name_of(x)) in targets:
                own[x] = y = outputs[targets[name]]
                if x.dtype != y.dtype or not are_equal(x.shape, y.shape):
                    raise InvalidArguments(
                        f"feedback: {targets[name]!r} is {y.type}, and cannot go back to {name!r}, "
                        f"which is {x.type}"
                    )
                continue
            shape = [substitute(n, {repr(TIME): pulses * streamer.stride}) for n in x.shape]
            inputs.append(G.parameter(name, shape, x.dtype))
            if TIME not in x.shape:
                own[G.parameter(last(name), *x.type)] = x
        states = {**own, **states}
        return G.Graph(
            (*inputs, *states, *[END] * is_ending),
            (*map(outputs.__getitem__, streamer.tracks), *states.values()),
            labels,
            frozenset(x for x in states if name_of(x) in streamer.rings),
        )


def holds(guards: Sequence[Size], length: int) -> bool:
    return all(int(substitute(guard, {repr(TIME): length})) >= 0 for guard in guards)
