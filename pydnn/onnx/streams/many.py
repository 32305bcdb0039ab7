"""Many streams in one call. Those that can take a quick call go to native code together."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.core.errors import Error, InvalidArguments
from pydnn.core.values import mapping, sequence, unknown
from pydnn.onnx import feeds
from pydnn.onnx.runnable import Runnable
from pydnn.onnx.streams.calls import QuickCall
from pydnn.onnx.streams.kinds import Advance, StreamKind
from pydnn.onnx.streams.outputs import chosen, delivered, filled, views_of
from pydnn.onnx.streams.stream import Stream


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
            outputs = delivered(kind, outputs, names, None) if names else outputs
            stream._now, stream._next = stream._next, stream._now
            return outputs
    streams = _checked_streams(model, streams)
    kind, count, rows = streams[0]._kind, len(streams), feed
    call = kind.last
    if not (call and call.layout is streams[0]._ready and call.takes_rows(feed, count)):
        call = _shared_call(streams, rows := _checked_rows(kind, feed, count))
    layouts = [stream._ready or stream._settled() for stream in streams]
    if call and layouts.count(call.layout) == count:
        outputs, views = _room_for(kind, call, rows, count, names, out)
        if _ran_together(call, streams, rows, outputs):
            return filled(views, chosen(kind, outputs, names))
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
    types |= {quick[0]: call.types} if call and quick else {}
    (first, usual), *others = sorted(types.items())
    for index, own in (pair for pair in others if pair[1] != usual):
        ours, theirs = ([list(shape) for shape, _ in each] for each in (own, usual))
        raise InvalidArguments(
            f"streams: the outputs of stream {index} would have the shapes {ours}, and those of "
            f"stream {first} {theirs}; run them apart"
        )
    outputs = [np.empty((len(streams), *shape), dtype) for shape, dtype in usual]
    views = views_of(chosen(kind, outputs, names), out)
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
    return filled(views, chosen(kind, outputs, names))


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


def _row(rows: Mapping[str, Array], index: int) -> dict[str, Array]:
    return {name: x[index, ...] for name, x in rows.items()}


def _checked_streams(model: Runnable, given: object) -> Sequence[Stream]:
    streams: Sequence[Any] = given if type(given) is list else sequence("streams", given)
    if {*map(type, streams)} != {Stream}:
        wrong = next((type(x).__name__ for x in streams if type(x) is not Stream), "none")
        raise InvalidArguments(f"streams: expected one stream or more, got {wrong}")
    kinds = [stream._kind for stream in streams]
    if kinds.count(kinds[0]) < len(kinds) or kinds[0].model is not model:
        index = next(n for n, x in enumerate(kinds) if x is not kinds[0] or x.model is not model)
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
    for name, given in mapping("inputs", feed).items():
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
        chosen(kind, call.types, names)
        return [np.empty((count, *shape), dtype) for shape, dtype in call.types], None
    like = [np.broadcast_to(np.empty((), dtype), (count, *shape)) for shape, dtype in call.types]
    views = views_of(chosen(kind, like, names), out) or []
    places = chosen(kind, [*range(len(like))], names)
    own = {
        place: view
        for place, view in zip(places, views, strict=True)
        if view.flags.c_contiguous and not any(np.may_share_memory(view, x) for x in rows.values())
    }
    return [own[n] if n in own else np.empty(y.shape, y.dtype) for n, y in enumerate(like)], views
