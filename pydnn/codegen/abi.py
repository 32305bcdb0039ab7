"""The words that programs, the walker and kernels agree on. Each has 64 bits.

A call's memory holds its `Status`, the plan's table, the address of each buffer, and the scratch.
The last buffers are the cursors, whose addresses the program sets itself.
Kernels and constants have negative buffer numbers, which reach back into the table. So a program's
words hold no address. A kernel is `kernel(arguments, buffers, step)`, and returns nothing.
"""

import enum
from typing import NamedTuple

from pydnn.core.sizes import Dim

STATUS, SCRATCH, VARYING_SCRATCH, FIRST_TENSOR = range(4)
"""The numbers of the buffers."""

ENDLESS = 1 << 62


class Address(NamedTuple):
    """A place that is known before the call is: some bytes into one of the call's buffers."""

    buffer: int
    offset: Dim

    def plus(self, count: Dim) -> "Address":
        return Address(self.buffer, self.offset + count)


NOWHERE = Address(0, 0)


class Pitched(NamedTuple):
    """Rows that lie `pitch` bytes apart."""

    address: Address
    pitch: Dim


class Count(NamedTuple):
    """How many items belong to the `span` steps that begin at the current one.

    There are `steps` in all. Each has `each` items, unless `starts` holds their running total.
    """

    each: Dim
    span: Dim = 1
    steps: Dim = ENDLESS
    starts: Address = NOWHERE


class Parameter(NamedTuple):
    """What a kernel reads from its arguments. The words of its parameters lie in order."""

    path: tuple[str | int, ...]
    kind: str
    """"integer", "real", "address" or "routine"."""
    words: int


class Status(enum.IntEnum):
    """The words of buffer 0, which say why a program has stopped."""

    REASON = 0
    """0 while it runs, `FAILED` or `PAUSED`."""
    CODE = 1
    VALUE = 2
    PAUSED_AT = 3
    RESUME_AT = 4
    COUNTERS = 8
    """And on: where each loop around a pause had got to, from the outermost."""
    SIZE = 64


FAILED, PAUSED = 1, 2


class Launch(enum.IntEnum):
    """The words of one call."""

    PROGRAM = 0
    TABLE = 1
    TEAM = 2
    RESUME_AT = 3
    TENSORS = 4  # and on: the address of each


class Header(enum.IntEnum):
    """The first words of a program."""

    END = 0
    THREADS = 1
    CYCLES = 2
    TABLE_SIZE = 3
    TENSORS = 4
    SCRATCH_AT = 5  # these three count bytes of the call's memory
    VARYING_SCRATCH_AT = 6
    MEMORY_SIZE = 7
    KEEPS_DENORMALS = 8
    SIZE = 9


class CommandWord(enum.IntEnum):
    """The words that begin every command."""

    SIZE = 0
    TAG = 1
    """A `Tag`, or for a call its kernel's number in the table."""
    BODY = 2
    """A call's arguments, or the commands of a `Tag.TEAM`."""


class Tag(enum.IntEnum):
    LOOP = 1
    BRANCH = 2
    PARALLEL = 3
    TEAM = 4
    """Commands that all threads walk: only `PARALLEL`, and loops without a condition."""
    PAUSE = 5
    AIM = 6


class LoopWord(enum.IntEnum):
    """The first six are the fields of a `Repeat`."""

    ITERATIONS = 2
    STRIDE = 3
    LIMIT = 4
    BACKWARDS = 5
    AHEAD = 6
    FROM_ZERO = 7
    CONDITION = 8
    """The two words of an `Address`, which is `NOWHERE` if the loop only counts."""
    DEPTH = 10
    """How many loops lie around it."""
    BODY = 11


class BranchWord(enum.IntEnum):
    CONDITION = 2
    """The two words of an `Address`."""
    OTHERWISE = 4
    """Where the second arm begins, from the start of the command."""
    THEN = 5


class AimWord(enum.IntEnum):
    """The fields of an `Aim`, with two words for each address."""

    CURSOR = 2
    FIRST = 4
    PITCH = 6
    PERIOD = 7


class ParallelWord(enum.IntEnum):
    TASKS = 2
    BOUNDS = 3
    """Where each task begins, from the start of the command, and where the last one ends."""


class PauseWord(enum.IntEnum):
    STEP = 2
    """The number of a `NumpyStep`, or `FOR_SIGNALS`."""
    TENSORS = 3
    """The address of each, and then the size and stride of each of its axes."""


FOR_SIGNALS = -1


class Clock(enum.IntEnum):
    """The counters of a program that is timed."""

    LAST = 0
    """The last reading."""
    IDLE = 1
    """The time between calls."""
    FIRST_STEP = 2
    """And on: the time of each step."""
