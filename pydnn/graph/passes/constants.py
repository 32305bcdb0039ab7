"""Compute ahead all that depends on no input and no size."""

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments
from pydnn.core.sizes import Size
from pydnn.graph.evaluation import evaluate, value_of
from pydnn.graph.graph import Graph
from pydnn.graph.node import F32, S32, Node, broadcast, constant
from pydnn.graph.operators.elementwise import cast

MOST_GROWTH = 1 << 20
"""Elements that folding may add to a graph's constants in one node, beyond a multiple of its
inputs. A small file thus cannot cost gigabytes to open."""

_MOST_ELEMENTS = 1 << 26  # that all nodes together may add
_MOST_MULTIPLICATIONS = 1 << 28
_NEARBY = 256
_PADDING = 32  # a matrix of one column is padded to a whole panel


def fold_constants(graph: Graph) -> Graph:
    """A broadcast stays one: arrays are kept with size 1 along such axes. Codes that are only
    widened and moved on their way into products stay narrow."""
    arrays: dict[Node, Array] = {}
    budget = _MOST_ELEMENTS + 16 * sum(int(x.size) for x in graph.nodes if x.op == "constant")
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            if all(x in arrays for x in node.inputs):
                value = _value(node, [arrays[x] for x in node.inputs], budget)
                if value is not None:
                    arrays[node] = value
                    budget -= value.size * value.flags.owndata
    outputs, new = set(graph.outputs), dict[Node, Node]()
    for node in graph.nodes:
        if node not in arrays:
            new[node] = node.on(*(new[x] for x in node.inputs))
        elif node in outputs or any(user not in arrays for user in graph.users[node]):
            is_narrow = node not in outputs and all(
                user.kind == "product" and user.inputs[0] is not node
                for user in graph.users[node]
                if user not in arrays
            )
            array = arrays[node] if is_narrow else arrays[node].astype(node.dtype, copy=False)
            whole = node if _is_folded(node) else cast(constant(array), node.dtype)
            new[node] = broadcast(whole, node.shape)
    labels = {new[node]: label for node, label in graph.labels.items() if node in new}
    return Graph(graph.inputs, tuple(new[y] for y in graph.outputs), labels)


def array_of(x: Node) -> Array:
    """For a node that `is_constant`."""
    return evaluate(Graph((), (x,)), [])[0]


def is_constant(node: Node) -> bool:
    """Whether it is a constant, or a few operators away from constants, as weights are between one
    folding and the next."""
    pending = [node]
    for count, each in enumerate(pending):
        if each.op in ("parameter", "size") or each.kind == "control" or count > _NEARBY:
            return False
        pending += each.inputs
    return True


def _has_symbols(attribute: object) -> bool:
    if isinstance(attribute, tuple):
        return any(map(_has_symbols, attribute))
    return isinstance(attribute, Size)


def _is_folded(node: Node) -> bool:
    return (node.inputs[0] if node.op == "broadcast" else node).op == "constant"


def _value(node: Node, inputs: list[Array], budget: int) -> Array | None:
    if node.op == "broadcast":
        return inputs[0]
    if node.op == "constant":
        return value_of(node, inputs, {})
    if node.op == "transpose":
        return node.operator.numpy(*inputs, **node.attrs)
    if node.op == "cast" and inputs[0].dtype == np.int8 and node.dtype in (np.int8, F32, S32):
        return inputs[0]
    is_move = (
        node.kind == "view"
        or node.op == "concat"
        or (node.op, node.attrs.get("value")) == ("pad", 0)
    )
    is_narrow = is_move and all(x.dtype == np.int8 for x in inputs)
    if not is_narrow:
        inputs = [a.astype(x.dtype, copy=False) for a, x in zip(inputs, node.inputs, strict=True)]
    if node.op in ("parameter", "size") or node.kind == "control":
        return None
    if node.kind == "elementwise":
        shape = np.broadcast_shapes(*(x.shape for x in inputs))
        work = size = int(np.prod(shape, dtype=object))
    else:
        sizes = [x.size for x in (node, *node.inputs)]
        attrs = tuple(node.attrs.values())
        is_fixed = all(isinstance(n, int) for x in (node, *node.inputs) for n in x.shape)
        if not is_fixed or _has_symbols(attrs):
            return None
        size = max(map(int, sizes))
        work = int(node.size * node.inputs[1].size) if node.kind == "product" else size
        work = int(node.size * node.inputs[0].shape[-1]) if node.op == "matmul" else work
    most = min(budget, MOST_GROWTH + _PADDING * sum(x.size for x in inputs))
    if size > most or work > _MOST_MULTIPLICATIONS:
        return None
    if node.kind != "elementwise":
        inputs = [
            np.broadcast_to(a, [*map(int, x.shape)])
            for a, x in zip(inputs, node.inputs, strict=True)
        ]
    try:
        return (
            node.operator.numpy(*inputs, **node.attrs) if is_narrow else value_of(node, inputs, {})
        )
    except InvalidArguments:  # a check fails, which is an error only if the node is ever reached
        return None
