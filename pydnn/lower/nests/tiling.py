"""How a nest is laid onto vectors, and what it then costs. No choice here changes a result by more
than the order of a sum, so most look at the example's sizes and leave no guard."""

import math
import weakref
from typing import NamedTuple

from pydnn.codegen.machine import Isa
from pydnn.core.arithmetic import ceil_div
from pydnn.core.sizes import example, guard, least_value
from pydnn.graph.node import TABLE
from pydnn.lower.nests.buffers import COUNTING, View
from pydnn.lower.nests.steps import Nest, Role, Statement

WIDEST = 4
"""Vectors in an iteration of a long loop, so that their latencies overlap."""

MOST_TAPS = 7
"""Iterations of a reduced loop that are unrolled."""

_CALL = 60  # cycles, here and below
_LOOP = 4
_ACROSS_LANES = 12
_SQUARE = 4
_CHEAP_BODY = 10
_WORTH_BLOCKING = 30_000
_MOST_ROWS = 8
_ACCESS = 0.5  # for a load or a store


class Tiling(NamedTuple):
    """A tile is `rows` iterations of one loop by up to `vectors` vectors along another."""

    cycles: float
    lane_axis: int | None = None
    lanes: int = 1
    vectors: int = 1
    row_axis: int | None = None
    rows: int = 1
    is_square: bool = False
    """Whether what is contiguous along the rows is transposed in registers."""


_KNOWN: weakref.WeakKeyDictionary[Nest, tuple[Isa, Tiling]] = weakref.WeakKeyDictionary()


def cycles(nest: Nest, isa: Isa) -> float:
    """A nest's time, roughly, if all is in the cache. Of a product, only the epilogue counts."""
    return tiling(nest, isa).cycles


def tiling(nest: Nest, isa: Isa) -> Tiling:
    known = _KNOWN.get(nest)
    if known is None or known[0] is not isa:
        known = _KNOWN[nest] = isa, _best(nest, isa)
    return known[1]


def is_contiguous(view: View, axis: int) -> bool:
    return view.strides[axis] == (1 if view.buffer is COUNTING else view.buffer.dtype.itemsize)


def _best(nest: Nest, isa: Isa) -> Tiling:
    sizes = [max(1, example(size)) for size in nest.sizes]
    axes = nest.axes(Role.COLUMNS) or nest.axes(Role.FREE) + nest.axes(Role.REDUCED)
    choices = [_along(nest, sizes, axis, isa) for axis in axes]
    if nest.is_map:
        choices += filter(None, (_in_squares(nest, sizes, axis, isa) for axis in axes))
    scalar = Tiling(_CALL + math.prod(sizes) * (1 + _work(nest.statements)))
    best = min(choices, key=lambda choice: choice.cycles, default=scalar)
    return _blocked(nest, sizes, best, isa)


def _work(statements: tuple[Statement, ...]) -> float:
    accesses = sum(each.view is not None for each in statements)
    return accesses * _ACCESS + sum(TABLE[s.op].cycles for s in statements if s.op in TABLE)


def _along(nest: Nest, sizes: list[int], axis: int, isa: Isa) -> Tiling:
    size, is_fixed = sizes[axis], isinstance(nest.sizes[axis], int)
    lanes = min(isa.lanes, 1 << (size - 1).bit_length()) if is_fixed else isa.lanes
    used = size / ceil_div(size, lanes)

    def per_vector(statements: tuple[Statement, ...]) -> float:
        scattered = sum(1 + (s.op == "store") / 2 for s in statements if _is_scattered(s, axis))
        return _work(statements) + scattered * used

    total, body = math.prod(sizes), 0 if nest.is_product else per_vector(nest.body)
    results = total / math.prod(sizes[a] for a in nest.axes(Role.REDUCED))
    cycles = _CALL + total / used * body + total / size * _LOOP
    if nest.roles[axis] is Role.REDUCED:
        # Scalar work is quicker, and overlaps with the next result's loop.
        cycles += results * (_ACROSS_LANES + _work(nest.epilogue) / 4)
    else:
        cycles += results / used * per_vector(nest.epilogue)
    most = _CHEAP_BODY * (2 if nest.epilogue else 1)
    is_cheap = body + (nest.roles[axis] is Role.FREE) * per_vector(nest.epilogue) <= most
    return Tiling(cycles, axis, lanes, WIDEST if is_cheap else 1)


def _is_scattered(each: Statement, axis: int) -> bool:
    if each.view is None or each.view.buffer is COUNTING:
        return False
    is_shifted = len(each.operands) > (each.op == "store")
    simple = (0, -each.dtype.itemsize) if each.op == "load" else (0,)
    is_simple = each.view.strides[axis] in simple and not is_shifted
    return not (is_contiguous(each.view, axis) or is_simple)


def _in_squares(nest: Nest, sizes: list[int], axis: int, isa: Isa) -> Tiling | None:
    scattered = [each for each in nest.body if _is_scattered(each, axis)]
    if not scattered or _work(nest.body) > _CHEAP_BODY or _may_be_in_place(nest):
        return None
    if any(len(each.operands) > (each.op == "store") for each in scattered):
        return None
    views = [v for v in nest.views if v.buffer is not COUNTING and v.strides[axis] != 0]
    views = [view for view in views if not is_contiguous(view, axis)]
    row = next((a for a in range(len(sizes)) if all(is_contiguous(v, a) for v in views)), None)
    if row is None or any(view.buffer.dtype.kind == "b" for view in views):
        return None
    shortest = min(least_value(nest.sizes[axis]), least_value(nest.sizes[row]))
    if (side := min(isa.lanes, 1 << max(shortest, 1).bit_length() - 1)) < 4:
        return None
    guard(nest.sizes[axis], least=side)
    guard(nest.sizes[row], least=side)
    others = math.prod(sizes) / sizes[axis] / sizes[row]
    vectors = others * side * ceil_div(sizes[axis], side) * ceil_div(sizes[row], side)
    # Of two ways that are alike, the one that writes in order is better.
    transposing = sum(_SQUARE + (each.op == "store") for each in scattered)
    return Tiling(
        _CALL + vectors * (_work(nest.body) + transposing), axis, side, 1, row, side, True
    )


def _may_be_in_place(nest: Nest) -> bool:
    """A last tile overlaps the one before it, which would then read its own results."""
    given = [each for each in nest.statements if each.view and each.view.buffer.address]
    loaded, stored = (
        {each.view.strides for each in given if each.view and each.op == op}
        for op in ("load", "store")
    )
    return not loaded.isdisjoint(stored)


def _blocked(nest: Nest, sizes: list[int], plain: Tiling, isa: Isa) -> Tiling:
    """Where windows slide, or rows meet one matrix, the results of a tile share their loads."""
    reduced, axis = nest.axes(Role.REDUCED), plain.lane_axis
    if axis is None or axis in reduced or plain.cycles < _WORTH_BLOCKING:
        return plain
    if _work(nest.statements) > 2 * _CHEAP_BODY or any(_is_scattered(s, axis) for s in nest.body):
        return plain
    for row in nest.axes(Role.FREE):
        if (
            row != axis
            and sizes[row] > 2
            and (_slides(nest, row, reduced) or _shares_matrix(nest, row, axis))
        ):
            most = min(isa.geometry.registers // 4 + 2, _MOST_ROWS)
            rows = ceil_div(sizes[row], ceil_div(sizes[row], most))
            if _may_be_in_place(nest):
                rows = max(n for n in range(1, most + 1) if nest.sizes[row] % n == 0)
            if least_value(nest.sizes[row]) >= rows > 1:
                guard(nest.sizes[row], least=rows)
                return plain._replace(vectors=1, row_axis=row, rows=rows)
    return plain


def _shares_matrix(nest: Nest, row: int, axis: int) -> bool:
    """As in a product that the GEMM tile does not take."""
    pairs = [(s.view.strides[row], s.view.strides[axis]) for s in nest.body if s.view]
    return bool(nest.epilogue) and sorted((a != 0, b != 0) for a, b in pairs) == [(0, 1), (1, 0)]


def _slides(nest: Nest, row: int, reduced: list[int]) -> bool:
    taps = [a for a in reduced if isinstance(size := nest.sizes[a], int) and size <= MOST_TAPS]
    return any(
        view.strides[row] != 0 and view.strides[row] == view.strides[tap] * step
        for view in nest.views
        for tap in taps
        for step in range(1, min(3, example(nest.sizes[tap])))
    )
