"""Reverse-mode differentiation: one walk, over the pullbacks of the operator table."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from pydnn.core.errors import Unimplemented
from pydnn.graph.graph import base_of, dependents, in_order, users_of
from pydnn.graph.node import Node


def gradients(seeds: Iterable[tuple[Node, Node]], wanted: Sequence[Node]) -> list[Node | None]:
    """From results with their gradients, those of `wanted`. None stands for zeros."""
    seeds = [*seeds]
    nodes = in_order((result for result, _ in seeds), set(wanted))
    affected = {node for node in dependents(nodes, wanted) if node.dtype.kind == "f"}
    found: dict[Node, Node] = {}

    def add(node: Node, gradient: Node | None) -> None:
        if gradient is not None and gradient.number != 0 and node in affected:
            found[node] = found[node] + gradient if node in found else gradient

    for result, gradient in seeds:
        add(result, gradient)
    for node in reversed(nodes):
        if node in found and node not in wanted:
            if (pullback := node.operator.pullback) is None:
                raise Unimplemented(f"{node.op} has no derivative")
            parts = pullback(found[node], node, *node.inputs, **node.attrs)
            for x, part in zip(node.inputs, parts, strict=True):
                add(x, part)
    return [found.get(node) for node in wanted]


def gradients_through_time(
    seeds: Sequence[tuple[Node, Node]],
    carried: Mapping[Node, tuple[Node, Node]],
    seeded: Iterable[Node],
    wanted: Sequence[Node],
) -> list[Node | None]:
    """The same for one step of a loop, whose states are among the `wanted`.

    `carried` has each state's next value, with the gradient of that. It counts only if the state
    is `seeded` after the last step, or has a gradient in the next step. Zeros would not do for the
    others: a logged error may be NaN, and 0 · NaN would spread.
    """
    live = set(seeded)
    while True:
        found = gradients([*(carried[x] for x in carried if x in live), *seeds], wanted)
        reached = {x for x, g in zip(wanted, found, strict=True) if g is not None and x in carried}
        if reached <= live:
            return found
        live |= reached


def worth_saving(
    forward: Sequence[Node], states: Sequence[Node], backward: Sequence[Node]
) -> list[Node]:
    """Elementwise work and counting are done again. The rest is saved, as far down its chain of
    sole users as the backward pass allows: a gate rather than the two products that make it.

    `forward` has the nodes that may differ from step to step, in order.
    """
    users, is_forward = users_of(forward), set(forward)
    read = is_forward.intersection(in_order(backward, is_forward))
    saved = set(states)
    compared = {x for y in in_order(backward, states) if y.op == "equal" for x in y.inputs}
    for x in forward:
        if x.op in ("max", "min") and x.inputs[0] in compared:
            # Computed again, its operand may differ in the last bit, and then nothing equals it.
            if (operand := base_of(x.inputs[0])).inputs and operand.dtype.kind == "f":
                saved.add(operand)
        elif x.kind in ("product", "reduce") and x.dtype.kind == "f":
            while x not in read and [user.kind for user in users[x]] == ["elementwise"]:
                if (user := users[x][0]).dtype.kind != "f":
                    break
                x = user
            saved.add(x)
    return [x for x in in_order(backward, saved) if x in saved]


def terms_of(x: Node, is_open: Callable[[Node], bool] = lambda x: True) -> list[Node]:
    """The terms of a sum, in order. An inner sum counts as one, unless it `is_open`."""
    terms, stack = [], [x]
    while stack:
        if (node := stack.pop()).op == "add" and (node is x or is_open(node)):
            stack += reversed(node.inputs)
        else:
            terms.append(node)
    return terms
