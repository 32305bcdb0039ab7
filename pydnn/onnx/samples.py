"""A user's own inputs, and what a lower precision costs on them."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments
from pydnn.core.values import unknown
from pydnn.frontends.onnx.model import Port
from pydnn.layers.importers.files import FileFormat, open_npz, reading
from pydnn.onnx import feeds


def calls_in(source: object, ports: Sequence[Port]) -> list[dict[str, Array]]:
    """From an .npz file or a dict, by the names of some of the ports. An array with one more axis
    in front has a value for each call, and any other serves all calls."""
    known = {port.name: port for port in ports}
    arrays = source if isinstance(source, Mapping) else _stored(source, [*known])
    for name in arrays.keys() - known.keys():
        raise unknown("inputs", name, known)
    typed = {name: _typed(known[name], x) for name, x in arrays.items()}
    counts = {name: len(x) for name, x in typed.items() if _has_calls(known[name], x)}
    if len(set(counts.values())) > 1 or 0 in counts.values():
        raise InvalidArguments(f"inputs: expected one number of calls, at least 1; got {counts}")
    calls = [
        {name: x[n, ...] if name in counts else x for name, x in typed.items()}
        for n in range(max(counts.values(), default=1))
    ]
    feeds.check([known[name] for name in typed], [*calls[0].values()])
    return calls


def _stored(path: Any, names: Sequence[str]) -> dict[str, Array]:
    """Arrays that were saved without names come in the order of the inputs."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidArguments(f"inputs: expected a dict or a path, got {type(path).__name__}")
    with reading(path, FileFormat.npz), open_npz(path) as stored:
        unnamed = {f"arr_{n}": name for n, name in enumerate(names) if f"arr_{n}" not in names}
        return {unnamed.get(key, key): read() for key, read in stored.items()}


def _typed(port: Port, given: Any) -> Array:
    """NumPy makes f64 and s64 unasked, so any type will do that holds the same kind of number."""
    x = np.asarray(feeds.as_value(port, given))
    dtype = port.dtype or x.dtype
    if x.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            typed = x.astype(dtype)
        if dtype.kind not in "biu" or np.array_equal(typed, x):
            return typed
    raise InvalidArguments(f"{port.name}: expected {feeds.described(port)}, got {x.dtype}")


def _has_calls(port: Port, x: Array) -> bool:
    return port.shape is not None and x.ndim == len(port.shape) + 1


def relative_errors(
    names: Sequence[str], got: Sequence[Sequence[Any]], wanted: Sequence[Sequence[Any]]
) -> dict[str, float]:
    """For each output of some calls, the RMS of its error over that of its wanted values."""
    errors = {}
    for index, name in enumerate(names):
        ours, theirs = (
            np.concatenate([call[index] for call in calls], None, dtype=np.float64)
            for calls in (got, wanted)
        )
        if ours.shape != theirs.shape:  # Data decides the shape.
            errors[name] = np.nan
            continue
        with np.errstate(all="ignore"):
            is_alike = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
            error = np.linalg.norm((ours - theirs)[~is_alike])
            errors[name] = float(error and error / np.linalg.norm(theirs[np.isfinite(theirs)]))
    return errors
