"""The loops over time, for one group of rows.

Products ahead of the steps are made a chunk early. Those of the next chunk come in slices of their
columns, one after each step of this chunk, which fills the wait for other parts. At batch 1 a slice
rides inside the step's own tile: see `gemm.tile`.
"""

import functools
from collections.abc import Sequence

from pydnn.codegen.compile import Kernel
from pydnn.codegen.dsl import NOWHERE, Address
from pydnn.codegen.gemm import PANEL, TICKET_SIZE, ride_size
from pydnn.codegen.runtime import Node, Parallel, Repeat, parallel
from pydnn.core.arithmetic import ceil_div
from pydnn.graph.recurrence.calls import Calls, Task
from pydnn.graph.recurrence.kernels import single_row_steps
from pydnn.graph.recurrence.outers import outer_tasks
from pydnn.graph.recurrence.partition import Partition, work_of, wraps
from pydnn.graph.recurrence.rows import View
from pydnn.graph.recurrence.sharing import Access, between_meetings, sharing_of
from pydnn.graph.recurrence.stages import Loop, Multiply


class Timeline:
    def __init__(self, calls: Calls, way: Partition) -> None:
        self._calls, self._way, self._schedule = calls, way, calls.schedule
        schedule, self._steps = calls.schedule, calls.memory.rows.steps
        self._chunk, self._is_backward = calls.memory.room.chunk, schedule.is_backward
        self._begin = calls.tasks(schedule.begin, 0, "last" if schedule.is_backward else "first")
        self._end = calls.tasks(schedule.end, 0, "first" if schedule.is_backward else "last")
        self._ahead = calls.tasks(schedule.ahead, self._chunk)
        self._step = calls.tasks(schedule.step, 1)
        self._behind = calls.tasks(schedule.behind, self._chunk) + outer_tasks(calls)

    def nodes(self) -> list[Node]:
        if self._steps == 1:
            return self._one_step()
        if self._way.is_single_row:
            return self._single_row()
        begin, ahead, step, end = self._begin, self._ahead, self._step, self._end
        if self._calls.memory.room.chunks_ahead > 1:
            begin, ahead, step = [*begin, *self._first_chunks()], [], self._with_slices()
        elif self._way.parts > 1 and self._chunk > 1 and wraps(self._schedule):
            *others, last = between_meetings(step, lambda task: task.accesses)
            step = [self._shifted(last, 1), *(task for run in others for task in run)]
            end = [self._shifted(last, 0), *end]
        if self._chunk == 1 or not (ahead or self._behind):
            body = self._together([*ahead, *step, *self._behind])
            loop = Repeat(body, self._steps, backwards=self._is_backward)
        else:
            steps = Repeat(self._together(step), self._chunk, 1, self._steps, self._is_backward)
            loop = self._each_chunk([*self._together(ahead), steps, *self._together(self._behind)])
        return [*self._together(begin), loop, *self._together(end)]

    def single_row_kernel(self) -> Kernel:
        return single_row_steps(self._calls.isa, tuple(map(self._calls.body, self._schedule.step)))

    def _together(self, tasks: Sequence[Task]) -> list[Node]:
        """Each part does its piece of these. All meet where they must, and at the end."""
        parts = range(self._way.parts)
        runs = between_meetings(tasks, lambda task: task.accesses) if len(parts) > 1 else [tasks]
        return [
            node
            for run in runs
            for node in parallel([[n for task in run for n in task.nodes(part)] for part in parts])
        ]

    def _each_chunk(self, body: Sequence[Node]) -> Repeat:
        turns = ceil_div(self._steps, self._chunk)
        return Repeat(body, turns, self._chunk, backwards=self._is_backward)

    def _shifted(self, tasks: Sequence[Task], ahead: int) -> Task:
        """The same, for the step that lies so far on, if there is one."""

        def nodes(part: int) -> list[Node]:
            body = [node for task in tasks for node in task.nodes(part)]
            return [Repeat(body, 1, limit=self._steps, ahead=ahead)] if body else []

        return Task(nodes, [a for task in tasks for a in task.accesses if not ahead])

    def _one_step(self) -> list[Node]:
        """With no loop, a part need not wait for the others before it delivers its own columns."""
        new_of = {old: new for new, old in self._schedule.olds.items()}
        alternating = sharing_of(self._schedule).alternating

        def written(access: Access) -> Access:
            x = access.memory
            return access._replace(memory=new_of[x]) if x in alternating else access

        end = [Task(nodes, [*map(written, accesses)]) for nodes, accesses in self._end]
        return self._together([*self._begin, *self._ahead, *self._step, *self._behind, *end])

    def _first_chunks(self) -> list[Task]:
        calls, ahead = self._calls, self._schedule.ahead
        lefts = calls.tasks([stage for stage in ahead if isinstance(stage, Loop)], 2 * self._chunk)
        return lefts + calls.tasks([s for s in ahead if isinstance(s, Multiply)], self._chunk)

    def _with_slices(self) -> list[Task]:
        """A step, with its slice of the next chunk's products and its lefts two chunks on."""
        calls, chunk, schedule = self._calls, self._chunk, self._schedule
        products = [stage for stage in schedule.ahead if isinstance(stage, Multiply)]

        def ticket(part: int) -> Address:
            rides = self._has_room(products[0], part)
            return calls.memory.allocate(("ticket", part), TICKET_SIZE) if rides else NOWHERE

        def booking(part: int) -> Sequence[Node]:
            rides = ticket(part) != NOWHERE
            return calls.multiply(products[0], chunk, part, chunk, ticket(part)) if rides else []

        def stage(index: int, part: int) -> Sequence[Node]:
            return calls.of(schedule.step[index], 1, "step", part, ticket(part))

        def slices(part: int) -> Sequence[Node]:
            rest = products[ticket(part) != NOWHERE :]
            return [call for each in rest for call in calls.multiply(each, chunk, part, chunk)]

        step = [t._replace(nodes=functools.partial(stage, n)) for n, t in enumerate(self._step)]
        lefts = calls.tasks([stage for stage in schedule.ahead if isinstance(stage, Loop)], 1)
        return [Task(booking), *step, Task(slices), self._shifted(lefts, 2 * chunk)]

    def _has_room(self, rider: Multiply, part: int) -> bool:
        """Whether a step's one-row tiles can carry the largest slice."""
        calls, geometry = self._calls, self._calls.isa.geometry
        size, room = ride_size(geometry), 0
        for stage in (stage for stage in self._schedule.step if isinstance(stage, Loop)):
            for product in stage.products:
                gates, columns = len(product.gates), calls.columns(product.units, part)
                block = calls.block(stage) * gates
                blocks, rest = divmod(ceil_div(len(columns) * gates, geometry.lanes), block)
                room += (blocks * (block // size) + rest // size) * (len(product.lefts) == 1)
        panels = ceil_div(len(calls.vectors(rider.product, part)), PANEL)
        return (
            (calls.memory.room.rows, self._chunk, len(rider.product.lefts)) == (1, size, 1)
            and work_of(self._schedule).may_ride
            and not self._schedule.numerics.exceptions
            and not calls.memory.weights.in_place
            and 0 < panels <= room * size
        )

    def _single_row(self) -> list[Node]:
        calls, schedule, chunk = self._calls, self._schedule, self._chunk
        stages = [
            call.arguments for stage in schedule.step for call in calls.of(stage, 1, "step", 0)
        ]
        sums = [stage.to for stage in schedule.ahead if isinstance(stage, Multiply)]
        foreign, size = View(NOWHERE), 0
        if self._way.is_fed and sums:  # two steps are time enough for the way from another core
            view = calls.memory.place(sums[0]).view
            assert isinstance(view, View)
            foreign, size = view.plus(2 * view.pitch), int(view.pitch)
        steps = self.single_row_kernel()(
            stages=stages, span=chunk, steps=self._steps, foreign=foreign, foreign_size=size
        )
        begin, ahead, behind, end = map(
            self._together, (self._begin, self._ahead, self._behind, self._end)
        )
        if not self._way.is_fed:
            return [*begin, self._each_chunk([*ahead, steps, *behind]), *end]
        early = [
            node
            for stage in schedule.ahead
            for node in (
                calls.multiply(stage, chunk, 0, is_read_elsewhere=True)
                if isinstance(stage, Multiply)
                else self._together(calls.tasks([stage], chunk))
            )
        ]
        both = Parallel([[steps, *behind], [Repeat(early, 1, limit=self._steps, ahead=chunk)]])
        return [Parallel([[*begin, *ahead], []]), self._each_chunk([both]), Parallel([end, []])]
