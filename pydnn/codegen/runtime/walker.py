"""The native side of the thread team: it walks programs, and shares out their work.

Every thread that joins a call walks the whole program. At a `Parallel` node it claims its own
shares and runs them, and then waits for the others. A share that nobody has claimed after a short
wait, it takes itself. So no call depends on a worker arriving: one that is asleep, descheduled or
lost in a fork costs speed, and never a result.
"""

import contextlib
import enum
from collections.abc import Callable, Iterator

from pydnn.codegen.compile import routine
from pydnn.codegen.dsl import (
    BOOL,
    I32,
    I64,
    Pointer,
    Value,
    Variable,
    call,
    cases,
    constant,
    function,
    kernel_float_mode,
    loop,
    minimum,
    pause,
    when,
    while_,
)
from pydnn.codegen.isa import Isa
from pydnn.codegen.runtime.program import Tag

# Words that different threads write lie this far apart: two cache lines, since cores fetch pairs.
APART = 16

# In pauses, which take 10 to 60 ns each.
_PATIENCE = 64  # before taking another thread's share
_YIELD_EVERY = 128  # in case the thread that we wait for needs this core
_SPIN = 8192  # before an idle worker sleeps

_WAKE_EVERY = 64


class FrameField(enum.IntEnum):
    """The words of one call."""

    TEAM = 0
    PROGRAM = 1
    THREADS = 2
    IS_BRIEF = 3
    BUFFERS = 4  # and on: the address of each


class TeamField(enum.IntEnum):
    """The team's words. After them comes one seat for each thread, the caller's first."""

    WORKERS = 0
    WAIT = 1  # PyThread_acquire_lock: a semaphore that needs no GIL, wherever Python runs
    WAKE = 2  # PyThread_release_lock
    YIELD = 3
    FRAME = 4  # these two only in a team of borrowed threads
    THREAD_NUMBER = 5
    BUSY = APART
    PHASE = APART + 1  # how many Parallel nodes have ever run
    DECLINED = APART + 2  # how many brief calls found a worker asleep
    SIZE = 2 * APART


class SeatField(enum.IntEnum):
    STATE = 0
    PROGRAM = 1
    BUFFERS = 2
    THREADS = 3
    FIRST_PHASE = 4
    INDEX = 5
    TEAM = 6
    LOCK = 7
    PHASE = APART  # where this thread is
    CLAIMED = 2 * APART  # the last phase in which the share with this index was taken
    DONE = 3 * APART  # and finished
    SIZE = 4 * APART


class State(enum.IntEnum):
    IDLE = 0
    ASLEEP = 1
    INVITED = 2
    WORKING = 3


@routine
def run_program(name: str, isa: Isa) -> None:
    """`run(frame)`."""
    _define_walkers()
    with function(name, 1) as (address,), kernel_float_mode():
        frame = Pointer.at(address)
        team = Pointer.at(frame[FrameField.TEAM])
        threads = minimum(frame[FrameField.THREADS], (team + TeamField.WORKERS).acquire() + 1)
        has_team = Variable(threads > 1)
        with when(has_team.value & (frame[FrameField.IS_BRIEF] > 0)):
            has_team.value = _is_team_at_hand(team, threads)
        with when(has_team.value):
            has_team.value = (team + TeamField.BUSY).replace(0, 1)
        with cases() as case:
            with case(has_team.value):
                _lead(team, frame, threads)
                (team + TeamField.BUSY).release(0)
            with case():
                buffers = (frame + FrameField.BUFFERS).address
                call("walk_alone", *_bounds(frame[FrameField.PROGRAM]), buffers, 0, 0)


@routine
def serve(name: str, isa: Isa) -> None:
    """`serve(seat)`: a worker's whole life."""
    _define_walkers()
    with function(name, 1) as (address,), kernel_float_mode():
        seat = Pointer.at(address)
        team, state, spins = Pointer.at(seat[SeatField.TEAM]), seat + SeatField.STATE, Variable(0)
        with while_(lambda: constant(1, BOOL)), cases() as case:
            with case(state.acquire().equals(State.INVITED)):
                with when(state.replace(State.INVITED, State.WORKING)):
                    _take_part(seat)
                    state.release(State.IDLE)
                spins.value = 0
            with case(spins.value < _SPIN):
                _idle(team, spins)
            with case(state.replace(State.IDLE, State.ASLEEP)):
                call(team[TeamField.WAIT], seat[SeatField.LOCK], 1)
                spins.value = 0


@routine
def join_in(name: str, isa: Isa) -> None:
    """`join_in(team)`: what each borrowed thread does in one call. The seats begin as zeros."""
    _define_walkers()
    with function(name, 1) as (address,), kernel_float_mode():
        team = Pointer.at(address)
        frame = Pointer.at(team[TeamField.FRAME])
        index = call(team[TeamField.THREAD_NUMBER], result=I32).to(I64)
        with when(index < frame[FrameField.THREADS]):
            seat = _seat(team, index)
            seat[SeatField.INDEX], seat[SeatField.TEAM] = index, address
            _give_job(seat, frame, frame[FrameField.THREADS])
            _take_part(seat)


def _is_team_at_hand(team: Pointer, threads: Value) -> Value:
    """Waking a worker takes longer than a brief call does, so only one in many calls tries.

    If calls come in quick succession, the worker then stays awake for all that follow.
    """
    is_at_hand = Variable(constant(1, BOOL))
    (state := _seat(team, threads - 1) + SeatField.STATE).prefetch(to_write=True)
    with when(state.acquire().equals(State.ASLEEP)):
        (team + TeamField.DECLINED).release(count := (team + TeamField.DECLINED).acquire() + 1)
        is_at_hand.value = (count % _WAKE_EVERY).equals(0)
    return is_at_hand.value


def _lead(team: Pointer, frame: Pointer, threads: Value) -> None:
    """Invite the workers, take part, and see that none is left inside the call."""
    with loop(threads) as index:
        _give_job(seat := _seat(team, index), frame, threads)
        seat[SeatField.FIRST_PHASE] = team[TeamField.PHASE]
        with when(index > 0):
            was = (seat + SeatField.STATE).exchange(State.INVITED)
            with when(was.equals(State.ASLEEP)):
                call(team[TeamField.WAKE], seat[SeatField.LOCK])
    _take_part(own := _seat(team, constant(0)))
    team[TeamField.PHASE] = own[SeatField.PHASE]
    with loop(1, threads) as index:
        state, spins = _seat(team, index) + SeatField.STATE, Variable(0)
        with when(state.acquire().equals(State.INVITED)):
            state.replace(State.INVITED, State.IDLE)
        with while_(lambda: state.acquire().equals(State.WORKING)):
            _idle(team, spins)


def _give_job(seat: Pointer, frame: Pointer, threads: Value) -> None:
    seat[SeatField.PROGRAM], seat[SeatField.THREADS] = frame[FrameField.PROGRAM], threads
    seat[SeatField.BUFFERS] = (frame + FrameField.BUFFERS).address


def _take_part(seat: Pointer) -> None:
    seat[SeatField.PHASE] = seat[SeatField.FIRST_PHASE]
    program, buffers = seat[SeatField.PROGRAM], seat[SeatField.BUFFERS]
    call("walk_together", *_bounds(program), buffers, 0, seat.address)


def _define_walkers() -> None:
    """Both take (first node, end, buffers, step, seat)."""
    with _walker("walk_alone") as (node, run_share, _), loop(node[2]) as share:
        run_share(share)
    with _walker("walk_together") as (node, run_share, seat):
        _share_out(node[2], run_share, seat)


@contextlib.contextmanager
def _walker(name: str) -> Iterator[tuple[Pointer, Callable[[Value], object], Pointer]]:
    """Define a walker. The body of the `with` is what it does at a `Parallel` node."""
    with function(name, 5) as (first, end, buffers, step, seat):
        here = Variable(first)
        with while_(lambda: here.value < end), cases() as case:
            node = Pointer.at(here.value)
            here.value = after = (node + node[0]).address

            def run_share(share: Value) -> object:
                begin, stop = ((node + node[share + at]).address for at in (3, 4))
                return call("walk_alone", begin, stop, buffers, step, seat)

            with case(node[1] > max(Tag)):
                call(node[1], (node + 2).address, buffers, step)
            with case(node[1].equals(Tag.REPEAT)):
                turns, stride, limit, backwards, ahead = (node[index] for index in range(2, 7))
                start = step + ahead
                stop = minimum(start + turns * stride, limit)
                with loop(start, stop, stride) as forwards:
                    at = Variable(forwards)
                    with when(backwards > 0):
                        at.value = start + (stop - 1 - forwards) // stride * stride
                    call(name, (node + 7).address, after, buffers, at.value, seat)
            with case():
                yield node, run_share, Pointer.at(seat)


def _share_out(shares: Value, run_share: Callable[[Value], object], seat: Pointer) -> None:
    team = Pointer.at(seat[SeatField.TEAM])
    seat[SeatField.PHASE] = phase = seat[SeatField.PHASE] + 1

    def run_if_unclaimed(share: Value) -> None:
        claimed = _seat(team, share) + SeatField.CLAIMED
        with when((last := claimed.acquire()) < phase), when(claimed.replace(last, phase)):
            run_share(share)
            (_seat(team, share) + SeatField.DONE).release(phase)

    with loop(seat[SeatField.INDEX], shares, seat[SeatField.THREADS]) as share:
        run_if_unclaimed(share)
    spins = Variable(0)
    with loop(shares) as share:
        done = _seat(team, share) + SeatField.DONE
        with while_(lambda: done.acquire() < phase):
            _idle(team, spins)
            # From the far end, which the owners reach last.
            with when(spins.value.equals(_PATIENCE)), loop(shares) as other:
                run_if_unclaimed(shares - 1 - other)


def _idle(team: Pointer, spins: Variable) -> None:
    pause()
    spins.value += 1
    with when((spins.value % _YIELD_EVERY).equals(0)):
        call(team[TeamField.YIELD])


def _seat(team: Pointer, index: Value) -> Pointer:
    return team + (index * SeatField.SIZE + TeamField.SIZE)


def _bounds(program: Value) -> tuple[Value, Value]:
    words = Pointer.at(program)
    return (words + 1).address, (words + words[0]).address
