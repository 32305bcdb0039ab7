"""The kind of stream that is derived from an offline model."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments, Unimplemented
from pydnn.core.recent import Recent
from pydnn.core.values import unknown
from pydnn.frontends.onnx.model import Interrupted
from pydnn.graph.streaming import TIME, NotCausal
from pydnn.onnx import feeds
from pydnn.onnx.feedback import opened_along
from pydnn.onnx.parts import kinds_and_numbers
from pydnn.onnx.runnable import Runnable
from pydnn.onnx.streams.calls import NativeWiring
from pydnn.onnx.streams.chunks import PULSES, part, taken, waiting
from pydnn.onnx.streams.kinds import Advance, StreamKind
from pydnn.onnx.streams.offline import last
from pydnn.onnx.streams.pulsed import Pulsed
from pydnn.onnx.streams.states import State

_MOST_SHAPES = 64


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
        self._some: Pulsed | None = None
        self._try_likely_shapes()

    def _try_likely_shapes(self) -> None:
        """So that a model is refused at once. Where 1 does not fit for a size that the file leaves
        open, or a value decides, that has to wait for the first call."""
        given, is_open = {}, False
        for name, dtype, shape, _ in self._ports.values():
            given[name] = np.ones([n if isinstance(n, int) else 1 for n in shape or ()], dtype)
            sizes = [n for n in shape or () if not isinstance(n, int)]
            is_open |= shape is None or len(sizes) > (name in self._axes)
        try:
            self._for(self._checked(given))
        except InvalidArguments as error:
            if not self._deciding and (isinstance(error, NotCausal) or not is_open):
                raise

    def _for(self, given: Mapping[str, Array]) -> Pulsed:
        deciding, inputs = self._deciding, self._whole.inputs
        kinds, numbers = kinds_and_numbers([*given.values()], [*map(inputs.index, deciding)])
        dims = tuple(
            TIME if self._axes.get(inputs[origin.input]) == origin.index else number
            for origin, number in zip(self._whole.origins(kinds), numbers, strict=True)
        )
        if (pulsed := self._pulsed.get((kinds, dims))) is None:
            try:
                pulsed = Pulsed(
                    self._whole, self.model.tools, self._axes, self.feedback, kinds, dims
                )
            except Interrupted as stop:
                if not stop.inputs or not {*stop.inputs} <= {*self._sides}:
                    cause = stop.unsupported or "it draws random numbers, or data decides a shape"
                    raise Unimplemented(
                        f"{stop.op.label}: pydnn cannot stream it: {cause}"
                    ) from None
                self._deciding = [*deciding, *stop.inputs]
                return self._for(given)
            self._pulsed[kinds, dims] = self._some = pulsed
        return pulsed

    def _of(self, state: State) -> Pulsed:
        """Before a stream has begun, any will do."""
        if PULSES not in state:
            if self._some is None:
                raise InvalidArguments(
                    "the file leaves too much open to tell before the first call"
                )
            return self._some
        sources = {name: name for name in self.fed} | {name: last(name) for name in self._sides}
        sources |= {name: waiting(name) for name in self._axes}
        if missing := [name for name in sources.values() if name not in state]:
            raise InvalidArguments(f"state: missing {', '.join(missing)}")
        return self._for(self._checked({name: state[source] for name, source in sources.items()}))

    def _checked(self, given: Mapping[str, Any]) -> dict[str, Array]:
        if missing := [name for name in self._ports if name not in given]:
            raise InvalidArguments(f"inputs: missing {', '.join(missing)}")
        arrays = {name: feeds.as_value(port, given[name]) for name, port in self._ports.items()}
        feeds.check([*self._ports.values()], [*arrays.values()])
        for name, axis in self._axes.items():
            if axis >= arrays[name].ndim:
                raise InvalidArguments(f"{name}: there is no axis {axis} in {arrays[name].shape}")
        lengths = {name: arrays[name].shape[axis] for name, axis in self._axes.items()}
        if len({*lengths.values()}) > 1:
            raise InvalidArguments(f"inputs: expected one length along time, got {lengths}")
        return arrays

    def _waiting_frames(self, state: State) -> int:
        name, axis = next(iter(self._axes.items()))
        return state[waiting(name)].shape[axis]

    @property
    def outputs(self) -> Sequence[str]:
        return [*self._of({}).timetable.tracks]

    def delay(self, state: State) -> dict[str, int]:
        table = self._of(state).timetable
        return {
            name: max((len(track.known) - 1) // table.stride * track.rate - int(track.known[-1]), 0)
            for name, track in table.tracks.items()
        }

    def placed(self, state: State) -> Collection[str]:
        return self._of(state).timetable.states if PULSES in state else ()

    def is_steady(self, state: State) -> bool:
        if PULSES not in state or self._waiting_frames(state):
            return False
        least = self._of(state).timetable.steady_from
        return least is not None and bool(state[PULSES] >= least)

    def changed(self, state: State, given: Mapping[str, Any], role: str) -> State:
        if role == "initial" or PULSES not in {*state, *given}:
            return super().changed(state, given, role)
        state = state | {name: np.array(x, order="C") for name, x in given.items()}
        table = self._of(state).timetable
        for name in state.keys() - {
            *table.states,
            *map(waiting, self._axes),
            *map(last, self._sides),
        }:
            raise unknown(role, name, table.states)
        for name, (shape, dtype) in table.states.items():
            if (x := state.get(name)) is None or (x.shape, x.dtype) != (shape, dtype):
                got = "none" if x is None else f"{x.dtype}{list(x.shape)}"
                raise InvalidArguments(f"state: {name}: expected {dtype}{list(shape)}, got {got}")
        most = table.stride * (1 if state[PULSES] else table.first_pulses)
        if not 0 <= state[PULSES] < 1 << 40 or self._waiting_frames(state) >= most:
            raise InvalidArguments("state: its counts of frames are not those of any stream")
        return state

    def advance(self, feed: Mapping[str, Any], state: State) -> Advance:
        self.check_feed(feed)
        for name in feed.keys() - self._ports.keys():
            raise unknown("inputs", name, self._ports)
        old = self._of(state) if PULSES in state else None
        kept = {x: state[last(x)] for x in self._sides if old and x in old.timetable.first_inputs}
        given = self._checked({**kept, **feed, **{name: state[name] for name in self.fed}})
        pulsed = self._for(given)
        if old is None:
            zeros = {name: np.zeros(*type) for name, type in pulsed.timetable.states.items()}
            nothing = {waiting(x): part(given[x], axis, 0, 0) for x, axis in self._axes.items()}
            state = zeros | state | nothing
        elif pulsed.form != old.form:
            raise InvalidArguments(
                "inputs: only their length may change within a stream, and no value that decides a "
                "shape; call flush() or reset() first"
            )
        given |= kept
        outputs, state = taken(
            pulsed, given, state | {last(x): given[x].copy() for x in self._sides}
        )
        return Advance(
            outputs, state, self._wiring(pulsed, feed, given, state), pulsed.timetable.rings
        )

    def _wiring(
        self, pulsed: Pulsed, feed: Mapping[str, Any], given: Mapping[str, Array], state: State
    ) -> NativeWiring | None:
        table, (name, axis) = pulsed.timetable, next(iter(self._axes.items()))
        pulses, rest = divmod(given[name].shape[axis], table.stride)
        if rest or not pulses or (table.rings and pulses > table.room) or not self.is_steady(state):
            return None
        if (native := pulsed.going.native(pulsed.values(given, state))) is None:
            return None
        inputs = [*(x if x in feed else last(x) for x in pulsed.inputs), *table.states]
        return NativeWiring(
            native, inputs, [*[None] * len(table.tracks), *table.states], pulsed.deciding
        )

    def flush(self, state: State) -> list[Array]:
        pulsed = self._of(state)
        if PULSES not in state:
            return [np.empty(*type) for type in pulsed.timetable.outputs]
        given = {name: state[last(name)] for name in self._sides}
        given |= {name: part(state[waiting(name)], axis, 0, 0) for name, axis in self._axes.items()}
        return taken(pulsed, given, state, is_ending=True)[0]
