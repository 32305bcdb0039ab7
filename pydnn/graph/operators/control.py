"""Nodes that hold graphs, and have several results: scans, sweeps, branches and loops."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.core.sizes import Dim, Guards, guarding, substitute, symbol
from pydnn.graph.graph import Graph, closed
from pydnn.graph.node import BOOL, S64, TABLE, Node, Operator, Type, apply, are_equal, require

Body = Callable[[Sequence[Array]], list[Array]]
Counts = tuple[int, int, int, int]
Item = TypeVar("Item")

ROWS = symbol("rows")
"""The size of axis 0 of every value in a step that belongs to rows. Around a product or a gather,
that axis may be merged with the next ones."""

UNLIKE_ANY_SIZE = 2**31 - 1


def for_any_rows(others: Sequence[str] = ()) -> AbstractContextManager[Guards]:
    """Lets shape rules see that there are rows, and that these other symbols differ from them and
    from each other. The rules are asked again at the real numbers."""
    names = "rows", *others
    return guarding({name: UNLIKE_ANY_SIZE - 1000 * n for n, name in enumerate(names)})


def results(node: Node) -> list[Node]:
    return [apply("item", node, index=index) for index in range(len(node.results))]


TABLE["item"] = Operator("control", lambda x, index: x.results[index], lambda x, index: x[index])


@dataclass(frozen=True)
class Step:
    """One step of a scan, for all rows. Rows never mix. The first four fields are parameters."""

    inputs: tuple[Node, ...]
    states: tuple[Node, ...]
    rows: tuple[Node, ...]
    """These belong to rows too, and stay the same over time."""
    weights: tuple[Node, ...]
    next_states: tuple[Node, ...]
    outputs: tuple[Node, ...]

    @classmethod
    def of(cls, body: Graph, counts: Counts) -> "Step":
        """From the attributes of a scan node."""
        inputs, states, rows, weights, _ = grouped(body.inputs, counts)
        return cls(inputs, states, rows, weights, *grouped(body.outputs, [len(states)]))

    @property
    def graph(self) -> Graph:
        parameters = (*self.inputs, *self.states, *self.rows, *self.weights)
        return Graph(parameters, (*self.next_states, *self.outputs))

    @property
    def counts(self) -> Counts:
        return len(self.inputs), len(self.states), len(self.rows), len(self.weights)


def grouped(items: Sequence[Item], counts: Sequence[int]) -> list[tuple[Item, ...]]:
    """Groups of these sizes, and one of the rest."""
    return [tuple(items[a:b]) for a, b in pairwise([*accumulate(counts, initial=0), None])]


def scan(
    step: Step,
    operands: Sequence[Node],
    steps: Dim,
    reverse: bool = False,
    lengths: Node | None = None,
) -> list[Node]:
    """The final states [N, …], and then the outputs [T, N, …].

    `operands` match the step's parameters: inputs [T, N, …], states and rows [N, …], and weights.
    Beyond its length, which is s64 and is clamped to 0…T, a row keeps its state and gives zeros.
    """
    operands = [*operands] if lengths is None else [*operands, lengths]
    attrs = {"body": step.graph, "counts": step.counts, "steps": steps, "reverse": reverse}
    return results(apply("scan", *operands, **attrs))


def _fits(values: Sequence[Node], types: Sequence[Type]) -> bool:
    return len(values) == len(types) and all(
        x.dtype == dtype and are_equal(x.shape, shape)
        for x, (shape, dtype) in zip(values, types, strict=True)
    )


def _scan_type(
    *operands: Node, body: Graph, counts: Counts, steps: Dim, reverse: bool
) -> list[Type]:
    step = Step.of(body, counts)
    inputs, states, rows, _, lengths = grouped(operands, counts)
    sizes = [x.shape[1:2] for x in inputs] + [x.shape[:1] for x in (*states, *rows)]
    require(any(sizes), "scan", *operands)
    (count,) = next(filter(None, sizes))

    def outside(nodes: Sequence[Node], *time: Dim) -> list[Type]:
        shapes = [(*time, *(substitute(n, {"rows": count}) for n in x.shape)) for x in nodes]
        return [Type(shape, x.dtype) for shape, x in zip(shapes, nodes, strict=True)]

    wanted = outside(step.inputs, steps) + outside((*step.states, *step.rows, *step.weights))
    is_right = (
        _fits(operands, wanted + [Type((count,), S64)] * bool(lengths))
        and [x.type for x in step.states] == [x.type for x in step.next_states]
        and all(x.shape[:1] == (ROWS,) for x in (*body.inputs[: sum(counts[:3])], *body.outputs))
    )
    require(is_right, "scan", *operands)
    return outside(step.states) + outside(step.outputs, steps)


def _scan(*operands: Array, body: Body, counts: Counts, steps: int, reverse: bool) -> list[Array]:
    inputs, states, rows, weights, lengths = grouped(operands, counts)

    def where_running(t: int, new: Array, old: Any) -> Array:
        return np.where((t < lengths[0]).reshape(-1, *[1] * (new.ndim - 1)), new, old)

    if steps == 0:
        blank = [np.zeros(x.shape[1:], x.dtype) for x in inputs]
        outputs = body([*blank, *states, *rows, *weights])[len(states) :]
        return [*states, *(y[None][:0] for y in outputs)]
    collected = {}
    for t in range(steps)[:: -1 if reverse else 1]:
        new, made = grouped(body([*(x[t] for x in inputs), *states, *rows, *weights]), counts[1:2])
        if lengths:
            new = tuple(where_running(t, *pair) for pair in zip(new, states, strict=True))
            made = tuple(where_running(t, y, y.dtype.type(0)) for y in made)
        states, collected[t] = new, made
    return [*states, *map(np.stack, zip(*(collected[t] for t in range(steps)), strict=True))]


TABLE["scan"] = Operator("control", _scan_type, _scan)


def sweep(
    steps: Dim,
    frames: Mapping[Node, Node],
    carried: Mapping[Node, tuple[Node, Node]],
    collected: Sequence[Node],
    reverse: bool = False,
) -> tuple[list[Node], list[Node]]:
    """A loop along sequences. Unlike a scan it knows of no rows, so its body may do anything.

    `frames` has the sequence of each parameter that takes one item at a time, and `carried` the
    start and the next value of the others. Gives the last of those, and all of each `collected`.
    """
    starts, nexts = ([pair[n] for pair in carried.values()] for n in range(2))
    body, fixed = closed((*frames, *carried), (*nexts, *collected))
    attrs = {"body": body, "counts": (len(frames), len(carried)), "steps": steps}
    made = results(apply("sweep", *frames.values(), *starts, *fixed, **attrs, reverse=reverse))
    return made[: len(carried)], made[len(carried) :]


def _sweep_type(
    *operands: Node, body: Graph, counts: tuple[int, int], steps: Dim, reverse: bool
) -> list[Type]:
    def stacked(nodes: Sequence[Node]) -> list[Type]:
        return [Type((steps, *x.shape), x.dtype) for x in nodes]

    frames, carried, fixed = grouped(body.inputs, counts)
    nexts, collected = grouped(body.outputs, counts[1:])
    states = [x.type for x in carried]
    is_right = _fits(operands, [*stacked(frames), *states, *(x.type for x in fixed)])
    require(is_right and _fits(nexts, states), "sweep", *operands)
    return states + stacked(collected)


def _sweep(
    *operands: Array, body: Body, counts: tuple[int, int], steps: int, reverse: bool
) -> list[Array]:
    all_counts = *counts, 0, len(operands) - sum(counts)
    return _scan(*operands, body=body, counts=all_counts, steps=steps, reverse=reverse)


TABLE["sweep"] = Operator("control", _sweep_type, _sweep)


def branch(condition: Node, then: Graph, otherwise: Graph, operands: Sequence[Node]) -> list[Node]:
    """Both graphs take all operands, and give results of the same types."""
    return results(apply("branch", condition, *operands, then=then, otherwise=otherwise))


def _branch_type(condition: Node, *operands: Node, then: Graph, otherwise: Graph) -> list[Type]:
    types = [x.type for x in then.outputs]
    is_right = (
        condition.type == ((), BOOL)
        and all(_fits(operands, [x.type for x in graph.inputs]) for graph in (then, otherwise))
        and _fits(otherwise.outputs, types)
    )
    require(is_right, "branch", condition, *then.outputs, *otherwise.outputs)
    return types


TABLE["branch"] = Operator(
    "control",
    _branch_type,
    lambda condition, *operands, then, otherwise: (then if condition else otherwise)(operands),
)


def loop(body: Graph, operands: Sequence[Node]) -> list[Node]:
    """While the first value, a bool scalar, holds: replace the leading operands by the body's
    results. The other operands stay. Gives the last values of those that were replaced."""
    return results(apply("loop", *operands, body=body))


def _loop_type(*operands: Node, body: Graph) -> list[Type]:
    types = [x.type for x in body.inputs]
    carried = types[: len(body.outputs)]
    is_right = carried[:1] == [((), BOOL)] and _fits(operands, types)
    require(is_right and _fits(body.outputs, carried), "loop", *operands, *body.outputs)
    return carried


def _loop(*operands: Array, body: Body) -> list[Array]:
    """All operands come back. The node's results are the leading ones."""
    values = [*operands]
    while values[0]:
        new = body(values)
        values[: len(new)] = new
    return values


TABLE["loop"] = Operator("control", _loop_type, _loop)
