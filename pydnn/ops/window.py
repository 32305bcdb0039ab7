"""One spatial axis of a sliding window. Convolution and pooling are described by these."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pydnn.core.errors import InvalidArguments
from pydnn.core.values import integer, sequence

_LARGEST = 2**40  # far beyond use, and kernels can still add such numbers
_MOST_POSITIONS = 2**56  # so that offsets in bytes fit 64 bits


class Axis(NamedTuple):
    """Tap t of output o lies at `o * stride - before + t * dilation`."""

    size: int = 1
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    """Negative where the end of the input is left out."""
    out: int = 1

    @property
    def reach(self) -> int:
        """What one window spans."""
        return (self.kernel - 1) * self.dilation + 1

    @property
    def extent(self) -> int:
        """What all windows span, padding included."""
        return (self.out - 1) * self.stride + self.reach

    @property
    def covered(self) -> range:
        """The part of the extent that is not padding."""
        return range(min(self.before, self.extent), min(self.before + self.size, self.extent))


def window_axes(
    dims: Sequence[int],
    kernel: object,
    strides: object,
    padding: object,
    dilations: object,
    ceil_mode: bool = False,
) -> tuple[Axis, ...]:
    """Each setting is one value, or one per axis. A padding may be a pair, (before, after)."""
    N, C, *sizes = dims
    settings = {"kernel": kernel, "strides": strides, "dilations": dilations}
    columns = [
        [_bounded(name, value, 1) for value in _per_axis(name, given, len(sizes))]
        for name, given in settings.items()
    ]
    paddings = map(_sides, _per_axis("padding", padding, len(sizes)))
    axes = tuple(
        _with_outputs(Axis(size, *rest, *sides), ceil_mode)
        for size, sides, *rest in zip(sizes, paddings, *columns, strict=True)
    )
    spans = [max(axis.extent, axis.size, axis.stride, axis.dilation) for axis in axes]
    if max(N, 1) * C * math.prod(spans) > _MOST_POSITIONS:
        raise InvalidArguments(
            f"src: expected at most {_MOST_POSITIONS} elements with its padding, strides and "
            f"dilations, got shape {(N, C, *spans)}"
        )
    return axes


def window_word(axes: Sequence[Axis]) -> str:
    """As benchdnn writes it, with dilation counted from 0."""
    return "".join(
        f"_i{x}{a.size}o{x}{a.out}k{x}{a.kernel}s{x}{a.stride}p{x}{a.before}d{x}{a.dilation - 1}"
        for x, a in zip("hw"[-len(axes) :], axes, strict=True)
    )


def _with_outputs(axis: Axis, ceil_mode: bool) -> Axis:
    if (room := axis.before + axis.size + axis.after - axis.reach) < 0:
        raise InvalidArguments(
            f"src: expected room for a window that spans {axis.reach}, got an axis of "
            f"{axis.size} with padding {axis.before, axis.after}"
        )
    out = room // axis.stride + 1
    # A last, partial window counts only if it begins before the input ends.
    if ceil_mode and room % axis.stride and out * axis.stride < axis.before + axis.size:
        out += 1
    return axis._replace(out=out)


def _per_axis(name: str, value: object, count: int) -> tuple[object, ...]:
    values = (value,) * count if np.isscalar(value) else sequence(name, value)
    if len(values) != count:
        raise InvalidArguments(f"{name}: expected one value or {count}, one an axis; got {value!r}")
    return values


def _sides(padding: object) -> tuple[int, int]:
    sides = (padding, padding) if np.isscalar(padding) else sequence("padding", padding)
    if len(sides) != 2:
        raise InvalidArguments(f"padding: expected a number or (before, after), got {padding!r}")
    return _bounded("padding", sides[0], 0), _bounded("padding", sides[1], -_LARGEST)


def _bounded(name: str, value: object, least: int) -> int:
    if (number := integer(name, value, least)) > _LARGEST:
        raise InvalidArguments(f"{name}: expected at most {_LARGEST}, got {number}")
    return number
