"""An offline model at one shape of its other axes, as programs that take whole pulses."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import pydnn.graph as G
from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments
from pydnn.core.sizes import Dim, Size
from pydnn.frontends.onnx.model import Port
from pydnn.graph.node import name_of, with_axis
from pydnn.graph.streaming import END, TIME, Track
from pydnn.onnx.compiled import Compiled
from pydnn.onnx.parts import Kinds, Subgraph, kinds_and_numbers
from pydnn.onnx.staging import Tools
from pydnn.onnx.streams.offline import Offline, holds, last

if TYPE_CHECKING:
    from pydnn.frontends.onnx.reader import Reading

ROOM = 32
"""The pulses that one native call may take, if there are rings."""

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
    steady_from: int | None
    """From so many pulses on, if ever, a call's outputs are just what its input determines."""
    length: int
    guards: Sequence[Size]
    """The example at which the model was read, and where that reading holds."""

    def known(self, frames: int) -> list[int]:
        """The frames of each output that so many of input determine."""
        counts = []
        for track in self.tracks.values():
            beyond = max(-((len(track.known) - 1 - frames) // self.stride), 0)
            counts.append(int(track.known[frames - beyond * self.stride]) + beyond * track.rate)
        return counts


class Pulsed:
    """`given` is a feed for the whole model, with any length along the `axes`."""

    def __init__(
        self,
        whole: Subgraph,
        tools: Tools,
        given: Mapping[str, Array],
        deciding: Sequence[str],
        axes: Mapping[str, int],
        feedback: Mapping[str, str],
        like: int = 0,
    ) -> None:
        arrays = [
            np.empty(with_sizes(x.shape, axes.get(name)), x.dtype) if name in axes else x
            for name, x in given.items()
        ]
        kinds, numbers = kinds_and_numbers(arrays, [*map(whole.inputs.index, deciding)])
        origins = whole.origins(kinds)
        dims = tuple(
            TIME if origin.is_axis and axes.get(whole.inputs[origin.input]) == origin.index else n
            for origin, n in zip(origins, numbers, strict=True)
        )
        fixed = {name: given[name].copy() for name in deciding}
        self._variant = functools.cache(
            functools.partial(
                Pulsed,
                whole,
                tools,
                {k: x.copy() for k, x in zip(given, arrays, strict=True)},
                deciding,
                axes,
                feedback,
            )
        )

        @functools.cache
        def offline() -> Offline:
            read = functools.partial(whole.reading, kinds, dims)
            return Offline(read, whole.body().outputs, feedback, like)

        def graph(pulses: Dim, is_ending: bool) -> G.Graph:
            constants = {name: G.constant(x) for name, x in fixed.items()}
            return offline().call(pulses, ROOM, is_ending, constants)

        name = "along", whole.name, kinds, dims, tuple(sorted(feedback.items())), like
        if (timetable := tools.store.read(name)) is None:
            types = {name: x.dtype for name, x in given.items()}
            tools.store.write(timetable := _timetable(offline(), graph(1, False), types), name)
        self.timetable: Timetable = timetable
        self.axes, self.deciding = axes, deciding
        self.inputs = tuple(x for x in given if x not in {*feedback.values(), *deciding})
        """Those of the model's own that its programs take."""
        dtypes = [dtype for _, dtype in (*timetable.outputs, *timetable.states.values())]

        def compiled(is_ending: bool) -> Compiled:
            names = (*self.inputs, *timetable.states, *[name_of(END)] * is_ending)
            ports = {
                x: Port(x, None, (*[None] * axis, "pulses", *[None] * (given[x].ndim - axis)), "")
                for x, axis in axes.items()
            }
            build = functools.partial(graph, is_ending=is_ending)
            part = _PulsedPart(
                (name, is_ending), names, whole.body, ports, False, axes, build, dtypes
            )
            return Compiled(part, tools.engines, tools.store)

        self.going, self.ending = compiled(False), compiled(True)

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
        values, stride = [], self.timetable.stride
        for name in self.inputs:
            x, axis = given[name], self.axes.get(name)
            if axis is not None:
                x = x.reshape(
                    *x.shape[:axis], x.shape[axis] // stride, stride, *x.shape[axis + 1 :]
                )
            values.append(x)
        return [*values, *map(state.__getitem__, self.timetable.states)]


def with_sizes(shape: tuple[int, ...], axis: int | None) -> tuple[int, ...]:
    return tuple(0 if each == axis else size for each, size in enumerate(shape))


@dataclass(frozen=True)
class _PulsedPart(Subgraph):
    axes: Mapping[str, int] = field(default_factory=dict)
    build: Callable[[Dim], G.Graph] | None = None
    dtypes: Sequence[np.dtype[Any]] = ()

    def reading(self, kinds: Kinds, dims: Sequence[Dim]) -> "Reading":
        from pydnn.frontends.onnx.reader import Reading

        rest = iter(dims)
        shapes = {
            name: tuple(next(rest) for _ in range(kind.numbers))
            for name, kind in zip(self.inputs, kinds, strict=True)
        }
        assert self.build
        graph = self.build(next(shapes[name][axis] for name, axis in self.axes.items()))
        given = {x: G.parameter(name_of(x), shapes[name_of(x)], x.dtype) for x in graph.inputs}
        parted = {x: G.reshape(y, x.shape) for x, y in given.items() if name_of(x) in self.axes}
        assert all(x is y or x in parted for x, y in given.items())
        graph = replace(graph.rewritten(lambda x: parted.get(x, x)), updated=graph.updated)
        return Reading(replace(graph, inputs=(*given.values(),)), [*self.dtypes])


def _timetable(offline: Offline, graph: G.Graph, inputs: Mapping[str, np.dtype[Any]]) -> Timetable:
    """Inputs and outputs in 16 bits keep that type, though the graph has f32 for them."""
    streamer = offline.streamer
    tracks, stride = streamer.tracks, streamer.stride
    outputs = [
        ((*map(int, with_axis(y.shape, track.axis, 0)),), offline.dtypes[name])
        for (name, track), y in zip(tracks.items(), graph.outputs, strict=False)
    ]
    dtypes = {**inputs, **{last(name): dtype for name, dtype in inputs.items()}}
    states = {
        name_of(x): ((*map(int, x.shape),), dtypes.get(name_of(x), x.dtype))
        for x in graph.inputs[len(tracks) - len(graph.outputs) :]
    }
    is_exact = np.logical_and.reduce(
        [
            known == np.arange(len(known)) * track.rate - track.delay
            for track in tracks.values()
            for known in [track.known[::stride]]
        ]
    )
    steady_from = int(np.flatnonzero(~is_exact).max(initial=0)) + 1 if is_exact[-1] else None
    facts = streamer.rings, streamer.first_inputs, streamer.shortest, steady_from
    return Timetable(stride, tracks, outputs, states, *facts, offline.length, offline.guards)
