"""Rewrite a step into the form that runs best. The step's own additions keep their order."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace

from pydnn.codegen.dsl import F32_FORMAT, Format
from pydnn.core.memory import dense_strides
from pydnn.graph.derivative import terms_of
from pydnn.graph.graph import base_of, dependents, in_order, users_of
from pydnn.graph.node import Node, apply, broadcast, like, name_of
from pydnn.graph.operators.elementwise import detach
from pydnn.graph.operators.tiles import as_operand, lefts_of, matrices_of, products
from pydnn.lower.scans.equations import Carry, Recurrence, has_rows, seen_with, width_of


def regrouped(recurrence: Recurrence) -> Recurrence:
    """Products with parts of one weight that are added up become the segments of one product.

    A sum of gradients has no order of its own. In it, reductions of one shape become one too, and
    what a step waits for longest comes last.
    """
    nodes, states = in_order(recurrence.values), set(recurrence.states)
    gradients = set[Node]()
    if recurrence.is_backward:
        seeds = (x for x in nodes if x.op == "parameter" and name_of(x).startswith("diff_"))
        gradients = dependents(nodes, [*states, *seeds])
    return recurrence.mapped(functools.partial(_regrouped, states, gradients))


def _regrouped(
    states: Collection[Node], gradients: Collection[Node], values: Sequence[Node]
) -> list[Node]:
    nodes, roots = in_order(values), set(values)
    users, stateful = users_of(nodes), dependents(nodes, states)

    def is_only_added(x: Node) -> bool:
        return x not in roots and [user.op for user in users[x]] == ["add"]

    # The sums whose terms may take any order, and for a part of one product, its weight.
    free, weights = set[Node](), dict[Node, Node]()
    for x in nodes:
        if x.op == "matmul":
            weights[x] = base_of(x.inputs[1])
        elif x.op == "add" and has_rows(x):
            a, b = (weights.get(y) if is_only_added(y) else None for y in x.inputs)
            if a is b and a is not None and _has_distinct_matrices(x):
                weights[x] = a
            if x in weights or x in gradients:
                free.add(x)

    def is_open(x: Node) -> bool:
        """Whether its terms join those of the sum that reads it."""
        is_term = is_only_added(x) and users[x][0] in free
        return is_term and (x.op != "add" or x in free)

    def kinship(x: Node) -> tuple[int, Hashable]:
        rank = 2 * (x in stateful)
        if x.op == "matmul" and is_open(x):
            left, matrix = x.inputs
            return rank + 1, (base_of(matrix), matrix.shape, left in states)
        if x.op == "sum" and is_open(x):
            return rank, x.inputs[0].shape
        return rank + (x.op == "matmul"), x

    new: dict[Node, Node] = {}
    for x in nodes:
        new[x] = x.on(*(new[y] for y in x.inputs))
        if x.op == "matmul" and has_rows(x):
            new[x] = products(new[x].inputs[:1], new[x].inputs[1:])
        elif x in free and not is_open(x):
            kin = defaultdict[tuple[int, Hashable], list[Node]](list)
            for term in terms_of(x, is_open):
                kin[kinship(term)].append(new[term])
            new[x] = _total([_merged(kin[key]) for key in sorted(kin, key=lambda key: key[0])])
    return [new[x] for x in values]


def _has_distinct_matrices(total: Node) -> bool:
    """As the parts of one product have. Those of a @ W + b @ W are two, which may cancel."""
    matrices = [term.inputs[1] for term in terms_of(total)]
    return len(set(matrices)) == len(matrices)


def _merged(terms: Sequence[Node]) -> Node:
    first = terms[0]
    if len(set(terms)) < len(terms) or len(terms) == 1:
        return _total(terms)
    if first.op == "products":
        lefts, matrices = zip(*(x.inputs for x in terms), strict=True)
        return products(lefts, matrices)
    return first.on(_total([x.inputs[0] for x in terms]))


def _total(terms: Sequence[Node]) -> Node:
    return functools.reduce(operator.add, terms)


def with_scalars_inline(recurrence: Recurrence) -> Recurrence:
    """A row's scalars are worked out again by each loop that needs them, ahead of its columns.
    That spares a loop of their own."""

    def rule(x: Node) -> Node:
        if x.op != "broadcast" or not width_of(x.inputs[0]) == 1 < width_of(x):
            return x
        wide: dict[Node, Node] = {}
        for y in in_order(x.inputs, in_memory := _InMemory()):
            if y in in_memory:
                wide[y] = broadcast(y, x.shape)
            else:
                wide[y] = apply(y.op, *(wide[z] for z in y.inputs), **y.attrs)
        return wide[x.inputs[0]]

    return recurrence.rewritten(rule)


class _InMemory:
    """All nodes but the elementwise work on rows."""

    def __contains__(self, x: object) -> bool:
        return isinstance(x, Node) and (x.kind != "elementwise" or not has_rows(x))


def is_uniform(x: Node) -> bool:
    """Whether all columns are the same, by the way that x is made."""
    stack, seen = [x], {x}
    while stack:
        if (y := stack.pop()).kind == "elementwise":
            stack += (z for z in y.inputs if z not in seen)
            seen.update(y.inputs)
        elif y.number is None and (y.op != "broadcast" or width_of(y.inputs[0]) > 1):
            return False
    return True


def with_copies(recurrence: Recurrence, format_for: Callable[[Node], Format]) -> Recurrence:
    """Copy what a view or a product cannot read where it lies.

    `format_for(matrix)` is how the tile wants its left. If that is narrow, a state that it
    multiplies is carried in that form too.
    """
    carry_of, copies = {carry.state: carry for carry in recurrence.carries}, dict[Node, Carry]()

    def left(x: Node, format: Format) -> Node:
        if format == F32_FORMAT and (x in carry_of or x.kind in ("elementwise", "reduce", "move")):
            return x
        if x not in carry_of:
            return as_operand(x, format)
        copy = like(x, f"{name_of(x)} in {format.element}")
        copies[copy] = Carry(copy, *(as_operand(y, format) for y in carry_of[x][1:]))
        return copy

    def rule(x: Node) -> Node:
        if x.op == "products":
            format = format_for(x.inputs[-1])
            return x.on(*(left(y, format) for y in lefts_of(x)), *matrices_of(x))
        if x.kind == "view" and (x.inputs[0].kind == "product" or not _has_strides(x)):
            return x.on(detach(x.inputs[0]))
        return x

    recurrence.rewritten(rule)  # to find the copies, whose own values need the rule too
    carries = (*recurrence.carries, *copies.values())
    return replace(recurrence, carries=carries).rewritten(rule).pruned()


def _has_strides(view: Node) -> bool:
    return bool(seen_with(view, dense_strides(base_of(view).shape)))
