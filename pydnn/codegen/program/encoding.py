"""From a tree of commands to words. Every argument of every kernel is checked here."""

import contextlib
import itertools
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pydnn.codegen.abi import (
    ENDLESS,
    FOR_SIGNALS,
    NOWHERE,
    Address,
    BranchWord,
    CommandWord,
    ParallelWord,
    Parameter,
    PauseWord,
    Status,
    Tag,
)
from pydnn.codegen.compile import Call, Kernel
from pydnn.codegen.program.commands import (
    Aim,
    Branch,
    Command,
    NumpyStep,
    Parallel,
    Repeat,
    While,
    children,
    has_parallel,
)
from pydnn.core.errors import Unimplemented
from pydnn.core.settings import MAX_THREADS
from pydnn.core.sizes import Dim, Size

_DEEPEST = Status.SIZE - Status.COUNTERS


class Encoder:
    """`number(kernel)` gives a kernel its place in the plan's table."""

    def __init__(
        self, commands: Sequence[Command], threads: int, number: Callable[[Kernel], int]
    ) -> None:
        self.words: list[Dim] = []
        self.width = 1
        """The most threads that the program can use."""
        self.numpy_steps: list[NumpyStep] = []
        self._threads, self._number, self._depth = threads, number, 0
        self._for_the_caller(commands)

    def _for_the_caller(self, commands: Sequence[Command]) -> None:
        """A worker that comes late would find a condition changed, and take another way than the
        others. So the calling thread decides, and gathers the team for the stretches between."""
        for is_its_own, group in itertools.groupby(commands, _needs_the_caller):
            stretch = list(group)
            if is_its_own:
                for command in stretch:
                    self._control(command, self._for_the_caller)
            elif self._threads > 1 and any(map(has_parallel, stretch)):
                with self._command(Tag.TEAM):
                    self._for_all_threads(stretch)
            else:
                self._for_one_thread(stretch)

    def _for_all_threads(self, commands: Sequence[Command]) -> None:
        for is_shared, group in itertools.groupby(commands, has_parallel):
            for command in group if is_shared else [Parallel([list(group)])]:
                if isinstance(command, Parallel):
                    self._parallel(command.tasks)
                else:
                    self._control(command, self._for_all_threads)

    def _for_one_thread(self, commands: Sequence[Command]) -> None:
        for command in commands:
            if isinstance(command, Call):
                self._call(command)
            elif isinstance(command, Parallel):
                self._for_one_thread([command for task in command.tasks for command in task])
            elif isinstance(command, NumpyStep):
                raise TypeError("a NumpyStep cannot lie inside a task of a Parallel")
            else:
                self._control(command, self._for_one_thread)

    def _control(self, command: Command, encode: Callable[[Sequence[Command]], None]) -> None:
        if isinstance(command, Repeat):
            with self._loop(command, NOWHERE):
                encode(command.body)
        elif isinstance(command, While):
            with self._loop(
                Repeat((), command.iterations, limit=ENDLESS, from_zero=True), command.condition
            ):
                encode(command.body)
                if encode == self._for_the_caller:
                    self.words += PauseWord.TENSORS, Tag.PAUSE, FOR_SIGNALS
        elif isinstance(command, Branch):
            with self._command(Tag.BRANCH, *command.condition, 0) as start:
                encode(command.then)
                self.words[start + BranchWord.OTHERWISE] = len(self.words) - start
                encode(command.otherwise)
        elif isinstance(command, Aim):
            with self._command(Tag.AIM):
                self.words += _integers(command)
        elif isinstance(command, NumpyStep):
            with self._command(Tag.PAUSE, len(self.numpy_steps)):
                self.numpy_steps.append(command)
                for tensor in command.tensors:
                    axes = zip(tensor.dims, tensor.strides, strict=True)
                    self.words += _integers((tensor.address, tuple(axes)))
        else:
            raise TypeError(f"expected a command of a program, got {command!r}")

    @contextlib.contextmanager
    def _command(self, *head: Dim) -> Iterator[int]:
        start = len(self.words)
        self.words += 0, *_integers(head)
        yield start
        self.words[start + CommandWord.SIZE] = len(self.words) - start

    @contextlib.contextmanager
    def _loop(self, repeat: Repeat, condition: Address) -> Iterator[None]:
        if self._depth == _DEEPEST:
            raise Unimplemented(f"expected loops at most {_DEEPEST} deep, got more")
        with self._command(Tag.LOOP, *repeat[1:], *condition, self._depth):
            self._depth += 1
            yield
            self._depth -= 1

    def _parallel(self, tasks: Sequence[Sequence[Command]]) -> None:
        if len(tasks) > MAX_THREADS:  # the team has only so many flags
            tasks = [
                [command for task in tasks[first::MAX_THREADS] for command in task]
                for first in range(MAX_THREADS)
            ]
        self.width = max(self.width, len(tasks))
        with self._command(Tag.PARALLEL, len(tasks), *[0] * (len(tasks) + 1)) as start:
            for index, task in enumerate([*tasks, []]):
                self.words[start + ParallelWord.BOUNDS + index] = len(self.words) - start
                self._for_one_thread(task)

    def _call(self, call: Call) -> None:
        kernel, words = call.kernel, list[Dim]()
        parameters = kernel.parameters
        if unread := set(call.keywords) - {parameter.path[0] for parameter in parameters}:
            raise TypeError(f"{kernel.name} reads no argument {min(unread)!r}")
        for parameter in parameters:
            try:
                words += self._argument(parameter, _field(call.arguments, parameter.path))
            except TypeError as error:
                name = ".".join(map(str, parameter.path))
                raise TypeError(f"{kernel.name}: {name}: {error}") from None
        self.words += CommandWord.BODY + len(words), self._number(kernel), *words

    def _argument(self, parameter: Parameter, value: Any) -> Sequence[Dim]:
        _, kind, count = parameter
        if kind == "integer" and not isinstance(value, Address):
            if len(words := _integers(value)) == count:
                return words
        elif kind == "address" and isinstance(value, Address):
            return _integers(value)
        elif kind == "real" and isinstance(value, float | np.floating):
            return [int.from_bytes(struct.pack("<f", value), "little")]
        elif kind == "routine" and isinstance(value, Kernel):
            return [self._number(value)]
        wanted = f"{count} integers" if kind == "integer" and count != 1 else f"one {kind}"
        raise TypeError(f"expected {wanted}, got {value!r}")


def _needs_the_caller(command: Command) -> bool:
    if isinstance(command, While | NumpyStep) or (
        isinstance(command, Branch) and has_parallel(command)
    ):
        return True
    return any(map(_needs_the_caller, children(command)))


def _field(value: Any, path: Sequence[str | int]) -> Any:
    try:
        for name in path:
            is_item = type(value) is dict or type(name) is int or isinstance(value, Mapping)
            value = value[name] if is_item else getattr(value, str(name))
    except (AttributeError, LookupError):
        raise TypeError("missing") from None
    return value


def _integers(value: Any) -> list[Dim]:
    if type(value) is int or type(value) is Size:
        return [value]
    if isinstance(value, tuple):
        return [word for part in value for word in _integers(part)]
    if isinstance(value, range) and value.step == 1:
        return [value.start, value.stop]
    if isinstance(value, int | np.integer | np.bool_):
        return [int(value)]
    raise TypeError(f"expected an integer, got {value!r}")
