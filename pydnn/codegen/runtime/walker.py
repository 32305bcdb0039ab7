"""The native routine that runs a program: it walks the words, and calls the kernels.

A program stops early when its `Status` has a reason. Every walker then returns, and each loop on
the way out notes its counter. To resume after a pause, the walk goes down to that command again: it
skips what ends before it, and takes those counters back.
"""

import contextlib
import enum
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

from pydnn.codegen.abi import (
    FIRST_TENSOR,
    FOR_SIGNALS,
    PAUSED,
    SCRATCH,
    STATUS,
    VARYING_SCRATCH,
    AimWord,
    BranchWord,
    CommandWord,
    Header,
    Launch,
    LoopWord,
    ParallelWord,
    PauseWord,
    Status,
    Tag,
)
from pydnn.codegen.compile import routine
from pydnn.codegen.dsl import (
    BOOL,
    I64,
    U8,
    Int,
    Pointer,
    Value,
    Variable,
    address_of_symbol,
    as_value,
    call,
    cases,
    constant,
    function,
    kernel_float_mode,
    leave,
    loop,
    microseconds,
    minimum,
    select,
    when,
    while_,
)
from pydnn.codegen.machine import Isa
from pydnn.codegen.program import BRIEF_CYCLES
from pydnn.codegen.runtime.workers import Mailbox, define_join_in, gather, share_out

_SIGNALS_EVERY = 50_000  # microseconds of a `While`, after which Python may see to its signals


class _Caller(enum.IntEnum):
    """What only the calling thread needs, on its stack."""

    LAUNCH = 0
    LOOPING_SINCE = 1


class _Walk(NamedTuple):
    """A walker at one command. `context` is the `_Caller`, or in a team this thread's mailbox."""

    command: Pointer
    after: Value
    buffers: Value
    step: Value
    context: Value
    status: Pointer

    def inside(self, offset: Int) -> Value:
        return (self.command + offset).address

    def alone(self, first: Value, end: Value) -> None:
        call("walk_alone", first, end, self.buffers, self.step, self.context)

    def run_task(self, task: Value) -> None:
        bounds = self.command + ParallelWord.BOUNDS
        self.alone(self.inside(bounds[task]), self.inside(bounds[task + 1]))

    def holds(self, condition: int) -> Value:
        """Whether the byte is set whose address is at this word of the command."""
        return Pointer.at(self.address(condition), U8).load() > 0

    def address(self, word: int) -> Value:
        return Pointer.at(self.buffers)[self.command[word]] + self.command[word + 1]


@routine
def run_program(name: str, isa: Isa) -> None:
    """`run(memory, launch)` gives the reason for which the program stopped, or 0 at its end."""
    _define_walkers()
    define_join_in()
    with function(name, 2, returns=I64) as (memory, launch_address):
        status, launch = Pointer.at(memory), Pointer.at(launch_address)
        words = Pointer.at(launch[Launch.PROGRAM])
        buffers = _fill_table(status, launch, words)
        _update(status + Status.REASON, 0)
        _update(status + Status.RESUME_AT, launch[Launch.RESUME_AT])
        caller = Pointer.on_stack(launch.element, len(_Caller))
        caller[_Caller.LAUNCH], caller[_Caller.LOOPING_SINCE] = launch_address, 0
        first, end = ((words + at).address for at in (Header.SIZE, words[Header.END]))
        with kernel_float_mode(keeps_denormals=words[Header.KEEPS_DENORMALS] > 0):
            call("walk_alone", first, end, buffers.address, 0, caller.address)
        leave(status[Status.REASON])


def _fill_table(status: Pointer, launch: Pointer, words: Pointer) -> Pointer:
    table, count = status + Status.SIZE, words[Header.TABLE_SIZE]
    with loop(count) as index:
        _update(table + index, Pointer.at(launch[Launch.TABLE])[index])
    buffers = table + count
    _update(buffers + STATUS, status.address)
    _update(buffers + SCRATCH, status.address + words[Header.SCRATCH_AT])
    _update(buffers + VARYING_SCRATCH, status.address + words[Header.VARYING_SCRATCH_AT])
    with loop(words[Header.TENSORS]) as index:
        _update(buffers + FIRST_TENSOR + index, (launch + Launch.TENSORS)[index])
    return buffers


def _update(place: Pointer, word: Int) -> None:
    """A store would take the line from the workers' caches even if it changed nothing."""
    with when(~place.load().equals(word)):
        place.store(as_value(word))


def _define_walkers() -> None:
    with _walker("walk_alone") as (walk, case):
        command = walk.command
        with (
            case(command[CommandWord.TAG].equals(Tag.PARALLEL)),
            loop(command[ParallelWord.TASKS]) as task,
        ):
            walk.run_task(task)
        with case(command[CommandWord.TAG].equals(Tag.TEAM)):
            _call_the_team(walk)
        with case(command[CommandWord.TAG].equals(Tag.BRANCH)):
            middle = walk.inside(command[BranchWord.OTHERWISE])
            resume_at = walk.status[Status.RESUME_AT]
            is_first = select(resume_at > 0, resume_at < middle, walk.holds(BranchWord.CONDITION))
            first, end = select(is_first, walk.inside(BranchWord.THEN), middle), walk.after
            walk.alone(first, select(is_first, middle, end))
        with case(command[CommandWord.TAG].equals(Tag.AIM)):
            offset = walk.step % command[AimWord.PERIOD] * command[AimWord.PITCH]
            Pointer.at(walk.buffers)[command[AimWord.CURSOR]] = walk.address(AimWord.FIRST) + offset
        with case():
            _pause(walk)
    with _walker("walk_together") as (walk, case), case():
        share_out(walk.command[ParallelWord.TASKS], walk.run_task, Pointer.at(walk.context))
    with function("take_part", 1) as (address,):
        box = Pointer.at(address)
        box[Mailbox.PHASE], command = box[Mailbox.FIRST_PHASE], Pointer.at(box[Mailbox.COMMAND])
        bounds = (command + CommandWord.BODY).address, (command + command[CommandWord.SIZE]).address
        call("walk_together", *bounds, box[Mailbox.BUFFERS], box[Mailbox.STEP], address)
    # Workers treat denormals as zero between their jobs, so that other programs switch no mode.
    with (
        function("take_part_with_denormals", 1) as (address,),
        kernel_float_mode(keeps_denormals=constant(1, BOOL)),
    ):
        call("take_part", address)


@contextlib.contextmanager
def _walker(name: str) -> Iterator[tuple[_Walk, Callable[..., AbstractContextManager[None]]]]:
    """Define a walker of calls and loops. The body of the `with` adds the cases for other
    commands."""
    with function(name, 5) as (first, end, buffers, step, context):
        here, status = Variable(first), Pointer.at(Pointer.at(buffers)[STATUS])
        with while_(lambda: (here.value < end) & _is_running(status)):
            command = Pointer.at(here.value)
            here.value = after = (command + command[CommandWord.SIZE]).address
            walk = _Walk(command, after, buffers, step, context, status)
            with when(status[Status.RESUME_AT] < after), cases() as case:
                with case(command[CommandWord.TAG] < 0):
                    call(
                        Pointer.at(buffers)[command[CommandWord.TAG]],
                        walk.inside(CommandWord.BODY),
                        buffers,
                        step,
                    )
                with case(command[CommandWord.TAG].equals(Tag.LOOP)):
                    _loop(walk, name)
                yield walk, case


def _is_running(status: Pointer) -> Value:
    return (status + Status.REASON).acquire().equals(0)


def _loop(walk: _Walk, walker: str) -> None:
    command, status = walk.command, walk.status
    start = select(command[LoopWord.FROM_ZERO] > 0, 0, walk.step) + command[LoopWord.AHEAD]
    stride, backwards = command[LoopWord.STRIDE], command[LoopWord.BACKWARDS]
    stop = minimum(start + command[LoopWord.ITERATIONS] * stride, command[LoopWord.LIMIT])
    note = status + Status.COUNTERS + command[LoopWord.DEPTH]
    counter = Variable(select(status[Status.RESUME_AT] > 0, note.load(), start))

    def goes_on() -> Value:
        is_exempt = command[LoopWord.CONDITION].equals(STATUS) | (status[Status.RESUME_AT] > 0)
        is_allowed = is_exempt | walk.holds(LoopWord.CONDITION)
        return (counter.value < stop) & is_allowed

    with while_(goes_on):
        at = Variable(counter.value)
        with when(backwards > 0):
            at.value = start + (stop - 1 - counter.value) // stride * stride
        call(walker, walk.inside(LoopWord.BODY), walk.after, walk.buffers, at.value, walk.context)
        with when(~_is_running(status)):
            note.store(counter.value)
            leave()
        counter.value += stride


def _call_the_team(walk: _Walk) -> None:
    launch = Pointer.at(Pointer.at(walk.context)[_Caller.LAUNCH])
    header = Pointer.at(launch[Launch.PROGRAM])
    flushing, keeping = map(address_of_symbol, ("take_part", "take_part_with_denormals"))
    job = {
        Mailbox.WALK: select(header[Header.KEEPS_DENORMALS] > 0, keeping, flushing),
        Mailbox.COMMAND: walk.command.address,
        Mailbox.BUFFERS: walk.buffers,
        Mailbox.STEP: walk.step,
    }
    team, is_brief = Pointer.at(launch[Launch.TEAM]), header[Header.CYCLES] < BRIEF_CYCLES
    threads = header[Header.THREADS]
    gather(
        team, threads, is_brief, job, lambda: walk.alone(walk.inside(CommandWord.BODY), walk.after)
    )


def _pause(walk: _Walk) -> None:
    status, since = walk.status, Pointer.at(walk.context) + _Caller.LOOPING_SINCE
    is_for_signals = walk.command[PauseWord.STEP].equals(FOR_SIGNALS)
    with cases() as case:
        with case(status[Status.RESUME_AT] > 0):
            status[Status.RESUME_AT] = 0
        with case(is_for_signals & since.load().equals(0)):
            since.store(microseconds())
        with case(~is_for_signals | (abs(microseconds() - since.load()) > _SIGNALS_EVERY)):
            status[Status.REASON], status[Status.PAUSED_AT] = PAUSED, walk.command.address
