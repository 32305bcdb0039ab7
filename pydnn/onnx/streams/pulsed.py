"""An offline model at one shape of its other axes, as programs that take whole pulses."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import pydnn.graph as G
from pydnn.core.arithmetic import ceil_div
from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments
from pydnn.core.sizes import Dim, Size
from pydnn.frontends.onnx.model import Port
from pydnn.graph.node import name_of, with_axis
from pydnn.graph.streaming import END, Track
from pydnn.onnx.compiled import Compiled
from pydnn.onnx.parts import InputKind, Kinds, Subgraph
from pydnn.onnx.staging import Tools
from pydnn.onnx.streams.offline import Offline, holds, last

if TYPE_CHECKING:
    from pydnn.frontends.onnx.reader import Reading

_LEAST_ROOM = 32

ArrayType = tuple[tuple[int, ...], np.dtype[Any]]


class Timetable(NamedTuple):
    """All that a stream must know beside its programs. The cache holds it too."""

    stride: int
    tracks: Mapping[str, Track]
    outputs: Sequence[ArrayType]
    """With no frames."""
    states: Mapping[str, ArrayType]
    rings: frozenset[str]
    first_inputs: frozenset[str]
    shortest: int
    first_pulses: int
    room: int
    """The pulses that one native call may take, if there are rings."""
    steady_from: int | None
    """From so many pulses on, if ever, a call's outputs are just what its input determines."""
    length: int
    guards: Sequence[Size]
    """The example at which the model was read, and where that reading holds."""

    def known(self, frames: int) -> list[int]:
        """The frames of each output that so many of input determine."""
        counts = []
        for track in self.tracks.values():
            beyond = max(ceil_div(frames + 1 - len(track.known), self.stride), 0)
            counts.append(int(track.known[frames - beyond * self.stride]) + beyond * track.rate)
        return counts


class Pulsed:
    """`kinds` and `dims` are those of the whole model's inputs, with `TIME` along the `axes`."""

    def __init__(
        self,
        whole: Subgraph,
        tools: Tools,
        axes: Mapping[str, int],
        feedback: Mapping[str, str],
        kinds: Kinds,
        dims: tuple[Dim, ...],
        like: int = 0,
    ) -> None:
        self.axes, self.form = axes, (kinds, dims)
        self._variant = functools.cache(
            functools.partial(Pulsed, whole, tools, axes, feedback, *self.form)
        )
        given = dict(zip(whole.inputs, kinds, strict=True))
        self.deciding = [name for name, kind in given.items() if kind.shape is not None]
        self.inputs = [name for name in given if name not in (*feedback.values(), *self.deciding)]
        """Those of the model's own that its programs take."""

        @functools.cache
        def offline() -> Offline:
            read = functools.partial(whole.reading, kinds, dims)
            return Offline(read, whole.body().outputs, feedback, math.inf, like)

        name = "along", whole.name, kinds, dims, tuple(sorted(feedback.items())), like
        if (timetable := tools.store.read(name)) is None:
            tools.store.write(timetable := _timetable(offline(), given), name)
        self.timetable: Timetable = timetable
        ports = {
            x: Port(x, None, (*[None] * axis, "pulses", *[None] * (given[x].numbers - axis)), "")
            for x, axis in axes.items()
        }

        def compiled(*end: str) -> Compiled:
            inputs = *self.inputs, *timetable.states, *end
            part = _PulsedPart(
                (name, end), inputs, whole.body, ports, offline=offline, timetable=timetable
            )
            return Compiled(part, tools.engines, tools.store)

        self.going, self.ending = compiled(), compiled(name_of(END))

    def ending_after(self, frames: int) -> "Pulsed":
        """Itself, unless the model goes another way for a length with this remainder."""
        table = self.timetable
        if frames and frames < table.shortest:
            raise InvalidArguments(f"flush: the model needs {table.shortest} frames, got {frames}")
        if holds(table.guards, table.length - (table.length - frames) % table.stride):
            return self
        try:
            other = self._variant(frames % table.stride)
        except InvalidArguments as error:
            raise InvalidArguments(
                f"flush: the model does not take {frames} frames in all, and its stride is "
                f"{table.stride}"
            ) from error
        ours, theirs = ([track[:3] for track in x.timetable.tracks.values()] for x in (self, other))
        if (table.states, ours) != (other.timetable.states, theirs):
            raise InvalidArguments(f"flush: the model is another one for {frames} frames in all")
        return other

    def values(self, given: Mapping[str, Array], state: Mapping[str, Array]) -> list[Array]:
        """Each axis of time is parted into pulses, so that every size of it can be planned."""
        values, stride = [given[name] for name in self.inputs], self.timetable.stride
        for name, axis in self.axes.items():
            before, (frames, *after) = given[name].shape[:axis], given[name].shape[axis:]
            values[self.inputs.index(name)] = given[name].reshape(
                *before, frames // stride, stride, *after
            )
        return [*values, *map(state.__getitem__, self.timetable.states)]


@dataclass(frozen=True, kw_only=True)
class _PulsedPart(Subgraph):
    """Its `ports` are the inputs that have time."""

    offline: Callable[[], Offline]
    timetable: Timetable

    def reading(self, kinds: Kinds, dims: Sequence[Dim]) -> "Reading":
        from pydnn.frontends.onnx.reader import Reading  # This imports onnx.

        shapes, pulses = {name: list[Dim]() for name in self.inputs}, list[Dim]()
        for origin, size in zip(self.origins(kinds), dims, strict=True):
            shapes[self.inputs[origin.input]].append(size)
            if origin.declared:
                pulses.append(size)
        graph = self.offline().call(pulses[0], self.timetable.room, name_of(END) in self.inputs)
        given = {x: G.parameter(name_of(x), shapes[name_of(x)], x.dtype) for x in graph.inputs}
        parted = {x: G.reshape(y, x.shape) for x, y in given.items() if name_of(x) in self.ports}
        assert all(x is y or x in parted for x, y in given.items())
        inner = graph.rewritten(lambda x: parted.get(x, x))
        types = *self.timetable.outputs, *self.timetable.states.values()
        whole = replace(inner, inputs=(*given.values(),), updated=graph.updated)
        return Reading(whole, [dtype for _, dtype in types])


def _timetable(offline: Offline, inputs: Mapping[str, InputKind]) -> Timetable:
    """Inputs and outputs in 16 bits keep that type, though the graph has f32 for them."""
    streamer = offline.streamer
    graph = offline.call(1, room := max(streamer.first_pulses, _LEAST_ROOM))
    tracks, stride = streamer.tracks, streamer.stride
    outputs = [
        ((*map(int, with_axis(y.shape, track.axis, 0)),), offline.dtypes[name])
        for (name, track), y in zip(tracks.items(), graph.outputs, strict=False)
    ]
    dtypes = {key: kind.dtype for name, kind in inputs.items() for key in (name, last(name))}
    states = {
        name_of(x): ((*map(int, x.shape),), dtypes.get(name_of(x), x.dtype))
        for x in graph.inputs[len(tracks) - len(graph.outputs) :]
    }
    counts = [(track.known[::stride], track.rate, track.delay) for track in tracks.values()]
    is_exact = np.all([n == np.arange(len(n)) * rate - delay for n, rate, delay in counts], 0)
    steady_from = int(np.flatnonzero(~is_exact).max(initial=0)) + 1 if is_exact[-1] else None
    facts = streamer.rings, streamer.first_inputs, streamer.shortest, streamer.first_pulses, room
    reading = offline.length, offline.guards
    return Timetable(stride, tracks, outputs, states, *facts, steady_from, *reading)
