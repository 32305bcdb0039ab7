"""How far a correct result may lie from the float64 one. Every check takes its bound from here."""

import math
from collections.abc import Iterable

import numpy as np

from pydnn.core.dtypes import Array, DataType

# The step between neighbouring values, as a share of the magnitude. For 8 bits it is two codes:
# every value has the full step there, while in a float type only the largest few have.
_STEP = {
    DataType.f64: 2.0**-52,
    DataType.f32: 2.0**-23,
    DataType.f16: 2.0**-10,
    DataType.bf16: 2.0**-7,
    DataType.u8: 2.0**-6,
    DataType.s8: 2.0**-6,
}


def tolerance(dtype: DataType, depth: int, magnitude: float) -> float:
    """The bound for values up to `magnitude` that lie behind `depth` roundings to `dtype`.

    For 8 bits the magnitude is that of 128 codes, and this is only the ceiling: the oracle derives
    a tighter bound from the problem's own ties.
    """
    step = _STEP[dtype] * magnitude
    if dtype.size >= 4:
        # Errors add up like a random walk. The constant leaves room for approximate activations.
        return (128 + 2 * math.sqrt(depth)) * step
    # One rounding is off by half a step. A state that rounds the other way disturbs those after
    # it, but the gates damp that, so that it levels off.
    return (0.75 + min(math.sqrt(depth) / 2, 2.5)) * step


def largest(arrays: Iterable[Array]) -> float:
    """The largest absolute value that is not NaN."""
    return max((float(np.fmax.reduce(np.abs(x), None, initial=0)) for x in arrays), default=0.0)


def magnitude(values: Array, peers: float) -> float:
    """The size of the terms behind a tensor, where `peers` is that of the tensors beside it.

    That is its largest value, unless all of it is small by cancellation. The fewer elements it
    has, the likelier that is.
    """
    share = max(0.01, 1 / max(1, int(np.count_nonzero(values))))
    return max(largest([values]), share * peers)
