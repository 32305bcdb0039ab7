"""A scan of one step, as in a streaming model, is its body. That then fuses with its neighbours."""

from pydnn.core.sizes import equal
from pydnn.graph.graph import Graph
from pydnn.graph.node import Node, reshape
from pydnn.graph.operators.control import grouped


def inline_single_steps(graph: Graph) -> Graph:
    def rule(node: Node) -> Node:
        if node.op != "item" or (scan := node.inputs[0]).op != "scan":
            return node
        if scan not in inlined:
            inlined[scan] = _body(scan)
        return results[node.attrs["index"]] if (results := inlined[scan]) else node

    inlined: dict[Node, list[Node]] = {}
    return graph.rewritten(rule)


def _body(scan: Node) -> list[Node]:
    inputs, states, rows, weights, lengths = grouped(scan.inputs, scan.attrs["counts"])
    if lengths or not scan.results or not equal(scan.attrs["steps"], 1):
        return []
    operands = [*(reshape(x, x.shape[1:]) for x in inputs), *states, *rows]
    body = scan.attrs["body"].resized({"rows": operands[0].shape[0]})
    pairs = zip([*operands, *weights], body.inputs, strict=True)
    values = body(*(reshape(x, parameter.shape) for x, parameter in pairs))
    return [reshape(y, shape) for y, (shape, _) in zip(values, scan.results, strict=True)]
