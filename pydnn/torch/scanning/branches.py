"""A step that branches on its values: the graphs of its paths, merged into one.

What the arms compute alike is done once, on operands that the condition selects. The rest is done
for both, and fenced so that an arm which is not taken gives no error and no gradient.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import pydnn.graph as G
from pydnn.graph import Node
from pydnn.graph.graph import in_order

MOST_PATHS = 16


class Decision(NamedTuple):
    condition: Node
    """One flag for each row, all alike."""
    is_taken: bool


class Way(NamedTuple):
    """One path through a step."""

    decisions: tuple[Decision, ...]
    results: tuple[Node, ...] | None
    """None if the step fails on it."""


@functools.lru_cache(256)
def merged(ways: tuple[Way, ...], real: np.dtype[np.floating]) -> tuple[Node, ...]:
    """The results of whichever way the data takes, and then the number of that way."""

    def below(numbers: Sequence[int], depth: int) -> tuple[tuple[Node, ...] | None, Node]:
        if len(numbers) == 1:
            return ways[numbers[0]].results, G.full([G.ROWS], numbers[0], real)
        (then, first), (otherwise, second) = (
            below([n for n in numbers if ways[n].decisions[depth].is_taken == side], depth + 1)
            for side in (True, False)
        )
        condition = ways[numbers[0]].decisions[depth].condition
        results = _either(condition, then, otherwise) if then and otherwise else then or otherwise
        return results, G.where(condition, first, second)

    with G.for_any_rows():
        results, number = below(range(len(ways)), 0)
    return *(results or ()), number


def _either(condition: Node, then: Sequence[Node], otherwise: Sequence[Node]) -> tuple[Node, ...]:
    common = {*in_order(then)} & {*in_order(otherwise)} | {*in_order([condition])}
    first, second = _Arm(condition, common), _Arm(~condition, common)
    done: dict[tuple[Node, Node], Node] = {}
    stack = [*zip(then, otherwise, strict=True)]
    while stack:
        a, b = stack[-1]
        inputs = [*zip(a.inputs, b.inputs, strict=True)] if _are_alike(a, b, common) else []
        if waiting := [(x, y) for x, y in inputs if x is not y and (x, y) not in done]:
            stack += waiting
        elif inputs:
            done[stack.pop()] = a.on(*(done.get((x, y), x) for x, y in inputs))
        else:
            chosen = a if a is b else G.where(_flags(condition, a), first(a), second(b))
            done[stack.pop()] = chosen
    return tuple(done[pair] for pair in zip(then, otherwise, strict=True))


def _are_alike(a: Node, b: Node, common: set[Node]) -> bool:
    """Whether one node can do for both, where what differs belongs to rows."""
    if a in common or b in common or (a.signature, len(a.inputs)) != (b.signature, len(b.inputs)):
        return False
    pairs = zip(a.inputs, b.inputs, strict=True)
    return all(x is y or (x.type == y.type and _has_rows(x)) for x, y in pairs)


class _Arm:
    """Gives a node that only one arm computes, fenced."""

    def __init__(self, is_taken: Node, common: set[Node]) -> None:
        self._is_taken, self._common, self._fenced = is_taken, common, dict[Node, Node]()

    def __call__(self, root: Node) -> Node:
        for x in in_order([root], self._common):
            if x not in self._fenced and x not in self._common and x.inputs and _has_rows(x):
                self._fenced[x] = self._fence(x)
        return self._fenced.get(root, root)

    def _fence(self, x: Node) -> Node:
        inputs = [self._fenced[y] if y in self._fenced else self._gated(y) for y in x.inputs]
        if x.op == "checked":
            return x.on(inputs[0] | ~_flags(self._is_taken, x), inputs[1])
        if all(map(_has_rows, x.inputs)) and x.op != "solve":
            return x.on(*inputs)
        if x.kind == "product":
            # A weight's gradient is a sum of products, and 0 · NaN would spoil it.
            idle = np.eye(int(x.shape[-2])) if x.op == "solve" else 0
            inputs = [self._unless_idle(y, idle) if _has_rows(y) else y for y in inputs]
        return self._gated(x.on(*inputs))

    def _gated(self, x: Node) -> Node:
        """Its gradient is dropped unless the arm is taken."""
        if x.dtype.kind != "f" or x.number is not None or not _has_rows(x):
            return x
        return G.where(_flags(self._is_taken, x), x, G.detach(x))

    def _unless_idle(self, x: Node, idle: np.typing.ArrayLike) -> Node:
        is_fitting = np.shape(idle) == x.shape[-2:]
        return G.where(_flags(self._is_taken, x), x, G.constant(idle if is_fitting else 0, x.dtype))


def _has_rows(x: Node) -> bool:
    return bool(x.shape) and not isinstance(x.shape[0], int)


def _flags(condition: Node, x: Node) -> Node:
    """For a value whose first axis is the rows, or a multiple of them."""
    wide = G.broadcast(G.reshape(condition, (G.ROWS, 1)), (G.ROWS, x.shape[0] // G.ROWS))
    return G.reshape(wide, (x.shape[0], *[1] * (x.ndim - 1)))
