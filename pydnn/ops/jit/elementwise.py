"""dst = relu(scale·src + bias + residual), element by element, between any layouts and types.

With nothing but src this is the copy that pads, transposes and converts for the other kernels.
"""

from collections.abc import Mapping
from typing import NamedTuple

from pydnn.codegen.compile import kernel
from pydnn.codegen.dsl import (
    F32,
    Arguments,
    Format,
    Value,
    fma,
    intrinsic,
    loop,
    maximum,
    minimum,
    spans,
)
from pydnn.codegen.gemm import transposed
from pydnn.codegen.isa import Isa
from pydnn.codegen.runtime import Node, Planning
from pydnn.core.dtypes import DataType
from pydnn.ops.base import Desc
from pydnn.ops.jit import blocking
from pydnn.ops.jit.nest import Nest, Shares, nested, together
from pydnn.ops.jit.views import JitOp, View
from pydnn.ops.pointwise import AddDesc, BatchNormDesc, ConcatDesc, ReluDesc, ReorderDesc

_STRIP = 64  # rows that a transposition reads side by side: their lines all stay in cache


def finish(
    relu: bool,
    src: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    residual: Value | None = None,
) -> Value:
    if scale is None:
        y = src if bias is None else src + bias
    else:
        y = src * scale if bias is None else fma(src, scale, bias)
    y = y if residual is None else y + residual
    return maximum(y, 0.0) if relu else y


def sqrt(x: Value) -> Value:
    return intrinsic(f"llvm.sqrt.{x.type.suffix}", x.type, x)


class Operand(NamedTuple):
    role: str
    """"dst", or a parameter of `finish`."""
    dtype: DataType
    is_repeated: bool
    """One value serves the whole innermost loop."""


@kernel
def map_vectors(
    args: Arguments, isa: Isa, operands: tuple[Operand, ...], relu: bool, depth: int
) -> None:
    """Each operand is contiguous or repeated in the innermost loop."""
    with nested(args, len(operands), depth, 1) as (places, [(size, *_)]):
        dst, *inputs = zip(operands, places, strict=True)
        held = {o.role: Format.of(o.dtype).load(at, 0) for o, at in inputs if o.is_repeated}
        for index, lanes, count in spans(0, size, isa.lanes, blocking.WIDEST):
            values = {
                role: held[role].splat(lanes)
                if is_repeated
                else Format.of(dtype).load(at.plus_bytes(index * dtype.size), lanes, count)
                for (role, dtype, is_repeated), at in inputs
            }
            to = dst[1].plus_bytes(index * dst[0].dtype.size)
            Format.of(dst[0].dtype).store(to, finish(relu, **values), count)


@kernel
def map_scalars(
    args: Arguments, isa: Isa, operands: tuple[Operand, ...], relu: bool, depth: int
) -> None:
    with nested(args, len(operands), depth, 0) as ([dst, *places], _):
        inputs = zip(operands[1:], places, strict=True)
        values = {o.role: Format.of(o.dtype).load(at, 0) for o, at in inputs}
        Format.of(operands[0].dtype).store(dst, finish(relu, **values))


@kernel
def copy_squares(args: Arguments, isa: Isa, to: DataType, source: DataType, depth: int) -> None:
    """dst is contiguous in the last loop and src in the one before; both hold whole vectors."""
    lanes = isa.lanes
    with (
        nested(args, 2, depth, 2) as ((dst, src), [(height, dst_pitch, _), (width, _, src_pitch)]),
        loop(0, width, _STRIP) as strip,
        loop(0, height, lanes) as i,
        loop(strip, minimum(strip + _STRIP, width), lanes) as j,
    ):
        corner = src.plus_bytes(j * src_pitch + i * source.size)
        rows = [
            Format.of(source).load(corner.plus_bytes(src_pitch * n), lanes) for n in range(lanes)
        ]
        corner = dst.plus_bytes(i * dst_pitch + j * to.size)
        for n, column in enumerate(transposed(rows)):
            Format.of(to).store(corner.plus_bytes(dst_pitch * n), column)


@kernel
def fold_statistics(args: Arguments, isa: Isa) -> None:
    """A batch norm as a·x + b."""
    names = "scale", "shift", "mean", "variance", "a", "b"
    *vectors, a, b = (args.pointer(name, F32) for name in names)
    epsilon = args.real("epsilon")
    for at, lanes, count in spans(0, args.integer("channels"), isa.lanes):
        scale, shift, mean, variance = ((vector + at).load(lanes, count) for vector in vectors)
        (a + at).store(slope := scale / sqrt(variance + epsilon), count)
        (b + at).store(fma(-slope, mean, shift), count)


def mapped(isa: Isa, threads: int, dst: View, relu: bool = False, **inputs: View) -> Shares:
    """`finish` on tensors of one shape: in vectors if the strides allow, else one by one."""
    views = {"dst": dst, **inputs}
    nest = Nest.over(list(views.values()))
    return (
        _mapped(isa, _threads(isa, threads, dst, len(views)), nest, views, relu) if dst.size else []
    )


def copied(isa: Isa, threads: int, dst: View, src: View) -> Shares:
    """Transposes in registers where the two are contiguous along different axes."""
    nest, lanes = Nest.over([dst, src]), isa.lanes
    *outer, inner = nest.loops
    across = [level for level, each in enumerate(outer) if each.strides[1] == src.dtype.size]
    if not (dst.size and across) or inner.strides[0] != dst.dtype.size:
        return mapped(isa, threads, dst, src=src)
    nest, views = nest.sink(across[0], below=1), {"dst": dst, "src": src}
    height, width = (each.size for each in nest.loops[-2:])
    rows, columns = height - height % lanes, width - width % lanes
    top, threads = nest.part(-2, range(rows)), _threads(isa, threads, dst, 2)
    squares = copy_squares(isa, dst.dtype, src.dtype, len(nest.loops))
    jobs = [top.part(-1, range(columns)).shares(squares, threads, [lanes, lanes])]
    for edge in top.part(-1, range(columns, width)), nest.part(-2, range(rows, height)):
        jobs.append(_mapped(isa, threads, edge, views, relu=False))
    return [
        [call for job in jobs for share in job[i : i + 1] for call in share] for i in range(threads)
    ]


def _mapped(isa: Isa, threads: int, nest: Nest, views: Mapping[str, View], relu: bool) -> Shares:
    steps = list(zip(views.items(), nest.loops[-1].strides, strict=True))
    operands = tuple(Operand(role, view.dtype, step == 0) for (role, view), step in steps)
    if all(step in (0, view.dtype.size) for (_, view), step in steps):
        return nest.shares(map_vectors(isa, operands, relu, len(nest.loops)), threads, [isa.lanes])
    if len(nest.loops) > 1 and nest.loops[-1].size < min(isa.lanes, nest.loops[-2].size):
        nest = nest.sink(-2)  # a short loop, as over three colours, would be mostly overhead
    return nest.shares(map_scalars(isa, operands, relu, len(nest.loops)), threads, [])


def _threads(isa: Isa, threads: int, dst: View, tensors: int) -> int:
    traffic = dst.size * dst.dtype.size * tensors
    return blocking.useful_threads(blocking.cycles(dst.size, isa.lanes, traffic), threads)


class _JitMap(JitOp[Desc]):
    def mapping(self, planning: Planning, relu: bool, **inputs: View) -> list[Node]:
        """An input whose layout is not dst's is first transposed into it."""
        dst, copies = self.view(planning, "dst"), []
        inner = dst.order[-1]
        for role, view in inputs.items():
            if dst.is_contiguous(inner) and view.strides[inner] and not view.is_contiguous(inner):
                inputs[role] = View.scratch(planning, dst.dims, dst.order)
                copies.append(copied(self.isa, planning.threads, inputs[role], view))
        work = mapped(self.isa, planning.threads, dst, relu, **inputs)
        return [*together(*copies), *together(work)]


class JitRelu(_JitMap[ReluDesc]):
    def nodes(self, planning: Planning) -> list[Node]:
        return self.mapping(planning, True, src=self.view(planning, "src"))


class JitAdd(_JitMap[AddDesc]):
    def nodes(self, planning: Planning) -> list[Node]:
        a, b = self.view(planning, "src_0"), self.view(planning, "src_1")
        return self.mapping(planning, self.desc.relu, src=a, residual=b)


class JitBatchNorm(_JitMap[BatchNormDesc]):
    def nodes(self, planning: Planning) -> list[Node]:
        src = self.view(planning, "src")
        strides = tuple(F32.size * (axis == 1) for axis in range(len(src.dims)))
        a, b = (View(planning.scratch(src.dims[1] * F32.size), src.dims, strides) for _ in "ab")
        given = {n: planning.tensor(n).address for n in ("scale", "shift", "mean", "variance")}
        fold = fold_statistics(self.isa)(
            **given, a=a.address, b=b.address, epsilon=self.desc.epsilon, channels=src.dims[1]
        )
        return [fold, *self.mapping(planning, self.desc.relu, src=src, scale=a, bias=b)]


class JitReorder(JitOp[ReorderDesc]):
    def nodes(self, planning: Planning) -> list[Node]:
        dst, src = self.view(planning, "dst"), self.view(planning, "src")
        return together(copied(self.isa, planning.threads, dst, src))


class JitConcat(JitOp[ConcatDesc]):
    def nodes(self, planning: Planning) -> list[Node]:
        dst, axis, start, copies = self.view(planning, "dst"), self.desc.axis, 0, []
        for index in range(len(self.desc.sources)):
            src = self.view(planning, f"src_{index}")
            place = dst.part(axis, range(start, start := start + src.dims[axis]))
            copies.append(copied(self.isa, planning.threads, place, src))
        return together(*copies)
