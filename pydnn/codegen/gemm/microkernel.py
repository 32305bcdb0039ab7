"""The routine behind `Tiles`: every shape of tile, for one format of weights."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from pydnn.codegen.compile import routine
from pydnn.codegen.dsl import (
    F32,
    I8,
    Int,
    Pointer,
    Value,
    Variable,
    call,
    cases,
    constant,
    function,
    loop,
    minimum,
    pinned,
    shuffle,
    when,
    while_,
)
from pydnn.codegen.gemm.deep import define_deep
from pydnn.codegen.gemm.formats import PANEL, SignedDotInt8, WeightFormat
from pydnn.codegen.gemm.tile import (
    Deferred,
    TileField,
    can_interleave,
    interleave_size,
    panel_row_size,
    tile_rows,
)
from pydnn.codegen.machine import Isa
from pydnn.core.arithmetic import ceil_div
from pydnn.core.memory import CACHE_LINE

_SUMS_IN_FLIGHT = 8  # two multiply-add units, each four cycles deep
_PREFETCH_BYTES = 1024  # into the first-level cache. The hardware brings them as far as the second


@routine
def multiply(name: str, isa: Isa, format: WeightFormat, is_deep: bool = False) -> None:
    """`multiply(rows, vectors, operand, panel, sums, block)`: see `Tiles`."""
    heights = [1, *range(tile_rows(isa.geometry), 1, -1)]  # the commonest first
    for rows in heights:
        with function(f"{name}_{rows}_rows", 5, attributes="noinline") as (
            vectors,
            *addresses,
            block,
        ):
            product, done = _TileOperands.at(addresses, Pointer.at(block)), Variable(0)
            if rows == 1 and can_interleave(isa, format):
                _interleave_deferred(isa, format, product, done, vectors)
            for width in _widths(isa, format, rows):
                with loop(done.value, vectors - (width - 1), width, is_outer=True) as vector:
                    _tile(isa, format, rows, width, product.from_vector(vector, isa.lanes))
                    done.value = vector + width
    shallow = f"{name}_run" if is_deep else name
    with function(shallow, 6, attributes="alwaysinline") as (height, *rest), cases() as case:
        for rows in heights:
            with case(height.equals(rows)):
                call(f"{name}_{rows}_rows", *rest)
    if is_deep:
        define_deep(name, shallow, isa, format)


def _widths(isa: Isa, format: WeightFormat, rows: int) -> list[int]:
    """In vectors, widest first. More than a panel is for rows too few to fill the pipeline."""
    wide: Sequence[int] = (6, 4) if isa.target.is_wasm else (8, 6, 4)
    if isa.lanes == 1 and not format.sums.is_float:  # these sums share registers with addresses
        wide = [4] if rows == 1 else []
    return [width for width in wide if rows * width <= _SUMS_IN_FLIGHT] + [PANEL, 1]


def _sets_and_unrolling(isa: Isa, rows: int, width: int) -> tuple[int, int]:
    """A small tile keeps several sets of sums, lest it wait on its own results."""
    if isa.target.is_wasm:
        # V8 does all loads of an iteration first, so an unrolled one would spill.
        sets = ceil_div(_SUMS_IN_FLIGHT // 2, rows * max(width, PANEL))
        return sets, sets
    sets = ceil_div(_SUMS_IN_FLIGHT, rows * max(width, PANEL))
    if isa.lanes == 1 or (rows, width) == (tile_rows(isa.geometry), PANEL):
        return sets, 4 if rows <= 6 else 2
    # More would only compile longer.
    return sets, 1 if rows > 6 else max(sets, 2)


class _TileOperands(NamedTuple):
    left: Pointer
    weights: Pointer
    sums: Pointer
    block: Pointer

    @classmethod
    def at(cls, addresses: Sequence[Value], block: Pointer) -> "_TileOperands":
        left, weights, sums = (Pointer.at(address, I8) for address in addresses)
        return cls(left, weights, sums, block)

    def from_vector(self, vector: Value, lanes: int) -> "_TileOperands":
        weights = self.weights + vector // PANEL * self.block[TileField.PANEL_PITCH]
        return self._replace(weights=weights, sums=self.sums + vector * (lanes * F32.size))


class _Sums:
    """A tile's sums, in registers. With several `sets`, successive k groups alternate at them."""

    def __init__(
        self,
        isa: Isa,
        format: WeightFormat,
        shape: tuple[int, int],
        of: _TileOperands,
        sets: int = 1,
    ) -> None:
        self._lanes, self._format, self._of = isa.lanes, format, of
        self._rows, self._width = rows, width = shape
        self._row_size, self.depth = panel_row_size(isa.geometry, format), of.block[TileField.DEPTH]
        zero = constant(0, format.sums.vector(isa.lanes))
        self._sums = [
            [[Variable(zero) for _ in range(width)] for _ in range(rows)] for _ in range(sets)
        ]

    def aim(self, left_offset: Int = 0, first_group: Int = 0) -> None:
        """Begin a segment."""
        left, weights, _, block = self._of
        left, weights = left + left_offset, weights + first_group * self._row_size
        self._lefts = [left + block[TileField.ROWS + i] for i in range(self._rows)]
        count = ceil_div(self._width, PANEL)
        self._panels = [weights + block[TileField.PANEL_PITCH] * p for p in range(count)]

    def add(self, k: Value, ahead: int = 0, pin_from: int | None = 0) -> None:
        """Add the products of group `k + ahead`, and pin the sums to the registers from one on."""
        lanes, format, rows, width = self._lanes, self._format, self._rows, self._width
        set = ahead % len(self._sums)

        def left(i: int) -> Value:
            return (self._lefts[i].view(format.sums) + k + ahead).load().splat(lanes)

        def right(j: int) -> Value:
            return format.load(self._panel_row(j // PANEL, k, ahead), j % PANEL, lanes)

        def accumulate(i: int, j: int, a: Value, b: Value) -> None:
            total, number = self._sums[set][i][j], (set * rows + i) * width + j
            new = format.multiply_add(total.value, a, b)
            total.value = new if pin_from is None else pinned(new, pin_from + number)

        # The shorter side stays in registers, while the longer passes through one.
        if rows >= width:
            held = [right(j) for j in range(width)]
            for i in range(rows):
                passing = left(i)
                for j in range(width):
                    accumulate(i, j, passing, held[j])
        else:
            held = [left(i) for i in range(rows)]
            for j in range(width):
                passing = right(j)
                for i in range(rows):
                    accumulate(i, j, held[i], passing)

    def add_by_lane(self, k: Value) -> None:
        """`add` for as many groups as a vector has lanes. One load of a row serves them all."""
        lanes, format, width, (sums,) = self._lanes, self._format, self._width, self._sums
        panel_rows = [self._panel_row(0, k, lane) for lane in range(lanes)]
        held = [[format.load(row, j, lanes) for j in range(width)] for row in panel_rows]
        for i, left in enumerate(self._lefts):
            groups = (left.view(format.sums) + k).load(lanes)
            for lane, j in itertools.product(range(lanes), range(width)):
                factor = shuffle([groups], [lane] * lanes)
                new = format.multiply_add(sums[i][j].value, factor, held[lane][j])
                sums[i][j].value = pinned(new, i * width + j)

    def prefetch(self, k: Value, ahead: int) -> None:
        for line in range(-ahead * self._row_size % CACHE_LINE, self._row_size, CACHE_LINE):
            (self._panel_row(0, k, ahead) + (line + _PREFETCH_BYTES)).prefetch()

    def store(self) -> None:
        pitch = self._of.block[TileField.SUMS_PITCH]
        for i, j in itertools.product(range(self._rows), range(self._width)):
            parts = [each[i][j].value for each in self._sums]
            while len(parts) > 1:
                parts = [*parts[2:], parts[0] + parts[1]]
            row = (self._of.sums + pitch * i).view(self._format.sums)
            (row + j * self._lanes).store(parts[0])

    def _panel_row(self, panel: int, k: Value, ahead: int) -> Pointer:
        return self._panels[panel] + k * self._row_size + ahead * self._row_size


def _tile(isa: Isa, format: WeightFormat, rows: int, width: int, of: _TileOperands) -> None:
    sets, unroll = _sets_and_unrolling(isa, rows, width)
    sets = 1 if isa.lanes == 1 and not format.sums.is_float else sets
    is_roomy = min(rows, width) == 1 and format.sums.is_float and not format.pairs_columns
    is_by_lane = isa.geometry.multiplies_by_lane and sets == 1 and width <= PANEL
    if is_by_lane := is_by_lane and (format.group == 1 or isinstance(format, SignedDotInt8)):
        unroll = isa.lanes
    sums = _Sums(isa, format, (rows, width), of, sets)
    with loop(of.block[TileField.SEGMENTS], is_outer=True) as segment:
        sums.aim(Pointer.at(of.block[TileField.OFFSETS])[segment], segment * sums.depth)
        unrolled = sums.depth & -unroll
        with loop(0, unrolled, unroll) as k:
            if is_by_lane:
                sums.add_by_lane(k)
            for ahead in range(0 if is_by_lane else unroll):
                if rows > 4:  # Fewer have no load slots to spare.
                    sums.prefetch(k, ahead)
                sums.add(k, ahead, None if is_roomy else 0)
        if unroll > 1:
            with loop(unrolled, sums.depth) as k:
                sums.add(k)
    sums.store()


def _interleave_deferred(
    isa: Isa, format: WeightFormat, product: _TileOperands, done: Variable, vectors: Value
) -> None:
    """Do the first tiles of a one-row product, each together with a deferred panel."""
    size, record = interleave_size(isa.geometry), Pointer.at(product.block[TileField.DEFERRED])

    def has_both() -> Value:
        return (done.value + size <= vectors) & (record[Deferred.NEXT] < record[Deferred.STOP])

    with when(record.address > 0), while_(has_both):
        addresses = [record[field] for field in (Deferred.OPERAND, Deferred.WEIGHTS, Deferred.SUMS)]
        other = _TileOperands.at(addresses, record + Deferred.BLOCK)
        own = _Sums(isa, format, (1, size), product.from_vector(done.value, isa.lanes))
        deferred = _Sums(
            isa, format, (size, PANEL), other.from_vector(record[Deferred.NEXT], isa.lanes)
        )
        own.aim()
        deferred.aim()
        with loop(shared := minimum(own.depth, deferred.depth)) as k:
            own.add(k)
            deferred.add(k, pin_from=size)
        for sums, first_register in ((own, 0), (deferred, size)):
            with loop(shared, sums.depth) as k:
                sums.add(k, pin_from=first_register)
            sums.store()
        record[Deferred.NEXT] += PANEL
        done.value += size
