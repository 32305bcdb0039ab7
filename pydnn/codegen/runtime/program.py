"""The nodes of a program: trees of kernel calls, which native code walks.

A primitive's or a model's whole call is one program, so loops over time and the division of work
among threads are plain Python data, and kernels need to know about neither. All nodes nest, and
every integer in them may be a `Size`.

Each call sees one counter, `args.step`. It is 0 outside all loops.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from pydnn.codegen.compile import Call
from pydnn.codegen.dsl import ENDLESS, Address
from pydnn.codegen.runtime.tensors import Tensor
from pydnn.core.sizes import Dim

Node: TypeAlias = "Call | Repeat | While | Branch | Parallel | NumpyStep"


class Repeat(NamedTuple):
    """Run `body` at `turns` steps that lie `stride` apart, from `ahead` of the current one on.

    Steps from `limit` on are left out.
    """

    body: Sequence[Node]
    turns: Dim
    stride: Dim = 1
    limit: Dim = ENDLESS
    backwards: bool = False
    ahead: Dim = 0
    from_zero: bool = False
    """Count from step 0, whatever the loops around have got to."""


class While(NamedTuple):
    """Run `body` at steps 0, 1, ... for as long as the byte at `condition` is not 0 before a turn.

    Ctrl-C stops it, unless it lies inside a task of a `Parallel`.
    """

    condition: Address
    body: Sequence[Node]
    turns: Dim = ENDLESS
    """At most."""


class Branch(NamedTuple):
    """Run `then` if the byte at `condition` is not 0, and else `otherwise`."""

    condition: Address
    then: Sequence[Node]
    otherwise: Sequence[Node] = ()


class Parallel(NamedTuple):
    """Tasks that may run at the same time. All end before the next node begins.

    Thread i prefers task i, so the same task of successive nodes meets a warm cache. Any thread
    may take any task, though, and one thread may run them all in any order. Inside a task
    everything runs on one thread.
    """

    tasks: Sequence[Sequence[Node]]


class NumpyStep(NamedTuple):
    """Pause the program for `function(*arrays)`, which gets a view of each tensor, and resume.

    It writes its results in place and keeps no view. What it raises ends the program. It cannot
    lie inside a task of a `Parallel`.
    """

    function: Callable[..., object]
    tensors: Sequence[Tensor]


def parallel(tasks: Sequence[Sequence[Node]]) -> list[Node]:
    """`Parallel`, unless there is only one task."""
    return [Parallel(tasks)] if len(tasks) > 1 else [node for task in tasks for node in task]


def at_step_zero(nodes: Sequence[Node]) -> Node:
    """Run nodes as if no loop were around them: for a scan in the body of another loop."""
    return Repeat(nodes, 1, from_zero=True)


def side_by_side(lists: Sequence[Sequence[Node]]) -> list[Node]:
    """Run independent lists of nodes at the same time.

    Lists that are parallel inside must all have the same structure. They go in lockstep.
    """
    if len(lists) < 2 or not any(map(has_parallel, lists[0])):
        return parallel(lists)
    merged: list[Node] = []
    for nodes in zip(*lists, strict=True):
        if isinstance(nodes[0], Repeat):
            bodies = [node.body for node in nodes if isinstance(node, Repeat)]
            merged.append(nodes[0]._replace(body=side_by_side(bodies)))
        else:
            groups = [node.tasks if isinstance(node, Parallel) else [[node]] for node in nodes]
            merged.append(Parallel([task for tasks in groups for task in tasks]))
    return merged


def has_parallel(node: Node) -> bool:
    return isinstance(node, Parallel) or any(map(has_parallel, children(node)))


def children(node: Node) -> Sequence[Node]:
    """The nodes that a loop or a branch holds."""
    if isinstance(node, Branch):
        return [*node.then, *node.otherwise]
    return node.body if isinstance(node, Repeat | While) else ()
