"""Preparing trained weights for a convolution or an inner product. Done once, so in NumPy."""

import numpy as np

from pydnn.core.attr import Attr
from pydnn.core.dtypes import Array, DataType
from pydnn.core.errors import InvalidArguments
from pydnn.core.memory import as_array
from pydnn.ops.base import checked_epsilon

_LARGEST_CODE = np.float32(127)


def fold_batch_norm(
    scale: object,
    shift: object,
    mean: object,
    variance: object,
    *,
    epsilon: float = 0.0,
    bias: object = None,
) -> tuple[Array, Array]:
    """The f32 `scale` and `bias` that fuse a batch norm into the operator before it.

    `bias` is that operator's own, if it has one.
    """
    given = {"scale": scale, "shift": shift, "mean": mean, "variance": variance}
    given |= {} if bias is None else {"bias": bias}
    v = {name: _finite(name, vector).astype(np.float64) for name, vector in given.items()}
    for name, vector in v.items():
        if vector.shape != (shape := (v["scale"].size,)):
            raise InvalidArguments(f"{name}: expected shape {shape}, got {vector.shape}")
    spread = v["variance"] + checked_epsilon(epsilon)
    if np.any(spread <= 0):
        raise InvalidArguments(f"variance: expected variance + epsilon > 0, got {spread.min()}")
    a = v["scale"] / np.sqrt(spread)
    b = v["shift"] + a * (v.get("bias", 0.0) - v["mean"])
    return a.astype(np.float32), b.astype(np.float32)


def quantize_filter(weights: object) -> tuple[Array, Attr]:
    """An int8 filter, and the attributes that hold its one scale, 127/max|w|.

    The product is taken in f32 and rounded to nearest, with ties away from zero.
    """
    values = _finite("weights", weights).astype(np.float32)
    with np.errstate(divide="ignore", over="ignore"):
        scale = _LARGEST_CODE / np.abs(values).max(initial=np.float32(0))
    scale = scale if np.isfinite(scale) else np.float32(1)  # any scale suits a filter of zeros
    scaled = (values * scale).astype(np.float64)  # so that adding a half is exact
    codes = np.trunc(scaled + np.copysign(0.5, scaled))
    return codes.astype(np.int8), Attr(weights_scales=scale)


def _finite(name: str, tensor: object) -> Array:
    array = as_array(name, tensor)
    if not DataType.of(name, array.dtype).is_float:
        raise InvalidArguments(f"{name}: expected a floating-point type, got {array.dtype}")
    with np.errstate(over="ignore"):
        if not np.isfinite(array.astype(np.float32)).all():
            raise InvalidArguments(f"{name}: expected finite f32 values, got NaN or infinity")
    return array
