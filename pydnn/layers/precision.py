"""The arithmetic behind `Layer.quantize`: ranges, scales and the measured error."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pydnn.core.attr import Attr
from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments, Unimplemented
from pydnn.core.values import unknown
from pydnn.layers.cell import Cell

_ARGUMENTS = ("x", "state", "lengths", "mask", "attention")
# Values that all lie within this of 0 count as 0; a scale for them would overflow.
_TINY = 1e-20


@dataclass(frozen=True)
class Report:
    """How far the 8-bit outputs were from the f32 ones, on the samples."""

    max_error: float
    rms_error: float
    rms_output: float

    @classmethod
    def of(cls, wanted: Sequence[Array], got: Sequence[Array]) -> "Report":
        want, have = (np.concatenate(y, axis=None, dtype=np.float64) for y in (wanted, got))
        error = np.abs(have - want)
        return cls(float(error.max()), *(float(np.sqrt(np.mean(v**2))) for v in (error, want)))

    def __str__(self) -> str:
        return (
            f"8-bit error on the samples: at most {self.max_error:.3g}, rms {self.rms_error:.3g}, "
            f"in outputs of rms {self.rms_output:.3g}"
        )


class Range:
    """The interval that a layer's 8-bit data must hold. It always holds 0."""

    low = high = 0.0
    is_empty = True

    def cover(self, inputs: Array, *hidden: Array) -> None:
        self.is_empty &= not inputs.size
        for values in (inputs, *hidden):
            if not np.isfinite(values).all():
                raise InvalidArguments("samples: expected finite values, got NaN or infinity")
            self.low = float(values.min(initial=self.low))
            self.high = float(values.max(initial=self.high))


def built_in(action: str, cells: Sequence[object]) -> list[Cell]:
    for cell in cells:
        if not isinstance(cell, Cell):
            kind = f"{type(cell).__module__}.{type(cell).__name__}"
            raise Unimplemented(f"{action}: expected only pydnn.layers.Cell, got a {kind}")
    return [cell for cell in cells if isinstance(cell, Cell)]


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


def scales(cells: Sequence[Cell], data: Range) -> list[Attr]:
    """For the cells of one layer: u8 data, and s8 weights with a scale per gate and unit."""
    if data.is_empty:
        raise InvalidArguments("samples: expected at least one step, got none")
    low, high = data.low, data.high
    if any("weights_projection" in cell.weights for cell in cells):
        low, high = min(low, -1.0), max(high, 1.0)  # o·tanh(c) is quantized too, but not seen
    # A whole shift keeps 0 exact. Rounding it costs up to one of the 255 intervals.
    scale = 254 / (high - low) if high - low > _TINY else 1.0
    gates = _weight_scales([_peaks(cell, "weights_layer", "weights_iter") for cell in cells])
    projections = _weight_scales([_peaks(cell, "weights_projection") for cell in cells])
    return [
        Attr(
            data_scale=scale, data_shift=np.ceil(-low * scale),
            weights_scales=gate, weights_projection_scales=projection,
        )
        for gate, projection in zip(gates, projections, strict=True)
    ]  # fmt: skip


def _peaks(cell: Cell, *names: str) -> Array:
    matrices = [array for name, array in cell.weights.items() if name in names]
    return np.abs(np.concatenate(matrices)).max(axis=0) if matrices else np.zeros(1)


def _weight_scales(peaks: list[Array]) -> list[Array]:
    # Two directions run as one primitive only if they share their scales.
    if len({peak.shape for peak in peaks}) == 1:
        peaks = [np.max(peaks, axis=0)] * len(peaks)
    return [127 / np.where(peak > _TINY, peak, 127) for peak in peaks]
