"""From a tree of nodes to words. Every argument of every kernel is checked here."""

import contextlib
import itertools
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pydnn.codegen.compile import Call, Kernel
from pydnn.codegen.dsl import ENDLESS, NOWHERE, Address
from pydnn.codegen.dsl.arguments import Parameter, Status
from pydnn.codegen.runtime.layout import Header, Tag
from pydnn.codegen.runtime.program import (
    Branch,
    Node,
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
        self, nodes: Sequence[Node], threads: int, number: Callable[[Kernel], int]
    ) -> None:
        self.words: list[Dim] = [0] * Header.SIZE
        self.width = 1
        """The most threads that the program can use."""
        self.numpy_steps: list[NumpyStep] = []
        self._threads, self._number, self._depth = threads, number, 0
        self._for_the_caller(nodes)

    def _for_the_caller(self, nodes: Sequence[Node]) -> None:
        """A worker that comes late would find a condition changed, and take another way than the
        others. So the calling thread decides, and gathers the team for the stretches between."""
        for is_its_own, group in itertools.groupby(nodes, _needs_the_caller):
            stretch = list(group)
            if is_its_own:
                for node in stretch:
                    self._control(node, self._for_the_caller)
            elif self._threads > 1 and any(map(has_parallel, stretch)):
                with self._node(Tag.TEAM):
                    self._for_all_threads(stretch)
            else:
                self._for_one_thread(stretch)

    def _for_all_threads(self, nodes: Sequence[Node]) -> None:
        for is_shared, group in itertools.groupby(nodes, has_parallel):
            for node in group if is_shared else [Parallel([list(group)])]:
                if isinstance(node, Parallel):
                    self._parallel(node.tasks)
                else:
                    self._control(node, self._for_all_threads)

    def _for_one_thread(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if isinstance(node, Call):
                self._call(node)
            elif isinstance(node, Parallel):
                self._for_one_thread([node for task in node.tasks for node in task])
            elif isinstance(node, NumpyStep):
                raise TypeError("a NumpyStep cannot lie inside a task of a Parallel")
            else:
                self._control(node, self._for_one_thread)

    def _control(self, node: Node, encode: Callable[[Sequence[Node]], None]) -> None:
        if isinstance(node, Repeat):
            with self._loop(node, NOWHERE):
                encode(node.body)
        elif isinstance(node, While):
            with self._loop(Repeat((), node.turns, limit=ENDLESS, from_zero=True), node.condition):
                encode(node.body)
                if encode == self._for_the_caller:
                    self.words += 3, Tag.PAUSE, -1
        elif isinstance(node, Branch):
            with self._node(Tag.BRANCH, *node.condition, 0) as start:
                encode(node.then)
                self.words[start + 4] = len(self.words) - start
                encode(node.otherwise)
        elif isinstance(node, NumpyStep):
            with self._node(Tag.PAUSE, len(self.numpy_steps)):
                self.numpy_steps.append(node)
                for tensor in node.tensors:
                    axes = zip(tensor.dims, tensor.strides, strict=True)
                    self.words += _integers((tensor.address, tuple(axes)))
        else:
            raise TypeError(f"expected a node of a program, got {node!r}")

    @contextlib.contextmanager
    def _node(self, *head: Dim) -> Iterator[int]:
        start = len(self.words)
        self.words += 0, *_integers(head)
        yield start
        self.words[start] = len(self.words) - start

    @contextlib.contextmanager
    def _loop(self, repeat: Repeat, condition: Address) -> Iterator[None]:
        if self._depth == _DEEPEST:
            raise Unimplemented(f"expected loops at most {_DEEPEST} deep, got more")
        with self._node(Tag.LOOP, *repeat[1:], *condition, self._depth):
            self._depth += 1
            yield
            self._depth -= 1

    def _parallel(self, tasks: Sequence[Sequence[Node]]) -> None:
        if len(tasks) > MAX_THREADS:  # the team has only so many flags
            tasks = [
                [node for task in tasks[first::MAX_THREADS] for node in task]
                for first in range(MAX_THREADS)
            ]
        self.width = max(self.width, len(tasks))
        with self._node(Tag.PARALLEL, len(tasks), *[0] * (len(tasks) + 1)) as start:
            for index, task in enumerate([*tasks, []]):
                self.words[start + 3 + index] = len(self.words) - start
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
        self.words += len(words) + 2, self._number(kernel), *words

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


def _needs_the_caller(node: Node) -> bool:
    if isinstance(node, While | NumpyStep) or (isinstance(node, Branch) and has_parallel(node)):
        return True
    return any(map(_needs_the_caller, children(node)))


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
