"""Graphs, and the walks that every pass is made of."""

import itertools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydnn.core.lazy import lazy
from pydnn.core.sizes import Dim, Size, substitute
from pydnn.graph.node import Node, Type, apply, parameter


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Node, ...]
    """Parameters. The outputs depend on no others: a graph inside a node captures nothing."""
    outputs: tuple[Node, ...]
    labels: Mapping[Node, str] = field(default_factory=dict, compare=False, repr=False)
    """What the user calls some nodes, for profiles and listings. Rewriting carries them over."""
    updated: frozenset[Node] = field(default=frozenset(), compare=False, repr=False)
    """Inputs that only a scatter reads, whose result is an output. A plan writes them in place."""

    @lazy
    def nodes(self) -> tuple[Node, ...]:
        return tuple(in_order(self.outputs))

    @lazy
    def users(self) -> Mapping[Node, Sequence[Node]]:
        return users_of(self.nodes)

    def rewritten(self, rule: Callable[[Node], Node]) -> "Graph":
        """`rule` gets each node, with its inputs already rewritten, and gives its replacement."""
        return self.mapped(lambda old, node: rule(node))

    def mapped(self, rule: Callable[[Node, Node], Node]) -> "Graph":
        """The same, for a rule that first gets the node as it was."""
        new: dict[Node, Node] = {}
        labels: dict[Node, str] = {}
        for node in self.nodes:
            new[node] = rule(node, node.on(*[new[x] for x in node.inputs]))
            if label := self.labels.get(node):
                labels[new[node]] = label
                if node.kind != "view":
                    labels.setdefault(base_of(new[node]), label)
        outputs = tuple(new[x] for x in self.outputs)
        return self if outputs == self.outputs else Graph(self.inputs, outputs, labels)

    def resized(self, sizes: Mapping[str, Dim]) -> "Graph":
        """With these in place of symbols."""
        new: dict[Node, Node] = {}
        for node in in_order([*self.inputs, *self.outputs]):
            new[node] = resized(node, [new[x] for x in node.inputs], sizes)
        return Graph(tuple(new[x] for x in self.inputs), tuple(new[x] for x in self.outputs))

    def __call__(self, *arguments: Node) -> list[Node]:
        """The outputs for these inputs: the graph, inlined."""
        return replaced(self.outputs, dict(zip(self.inputs, arguments, strict=True)))


def base_of(node: Node) -> Node:
    """What it is a view of, or itself."""
    while node.kind == "view":
        node = node.inputs[0]
    return node


def in_order(roots: Iterable[Node], leaves: Container[Node] = ()) -> list[Node]:
    """All that the roots depend on, each after its inputs. The walk ends at `leaves`."""
    done: dict[Node, None] = {}
    stack = [(root, False) for root in reversed([*roots])]
    while stack:
        node, is_ready = stack.pop()
        if is_ready or node in leaves:
            done[node] = None
        elif node not in done:
            stack += [(node, True), *((x, False) for x in reversed(node.inputs))]
    return [*done]


def users_of(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    users: dict[Node, list[Node]] = {}
    for node in nodes:
        users.setdefault(node, [])
        for x in dict.fromkeys(node.inputs):
            users.setdefault(x, []).append(node)
    return users


def dependents(nodes: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    """The sources, and those of the ordered `nodes` that depend on one."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def replaced(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    new = dict(replacements)
    for node in in_order(roots, replacements):
        if node not in replacements:
            new[node] = node.on(*(new[x] for x in node.inputs))
    return [new[root] for root in roots]


def invariants(roots: Sequence[Node], variables: Iterable[Node]) -> list[Node]:
    """The largest parts of the roots that depend on no variable, but on some other parameter.

    What only repeats elements stays outside these, since it would be large to store. So does a
    view of what has been laid out on purpose.
    """
    nodes = in_order(roots)
    varying = dependents(nodes, variables)
    given = dependents(nodes, [x for x in nodes if x.op == "parameter"])
    found: dict[Node, None] = {}
    for x in (*(x for node in nodes if node in varying for x in node.inputs), *roots):
        if x not in varying and x in given:
            while x.op in ("broadcast", "windows"):
                x = x.inputs[0]
            found[base_of(x) if base_of(x).op == "contiguous" else x] = None
    return [*found]


def closed(variables: Sequence[Node], roots: Sequence[Node]) -> tuple[Graph, list[Node]]:
    """The roots as a graph that takes the variables, and then the invariants, which it gives."""
    fixed, taken = invariants(roots, variables), {*variables}
    names = (f"%fixed{n}" for n in itertools.count())
    new = [next(p for name in names if (p := parameter(name, *x.type)) not in taken) for x in fixed]
    outputs = replaced(roots, dict(zip(fixed, new, strict=True)))
    return Graph((*variables, *new), tuple(outputs)), fixed


def resized(node: Node, inputs: Sequence[Node], sizes: Mapping[str, Dim]) -> Node:
    """On inputs that have been resized. A rule for gradients shares the sizes of its node."""
    attrs = {
        name: value.resized(sizes) if name == "rule" else with_sizes(value, sizes)
        for name, value in node.attrs.items()
    }
    return apply(node.op, *inputs, **attrs)


def with_sizes(attribute: Any, sizes: Mapping[str, Dim]) -> Any:
    """An attribute with `sizes` in place of symbols."""
    match attribute:
        case Size():
            return substitute(attribute, sizes)
        case Type(shape, dtype):
            return Type(with_sizes(shape, sizes), dtype)
        case tuple():
            return tuple(with_sizes(each, sizes) for each in attribute)
        case Graph():
            # The symbol for the rows of a step belongs to that step alone.
            return attribute.resized({name: sizes[name] for name in sizes.keys() - {"rows"}})
    return attribute
