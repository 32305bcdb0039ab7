"""What a builder may ask for while it lays out the program of a call."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pydnn.codegen.abi import ENDLESS, FIRST_TENSOR, SCRATCH, VARYING_SCRATCH, Address
from pydnn.codegen.compile import Kernel
from pydnn.codegen.machine import Machine
from pydnn.codegen.program.commands import Command
from pydnn.codegen.program.constants import Constant, in_cache_lines, shared
from pydnn.codegen.program.tensors import Tensor, copy_elements
from pydnn.core.arithmetic import round_up
from pydnn.core.dtypes import Array
from pydnn.core.memory import CACHE_LINE, dense_strides
from pydnn.core.sizes import Dim, Size, equal

BRIEF_CYCLES = 100_000
"""A worker that sleeps would come too late for a call that takes less."""

_LEAST_TASK = 8000  # cycles: several times what it costs to hand work to another core


class Timing(NamedTuple):
    """One fused step of a program."""

    description: str
    labels: tuple[str, ...]
    """The user's names for the nodes that the step computes."""
    is_native: bool
    seconds: float
    weights_bytes: int = 0
    """Of those that no earlier step reads."""


def useful_threads(cycles: Dim | float, threads: int, items: Dim | None = None) -> int:
    """Among how many threads to divide work that would take one of them about so many cycles,
    and that may come in only so many indivisible `items`."""
    while threads > 1 and (
        cycles < threads * _LEAST_TASK or (items is not None and items < threads)
    ):
        threads = threads * 3 // 4  # in few steps, since each is a class of sizes
    return threads


class Planning:
    """The facts of a call that a program may depend on, and the memory that it has asked for."""

    def __init__(self, machine: Machine) -> None:
        self.machine, self.isa, self.threads = machine, machine.isa, machine.threads
        self.cycles: Dim = ENDLESS
        """Set this to about what the call takes on one thread. A brief one wakes no worker."""
        self.keeps_denormals = False
        """Set this if the kernels must not treat denormal numbers as zero."""
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        """These two are for callers that learn the types of their arguments from the plan."""
        self.failures: list[str] = []
        """The message for each code that a kernel may fail with."""
        self.timings: list[Timing] = []
        """In a program for a profile, what each counter measures."""
        self.prologue: list[Command] = []
        self.epilogue: list[Command] = []
        """These two run before and after the builder's commands."""
        self.scratch_sizes: dict[int, Dim] = {SCRATCH: 0, VARYING_SCRATCH: 0}
        self.table: list[Kernel | Constant] = []
        """What the negative buffer numbers stand for, from -1 down."""
        self.arguments = self.cursors = 0
        self._given: dict[str, Tensor] = {}
        self._is_output: dict[str, bool] = {}
        self._staged: dict[str, Tensor] = {}
        self._numbers: dict[Kernel | Constant, int] = {}

    def argument(self) -> Address:
        """The next of the addresses that each call passes to `Program.run`."""
        assert not self.cursors, "cursors are numbered after the arguments"
        self.arguments += 1
        return Address(FIRST_TENSOR + self.arguments - 1, 0)

    def cursor(self) -> Address:
        """A buffer that lies wherever the last `Aim` has pointed it."""
        self.cursors += 1
        return Address(FIRST_TENSOR + self.arguments + self.cursors - 1, 0)

    def declare(
        self, name: str, dims: Sequence[Dim], strides: Sequence[Dim], dtype: Any, is_output: bool
    ) -> None:
        """The next `argument`, as a tensor that `tensor` finds by its name."""
        self._given[name] = Tensor(self.argument(), tuple(strides), tuple(dims), np.dtype(dtype))
        self._is_output[name] = is_output

    def __contains__(self, name: str) -> bool:
        return name in self._given

    def rank(self, name: str) -> int:
        return len(self._given[name].dims)

    def tensor(self, name: str, *, contiguous: int | None = -1, tag: str | None = None) -> Tensor:
        """A declared tensor, in a form that the kernels can take.

        That is dense in the order of the letters `tag` if there are any; else with the axis
        `contiguous` dense, or with any strides if that is None. One that came otherwise is copied
        around the call. Ask for one tensor always in the same way.
        """
        if name not in self._staged:
            self._staged[name] = self._in_form(name, contiguous, tag)
        return self._staged[name]

    def scratch(self, size: Dim) -> Address:
        """`size` bytes on a cache line. They hold anything when the call begins."""
        buffer = VARYING_SCRATCH if isinstance(size, Size) else SCRATCH  # so fewer offsets vary
        address = Address(buffer, self.scratch_sizes[buffer])
        self.scratch_sizes[buffer] += round_up(size, CACHE_LINE)
        return address

    def scratch_tensor(
        self, dims: Sequence[Dim], dtype: Any = np.float32, order: Sequence[int] | None = None
    ) -> Tensor:
        """Dense, with its axes in `order` from the outermost."""
        dtype = np.dtype(dtype)
        address = self.scratch(math.prod(dims, start=dtype.itemsize))
        return Tensor(address, dense_strides(dims, dtype.itemsize, order), tuple(dims), dtype)

    def constant(self, array: Array) -> Address:
        """A read-only copy of a small array, in whole cache lines."""
        name = hashlib.sha256(array.tobytes()).hexdigest()
        return self.resident(shared(name, lambda: in_cache_lines(array)))

    def resident(self, constant: Constant) -> Address:
        return Address(self.number(constant), 0)

    def number(self, entry: Kernel | Constant) -> int:
        """Its place in the table. The loader compiles every kernel there, called or not."""
        if entry not in self._numbers:
            self.table.append(entry)
            self._numbers[entry] = -len(self.table)
        return self._numbers[entry]

    def failure(self, message: str) -> int:
        """The code with which a kernel reports this."""
        self.failures.append(message)
        return len(self.failures) - 1

    def _in_form(self, name: str, contiguous: int | None, tag: str | None) -> Tensor:
        given = self._given[name]
        if given.is_packed or 0 in given.dims or (tag is None and contiguous is None):
            return given
        order = list(range(len(given.dims)))
        if tag is None:
            order.append(order.pop(contiguous or 0))
        else:
            order = [ord(letter) - ord("a") for letter in tag]
        wanted, strides = dense_strides(given.dims, given.dtype.itemsize, order), [*given.strides]
        for axis in order if tag else order[-1:]:
            if given.dims[axis] != 1 and not equal(strides[axis], wanted[axis]):
                return self._copy_of(name, order)
            strides[axis] = wanted[axis]
        return given._replace(strides=tuple(strides))

    def _copy_of(self, name: str, order: Sequence[int]) -> Tensor:
        given = self._given[name]
        copy = self.scratch_tensor(given.dims, given.dtype, order)
        self.prologue.append(copy_elements(self.isa.portable, given, copy, order))
        if self._is_output[name]:
            self.epilogue.append(copy_elements(self.isa.portable, copy, given, order))
        return copy
