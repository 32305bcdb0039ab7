"""One stream, and many in one call.

A call first tries the way that the last one took. Only one that is unlike all before it goes
through its kind's checks, and that teaches the kind a new quick call.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.core.errors import Error, InvalidArguments
from pydnn.core.values import sequence, unknown
from pydnn.onnx import feeds
from pydnn.onnx.runnable import Runnable
from pydnn.onnx.streams.calls import QuickCall
from pydnn.onnx.streams.kinds import Advance, StreamKind
from pydnn.onnx.streams.states import Side, State, StateLayout, types_of

_NO_SIDE = Side((), 0, 0, 0)


class Stream:
    """From `InferenceSession.stream`. It holds only its state, and serves one thread at a time."""

    __slots__ = (
        "__weakref__",
        "_initial",
        "_kind",
        "_layout",
        "_loose",
        "_next",
        "_now",
        "_ready",
        "_room",
    )

    def __init__(self, kind: StreamKind, initial: Mapping[str, Any]) -> None:
        self._kind, given = kind, kind.changed({}, _mapping("initial", initial), "initial")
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
            outputs = _delivered(self._kind, step.outputs, output_names, out)
            self._assign(step.state)
            return outputs
        if output_names or out is not None:
            outputs = _delivered(self._kind, outputs, output_names, out)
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
        self._assign(self._kind.changed(self._state(), _mapping("state", state), "state"))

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


def run_streams(
    model: Runnable,
    streams: Sequence[Stream],
    names: Sequence[str] | None,
    feed: Mapping[str, Any],
    out: Sequence[Array] | None,
) -> list[Array]:
    if type(streams) is list and len(streams) == 1 and type(stream := streams[0]) is Stream:
        kind, call = stream._kind, stream._kind.last
        is_quick = call and call.layout is stream._ready and kind.model is model and out is None
        if call and is_quick and (outputs := call.attempt_row(feed, stream._now.arrays, None)):
            outputs = _delivered(kind, outputs, names, None) if names else outputs
            stream._now, stream._next = stream._next, stream._now
            return outputs
    streams = _checked_streams(model, streams)
    kind, count, rows = streams[0]._kind, len(streams), feed
    if not (
        (call := kind.last) and call.layout is streams[0]._ready and call.takes_rows(feed, count)
    ):
        call = _shared_call(streams, rows := _checked_rows(kind, feed, count))
    layouts = [stream._ready or stream._settled() for stream in streams]
    if call and layouts.count(call.layout) == count:
        outputs, views = _room_for(kind, call, rows, count, names, out)
        if _ran_together(call, streams, rows, outputs):
            return _filled(views, _chosen(kind, outputs, names))
        call = None
    quick = [index for index, layout in enumerate(layouts) if call and layout is call.layout]
    return _run_mixed(streams, quick, call, names, rows, out)


def _run_mixed(
    streams: Sequence[Stream],
    quick: Sequence[int],
    call: QuickCall | None,
    names: Sequence[str] | None,
    rows: Mapping[str, Array],
    out: Sequence[Array] | None,
) -> list[Array]:
    """Those that are not `quick` go first, one by one, and change only once the others have."""
    kind, steps = streams[0]._kind, dict[int, Advance]()
    for index in sorted({*range(len(streams))} - {*quick}):
        with _naming(index):
            steps[index] = streams[index]._advanced(_row(rows, index))
    types = {n: [(np.shape(y), np.asarray(y).dtype) for y in x.outputs] for n, x in steps.items()}
    (first, usual), *others = sorted(
        (types | ({quick[0]: call.types} if call and quick else {})).items()
    )
    for index, own in (pair for pair in others if pair[1] != usual):
        ours, theirs = ([list(shape) for shape, _ in each] for each in (own, usual))
        raise InvalidArguments(
            f"streams: the outputs of stream {index} would have the shapes {ours}, and those of "
            f"stream {first} {theirs}; run them apart"
        )
    outputs = [np.empty((len(streams), *shape), dtype) for shape, dtype in usual]
    views = _views(_chosen(kind, outputs, names), out)
    if call and quick:
        parts = [y[quick] for y in outputs]
        taken = {name: x[quick] for name, x in rows.items()}
        if not _ran_together(call, [streams[n] for n in quick], taken, parts):
            return _run_mixed(streams, [], None, names, rows, out)
        for y, part in zip(outputs, parts, strict=True):
            y[quick] = part
    for index, step in steps.items():
        streams[index]._assign(step.state)
        for y, part in zip(outputs, step.outputs, strict=True):
            y[index] = part
    return _filled(views, _chosen(kind, outputs, names))


def _shared_call(streams: Sequence[Stream], rows: Mapping[str, Array]) -> QuickCall | None:
    """That of the first stream that is steady, if it suits all rows."""
    kind = streams[0]._kind
    for index, stream in enumerate(streams):
        if stream._ready or kind.is_steady(stream._state()):
            if (call := stream._quick_call(row := _row(rows, index))) is None:
                with _naming(index):
                    stream._advanced(row)
                call = stream._quick_call(row)
            return call if call and call.takes_rows(rows, len(streams)) else None
    return None


def _ran_together(
    call: QuickCall, streams: Sequence[Stream], rows: Mapping[str, Array], outputs: Sequence[Array]
) -> bool:
    if not call.run_many([stream._now for stream in streams], rows, outputs):
        return False
    for stream in streams if call.may_stop else ():
        stream._now, stream._next = stream._next, stream._now
    return True


@contextmanager
def _naming(index: int) -> Iterator[None]:
    try:
        yield
    except Error as error:
        error.args = (f"stream {index}: {error}",)
        raise


def _mapping(role: str, given: Any) -> Mapping[str, Any]:
    if not isinstance(given, Mapping):
        raise InvalidArguments(f"{role}: expected a dict, got {type(given).__name__}")
    return given


def _row(rows: Mapping[str, Array], index: int) -> dict[str, Array]:
    return {name: x[index, ...] for name, x in rows.items()}


def _checked_streams(model: Runnable, given: object) -> Sequence[Stream]:
    streams: Sequence[Any] = given if type(given) is list else sequence("streams", given)
    if {*map(type, streams)} != {Stream}:
        wrong = next((type(x).__name__ for x in streams if type(x) is not Stream), "none")
        raise InvalidArguments(f"streams: expected one stream or more, got {wrong}")
    if len({stream._kind for stream in streams}) > 1 or streams[0]._kind.model is not model:
        index = next(
            n
            for n, x in enumerate(streams)
            if x._kind is not streams[0]._kind or x._kind.model is not model
        )
        raise InvalidArguments(
            f"streams: stream {index} is of another model, or has another `feedback` or `along`"
        )
    if len({*streams}) < len(streams):
        index = next(n for n, stream in enumerate(streams) if stream in streams[:n])
        raise InvalidArguments(
            f"streams: stream {index} is stream {streams.index(streams[index])} again"
        )
    return streams


def _checked_rows(kind: StreamKind, feed: Any, count: int) -> dict[str, Array]:
    """Dense arrays with a row for each stream."""
    rows, ports = {}, kind.model.ports
    for name, given in _mapping("inputs", feed).items():
        if name not in ports:
            raise unknown("inputs", name, ports)
        x = np.asarray(feeds.as_value(ports[name], given), order="C")
        if x.shape[:1] != (count,):
            raise InvalidArguments(
                f"{name}: expected a row for each of {count} streams, got {x.shape}"
            )
        rows[name] = x
    return rows


def _room_for(
    kind: StreamKind,
    call: QuickCall,
    rows: Mapping[str, Array],
    count: int,
    names: Sequence[str] | None,
    out: Sequence[Array] | None,
) -> tuple[list[Array], list[Array] | None]:
    """Arrays for all outputs, and the views of `out`. Those serve as the former where they can."""
    if out is None:
        _chosen(kind, call.types, names)
        return [np.empty((count, *shape), dtype) for shape, dtype in call.types], None
    like = [np.broadcast_to(np.empty((), dtype), (count, *shape)) for shape, dtype in call.types]
    views = _views(_chosen(kind, like, names), out) or []
    places = _chosen(kind, [*range(len(like))], names)
    own = {
        place: view
        for place, view in zip(places, views, strict=True)
        if view.flags.c_contiguous and not any(np.may_share_memory(view, x) for x in rows.values())
    }
    return [own[n] if n in own else np.empty(y.shape, y.dtype) for n, y in enumerate(like)], views


def _delivered(
    kind: StreamKind, outputs: list[Array], names: Sequence[str] | None, out: Sequence[Array] | None
) -> list[Array]:
    outputs = _chosen(kind, outputs, names)
    return _filled(_views(outputs, out), outputs)


def _chosen(kind: StreamKind, outputs: list[Any], names: Sequence[str] | None) -> list[Any]:
    if not names:
        return outputs
    kind.model.places(names)
    returned = kind.outputs
    for name in (name for name in names if name not in returned):
        raise InvalidArguments(f"{name}: it is a state of the stream; read it from `state`")
    return [outputs[returned.index(name)] for name in names]


def _views(outputs: Sequence[Array], out: Sequence[Array] | None) -> list[Array] | None:
    """The beginnings of the caller's arrays, in the shapes of the outputs."""
    if out is None:
        return None
    if not isinstance(out, list | tuple) or len(out) != len(outputs):
        raise InvalidArguments(f"out: expected a list of {len(outputs)} arrays")
    views = []
    for index, (y, given) in enumerate(zip(outputs, out, strict=True)):
        is_array = isinstance(given, np.ndarray) and given.flags.writeable
        view = given[(*map(slice, y.shape), ...)] if is_array and given.ndim == y.ndim else None
        if view is None or (view.shape, view.dtype) != (y.shape, y.dtype):
            got = f"{given.dtype}{list(given.shape)}" if is_array else "no writable array"
            raise InvalidArguments(
                f"out[{index}]: expected room for {y.dtype}{list(y.shape)}, got {got}"
            )
        views.append(view)
    return views


def _filled(views: list[Array] | None, outputs: list[Array]) -> list[Array]:
    for view, y in zip(views or (), outputs, strict=False):
        if view is not y:
            view[...] = y
    return outputs if views is None else views
