"""Values that run along time, and the states that hold their past.

A call that comes after p pulses reads a signal at a *lag*: from frame rate · p − lag on. It takes
the frames of its own pulses, and perhaps some *extra* ones.
"""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.core.sizes import Dim
from pydnn.graph.node import S64, Node, Operand, Shape, parameter, reshape, with_axis
from pydnn.graph.operators.elementwise import minimum, remainder, where
from pydnn.graph.operators.leaves import iota, size_value
from pydnn.graph.operators.moves import concat, gather, scatter
from pydnn.graph.operators.views import along, narrow, transpose
from pydnn.graph.streaming import lengths

POSITION = parameter("pulses", (), S64)
"""The state that counts them."""
END = parameter("frames in all", (), S64)
"""An input of the calls that end a stream."""
AT_ANY_TIME = -(1 << 40)
"""The delay of what depends on no input."""

_LEAST_RING, _SPARSE = 16, 4
_FAR = 1 << 20

Reader = Callable[[int, int], Node]
"""From a lag and a number of extra frames."""


@dataclass(frozen=True)
class Signal:
    axis: int
    rate: int
    """Frames for each pulse."""
    delay: int
    """The least lag, less the extra frames, at which it can be read."""
    length: Dim
    known: Array
    """How many of its frames the first 0, 1, … frames of input determine."""
    read: Reader
    outer: int = 1
    """So many whole sequences follow each other along the axis, as where a batch is flattened."""
    wait: int = 0
    """Its frames hold only once so many pulses have come."""
    is_zero_before: bool = False
    """Whether the filler before its first frame is 0."""


@dataclass
class Survey:
    """What one derivation finds out for the next."""

    reads: dict[str, set[tuple[int, int]]] = field(default_factory=dict)
    """For each history: how far back it is read, and with how many extra frames."""
    horizon: int = 2
    """From so many pulses on, every signal is past its beginning."""
    first_pulses: int = 1
    """The first call must take at least so many."""


class _Past(NamedTuple):
    depth: int
    is_ring: bool


class Pulses:
    """One call. It takes at most `room` pulses, if it has rings. The first can be made to take
    `lead` frames."""

    def __init__(
        self, stride: int, count: Dim, room: int, is_ending: bool, survey: Survey, lead: float
    ) -> None:
        self._lead = lead
        self.stride, self.count, self._room, self.is_ending = stride, count, room, is_ending
        self._survey, self.found = survey, Survey()
        self.times = np.arange(survey.horizon * stride + 1)
        self.states = {POSITION: POSITION + size_value(count)}
        """The next value of each."""
        self.rings, self.starts = set[Node](), set[Node]()
        """The states that are written in place, and the nodes that read a first value."""
        self._names = Counter[str]()

    def name(self, label: str, role: str) -> str:
        self._names[name := f"{role} of {label}"] += 1
        return name if self._names[name] == 1 else f"{name}, {self._names[name]}"

    def frames(self, signal: Signal, extra: int = 0) -> Dim:
        return signal.rate * self.count + extra

    def indices(self, signal: Signal, lag: int, extra: int = 0) -> Node:
        return iota(self.frames(signal, extra)) + (POSITION * signal.rate - lag)

    def slack(self, signal: Signal) -> int:
        """The least lag at which every frame that is read is sure to exist."""
        return signal.rate * _FAR - lengths.at(signal.length, _FAR * self.stride)

    def earliest(self, signal: Signal) -> int:
        """The least lag at which a reader misses no frame, and gets none too soon."""
        return max(signal.delay, signal.rate * (signal.wait - 1), 0)

    def noted(self, signal: Signal) -> Signal:
        """With no more frames known than it has."""
        delay = abs(signal.delay) if signal.delay > AT_ANY_TIME // _FAR else 0
        pulses = (delay + abs(self.slack(signal))) // signal.rate + signal.wait + 3
        self.found.horizon = max(self.found.horizon, pulses)
        known = np.clip(signal.known, 0, lengths.at_each(signal.length, self.times))
        return replace(signal, known=known, read=functools.cache(signal.read))

    def waited(self, pulses: int) -> int:
        """Nothing need wait for what the first call brings."""
        if pulses * self.stride > self._lead:
            return pulses
        self.found.first_pulses = max(self.found.first_pulses, pulses)
        return 0

    def carried(self, name: str, first: Node, wait: int = 0) -> tuple[Node, Node]:
        """A new state, and its value: `first`, until a call has come after `wait` pulses."""
        state = parameter(name, *first.type)
        if first.number == 0:
            return state, state
        self.starts.add(value := where(max(wait, 1) > POSITION, first, state))
        return state, value

    def held(self, name: str, signal: Signal, lag: int, count: int, stop: Node | None) -> Node:
        """The latest `count` frames, of those before the index `stop`."""
        recent, axis, frames = signal.read(lag + count, count), signal.axis, self.frames(signal)
        state = parameter(name, with_axis(recent.shape, axis, count), recent.dtype)
        if stop is None:
            self.states[state] = narrow(recent, axis, frames, count)
        else:
            start = stop - (POSITION * signal.rate - lag)
            latest = gather(recent, iota(count) + minimum(start, size_value(frames)), axis)
            self.states[state] = where(start < 0, state, latest)
        return self.states[state]

    def bordered(
        self, signal: Signal, before: int, head: Operand, tail: Operand | None, length: Dim
    ) -> Signal:
        """Between `head` and `tail`, which are numbers or frames. Without a tail, only filler
        follows. Nothing is stored: each reader finds the borders by the frames' indices."""
        axis, is_zero = signal.axis, not isinstance(head, Node) and head == 0

        def read(lag: int, extra: int) -> Node:
            x = signal.read(lag := lag + before, extra)

            def laid(border: Operand, places: Node, is_inside: Node) -> Node:
                frames = gather(border, places, axis) if isinstance(border, Node) else border
                return where(along(is_inside, axis, x.ndim), x, frames)

            indices = self.indices(signal, lag, extra)
            if lag > 0 and not (is_zero and signal.is_zero_before):
                x = laid(head, indices + before, indices >= 0)
            if self.is_ending:
                beyond = indices - lengths.as_node(signal.length, END)
                x = laid(0 if tail is None else tail, beyond, beyond < 0)
            return x

        delay = signal.delay if tail is None else max(signal.delay, self.slack(signal))
        known = signal.known + before
        return Signal(
            axis, signal.rate, delay - before, length, known, read, 1, signal.wait, is_zero
        )

    def stored(self, label: str, new: Node, like: Signal) -> Signal:
        """The signal whose frames at the lag `like.delay` are `new`. Its past is a state."""
        name, axis = self.name(label, "history"), like.axis
        apart = *new.shape[:axis], like.outer, self.frames(like), *new.shape[axis + 1 :]
        frames = reshape(new, apart)

        def read(lag: int, extra: int) -> Node:
            back, count = lag - like.delay, self.frames(like, extra)
            assert back >= extra
            if back > 0:
                self.found.reads.setdefault(name, set()).add((back, extra))
                depth, is_ring = self._history(name, like.rate, back)
                past = self._from_ring if is_ring else self._from_shifted
                part = past(name, frames, like, depth, back, count)
            else:
                part = narrow(frames, axis + 1, -back, count)
            return reshape(part, with_axis(new.shape, axis, like.outer * count))

        return replace(like, read=read, wait=0, is_zero_before=like.delay == 0)

    def _history(self, name: str, rate: int, back: int) -> _Past:
        """One of which a pulse reads only a small part is not worth shifting."""
        reads = self._survey.reads.get(name, {(back, back)})
        depth, taken = max(back for back, _ in reads), sum(rate + extra for _, extra in reads)
        return _Past(depth, depth >= max(_LEAST_RING, _SPARSE * taken))

    def _from_shifted(
        self, name: str, frames: Node, like: Signal, depth: int, back: int, count: Dim
    ) -> Node:
        """The state has its channels last, as the results of convolutions do."""
        axis = like.axis + 1
        order = 0, *range(axis, frames.ndim), *range(1, axis)
        new = transpose(frames, order)
        state = parameter(name, with_axis(new.shape, 1, depth), new.dtype)
        both = concat([state, new], 1)
        self.states[state] = narrow(both, 1, new.shape[1], depth)
        return _restored(narrow(both, 1, depth - back, count), order)

    def _from_ring(
        self, name: str, frames: Node, like: Signal, depth: int, back: int, count: Dim
    ) -> Node:
        """It has room for a call's frames beside the past. So until `POSITION` moves on, writing
        them has changed nothing."""
        axis, size = like.axis + 1, depth + like.rate * self._room
        order = *range(axis, frames.ndim), *range(axis)
        new = transpose(frames, order)
        self.rings.add(state := parameter(name, with_axis(new.shape, 0, size), new.dtype))

        def places(first: int, count: Dim) -> Node:
            return remainder(iota(count) + (POSITION * like.rate + first), size_value(size))

        self.states[state] = scatter(state, places(0, new.shape[0]), new)
        return _restored(gather(self.states[state], places(size - back, count), 0), order)


def _restored(x: Node, order: Shape) -> Node:
    return transpose(x, map(order.index, range(x.ndim)))
