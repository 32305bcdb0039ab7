"""Softmax and the L2 norm: a few passes along one axis.

If that axis is contiguous, a vector holds neighbours on it, and its lanes are combined at the end
of a pass. Otherwise the lanes are independent lines that lie side by side.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pydnn.codegen.compile import Kernel, kernel
from pydnn.codegen.dsl import (
    F32,
    Arguments,
    Format,
    Pointer,
    Span,
    Value,
    Variable,
    constant,
    exp,
    first_lanes,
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
from pydnn.ops.jit.views import JitOp, View
from pydnn.ops.pointwise import L2NormDesc, SoftmaxDesc

_OPERATIONS = 24  # per element, roughly, for softmax; the norm is bound by memory anyway


class Form(NamedTuple):
    """What specializes a kernel."""

    dst: DataType
    src: DataType
    is_contiguous: bool
    depth: int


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

    def elements(self) -> Iterator[_Element]:
        (size, dst_step, src_step), form, lanes = self.axis, self.form, self.span.lanes
        if form.is_contiguous:
            for at, _, count in spans(0, size, lanes):
                places = (
                    self.dst.plus_bytes(at * form.dst.size),
                    self.src.plus_bytes(at * form.src.size),
                )
                yield _Element(form, *places, lanes, count)
        else:
            with loop(size) as at:
                places = self.dst.plus_bytes(at * dst_step), self.src.plus_bytes(at * src_step)
                yield _Element(form, *places, lanes, self.span.count)

    def reduce(
        self,
        combine: Callable[[Value, Value], Value],
        neutral: float,
        term: Callable[[_Element], Value],
    ) -> Value:
        """Each lane of the result holds the value for the line that it belongs to."""
        lanes = self.span.lanes
        total = Variable(constant(neutral, F32.vector(lanes)))
        for element in self.elements():
            value = term(element)
            if self.form.is_contiguous and element.used is not None:
                value = select(first_lanes(element.used, lanes), value, neutral)
            total.value = combine(total.value, value)
        result = total.value
        for shift in range(lanes.bit_length() - 1 if self.form.is_contiguous else 0):
            result = combine(result, shuffle([result], [n ^ (1 << shift) for n in range(lanes)]))
        return result


def _lines(args: Arguments, isa: Isa, form: Form) -> Iterator[_Line]:
    axis = args.words("axis", 3)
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
    top, keeps = line.reduce(maximum, -math.inf, _Element.read), line.form.dst is DataType.f32

    def power(element: _Element) -> Value:
        value = exp(element.read() - top)
        return element.write(value) if keeps else value

    share = 1 / line.reduce(Value.__add__, 0.0, power)
    for element in line.elements():
        element.write((element.read_back() if keeps else power(element)) * share)


@kernel
def l2_norm(args: Arguments, isa: Isa, form: Form) -> None:
    epsilon = args.real("epsilon")
    for line in _lines(args, isa, form):
        squares = line.reduce(Value.__add__, 0.0, lambda element: (x := element.read()) * x)
        inverse = 1 / sqrt(squares + epsilon)
        for element in line.elements():
            element.write(element.read() * inverse)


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
    shares = nest.shares(
        passes(isa, Form(dst.dtype, src.dtype, is_contiguous, len(nest.loops))),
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
