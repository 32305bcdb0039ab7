"""`from_onnx`: finds a model's recurrent nodes, and checks that they are wired as a stack.

Exporters write the reshaping between nodes in many ways. It is not matched against patterns but
run, on random values that stand in for each node's output.
"""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments, Unimplemented
from pydnn.layers.importers.common import checked_prefix, choice_error, listed, shaped
from pydnn.layers.importers.files import Format, blaming, read_onnx, reading
from pydnn.layers.importers.onnx_graph import MOVES, Graph
from pydnn.layers.importers.onnx_node import WEIGHTS, RecurrentNode, is_recurrent
from pydnn.layers.layer import Layer
from pydnn.layers.rnn import model_of


def from_onnx(
    source: Any, prefix: str = "", batch_first: bool | None = None, stateful: bool = False
) -> Layer:
    """The RNN, GRU or LSTM nodes of a ModelProto or an .onnx file.

    `prefix` is a node's name, or the start of the names of a stack. The model takes x as the graph
    does, or with a prefix as the first node does, unless `batch_first` says otherwise.
    """
    prefix = checked_prefix(prefix)
    if isinstance(source, str | os.PathLike):
        with reading(source, Format.onnx):
            return _model(read_onnx(source), prefix, batch_first, stateful)
    if not hasattr(source, "opset_import"):
        raise InvalidArguments(
            f"source: expected a ModelProto or a path, got {type(source).__name__}"
        )
    with blaming("source: not a valid ONNX model"):
        return _model(source, prefix, batch_first, stateful)


def _model(proto: Any, prefix: str, batch_first: bool | None, stateful: bool) -> Layer:
    main = Graph.of(proto)
    parts = _parts(main)
    names = [prefix] if prefix in parts else [name for name in parts if name.startswith(prefix)]
    if not names:
        raise choice_error(prefix, list(parts), "no recurrent node")
    others = [
        node.op_type
        for node in main.proto.node
        if not (
            node.op_type in MOVES or is_recurrent(node) or main.variables.isdisjoint(node.output)
        )
    ]
    if others and not prefix:
        raise choice_error(prefix, list(parts), f"other operators too ({listed(others)})")

    chain = _Chain(parts[names[0]][0], [parts[name][1] for name in names])
    if len({id(parts[name][0]) for name in names}) > 1 or not chain.is_stack():
        raise choice_error(prefix, list(parts), "recurrent nodes that do not form one stack")
    recorded = chain.nodes[0].batch_first if prefix else chain.layout_of_graph()
    if recorded is None:
        raise choice_error(prefix, list(parts), "operators that rearrange its input or output")
    return model_of(
        chain.layers(),
        batch_first=recorded if batch_first is None else batch_first,
        stateful=stateful,
        needs_mask=any("sequence_lens" in node.inputs for node in chain.nodes),
    )


def _parts(main: Graph) -> dict[str, tuple[Graph, Any]]:
    """The recurrent nodes by name. One without a name of its own is "GRU#0", and so on."""
    found = [(g, node) for g in main.scopes() for node in g.proto.node if is_recurrent(node)]
    if not found:
        operators = sorted({node.op_type for graph in main.scopes() for node in graph.proto.node})
        raise InvalidArguments(
            f"the model has no RNN, GRU or LSTM node, only {listed(operators)}. If a recurrence "
            "is spelt out in those, take its arrays from read_weights and build a Cell."
        )
    names = [node.name for _, node in found]
    return {
        name if name and names.count(name) == 1 else f"{name or part[1].op_type}#{index}": part
        for index, (name, part) in enumerate(zip(names, found, strict=True))
    }


class _Chain:
    """Recurrent nodes of one graph, in order."""

    def __init__(self, graph: Graph, protos: Sequence[Any]) -> None:
        self._graph, self._protos = graph, protos
        self.nodes = [RecurrentNode(proto) for proto in protos]
        self._rng = np.random.default_rng(0)
        self._known: dict[str, Array] = {}
        self._outputs: dict[int, Array] = {}

    def layers(self) -> list[Layer]:
        layers = []
        for node in self.nodes:
            weights = {
                role: self._graph.evaluate(name, {})
                for role, name in node.inputs.items()
                if role in WEIGHTS
            }
            rows = {role: self._start(node, role, weights["R"].shape[-1]) for role in node.states}
            layers.append(node.layer(weights, {k: v for k, v in rows.items() if v is not None}))
        return layers

    def is_stack(self) -> bool:
        graph = self._graph
        outputs = {name for proto in self._protos for name in proto.output if name}
        if len({node.inputs.get("sequence_lens") is None for node in self.nodes}) > 1:
            return False
        for index, node in enumerate(self.nodes[1:]):
            states = [node.inputs[role] for role in node.states if role in node.inputs]
            if (
                graph.origins(node.inputs["X"])[0] != set(self._protos[index].output[:1])
                or any(graph.origins(state)[0] & outputs for state in states)
                or not np.array_equal(self._output(index), self._input(node))
            ):
                return False
        return True

    def layout_of_graph(self) -> bool | None:
        """Whether the whole graph is this stack batch first, or time first; None if neither."""
        graph, first = self._graph, self.nodes[0]
        if len(graph.proto.node) == 1:
            return first.batch_first
        (source, *more), operators = graph.origins(first.inputs["X"])
        if more or source not in graph.inputs:
            return None
        x, y, given = self._input(first), self._output(len(self.nodes) - 1), self._probe(source)
        forms = [y, y.swapaxes(0, 1), y[:, 0], self.nodes[-1].as_Y(y)]
        sequences = {name for proto in self._protos for name in proto.output[:1]}
        for output in graph.proto.output:
            if graph.origins(output.name)[0] & sequences and not any(
                np.array_equal(self._probe(output.name), form) for form in forms
            ):
                return None
        # With T = N = 1 both layouts fit, so the likelier one goes first.
        likely = first.batch_first != ("Transpose" in operators)
        inputs = [
            (likely, x.swapaxes(0, int(likely))),
            (not likely, x.swapaxes(0, int(not likely))),
        ]
        fits = (
            layout for layout, form in [*inputs, (False, x[:, 0])] if np.array_equal(given, form)
        )
        return next(fits, None)

    def _start(self, node: RecurrentNode, role: str, H: int) -> Array | None:
        """The [D, H] initial state that the graph stores, if it is neither 0 nor the caller's."""
        name = node.inputs.get(role)
        if name is None or name in self._graph.variables or self._graph.is_zero(name):
            return None
        label, shape = f"{node.name}: {role}", ("N", node.D) if node.batch_first else (node.D, "N")
        state = node.swapped(shaped(label, self._probe(name), *shape, H))
        if (state != state[:, :1]).any():
            raise Unimplemented(
                f"{label}: expected the same start for every row of the batch; "
                "make it an input of the graph and pass state="
            )
        return state[:, 0]

    def _input(self, node: RecurrentNode) -> Array:
        return node.swapped(shaped(f"{node.name}: X", self._probe(node.inputs["X"]), *"TNC"))

    def _output(self, index: int) -> Array:
        """The [T, N, D·H] that stands in for a node's output."""
        if index not in self._outputs:
            node, proto = self.nodes[index], self._protos[index]
            x, H = self._input(node), self._graph.evaluate(node.inputs["R"], {}).shape[-1]
            y = self._rng.standard_normal((*x.shape[:2], node.D * H)).astype(x.dtype)
            state = node.swapped(np.zeros((node.D, x.shape[1], H), x.dtype))
            self._known.update(zip(proto.output, (node.as_Y(y), state, state), strict=False))
            self._outputs[index] = y
        return self._outputs[index]

    def _probe(self, name: str) -> Array:
        if not self._known:
            self._known.update(self._graph.sample_inputs(self._rng))
        for index, proto in enumerate(self._protos):
            if not self._graph.origins(name)[0].isdisjoint(proto.output):
                self._output(index)
        return self._graph.evaluate(name, self._known)
