"""Resize and Upsample, one axis after another. Coordinates are f32, as in ONNX Runtime."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

import pydnn.graph as G
from pydnn.core.errors import InvalidArguments
from pydnn.core.sizes import Dim, equal
from pydnn.frontends.onnx.known import Numbers, floats
from pydnn.frontends.onnx.model import Operation
from pydnn.frontends.onnx.operators.shapes import sizes_of
from pydnn.frontends.onnx.table import axes_of, expect, operator
from pydnn.graph import Node
from pydnn.graph.operators.views import along

_TIE_MARGIN = 1e-6
"""A coordinate this near to a half is a tie that f32 has missed. ONNX Runtime has this margin."""
_ROUNDINGS: dict[str, Callable[[Node], Node]] = {
    "round_prefer_floor": lambda x: G.floor(x) + G.cast(_past_half(x) > _TIE_MARGIN, x.dtype),
    "round_prefer_ceil": lambda x: G.floor(x) + G.cast(_past_half(x) >= -_TIE_MARGIN, x.dtype),
    "floor": G.floor,
    "ceil": lambda x: -G.floor(-x),
}
_TRANSFORMATIONS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)


def _past_half(x: Node) -> Node:
    return x - G.floor(x) - 0.5


def _real(size: Dim) -> Node:
    return G.cast(G.size_value(size), G.F32)


class _ResizedAxis(NamedTuple):
    old: Dim
    new: Dim
    scale: float | None
    """None, if it follows from the sizes."""
    region: Sequence[float] = (0, 1)

    @classmethod
    def scaled(cls, old: Dim, scale: float) -> "_ResizedAxis":
        expect(0 < scale < math.inf, f"a scale is {scale}")
        above, below = scale.as_integer_ratio()
        if below <= 256:  # the product is exact, so the size can stay a symbol
            return cls(old, old * above // below, scale)
        # A scale such as 1/300 is a rounded fraction. Unless it was rounded far down, the product
        # in f32 has the fraction's whole part, up to sizes that f32 nearly cannot tell apart.
        near = Fraction(scale).limit_denominator(1 << 12)
        if -(2**-25) < 1 - near / Fraction(scale) <= 2**-24 and old * near.numerator < 1 << 22:
            return cls(old, old * near.numerator // near.denominator, scale)
        return cls(old, int(np.float32(int(old)) * np.float32(scale)), scale)

    def sources(self, transformation: str) -> Node:
        """Where in the input each element of the result lies."""
        x, old, new = G.cast(G.iota(self.new), G.F32), _real(self.old), _real(self.new)
        scale = new / old if self.scale is None else G.constant(self.scale, G.F32)
        start, end = self.region
        match transformation:
            case "asymmetric":
                return x / scale
            case "tf_half_pixel_for_nn":
                return (x + 0.5) / scale
            case "half_pixel_symmetric":
                return old / 2 * (1 - new / (scale * old)) + (x + 0.5) / scale - 0.5
            case "align_corners":
                return x * (old - 1) / (new - 1) if self.new > 1 else x
            case "tf_crop_and_resize" if self.new > 1:
                return start * (old - 1) + x * (end - start) * (old - 1) / (new - 1)
            case "tf_crop_and_resize":
                return x + 0.5 * (start + end) * (old - 1)
        is_first = transformation == "pytorch_half_pixel" and self.new <= 1
        return x if is_first else (x + 0.5) / scale - 0.5


def _interpolated(x: Node, axis: int, sources: Node, rounding: str | None) -> Node:
    """Linearly, or else to the nearest by this rounding. `gather` clamps what lies outside."""
    if rounding:
        return G.gather(x, G.cast(_ROUNDINGS[rounding](sources), G.S64), axis)
    sources = G.clip(sources, 0, _real(x.shape[axis] - 1))
    low = G.cast(sources, G.S64)
    weight = along(G.cast(sources - G.floor(sources), x.dtype), axis, x.ndim)
    return G.gather(x, low, axis) * (1 - weight) + G.gather(x, low + 1, axis) * weight


def _targets(extents: G.Shape, sizes: Sequence[Dim], policy: str) -> list[_ResizedAxis]:
    if policy == "stretch":
        return [_ResizedAxis(old, new, None) for old, new in zip(extents, sizes, strict=True)]
    ratios = [int(new) / int(old) for old, new in zip(extents, sizes, strict=True)]
    scale = (min if policy == "not_larger" else max)(ratios)
    return [_ResizedAxis(old, math.floor(scale * int(old) + 0.5), scale) for old in extents]


@operator(
    "Resize",
    "Upsample",
    mode=("nearest", "linear"),
    antialias=(0,),
    nearest_mode=_ROUNDINGS,
    coordinate_transformation_mode=_TRANSFORMATIONS,
    keep_aspect_ratio_policy=("stretch", "not_larger", "not_smaller"),
    cubic_coeff_a=None,
    exclude_outside=None,
)
def resize(
    x: Node,
    *inputs: Node | None,
    op: Operation,
    mode: str,
    scales: Numbers | None = None,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "asymmetric",
    nearest_mode: str | None = None,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
) -> Node:
    given = [None if each is None or equal(each.size, 0) else each for each in inputs]
    is_old = op.opset < 11 or op.op_type == "Upsample"
    region, factors, sizes = ([None] * is_old + given + [None] * 3)[:3]
    chosen = axes_of(x, axes or range(x.ndim))
    extents = tuple(x.shape[axis] for axis in chosen)
    scales = scales if factors is None else factors
    if sizes is not None and scales is None:
        targets = _targets(extents, sizes_of(sizes), keep_aspect_ratio_policy)
    elif scales is not None and sizes is None:
        targets = [_ResizedAxis.scaled(*pair) for pair in zip(extents, floats(scales), strict=True)]
    else:
        raise InvalidArguments("expected either scales or sizes")
    is_crop = coordinate_transformation_mode == "tf_crop_and_resize"
    y = x if mode == "nearest" or x.dtype.kind == "f" else G.cast(x, G.F32)
    is_inside = G.constant(True)
    for index, (axis, target) in enumerate(zip(chosen, targets, strict=True)):
        if is_crop and region is not None:
            target = target._replace(region=floats(region)[index :: len(chosen)])
        elif target.scale in (None, 1) and equal(target.old, target.new):
            continue
        sources = target.sources(coordinate_transformation_mode)
        rounding = nearest_mode or ("ceil" if (target.scale or 1) < 1 else "floor")
        y = _interpolated(y, axis, sources, rounding if mode == "nearest" else None)
        is_inside &= along((sources >= 0) & (sources <= _real(target.old - 1)), axis, x.ndim)
    return G.cast(G.where(is_inside, y, extrapolation_value) if is_crop else y, x.dtype)
