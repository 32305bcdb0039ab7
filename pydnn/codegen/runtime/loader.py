"""An image, linked into this process. Any number of threads may run it at once.

Nothing here checks an address or a size against an array: callers do.
"""

import functools
import struct
from collections.abc import Callable, Sequence
from ctypes import py_object
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np

from pydnn.codegen.abi import (
    FAILED,
    FIRST_TENSOR,
    FOR_SIGNALS,
    CommandWord,
    Header,
    Launch,
    PauseWord,
    Status,
)
from pydnn.codegen.program import Constant, Image
from pydnn.codegen.runtime import scratch
from pydnn.codegen.runtime.entry import MISMATCH, form_of
from pydnn.codegen.runtime.formulas import Formulas
from pydnn.codegen.runtime.linking import linked
from pydnn.codegen.runtime.openmp import OpenMp, lender
from pydnn.codegen.runtime.team import team
from pydnn.core.arithmetic import round_up
from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments
from pydnn.core.lazy import lazy
from pydnn.core.memory import CACHE_LINE, address_of
from pydnn.core.sizes import Dim

_WORD = 8
_HEADER = struct.Struct(f"{Header.SIZE}q").unpack_from


class KernelFailure(InvalidArguments):
    """A kernel has called `args.fail(code, value)`. Whoever planned it knows what those mean."""

    def __init__(self, code: int, value: int) -> None:
        super().__init__(code, value)
        self.code, self.value = code, value


class Plan:
    """A program in symbols, for the sizes that its guards allow. It never changes."""

    def __init__(self, image: Image) -> None:
        self.image = image
        self._code = linked([entry for entry in image.table if not isinstance(entry, Constant)])
        code = iter(self._code)
        addresses = [
            address_of(entry.data) if isinstance(entry, Constant) else next(code).address
            for entry in image.table
        ]
        self.table = np.array(addresses[::-1], np.uint64)
        self.table_address = address_of(self.table)
        self.pack = struct.Struct(f"{Launch.TENSORS + image.arguments}Q").pack
        words = [*_header(image), *image.words, *(n for y in image.outputs for n in y.dims)]
        self._formulas = Formulas(words, image.symbols, image.guards.required)
        self._preferences = Formulas((), image.symbols, image.guards.preferred)

    def at(self, sizes: Sequence[int]) -> "Program | None":
        """None if a guard fails."""
        words = self._formulas.at(sizes)
        return None if words is None else Program(self, words)

    def is_tuned_for(self, sizes: Sequence[int]) -> bool:
        return self._preferences.at(sizes) is not None


def _header(image: Image) -> list[Dim]:
    tables = Status.SIZE + len(image.table) + FIRST_TENSOR + image.arguments + image.cursors
    scratch_at = round_up(tables * _WORD, 2 * CACHE_LINE)
    fields: dict[Header, Dim] = {
        Header.END: Header.SIZE + len(image.words),
        Header.THREADS: image.threads,
        Header.CYCLES: image.cycles,
        Header.TABLE_SIZE: len(image.table),
        Header.TENSORS: image.arguments,
        Header.SCRATCH_AT: scratch_at,
        Header.VARYING_SCRATCH_AT: scratch_at + image.scratch[0],
        Header.MEMORY_SIZE: scratch_at + sum(image.scratch),
        Header.KEEPS_DENORMALS: int(image.keeps_denormals),
    }
    return [fields[field] for field in sorted(fields)]


class Program:
    """A plan at one size."""

    def __init__(self, plan: Plan, words: Array) -> None:
        self.plan, self._words, self._team = plan, words, team()
        self._end, self.threads, _, _, _, scratch_at, _, self.memory_size, _ = _HEADER(words.data)
        self.scratch_size = self.memory_size - scratch_at
        self.launch_words = fixed = address_of(words), plan.table_address, self._team.address, 0
        self.pack: Callable[..., bytes] = functools.partial(plan.pack, *fixed)
        """From the address of each argument to what `launch` takes, any number of times."""

    @lazy
    def shapes(self) -> list[tuple[int, ...]]:
        """Those of the image's outputs."""
        ranks = [len(y.dims) for y in self.plan.image.outputs]
        sizes = iter(self._words[self._end : self._end + sum(ranks)].tolist())
        return [tuple(islice(sizes, rank)) for rank in ranks]

    def run(self, *addresses: int) -> None:
        self.launch(self.pack(*addresses))

    def launch(self, launch: bytes, openmp: OpenMp | None = None) -> None:
        """Run, with the GIL released. It may raise `KernelFailure`, or what a `NumpyStep` does."""
        if (threads := self.threads) > 1:
            if (openmp := openmp or lender.get()) and openmp.can_lend:
                launch = _with_word(launch, Launch.TEAM, openmp.team(threads))
            elif threads > self._team.size:
                self._team.grow(threads)
        memory = scratch.take(self.memory_size)
        try:
            if self._team.run(memory.pointer, launch):
                self._finish(memory, launch)
        finally:
            scratch.give_back(memory)

    def launcher(self, arrays: Sequence[list[int]]) -> Callable[[tuple[Array, ...]], bool]:
        """Like `run`, for a tuple of arrays as `entry.expected` describes them. The function
        tells whether they were such: otherwise it runs nothing."""
        team, threads, launch_at = self._team, self.threads, round_up(self.memory_size, CACHE_LINE)
        form = form_of(team.walker, self.launch_words, launch_at, arrays).tobytes()
        launch_size = (Launch.TENSORS + self.plan.image.arguments) * _WORD
        size, run = launch_at + round_up(launch_size, CACHE_LINE), team.run_on_arrays

        def launch(given: tuple[Array, ...]) -> bool:
            if threads > team.size:
                team.grow(threads)
            memory = scratch.take(size)
            try:
                if (reason := run(memory.pointer, form, py_object(given))) > 0:
                    self._finish(memory, memory.bytes[launch_at:][:launch_size].tobytes())
                return reason != MISMATCH
            finally:
                scratch.give_back(memory)

        return launch

    def _finish(self, memory: scratch.ScratchBlock, launch: bytes) -> None:
        """See to each pause. For a signal, coming back to the interpreter is all it takes."""
        status = memory.bytes[: self.memory_size - self.scratch_size].view(np.int64)
        while status[Status.REASON]:
            if status[Status.REASON] == FAILED:
                raise KernelFailure(int(status[Status.CODE]), int(status[Status.VALUE]))
            paused_at = int(status[Status.PAUSED_AT])
            pause = self._words[(paused_at - address_of(self._words)) // _WORD :]
            if (number := int(pause[PauseWord.STEP])) != FOR_SIGNALS:
                places = pause[PauseWord.TENSORS : pause[CommandWord.SIZE]].tolist()
                self._take_numpy_step(number, places, status)
            self._team.run(memory.pointer, _with_word(launch, Launch.RESUME_AT, paused_at))

    def _take_numpy_step(self, number: int, places: list[int], status: Array) -> None:
        step, words, arrays = self.plan.image.numpy_steps[number], iter(places), []
        for tensor in step.tensors:
            buffer, offset, *axes = islice(words, 2 + 2 * len(tensor.dims))
            address = int(status[Status.SIZE + len(self.plan.table) + buffer]) + offset
            arrays.append(_array_at(address, axes[::2], axes[1::2], tensor.dtype))
        step.function(*arrays)


def _with_word(launch: bytes, field: Launch, word: int) -> bytes:
    return launch[: field * _WORD] + struct.pack("Q", word) + launch[(field + 1) * _WORD :]


def _array_at(address: int, dims: list[int], strides: list[int], dtype: np.dtype[Any]) -> Array:
    interface = {"data": (address, False), "shape": tuple(dims), "strides": tuple(strides)}
    interface |= {"typestr": f"|V{dtype.itemsize}", "version": 3}  # type: ignore[dict-item]
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype)
