"""Convolution and the inner product on the GEMM tile, without im2col.

A row of the product is an output pixel, and its operand is the window where it lies in a
channel-last image: each run of contiguous taps is one segment of the reduction. Tiles take pixels
in order, across the ends of rows and images, so a 7×7 output wastes nothing. An input that needs
padding, transposing or widening is first copied.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from pydnn.codegen.compile import kernel
from pydnn.codegen.dsl import (
    F32,
    Address,
    Arguments,
    Pointer,
    Span,
    Value,
    Variable,
    cases,
    loop,
    minimum,
    select,
    spans,
)
from pydnn.codegen.gemm import PANEL, Tiles, tile_rows
from pydnn.codegen.isa import Isa, l2_bytes
from pydnn.codegen.runtime import Node, Planning
from pydnn.core.arithmetic import ceil_div, split
from pydnn.core.dtypes import DataType
from pydnn.ops.jit import blocking
from pydnn.ops.jit.elementwise import copied
from pydnn.ops.jit.epilogue import Epilogue, Output, Writer
from pydnn.ops.jit.nest import Shares, together
from pydnn.ops.jit.views import CHANNEL_LAST, JitOp, View
from pydnn.ops.jit.weights import FilterLayout
from pydnn.ops.spatial import FilterDesc
from pydnn.ops.window import as_plane


class _Cursor:
    """Walks the windows of successive output pixels, without a division or a branch."""

    def __init__(self, walk: Sequence[Value], pixel: Value) -> None:
        self._height, self._width, self._image_step, self._row_step, self._step = walk
        line, x = pixel // self._width, pixel % self._width
        image, y = line // self._height, line % self._height
        self._x, self._y = Variable(x), Variable(y)
        self._offset = Variable(image * self._image_step + y * self._row_step + x * self._step)
        self._next_row = self._row_step - self._width * self._step
        self._next_image = self._image_step - self._height * self._row_step

    def take(self) -> Value:
        """The offset of this window in bytes. Moves on to the next."""
        offset, x = self._offset.value, self._x.value + 1
        ends_row = x.equals(self._width)
        y = self._y.value + select(ends_row, 1, 0)
        ends_image = y.equals(self._height)
        self._x.value, self._y.value = select(ends_row, 0, x), select(ends_image, 0, y)
        jumps = select(ends_row, self._next_row, 0) + select(ends_image, self._next_image, 0)
        self._offset.value = offset + self._step + jumps
        return offset


@kernel
def convolve(args: Arguments, isa: Isa, epilogue: Epilogue) -> None:
    """Some pixels times some output channels (`columns`) of some groups."""
    lanes, pitch = isa.lanes, blocking.MOST_VECTORS * isa.lanes
    src, walk = args.pointer("src", F32), args.integers("walk", 5)
    (first, stop), groups, (left, right) = (
        args.integers(n, 2) for n in ("pixels", "groups", "columns")
    )
    depth, units, group_bytes = args.integers("group", 3)
    block_pixels, block_columns = args.integers("block", 2)
    tiles, writer = Tiles(args, isa, pitch * F32.size), Writer(args, epilogue)
    sums = Pointer.on_stack(F32, tiles.max_rows * pitch)

    with (
        loop(first, stop, block_pixels) as block,
        loop(*groups) as group,
        loop(left, right, block_columns) as column,
    ):
        width, channel = minimum(right - column, block_columns), group * units + column
        panel = tiles.panel(column // lanes).plus_bytes(group * group_bytes)
        cursor = _Cursor(walk, block)
        with tiles.row_tiles(minimum(stop - block, block_pixels)) as (row, rows):
            pixel = block + row
            with loop(rows) as i:
                tiles.place_row(i, cursor.take())
                writer.prefetch(pixel + i, channel, width)
            tiles.multiply(src + group * depth, rows, panel, (width + lanes - 1) // lanes, sums)
            for at, _, count in spans(0, width, lanes):
                write = writer.channels(Span(channel + at, lanes, count))
                with cases() as case:
                    if count is None:
                        with case(rows.equals(tiles.max_rows)):
                            for n in range(tiles.max_rows):
                                write(pixel + n, (sums + at + n * pitch).load(lanes))
                    with case(), loop(rows) as i:
                        write(pixel + i, (sums + at + i * pitch).load(lanes))


class JitGemm(JitOp[FilterDesc]):
    def layout(self, name: str) -> FilterLayout:
        return FilterLayout.of(self.desc, self.isa)

    def nodes(self, planning: Planning) -> list[Node]:
        weights, packing = self.layout("weights").packing(planning, self.view(planning, "weights"))
        src, copies = self._operand(planning)
        output = Output(self, planning)
        return [
            *together(packing, *copies, output.before),
            *together(self._products(planning, src, weights, output)),
            *together(output.after),
        ]

    def _operand(self, planning: Planning) -> tuple[View, list[Shares]]:
        """src as channel-last f32 with its padding, and the jobs that make it so."""
        src, (height, width) = self.view(planning, "src").as_image(), as_plane(self.desc.axes)
        is_padded = height.is_padded or width.is_padded
        if src.dtype is DataType.f32 and src.is_contiguous(1) and not is_padded:
            return src, []
        copy = View.scratch(planning, (*src.dims[:2], height.extent, width.extent), CHANNEL_LAST)
        rows, columns = height.covered, width.covered
        band = copy.part(2, rows)
        borders = [
            copy.part(2, range(rows.start)),
            copy.part(2, range(rows.stop, height.extent)),
            band.part(3, range(columns.start)),
            band.part(3, range(columns.stop, width.extent)),
        ]
        zero = planning.constant(np.zeros(1, np.float32))
        moves = [(border, View(zero, border.dims, (0, 0, 0, 0))) for border in borders]
        used = src.part(2, range(len(rows))).part(3, range(len(columns)))
        moves.append((band.part(3, columns), used))
        return copy, [copied(self.isa, planning.threads, to, source) for to, source in moves]

    def _products(self, planning: Planning, src: View, weights: Address, output: Output) -> Shares:
        filter, (height, width) = self.layout("weights"), as_plane(self.desc.axes)
        (image, _, down, along), lanes = src.strides, self.isa.lanes
        offsets = np.add.outer(
            np.arange(height.kernel, dtype=np.int64) * height.dilation * down,
            np.arange(width.kernel, dtype=np.int64) * width.dilation * along,
        ).ravel()
        merged = next(
            run
            for run in (filter.taps, width.kernel, 1)
            if np.all(np.diff(offsets.reshape(-1, run)) == filter.depth * F32.size)
        )
        panels = filter.panels(merged)
        shared = {
            "src": src.address,
            "walk": (height.out, width.out, image, height.stride * down, width.stride * along),
            "group": (filter.depth, filter.units, panels.size),
            **panels.product(weights, planning.constant(offsets[::merged])).arguments(),
            **output.arguments,
        }

        gemm = self._gemm(filter)
        pixel_parts, unit_parts = blocking.thread_grid(gemm, lanes, planning.threads)
        if filter.groups > 1:
            channels = [(part, range(filter.units)) for part in split(filter.groups, unit_parts)]
        else:
            channels = [(range(1), part) for part in split(filter.units, unit_parts, PANEL * lanes)]
        run, rows, l2, shares = (
            convolve(self.isa, output.epilogue),
            tile_rows(self.isa.geometry),
            l2_bytes(),
            [],
        )
        for pixels, (groups, columns) in itertools.product(
            split(gemm.pixels, pixel_parts), channels
        ):
            weight_bytes = len(groups) * ceil_div(len(columns), PANEL * lanes) * panels.pitch
            block = (
                blocking.block_pixels(len(pixels), gemm.pixel_bytes, weight_bytes, rows, l2),
                blocking.block_vectors(panels.pitch // PANEL, len(pixels), rows, l2) * lanes,
            )
            ranges = {"pixels": pixels, "groups": groups, "columns": columns}
            bounds = {name: (part.start, part.stop) for name, part in ranges.items()}
            shares.append([run(shared, **bounds, block=block)])
        return shares

    def _gemm(self, filter: FilterLayout) -> blocking.Gemm:
        """Threads divide the groups if there are several, and otherwise the panels."""
        panels, (height, width) = filter.panels(), as_plane(self.desc.axes)
        count, is_grouped = ceil_div(panels.vectors, PANEL), filter.groups > 1
        unit_bytes = panels.pitch * (count if is_grouped else 1)
        new_taps = [min(a.kernel, a.stride) if a.out > 1 else a.kernel for a in (height, width)]
        return blocking.Gemm(
            pixels=self.desc.src.dims[0] * height.out * width.out,
            units=filter.groups if is_grouped else count,
            macs=unit_bytes // filter.dtype.size,
            unit_bytes=unit_bytes,
            pixel_bytes=filter.depth * F32.size * new_taps[0] * new_taps[1],
            shares_input=not is_grouped,
        )
