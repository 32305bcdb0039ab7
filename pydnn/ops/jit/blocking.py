"""The rules that size blocks and share out work, each a pure function. They never change a result
by more than the order of a sum."""

from collections.abc import Sequence
from typing import NamedTuple

from pydnn.core.arithmetic import ceil_div, round_up

MOST_VECTORS = 8
"""Per block. The lines of a tile's output are all prefetched at once, so there must be few."""

WIDEST = 4
"""Vectors per turn of a long loop."""

_LEAST_SHARE = 8000  # cycles: several times what it costs to hand work to another core
_BYTES_PER_CYCLE = 16  # into a core, from beyond its own caches
_TILES_PER_SMALL_BLOCK = 8


def useful_threads(cycles: float, threads: int) -> int:
    return max(1, min(threads, int(cycles / _LEAST_SHARE)))


def cycles(operations: float, lanes: int, traffic: float) -> float:
    """A rough cost: two vector operations a cycle, and `traffic` bytes to move."""
    return operations / (2 * lanes) + traffic / _BYTES_PER_CYCLE


def axis_to_split(grains: Sequence[int], threads: int) -> int:
    """The first, and so outermost, axis that divides about evenly; failing that the longest."""
    even = (i for i, count in enumerate(grains) if count % threads == 0 or count >= 6 * threads)
    return next(even, grains.index(max(grains)))


class Gemm(NamedTuple):
    """A convolution as a product. A *unit* is the least that a thread takes of the channels."""

    pixels: int
    units: int
    macs: int
    """Per pixel and unit."""
    unit_bytes: int
    """Weights per unit."""
    pixel_bytes: int
    """New input per output pixel."""
    shares_input: bool
    """Whether all units read the same input, which groups do not."""


def thread_grid(gemm: Gemm, lanes: int, threads: int) -> tuple[int, int]:
    """Into how many parts to cut the pixels and the units, so that the largest share ends soonest.

    A cut through the pixels has both sides read all weights; one through the units, all input.
    """

    def share(grid: tuple[int, int]) -> float:
        pixels, units = ceil_div(gemm.pixels, grid[0]), ceil_div(gemm.units, grid[1])
        inputs = pixels * gemm.pixel_bytes * (1 if gemm.shares_input else units)
        return cycles(pixels * units * gemm.macs, lanes, inputs + units * gemm.unit_bytes)

    threads = useful_threads(share((1, 1)), threads)
    return min(((parts, threads // parts) for parts in range(threads, 0, -1)), key=share)


def block_vectors(vector_bytes: int, pixels: int, tile_rows: int, l2: int) -> int:
    """How many vectors of weights meet a block of pixels before the next are read. They take a
    quarter of L2, unless a single tile uses them only once."""
    if pixels <= tile_rows:
        return MOST_VECTORS
    return max(2, min(MOST_VECTORS, l2 // 4 // vector_bytes & -2))


def block_pixels(pixels: int, pixel_bytes: int, weight_bytes: int, tile_rows: int, l2: int) -> int:
    """How many pixels meet all weights before the next are read.

    If the weights stay in L2, then few, so that the output is written almost in order. Otherwise
    each block fetches the weights again, so as many as half of L2 holds the input of.
    """
    least = _TILES_PER_SMALL_BLOCK * tile_rows
    most = least if weight_bytes <= l2 // 2 else max(least, l2 // 2 // pixel_bytes)
    blocks = max(1, round(pixels / most))
    return round_up(ceil_div(pixels, blocks), tile_rows)


def unrolled_taps(kernel: int, stride: int, dilation: int) -> int:
    """The taps of a kernel row that are held in registers, so that neighbouring outputs share the
    loads of their overlapping windows. Seven of them and eight sums leave one register."""
    return kernel if dilation == 1 and stride <= 2 and stride < kernel <= 7 else 1
