"""A stage of a step: the recurrent product on the GEMM tile, with a cell's equations as epilogue.

The equations see a `Site`, a few neighbouring units of one row, and know nothing of tiles, tails,
time or threads. They run twice while tracing: a rehearsal finds out which of the caller's arrays
they touch, so that the kernel can prefetch those while the tile is busy.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from pydnn.codegen.dsl import (
    F32,
    F32_FORMAT,
    I8,
    Arguments,
    Format,
    Pointer,
    Quantization,
    Span,
    Type,
    Value,
    clamp,
    ir,
    loop,
    minimum,
    select,
    spans,
    when,
)
from pydnn.codegen.gemm import MAX_BLOCK, PANEL, Tiles, gate_columns, prefetch_run, tile_rows
from pydnn.codegen.isa import Isa
from pydnn.core.dtypes import DataType
from pydnn.rnn.desc import RnnDesc
from pydnn.rnn.jit.activations import activate
from pydnn.rnn.jit.rows import Row, Step
from pydnn.rnn.kinds import CellKind


class CellSpec(NamedTuple):
    """All of a descriptor that shapes gate math. Its numbers are run-time arguments."""

    kind: CellKind
    functions: tuple[str, ...]
    keeps_preactivation: tuple[bool, ...]
    clips: bool
    input_forget: bool
    has_peephole: bool
    has_projection: bool
    is_ragged: bool
    data: DataType

    @classmethod
    def of(cls, desc: RnnDesc) -> "CellSpec":
        return cls(
            desc.cell,
            tuple(function.name for function in desc.functions),
            tuple(map(desc.keeps_preactivation, range(desc.cell.gates))),
            desc.clip is not None,
            desc.input_forget,
            desc.weights_peephole is not None,
            desc.weights_projection is not None,
            desc.lengths is not None,
            desc.dtype,
        )


def cell_numbers(desc: RnnDesc) -> dict[str, float]:
    """The run-time arguments that go with a `CellSpec`."""
    numbers = {"clip": desc.clip or 0.0}
    for index, (_, alpha, beta) in enumerate(desc.functions):
        numbers |= {f"alpha{index}": float(alpha), f"beta{index}": float(beta)}
    return numbers


class Site:
    """Some units of one row at one step.

    The caller's arrays are `read` and `written`, to the exact element. Scratch, whose rows are
    padded to whole vectors, is `load`ed and `store`d. A row may hold several *sets* of units, one
    per gate.
    """

    def __init__(self, cell: CellSpec, isa: Isa, row: Row, span: Span, sums: list[Value]) -> None:
        self.cell, self.isa, self.row, self.span = cell, isa, row, span
        self.args = row.step.args
        self.sums = sums
        """The recurrent product, for each gate of this stage."""
        self.touched: dict[tuple[str, Type, int, int], bool] = {}
        """The places that may lie in a distant cache, and whether each is written."""

    @property
    def scales(self) -> Quantization | None:
        return None if self.cell.data.is_float else Quantization.read(self.args)

    def read(self, view: str, set: int = 0, ahead: int = 0, format: Format = F32_FORMAT) -> Value:
        place = self._touch(view, format.element, set, ahead, False)
        return format.load(place, self.span.lanes, self.span.count, self.scales)

    def write(
        self, view: str, value: Value, set: int = 0, ahead: int = 0, format: Format = F32_FORMAT
    ) -> None:
        place = self._touch(view, format.element, set, ahead, True)
        format.store(place, value, self.span.count, self.scales)

    def load(self, view: str, set: int = 0) -> Value:
        return (locate(self.row, view, F32, set, 0) + self.span.at).load(self.span.lanes)

    def store(
        self, view: str, value: Value, set: int = 0, ahead: int = 0, format: Format = F32_FORMAT
    ) -> None:
        place = locate(self.row, view, format.element, set, ahead) + self.span.at
        format.store(place, value, None, self.scales)

    def publish(self, view: str, value: Value, ahead: int, format: Format) -> None:
        """`store` what other cores have read, and will read."""
        format.store(self._touch(view, format.element, 0, ahead, True), value, None, self.scales)

    def parameter(self, name: str, set: int) -> Value:
        """From a table in scratch that has one row for all rows of the batch."""
        table = self.args.pointer(name, F32).plus_bytes(self.args.integer("set_pitch") * set)
        return (table + self.span.at).load(self.span.lanes)

    def attention(self) -> Value:
        format = Format.of(self.cell.data if self.cell.data.is_float else DataType.f32)
        one = self.row.of("attention").view(format.element).load()
        return format.decode(one.splat(self.span.lanes))

    def clipped(self, x: Value) -> Value:
        return clamp(x, -self.args.real("clip"), self.args.real("clip")) if self.cell.clips else x

    def activate(self, index: int, x: Value) -> Value:
        return activate(self.cell.functions[index], x, *self.alpha_and_beta(index))

    def alpha_and_beta(self, index: int) -> tuple[Value, Value]:
        return self.args.real(f"alpha{index}"), self.args.real(f"beta{index}")

    def _touch(self, view: str, element: Type, set: int, ahead: int, writes: bool) -> Pointer:
        self.touched[view, element, set, ahead] = writes
        return locate(self.row, view, element, set, ahead) + self.span.at


def locate(row: Row, view: str, element: Type, set: int, ahead: int) -> Pointer:
    start = row.of(view, ahead).view(element)
    return start.plus_bytes(row.step.args.integer(f"{view}_set_pitch") * set) if set else start


SiteType = TypeVar("SiteType", bound=Site)


class Stage(NamedTuple, Generic[SiteType]):
    equations: Callable[[SiteType], object]
    gates: int
    """How many sets of columns the product has."""
    operand: str
    """The view that it multiplies."""
    ahead: int = 0
    """1 if that belongs to the next step. Rows that do not run then get sums of 0."""

    def __repr__(self) -> str:
        return self.equations.__name__


def sweep(
    args: Arguments,
    isa: Isa,
    stage: Stage[SiteType],
    is_ragged: bool,
    sum_type: Type,
    make_site: Callable[[Row, Span, list[Value]], SiteType],
) -> None:
    """Emit a stage, over the running rows of a crew and the range "units"."""
    lanes, gates, step = isa.lanes, stage.gates, Step(args, is_ragged)
    (first, stop), (blocks, block) = args.integers("units", 2), args.integers("blocks", 2)
    # Units that begin in the middle of a panel get its first half too, and ignore it.
    excess = first * gates % (PANEL * lanes)
    sums_pitch = block * gates + excess
    sums = Pointer.on_stack(sum_type, tile_rows(isa.geometry) * (MAX_BLOCK + 1) * lanes)
    tiles = Tiles(args, isa, sums_pitch * sum_type.size)
    operand, operand_pitch = step.origin(stage.operand, stage.ahead), step.pitch(stage.operand)
    tiles.space_rows(operand_pitch)
    running, with_operand = step.running(), step.running(stage.ahead)

    def run_equations(row: Row, span: Span, vectors: Pointer) -> SiteType:
        """`vectors` holds the sums for this span, as [vector of units][gate]."""
        products = []
        for gate in range(gates):
            product = gate_columns(vectors, span, gate, gates, lanes)
            products.append(
                select(row.number < with_operand, product, 0) if stage.ahead else product
            )
        stage.equations(site := make_site(row, span, products))
        return site

    with ir.rehearsal():
        touched = run_equations(step.row(first), Span(first, lanes, None), sums).touched

    with when((size := args.integer("foreign_size")) > 0):
        # Other cores wrote it, and we would otherwise wait for one line after another.
        prefetch_run(step.origin("foreign", stage.ahead).view(I8), size)
    with loop(blocks, is_outer=True) as turn:
        # Back and forth: weights somewhat larger than a cache then still mostly hit it.
        unit = first + block * select((step.k & 1) > 0, blocks - 1 - turn, turn)
        end = minimum(unit + block, stop)
        with tiles.row_tiles(running) as (top, rows):
            with (
                when(args.integer("prefetches") > 0),
                loop(top, top + rows, is_outer=True) as index,
            ):
                row = step.row(index)
                for place, is_written in touched.items():
                    prefetch_run(locate(row, *place) + unit, end - unit, is_written)
            with when(top < with_operand):
                left = operand.plus_bytes(top * operand_pitch)
                vectors = ((end - unit) * gates + excess + lanes - 1) // lanes
                tiles.multiply(left, rows, tiles.panel(unit // lanes * gates), vectors, sums)
            for span in spans(unit, end, lanes, widest=2, is_outer=True):
                with loop(rows) as index:
                    own = sums + (index * sums_pitch + excess + (span.at - unit) * gates)
                    run_equations(step.row(top + index), span, own)
