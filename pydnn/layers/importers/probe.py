"""The last guard of an import: the source and the layer run on the same few steps."""

import contextlib
import random
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pydnn.core.dtypes import Array, DataType
from pydnn.layers.layer import Layer
from pydnn.layers.steps import Steps

# Unlike each other, so that mixed-up axes show.
STEPS, ROWS = 5, 3
# The relative error of one operation in a source that computes in f32, with room to spare.
F32_ERROR = 2.0**-13
_MARGIN = 8


class Probe:
    """Seeded inputs, and a layer's results on them. Nothing here touches the layer's state."""

    def __init__(
        self, layer: Layer, error: float = F32_ERROR, T: int = STEPS, N: int = ROWS
    ) -> None:
        """`error` is how exactly the source computes. The layer is given x as [T, N, C]."""
        is_f64 = getattr(layer.cells[0], "dtype", None) is DataType.f64
        self._layer = layer.astype("f64" if is_f64 else "f32")
        rng, dtype = np.random.default_rng(0), np.float64 if is_f64 else np.float32
        self.x: Array = rng.standard_normal((T, N, layer.feature_size)).astype(dtype)
        self.attention: Array | None = None
        if layer._needs_attention:
            self.attention = rng.random((T, N, 1)).astype(dtype)
        self.y, self.state = self._run(self.x)
        # Large weights amplify roundings from step to step. Measure by how much.
        y, state = self._run(self.x * (1 + error * rng.choice([-1, 1], self.x.shape)).astype(dtype))
        pairs = zip((self.y, *self.state), (y, *state), strict=True)
        with np.errstate(invalid="ignore"):
            drift = [error * _peak(a) + _peak(a - b) for a, b in pairs]
        self._y_bound, self._state_bound = _MARGIN * drift[0], _MARGIN * max(drift)

    def output_mismatch(self, theirs: Array, ours: Array) -> str | None:
        """How the source's output differs from `y`, laid out as `ours`, if it does."""
        return _mismatch("output", theirs, ours, self._y_bound)

    def state_mismatch(self, theirs: Sequence[Array]) -> str | None:
        if len(theirs) != len(self.state):
            return f"it has {len(theirs)} final states, where the layer has {len(self.state)}"
        pairs = zip(theirs, self.state, strict=True)
        found = (_mismatch("final state", a, b, self._state_bound) for a, b in pairs)
        return next(filter(None, found), None)

    def _run(self, x: Array) -> tuple[Array, tuple[Array, ...]]:
        layer, steps = self._layer, Steps(attention=self.attention)
        return layer._forward(x, layer.initial_state(x.shape[1]), steps)


class CannotRun(Exception):
    """The source raised an error on the probe."""


@contextlib.contextmanager
def running_source() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # a user's code may raise anything
        raise CannotRun(textwrap.shorten(f"{type(error).__name__}: {error}", 200)) from error


@contextlib.contextmanager
def generators_kept() -> Iterator[None]:
    """A source's own code may draw from Python's or NumPy's global generator."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _mismatch(what: str, theirs: Array, ours: Array, bound: float) -> str | None:
    if theirs.shape != ours.shape:
        return f"its {what} has shape {theirs.shape}, where the layer's has {ours.shape}"
    theirs = theirs.astype(np.float64)
    is_finite = np.isfinite(ours)  # frameworks differ in what NaN or infinite weights give
    error = np.abs(theirs[is_finite] - ours[is_finite]).max(initial=0)
    return None if error <= bound else f"its {what} differs from the layer's by {error:.2g}"


def _peak(values: Any) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))
