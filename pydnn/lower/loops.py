"""Sweeps and loops, as commands around those of their bodies."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from pydnn.codegen.abi import ENDLESS
from pydnn.codegen.program import Aim, Command, Repeat, Tensor, While, at_step_zero
from pydnn.core.sizes import Dim, equal
from pydnn.graph.graph import Graph, closed, replaced
from pydnn.graph.node import Node, parameter
from pydnn.graph.operators.control import grouped
from pydnn.lower.nests.context import Context
from pydnn.lower.pipeline import prepared_for

Lowering: TypeAlias = Callable[[Graph, Sequence[Tensor], Sequence[Tensor], Context], list[Command]]
"""From a graph that has been prepared, its inputs and its outputs, the commands that compute it."""


def loop_commands(
    node: Node,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    context: Context,
    lowered: Lowering,
) -> list[Command]:
    """The results are the carried values. An iteration writes beside them, and then copies."""
    count = len(outputs)
    body = prepared_for(bound(node.attrs["body"], node.inputs, count), context)
    beside = [
        tensor if _is_updated_in_place(x, y, body) else context.planning.scratch_tensor(*y.type)
        for x, y, tensor in zip(body.inputs, body.outputs, outputs, strict=False)
    ]
    iteration = lowered(body, [*outputs, *inputs[count:]], beside, context)
    iteration += _copied(beside, outputs, context, lowered)
    start = _copied(inputs[:count], outputs, context, lowered)
    return [*start, While(outputs[0].address, [at_step_zero(iteration)])]


def sweep_commands(
    node: Node,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    context: Context,
    lowered: Lowering,
) -> list[Command]:
    """The body finds each step's tensors by cursors, so it writes a carried value where the next
    step reads it. The outputs are dense."""
    counts, steps = node.attrs["counts"], node.attrs["steps"]
    sequences, starts, fixed = grouped(inputs, counts)
    lasts, stacks = grouped(outputs, counts[1:])
    if equal(steps, 0):
        return _copied(starts, lasts, context, lowered)
    whole = bound(node.attrs["body"], node.inputs, sum(counts))
    variables, constants = grouped(whole.inputs, [sum(counts)])

    # Weights are packed by nodes that the passes add, so those too are hoisted.
    body, hoisted = closed(variables, prepared_for(whole, context).outputs)
    given = dict(zip(constants, fixed, strict=True))
    ready = [given.get(x) or context.planning.scratch_tensor(*x.type) for x in hoisted]
    commands = lowered(Graph(constants, tuple(hoisted)), fixed, ready, context)

    cursors = _Cursors(context, steps, node.attrs["reverse"])
    nexts, collected = grouped(body.outputs, counts[1:])
    unwritten, carries = [*zip(collected, stacks, strict=True)], list[_Places]()
    for x, y, last in zip(variables[counts[0] :], nexts, lasts, strict=True):
        if history := next((pair for pair in unwritten if pair[0] is x), None):
            unwritten.remove(history)
            carries.append(cursors.carry(last, history[1]))
        else:
            is_kept = _is_updated_in_place(x, y, body)
            carries.append(_Places(last, last, last) if is_kept else cursors.carry(last))
    commands += _copied(starts, [each.start for each in carries], context, lowered)
    iteration = lowered(
        Graph(body.inputs, (*nexts, *(y for y, _ in unwritten))),
        [*map(cursors.along, sequences), *(each.now for each in carries), *ready],
        [*(each.next for each in carries), *(cursors.along(stack) for _, stack in unwritten)],
        context,
    )
    return [*commands, Repeat([*cursors.aims, at_step_zero(iteration)], steps, from_zero=True)]


class _Places(NamedTuple):
    """Of a carried value."""

    start: Tensor
    now: Tensor
    next: Tensor


class _Cursors:
    def __init__(self, context: Context, steps: Dim, reverse: bool) -> None:
        self.aims: list[Command] = []
        self._planning, self._steps, self._reverse = context.planning, steps, reverse

    def along(self, sequence: Tensor) -> Tensor:
        first, pitch = self._first(sequence, self._reverse)
        self.aims.append(Aim(cursor := self._planning.cursor(), first.address, pitch))
        return first._replace(address=cursor)

    def carry(self, last: Tensor, history: Tensor | None = None) -> _Places:
        """It lies in its history, if that is wanted anyway, and else in two places by turns."""
        places = history or self._planning.scratch_tensor((2, *last.dims), last.dtype)
        first, pitch = self._first(places, self._reverse and history is not None)
        now, then = self._planning.cursor(), self._planning.cursor()
        walk = first.address, pitch, ENDLESS if history else 2
        unless_last = Repeat([Aim(then, *walk)], 1, limit=self._steps, ahead=1)
        self.aims += Aim(now, *walk), Aim(then, last.address), unless_last
        return _Places(first, first._replace(address=now), first._replace(address=then))

    def _first(self, sequence: Tensor, reverse: bool) -> tuple[Tensor, Dim]:
        """The item that comes first, and the way to the next."""
        _, (pitch, *strides), (count, *dims), dtype = sequence
        first = Tensor(sequence.at(count - 1 if reverse else 0), (*strides,), (*dims,), dtype)
        return first, -pitch if reverse else pitch


def _is_updated_in_place(x: Node, y: Node, body: Graph) -> bool:
    """Whether y adds to x or scatters into it, and nothing else reads x."""
    is_update = y.op in ("add", "scatter") and y.inputs[0] is x and y.inputs.count(x) == 1
    return is_update and body.users[x] == [y] and x not in body.outputs


def bound(body: Graph, operands: Sequence[Node], variables: int = 0) -> Graph:
    """With constants in place of their parameters, so that they are folded and packed once."""
    pairs = [*zip(body.inputs, operands, strict=True)][variables:]
    known = {x: operand for x, operand in pairs if operand.op == "constant"}
    return Graph(body.inputs, tuple(replaced(body.outputs, known)), body.labels)


def _copied(
    sources: Sequence[Tensor], targets: Sequence[Tensor], context: Context, lowered: Lowering
) -> list[Command]:
    values = tuple(parameter(str(n), x.dims, x.dtype) for n, x in enumerate(targets))
    return lowered(Graph(values, values), sources, targets, context)
