"""Chunks of any length, on programs that take whole pulses.

Frames that do not fill a pulse wait in the state. If they already determine some output, that comes
from a call on them and on filler, whose next state is thrown away.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from pydnn.core.arithmetic import ceil_div
from pydnn.core.dtypes import Array
from pydnn.graph.node import name_of
from pydnn.graph.streaming import POSITION
from pydnn.graph.streaming.lengths import at
from pydnn.onnx.streams.pulsed import Pulsed
from pydnn.onnx.streams.states import State

PULSES = name_of(POSITION)


def waiting(name: str) -> str:
    """The state that holds an input's frames beyond the last whole pulse."""
    return f"waiting {name}"


def part(x: Array, axis: int, start: int, stop: int | None = None) -> Array:
    return x[(*[slice(None)] * axis, slice(start, stop))]


def taken(
    pulsed: Pulsed, given: Mapping[str, Array], state: State, is_ending: bool = False
) -> tuple[list[Array], State]:
    """All output that a chunk newly determines, and the state after it. The old one stays valid."""
    table, axes, done = pulsed.timetable, pulsed.axes, int(state[PULSES])
    tracks, (name, axis) = [*table.tracks.values()], next(iter(axes.items()))
    before = done * table.stride + state[waiting(name)].shape[axis]
    after = before + given[name].shape[axis]
    starts, stops = table.known(before), table.known(after)
    if is_ending and after:
        pulsed = pulsed.ending_after(after)
        lengths = (at(track.length, after) for track in pulsed.timetable.tracks.values())
        stops = [*map(max, starts, lengths)]
    spans = [*zip(tracks, starts, stops, strict=True)]
    needs = (ceil_div(stop + x.delay, x.rate) for x, start, stop in spans if stop > start)
    whole = after // table.stride - done
    whole = whole if done + whole >= table.first_pulses else 0
    wanted = max(needs, default=0)
    more = max(wanted, table.first_pulses) - done - whole if wanted > done + whole else 0

    def spared(state: State) -> State:
        """Beyond their room, the calls would overwrite what the rings hold."""
        return state | {x: state[x].copy() for x in table.rings if whole + more > table.room}

    frames = {x: np.concatenate([state[waiting(x)], given[x]], a) for x, a in axes.items()}
    rest = {x: part(frames[x], a, whole * table.stride).copy() for x, a in axes.items()}
    parts, state = _calls(pulsed, {**given, **frames}, spared(state), whole, None)
    if more:
        filled = {x: _filled(rest[x], a, more * table.stride) for x, a in axes.items()}
        end = np.array(after, np.int64) if is_ending else None
        parts += _calls(pulsed, {**given, **filled}, spared(state), more, end)[0]
    outputs = []
    for index, (track, start, stop) in enumerate(spans):
        pieces = np.empty(*table.outputs[index]), *(each[index] for each in parts)
        first = done * track.rate - track.delay
        y = part(np.concatenate(pieces, track.axis), track.axis, start - first, stop - first)
        outputs.append(np.ascontiguousarray(y))
    return outputs, state | {waiting(x): frames for x, frames in rest.items()}


def _filled(x: Array, axis: int, count: int) -> Array:
    filled = np.zeros((*x.shape[:axis], count, *x.shape[axis + 1 :]), x.dtype)
    part(filled, axis, 0, x.shape[axis])[...] = x
    return filled


def _calls(
    pulsed: Pulsed, given: Mapping[str, Array], state: State, pulses: int, end: Array | None
) -> tuple[list[Sequence[Array]], State]:
    """The outputs of each native call for the first pulses of the input, and the state after."""
    table, parts = pulsed.timetable, list[Sequence[Array]]()
    count, most = len(table.tracks), table.room if table.rings else max(pulses, 1)
    for start in range(0, pulses, most):
        cut = start * table.stride, min(start + most, pulses) * table.stride
        chunk = {name: part(given[name], axis, *cut) for name, axis in pulsed.axes.items()}
        values = pulsed.values({**given, **chunk}, state)
        results = pulsed.going(values) if end is None else pulsed.ending([*values, end])
        parts.append(results[:count])
        state = state | dict(zip(table.states, results[count:], strict=True))
    return parts, state
