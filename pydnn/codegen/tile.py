"""The GEMM tile: a few rows times some vectors of packed weights, summed in registers.

Weights come in *panels*, [k group][2 vectors], so that the main tile, 6 rows by 2 vectors with 16
registers and 8 by 2 with 32, reads one stream. Few rows take several panels at once, to have enough
independent sums in flight. The reduction is a list of segments, each at its own offset from the
rows (the taps of a convolution, the gates of a gradient), and each row has an address of its own.

One routine per precision holds every shape of tile, and all kernels call it. It leaves a tile's
sums where the caller says, usually on the stack, and the caller's epilogue takes them from there
at once, still in the first-level cache.
"""

import contextlib
import enum
from collections.abc import Iterator
from typing import NamedTuple

from pydnn.codegen.control import Variable, call, cases, function, loop, while_
from pydnn.codegen.isa import Geometry, Isa
from pydnn.codegen.kernel import NOWHERE, Address, Arguments, Count, Kernel, routine
from pydnn.codegen.pointers import Pointer
from pydnn.codegen.precision import Precision
from pydnn.codegen.processor import pinned
from pydnn.codegen.values import I8, I64, Int, Value, constant, select
from pydnn.core.arithmetic import ceil_div

PANEL = 2
"""Vectors per panel."""

_UNROLL = 4
_SUMS_IN_FLIGHT = 8  # two multiply-add units, each four cycles deep


def tile_rows(geometry: Geometry) -> int:
    return 8 if geometry.registers >= 32 else 6


def panel_row_size(geometry: Geometry, precision: Precision) -> int:
    """The bytes of one k group of a panel."""
    return PANEL * geometry.lanes * precision.group * precision.weights.size


class Product(NamedTuple):
    """The right-hand side of a product, as a kernel's argument."""

    tiles: Kernel
    """`multiply(isa, precision)`."""
    weights: Address
    panel_pitch: int
    depth: Count
    """k groups per segment."""
    segments: int = 1
    offsets: Address = NOWHERE
    """For more than one segment: how many bytes past each row's address each begins, as i64."""

    def arguments(self, name: str = "product") -> dict[str, object]:
        return {name: (*self[:3], *self[4:]), f"{name}_depth": self.depth}


class _Field(enum.IntEnum):
    """What stays the same from tile to tile, in a block of words."""

    DEPTH = 0
    SEGMENTS = 1
    OFFSETS = 2
    PANEL_PITCH = 3
    SUMS_PITCH = 4
    ROWS = 5


class Tiles:
    """A kernel's handle on a `Product`."""

    def __init__(self, args: Arguments, isa: Isa, sums_pitch: Int, name: str = "product") -> None:
        """The sums of successive rows will lie `sums_pitch` bytes apart."""
        self.max_rows = tile_rows(isa.geometry)
        self._routine, buffer, offset, self.panel_pitch, segments, *offsets = args.words(name, 7)
        self.weights = args.resolve(buffer, offset)
        self._block = block = Pointer.on_stack(I64, _Field.ROWS + self.max_rows + 1)
        no_offset = block + (_Field.ROWS + self.max_rows)
        no_offset[0] = 0
        table = select(segments > 1, args.resolve(*offsets).address, no_offset.address)
        block[_Field.DEPTH] = args.count(f"{name}_depth")
        block[_Field.SEGMENTS], block[_Field.OFFSETS] = segments, table
        block[_Field.PANEL_PITCH], block[_Field.SUMS_PITCH] = self.panel_pitch, sums_pitch

    def place_row(self, row: Int, offset: Int) -> None:
        """From now on this row of a tile lies `offset` bytes past the operand's address."""
        (self._block + _Field.ROWS)[row] = offset

    def space_rows(self, pitch: Value) -> None:
        for row in range(self.max_rows):
            self.place_row(row, pitch * row)

    def panel(self, vector: Value) -> Pointer:
        """The weights from an even vector on."""
        return self.weights.plus_bytes(vector // PANEL * self.panel_pitch)

    def multiply(
        self, operand: Pointer, rows: Int, panel: Pointer, vectors: Int, sums: Pointer
    ) -> None:
        """sums[rows, vectors] = operand · weights, for 1 to `max_rows` rows and any vectors."""
        addresses = operand.address, panel.address, sums.address, self._block.address
        call(self._routine, rows, vectors, *addresses)

    @contextlib.contextmanager
    def row_tiles(self, count: Value) -> Iterator[tuple[Value, Value]]:
        """Loop over (first row, rows). Eight rows make 4 + 4, since a tile of 2 would be slow."""
        first, most = Variable(0), self.max_rows
        with while_(lambda: first.value < count):
            left = count - first.value
            rows = select(left >= 2 * most, most, select(left > most, (left + 1) // 2, left))
            yield first.value, rows
            first.value += rows


@routine
def multiply(name: str, isa: Isa, precision: Precision) -> None:
    """`multiply(rows, vectors, operand, panel, sums, block)`: see `Tiles`."""
    heights = range(tile_rows(isa.geometry), 0, -1)
    for rows in heights:
        with function(f"tile_{rows}_rows", 5) as (vectors, operand, panel, sums, block):
            done, words = Variable(0), Pointer.at(block)
            for width in _widths(rows):
                with loop(done.value, vectors - (width - 1), width) as vector:
                    weights = Pointer.at(panel + vector // PANEL * words[_Field.PANEL_PITCH], I8)
                    out = Pointer.at(sums, precision.sums) + vector * isa.lanes
                    _tile(isa, precision, rows, width, Pointer.at(operand, I8), weights, out, words)
                    done.value = vector + width
    with function(name, 6) as (height, *rest), cases() as case:
        for rows in heights:
            with case(height.equals(rows)):
                call(f"tile_{rows}_rows", *rest)


def _widths(rows: int) -> list[int]:
    """In vectors, widest first. Wider than a panel is only for rows too few to fill the pipeline."""
    return [width for width in (8, 4) if rows * width <= _SUMS_IN_FLIGHT] + [PANEL, 1]


def _tile(
    isa: Isa,
    precision: Precision,
    rows: int,
    width: int,
    operand: Pointer,
    weights: Pointer,
    out: Pointer,
    block: Pointer,
) -> None:
    lanes, row_size = isa.lanes, panel_row_size(isa.geometry, precision)
    depth, zero = block[_Field.DEPTH], constant(0, precision.sums.vector(lanes))
    # A small tile keeps several sets of sums, for alternate k, lest it wait on its own results.
    sets = min(_UNROLL, ceil_div(_SUMS_IN_FLIGHT, rows * max(width, PANEL)))
    is_roomy = min(rows, width) == 1 and precision.sums.is_float
    sums = [[[Variable(zero) for _ in range(width)] for _ in range(rows)] for _ in range(sets)]

    with loop(block[_Field.SEGMENTS]) as segment:
        start = operand + Pointer.at(block[_Field.OFFSETS])[segment]
        lefts = [(start + block[_Field.ROWS + i]).view(precision.sums) for i in range(rows)]
        first = weights + segment * depth * row_size
        panels = [first + block[_Field.PANEL_PITCH] * p for p in range((width + 1) // PANEL)]

        def step(k: Value, ahead: int, pins: bool) -> None:
            def left(i: int) -> Value:
                return (lefts[i] + k + ahead).load().splat(lanes)

            def right(j: int) -> Value:
                row = panels[j // PANEL] + k * row_size + ahead * row_size
                return precision.load(row, j % PANEL, lanes)

            def add(i: int, j: int, a: Value, b: Value) -> None:
                total = sums[ahead % sets][i][j]
                new, register = (
                    precision.multiply_add(total.value, a, b),
                    (ahead % sets * rows + i) * width + j,
                )
                total.value = pinned(new, register) if pins else new

            # The shorter side stays in registers, while the longer passes through one.
            if rows >= width:
                held = [right(j) for j in range(width)]
                for i in range(rows):
                    passing = left(i)
                    for j in range(width):
                        add(i, j, passing, held[j])
            else:
                held = [left(i) for i in range(rows)]
                for j in range(width):
                    passing = right(j)
                    for i in range(rows):
                        add(i, j, held[i], passing)

        unrolled = depth & -_UNROLL
        with loop(0, unrolled, _UNROLL) as k:
            for ahead in range(_UNROLL):
                step(k, ahead, pins=not is_roomy)
        with loop(unrolled, depth) as k:
            step(k, 0, pins=True)

    pitch = block[_Field.SUMS_PITCH]
    for i in range(rows):
        for j in range(width):
            parts = [each[i][j].value for each in sums]
            while len(parts) > 1:
                parts = [*parts[2:], parts[0] + parts[1]]
            (out.plus_bytes(pitch * i) + j * lanes).store(parts[0])
