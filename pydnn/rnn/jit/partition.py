"""How threads share a problem, and how much of it goes through the caches at a time.

Everything here is a pure function of sizes. Times are rough counts of cycles, good only for
comparing one way with another.
"""

from typing import NamedTuple

from pydnn.codegen.gemm import PANEL, ride_size, tile_rows
from pydnn.codegen.isa import Geometry
from pydnn.core.arithmetic import ceil_div, round_up

_L1_BYTES = 28 * 1024  # what weights may take of it
_BYTES_PER_CYCLE = {"l1": 56, "l2": 30, "l3": 20}
_PRODUCTS_PER_CYCLE = 16
_GATE_CYCLES = 12  # per vector of activations
_STAGE_CYCLES = 300  # to call a stage, which the solo kernel is spared
_RIDER_SHARE = 0.7  # of the time that x·W would take by itself
_BARRIER_CYCLES = 1400  # 300 where cores share a cache, and 3000 where they do not
_SHARED_LINE_CYCLES = 40  # for each cache line of state that comes from another core
_TEAM_CYCLES = 3000  # to invite workers that are awake, and to see them off
_BRIEF_CYCLES = 100_000  # a sleeping worker would come too late for less than this

_MAX_CREW_ROWS = 64
_MAX_TURNS = 16
_SOLO_CHUNK = 16

MAX_SOLO_UNITS = 256


class Work(NamedTuple):
    """One direction of a problem."""

    steps: int
    layers: int
    batch: int
    units: int
    inputs: int
    gates: int
    stages: int
    """Products per step that need the whole state."""
    weight_size: int
    """Bytes per weight."""
    is_backward: bool
    may_go_solo: bool = False

    @property
    def weights(self) -> int:
        """Bytes per layer."""
        return (self.inputs + self.units) * self.gates * self.units * self.weight_size

    def grain(self, geometry: Geometry) -> int:
        """Parts divide the units at multiples of this."""
        return geometry.lanes * (PANEL if self.is_backward else 1)


class Partition(NamedTuple):
    directions: int = 1
    """How many run at the same time."""
    shares: int = 1
    """Threads that divide the batch, and never wait for each other."""
    parts: int = 1
    """Threads that divide the units, each with its own weights in its own cache. They meet after
    every stage."""
    is_solo: bool = False
    """Whether each share is one row in one part, which takes a whole chunk of steps in one call."""
    is_fed: bool = False
    """Whether that has a second thread, which computes x·W a chunk ahead of the steps."""

    @property
    def threads(self) -> int:
        return self.directions * self.shares * (self.parts + self.is_fed)


def partition(work: Work, directions: int, threads: int, geometry: Geometry, l2: int) -> Partition:
    """The fastest way to use up to `threads`, for `directions` that are independent."""
    most_parts, ways = ceil_div(work.units, work.grain(geometry)), list[Partition]()
    for together in sorted({1, min(directions, threads)}):
        for shares in _ladder(min(max(work.batch, 1), threads // together)):
            each = threads // together // shares
            ways += [Partition(together, shares, n) for n in _ladder(min(each, most_parts))]
            if work.may_go_solo and work.batch == shares and work.steps > 1:
                ways += [Partition(together, shares, 1, True, fed) for fed in (False, True)[:each]]

    def cycles(way: Partition) -> float:
        alone = _cycles(work, way, geometry, l2) * directions / way.directions
        return alone + _TEAM_CYCLES * (way.threads - 1).bit_length()

    return min(ways, key=cycles)


def is_brief(work: Work, geometry: Geometry, l2: int) -> bool:
    return _cycles(work, Partition(), geometry, l2) < _BRIEF_CYCLES


def crews_per_share(batch: int, shares: int) -> int:
    """They run one after another, so that a crew's state stays in cache."""
    return max(1, min(ceil_div(batch // shares, _MAX_CREW_ROWS), _MAX_TURNS))


def _ladder(most: int) -> list[int]:
    return sorted({most} | {1 << power for power in range(most.bit_length())})


def _cycles(work: Work, way: Partition, geometry: Geometry, l2: int) -> float:
    rows, parts, steps = ceil_div(work.batch, way.shares), way.parts, max(work.steps, 1)
    units = min(round_up(ceil_div(work.units, parts), work.grain(geometry)), work.units)
    columns = round_up(work.gates * units, geometry.lanes)

    def product(depth: int, steps_at_once: int) -> float:
        size = depth * columns * work.weight_size
        level = "l1" if size <= _L1_BYTES else "l2" if size <= l2 else "l3"
        arithmetic = rows * depth * columns / _PRODUCTS_PER_CYCLE
        return max(arithmetic, size / _BYTES_PER_CYCLE[level] / steps_at_once)

    step = product(work.units, 1) + rows * columns / geometry.lanes * _GATE_CYCLES
    hoisted = product(work.inputs + work.is_backward * (work.inputs + work.units), steps)
    if way.is_fed:
        head_start = hoisted * min(_SOLO_CHUNK / steps, 1)
        step = max(step + head_start, hoisted) + _BARRIER_CYCLES / _SOLO_CHUNK
    elif way.is_solo:
        step += hoisted
    else:
        rides = rows == 1 and work.weight_size == 4 and steps > ride_size(geometry)
        step += hoisted * (_RIDER_SHARE if rides else 1) + work.stages * _STAGE_CYCLES
    if parts > 1:
        state_lines = rows * work.units * (work.gates if work.is_backward else 1) / 16
        step += work.stages * _BARRIER_CYCLES * (parts - 1).bit_length()
        step += state_lines * _SHARED_LINE_CYCLES * (parts - 1) / parts
    summing = work.weights / 8 if work.is_backward and way.shares > 1 else 0
    return work.layers * (steps * step + summing)


def chunk_steps(work: Work, way: Partition, rows: int, geometry: Geometry, l2: int) -> int:
    """How many steps share one product with the input weights. A power of two.

    Few rows keep their sums in a near cache. Only weights that may have to come from memory need
    many to repay the trip. The weight gradients are read and written once a chunk, and the backward
    step needs two steps' room.
    """
    if work.is_backward:
        wanted = max(256, 2 * rows)
    elif way.is_solo:
        wanted = _SOLO_CHUNK
    elif rows == 1 and _L1_BYTES < work.weights // way.parts <= l2 * ride_size(geometry) // 2:
        # A rider's chunk is short, so it reads W often: too often, if that is far from cache.
        wanted = ride_size(geometry) if work.weight_size == 4 else 16
    else:
        wanted = 32 if work.weights <= 16 * l2 else 128
    return 1 << max(wanted // max(rows, 1), 1).bit_length() - 1


def block_vectors(rows: int, gates: int, geometry: Geometry) -> int:
    """How many vectors of units a stage finishes at a time, for all rows.

    With several tiles of rows, a block is small so that its weights are reused from a near cache.
    With one there is no reuse, and a wide block gives the epilogue independent work. 24 vectors
    make whole tiles and whole panels for any number of gates.
    """
    vectors = 24 if rows <= tile_rows(geometry) else 4 * PANEL
    return max(vectors // (gates * PANEL), 1) * PANEL
