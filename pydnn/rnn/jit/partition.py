"""How threads share a problem, and how much of it goes through the caches at a time.

Everything here is a pure function of sizes. Times are rough counts of cycles, good only for
comparing one way with another.
"""

from typing import NamedTuple

from pydnn.codegen.isa import Geometry
from pydnn.codegen.matmul import MAX_BLOCK
from pydnn.codegen.tile import PANEL, tile_rows
from pydnn.core.arithmetic import ceil_div, round_up

_L2_BYTES_PER_CYCLE = 32
_L3_BYTES_PER_CYCLE = 16
_GATE_CYCLES = 12  # per vector of activations
_BARRIER_CYCLES = 500
_SHARED_LINE_CYCLES = 12  # for each cache line of state that comes from another core
_TEAM_CYCLES = 12_000  # inviting the workers, with an allowance for having to wake them

_MAX_CREW_ROWS = 64
_MAX_TURNS = 16


class Work(NamedTuple):
    """One direction of a problem."""

    steps: int
    """T·L."""
    batch: int
    units: int
    inputs: int
    gates: int
    stages: int
    """Products per step that need the whole state."""
    weight_size: int
    """Bytes per weight."""
    is_backward: bool


class Partition(NamedTuple):
    """`directions` × `shares` × `parts` threads."""

    directions: int
    """How many run at the same time."""
    shares: int
    """Threads that divide the batch, and never wait for each other."""
    parts: int
    """Threads that divide the units, each with its own weights in its own cache. They meet after
    every stage."""
    turns: int
    """Crews that each share runs one after another, so that a crew's state stays in cache."""

    @property
    def threads(self) -> int:
        return self.directions * self.shares * self.parts


def partition(work: Work, directions: int, threads: int, geometry: Geometry, l2: int) -> Partition:
    """The fastest way to use up to `threads`, for `directions` that are independent."""
    most_parts = ceil_div(work.units, PANEL * geometry.lanes)
    ways = [
        (together, shares, min(parts, most_parts))
        for together in {1, min(directions, threads)}
        for shares in _ladder(min(max(work.batch, 1), threads // together))
        for parts in _ladder(threads // together // shares)
    ]

    def cycles(way: tuple[int, int, int]) -> float:
        together, shares, parts = way
        alone = _cycles(work, shares, parts, geometry, l2) * directions / together
        return alone + _TEAM_CYCLES * (together * shares * parts - 1).bit_length()

    together, shares, parts = min(sorted(ways), key=cycles)
    turns = min(ceil_div(work.batch // shares, _MAX_CREW_ROWS), _MAX_TURNS)
    return Partition(together, shares, parts, max(turns, 1))


def _ladder(most: int) -> set[int]:
    return {most} | {1 << power for power in range(most.bit_length())}


def _cycles(work: Work, shares: int, parts: int, geometry: Geometry, l2: int) -> float:
    lanes, rows = geometry.lanes, ceil_div(work.batch, shares)
    units = min(round_up(ceil_div(work.units, parts), PANEL * lanes), round_up(work.units, lanes))
    vectors = work.gates * units / lanes
    weights = work.units * work.gates * units * work.weight_size
    streaming = weights / (_L2_BYTES_PER_CYCLE if weights <= l2 else _L3_BYTES_PER_CYCLE)
    recurrent = max(rows * vectors * work.units / 2, streaming)
    hoisted = work.inputs + work.is_backward * (work.inputs + work.units)
    step = recurrent + rows * vectors * (hoisted / 2 + _GATE_CYCLES)
    if parts > 1:
        state_lines = rows * work.units * (work.gates if work.is_backward else 1) / 16
        step += work.stages * _BARRIER_CYCLES * (parts - 1).bit_length()
        step += state_lines * _SHARED_LINE_CYCLES * (parts - 1) / parts
    gradients = (work.inputs + work.units) * work.gates * work.units
    return work.steps * step + (gradients / 2 if work.is_backward and shares > 1 else 0)


def chunk_steps(work: Work, rows: int, l2: int) -> int:
    """How many steps share one product with the input weights. A power of two.

    Weights that have to come from beyond the second-level cache need many rows to repay the trip.
    Those that stay there do better with few, whose sums then stay in the first. The weight gradients
    are read and written once a chunk, and the backward step needs two steps' room.
    """
    weights = (work.inputs + work.units) * work.gates * work.units * work.weight_size
    wanted = 256 if work.is_backward else 24 if weights <= l2 // 4 else 128
    steps = 1 << (max(wanted // max(rows, 1), 1)).bit_length() - 1
    return max(steps, 2 if work.is_backward else 1)


def block_vectors(rows: int, gates: int, geometry: Geometry) -> int:
    """How many vectors of units a stage finishes at a time, for all rows.

    With several tiles of rows, a block is small so that its weights are reused from a near cache.
    With one there is no reuse, and a wide block gives the epilogue independent work.
    """
    vectors = MAX_BLOCK if rows <= tile_rows(geometry) else 4 * PANEL
    return max(vectors // (gates * PANEL), 1) * PANEL
