"""The nodes of a program for some scans over one batch."""

import functools
from collections.abc import Hashable, Sequence

from pydnn.codegen.dsl import NOWHERE, Address
from pydnn.codegen.isa import Isa, l2_bytes
from pydnn.codegen.runtime import (
    Node,
    Planning,
    Tensor,
    dense_strides,
    parallel,
    ragged_tables,
    rows_dealt,
    side_by_side,
)
from pydnn.core.arithmetic import ceil_div, divide
from pydnn.core.sizes import Dim
from pydnn.graph.recurrence.calls import Calls
from pydnn.graph.recurrence.equations import name_of
from pydnn.graph.recurrence.kernels import loop_nest
from pydnn.graph.recurrence.loops import added_up, filled_with_zeros
from pydnn.graph.recurrence.memory import Allocate, Memory, Place, Room, Scan, Weights, storage_of
from pydnn.graph.recurrence.partition import (
    Job,
    Partition,
    chunk_steps,
    cycles,
    groups_per_team,
    partition,
    rows_class,
    steps_class,
    work_of,
)
from pydnn.graph.recurrence.rows import Rows
from pydnn.graph.recurrence.sharing import sharing_of
from pydnn.graph.recurrence.stages import Loop, Stage
from pydnn.graph.recurrence.timeline import Timeline
from pydnn.graph.recurrence.weights import packing_nodes


class Scans:
    """Lowers scans of so many steps and rows, which may be symbols. All that it lowers run one
    after another, and share their scratch.

    `lengths` are i32. One that is not from 0 to `steps` ends the program with `KernelFailure(0)`.
    If `is_eager`, it also compiles the kernels that only other sizes will need.
    """

    def __init__(
        self,
        planning: Planning,
        isa: Isa,
        steps: Dim,
        rows: Dim,
        lengths: Tensor | None = None,
        *,
        is_eager: bool = False,
    ) -> None:
        self._planning, self._isa, self._lengths, self._is_eager = planning, isa, lengths, is_eager
        self._steps_class, self._rows_class = steps_class(steps), rows_class(rows)
        is_one = self._steps_class.most == 1 and steps >= 1
        self._steps, self._rows = 1 if is_one else steps, rows
        self._scratch = dict[Hashable, Address]()
        self._tables = dict[int, list[Address]]()
        self.cycles: Dim = 0
        """About what all that has been lowered takes on one thread."""

    def nodes(self, *chains: Sequence[Scan]) -> list[Node]:
        """Chains are independent of each other, and alike but for their tensors. In a chain, a scan
        may read what the same rows of an earlier one wrote. It may not write what it reads itself,
        other than its last states over its first."""
        schedule = chains[0][0].schedule
        if schedule.is_backward and len(chains[0]) > 1:
            scans = zip(*chains, strict=True)
            return [node for layer in scans for node in self.nodes(*([scan] for scan in layer))]
        work, sizes = work_of(schedule), (self._steps_class.typical, self._rows_class.typical)
        job = Job(work, *sizes, len(chains[0]), self._isa.geometry, l2_bytes())
        may_go_single = self._lengths is None and all(
            work_of(scan.schedule).may_go_single for scan in chains[0]
        )
        is_exact = self._rows_class.typical == self._rows_class.most
        way = partition(job, len(chains), self._planning.threads, may_go_single and is_exact)
        each = ceil_div(int(cycles(job, Partition())) * len(chains), job.steps * job.batch)
        self.cycles += each * self._steps * self._rows
        nodes = [node for chain in chains for scan in chain for node in self._padding(scan, way)]
        for first in range(0, len(chains), way.chains):
            nodes += self._side_by_side(chains[first : first + way.chains], job, way)
        return nodes

    def _allocator(self, *scope: Hashable) -> Allocate:
        def allocate(key: Hashable, size: int) -> Address:
            if (scope, key, size) not in self._scratch:
                self._scratch[scope, key, size] = self._planning.scratch(size)
            return self._scratch[scope, key, size]

        return allocate

    def _padding(self, scan: Scan, way: Partition) -> list[Node]:
        """Zeros in the results, for the steps that a row does not take."""
        nodes, numerics = list[Node](), scan.schedule.numerics
        for x in scan.schedule.results if self._lengths else ():
            if (name := name_of(x)) not in (*scan.by_step, *scan.adds_to):
                to = scan.tensors[name]
                assert isinstance(to, Tensor)
                numbers = {"data_scale": numerics.data_scale, "data_shift": numerics.data_shift}
                nodes += filled_with_zeros(self._isa, to, way.threads, **numbers)
        return nodes

    def _side_by_side(
        self, chains: Sequence[Sequence[Scan]], job: Job, way: Partition
    ) -> list[Node]:
        planning, isa, most = self._planning, self._isa, self._rows_class.most or 1
        turns = groups_per_team(most, way.teams)
        rows = ceil_div(most, way.teams * turns)
        chunk = chunk_steps(job, way, ceil_div(job.batch, way.teams * turns))
        longest = 1 << ((self._steps_class.most or chunk + 1) - 1).bit_length()
        preparation, groups = self._groups(way.teams * turns)
        chunk, is_long = min(chunk, max(longest, 1)), longest > chunk > 1

        def calls(scan: Scan, weights: Weights, team: Hashable, group: int, parts: int) -> Calls:
            schedule = scan.schedule
            is_sliced = sharing_of(schedule).is_plain_ahead and not way.is_single_row
            is_early = way.is_fed or (is_long and is_sliced and not schedule.is_backward)
            room = Room(rows, chunk, 1 + (is_early and bool(schedule.ahead)))
            memory = Memory(scan, weights, isa, self._allocator("team", team), room, *groups[group])
            return Calls(memory, planning, parts)

        packings, before, after, lists, gathering = [], list[Node](), list[Node](), [], list[Node]()
        for index, chain in enumerate(chains):
            layers = [
                (scan, Weights(scan, planning, isa, self._allocator("weights", index, layer)))
                for layer, scan in enumerate(chain)
            ]
            for scan, weights in layers:
                packings += weights.packings
                is_exact = scan.schedule.numerics.precision.sums.is_float
                once = _serial(calls(scan, weights, (index, 0), 0, 1), scan.schedule.once)
                (before if is_exact else after).extend(once)  # 8-bit biases need the column sums
            owns = [self._own_gradients(chain[0], (index, team)) for team in range(1, way.teams)]
            for team in range(way.teams):
                nodes, own = list[Node](), owns[team - 1] if team else {}
                for group in range(team * turns, (team + 1) * turns):
                    for layer in layers:
                        its = calls(*layer, (index, team), group, way.parts)
                        its.memory.instead |= {x: _place(tensor) for x, tensor in own.items()}
                        nodes += self._of_group(its, way, list(own.values()) * (group % turns == 0))
                lists.append(nodes)
            for x in chain[0].schedule.sums if owns else ():
                to, terms = layers[0][1].tensor(x), [own[x] for own in owns]
                gathering += added_up(isa, to, terms, way.threads)
        packing = packing_nodes(isa, packings, planning.threads) if packings else []
        return [*preparation, *before, *packing, *after, *side_by_side(lists), *gathering]

    def _groups(self, count: int) -> tuple[list[Node], list[tuple[Rows, Dim]]]:
        """What makes them ready, and each with its first row."""
        steps, rows = self._steps, self._rows
        if self._lengths is None:
            return [], [
                (Rows(some.size, steps, NOWHERE), some.start) for some in divide(rows, count)
            ]
        nodes = list[Node]()
        if count not in self._tables:
            call, self._tables[count] = ragged_tables(self._planning, self._lengths, steps, count)
            nodes.append(call)
        tables = enumerate(self._tables[count])
        return nodes, [(Rows(rows_dealt(rows, n, count), steps, table), 0) for n, table in tables]

    def _own_gradients(self, scan: Scan, team: Hashable) -> dict:  # type: ignore[type-arg]
        """Teams other than the first add to copies of their own, in the same order of axes."""
        allocate, own = self._allocator("team", team), {}
        for x in scan.schedule.sums:
            given = scan.tensors[name_of(x)]
            assert isinstance(given, Tensor)
            order = sorted(range(x.ndim), key=lambda axis: -abs(int(given.strides[axis])))
            strides = dense_strides(x.shape, 4, order)
            own[x] = Tensor(allocate(x, int(x.size) * 4), strides, x.shape)
        return own

    def _of_group(self, calls: Calls, way: Partition, gradients: Sequence[Tensor]) -> list[Node]:
        memory, schedule, timeline = calls.memory, calls.schedule, Timeline(calls, way)
        totals = [x for x, buffer in schedule.buffers.items() if buffer.lifetime == "total"]
        flat = [(memory.place(x).view, x.size) for x in totals]
        flat += [
            (tensor.address, functools.reduce(int.__mul__, tensor.dims, 1)) for tensor in gradients
        ]  # type: ignore[arg-type]
        zeros = [
            n
            for at, size in flat
            for n in filled_with_zeros(self._isa, Tensor(at, (4,), (size,)), 1)
        ]  # type: ignore[arg-type]
        if self._is_eager:
            self._compile_the_rest(calls, timeline)
        alone = functools.partial(_on_first_part, parts=way.parts)
        return [*alone(zeros), *timeline.nodes(), *alone(_serial(calls, schedule.closing))]

    def _compile_the_rest(self, calls: Calls, timeline: Timeline) -> None:
        schedule = calls.schedule
        if self._lengths is None and work_of(schedule).may_go_single:
            timeline.single_row_kernel().load()
        calls.memory.instead, instead = {}, calls.memory.instead
        for stage in schedule.ahead:
            if isinstance(stage, Loop):
                loop_nest(self._isa, calls.bound(stage).body).load()
        calls.memory.instead = instead
        for x in schedule.sums:
            to = calls.memory.weights.tensor(x)
            for node in added_up(self._isa, to, [to], 1):
                node.kernel.load()  # type: ignore[union-attr]


def _place(tensor: Tensor) -> Place:
    return Place(tensor.address, "none", storage_of(tensor), 0, tensor.strides)


def _serial(calls: Calls, stages: Sequence[Stage]) -> list[Node]:
    return [node for task in calls.tasks(stages, 0) for node in task.nodes(0)]


def _on_first_part(nodes: list[Node], parts: int) -> list[Node]:
    """Teams go in lockstep, so all have this node, with or without work in it."""
    return parallel([nodes, *[[]] * (parts - 1)]) if nodes or parts > 1 else []
