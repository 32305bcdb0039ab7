"""Integer arithmetic for sizes and partitions."""

from itertools import pairwise


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step


def split(count: int, parts: int, grain: int = 1) -> list[range]:
    """Cut range(count) at multiples of `grain` into at most `parts` even, non-empty ranges."""
    grains = ceil_div(count, grain)
    parts = min(parts, grains)
    cuts = [grains * part // parts * grain for part in range(parts)]
    return [range(start, stop) for start, stop in pairwise([*cuts, count])]
