"""Weights in 8 bits: how they are fitted, and how those of a quantized file are recognised.

A product sums over the *depth* of its weights. One axis of that runs along the input's channels.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.graph.graph import base_of
from pydnn.graph.node import Node
from pydnn.graph.passes.constants import array_of, is_constant

_LEAST_WEIGHTS = 8192
_LARGEST_CODE = 127
_COARSE, _SPOILED = 0.02, 0.04
"""Relative errors: beyond the first the depth is cut into blocks, and beyond the second kept."""
_LEAST_BLOCK, _MOST_BLOCKS = 32, 8
_OUTLIER = 40
_NARROW_BAND, _SELECTIVE = 1 / 16, 0.97
_SAMPLED_FILTERS = 64


class WeightAxes(NamedTuple):
    depth: tuple[int, ...]
    channels: int | None
    """The one of those along which a scale can move to the input."""


MATRIX = WeightAxes((0,), 0)


class Coded(NamedTuple):
    """Weights, as rows · (codes + offsets) · columns. All four have the same number of axes."""

    codes: Array
    rows: Array
    """They vary along the channels alone."""
    columns: Array
    offsets: Array
    """These two do not vary along the depth."""

    def decoded(self) -> Array:
        return (self.rows * ((self.codes + self.offsets) * self.columns)).astype(np.float32)


def is_too_few(weights: int, saves_bytes: bool = False) -> bool:
    """So few stay in the first-level cache, or near it. Still fewer take little room."""
    return weights < _LEAST_WEIGHTS // (8 if saves_bytes else 1)


def fitted(weights: Array, axes: WeightAxes) -> Coded:
    """Rows come first, since those of inputs in different units lie orders of magnitude apart."""
    sizes = np.abs(weights)
    rows = np.ones((1,) * weights.ndim, np.float32)
    if axes.channels is not None:
        others = tuple(axis for axis in range(weights.ndim) if axis != axes.channels)
        # With the maximum, one outlier would coarsen its row. With the mean, a sparse row would
        # coarsen its columns.
        fourth_powers = np.square(np.square(sizes, dtype=np.float64))
        rows = (fourth_powers.mean(others, keepdims=True) ** 0.25).astype(np.float32)
    divisors = np.where(rows > 0, rows, 1)
    columns = (sizes / divisors).max(axes.depth, keepdims=True) / np.float32(_LARGEST_CODE)
    exact = weights / divisors / np.where(columns > 0, columns, 1)
    codes = _balanced(exact, np.broadcast_to(rows, weights.shape), axes.depth)
    return Coded(codes, rows, columns, np.zeros_like(columns))


def _balanced(exact: Array, rows: Array, depth: tuple[int, ...]) -> Array:
    """Rounded so that each column's errors add up to little, for inputs that are far from 0, as
    levels in decibels and rectified values are. The weights nearest to a half go the other way."""
    last = tuple(range(-len(depth), 0))
    shape = np.moveaxis(exact, depth, last).shape
    exact, rows = (
        np.moveaxis(x, depth, last).reshape(*shape[: -len(depth)], -1) for x in (exact, rows)
    )
    codes = np.rint(exact)
    excess = ((codes - exact) * rows).sum(-1, keepdims=True)
    way = -np.sign(excess)
    leaning = (exact - codes) * way
    order = np.argsort(-leaning, -1, kind="stable")
    steps = np.take_along_axis(np.where(leaning > 0.25, rows, 0), order, -1)
    is_turned = np.zeros(codes.shape, bool)
    np.put_along_axis(
        is_turned, order, (steps.cumsum(-1) - steps / 2 < abs(excess)) & (steps > 0), -1
    )
    codes = np.clip(codes + way * is_turned, -_LARGEST_CODE, _LARGEST_CODE).astype(np.int8)
    return np.moveaxis(codes.reshape(shape), last, depth)


def in_blocks(weights: Array, axes: WeightAxes) -> list[Coded]:
    """As few blocks of channels as 8 bits need. There are none for weights that those would
    spoil."""
    if not np.isfinite(weights).all() or _has_outliers(weights) or _is_selective(weights, axes):
        return []
    blocks = [whole := fitted(weights, axes)]
    units = np.where(whole.rows * whole.columns > 0, whole.rows * whole.columns, np.inf)
    norm = np.linalg.norm(weights / units)
    error = np.linalg.norm((whole.decoded() - weights) / units)
    while error > _COARSE * norm and axes.channels is not None:
        count, channels = 2 * len(blocks), weights.shape[axes.channels]
        if count > _MOST_BLOCKS or channels < count * _LEAST_BLOCK:
            break
        blocks = [fitted(part, axes) for part in np.array_split(weights, count, axes.channels)]
        decoded = np.concatenate([block.decoded() for block in blocks], axes.channels)
        error = np.linalg.norm((decoded - weights) / units)
    return blocks if error <= _SPOILED * norm else []


def _has_outliers(weights: Array) -> bool:
    """Such weights amplify some inputs so much that the errors of the others come to matter."""
    sizes = np.abs(weights[weights != 0], dtype=np.float64)
    return bool(sizes.size and sizes.max() > _OUTLIER * np.sqrt(np.mean(sizes**2)))


def _is_selective(weights: Array, axes: WeightAxes) -> bool:
    """Whether most filters pass a narrow band, as those of a Fourier basis do. Rounding would let
    the rest of a loud signal into a quiet band."""
    depth = math.prod(weights.shape[axis] for axis in axes.depth)
    filters = np.moveaxis(weights, axes.depth, range(-len(axes.depth), 0)).reshape(-1, depth)
    sample = filters[:: max(len(filters) // _SAMPLED_FILTERS, 1)]
    powers = np.sort(np.abs(np.fft.rfft(sample * np.hanning(depth))) ** 2)
    band = math.ceil(_NARROW_BAND * powers.shape[1])
    is_narrow = powers[:, -band:].sum(1) > _SELECTIVE * powers.sum(1)
    return bool(is_narrow.mean() > 0.5)


class _Factors(NamedTuple):
    """(codes − zeros) · each scale. All have the shape of their node, mostly by broadcasting."""

    codes: Array
    zeros: Array
    scales: tuple[Array, ...]

    def mapped(self, function: Callable[[Array], Array]) -> "_Factors":
        return _Factors(function(self.codes), function(self.zeros), (*map(function, self.scales),))


def recognised(weights: Node, axes: WeightAxes) -> Coded | None:
    """For weights that the graph computes from 8-bit codes, exactly."""
    if not is_constant(weights) or not all(isinstance(n, int) for n in weights.shape):
        return None
    if (found := _factors(weights)) is None:
        return None
    rows = columns = np.ones((1,) * weights.ndim, np.float32)
    for scale in map(_compact, found.scales):
        if all(scale.shape[axis] == 1 for axis in axes.depth):
            columns = columns * scale
        elif axes.channels is not None and scale.size == scale.shape[axes.channels]:
            rows = rows * scale
        else:
            return None
    zeros = _compact(found.zeros).astype(np.int16)
    if any(zeros.shape[axis] > 1 for axis in axes.depth):
        return None
    centred = found.codes - zeros
    if centred.min() >= -128 and centred.max() <= 127:
        return Coded(centred.astype(np.int8), rows, columns, np.zeros_like(columns))
    middle = np.int16(128 if found.codes.dtype == np.uint8 else 0)
    codes = (found.codes - middle).astype(np.int8)
    return Coded(codes, rows, columns, (middle - zeros).astype(np.float32))


def _factors(x: Node) -> _Factors | None:
    if x.op == "cast" and x.inputs[0].dtype in (np.int8, np.uint8):
        codes = array_of(x.inputs[0])
        return _Factors(codes, np.broadcast_to(np.float32(0), codes.shape), ())
    if x.kind == "view":
        below = _factors(x.inputs[0])
        return below and below.mapped(lambda array: x.operator.numpy(array, **x.attrs))
    if x.op == "concat":
        parts = [*itertools.takewhile(bool, map(_factors, x.inputs))]
        kinds = {(part.codes.dtype, len(part.scales)) for part in parts if part}
        if len(parts) < len(x.inputs) or len(kinds) > 1:
            return None
        arrays = zip(
            *((part.codes, part.zeros, *part.scales) for part in parts if part), strict=True
        )
        codes, zeros, *scales = (np.concatenate(each, x.attrs["axis"]) for each in arrays)
        return _Factors(codes, zeros, (*scales,))
    if x.op == "subtract" and (found := _factors(x.inputs[0])) and not found.scales:
        zero = _factors(x.inputs[1])
        is_plain = zero and not zero.scales and not _compact(found.zeros).any()
        return found._replace(zeros=zero.codes) if zero and is_plain else None
    for coded, scale in (x.inputs, x.inputs[::-1]) if x.op == "multiply" else ():
        if base_of(coded).size >= base_of(scale).size and (found := _factors(coded)):
            return found._replace(scales=(*found.scales, array_of(scale)))
    return None


def _compact(array: Array) -> Array:
    """With size 1 along the axes where nothing changes."""
    for axis in range(array.ndim):
        first = array[(*[slice(None)] * axis, slice(1))]
        if array.strides[axis] == 0 or (array == first).all():
            array = first
    return array
