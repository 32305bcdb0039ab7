"""The end of a window's kernel: dst = relu(scale·sum + bias + residual), as a matrix of pixels.

`Output` is the planning side, and `Writer` the traced one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from pydnn.codegen.dsl import ELEMENTS, F32, Arguments, Format, Pointer, Span, Value
from pydnn.codegen.gemm import prefetch_run
from pydnn.codegen.runtime import Planning
from pydnn.core.dtypes import DataType
from pydnn.ops.jit.elementwise import copied, finish
from pydnn.ops.jit.nest import Shares
from pydnn.ops.jit.views import CHANNEL_LAST, JitOp, View


class Epilogue(NamedTuple):
    """What specializes a kernel."""

    dst: DataType
    residual: DataType | None
    vectors: tuple[str, ...]
    """Which of scale and bias there are."""
    is_quantized: bool
    relu: bool


class Output:
    """A dst or residual that is no matrix of pixels gets a channel-last copy: run `before` ahead of
    the kernel, and `after` behind it."""

    def __init__(self, op: JitOp[Any], planning: Planning) -> None:
        self.before: Shares = []
        self.after: Shares = []
        matrices = {}
        for name in ("dst", "residual") if "residual" in planning else ("dst",):
            matrices[name] = given = op.view(planning, name).as_image()
            if given.pixel_pitch() is None:
                matrices[name] = copy = View.scratch(planning, given.dims, CHANNEL_LAST)
                if name == "dst":
                    self.after = copied(op.isa, planning.threads, given, copy)
                else:
                    self.before = copied(op.isa, planning.threads, copy, given)
        vectors = tuple(name for name in ("scale", "bias") if name in planning)
        residual = matrices["residual"].dtype if "residual" in matrices else None
        step = op.problem.filter_step
        self.epilogue = Epilogue(matrices["dst"].dtype, residual, vectors, bool(step), op.desc.relu)
        self.arguments = {
            **{name: (view.address, view.pixel_pitch()) for name, view in matrices.items()},
            **{name: planning.tensor(name).address for name in vectors},
            "filter_step": step,
        }


class _Matrix:
    def __init__(self, args: Arguments, name: str, dtype: DataType) -> None:
        self._first, self._pitch = args.matrix(name, ELEMENTS[dtype])
        self.format = Format.of(dtype)

    def at(self, pixel: Value, channel: Value) -> Pointer:
        return self._first.plus_bytes(pixel * self._pitch) + channel


class Writer:
    def __init__(self, args: Arguments, epilogue: Epilogue) -> None:
        self._relu, self._dst = epilogue.relu, _Matrix(args, "dst", epilogue.dst)
        self._residual = _Matrix(args, "residual", epilogue.residual) if epilogue.residual else None
        self._vectors = {name: args.pointer(name, F32) for name in epilogue.vectors}
        self._step = args.real("filter_step") if epilogue.is_quantized else None

    def prefetch(self, pixel: Value, channel: Value, count: Value) -> None:
        for matrix in filter(None, [self._dst, self._residual]):
            prefetch_run(matrix.at(pixel, channel), count)

    def channels(self, span: Span) -> Callable[[Value, Value], None]:
        """`write(pixel, sums)` for some channels, whose scale and bias are loaded once, here."""
        channel, lanes, count = span
        held = {name: (at + channel).load(lanes, count) for name, at in self._vectors.items()}
        if self._step is not None:
            held["scale"] = held["scale"] * self._step if "scale" in held else self._step

        def write(pixel: Value, sums: Value) -> None:
            terms = dict(held)
            if matrix := self._residual:
                terms["residual"] = matrix.format.load(matrix.at(pixel, channel), lanes, count)
            result = finish(self._relu, sums, **terms)
            self._dst.format.store(self._dst.at(pixel, channel), result, count)

        return write
