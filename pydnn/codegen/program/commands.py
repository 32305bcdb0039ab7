"""The commands of a program: trees of kernel calls, which native code walks.

A primitive's or a model's whole call is one program, so loops over time and the division of work
among threads are plain Python data, and kernels need to know about neither. All commands nest, and
every integer in them may be a `Size`.

Each call sees one counter, `args.step`. It is 0 outside all loops.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from pydnn.codegen.abi import ENDLESS, Address
from pydnn.codegen.compile import Call
from pydnn.codegen.program.tensors import Tensor
from pydnn.core.sizes import Dim

Command: TypeAlias = "Call | Repeat | While | Branch | Aim | Parallel | NumpyStep"


class Repeat(NamedTuple):
    """Run `body` at `iterations` steps that lie `stride` apart, from `ahead` of the current one on.

    Steps from `limit` on are left out.
    """

    body: Sequence[Command]
    iterations: Dim
    stride: Dim = 1
    limit: Dim = ENDLESS
    backwards: bool = False
    ahead: Dim = 0
    from_zero: bool = False
    """Count from step 0, whatever the loops around have got to."""


class While(NamedTuple):
    """Run `body` at steps 0, 1, ... for as long as the byte at `condition` is not 0 before an
    iteration.

    Ctrl-C stops it, unless it lies inside a task of a `Parallel`.
    """

    condition: Address
    body: Sequence[Command]
    iterations: Dim = ENDLESS
    """At most."""


class Branch(NamedTuple):
    """Run `then` if the byte at `condition` is not 0, and else `otherwise`."""

    condition: Address
    then: Sequence[Command]
    otherwise: Sequence[Command] = ()


class Aim(NamedTuple):
    """Point a cursor at the current step's item, of those that lie `pitch` bytes apart.

    Calls that address it then walk through a sequence, without knowing of one.
    """

    cursor: Address
    first: Address
    pitch: Dim = 0
    period: Dim = ENDLESS
    """After so many steps it comes back to the first."""


class Parallel(NamedTuple):
    """Tasks that may run at the same time. All end before the next command begins.

    Thread i prefers task i, so the same task of successive commands meets a warm cache. Any thread
    may take any task, though, and one thread may run them all in any order. Inside a task
    everything runs on one thread.
    """

    tasks: Sequence[Sequence[Command]]


class NumpyStep(NamedTuple):
    """Pause the program for `function(*arrays)`, which gets a view of each tensor, and resume.

    It writes its results in place and keeps no view. What it raises ends the program. It cannot
    lie inside a task of a `Parallel`.
    """

    function: Callable[..., object]
    tensors: Sequence[Tensor]
    label: str = ""
    """What it computes, in the user's words."""


def parallel(tasks: Sequence[Sequence[Command]]) -> list[Command]:
    """`Parallel`, unless there is only one task."""
    return [Parallel(tasks)] if len(tasks) > 1 else [command for task in tasks for command in task]


def at_step_zero(commands: Sequence[Command]) -> Command:
    """Run commands as if no loop were around them: for a scan in the body of another loop."""
    return Repeat(commands, 1, from_zero=True)


def side_by_side(lists: Sequence[Sequence[Command]]) -> list[Command]:
    """Run independent lists of commands at the same time.

    Lists that are parallel inside must all have the same structure. They go in lockstep.
    """
    if len(lists) < 2 or not any(map(has_parallel, lists[0])):
        return parallel(lists)
    merged: list[Command] = []
    for commands in zip(*lists, strict=True):
        if isinstance(commands[0], Repeat):
            bodies = [command.body for command in commands if isinstance(command, Repeat)]
            merged.append(commands[0]._replace(body=side_by_side(bodies)))
        else:
            groups = [
                command.tasks if isinstance(command, Parallel) else [[command]]
                for command in commands
            ]
            merged.append(Parallel([task for tasks in groups for task in tasks]))
    return merged


def has_parallel(command: Command) -> bool:
    return isinstance(command, Parallel) or any(map(has_parallel, children(command)))


def may_pause(command: Command) -> bool:
    return isinstance(command, While | NumpyStep) or any(map(may_pause, children(command)))


def children(command: Command) -> Sequence[Command]:
    """The commands that a loop or a branch holds."""
    if isinstance(command, Branch):
        return [*command.then, *command.otherwise]
    return command.body if isinstance(command, Repeat | While) else ()
