"""The statements of a nest as lines for the emitter, and where a kernel finds their views."""

from collections.abc import Sequence
from typing import NamedTuple

from pydnn.codegen.dsl import I64, Arguments, Int, Pointer, Value, constant_vector, minimum
from pydnn.graph.node import Node, dtype_name
from pydnn.lower.emit.access import Lanes, Storage, loaded
from pydnn.lower.emit.lines import Line
from pydnn.lower.nests.buffers import COUNTING, View
from pydnn.lower.nests.steps import Statement

_COUNT_BIAS = 1 << 30
"""A count moves as an address does. This keeps one that is negative within 32 unsigned bits."""


def is_native(node: Node) -> bool:
    """Whether a nest can compute it. NumPy takes the others."""
    if node.op == "panel_product":
        return True
    if node.kind == "move" or node.op == "cast":
        return all(x.dtype.kind in "biuf" for x in (node, *node.inputs))
    if not (node.operator.emit or node.kind == "reduce"):
        return False
    floats = {x.dtype.itemsize for x in (node, *node.inputs) if x.dtype.kind not in "biu"}
    return floats <= ({4} if node.op == "remainder" else {4, 8})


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
            lines.append(
                Line(op, dtype_name(dtype), tuple(numbers[x] for x in operands), attrs, slot)
            )
        return cls(tuple(lines), tuple(views), tuple(failures))


def places_of(args: Arguments, lines: Sequence[Line]) -> list[Pointer]:
    """Where each view begins."""
    given = args.scope("places")
    return [
        Pointer.at(given.integer(slot) + _COUNT_BIAS) if line.op == "count" else given.pointer(slot)
        for slot, line in enumerate(line for line in lines if line.is_access)
    ]


def at_this_step(
    args: Arguments, places: Sequence[Pointer], rows: Value
) -> tuple[list[Pointer], Value]:
    """Where a chain's block begins, and how many of the rows it has."""
    pitches = args.integers("pitches", len(places))
    moved = [at.plus_bytes(args.step * pitch) for at, pitch in zip(places, pitches, strict=True)]
    return moved, minimum(rows - args.step, args.integer("block"))


def read(line: Line, at: Pointer, stride: Int, lanes: Lanes, shift: Value | None = None) -> Value:
    """The value of a load, or of a count, whose address is its value."""
    if line.op == "load":
        return loaded(Storage(line.dtype), at, stride, lanes, shift)
    first = at.address - _COUNT_BIAS if shift is None else at.address - _COUNT_BIAS + shift
    if isinstance(stride, int) and stride == 0:
        return first
    return first + constant_vector(range(lanes.width), I64) * stride
