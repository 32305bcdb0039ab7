"""Products of one value by several constant matrices, such as a cell's gates, become one."""

from pydnn.graph.graph import Graph
from pydnn.graph.node import Node
from pydnn.graph.operators.moves import concat
from pydnn.graph.operators.views import split
from pydnn.graph.passes.constants import is_constant

_MOST_MERGED = 16


def merge_products(graph: Graph) -> Graph:
    siblings: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if node.op == "matmul" and node.ndim == 2 and is_constant(node.inputs[1]):
            siblings.setdefault(node.inputs[0], []).append(node)

    def rule(old: Node, node: Node) -> Node:
        group = siblings.get(old.inputs[0], []) if old.op == "matmul" else []
        if old not in group or not 1 < len(group) <= _MOST_MERGED:
            return node
        if old not in parts:
            merged = node.inputs[0] @ concat([each.inputs[1] for each in group], 1)
            columns = split(merged, [each.shape[1] for each in group], 1)
            parts.update(zip(group, columns, strict=True))
        return parts[old]

    parts: dict[Node, Node] = {}
    return graph.mapped(rule)
