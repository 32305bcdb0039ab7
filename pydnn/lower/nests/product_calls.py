"""From a product's nest to calls of its kernel: segments, blocks, and a part for each thread."""

import itertools
from collections.abc import Sequence

import numpy as np

from pydnn.codegen.abi import NOWHERE, Address, Count
from pydnn.codegen.compile import Call
from pydnn.codegen.dsl import F32
from pydnn.codegen.gemm import PANEL, Product, multiply, tile_rows
from pydnn.codegen.gemm.deep import is_deep
from pydnn.codegen.machine import Isa
from pydnn.codegen.program import Tensor, useful_threads
from pydnn.core.arithmetic import Interval, ceil_div, divide, round_up
from pydnn.core.memory import CACHE_LINE, dense_strides
from pydnn.core.sizes import Dim, example
from pydnn.graph.node import S64, volume
from pydnn.lower.nests.buffers import COUNTING, Locate, View
from pydnn.lower.nests.code import Code
from pydnn.lower.nests.context import Context
from pydnn.lower.nests.nest_calls import nest_tasks, operands, simple_stride
from pydnn.lower.nests.product_kernel import (
    LEFT,
    MOST_VECTORS,
    PRODUCT,
    WEIGHTS,
    ProductForm,
    RowPattern,
    product,
)
from pydnn.lower.nests.steps import Nest, Role, load, store
from pydnn.lower.nests.tiling import cycles

_TILES_PER_SMALL_BLOCK = 8
_LONGEST_TABLE = 1 << 16  # of offsets that a plan holds


class _Gemm:
    """A product's loops by their use, and what its parts cost."""

    def __init__(self, nest: Nest, context: Context, outermost: int | None = None) -> None:
        self.nest, self._lanes, self.is_stepped = nest, context.isa.lanes, outermost is not None
        self._speed = context.caches.mixed_speed
        views, free = nest.views, nest.axes(Role.FREE)
        free.sort(key=lambda axis: (axis != outermost, -abs(example(views[-1].strides[axis]))))
        self.row_axes = [axis for axis in free if views[WEIGHTS].strides[axis] == 0]
        self.group_axes = [axis for axis in free if axis not in self.row_axes]
        (self.column_axis,) = nest.axes(Role.COLUMNS)
        self.rows, self.columns = nest.size(self.row_axes), nest.sizes[self.column_axis]
        self.groups = nest.size(self.group_axes)
        self.depth_loops, self.panel_pitch, self.format = nest.body[PRODUCT].attrs
        self.depth = volume(size for size, _ in self.depth_loops)
        self.weight_size = views[WEIGHTS].buffer.dtype.itemsize
        steps = [abs(example(views[LEFT].strides[axis])) for axis in self.row_axes]
        self.row_bytes = max(1, min([example(self.depth) * F32.size // self.format.group, *steps]))
        vectors = example(self.rows * self.groups * ceil_div(self.columns, self._lanes))
        self._per_vector = round(cycles(nest, context.isa) / max(1, vectors))

    def arithmetic(self, rows: Dim, columns: Dim, groups: Dim) -> Dim:
        """In cycles, of two multiply-adds each."""
        vectors = groups * rows * ceil_div(columns, self._lanes)
        return vectors * (self.depth // self.format.group + 2 * self._per_vector) // 2

    def cycles(self, rows: Dim, columns: Dim, groups: Dim) -> Dim:
        """With the traffic of both operands."""
        weights = round_up(columns, self._lanes) * self.depth * self.weight_size
        traffic = groups * (weights + rows * self.row_bytes)
        return self.arithmetic(rows, columns, groups) + traffic // self._speed

    def grid(self, threads: int) -> tuple[int, int]:
        """Into how many parts to cut the rows, and the groups or the columns, so that the largest
        ends soonest. A cut through the rows has both sides read all weights."""
        rows, columns, groups = map(example, (self.rows, self.columns, self.groups))

        def largest_part(grid: tuple[int, int]) -> int:
            height, others = ceil_div(rows, grid[0]), grid[1]
            if self.group_axes:
                outer = max(1, example(self.nest.sizes[self.group_axes[0]]))
                return example(
                    self.cycles(height, columns, ceil_div(outer, others) * groups // outer)
                )
            width = round_up(ceil_div(columns, others), PANEL * self._lanes)
            return example(self.cycles(height, min(columns, width), 1))

        return min(((n, threads // n) for n in range(threads, 0, -1)), key=largest_part)


def product_cycles(nest: Nest, context: Context) -> Dim:
    """What a second thread could save. One that has slept has no weights in its cache, so the time
    that those take to arrive counts for little."""
    gemm = _Gemm(nest, context)
    return gemm.arithmetic(gemm.rows, gemm.columns, gemm.groups) + nest.weight_bytes // CACHE_LINE


def product_tasks(nest: Nest, context: Context, locate: Locate) -> list[list[Call]]:
    gemm, lanes = _Gemm(nest, context), context.isa.lanes
    total = gemm.cycles(gemm.rows, gemm.columns, gemm.groups)
    if context.outgrows_cache:
        total += (
            gemm.groups
            * gemm.columns
            * gemm.depth
            * gemm.weight_size
            // context.caches.evicted_speed
        )
    row_parts, other_parts = gemm.grid(useful_threads(example(total), context.planning.threads))
    if gemm.group_axes:
        axis, whole = gemm.group_axes[0], Interval(0, gemm.columns)
        cuts = divide(nest.sizes[axis], other_parts)
        others = [(nest.part(axis, cut.start, cut.size), whole) for cut in cuts]
    else:
        others = [(nest, cut) for cut in divide(gemm.columns, other_parts, PANEL * lanes)]
    return [
        _calls(gemm, part, rows, columns, context, locate)
        for rows, (part, columns) in itertools.product(divide(gemm.rows, row_parts), others)
        if 0 not in (rows.size, columns.size, *part.sizes)
    ]


def stepped_product_calls(
    nest: Nest, axis: int, rows: Interval, context: Context, locate: Locate, is_far: bool
) -> list[Call]:
    """The calls for a product in a chain. It `is_far` unless each block's results take the place of
    the last one's."""
    gemm = _Gemm(nest := nest.part(axis, rows.start, rows.size), context, axis)
    whole = Interval(0, gemm.rows), Interval(0, gemm.columns)
    return _calls(gemm, nest, *whole, context, locate, is_far)


def _calls(
    gemm: _Gemm,
    nest: Nest,
    rows: Interval,
    columns: Interval,
    context: Context,
    locate: Locate,
    is_far: bool = True,
) -> list[Call]:
    isa, code = context.isa, Code.of(nest.statements)
    views = code.views
    axes: list[int | None] = [*gemm.row_axes] or [None]
    row_sizes = tuple(1 if axis is None else nest.sizes[axis] for axis in axes)
    row_strides = tuple(view.on_axes(axes).strides for view in views)
    walks = [_walk(row_sizes, strides) for strides in row_strides]
    walks[LEFT] = RowPattern.UNEVEN if walks[LEFT] is RowPattern.UNEVEN else RowPattern.EVEN
    results = example(gemm.rows * gemm.columns * gemm.groups) * F32.size
    form = ProductForm(
        code.lines,
        tuple(walks),
        tuple(simple_stride(view, gemm.column_axis) for view in views),
        len(axes),
        len(gemm.group_axes),
        _tail(gemm.columns, isa),
        results > context.caches.l2_bytes // 2 and is_far,
        gemm.is_stepped,
    )
    run, segments = _segments(gemm.depth_loops, F32.size // gemm.format.group)
    table, filling = _offsets(segments, context)
    tiles = multiply(isa, gemm.format, is_deep(gemm.format, gemm.depth))
    count = volume(size for size, _ in segments)
    arguments = {
        "product": Product(
            tiles, NOWHERE, gemm.panel_pitch, Count(run // gemm.format.group), count, table
        ),
        "rows": rows,
        "columns": columns,
        "blocking": _block(gemm, rows.size, example(columns.size), context),
        "row_sizes": row_sizes,
        "row_strides": row_strides,
        "column_strides": tuple(view.strides[gemm.column_axis] for view in views),
        "groups": tuple(nest.sizes[axis] for axis in gemm.group_axes),
        "group_strides": tuple(tuple(v.strides[axis] for v in views) for axis in gemm.group_axes),
    }
    return [*filling, product(isa, form)(arguments | operands(code, context, locate))]


def _tail(columns: Dim, isa: Isa) -> int | None:
    """With masked stores, a count that is an argument costs nothing, and more steps share code."""
    tail = columns % isa.lanes
    return tail if isinstance(tail, int) and not (tail and isa.target.has("avx512bw")) else None


def _walk(sizes: Sequence[Dim], strides: Sequence[Dim]) -> RowPattern:
    if all(stride == 0 for stride in strides):
        return RowPattern.STILL
    even = tuple(step * strides[-1] for step in dense_strides(sizes, 1))
    return RowPattern.EVEN if even == tuple(strides) else RowPattern.UNEVEN


def _segments(loops: Sequence[tuple[Dim, Dim]], size: int) -> tuple[Dim, list[tuple[Dim, Dim]]]:
    """How many terms of this size lie side by side, and the loops around those."""
    run: Dim = 1
    outer = [(count, stride) for count, stride in loops if count != 1]
    while outer and outer[-1][1] == run * size:
        run *= outer.pop()[0]
    return run, outer


def _offsets(loops: Sequence[tuple[Dim, Dim]], context: Context) -> tuple[Address, list[Call]]:
    """The table of where each segment begins, and the calls that fill it if it depends on sizes."""
    if not loops:
        return NOWHERE, []
    sizes, strides = zip(*loops, strict=True)
    if (
        all(isinstance(number, int) for number in sizes + strides)
        and volume(sizes) <= _LONGEST_TABLE
    ):
        offsets = np.tensordot(strides, np.indices(sizes), 1).astype(S64)
        return context.planning.constant(offsets), []
    table: Tensor = context.planning.scratch_tensor(sizes, S64)
    offset = load(View(COUNTING, 0, strides))
    nest = Nest(sizes, (Role.FREE,) * len(sizes), (offset, store(View.of(table), offset)))
    tasks = nest_tasks([nest], 1, context, lambda view: table.address.plus(view.offset))
    return table.address, [call for task in tasks for call in task]


def _block(gemm: _Gemm, rows: Dim, columns: int, context: Context) -> tuple[int, int]:
    """The rows that meet all weights before the next are read, and the columns that meet those.

    Those columns' weights take a quarter of L2, unless a single tile uses them only once. If all
    weights stay in L2, the rows are few, so that results are written almost in order. Otherwise
    each block fetches the weights again, so they are as many as half of L2 holds the operand of.
    """
    height, lanes, l2 = tile_rows(context.isa.geometry), context.isa.lanes, context.caches.l2_bytes
    column_bytes = max(1, example(gemm.depth)) * gemm.weight_size
    vectors = max(PANEL, min(MOST_VECTORS, l2 // 4 // (column_bytes * lanes) & -PANEL))
    most = _TILES_PER_SMALL_BLOCK * height
    if column_bytes * columns * example(gemm.groups) > l2 // 2:
        most = max(most, l2 // 2 // gemm.row_bytes)
    if isinstance(rows, int):
        vectors = MOST_VECTORS if rows <= height else vectors
        most = ceil_div(rows, max(1, round(rows / most)))
    return round_up(most, height), vectors * lanes
