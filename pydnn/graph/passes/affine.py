"""Fold constant scales and shifts, such as a batch norm's, into the product before them."""

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.graph.graph import Graph
from pydnn.graph.node import F32, Node, constant, reshape
from pydnn.graph.passes.constants import is_constant


def fold_scales(graph: Graph) -> Graph:
    """It wants constants folded before, and leaves new ones to fold."""
    # Each link of a chain that only the next link reads, as (product, bias).
    chains: dict[Node, tuple[Node, Node | None]] = {}
    origins: dict[Node, Node] = {}

    def rule(old: Node, node: Node) -> Node:
        if node.op in ("matmul", "conv", "conv_transpose") and node.dtype == F32:
            chains[old], origins[node] = (node, None), old
        if node.op not in ("add", "subtract", "multiply"):
            return node
        is_swapped = node.op != "subtract" and old.inputs[1] in chains
        x, other = old.inputs[::-1] if is_swapped else old.inputs
        is_link = x in chains and len(graph.users[x]) == 1 and x not in graph.outputs
        if not (is_link and (chain := _extended(*chains[x], node.op, other))):
            return node
        chains[old] = product, bias = chain
        origins[product] = origins[chains[x][0]]
        return product if bias is None else product + bias

    folded = graph.mapped(rule)
    named = {new: graph.labels[old] for new, old in origins.items() if old in graph.labels}
    return Graph(folded.inputs, folded.outputs, {**folded.labels, **named})


def _extended(
    product: Node, bias: Node | None, op: str, other: Node
) -> tuple[Node, Node | None] | None:
    axis = product.ndim - 1 if product.op == "matmul" else 1
    if (values := _per_channel(other, axis)) is None:
        return None
    term = constant(values)
    if op != "multiply":
        term = -term if op == "subtract" else term
        return product, term if bias is None else bias + term
    x, weights = product.inputs
    if not is_constant(weights) or not np.isfinite(values).all():
        return None
    channels, ones = values.size, (1,) * (product.ndim - 2)
    if product.op == "matmul":
        scaled = weights * term
    elif product.op == "conv":
        scaled = weights * reshape(term, (channels, 1, *ones))
    else:
        groups, rest = product.attrs["groups"], weights.shape[1:]
        by_group = reshape(weights, (groups, weights.shape[0] // groups, *rest))
        factors = reshape(term, (groups, 1, rest[0], *ones)) if channels > 1 else reshape(term, ())
        scaled = reshape(by_group * factors, weights.shape)
    return product.on(x, scaled), None if bias is None else bias * term


def _per_channel(node: Node, axis: int) -> Array | None:
    """The array of a constant that varies along no other axis."""
    narrow = node.inputs[0] if node.op == "broadcast" else node
    if narrow.op != "constant" or narrow.size != narrow.shape[axis]:
        return None
    return narrow.attrs["value"].array
