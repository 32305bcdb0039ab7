"""Integer arithmetic for sizes and partitions. All but `split` take a `Size` too."""

from itertools import pairwise
from typing import NamedTuple, overload

from pydnn.core.sizes import Dim


class Interval(NamedTuple):
    """A `range` whose ends may be sizes."""

    start: Dim
    stop: Dim

    @property
    def size(self) -> Dim:
        return self.stop - self.start


@overload
def ceil_div(count: int, step: int) -> int: ...
@overload
def ceil_div(count: Dim, step: Dim) -> Dim: ...
def ceil_div(count: Dim, step: Dim) -> Dim:
    return (count + step - 1) // step


@overload
def round_up(count: int, step: int) -> int: ...
@overload
def round_up(count: Dim, step: Dim) -> Dim: ...
def round_up(count: Dim, step: Dim) -> Dim:
    return ceil_div(count, step) * step


def divide(count: Dim, parts: int, grain: int = 1) -> list[Interval]:
    """Cut at multiples of `grain` into exactly `parts` even intervals, some perhaps empty.

    It leaves no guard.
    """
    grains = ceil_div(count, grain)
    cuts = [grains * part // parts * grain for part in range(parts)]
    return [Interval(start, stop) for start, stop in pairwise([*cuts, count])]


def split(count: int, parts: int, grain: int = 1) -> list[range]:
    """Cut range(count) at multiples of `grain` into at most `parts` even, non-empty ranges."""
    grains = ceil_div(count, grain)
    parts = min(parts, grains)
    cuts = [grains * part // parts * grain for part in range(parts)]
    return [range(start, stop) for start, stop in pairwise([*cuts, count])]
