"""Around `Layer.quantize`: its samples, its cells, and the error that it measures."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments, Unimplemented
from pydnn.core.values import unknown
from pydnn.layers.cell import Cell

_ARGUMENTS = ("x", "state", "lengths", "mask", "attention")
WARNED_ERROR = 0.1
SMALL_ERROR, CLEAR_GAIN = 0.02, 0.8
"""Centring costs a pass over the input, so it must bring a larger error down to this share."""


@dataclass(frozen=True)
class QuantizationReport:
    """How far the 8-bit outputs were from the f32 ones, on the samples."""

    max_error: float
    rms_error: float
    rms_output: float

    @classmethod
    def of(cls, wanted: Sequence[Array], got: Sequence[Array]) -> "QuantizationReport":
        want, have = (np.concatenate(y, axis=None, dtype=np.float64) for y in (wanted, got))
        if not want.size:
            raise InvalidArguments("samples: expected at least one step, got none")
        if not np.isfinite(want).all():
            raise InvalidArguments("samples: expected finite outputs, got NaN or infinity")
        error = np.abs(have - want)
        return cls(float(error.max()), *(float(np.sqrt(np.mean(v**2))) for v in (error, want)))

    @property
    def relative_error(self) -> float:
        return self.rms_error / self.rms_output if self.rms_output else float(self.rms_error > 0)

    def __str__(self) -> str:
        return (
            f"8-bit error on the samples: at most {self.max_error:.3g}, rms {self.rms_error:.3g}, "
            f"in outputs of rms {self.rms_output:.3g} ({self.relative_error:.1%})"
        )


def built_in(action: str, cells: Sequence[object]) -> list[Cell]:
    for cell in cells:
        if not isinstance(cell, Cell):
            kind = f"{type(cell).__module__}.{type(cell).__name__}"
            raise Unimplemented(f"{action}: expected only pydnn.layers.Cell, got a {kind}")
    return [cell for cell in cells if isinstance(cell, Cell)]


def centre_of(samples: Sequence[Array]) -> Array:
    """From arrays of [steps, C], each channel's median, which a rare peak does not move."""
    values = np.concatenate(samples)
    return np.median(values, 0) if len(values) else np.zeros(values.shape[1], values.dtype)


def calls(samples: Any) -> list[Mapping[str, Any]]:
    """Each sample as the arguments of a call."""
    if (
        hasattr(samples, "shape")
        or isinstance(samples, Mapping)
        or not isinstance(samples, Iterable)
    ):
        samples = [samples]
    result = [sample if isinstance(sample, Mapping) else {"x": sample} for sample in samples]
    for call in result:
        if strangers := call.keys() - set(_ARGUMENTS):
            raise unknown("samples", strangers.pop(), _ARGUMENTS)
    return [{"x": None, **call} for call in result]
