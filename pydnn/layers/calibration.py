"""From the values that samples bring about in one layer to its cells in 8 bits.

The primitive has one scale for x and h, and one for each gate and unit of both matrices. The data
scale is fitted to h. Each channel of x is mapped onto the same codes, and the weights and the bias
undo that map.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pydnn.core.attr import Attr
from pydnn.core.dtypes import Array, DataType
from pydnn.core.errors import InvalidArguments
from pydnn.core.memory import Scaling
from pydnn.core.reorder import dequantize, quantize
from pydnn.layers.cell import Cell
from pydnn.layers.input_map import InputMap

# Values that all lie within this of 0 count as 0; a scale for them would overflow.
_TINY = 1e-20
# A whole shift keeps 0 exact. Rounding it costs up to one of the 255 intervals.
_INTERVALS = 254
# Later inputs go beyond the samples' extremes. This much more range costs half a bit.
_HEADROOM = 1.4
# The share of each channel's values that may saturate at either end, from the safest choice on.
# Rare peaks would take all codes from the rest, and they often saturate the gates anyway.
_TAILS = (0, 0.001, 0.004, 0.016, 0.032, 0.064)
# A channel that hardly moves in the samples gets the range at which its weights have this size,
# in codes. It then still counts when it does move, and its rounding stays below that of the others.
_LEAST_WEIGHT = 8


class Calibration:
    """The cells of one layer, which read the same x and, where they can, share one primitive."""

    def __init__(self, cells: Sequence[Cell], x: Array, states: Sequence[Array]) -> None:
        """x is [values, C], and `states` holds every h of those steps."""
        if not x.size:
            raise InvalidArguments("samples: expected at least one step, got none")
        if not all(np.isfinite(values).all() for values in (x, *states)):
            raise InvalidArguments("samples: expected finite values, got NaN or infinity")
        self._cells, self._x = cells, x
        low, high = _state_range(cells, states)
        self._data_scale = _INTERVALS / (high - low) if high - low > _TINY else 1.0
        self._data_shift = float(np.ceil(-low * self._data_scale))

    def candidates(self) -> Iterator[list[Cell]]:
        """The cells in 8 bits, with ever narrower ranges for x."""
        for tail in _TAILS:
            if not tail or tail * len(self._x) >= 1:
                yield self._quantized(self._input_map(tail))

    def _input_map(self, tail: float) -> InputMap:
        low, high = np.quantile(self._x, [tail, 1 - tail], 0, method="nearest").astype(np.float64)
        bulk = np.clip(self._x, low, high)
        step = self._widened(_HEADROOM * (high - low) / _INTERVALS, bulk.std(0))
        # The spare codes go to each side as the values do: a magnitude needs few below its floor.
        below = bulk.mean(0) - low
        share = np.divide(below, high - low, out=np.full_like(low, 0.5), where=high > low)
        first = low - share * (_INTERVALS * step - (high - low))
        offset, scale = first + self._data_shift * step, 1 / (self._data_scale * step)
        return InputMap(offset.astype(np.float32), scale.astype(np.float32))

    def _widened(self, step: Array, spread: Array) -> Array:
        """What one code of each channel is worth, given the least that covers its range.

        A coarser x makes its weights larger, and so finer. The sum of both errors is least where
        the weights and x spread over equally many codes.
        """
        scales = self._weight_scales(step * self._data_scale)
        codes = [c.weights["weights_layer"] * s for c, s in zip(self._cells, scales, strict=True)]
        flat = np.concatenate([matrix.reshape(len(step), -1) for matrix in codes], 1)
        gain = self._data_scale * np.sqrt(np.mean(flat**2, 1))  # codes of weight for a step of 1
        reach = np.divide(1, gain, out=np.ones_like(gain), where=gain > _TINY)
        return np.max([step, np.sqrt(spread * reach), _LEAST_WEIGHT * reach], 0)

    def _weight_scales(self, stretch: Array) -> list[Array]:
        """For each cell [G, H], when the rows of its input weights grow by `stretch`."""
        return _scales(
            [
                _peaks(weights["weights_layer"] * stretch[:, None, None], weights["weights_iter"])
                for weights in (cell.weights for cell in self._cells)
            ]
        )

    def _quantized(self, input_map: InputMap) -> list[Cell]:
        stretch = 1 / input_map.scale.astype(np.float64)
        projections = [c.weights.get("weights_projection", np.zeros((1, 1))) for c in self._cells]
        scales = zip(
            self._weight_scales(stretch), _scales([*map(_peaks, projections)]), strict=True
        )
        data: dict[str, Any] = {"data_scale": self._data_scale, "data_shift": self._data_shift}
        attrs = [
            Attr(**data, weights_scales=g, weights_projection_scales=p, exact_state=True)
            for g, p in scales
        ]
        # Where x saturates, the gates do too, so what is cut off there is not made up for.
        ends = dequantize(np.array([[0], [255]]), attrs[0]) * stretch + input_map.offset
        kept = np.clip(self._x, *ends.astype(np.float32))
        coded = _rounded((kept - input_map.offset) * input_map.scale, DataType.u8, attrs[0], "data")
        mean, coded_mean = kept.mean(0, np.float64), coded.mean(0, np.float64)
        cells = []
        for cell, attr in zip(self._cells, attrs, strict=True):
            W = cell.weights["weights_layer"]
            stretched = W * stretch[:, None, None]
            coded_W = _rounded(stretched, DataType.s8, attr, "weights")
            # The bias takes the offsets, and with them the mean of the rounding errors.
            bias = cell.weights.get("bias", np.zeros((cell.kind.gates + cell.kind.is_lbr, 1)))
            bias = bias + np.zeros(W.shape[2])
            bias[: W.shape[1]] += np.tensordot(mean, W, 1) - np.tensordot(coded_mean, coded_W, 1)
            arguments = cell.options
            arguments.update(
                cell.weights, weights_layer=stretched, bias=bias, dtype="u8", attr=attr
            )
            arguments.update(input_offset=input_map.offset, input_scale=input_map.scale)
            cells.append(Cell(**arguments))
        return cells


def _state_range(cells: Sequence[Cell], states: Sequence[Array]) -> tuple[float, float]:
    """The interval that the codes of h must hold. It always holds 0."""
    low = min(float(h.min(initial=0)) for h in states)
    high = max(float(h.max(initial=0)) for h in states)
    if any("weights_projection" in cell.weights for cell in cells):
        low, high = min(low, -1.0), max(high, 1.0)  # o·tanh(c) is quantized too, but not seen
    # What stayed within 1 is most likely bound to, by a tanh.
    limit = 1.0 if max(-low, high) <= 1 + 1e-6 else np.inf
    return max(_HEADROOM * low, -limit), min(_HEADROOM * high, limit)


def _rounded(values: Array, dtype: DataType, attr: Attr, scaling: Scaling) -> Array:
    return dequantize(quantize(values, dtype, attr, scaling), attr, scaling)


def _peaks(*matrices: Array) -> Array:
    return np.abs(np.concatenate(matrices, dtype=np.float64)).max(axis=0)


def _scales(peaks: list[Array]) -> list[Array]:
    # Two directions run as one primitive only if they share their scales.
    if len({peak.shape for peak in peaks}) == 1:
        peaks = [np.max(peaks, axis=0)] * len(peaks)
    return [127 / np.where(peak > _TINY, peak, 127) for peak in peaks]
