"""The kernel for a product: loops around the GEMM tile, and the epilogue.

The *rows* of a product are all its loops that share one matrix of weights, and the *groups* those
that do not. Tiles take rows in order, across the ends of their loops, so a 7×7 image wastes
nothing. A row's operand stays where it lies: each contiguous run of it is one segment of the sum.
"""

import contextlib
import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pydnn.codegen.compile import kernel
from pydnn.codegen.dsl import (
    F32,
    I64,
    U8,
    Arguments,
    Int,
    Pointer,
    Value,
    Variable,
    loop,
    minimum,
    select,
    spans,
)
from pydnn.codegen.gemm import PANEL, Tiles, prefetch_run
from pydnn.codegen.machine import Isa
from pydnn.lower.emit.access import Lanes, Storage, register_type, stored
from pydnn.lower.emit.lines import Line, run
from pydnn.lower.nests.code import at_this_step, places_of, read

MOST_VECTORS = 8
"""Columns in a block. The lines of a tile's results are prefetched at once, so they must be few."""

LEFT, WEIGHTS, PRODUCT = range(3)
"""The first lines. The first two are also the first views."""


class RowPattern(enum.Enum):
    """How a view moves from row to row."""

    STILL = enum.auto()
    EVEN = enum.auto()
    """As if the rows were one loop."""
    UNEVEN = enum.auto()


class ProductForm(NamedTuple):
    lines: tuple[Line, ...]
    walks: tuple[RowPattern, ...]
    column_strides: tuple[int | None, ...]
    """Of each view, unless it is an argument."""
    row_loops: int
    group_loops: int
    tail: int | None
    """The columns of the last vector, if they are known: 0 for none."""
    prefetches: bool
    is_stepped: bool
    """In a chain, a call takes only the block of the outermost loop at the current step."""


class _RowCounter:
    """Counts through the rows' loops without a division or a branch."""

    def __init__(self, sizes: Sequence[Value], first: Value) -> None:
        self._sizes, self._indices = sizes, list[Variable]()
        for size in reversed(sizes[1:]):
            self._indices.insert(0, Variable(first % size))
            first //= size
        self._indices.insert(0, Variable(first))

    def offset(self, strides: Sequence[Value]) -> Value:
        terms = [index.value * stride for index, stride in zip(self._indices, strides, strict=True)]
        return sum(terms[1:], terms[0])

    def advance(self) -> None:
        carry: Int = 1
        for index, size in zip(self._indices[:0:-1], self._sizes[:0:-1], strict=True):
            wraps = (index.value + carry).equals(size)
            index.value, carry = select(wraps, 0, index.value + carry), select(wraps, 1, 0)
        self._indices[0].value += carry


class _ResultVector(NamedTuple):
    """One vector of results, as the `Memory` of the epilogue."""

    places: Sequence[Pointer]
    strides: Sequence[Int]
    lanes: Lanes

    def load(self, line: Line, shift: Value | None) -> Value:
        slot = line.slot or 0
        return read(line, self.places[slot], self.strides[slot], self.lanes, shift)

    def store(self, line: Line, value: Value, shift: Value | None) -> None:
        slot = line.slot or 0
        stored(Storage(line.dtype), self.places[slot], self.strides[slot], self.lanes, value, shift)


@kernel
def product(args: Arguments, isa: Isa, form: ProductForm) -> None:
    """A range of the rows, by a range of the columns, for all groups."""
    accesses = [line for line in form.lines if line.is_access]
    places, slots = places_of(args, form.lines), range(len(accesses))
    (first, stop), (left, right) = args.integers("rows", 2), args.integers("columns", 2)
    block_rows, block_columns = args.integers("blocking", 2)
    if form.is_stepped:
        outermost, *inner = args.integers("row_sizes", form.row_loops)
        places, count = at_this_step(args, places, outermost)
        stop = math.prod(inner, start=count)
    tile = _Tile(args, isa, form, accesses)
    with loop(first, stop, block_rows, is_outer=True) as block, contextlib.ExitStack() as groups:
        for axis in range(form.group_loops):
            index = groups.enter_context(loop(args.scope("groups").integer(axis), is_outer=True))
            strides = args.scope("group_strides").integers(axis, len(accesses))
            places = [places[slot].plus_bytes(index * strides[slot]) for slot in slots]
        with loop(left, right, block_columns, is_outer=True) as column:
            tile.begin(block)
            with tile.tiles.row_tiles(minimum(stop - block, block_rows)) as (row, rows):
                width = minimum(right - column, block_columns)
                tile.compute(places, block + row, rows, column, width)


class _Tile:
    def __init__(
        self, args: Arguments, isa: Isa, form: ProductForm, accesses: Sequence[Line]
    ) -> None:
        self._args, self._form, self._lanes, self._accesses = args, form, isa.lanes, accesses
        self._pitch = MOST_VECTORS * isa.lanes
        self.tiles = Tiles(args, isa, self._pitch * F32.size)
        self._sums = args.temporary(
            register_type(form.lines[PRODUCT].dtype), self.tiles.max_rows * self._pitch
        )
        self._column_strides = [
            args.scope("column_strides").integer(slot) if stride is None else stride
            for slot, stride in enumerate(form.column_strides)
        ]
        self._row_strides = {
            slot: args.scope("row_strides").integers(slot, form.row_loops)
            for slot, walk in enumerate(form.walks)
            if walk is not RowPattern.STILL
        }
        uneven = [slot for slot, walk in enumerate(form.walks) if walk is RowPattern.UNEVEN]
        self._offsets = {slot: Pointer.on_stack(I64, self.tiles.max_rows) for slot in uneven}
        if form.walks[LEFT] is RowPattern.EVEN:
            self.tiles.space_rows(self._row_strides[LEFT][-1])

    def begin(self, row: Value) -> None:
        if self._offsets:
            self._rows = _RowCounter(self._args.integers("row_sizes", self._form.row_loops), row)

    def compute(
        self, places: Sequence[Pointer], top: Value, rows: Value, column: Value, width: Value
    ) -> None:
        form, lanes, tiles = self._form, self._lanes, self.tiles
        corners = [
            at.plus_bytes(top * self._row_strides[slot][-1]) if walk is RowPattern.EVEN else at
            for slot, (at, walk) in enumerate(zip(places, form.walks, strict=True))
        ]
        corners = self._moved_along(corners, column)
        if self._offsets or form.prefetches:
            with loop(rows) as row:
                self._enter_row(row, corners, width)
        panel = corners[WEIGHTS].plus_bytes(column // (PANEL * lanes) * tiles.panel_pitch)
        tiles.multiply(corners[LEFT], rows, panel, (width + lanes - 1) // lanes, self._sums)
        for at, _, count in spans(0, width, lanes, is_outer=True):
            if count is None or form.tail != 0:
                used = None if count is None else form.tail or count
                self._finish(self._moved_along(corners, at), at, rows, Lanes(lanes, used))

    def _enter_row(self, row: Value, corners: Sequence[Pointer], width: Value) -> None:
        for slot, offsets in self._offsets.items():
            offsets[row] = offset = self._rows.offset(self._row_strides[slot])
            if slot == LEFT:
                self.tiles.place_row(row, offset)
        if self._offsets:
            self._rows.advance()
        if not self._form.prefetches:
            return
        for slot, at in [*enumerate(self._moved_down(corners, row))][PRODUCT:]:
            size = np.dtype(self._accesses[slot].dtype).itemsize
            if (
                self._form.column_strides[slot] == size
                and self._form.walks[slot] is not RowPattern.STILL
            ):
                prefetch_run(at.view(U8), width * size)

    def _finish(self, places: Sequence[Pointer], at: Value, rows: Value, lanes: Lanes) -> None:
        """What is the same in all rows, such as a bias, is loaded once."""
        lines, strides = self._form.lines, self._column_strides
        epilogue, vector = range(PRODUCT + 1, len(lines)), _ResultVector(places, strides, lanes)
        held = {
            index: vector.load(line, None)
            for index in epilogue
            if (line := lines[index]).op in ("load", "count") and not line.operands
            if self._form.walks[line.slot or 0] is RowPattern.STILL
        }
        with loop(rows) as row:
            values = held | {PRODUCT: (self._sums + at + row * self._pitch).load(lanes.width)}
            vector = vector._replace(places=self._moved_down(places, row))
            run(lines, epilogue, values, vector, self._args)

    def _moved_along(self, places: Sequence[Pointer], columns: Value) -> list[Pointer]:
        pairs = zip(places, self._column_strides, strict=True)
        return [
            at if isinstance(n, int) and not n else at.plus_bytes(columns * n) for at, n in pairs
        ]

    def _moved_down(self, places: Sequence[Pointer], row: Value) -> list[Pointer]:
        moved = [*places]
        for slot, strides in self._row_strides.items():
            offset = self._offsets[slot][row] if slot in self._offsets else row * strides[-1]
            moved[slot] = moved[slot].plus_bytes(offset)
        return moved
