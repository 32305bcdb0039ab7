"""The statements of a nest as code, on one vector.

A value that is the same in all lanes stays a scalar until it meets a vector. Truth values are masks
in registers and bytes in memory, and f16 values are f32 in registers.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from pydnn.codegen.dsl import (
    BOOL,
    I64,
    U8,
    Arguments,
    Format,
    Int,
    Pointer,
    Type,
    Value,
    Variable,
    as_value,
    constant,
    constant_vector,
    first_lanes,
    fma,
    intrinsic,
    loop,
    minimum,
    shuffle,
    when,
)
from pydnn.core.dtypes import DataType
from pydnn.graph.lower.buffers import COUNTING, View
from pydnn.graph.lower.steps import Statement
from pydnn.graph.node import F32, TABLE, Node, name_of
from pydnn.graph.operators.elementwise import element_of

_HALF = Format.of(DataType.f16)
_ON_ANY_FLOAT = {"add", "subtract", "multiply", "divide", "negative", "abs", "sqrt", "where"}
_ON_ANY_FLOAT |= {"less", "less_equal", "equal", "maximum", "minimum", "sum", "max", "min"}


def is_native(node: Node) -> bool:
    """Whether a nest can compute it. NumPy takes the others."""
    if node.op == "panel_product":
        return True
    if node.kind == "move" or node.op == "cast":
        return all(x.dtype.kind in "biuf" for x in (node, *node.inputs))
    if not (node.operator.emit or node.kind == "reduce"):
        return False
    floats = {x.dtype.itemsize for x in (node, *node.inputs) if x.dtype.kind not in "biu"}
    return floats <= ({4, 8} if node.op in _ON_ANY_FLOAT else {4})


class Line(NamedTuple):
    """A statement, as it specializes a kernel: its operands are earlier lines."""

    op: str
    dtype: str
    operands: tuple[int, ...]
    attrs: tuple[Any, ...]
    slot: int | None
    """Its place among the kernel's views, or for a check among its failures."""

    @property
    def is_access(self) -> bool:
        return self.op in ("load", "store", "count")


class Code(NamedTuple):
    lines: tuple[Line, ...]
    views: tuple[View, ...]
    failures: tuple[str, ...]

    @classmethod
    def of(cls, statements: Sequence[Statement]) -> "Code":
        lines: list[Line] = []
        views: list[View] = []
        failures: list[str] = []
        numbers: dict[int, int] = {}
        for op, name, dtype, operands, attrs, view in statements:
            if op == "same":
                numbers[name] = numbers[operands[0]]
                continue
            slot = None
            if view:
                slot, op = len(views), "count" if view.buffer is COUNTING else op
                views.append(view)
            elif op == "checked":
                slot = len(failures)
                failures.append(dict(attrs)["message"])
            numbers[name], attrs = len(lines), attrs if op == "number" else ()
            lines.append(Line(op, name_of(dtype), tuple(numbers[x] for x in operands), attrs, slot))
        return cls(tuple(lines), tuple(views), tuple(failures))


class Lanes(NamedTuple):
    """A vector of `width` lanes, of which only the first `used` count, unless that is None."""

    width: int
    used: Int | None = None

    @property
    def count_or_none(self) -> Value | None:
        return None if self.used is None else as_value(self.used)

    @property
    def mask(self) -> Value | None:
        return None if self.used is None else first_lanes(as_value(self.used), self.width)

    def each(self, visit: Callable[[Int], None]) -> None:
        if isinstance(self.used, Value):
            with loop(self.used) as lane:
                visit(lane)
        else:
            for index in range(self.used or self.width):
                visit(index)

    def spread(self, value: Value) -> Value:
        return value if value.type.lanes else value.splat(self.width)


class Memory(Protocol):
    """What a kernel's loops give to the lines."""

    @property
    def lanes(self) -> Lanes: ...
    def load(self, line: Line, shift: Value | None) -> Value: ...
    def store(self, line: Line, value: Value, shift: Value | None) -> None: ...


def places_of(args: Arguments, lines: Sequence[Line]) -> list[Pointer]:
    """Where each view begins."""
    given = args.scope("places")
    return [
        Pointer.at(given.integer(slot)) if line.op == "count" else given.pointer(slot)
        for slot, line in enumerate(line for line in lines if line.is_access)
    ]


def at_this_step(
    args: Arguments, places: Sequence[Pointer], rows: Value
) -> tuple[list[Pointer], Value]:
    """Where a chain's block begins, and how many of the rows it has."""
    pitches = args.integers("pitches", len(places))
    moved = [at.plus_bytes(args.step * pitch) for at, pitch in zip(places, pitches, strict=True)]
    return moved, minimum(rows - args.step, args.integer("block"))


def run(
    lines: Sequence[Line], span: range, values: dict[int, Value], memory: Memory, args: Arguments
) -> None:
    """Emit some lines, and add their results to `values`. Those that it has are left out."""
    for index in span:
        if index in values:
            continue
        line = lines[index]
        operands = [values[x] for x in line.operands]
        if line.op in ("load", "count"):
            values[index] = memory.load(line, operands[0] if operands else None)
        elif line.op == "store":
            source = lines[line.operands[0]]
            if (source.op, line.dtype) == ("cast", "float16") and lines[
                source.operands[0]
            ].dtype == "float32":
                operands[0] = values[source.operands[0]]  # storing it will round it
            memory.store(line, operands[0], operands[1] if operands[1:] else None)
        elif line.op == "number":
            values[index] = constant(line.attrs[0], register_type(line.dtype))
        elif line.op == "checked":
            assert line.slot is not None
            _check(operands[0], memory.lanes, args, line.slot)
            values[index] = operands[1]
        elif line.op == "add":
            a, b = sorted(line.operands, key=lambda x: lines[x].op != "multiply")
            values[index] = plus(lines, a, values[b], values)
        else:
            values[index] = applied(line, operands, memory.lanes)


def applied(line: Line, operands: Sequence[Value], lanes: Lanes) -> Value:
    if any(x.type.lanes for x in operands):
        operands = [lanes.spread(x) for x in operands]
    emit = TABLE[line.op].emit
    assert emit
    if line.op != "cast":
        return emit(*operands)
    if line.dtype == "float16":
        return _HALF.round(emit(*operands, dtype=F32))
    return emit(*operands, dtype=np.dtype(line.dtype))


def plus(lines: Sequence[Line], term: int, other: Value, values: dict[int, Value]) -> Value:
    """In one instruction, if the term is a product."""
    if lines[term].op == "multiply" and other.type.is_float:
        a, b = lines[term].operands
        return fma(values[a], values[b], other)
    return values[term] + other


def register_type(dtype: str) -> Type:
    return element_of(F32 if dtype == "float16" else np.dtype(dtype))


def loaded(line: Line, at: Pointer, stride: Int, lanes: Lanes, shift: Value | None = None) -> Value:
    """Elements that lie `stride` bytes apart. `shift` moves them all, or each on its own."""
    element, width = _stored_type(line), lanes.width
    if shift is not None and not shift.type.lanes:
        at, shift = at.plus_bytes(shift), None
    at, step = at.view(element), stride if isinstance(stride, int) and shift is None else None
    if line.op == "count":
        return at.address if step == 0 else at.address + constant_vector(range(width), I64) * stride
    if step == 0:
        value = at.load()
    elif step == element.size:
        value = at.load(width, lanes.count_or_none)
    elif step == -element.size and lanes.used is None:
        value = shuffle([(at + (1 - width)).load(width)], range(width)[::-1])
    elif step == -element.size and isinstance(used := lanes.used, int):
        picks = [max(used - 1 - lane, 0) for lane in range(width)]
        value = shuffle([(at + (1 - used)).load(width, lanes.count_or_none)], picks)
    elif step == 2 * element.size and lanes.used is None:
        halves = at.load(width), (at + (width - 1)).load(width)
        value = shuffle(halves, [2 * n + (2 * n >= width) for n in range(width)])
    else:
        vector = Variable(constant(0, element.vector(width)))

        def take(lane: Int) -> None:
            vector.value = vector.value.with_lane(lane, _place(at, stride, shift, lane).load())

        lanes.each(take)
        value = vector.value
    if line.dtype == "bool":
        return ~value.equals(0)
    return _HALF.decode(value) if line.dtype == "float16" else value


def stored(
    line: Line, at: Pointer, stride: Int, lanes: Lanes, value: Value, shift: Value | None = None
) -> None:
    element = _stored_type(line)
    value = _HALF.encode(value) if line.dtype == "float16" else value.to(element)
    at = (at if shift is None else at.plus_bytes(shift)).view(element)
    if isinstance(stride, int) and stride == element.size:
        at.store(lanes.spread(value), lanes.count_or_none)
    elif isinstance(stride, int) and stride == 0:
        at.store(value.lane(0) if value.type.lanes else value)
    else:
        vector = lanes.spread(value)
        lanes.each(lambda lane: _place(at, stride, None, lane).store(vector.lane(lane)))


def _place(at: Pointer, stride: Int, shift: Value | None, lane: Int) -> Pointer:
    return (at if shift is None else at.plus_bytes(shift.lane(lane))).plus_bytes(stride * lane)


def _stored_type(line: Line) -> Type:
    return {"bool": U8, "float16": _HALF.element}.get(line.dtype) or register_type(line.dtype)


def _check(is_valid: Value, lanes: Lanes, args: Arguments, failure: int) -> None:
    is_wrong = ~is_valid
    if is_wrong.type.lanes:
        mask, name = lanes.mask, f"llvm.vector.reduce.or.{is_wrong.type.suffix}"
        is_wrong = intrinsic(name, BOOL, is_wrong if mask is None else is_wrong & mask)
    with when(is_wrong):
        args.fail(args.scope("failures").integer(failure))
