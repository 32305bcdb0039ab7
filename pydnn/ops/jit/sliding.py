"""Depthwise convolution and pooling: a window slides over each channel of a channel-last image.

Lanes are channels. Inside a row, several outputs stay in registers and share their loads. At the
borders the loops over taps are cut short, so padding is never made.
"""

import enum
import math
from typing import Any, NamedTuple

import numpy as np

from pydnn.codegen.compile import kernel
from pydnn.codegen.dsl import (
    F32,
    Arguments,
    Format,
    Int,
    Span,
    Value,
    Variable,
    cases,
    fma,
    loop,
    maximum,
    minimum,
    select,
    spans,
    while_,
)
from pydnn.codegen.isa import Isa
from pydnn.codegen.runtime import Node, NumpyStep, Planning
from pydnn.core.arithmetic import ceil_div, split
from pydnn.core.dtypes import DataType
from pydnn.core.errors import Unimplemented
from pydnn.ops.base import OpProblem
from pydnn.ops.jit import blocking
from pydnn.ops.jit.elementwise import copied
from pydnn.ops.jit.epilogue import Epilogue, Output, Writer
from pydnn.ops.jit.nest import Shares, together
from pydnn.ops.jit.summation import RUN, Accumulators
from pydnn.ops.jit.views import CHANNEL_LAST, JitOp, View
from pydnn.ops.jit.weights import DepthwiseLayout
from pydnn.ops.spatial import FilterDesc, PoolDesc, PoolKind
from pydnn.ops.window import as_plane

_BLOCKS = (8, 4)  # outputs of a row that are computed together; the rest go one by one


class Reduction(enum.Enum):
    weighted = enum.auto()
    max = enum.auto()
    average = enum.auto()


class Window(NamedTuple):
    """What specializes the kernel."""

    reduction: Reduction
    src: DataType
    taps: int
    """Of a kernel row, unrolled: all, or 1."""
    stride: int
    """Along a row, if the taps are unrolled; else 1."""
    is_long: bool
    """Whether an output has more terms than one run of a sum."""


class _Axis(NamedTuple):
    """An `Axis` in a kernel, with src's stride along it in bytes."""

    size: Value
    kernel: Value
    stride: Value
    dilation: Value
    before: Value
    after: Value
    out: Value
    pitch: Value

    def start(self, output: Value) -> Value:
        return output * self.stride - self.before

    def taps(self, output: Value, low: Int = 0, high: Value | None = None) -> tuple[Value, Value]:
        """The range of an output's taps that fall between two positions: by default, into src."""
        first, stop = (
            minimum(
                (maximum(edge - self.start(output), 0) + self.dilation - 1) // self.dilation,
                self.kernel,
            )
            for edge in (low, self.size if high is None else high)
        )
        return first, stop


class _Slider:
    """The arguments of `slide`, and the code for some outputs of one row."""

    def __init__(self, args: Arguments, window: Window, epilogue: Epilogue) -> None:
        self.window, self.writer = window, Writer(args, epilogue)
        self.height, self.width = (_Axis(*args.integers(name, 8)) for name in ("height", "width"))
        self.src, self.image_pitch = args.pointer("src"), args.integer("image_pitch")
        if window.reduction is Reduction.weighted:
            self.weights, self.tap_pitch = args.pointer("weights", F32), args.integer("tap_pitch")
        if window.reduction is Reduction.average:
            self.counted = args.integers("counted", 4)

    def enter_row(self, row: Value) -> None:
        """Rows are numbered through the whole batch."""
        height = self.height
        image, y = row // height.out, row % height.out
        self.first_pixel, self.rows = row * self.width.out, height.taps(y)
        self.top = self.src.plus_bytes(image * self.image_pitch + height.start(y) * height.pitch)
        if self.window.reduction is Reduction.average:
            first, stop = height.taps(y, *self.counted[:2])
            self.counted_rows = stop - first

    def block(self, x: Value, outputs: int, channels: tuple[Value, Value], lanes: int) -> None:
        """Outputs whose windows lie wholly inside the row."""
        weight = self._weight_of_sum(x)
        for span in spans(*channels, lanes):
            sums = self._sums(x, outputs, span, (0, self.width.kernel), self.window.taps)
            self._write(x, span, sums, weight)

    def single(self, x: Value, channels: tuple[Value, Value], lanes: int) -> None:
        weight, columns = self._weight_of_sum(x), self.width.taps(x)
        for span in spans(*channels, lanes, blocking.WIDEST):
            self._write(x, span, self._sums(x, 1, span, columns, 1), weight)

    def _sums(
        self, x: Value, outputs: int, span: Span, columns: tuple[Int, Value], taps: int
    ) -> list[Value]:
        reduction, dtype, _, stride, is_long = self.window
        height, width, (channel, lanes, count) = self.height, self.width, span
        sums = Accumulators(outputs, lanes, is_long, -math.inf if reduction is Reduction.max else 0)
        corner = self.top.plus_bytes(width.start(x) * width.pitch + channel * dtype.size)
        down, along = height.dilation * height.pitch, width.dilation * width.pitch
        spacing = width.pitch if taps > 1 else width.stride * width.pitch
        with loop(*self.rows) as u, sums.runs(*columns, taps) as run, loop(*run, taps) as v:
            place, weights = corner.plus_bytes(u * down + v * along), []
            if reduction is Reduction.weighted:
                tap = self.weights + (u * width.kernel + v) * self.tap_pitch + channel
                weights = [(tap + self.tap_pitch * t).load(lanes, count) for t in range(taps)]
            for column in range((outputs - 1) * stride + taps):
                value = Format.of(dtype).load(place, lanes, count)
                for output, total in enumerate(sums.running):
                    if 0 <= (t := column - output * stride) < taps:
                        total.value = _reduce(reduction, total.value, value, weights[t : t + 1])
                place = place.plus_bytes(spacing)
        return sums.totals()

    def _weight_of_sum(self, x: Value) -> Value | None:
        if self.window.reduction is not Reduction.average:
            return None
        first, stop = self.width.taps(x, *self.counted[2:])
        return 1 / maximum(self.counted_rows * (stop - first), 1).to(F32)

    def _write(self, x: Value, span: Span, sums: list[Value], weight: Value | None) -> None:
        write = self.writer.channels(span)
        for output, total in enumerate(sums):
            write(self.first_pixel + x + output, total if weight is None else total * weight)


def _reduce(reduction: Reduction, total: Value, value: Value, weight: list[Value]) -> Value:
    if reduction is Reduction.max:
        return select(value.is_nan(), value, maximum(total, value))
    return fma(value, weight[0], total) if weight else total + value


@kernel
def slide(args: Arguments, isa: Isa, window: Window, epilogue: Epilogue) -> None:
    """Some rows, columns and channels of the output. `interior` lies within the columns."""
    slider = _Slider(args, window, epilogue)
    rows, (left, right), (low, high), (inner_left, inner_right) = (
        args.integers(name, 2) for name in ("rows", "columns", "channels", "interior")
    )
    with loop(*rows) as row:
        slider.enter_row(row)
        here = Variable(left)
        with while_(lambda: here.value < right), cases() as case:
            x = here.value
            for outputs in _BLOCKS:
                with case((x >= inner_left) & (x + outputs <= inner_right)):
                    slider.block(x, outputs, (low, high), isa.lanes)
                    here.value = x + outputs
            with case():
                slider.single(x, (low, high), isa.lanes)
                here.value = x + 1


def _sliding(
    op: JitOp[Any], planning: Planning, reduction: Reduction, before: Shares, **arguments: object
) -> list[Node]:
    src, (height, width) = op.view(planning, "src").as_image(), as_plane(op.desc.axes)
    (N, C, *_), lanes, output = src.dims, op.isa.lanes, Output(op, planning)
    copies = [before, output.before]
    if not src.is_contiguous(1):
        given, src = src, View.scratch(planning, src.dims, CHANNEL_LAST)
        copies.append(copied(op.isa, planning.threads, src, given))
    taps = blocking.unrolled_taps(width.kernel, width.stride, width.dilation)
    is_long = reduction is not Reduction.max and height.kernel * width.kernel > RUN
    window = Window(reduction, src.dtype, taps, width.stride if taps > 1 else 1, is_long)

    outputs = op.desc.dst.size
    traffic = (src.size + outputs) * src.dtype.size
    cycles = blocking.cycles(outputs * height.kernel * width.kernel, lanes, traffic)
    threads = blocking.useful_threads(cycles, planning.threads)
    sizes = {"rows": N * height.out, "columns": width.out, "channels": C}
    grains = {"rows": 1, "columns": _BLOCKS[0], "channels": blocking.WIDEST * lanes}
    counts = [ceil_div(sizes[name], grains[name]) for name in sizes]
    cut, shares = list(sizes)[blocking.axis_to_split(counts, threads)], []
    for part in split(sizes[cut], threads, grains[cut]):
        bounds = {name: (0, size) for name, size in sizes.items()} | {cut: (part.start, part.stop)}
        call = slide(op.isa, window, output.epilogue)(
            bounds | output.arguments | arguments,
            src=src.address,
            image_pitch=src.strides[0],
            height=(height, src.strides[2]),
            width=(width, src.strides[3]),
            interior=(width.interior.start, min(width.interior.stop, bounds["columns"][1])),
        )
        shares.append([call])
    return [*together(*copies), *together(shares), *together(output.after)]


class JitDepthwise(JitOp[FilterDesc]):
    def __init__(self, problem: OpProblem[FilterDesc]) -> None:
        if not 1 < problem.desc.groups == problem.desc.src.dims[1] == problem.desc.dst.dims[1]:
            raise Unimplemented("not depthwise")
        super().__init__(problem)

    def layout(self, name: str) -> DepthwiseLayout:
        return DepthwiseLayout(self.desc._owner, self.desc.weights.dtype, self.desc.weights.dims)

    def nodes(self, planning: Planning) -> list[Node]:
        weights, packing = self.view(planning, "weights"), Shares()
        address, pack = weights.address, self.layout("weights").pack
        if weights.strides and weights.dtype is DataType.s8:
            widened = planning.scratch_tensor([weights.size])
            tensors = [widened, planning.tensor("weights", contiguous=None)]
            planning.prologue.append(NumpyStep(lambda to, w: np.copyto(to, pack(w)), tensors))
            address = widened.address
        elif weights.strides:
            plain = weights.as_image()
            packed = View.scratch(planning, plain.dims, (1, 2, 3, 0))
            address, packing = packed.address, copied(self.isa, 1, packed, plain)
        return _sliding(
            self, planning, Reduction.weighted, packing, weights=address, tap_pitch=self.desc.groups
        )


class JitPool(JitOp[PoolDesc]):
    def nodes(self, planning: Planning) -> list[Node]:
        reduction = Reduction.max if self.desc.kind is PoolKind.max else Reduction.average
        counted = tuple(
            (r.start, r.stop) for r in map(self.desc._counted, as_plane(self.desc.axes))
        )
        return _sliding(self, planning, reduction, [], counted=counted)
