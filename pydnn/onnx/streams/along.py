"""Streams of an offline model, for chunks of any length.

Frames that do not fill a pulse wait in the state. If they already determine some output, that comes
from a call on them and on filler, whose next state is thrown away.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from pydnn.core.arithmetic import ceil_div
from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments, Unimplemented
from pydnn.core.recent import Recent
from pydnn.core.values import unknown
from pydnn.frontends.onnx.model import Interrupted
from pydnn.graph.node import name_of
from pydnn.graph.streaming import POSITION, NotCausal
from pydnn.graph.streaming.lengths import at
from pydnn.onnx import feeds
from pydnn.onnx.feedback import opened_along
from pydnn.onnx.runnable import Runnable
from pydnn.onnx.streams.calls import Wiring
from pydnn.onnx.streams.kinds import Advance, StreamKind
from pydnn.onnx.streams.offline import last
from pydnn.onnx.streams.pulsed import ROOM, Pulsed
from pydnn.onnx.streams.states import State

_PULSES = name_of(POSITION)
_MOST_SHAPES = 64


def _waiting(name: str) -> str:
    return f"waiting {name}"


def _part(x: Array, axis: int, start: int, stop: int | None = None) -> Array:
    return x[(*[slice(None)] * axis, slice(start, stop))]


class Along(StreamKind):
    def __init__(
        self, model: Runnable, feedback: Mapping[str, str], axes: Mapping[str, int]
    ) -> None:
        super().__init__(model, feedback)
        interface, self._axes, self._deciding = model.interface, axes, list[str]()
        used = [x for x in model.ports.values() if x in interface.inputs or x.name in self.fed]
        self._whole = model.opened.part(used)
        self._ports = {x.name: opened_along(x, axes) for x in used}
        for port in (port for port in used if port.dtype is None):
            raise Unimplemented(f"{port.name}: `along` takes only tensors, got {port.type}")
        self._sides = [name for name in self._ports if name not in (*axes, *self.fed)]
        self._pulsed = Recent[Hashable, Pulsed](_MOST_SHAPES)
        self._some = self._for_likely_shapes()

    def _for_likely_shapes(self) -> Pulsed | None:
        """So that a model is refused at once. Where 1 does not fit for what the file leaves open,
        that has to wait for the first call."""
        given = {
            name: np.ones([n if isinstance(n, int) else 1 for n in shape or ()], dtype)
            for name, dtype, shape, _ in self._ports.values()
        }
        open_sizes = [
            n
            for name, _, shape, _ in self._ports.values()
            for axis, n in enumerate((None, None) if shape is None else shape)
            if not isinstance(n, int) and (shape is None or axis != self._axes.get(name))
        ]
        try:
            return self._for(given)
        except NotCausal:
            raise
        except InvalidArguments:
            if open_sizes or self._deciding:
                return None
            raise

    def _for(self, given: Mapping[str, Array]) -> Pulsed:
        while True:
            deciding = self._deciding
            key = tuple(
                x.tobytes()
                if name in deciding
                else [*x.shape[:a], None, *x.shape[a + 1 :]].__repr__()
                for name, x in given.items()
                for a in [self._axes.get(name, x.ndim)]
            )
            if pulsed := self._pulsed.get(key):
                return pulsed
            try:
                form = deciding, self._axes, self.feedback
                self._pulsed[key] = self._some = Pulsed(self._whole, self.model.tools, given, *form)
            except Interrupted as stop:
                if not stop.inputs or {*stop.inputs} - {*self._sides}:
                    cause = (
                        stop.unsupported or "data decides a shape there, or it draws random numbers"
                    )
                    raise Unimplemented(
                        f"{stop.op.label}: pydnn cannot stream it: {cause}"
                    ) from None
                self._deciding = [*deciding, *stop.inputs]

    @property
    def outputs(self) -> Sequence[str]:
        return [*self._any().timetable.tracks]

    def _any(self) -> Pulsed:
        if self._some is None:
            raise InvalidArguments(
                "the file leaves too much open to tell that before the first call"
            )
        return self._some

    def _of(self, state: State) -> Pulsed:
        """For a stream that has begun."""
        sources = {
            x: _waiting(x) if x in self._axes else x if x in self.fed else last(x)
            for x in self._ports
        }
        if missing := [name for name in sources.values() if name not in state]:
            raise InvalidArguments(f"state: missing {', '.join(missing)}")
        return self._for(self._checked({name: state[source] for name, source in sources.items()}))

    def delay(self, state: State) -> dict[str, int]:
        table = (self._of(state) if _PULSES in state else self._any()).timetable
        return {
            name: max((len(track.known) - 1) // table.stride * track.rate - int(track.known[-1]), 0)
            for name, track in table.tracks.items()
        }

    def placed(self, state: State) -> Collection[str]:
        return sorted(state.keys() - map(_waiting, self._axes))

    def is_steady(self, state: State) -> bool:
        if _PULSES not in state or any(state[_waiting(x)].shape[a] for x, a in self._axes.items()):
            return False
        least = self._of(state).timetable.steady_from
        return least is not None and bool(state[_PULSES] >= least)

    def changed(self, state: State, given: Mapping[str, Any], role: str) -> State:
        if role == "initial" or _PULSES not in {*state, *given}:
            return super().changed(state, given, role)
        state = state | {name: np.array(x, order="C") for name, x in given.items()}
        table = self._of(state).timetable
        for name in state.keys() - {*table.states, *map(_waiting, self._axes)}:
            raise unknown(role, name, table.states)
        self._check_state(state, self._of(state))
        counts = {state[_waiting(name)].shape[axis] for name, axis in self._axes.items()}
        if not 0 <= state[_PULSES] < 1 << 40 or len(counts) > 1 or max(counts) >= table.stride:
            raise InvalidArguments("state: its counts of frames are not those of any stream")
        return state

    def _check_state(self, state: State, pulsed: Pulsed) -> None:
        for name, (shape, dtype) in pulsed.timetable.states.items():
            if (x := state.get(name)) is None or (x.shape, x.dtype) != (shape, dtype):
                got = "none" if x is None else f"{x.dtype}{list(x.shape)}"
                raise InvalidArguments(f"state: {name}: expected {dtype}{list(shape)}, got {got}")

    def _checked(self, given: Mapping[str, Any]) -> dict[str, Array]:
        ports = [*self._ports.values()]
        values = [feeds.as_value(port, given[port.name]) for port in ports]
        feeds.check(ports, values)
        arrays = dict(zip(self._ports, values, strict=True))
        for name in (name for name, axis in self._axes.items() if axis >= arrays[name].ndim):
            raise InvalidArguments(
                f"{name}: there is no axis {self._axes[name]} in {arrays[name].shape}"
            )
        if len({*(lengths := {x: arrays[x].shape[a] for x, a in self._axes.items()}).values()}) > 1:
            raise InvalidArguments(f"inputs: expected one length along time, got {lengths}")
        return arrays

    def advance(self, feed: Mapping[str, Any], state: State) -> Advance:
        self.check_feed(feed)
        for name in feed.keys() - self._ports.keys():
            raise unknown("inputs", name, self._ports)
        old = self._of(state) if _PULSES in state else None
        kept = {x: state[last(x)] for x in self._sides if old and x in old.timetable.first_inputs}
        given = {**kept, **feed, **{name: state[name] for name in self.fed}}
        if missing := [name for name in self._ports if name not in given]:
            raise InvalidArguments(f"inputs: missing {', '.join(missing)}")
        pulsed = self._for(given := self._checked(given))
        if old is None:
            zeros = {name: np.zeros(*type) for name, type in pulsed.timetable.states.items()}
            state = (
                zeros
                | state
                | {_waiting(x): _part(given[x], a, 0, 0) for x, a in self._axes.items()}
            )
        elif pulsed is not old:
            raise InvalidArguments(
                "inputs: only their length may change within a stream, and no value that decides a "
                "shape; call flush() or reset() first"
            )
        given |= kept
        step = self._advanced(
            pulsed, given, state | {last(x): given[x].copy() for x in self._sides}
        )
        table, name = pulsed.timetable, next(iter(self._axes))
        pulses, rest = divmod(given[name].shape[self._axes[name]], table.stride)
        if rest or not pulses or (table.rings and pulses > ROOM) or not self.is_steady(step.state):
            return step
        if (native := pulsed.going.native(pulsed.values(given, state))) is None:
            return step
        inputs = [*(x if x in feed else last(x) for x in pulsed.inputs), *table.states]
        wiring = Wiring(
            native, inputs, [*[None] * len(table.tracks), *table.states], pulsed.deciding
        )
        return step._replace(wiring=wiring, rings=table.rings)

    def flush(self, state: State) -> list[Array]:
        if _PULSES not in state:
            return [np.empty(*type) for type in self._any().timetable.outputs]
        given = {name: state[last(name)] for name in self._sides}
        given |= {
            name: _part(state[_waiting(name)], axis, 0, 0) for name, axis in self._axes.items()
        }
        return self._advanced(self._of(state), given, state, is_ending=True).outputs

    def _advanced(
        self, pulsed: Pulsed, given: Mapping[str, Array], state: State, is_ending: bool = False
    ) -> Advance:
        table, axes, first = pulsed.timetable, self._axes, int(state[_PULSES])
        frames = {x: np.concatenate([state[_waiting(x)], given[x]], a) for x, a in axes.items()}
        name, axis = next(iter(axes.items()))
        before, after = (
            first * table.stride + x.shape[axis] for x in (state[_waiting(name)], frames[name])
        )
        whole, starts, stops = (
            after // table.stride - first,
            table.known(before),
            table.known(after),
        )
        tracks = [*table.tracks.values()]
        if is_ending and after:
            pulsed = pulsed.ending_after(after)
            lengths = (at(track.length, after) for track in pulsed.timetable.tracks.values())
            stops = [*map(max, starts, lengths)]
        needs = (
            ceil_div(b + x.delay, x.rate)
            for x, a, b in zip(tracks, starts, stops, strict=True)
            if b > a
        )
        pulses = max(max(needs, default=0) - first, whole)
        if pulses > ROOM:
            state = state | {name: state[name].copy() for name in table.rings}
        rest = {x: _part(frames[x], a, whole * table.stride) for x, a in axes.items()}
        parts, state = _taken(pulsed, {**given, **frames}, state, whole, None)
        if pulses > whole:
            filled = {
                x: _filled(rest[x], a, (pulses - whole) * table.stride) for x, a in axes.items()
            }
            rings = table.rings if pulses > ROOM else ()
            passing = state | {name: state[name].copy() for name in rings}
            end = np.array(after, np.int64) if is_ending else None
            parts += _taken(pulsed, {**given, **filled}, passing, pulses - whole, end)[0]
        outputs = []
        for index, (track, start, stop) in enumerate(zip(tracks, starts, stops, strict=True)):
            y = np.concatenate(
                [np.empty(*table.outputs[index]), *(x[index] for x in parts)], track.axis
            )
            skipped = first * track.rate - track.delay
            outputs.append(
                np.ascontiguousarray(_part(y, track.axis, start - skipped, stop - skipped))
            )
        return Advance(outputs, state | {_waiting(name): x.copy() for name, x in rest.items()})


def _filled(x: Array, axis: int, count: int) -> Array:
    filled = np.zeros((*x.shape[:axis], count, *x.shape[axis + 1 :]), x.dtype)
    _part(filled, axis, 0, x.shape[axis])[...] = x
    return filled


def _taken(
    pulsed: Pulsed, given: Mapping[str, Array], state: State, pulses: int, end: Array | None
) -> tuple[list[Sequence[Array]], State]:
    """The outputs of each native call for the first pulses of the input, and the state after."""
    table, parts = pulsed.timetable, list[Sequence[Array]]()
    count, most = len(table.tracks), ROOM if table.rings else max(pulses, 1)
    for start in range(0, pulses, most):
        cut = start * table.stride, min(start + most, pulses) * table.stride
        chunk = {name: _part(given[name], axis, *cut) for name, axis in pulsed.axes.items()}
        values = pulsed.values({**given, **chunk}, state)
        results = pulsed.going(values) if end is None else pulsed.ending([*values, end])
        parts.append(results[:count])
        state = state | dict(zip(table.states, results[count:], strict=True))
    return parts, state
