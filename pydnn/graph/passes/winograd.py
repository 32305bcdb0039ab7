"""Winograd's form of a 3 × 3 convolution: 16 multiplications for 2 × 2 outputs, in place of 36.

Along one axis, four inputs x and three taps g give two outputs:

    a = (x0 − x2)·g0, (x1 − x3)·−g2
    b = (x2 + x1)·(g0 + g1 + g2)/2, (x2 − x1)·(g0 − g1 + g2)/2
    y = a0 + b0 + b1, a1 + b0 − b1

An output takes only the inputs of its own window, and is about as accurate as the plain sum. Larger
tiles would have neither property.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pydnn.core.arithmetic import ceil_div
from pydnn.core.sizes import example
from pydnn.graph.graph import Graph
from pydnn.graph.node import F32, Node, broadcast, constant, reshape
from pydnn.graph.operators.moves import concat, pad
from pydnn.graph.operators.views import narrow, transpose, windows

_LEAST_CHANNELS = 24  # with fewer, the sums around the products cost what those save
_LEAST_TILES = 96  # with fewer, the time goes into reading the weights, which are now more
_LEAST_SIDE = 4  # in tiles


class _Neighbours(NamedTuple):
    """One or two neighbours along an axis, with a sign for each of the two results."""

    start: int
    size: int
    signs: tuple[int, int] = (1, 1)


_A = _Neighbours(0, 2), _Neighbours(2, 2, (-1, -1))
_B = _Neighbours(2, 1), _Neighbours(1, 1, (1, -1))
_Y = _Neighbours(0, 2), _Neighbours(2, 1), _Neighbours(3, 1, (1, -1))
_TAPS = np.array([[1, 0, 0], [0, 0, -1], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5]])


def winograd_convolutions(graph: Graph) -> Graph:
    return graph.rewritten(lambda node: _in_tiles(node) if gains_from_winograd(node) else node)


def gains_from_winograd(node: Node) -> bool:
    if node.op != "conv" or node.dtype != F32 or (w := node.inputs[1]).op != "constant":
        return False
    steps = *node.attrs["strides"], *node.attrs["dilations"], node.attrs["groups"]
    sides = [example(size) // 2 for size in node.shape[2:]]
    return (
        w.shape[2:] == (3, 3)
        and set(steps) == {1}
        and min(w.shape[:2]) >= _LEAST_CHANNELS
        and min(sides) >= _LEAST_SIDE
        and example(node.shape[0]) * math.prod(sides) >= _LEAST_TILES
        and any(isinstance(size, int) for size in node.shape[2:])
        and bool((abs(w.attrs["value"].array) < 2.0**120).all())
    )


def _in_tiles(conv: Node) -> Node:
    """Blocks of tiles go through all steps together. That needs a fixed size along a row of them,
    so a free axis comes first."""
    x, w = conv.inputs
    order = (0, 2, 3, 1) if isinstance(conv.shape[3], int) else (0, 3, 2, 1)
    N, height, width, M = (conv.shape[axis] for axis in order)
    rows, columns = ceil_div(height, 2), ceil_div(width, 2)
    (top, bottom), (left, right) = (conv.attrs["pads"][axis - 2] for axis in order[1:3])
    widths = (0, 0), (top, bottom + 2 * rows - height), (left, right + 2 * columns - width), (0, 0)
    tiles = windows(windows(pad(transpose(x, order), widths), 1, 4, 2), 2, 4, 2)
    tiles = transpose(tiles, (0, 1, 4, 5, 2, 3))  # [N, rows, 4, 4, columns, C]
    halves = [concat([_combined(tiles, a, b) for b in (_A, _B)], 3) for a in (_A, _B)]
    taps = w.attrs["value"].array.transpose(order)
    filters = np.einsum("ai,bj,mijc->abcm", _TAPS, _TAPS, taps, optimize=True)
    y = _combined(concat(halves, 2) @ constant(filters, F32), _Y, _Y)
    y = reshape(transpose(y, (0, 1, 2, 4, 3, 5)), (N, 2 * rows, 2 * columns, M))
    return transpose(narrow(narrow(y, 1, 0, height), 2, 0, width), map(order.index, range(4)))


def _combined(x: Node, down: Sequence[_Neighbours], across: Sequence[_Neighbours]) -> Node:
    """Axes 2 and 3 go from four values to two. It is one sum of views, and so becomes one loop."""
    shape = (*x.shape[:2], 2, 2, *x.shape[4:])

    def part(a: _Neighbours, b: _Neighbours) -> Node:
        values = broadcast(narrow(narrow(x, 2, a.start, a.size), 3, b.start, b.size), shape)
        signs = np.outer(a.signs, b.signs)[..., None, None]
        return values if (signs > 0).all() else values * constant(signs, F32)

    return functools.reduce(Node.__add__, itertools.starmap(part, itertools.product(down, across)))
