"""Values whose derivative is of the user's choice, such as the spikes of a neuron.

Such a node is its first input. It also passes a gradient to its second, by a `rule`: a graph that
takes the node's gradient, and then its other inputs.
"""

from collections.abc import Container
from typing import Any

from pydnn.graph.graph import Graph, dependents, in_order
from pydnn.graph.node import TABLE, Node, Operator, apply, broadcast, constant, parameter

SURROGATES = "surrogate", "general_surrogate"
"""The first is elementwise, and has a rule on scalars, so that it can be cut up and fused."""


def surrogate(value: Node, x: Node, seed: Node, gradient: Node, known: Container[Node]) -> Node:
    """`value`, from which x also gets `gradient`, where the parameter `seed` stands for that of the
    value. Apart from the nodes that are `known` anyway, only a backward pass computes the rule."""
    nodes = in_order([gradient])
    linear = dependents(nodes, [seed])
    alike = {y for y in nodes if y.kind == "elementwise" and y not in known}
    is_elementwise = x.shape == seed.shape and linear - {seed} <= alike
    inside = linear | alike if is_elementwise else linear
    nodes = in_order([gradient], {*nodes} - inside)
    reads = [y for y in nodes if y not in inside and y.number is None]
    new = {
        y: parameter(f"%rule{n}", () if is_elementwise else y.shape, y.dtype)
        for n, y in enumerate([seed, *reads])
    }
    inputs = tuple(new.values())
    for y in nodes:
        if y not in new and y.number is not None:
            new[y] = broadcast(constant(y.number, y.dtype), () if is_elementwise else y.shape)
        elif y not in new:
            new[y] = y.on(*(new[each] for each in y.inputs))
    op = "surrogate" if is_elementwise else "general_surrogate"
    return apply(op, value, x, *reads, rule=Graph(inputs, (new[gradient],)))


def _pullback(
    g: Node, y: Node, value: Node, x: Node, *reads: Node, rule: Graph
) -> list[Node | None]:
    new = dict(zip(rule.inputs, (g, *reads), strict=True))
    for node in rule.nodes:
        if node not in new:
            new[node] = node.on(*(new[each] for each in node.inputs))
            new[node] = broadcast(new[node], g.shape) if y.op == "surrogate" else new[node]
    return [g, new[rule.outputs[0]], *[None] * len(reads)]


def _first(value: Any, *others: object, rule: object = None) -> Any:
    return value


for _op, _kind in zip(SURROGATES, ("elementwise", "move"), strict=True):
    TABLE[_op] = Operator(
        _kind, lambda value, *others, rule: value.type, _first, _pullback, _first, cycles=0
    )
