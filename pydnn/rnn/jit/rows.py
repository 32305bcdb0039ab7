"""Where each row of each step lies, in a dense batch and in a ragged one.

Kernels count rows from 0 within a *crew*, a set of the batch's rows that travel through time
together. In a ragged batch a crew is sorted by length, so the rows that still run at step k are
always its first few. Kernels then do only real steps, and a `View` finds each row's own place in
the caller's arrays.
"""

from typing import NamedTuple

from pydnn.codegen.compile import kernel
from pydnn.codegen.dsl import (
    F32,
    NOWHERE,
    Address,
    Arguments,
    Count,
    Format,
    Int,
    Pointer,
    Quantization,
    Value,
    Variable,
    cases,
    constant,
    ir,
    loop,
    minimum,
    select,
    spans,
)
from pydnn.codegen.isa import Isa


class View(NamedTuple):
    """Row r of step k lies at `address` + (k & mask)·stride + r·pitch. Everything counts bytes."""

    address: Address
    pitch: int = 0
    stride: int = 0
    mask: int = -1
    # What a ragged batch adds to that:
    batch_pitch: int = 0
    """Times the row's index in the batch."""
    length_stride: int = 0
    """Times the row's length."""
    packed_pitch: int = 0
    """Times the rows that ran in the steps from k & ~mask to k."""

    def plus(self, count: int) -> "View":
        return View(self.address.plus(count), *self[1:])


class Rows(NamedTuple):
    """A crew: `size` rows for up to `steps` steps."""

    size: int
    steps: int = 1
    table: Address = NOWHERE
    """In a ragged batch, this crew's table from `ragged_tables`."""

    @property
    def is_ragged(self) -> bool:
        return self.table != NOWHERE

    def in_steps(self, span: int) -> Count:
        """How many rows run in the next `span` steps, all counted."""
        return Count(self.size, span, self.steps, self.table)


class Step:
    """A kernel's view of its crew at one step."""

    def __init__(self, args: Arguments, is_ragged: bool, k: Value | None = None) -> None:
        self.args, self.is_ragged = args, is_ragged
        self.k = args.step if k is None else k
        rows = args.scope("rows")
        self._size, self.steps = rows.integer("size"), rows.integer("steps")
        self._starts = rows.pointer("table")
        self._is_of_call = k is None
        self._origins: dict[tuple[str, int], Pointer] = {}

    def running(self, ahead: int = 0) -> Value:
        """How many rows run at this step, or at the next."""
        k = self.k + ahead
        if self.is_ragged:
            return self._starts[k + 1] - self._starts[k]
        return select(k < self.steps, self._size, 0)

    def running_until(self, stop: Value) -> Value:
        """How many rows run from this step to that one, all counted."""
        if self.is_ragged:
            return self._starts[stop] - self._starts[self.k]
        return self._size * (stop - self.k)

    def pitch(self, view: str) -> Value:
        return self.args.scope(view).integer("pitch")

    def origin(self, view: str, ahead: int = 0) -> Pointer:
        """The part of a view's addresses that all rows of the step share."""
        if not self._is_of_call:
            return self._origin(view, ahead)
        if (view, ahead) not in self._origins:
            with ir.at_entry():
                self._origins[view, ahead] = self._origin(view, ahead)
        return self._origins[view, ahead]

    def row(self, index: Value) -> "Row":
        entry = self._starts + self.steps + 2 + 2 * index
        return Row(self, index, (entry[0], entry[1]) if self.is_ragged else None)

    def _origin(self, view: str, ahead: int) -> Pointer:
        fields = self.args.scope(view)
        stride, mask, packed_pitch = map(fields.integer, ("stride", "mask", "packed_pitch"))
        k = self.k + ahead
        offset = (k & mask) * stride
        if self.is_ragged:
            offset += (self._starts[k] - self._starts[k & ~mask]) * packed_pitch
        return fields.pointer("address", F32).plus_bytes(offset)


class Row(NamedTuple):
    step: Step
    number: Value
    place_and_length: tuple[Value, Value] | None

    def of(self, view: str, ahead: int = 0) -> Pointer:
        """Where this row begins in a view, at this step or `ahead` of it."""
        names = "pitch", "batch_pitch", "length_stride"
        pitch, batch_pitch, length_stride = map(self.step.args.scope(view).integer, names)
        offset = self.number * pitch
        if self.place_and_length:
            place, length = self.place_and_length
            offset += place * batch_pitch + length * length_stride
        return self.step.origin(view, ahead).plus_bytes(offset)


@kernel
def copy(
    args: Arguments, isa: Isa, is_ragged: bool, source: Format, to: Format, adds: bool
) -> None:
    """Convert some columns of `span` steps from one view to another.

    A span of 0 means one step with every row, ended or not. If `to` is padded, the last vector is
    written whole.
    """
    (first, stop), span, is_padded = (
        args.integers("columns", 2),
        args.integer("span"),
        args.integer("is_padded"),
    )
    scales = Quantization.read(args) if source.is_quantized or to.is_quantized else None
    size, steps = map(args.scope("rows").integer, ("size", "steps"))
    with loop(args.step, select(span > 0, minimum(args.step + span, steps), args.step + 1)) as k:
        step = Step(args, is_ragged, k)
        with loop(select(span > 0, step.running(), size)) as index:
            row = step.row(index)
            there, here = row.of("source").view(source.element), row.of("to").view(to.element)
            for at, lanes, count in spans(first, stop, isa.lanes):
                value = source.load(there + at, lanes, count, scales)
                if adds:
                    value += to.load(here + at, lanes, count, scales)
                _store(here + at, to.encode(value, scales), count, is_padded)


@kernel
def add_row_sums(args: Arguments, isa: Isa, is_ragged: bool) -> None:
    """Add the sum of each row of `source` to the one f32 in that row of `to`, for `span` steps."""
    stop = minimum(args.step + args.integer("span"), args.scope("rows").integer("steps"))
    with loop(args.step, stop) as k, loop((step := Step(args, is_ragged, k)).running()) as index:
        row, total = step.row(index), Variable(constant(0, F32.vector(isa.lanes)))
        for at, lanes, count in spans(0, args.integer("columns"), isa.lanes):
            total.value += (row.of("source") + at).load(lanes, count)
        row.of("to")[0] += total.value.sum()


def _store(pointer: Pointer, value: Value, count: Value | None, is_padded: Int) -> None:
    if count is None:
        pointer.store(value)
        return
    with cases() as case:
        with case(constant(0) < is_padded):
            pointer.store(value)
        with case():
            pointer.store(value, count)
