"""The values around some recurrent nodes, as a graph with parameters for their results."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

import pydnn.graph as G
from pydnn.core.dtypes import Array
from pydnn.core.errors import Error, InvalidArguments, Unimplemented
from pydnn.core.sizes import Dim, example, symbol, symbols_in
from pydnn.frontends.onnx.entry import parameter
from pydnn.frontends.onnx.known import DependsOnData
from pydnn.frontends.onnx.model import Body, Operation, Port
from pydnn.frontends.onnx.reader import Scope
from pydnn.frontends.onnx.table import check
from pydnn.graph import Node
from pydnn.graph.graph import in_order
from pydnn.graph.operators.views import moved
from pydnn.layers.importers.files import check_size
from pydnn.layers.importers.onnx.node import RecurrentNode

STEPS, ROWS = "#steps", "#rows"
"""The sizes of the first node's X, where what computes it cannot be read."""


class Results(NamedTuple):
    """What a layer gives."""

    sequence: Node
    """[T, N, D·H]."""
    states: tuple[Node, ...]
    """[N, D·H] each."""


class Unreadable(Exception):
    def __init__(self, cause: Error) -> None:
        self.cause = cause


def free_sizes(port: Port) -> list[int | str]:
    """An input's shape, with a name for each size that the file leaves open."""
    rank = 1 if port.dtype and port.dtype.kind == "i" else 3  # lengths, or else x or a state
    shape = [None] * rank if port.shape is None else port.shape
    return [size or f"{port.name}#{axis}" for axis, size in enumerate(shape)]


class ModelFacts:
    """What cannot be read may not matter, so only asking for it raises `Unreadable`."""

    def __init__(
        self,
        body: Body,
        ports: Sequence[Port],
        sizes: Mapping[str, Dim],
        nodes: Mapping[RecurrentNode, tuple[int, int]],
    ) -> None:
        """`nodes` has the input channels and the units of each. Call this under `remembering`."""
        self.inputs = {
            port.name: parameter(
                port.name,
                tuple(sizes[n] if isinstance(n, str) else n for n in free_sizes(port)),
                port.dtype or G.F32,
            )
            for port in ports
        }
        self.results: dict[RecurrentNode, Results] = {}
        self._scope = Scope(ChainMap({**body.constants, **self.inputs}), (), {})
        self._values = self._scope.values
        self._causes: dict[str, Error] = {}
        self._stored = sum(example(x.size) * x.dtype.itemsize for x in body.constants.values())
        chosen, first = {node.op: node for node in nodes}, next(iter(nodes), None)
        for op in body.operations:
            if first and first.inputs["X"] in op.reads and first.inputs["X"] not in self._values:
                x = G.parameter("#X", (sizes[STEPS], sizes[ROWS], nodes[first][0]))
                self._values[first.inputs["X"]] = time_major(first, x)
            try:
                if op in chosen:
                    self._stand_in(chosen[op], *nodes[chosen[op]])
                else:
                    self._add(op)
            except Unreadable as failure:
                self._causes |= dict.fromkeys(op.outputs, failure.cause)

    def __getitem__(self, name: str) -> Node:
        if not isinstance(value := self._values.get(name), Node):
            otherwise = InvalidArguments(f"{name}: expected a tensor that the graph defines")
            raise Unreadable(self._causes.get(name, otherwise))
        return value

    def value(self, label: str, node: Node) -> Array:
        """Of a node that is made of constants, and is not far larger than they are."""
        nodes = in_order([node])
        if any(x.op in ("parameter", "size") or x.kind == "control" for x in nodes):
            raise InvalidArguments(f"{label}: expected a constant, got what the graph computes")
        check_size(label, max(example(x.size) * x.dtype.itemsize for x in nodes), self._stored)
        graph = G.Graph((), (node,))
        sizes = {
            name: example(symbol(name)) for x in nodes for n in x.shape for name in symbols_in(n)
        }
        return np.asarray(G.evaluate(graph, [], sizes)[0])

    def _add(self, op: Operation) -> None:
        for name in op.reads:
            if name not in self._values:
                self[name]
        try:
            check(op)
            self._scope.add(op)
        except Error as error:
            raise Unreadable(error) from None
        except DependsOnData:
            raise Unreadable(Unimplemented(f"{op.label}: its shapes depend on data")) from None

    def _stand_in(self, node: RecurrentNode, C: int, H: int) -> None:
        x = self[node.inputs["X"]]
        if x.ndim != 3 or (isinstance(x.shape[2], int) and x.shape[2] != C):
            cause = f"{node.name}: X: expected three axes and {C} channels, got {x.type}"
            raise Unreadable(InvalidArguments(cause))
        (T, N, _), D, name = time_major(node, x).shape, node.D, f"#{len(self.results)}"
        sequence = parameter(f"{name}Y", (T, N, D * H), x.dtype)
        states = tuple(parameter(name + role, (N, D * H), x.dtype) for role in node.states)
        self.results[node] = Results(sequence, states)
        finals = [time_major(node, moved(G.reshape(h, (N, D, H)), 0, 1)) for h in states]
        outputs = zip(node.op.outputs, (as_Y(node, sequence), *finals), strict=False)
        self._values.update(outputs)


def time_major(node: RecurrentNode, x: Node) -> Node:
    """X or a state, from the node's layout to layout 0, or back."""
    return moved(x, 0, 1) if node.batch_first else x


def as_Y(node: RecurrentNode, sequence: Node) -> Node:
    T, N, width = sequence.shape
    y = G.reshape(sequence, (T, N, node.D, width // node.D))
    return moved(y, 0, 1) if node.batch_first else moved(y, 2, 1)
