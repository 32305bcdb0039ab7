"""Softmax and the L2 norm: a few passes along one axis.

If that axis is contiguous, a vector holds neighbours on it, and its lanes are combined at the end
of a pass. Otherwise the lanes are independent lines that lie side by side.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pydnn.codegen.compile import Kernel, kernel
from pydnn.codegen.dsl import (
    BOOL,
    Arguments,
    Format,
    Int,
    Pointer,
    Span,
    Value,
    cases,
    constant,
    exp,
    first_lanes,
    intrinsic,
    loop,
    maximum,
    select,
    shuffle,
    spans,
)
from pydnn.codegen.isa import Isa
from pydnn.codegen.runtime import Node, Planning
from pydnn.core.dtypes import DataType
from pydnn.ops.jit import blocking
from pydnn.ops.jit.elementwise import copied, sqrt
from pydnn.ops.jit.nest import Nest, nested, together
from pydnn.ops.jit.summation import RUN, Accumulators
from pydnn.ops.jit.views import JitOp, View
from pydnn.ops.pointwise import L2NormDesc, SoftmaxDesc

_OPERATIONS = 24  # per element, roughly, for softmax; the norm is bound by memory anyway
# A sum of squares within this factor of 1 has neither overflowed nor lost terms that matter.
_SAFE = 2.0**80


class Form(NamedTuple):
    """What specializes a kernel."""

    dst: DataType
    src: DataType
    is_contiguous: bool
    depth: int
    is_long: bool
    """Whether a lane has more terms than one run of a sum."""


class _Element(NamedTuple):
    """One vector of a line, in both tensors."""

    form: Form
    dst: Pointer
    src: Pointer
    lanes: int
    used: Value | None

    def read(self) -> Value:
        return Format.of(self.form.src).load(self.src, self.lanes, self.used)

    def read_back(self) -> Value:
        return Format.of(self.form.dst).load(self.dst, self.lanes, self.used)

    def write(self, value: Value) -> Value:
        Format.of(self.form.dst).store(self.dst, value, self.used)
        return value


class _Line(NamedTuple):
    form: Form
    dst: Pointer
    src: Pointer
    axis: list[Value]
    """Its size, and its stride in dst and in src."""
    span: Span

    def elements(self, first: Int = 0, stop: Value | None = None) -> Iterator[_Element]:
        (size, dst_step, src_step), form, lanes = self.axis, self.form, self.span.lanes
        stop = size if stop is None else stop
        if form.is_contiguous:
            for at, _, count in spans(first, stop, lanes):
                places = (
                    self.dst.plus_bytes(at * form.dst.size),
                    self.src.plus_bytes(at * form.src.size),
                )
                yield _Element(form, *places, lanes, count)
        else:
            with loop(first, stop) as at:
                places = self.dst.plus_bytes(at * dst_step), self.src.plus_bytes(at * src_step)
                yield _Element(form, *places, lanes, self.span.count)

    def max(self) -> Value:
        return self._reduce(maximum, -math.inf, _Element.read, is_long=False)

    def sum(self, term: Callable[[_Element], Value]) -> Value:
        return self._reduce(Value.__add__, 0.0, term, self.form.is_long)

    def any(self, condition: Value) -> Value:
        """Whether it holds for one of the lines that these lanes belong to."""
        if self.form.is_contiguous:
            return condition.lane(0)
        if self.span.count is not None:
            condition &= first_lanes(self.span.count, self.span.lanes)
        return intrinsic(f"llvm.vector.reduce.or.{condition.type.suffix}", BOOL, condition)

    def _reduce(
        self,
        combine: Callable[[Value, Value], Value],
        neutral: float,
        term: Callable[[_Element], Value],
        is_long: bool,
    ) -> Value:
        """Each lane of the result holds the value for the line that it belongs to."""
        lanes, is_contiguous = self.span.lanes, self.form.is_contiguous
        accumulators = Accumulators(1, lanes, is_long, neutral)
        (total,) = accumulators.running
        with accumulators.runs(0, self.axis[0], lanes if is_contiguous else 1) as run:
            for element in self.elements(*run):
                value = term(element)
                if is_contiguous and element.used is not None:
                    value = select(first_lanes(element.used, lanes), value, neutral)
                total.value = combine(total.value, value)
        (result,) = accumulators.totals()
        for shift in range(lanes.bit_length() - 1 if is_contiguous else 0):
            result = combine(result, shuffle([result], [n ^ (1 << shift) for n in range(lanes)]))
        return result


def _lines(args: Arguments, isa: Isa, form: Form) -> Iterator[_Line]:
    axis = args.integers("axis", 3)
    with nested(args, 2, form.depth, int(not form.is_contiguous)) as ((dst, src), inner):
        if form.is_contiguous:
            yield _Line(form, dst, src, axis, Span(constant(0), isa.lanes, None))
        else:
            for span in spans(0, inner[0][0], isa.lanes):
                places = (
                    dst.plus_bytes(span.at * form.dst.size),
                    src.plus_bytes(span.at * form.src.size),
                )
                yield _Line(form, *places, axis, span)


@kernel
def softmax(args: Arguments, isa: Isa, form: Form) -> None:
    for line in _lines(args, isa, form):
        _softmax(line)


def _softmax(line: _Line) -> None:
    """An f32 dst keeps the exponentials between passes. f16 would round them twice."""
    top, keeps = line.max(), line.form.dst is DataType.f32

    def power(element: _Element) -> Value:
        value = exp(element.read() - top)
        return element.write(value) if keeps else value

    inverse = 1 / line.sum(power)
    for element in line.elements():
        element.write((element.read_back() if keeps else power(element)) * inverse)


@kernel
def l2_norm(args: Arguments, isa: Isa, form: Form) -> None:
    epsilon = args.real("epsilon")
    for line in _lines(args, isa, form):
        squares = line.sum(lambda element: (x := element.read()) * x) + epsilon
        is_small, is_large = squares < 1 / _SAFE, squares > _SAFE
        with cases() as case:
            with case(line.any(is_small | is_large)):
                scale = select(is_small, _SAFE, select(is_large, 1 / _SAFE, 1.0))
                _scaled_l2_norm(line, epsilon, scale)
            with case():
                inverse = 1 / sqrt(squares)
                for element in line.elements():
                    element.write(element.read() * inverse)


def _scaled_l2_norm(line: _Line, epsilon: Value, scale: Value) -> None:
    """`scale` is a power of four that brings the squares into range. The norm's inverse may be out
    of range too, so it is applied as two factors."""
    squares = line.sum(lambda element: (x := element.read() * scale) * x) + epsilon * scale * scale
    root = sqrt(scale)
    inverse = root / sqrt(squares)
    for element in line.elements():
        element.write(element.read() * inverse * root)


def _normalizing(
    op: JitOp[Any], planning: Planning, passes: Callable[[Isa, Form], Kernel], **arguments: float
) -> list[Node]:
    """Both tensors must be contiguous along dst's innermost axis, so either may need a copy."""
    isa, axis, threads = op.isa, op.desc.axis, planning.threads
    dst, src, before, after = op.view(planning, "dst"), op.view(planning, "src"), [], []
    order = dst.order
    if not dst.is_contiguous(order[-1]):
        given, dst = dst, View.scratch(planning, dst.dims, order)
        after = copied(isa, threads, given, dst)
    if not src.is_contiguous(order[-1]):
        given, src = src, View.scratch(planning, src.dims, order)
        before = copied(isa, threads, src, given)
    nest, is_contiguous = Nest.over([dst, src], without=axis), order[-1] == axis
    cycles = blocking.cycles(_OPERATIONS * dst.size, isa.lanes, 2 * dst.size * dst.dtype.size)
    is_long = dst.dims[axis] > RUN * (isa.lanes if is_contiguous else 1)
    shares = nest.shares(
        passes(isa, Form(dst.dtype, src.dtype, is_contiguous, len(nest.loops), is_long)),
        blocking.useful_threads(cycles, threads),
        [] if is_contiguous else [isa.lanes],
        axis=(dst.dims[axis], dst.strides[axis], src.strides[axis]),
        **arguments,
    )
    return [*together(before), *together(shares), *together(after)]


class JitSoftmax(JitOp[SoftmaxDesc]):
    def nodes(self, planning: Planning) -> list[Node]:
        return _normalizing(self, planning, softmax)


class JitL2Norm(JitOp[L2NormDesc]):
    def nodes(self, planning: Planning) -> list[Node]:
        return _normalizing(self, planning, l2_norm, epsilon=self.desc.epsilon)
