"""`reorder`: the one way between layouts and types."""

import math

import numpy as np

from pydnn.core.attr import Attr, as_attr
from pydnn.core.dtypes import Array, DataType
from pydnn.core.errors import InvalidArguments
from pydnn.core.memory import MemoryDesc, Scaling, as_array
from pydnn.core.packed import Packed


def reorder(array: object, md: MemoryDesc, attr: Attr | None = None) -> Array | Packed:
    """A copy of `array` with the layout and type of `md`.

    Real numbers become integers, and back, by the scales in `attr`. The result is opaque if `md`
    is a packed layout from `pd.md(name)`, and a NumPy array otherwise.
    """
    if not isinstance(md, MemoryDesc):
        raise InvalidArguments(f"md: expected a MemoryDesc, got {type(md).__name__}")
    attr = as_attr(attr)
    packed = array if isinstance(array, Packed) else None
    values = packed.unpack() if packed else as_array("array", array)
    source = DataType.of("array", values.dtype)
    if values.shape != md.dims:
        raise InvalidArguments(f"array: expected shape {md.dims}, got {values.shape}")
    if source != md.dtype and {source, md.dtype} & {DataType.bool, DataType.s64}:
        raise InvalidArguments(
            f"array: expected type {md.dtype}, got {source}; bool and s64 are not converted"
        )

    scaling = md.scaling or (packed.md.scaling if packed else None) or _usual_scaling(md)
    scales = packed.scales if packed else None
    if source.is_float and not md.dtype.is_float:
        values, scales = quantize(values, md.dtype, attr, scaling), scales_of(attr, scaling)
    elif md.dtype.is_float and not source.is_float:
        values, scales = dequantize(values, attr, scaling), None
    elif source != md.dtype and not source.is_float:
        values = _saturate(values.astype(np.int64), md.dtype)

    with np.errstate(over="ignore"):  # too large for f16 is infinity
        if md.layout is not None:
            return Packed(values.astype(md.dtype.numpy, copy=False), md, scales)
        result = md.allocate()
        result[...] = values
    return result


def quantize(values: Array, dtype: DataType, attr: Attr, scaling: Scaling = "data") -> Array:
    """saturate(round-half-even(v * scale + shift)), with f32 arithmetic. NaN stands for 0."""
    scale, shift = _scale_and_shift(values.shape, attr, scaling)
    with np.errstate(over="ignore"):
        scaled = np.nan_to_num(values.astype(np.float32), nan=0.0) * scale + shift
    return _saturate(np.rint(scaled).astype(np.float64), dtype)


def dequantize(values: Array, attr: Attr, scaling: Scaling = "data") -> Array:
    scale, shift = _scale_and_shift(values.shape, attr, scaling)
    return (values.astype(np.float32) - shift) / scale


def scales_of(attr: Attr, scaling: Scaling) -> tuple[float, ...]:
    return {
        "data": (attr.data_scale,),
        "weights": attr.weights_scales,
        "projection": attr.weights_projection_scales,
    }[scaling]


def scale_array(dims: tuple[int, ...], attr: Attr, scaling: Scaling) -> Array:
    """The scales of a tensor, shaped to broadcast against it."""
    scales = np.array(scales_of(attr, scaling), np.float32)
    if scales.size == 1:
        return scales.reshape(())
    channels = dims[-2:] if scaling == "weights" else dims[-1:]
    if scales.size != math.prod(channels):
        name = "weights_scales" if scaling == "weights" else "weights_projection_scales"
        raise InvalidArguments(
            f"{name}: expected one scale or {math.prod(channels)}, of shape {channels}; "
            f"got {scales.size}"
        )
    return scales.reshape(channels)


def _scale_and_shift(
    dims: tuple[int, ...], attr: Attr, scaling: Scaling
) -> tuple[Array, np.float32]:
    shift = attr.data_shift if scaling == "data" else 0.0
    return scale_array(dims, attr, scaling), np.float32(shift)


def _usual_scaling(md: MemoryDesc) -> Scaling:
    """For a descriptor that no primitive made: only gate weights have five axes."""
    return "weights" if len(md.dims) == 5 else "data"


def _saturate(values: Array, dtype: DataType) -> Array:
    limits = np.iinfo(dtype.numpy)
    return np.asarray(np.clip(values, limits.min, limits.max)).astype(dtype.numpy)
