"""One stream.

A call first tries the way that the last one took. Only one that is unlike all before it goes
through its kind's checks, and that teaches the kind a new quick call.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.core.values import mapping
from pydnn.onnx.streams.calls import QuickCall
from pydnn.onnx.streams.kinds import Advance, StreamKind
from pydnn.onnx.streams.outputs import delivered
from pydnn.onnx.streams.states import Side, State, StateLayout, types_of

_NO_SIDE = Side((), 0, 0, 0)


class Stream:
    """From `InferenceSession.stream`. It holds only its state, and serves one thread at a time."""

    def __init__(self, kind: StreamKind, initial: Mapping[str, Any]) -> None:
        self._kind, given = kind, kind.changed({}, mapping("initial", initial), "initial")
        self._initial = {x: given[x] if x in given else kind.default(x) for x in kind.fed}
        self._loose: State = self._initial
        """The states that lie on no side. Only rings among them are ever written."""
        self._layout: StateLayout | None = None
        self._ready: StateLayout | None = None
        """The same, while the stream can take quick calls."""
        self._now = self._next = _NO_SIDE
        self._room: tuple[QuickCall | None, list[Array] | None] = None, None

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
        *,
        out: Sequence[Array] | None = None,
    ) -> list[Array]:
        """As a session's, without the inputs and outputs that are fed back.

        With `out`, it gives views of the beginnings of those arrays.
        """
        call, outputs = self._kind.last, None
        if call and call.layout is self._ready:
            if out is None:
                outputs = call.attempt(input_feed, self._now.arrays, None)
            else:
                outputs = self._into_room(call, input_feed)
        if outputs is None and (call := self._quick_call(input_feed)):
            outputs = call.attempt(input_feed, self._now.arrays, None)
        if outputs is None:
            step = self._advanced(input_feed)
            outputs = delivered(self._kind, step.outputs, output_names, out)
            self._assign(step.state)
            return outputs
        if output_names or out is not None:
            outputs = delivered(self._kind, outputs, output_names, out)
        self._now, self._next = self._next, self._now
        return outputs

    def flush(self) -> list[Array]:
        """For a stream with `along`: the frames that the end of the input determines. It then
        begins anew."""
        outputs = self._kind.flush(self._state())
        self.reset()
        return outputs

    def reset(self) -> None:
        self._assign(self._initial)

    @property
    def feedback(self) -> dict[str, str]:
        """From each output that is fed back to the input that takes it."""
        return dict(self._kind.feedback)

    @property
    def delay(self) -> dict[str, int]:
        """By how many of its own frames each output lags behind the input."""
        return self._kind.delay(self._state())

    @property
    def state(self) -> dict[str, Array]:
        """Copies, by name. Setting it changes those that are named."""
        return {name: x.copy() for name, x in self._state().items()}

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        self._assign(self._kind.changed(self._state(), mapping("state", state), "state"))

    def __copy__(self) -> Self:
        twin = type(self)(self._kind, self._initial)
        twin._loose = copy.deepcopy(self._state())
        return twin

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    def _state(self) -> State:
        names = self._layout.names if self._layout else ()
        return dict(zip(names, self._now.arrays, strict=False)) | self._loose

    def _assign(self, state: State) -> None:
        """In place, if it fits."""
        layout, self._ready = self._layout, None
        if layout and types_of(state, self._kind.placed(state)) == layout.types:
            for name, x in zip(layout.names, self._now.arrays, strict=False):
                if not np.may_share_memory(x, state[name]):
                    x[...] = state[name]
            self._loose = {name: x for name, x in state.items() if name not in layout.sizes}
        else:
            self._layout, self._loose, self._now, self._next = None, state, _NO_SIDE, _NO_SIDE

    def _settled(self) -> StateLayout | None:
        """Make it ready for quick calls, if it can be."""
        kind = self._kind
        if self._ready is None and kind.is_steady(state := self._state()):
            if self._layout is None and (layout := kind.layout_of(state)):
                self._layout, (self._now, self._next) = layout, layout.sides()
                self._assign(state)
            self._ready = self._layout
        return self._ready

    def _quick_call(self, feed: Any) -> QuickCall | None:
        if call := self._kind.recall(self._settled(), feed):
            self._kind.last = call
        return call

    def _into_room(self, call: QuickCall, feed: Any) -> list[Array] | None:
        """Results for `out` pass through room of the stream's own, as it may overlap the feed."""
        owner, room = self._room
        self._room = call, call.attempt(feed, self._now.arrays, room if owner is call else None)
        return self._room[1]

    def _advanced(self, feed: Mapping[str, Any]) -> Advance:
        step = self._kind.advance(feed, state := self._state())
        self._kind.learn(feed, step, state)
        return step
