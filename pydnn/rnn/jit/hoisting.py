"""x·W for a chunk of steps at once, which makes it a real GEMM even at batch 1.

The product of the next chunk is made in slices of its columns, one for each step of this chunk. A
slice follows its step or, at batch 1, rides inside that step's own tile: see `codegen.tile`.
"""

from pydnn.codegen.compile import Call, kernel
from pydnn.codegen.dsl import (
    F32_FORMAT,
    I8,
    NOWHERE,
    Address,
    Arguments,
    Format,
    cases,
    minimum,
    select,
    when,
)
from pydnn.codegen.gemm import PANEL, TICKET_SIZE, Tiles, prefetch_run, ride_size, takes_riders
from pydnn.codegen.isa import Isa
from pydnn.codegen.runtime import Node, Repeat
from pydnn.core.arithmetic import ceil_div, round_up
from pydnn.rnn.jit.crew import F32_SIZE, Share
from pydnn.rnn.jit.partition import block_vectors
from pydnn.rnn.jit.rows import Step, View
from pydnn.rnn.jit.weights import gate_groups

_ALIASING_PITCH = 2048  # rows this far apart crowd into the same sets of the first-level cache


class Hoisting:
    """One part's x·W. It copies x for itself, which is little work and spares a meeting."""

    def __init__(self, share: Share, part: int, operand: Format) -> None:
        self._share, self._whole, self._operand = share, share.whole, operand
        whole, lanes = share.whole, share.isa.lanes
        self._units = units = share.columns(whole.sizes.DHC, part)
        self._gates = [len(gates) for gates in gate_groups(whole.cell.kind)]
        self._vectors = [
            range(units.start * n // lanes // PANEL * PANEL, ceil_div(units.stop * n, lanes))
            for n in self._gates
        ]
        # One chunk is used while the next is made, unless each is made whole between two steps.
        chunks = 2 if whole.chunk > 1 else 1
        self._sums = [
            share.chunk_buffer(round_up(len(vectors) + 1, PANEL) * lanes, chunks=chunks)
            for vectors in self._vectors
        ]
        self._copy = share.chunk_buffer(whole.sizes.SLC, operand.size, chunks=2)
        self._ticket = share.planning.scratch(TICKET_SIZE)

    def aim(self, l: int, d: int, source: View, format: Format) -> None:
        """Take x from `source` in the calls that follow."""
        self._layer, self._source, self._format = (l, d), source, format
        rows = self._share.rows
        x = source._replace(pitch=source.stride) if rows.size == 1 else source
        is_even = self._whole.chunk == 1 or x.stride == rows.size * x.pitch
        is_plain = format == self._operand == F32_FORMAT and not rows.is_ragged
        # Higher layers overwrite their input, so they must copy it in time.
        self._is_copied = not (l == 0 and is_plain and is_even and x.pitch % _ALIASING_PITCH)
        self._x = self._share.by_chunk(self._copy) if self._is_copied else x

    def sums(self, group: int) -> View:
        """As if its rows began with the first unit of all."""
        skipped = self._vectors[group].start * self._share.isa.lanes * F32_SIZE
        return self._share.by_chunk(self._sums[group]).plus(-skipped)

    def start(self) -> list[Call]:
        """All that comes before the first step."""
        return self._whole_chunk(chunks_of_x=1 if self._whole.partition.is_solo else 2)

    def next_chunk(self) -> Node:
        """All of it at once, for steps that are taken a chunk at a time."""
        whole = self._whole
        return Repeat(self._whole_chunk(chunks_of_x=1), 1, limit=whole.sizes.T, ahead=whole.chunk)

    def before(self, group: int) -> tuple[list[Call], Address]:
        """What precedes a group's stage, and the rider for its tile."""
        if not self._rides(group):
            return [], NOWHERE
        return [self._product(group, self._whole.chunk, self._ticket)], self._ticket

    def after(self, group: int) -> list[Node]:
        """What follows it: its slice, and after the last group a step's x, two chunks ahead."""
        T, chunk, nodes = self._whole.sizes.T, self._whole.chunk, list[Node]()
        if chunk < T and not self._rides(group):
            nodes.append(self._product(group, chunk))
        if 2 * chunk < T and group == len(self._gates) - 1 and self._is_copied:
            nodes.append(Repeat([self._fetch(1)], 1, limit=T, ahead=2 * chunk))
        return nodes

    def _whole_chunk(self, chunks_of_x: int) -> list[Call]:
        fetch = [self._fetch(chunks_of_x * self._whole.chunk)] if self._is_copied else []
        return fetch + [self._product(group, ahead=0) for group in range(len(self._gates))]

    def _fetch(self, steps: int) -> Call:
        whole, formats = self._whole, (self._format, self._operand)
        places = self._share.rows, self._source, self._x, range(whole.sizes.SLC)
        return whole.copy(*places, formats, span=steps, is_padded=True)

    def _rides(self, group: int) -> bool:
        """Whether the stage's tiles have room for the largest slice."""
        whole, geometry, gates = self._whole, self._share.isa.geometry, self._gates[group]
        size, block = ride_size(geometry), block_vectors(1, gates, geometry) * gates
        blocks, rest = divmod(ceil_div(len(self._units) * gates, geometry.lanes), block)
        room = blocks * (block // size) + rest // size
        return (
            self._share.rows.size == 1
            and whole.chunk == size < whole.sizes.T
            and not whole.partition.is_solo
            and takes_riders(whole.matrix("weights_iter", 0, 0, group)[0].precision)
            and room * size >= ceil_div(len(self._vectors[group]), PANEL)
        )

    def _product(self, group: int, ahead: int, ticket: Address = NOWHERE) -> Call:
        share, whole, vectors = self._share, self._whole, self._vectors[group]
        panels, at = whole.matrix("weights_layer", *self._layer, group)
        return input_product(share.isa, share.rows.is_ragged)(
            rows=share.rows,
            x=self._x,
            sums=self.sums(group),
            chunk=(whole.chunk, ahead),
            vectors=(vectors.start, vectors.stop),
            block=block_vectors(whole.chunk_rows, 1, share.isa.geometry),
            ticket=ticket,
            is_fed=int(whole.partition.is_fed),
            **panels.product(at).arguments(),
        )


@kernel
def input_product(args: Arguments, isa: Isa, is_ragged: bool) -> None:
    """This step's slice of the chunk `ahead` steps on. If that is 0, the whole of the chunk."""
    (chunk, ahead), (first, stop) = args.integers("chunk", 2), args.integers("vectors", 2)
    block, ticket = args.integer("block"), args.pointer("ticket")
    place = args.step & (chunk - 1)
    step = Step(args, is_ragged, args.step - place + ahead)

    panels = (stop - first + PANEL - 1) // PANEL
    begin, end = (minimum(first + panels * (place + n) // chunk * PANEL, stop) for n in (0, 1))
    end = select(ahead > 0, end, stop)
    with when(args.is_given("ticket")):
        Tiles.cancel_ride(ticket)
    with when((step.k < step.steps) & (begin < end)), cases() as case:
        x, sums, tiles = step.origin("x"), step.origin("sums"), Tiles(args, isa, step.pitch("sums"))
        running = step.running_until(minimum(step.k + chunk, step.steps))
        # A last chunk that is too short to fill a rider's rows goes by itself.
        with case((args.is_given("ticket")) & running.equals(ride_size(isa.geometry))):
            tiles.book_ride(ticket, x, step.pitch("x"), (begin, end), sums)
        with case():
            with when(args.integer("is_fed") > 0):  # the other core has read these lines
                prefetch_run(sums.view(I8), running * step.pitch("sums"), to_write=True)
            tiles.multiply_all(x, step.pitch("x"), running, (begin, end), block, sums)
