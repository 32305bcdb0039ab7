"""Many streams in one native call, a *block* of them at a time.

A program for one thread serves a block of a fixed size, so its values stay in that core's caches.
Threads take the blocks as they come. Each copies its streams' tensors side by side, runs the
program, and copies the results back.
"""

import enum
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pydnn.codegen.abi import Launch
from pydnn.codegen.compile import kernel
from pydnn.codegen.dsl import (
    F32,
    I64,
    U8,
    Arguments,
    Pointer,
    Value,
    Variable,
    cases,
    constant,
    loop,
    minimum,
    result_of,
    select,
    spans,
    when,
)
from pydnn.codegen.host import host_machine
from pydnn.codegen.machine import Isa
from pydnn.codegen.program import Command, Planning, image_of, parallel
from pydnn.codegen.runtime.loader import Plan, Program
from pydnn.codegen.runtime.team import team
from pydnn.core.arithmetic import ceil_div, round_up
from pydnn.core.dtypes import Array
from pydnn.core.memory import CACHE_LINE, address_of
from pydnn.core.recent import Recent

PLACES = 3
"""Each stream has so many addresses, at which its own tensors lie."""
_MOST_COUNTS = 256


class Use(enum.IntEnum):
    READ = 0
    WRITTEN = 1
    IN_PLACE = 2
    """For a block of one stream, whose tensor is not copied."""


class Transfer(NamedTuple):
    """Where one of a program's arguments lies for each stream."""

    place: int
    """One of the stream's addresses. From `PLACES` on, one of the arrays with a row for each."""
    offset: int
    size: int
    use: Use


class _CallWord(enum.IntEnum):
    NEXT_JOB = 0
    HAS_STOPPED = 1
    JOBS = 2
    JOB_COUNT = 3
    STREAMS = 4
    ARRAYS = 5  # and on


class _JobWord(enum.IntEnum):
    FIRST = 0
    COUNT = 1
    BLOCK = 2
    SIZE = 3


class _BlockWord(enum.IntEnum):
    WALKER = 0
    STREAMS = 1
    LAUNCH_AT = 2
    ARGUMENTS = 3
    LAUNCH = 4
    TRANSFERS = LAUNCH + Launch.TENSORS
    """The fields of each, and then where its copy lies."""


_TRANSFER_WORDS = len(Transfer._fields) + 1


class BlockRunner:
    """`blocks` has the program for each number of streams, 1 among them. None of those may take a
    step in NumPy. Nothing here checks an address. Any number of threads may call it."""

    def __init__(
        self, blocks: Mapping[int, tuple[Program, Sequence[Transfer]]], threads: int
    ) -> None:
        self._programs = [program for program, _ in blocks.values()]
        described = {size: _described(size, *block) for size, block in blocks.items()}
        self._words = {size: words for size, (words, _) in described.items()}
        self._threads, self._jobs = threads, Recent[int, Array](_MOST_COUNTS)
        memory, isa = (
            max(size for _, size in described.values()),
            self._programs[0].plan.image.machine.isa,
        )
        self._alone, self._shared = (_driver(isa, n, memory) for n in (1, threads))

    def run(self, count: int, streams: bytes, arrays: Sequence[Array]) -> bool:
        """`streams` has their addresses. It tells whether every program came to its end."""
        if (jobs := self._jobs.get(count)) is None:
            jobs = self._jobs[count] = self._divided(count)
        places = np.frombuffer(streams, np.int64)
        words = 0, 0, address_of(jobs), len(jobs), address_of(places), *map(address_of, arrays)
        (self._shared if len(jobs) > 1 else self._alone).run(address_of(call := np.array(words)))
        return not call[_CallWord.HAS_STOPPED]

    def _divided(self, count: int) -> Array:
        """Every thread gets some work, and no block is less than about three quarters full."""
        jobs, share, first = [], ceil_div(count, self._threads), 0
        while first < count:
            size = max(n for n in self._words if 3 * n <= 4 * min(count - first, share))
            taken = min(size, count - first, share)
            jobs.append((first, taken, address_of(self._words[size])))
            first += taken
        return np.array(jobs, np.int64)


def _described(streams: int, program: Program, transfers: Sequence[Transfer]) -> tuple[Array, int]:
    """A block's words, and the memory that a thread needs for it."""
    launch_at = round_up(program.memory_size, CACHE_LINE)
    words = [team().walker, streams, launch_at, len(transfers), *program.launch_words]
    end = launch_at + round_up((Launch.TENSORS + len(transfers)) * I64.size, CACHE_LINE)
    for transfer in transfers:
        words += *transfer, end
        end += 0 if transfer.use is Use.IN_PLACE else round_up(streams * transfer.size, CACHE_LINE)
    return np.array(words, np.int64), end


def _driver(isa: Isa, threads: int, memory: int) -> Program:
    def commands(planning: Planning) -> list[Command]:
        take = functools.partial(_take_blocks(isa), call=planning.argument())
        return parallel([[take(memory=planning.scratch(memory))] for _ in range(threads)])

    program = Plan(image_of(commands, host_machine(threads, isa), {})).at(())
    assert program
    return program


@kernel
def _take_blocks(args: Arguments, isa: Isa) -> None:
    call, memory = args.pointer("call"), args.pointer("memory", U8)
    jobs, next_job = call[_CallWord.JOB_COUNT], call + _CallWord.NEXT_JOB
    with loop(jobs) as index, when(next_job.replace(index, index + 1)):
        job = Pointer.at(call[_CallWord.JOBS]) + index * _JobWord.SIZE
        block = Pointer.at(job[_JobWord.BLOCK])
        launch = (memory + block[_BlockWord.LAUNCH_AT]).view(I64)
        for word in range(Launch.TENSORS):
            launch[word] = block[_BlockWord.LAUNCH + word]
        _move(call, job, memory, launch, Use.READ, isa)
        reason = result_of(block[_BlockWord.WALKER], I64, memory.address, launch.address)
        with cases() as case:
            with case(reason > 0):
                (call + _CallWord.HAS_STOPPED).release(1)
            with case():
                _move(call, job, memory, launch, Use.WRITTEN, isa)


def _move(
    call: Pointer, job: Pointer, memory: Pointer, launch: Pointer, way: Use, isa: Isa
) -> None:
    """A block that is not full repeats its last stream."""
    block, first, count = Pointer.at(job[_JobWord.BLOCK]), job[_JobWord.FIRST], job[_JobWord.COUNT]
    with loop(block[_BlockWord.ARGUMENTS]) as index:
        fields = block + _BlockWord.TRANSFERS + index * _TRANSFER_WORDS
        place, offset, size, use, copy_at = (fields[n] for n in range(_TRANSFER_WORDS))

        def of_stream(number: Value) -> Pointer:
            address = Variable(constant(0))
            with cases() as case:
                with case(place < PLACES):
                    address.value = Pointer.at(call[_CallWord.STREAMS])[number * PLACES + place]
                with case():
                    address.value = call[place + (_CallWord.ARRAYS - PLACES)] + number * size
            return Pointer.at(address.value + offset, U8)

        copy, is_in_place = memory + copy_at, use.equals(Use.IN_PLACE)
        launch[Launch.TENSORS + index] = select(is_in_place, of_stream(first).address, copy.address)
        with (
            when(use.equals(way)),
            loop(block[_BlockWord.STREAMS] if way is Use.READ else count) as row,
        ):
            pair = of_stream(first + minimum(row, count - 1)), copy + row * size
            source, target = pair if way is Use.READ else pair[::-1]
            for at, lanes, used in spans(0, size, isa.lanes * F32.size):
                (target + at).store((source + at).load(lanes, used), used)
