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
    new: dict[Node, Node] = {}
    labels: dict[Node, str] = {}
    for node in graph.nodes:
        group = siblings.get(node.inputs[0], []) if node.op == "matmul" else []
        if node in new:
            continue
        if node in group and 1 < len(group) <= _MOST_MERGED:
            computed = new[node.inputs[0]] @ concat([each.inputs[1] for each in group], 1)
            parts = split(computed, [each.shape[1] for each in group], 1)
            new.update(zip(group, parts, strict=True))
        else:
            computed = new[node] = node.on(*(new[x] for x in node.inputs))
        if label := graph.labels.get(node):
            labels[computed] = label
    return Graph(graph.inputs, tuple(new[y] for y in graph.outputs), labels)
