"""How threads share a scan, and how much of it goes through the caches at a time.

Everything here is a pure function of sizes. Times are rough counts of cycles, good only for
comparing one partition with another.
"""

import functools
import math
from typing import NamedTuple

from pydnn.codegen.gemm import PANEL, WeightFormat, interleave_size, tile_rows
from pydnn.codegen.machine import Caches, Geometry, Machine
from pydnn.core.arithmetic import ceil_div, round_up
from pydnn.core.sizes import Dim, example, guard, prefer
from pydnn.lower.scans.equations import width_of
from pydnn.lower.scans.kernels import MOST_SINGLE_ROW_UNITS
from pydnn.lower.scans.schedule import Schedule
from pydnn.lower.scans.sharing import between_barriers, clash, is_divisible, sharing_of
from pydnn.lower.scans.stages import Loop, Stage, products_of

_PRODUCTS_PER_CYCLE = 16
_OVERLAP = 0.65  # of the table's cycles are left, since a cell's gates overlap
_LEAST_CYCLES = 0.6  # for a vector of any operand or operator
_STAGE_CYCLES = 300  # to call a stage, which the single-row kernel saves
_INTERLEAVED_SHARE = 0.7  # of the time that the work ahead would take by itself
_BARRIER_CYCLES = 1400  # 300 where cores share a cache, and 3000 where they do not
_SHARED_LINE_CYCLES = 40  # for each cache line that comes from another core
_TEAM_CYCLES = 3000  # to invite workers that are awake, and to see them off

_FEW_STEPS = 16
_MOST_GROUP_ROWS = 64
_MOST_GROUPS = 16
_SINGLE_ROW_CHUNK = 16
_MOST_SINGLE_ROW_STAGES = 16


class Extent(NamedTuple):
    """A class of sizes, all of which get one plan."""

    typical: int
    most: int | None


def steps_class(steps: Dim) -> Extent:
    if isinstance(steps, int):
        return Extent(max(steps, 1), steps)
    if steps <= 1:
        return Extent(1, 1)
    if example(steps) > _FEW_STEPS:
        prefer(steps, least=_FEW_STEPS + 1)
        return Extent(64, None)
    guard(steps, most=_FEW_STEPS)
    return Extent(6, _FEW_STEPS)


def rows_class(rows: Dim) -> Extent:
    """A class runs from just above a power of two to the next. Its plan is right for fewer rows."""
    if rows < 1:  # The kernel for a single row does not count them, so none is a class apart.
        return Extent(1, 0)
    if isinstance(rows, int):
        return Extent(rows, rows)
    most = 1 << (example(rows) - 1).bit_length()
    guard(rows, least=min(most, 2), most=most)
    prefer(rows, least=most // 2 + 1)
    return Extent(ceil_div(most * 3, 4), most)


class MatrixShape(NamedTuple):
    depth: int
    units: int
    gates: int = 1
    size: int = 4
    """Bytes per weight."""


class Work(NamedTuple):
    """What one row asks for at one step."""

    recurrent: tuple[MatrixShape, ...]
    hoisted: tuple[MatrixShape, ...]
    """Products ahead of the steps and behind them."""
    loops: tuple[tuple[float, int, bool], ...]
    """The cycles for a vector of columns, the columns, and whether parts can divide them."""
    stages: int
    barriers: int
    crossing: int
    """The values that parts need from each other."""
    is_backward: bool
    may_interleave: bool
    may_go_single: bool

    @property
    def weights(self) -> int:
        """The bytes of all matrices."""
        return sum(map(math.prod, self.recurrent + self.hoisted))

    def grain(self, geometry: Geometry) -> int:
        """Parts divide columns at multiples of this."""
        return geometry.lanes * (PANEL if self.is_backward else 1)


@functools.lru_cache(64)
def work_of(schedule: Schedule) -> Work:
    def matrices(*stages: Stage) -> tuple[MatrixShape, ...]:
        return tuple(
            MatrixShape(p.depth * len(p.lefts), p.units, len(p.gates), format.size)
            for p in (p for stage in stages for p in products_of(stage))
            for format in [schedule.numerics.of(p.gates[0].inputs[-1])]
        )

    sharing, step = sharing_of(schedule), schedule.step
    recurrent = matrices(*step)
    outer_products = tuple(
        MatrixShape(width_of(o.left), width_of(o.right)) for o in schedule.outer_products
    )
    loops = [s for s in (*schedule.ahead, *step, *schedule.behind) if isinstance(s, Loop)]
    runs = list(between_barriers(step, sharing.accesses))
    return Work(
        recurrent,
        matrices(*schedule.ahead, *schedule.behind) + outer_products,
        tuple(_cost(loop) for loop in loops if not isinstance(loop.stores[0].value.size, int)),
        len(step),
        len(runs) - wraps(schedule),
        sum(m.depth for m in recurrent)
        + sum(
            width_of(s.stores[0].value) for s in step if isinstance(s, Loop) and not is_divisible(s)
        ),
        schedule.is_backward,
        sharing.is_plain_ahead and schedule.numerics.format == WeightFormat(),
        0 < len(step) <= _MOST_SINGLE_ROW_STAGES
        and not schedule.is_backward
        and all(m.units <= MOST_SINGLE_ROW_UNITS for m in recurrent),
    )


def wraps(schedule: Schedule) -> bool:
    """Whether parts can go on from a backward step's last stages to the first of the next step
    without a barrier. That is the usual case: each part needs only its own columns of d·Uᵀ."""
    sharing = sharing_of(schedule)
    runs = list(between_barriers(schedule.step, sharing.accesses))
    if not schedule.is_backward or len(runs) < 2 or schedule.ahead:
        return False
    first, last = ([a for stage in runs[n] for a in sharing.accesses(stage)] for n in (0, -1))
    lifetimes = {x: buffer.lifetime for x, buffer in schedule.buffers.items()}
    if any(a.writes and lifetimes.get(a.memory) in ("chunk", "total") for a in last):
        return False
    last = [a._replace(memory=schedule.state_of.get(a.memory, a.memory)) for a in last]
    first = [a._replace(memory=schedule.state_of.get(a.memory, a.memory)) for a in first]
    return not clash((a for a in last if lifetimes.get(a.memory) != "chunk"), first)


def _cost(loop: Loop) -> tuple[float, int, bool]:
    cycles = sum(max(_LEAST_CYCLES, _OVERLAP * x.operator.cycles) for x in loop.body)
    columns = math.prod(size for size in loop.shape if isinstance(size, int))
    return cycles, columns, is_divisible(loop)


class Partition(NamedTuple):
    chains: int = 1
    """How many run at the same time: the directions of a layer."""
    shards: int = 1
    """Sets of threads that divide the batch, and never wait for each other."""
    parts: int = 1
    """The threads of a shard. They divide the columns, each with its weights in its own cache."""
    is_single_row: bool = False
    """Whether each shard is one row on one thread, which takes a whole chunk of steps in a call."""
    is_pipelined: bool = False
    """Whether that has a second thread, which does the work ahead, a chunk early."""

    @property
    def threads(self) -> int:
        return self.chains * self.shards * (self.parts + self.is_pipelined)


class Job(NamedTuple):
    work: Work
    steps: int
    batch: int
    layers: int
    geometry: Geometry
    caches: Caches

    @property
    def may_interleave(self) -> bool:
        """An interleaved chunk is short, so it reads W often. That pays only where W is never
        far."""
        return self.work.may_interleave and self.caches.has_near_l3


def best_partition(job: Job, chains: int, threads: int, may_go_single: bool) -> Partition:
    """The fastest way to use up to `threads`, for `chains` that are independent."""
    work, candidates = job.work, list[Partition]()
    matrices = [m.units for m in work.recurrent + work.hoisted]
    widest = max(
        matrices or [columns for _, columns, is_divided in work.loops if is_divided] or [1]
    )
    most_parts = ceil_div(widest, work.grain(job.geometry))
    for together in sorted({1, min(chains, threads)}):
        for shards in _ladder(min(job.batch, threads // together)):
            each = threads // together // shards
            candidates += [Partition(together, shards, n) for n in _ladder(min(each, most_parts))]
            if may_go_single and job.batch == shards and job.steps > 1:
                candidates += [
                    Partition(together, shards, 1, True, pipelined)
                    for pipelined in (False, True)[:each]
                ]

    def total(partition: Partition) -> float:
        alone = cycles(job, partition) * ceil_div(chains, partition.chains)
        return alone + _TEAM_CYCLES * (partition.threads - 1).bit_length()

    return min(candidates, key=total)


def groups_per_shard(batch: int, shards: int) -> int:
    """They run one after another, so that a group's state stays in cache."""
    return max(1, min(ceil_div(batch // shards, _MOST_GROUP_ROWS), _MOST_GROUPS))


def _ladder(most: int) -> list[int]:
    return sorted({most} | {1 << power for power in range(most.bit_length())})


def cycles(job: Job, partition: Partition) -> float:
    (work, steps, batch, layers, geometry, caches), parts = job, partition.parts
    rows = ceil_div(batch, partition.shards)

    def own(units: int) -> int:
        return min(round_up(ceil_div(units, parts), work.grain(geometry)), units)

    def products(matrices: tuple[MatrixShape, ...], steps_at_once: int) -> float:
        counts = [m.depth * round_up(m.gates * own(m.units), geometry.lanes) for m in matrices]
        size = sum(count * m.size for count, m in zip(counts, matrices, strict=True))
        arithmetic = rows * sum(counts) / _PRODUCTS_PER_CYCLE
        return max(arithmetic, size / caches.speed(size) / steps_at_once)

    step, hoisted = products(work.recurrent, 1), products(work.hoisted, steps)
    for each, columns, is_divided in work.loops:
        step += rows * each * ceil_div(own(columns) if is_divided else columns, geometry.lanes)
    if partition.is_pipelined:
        head_start = hoisted * min(_SINGLE_ROW_CHUNK / steps, 1)
        step = max(step + head_start, hoisted) + _BARRIER_CYCLES / _SINGLE_ROW_CHUNK
    elif partition.is_single_row:
        step += hoisted
    else:
        interleaves = rows == 1 and job.may_interleave and steps > interleave_size(geometry)
        step += hoisted * (_INTERLEAVED_SHARE if interleaves else 1) + work.stages * _STAGE_CYCLES
    if parts > 1:
        step += work.barriers * _BARRIER_CYCLES * (parts - 1).bit_length()
        step += rows * work.crossing / 16 * _SHARED_LINE_CYCLES * (parts - 1) / parts
    summing = work.weights / 16 if work.is_backward and partition.shards > 1 else 0
    return layers * (steps * step + summing)


def chunk_steps(job: Job, partition: Partition, rows: int) -> int:
    """How many steps share the products ahead and behind. A power of two.

    Few rows keep their sums in a near cache. Only weights that may have to come from memory need
    many to repay the trip. The weights' gradients are read and written once a chunk, and a backward
    step needs two steps' room.
    """
    work, geometry, l2 = job.work, job.geometry, job.caches.l2_bytes
    if work.is_backward:
        wanted = max(256, 2 * rows)
    elif partition.is_single_row:
        wanted = _SINGLE_ROW_CHUNK
    elif (
        rows == 1
        and job.caches.l1_bytes
        < work.weights // partition.parts
        <= l2 * interleave_size(geometry) // 2
    ):
        wanted = (
            interleave_size(geometry)
            if job.may_interleave
            else 16
            if job.caches.has_near_l3
            else 32
        )
    else:
        is_near = job.caches.has_near_l3 or work.weights <= l2
        wanted = 128 if work.weights > 16 * l2 else 32 if is_near else 64
    return 1 << max(wanted // rows, 1).bit_length() - 1


def block_vectors(rows: int, gates: int, machine: Machine, size: int = 1) -> int:
    """How many vectors of columns a stage finishes at a time, for all rows, if a vector of one gate
    has `size` bytes of weights.

    With several tiles of rows, a block is small so that its weights are reused from a near cache.
    With one there is no reuse, and a wide block gives the epilogue independent work. 24 vectors
    make whole tiles and whole panels for any usual number of gates.
    """
    vectors = 24 if rows <= tile_rows(machine.isa.geometry) else 4 * PANEL
    if rows > 1 or not machine.caches.has_near_l3:  # interleaving needs wide blocks
        vectors = min(vectors, max(machine.caches.l2_bytes // 4 // size, 8 if rows == 1 else PANEL))
    return max(vectors // (gates * PANEL), 1) * PANEL


def single_row_block(vectors: int, size: int, caches: Caches) -> int:
    """How many vectors of columns one row takes at a time, if each has `size` bytes of weights."""
    if vectors * size <= caches.l1_bytes:
        return vectors
    return max(caches.l1_bytes // 2 // size // PANEL, 1) * PANEL
