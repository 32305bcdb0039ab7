"""From a graph for one stream to one for several, which never mix.

Every value that depends on an input gets a new first axis. Where weights are shared, that axis
joins the rows of their product.
"""

from collections.abc import Sequence

from pydnn.core.sizes import Dim
from pydnn.graph.composite import clip
from pydnn.graph.graph import Graph
from pydnn.graph.node import Node, Shape, apply, broadcast, name_of, parameter, reshape
from pydnn.graph.operators.control import grouped, results, sweep
from pydnn.graph.operators.leaves import iota, size_value
from pydnn.graph.operators.moves import concat, gather, pad, scatter
from pydnn.graph.operators.views import moved, transpose, transposed


def batched(graph: Graph, streams: int) -> Graph:
    """All its inputs and outputs have the new axis."""
    batch = _Batching(streams)
    for x in graph.inputs:
        batch.values[x] = parameter(name_of(x), (streams, *x.shape), x.dtype)
    for node in graph.nodes:
        batch.add(node)
    labels = {batch.values.get(x, x): label for x, label in graph.labels.items()}
    return Graph(
        tuple(map(batch.each, graph.inputs)), tuple(map(batch.each, graph.outputs)), labels
    )


class _Batching:
    def __init__(self, streams: int) -> None:
        self._streams = streams
        self.values: dict[Node, Node] = {}
        self._results: dict[Node, Sequence[Node]] = {}

    def each(self, x: Node) -> Node:
        return self.values[x] if x in self.values else broadcast(x, self._shape(x))

    def add(self, node: Node) -> None:
        if node.op == "item" and node.inputs[0] in self._results:
            self.values[node] = self._results[node.inputs[0]][node.attrs["index"]]
        elif node.results and not self._are_shared(node.inputs):
            counts = node.attrs.get("counts", ())
            is_joint = node.op == "scan" and self._are_shared(grouped(node.inputs, counts)[3])
            self._results[node] = self._scan(node) if is_joint else self._in_turn(node)
        elif not self._are_shared(node.inputs):
            y = self._together(node)
            self.values[node] = (
                self._in_turn(node)[0] if y is None else reshape(y, self._shape(node))
            )

    def _shape(self, x: Node) -> Shape:
        return self._streams, *x.shape

    def _are_shared(self, nodes: Sequence[Node]) -> bool:
        return self.values.keys().isdisjoint(nodes)

    def _together(self, node: Node) -> Node | None:
        """In any shape that has the result's elements in their order."""
        attrs, (x, *others) = node.attrs, map(self.each, node.inputs)
        match node.op:
            case "reshape":
                return x
            case "broadcast":
                return broadcast(x, self._shape(node))
            case "transpose":
                return transpose(x, (0, *(axis + 1 for axis in attrs["axes"])))
            case "concat":
                return concat([x, *others], attrs["axis"] + 1)
            case "pad":
                return pad(x, [(0, 0), *attrs["widths"]], attrs["value"])
            case "slice" | "windows" | "cumsum":
                return apply(node.op, x, **{**attrs, "axis": attrs["axis"] + 1})
            case "sum" | "prod" | "max" | "min":
                return apply(node.op, x, axes=tuple(axis + 1 for axis in attrs["axes"]))
            case "gather":
                return self._gather(node)
            case "scatter":
                return self._scatter(node)
            case "matmul":
                return self._matmul(*node.inputs)
            case "conv" | "conv_transpose" if self._are_shared(node.inputs[1:]):
                return node.on(_merged(x, 0), node.inputs[1])
        return node.on(x, *others) if node.kind == "elementwise" or node.op == "solve" else None

    def _matmul(self, a: Node, b: Node) -> Node:
        if self._are_shared([b]):
            return self._by_shared(self.values[a], b)
        if self._are_shared([a]):
            return transposed(self._by_shared(transposed(self.values[b]), transposed(a)))
        return self.values[a] @ self.values[b]

    def _by_shared(self, a: Node, b: Node) -> Node:
        if b.op == "broadcast" and b.inputs[0].size == b.shape[-2] * b.shape[-1]:
            return reshape(a, (a.size // a.shape[-1], a.shape[-1])) @ reshape(
                b.inputs[0], b.shape[-2:]
            )
        axis = a.ndim - 3
        y = _merged(moved(a, 0, axis), axis) @ b
        return moved(self._parted(y, axis, a.shape[-2]), axis, 0)

    def _gather(self, node: Node) -> Node:
        (x, indices), axis = node.inputs, node.attrs["axis"]
        if self._are_shared([indices]):
            return gather(self.values[x], indices, axis + 1)
        if self._are_shared([x]):
            return moved(gather(x, self.values[indices], axis), axis, 0)
        rows = _merged(moved(self.values[x], 0, axis), axis)
        return moved(gather(rows, self._own(indices, x.shape[axis]), axis), axis, 0)

    def _scatter(self, node: Node) -> Node:
        (x, indices, updates), combine = node.inputs, node.attrs["combine"]
        target, source = self.each(x), self.each(updates)
        if self._are_shared([indices]):
            return moved(scatter(moved(target, 0, 1), indices, moved(source, 0, 1), combine), 1, 0)
        places = _merged(self._own(indices, x.shape[0]), 0)
        return scatter(_merged(target, 0), places, _merged(source, 0), combine)

    def _own(self, indices: Node, count: Dim) -> Node:
        """Into the rows of all streams, each of which stays among its own."""
        firsts = reshape(
            iota(self._streams) * size_value(count), (self._streams, *[1] * indices.ndim)
        )
        return clip(self.values[indices], 0, size_value(count - 1)) + firsts

    def _scan(self, node: Node) -> list[Node]:
        sequences, states, rows, weights, lengths = grouped(node.inputs, node.attrs["counts"])
        count = sequences[0].shape[1] if sequences else (*states, *rows)[0].shape[0]

        def joined(nodes: Sequence[Node], axis: int = 0) -> list[Node]:
            return [_merged(moved(self.each(x), 0, axis), axis) for x in nodes]

        operands = *joined(sequences, 1), *joined((*states, *rows)), *weights, *joined(lengths)
        axes = (int(index >= len(states)) for index in range(len(node.results)))
        pairs = zip(results(node.on(*operands)), axes, strict=True)
        return [moved(self._parted(y, axis, count), axis, 0) for y, axis in pairs]

    def _in_turn(self, node: Node) -> list[Node]:
        """One stream after another, for what they cannot do together."""
        own = {
            x: parameter(f"%stream{n}", *x.type)
            for n, x in enumerate(node.inputs)
            if x in self.values
        }
        one = node.on(*(own.get(x, x) for x in node.inputs))
        frames = {name: self.values[x] for x, name in own.items()}
        return sweep(self._streams, frames, {}, results(one) if node.results else [one])[1]

    def _parted(self, x: Node, axis: int, count: Dim) -> Node:
        return reshape(x, (*x.shape[:axis], self._streams, count, *x.shape[axis + 1 :]))


def _merged(x: Node, axis: int) -> Node:
    """With this axis and the next as one."""
    return reshape(x, (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))
