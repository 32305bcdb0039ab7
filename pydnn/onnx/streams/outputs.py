"""Which outputs a caller has asked for, and the arrays of its own that they go into."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments
from pydnn.onnx.streams.kinds import StreamKind


def delivered(
    kind: StreamKind, outputs: list[Array], names: Sequence[str] | None, out: Sequence[Array] | None
) -> list[Array]:
    outputs = chosen(kind, outputs, names)
    return filled(views_of(outputs, out), outputs)


def chosen(kind: StreamKind, outputs: list[Any], names: Sequence[str] | None) -> list[Any]:
    if not names:
        return outputs
    kind.model.places(names)
    returned = kind.outputs
    for name in (name for name in names if name not in returned):
        raise InvalidArguments(f"{name}: it is a state of the stream; read it from `state`")
    return [outputs[returned.index(name)] for name in names]


def views_of(outputs: Sequence[Array], out: Sequence[Array] | None) -> list[Array] | None:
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


def filled(views: list[Array] | None, outputs: list[Array]) -> list[Array]:
    for view, y in zip(views or (), outputs, strict=False):
        if view is not y:
            view[...] = y
    return outputs if views is None else views
