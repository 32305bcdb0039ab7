"""An ONNX graph, read backwards: what a value depends on, and what it comes to."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments
from pydnn.layers.importers.files import require

# Operators that only move the elements of their first input (Concat: of all its inputs).
MOVES = frozenset((
    "Concat", "Dropout", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split",
    "Squeeze", "Tile", "Transpose", "Unsqueeze",
))  # fmt: skip
_READS_ONLY_SHAPE = ("Shape", "Size")


class Graph:
    """A model's main graph, or the body of an If or Loop, which sees the values around it."""

    def __init__(self, proto: Any, opsets: dict[str, int], outer: "Graph | None" = None) -> None:
        self.proto, self.opsets = proto, opsets
        if absent := [t.name for t in proto.initializer if t.data_location == t.EXTERNAL]:
            raise InvalidArguments(
                f"{absent[0]}: its data is in another file; load the model with its external data"
            )
        self.initializers: dict[str, Any] = dict(outer.initializers) if outer else {}
        self.initializers |= {tensor.name: tensor for tensor in proto.initializer}
        self.inputs: dict[str, Any] = dict(outer.inputs) if outer else {}
        self.inputs |= {v.name: v for v in proto.input if v.name not in self.initializers}
        self.producers: dict[str, Any] = dict(outer.producers) if outer else {}
        self.variables: set[str] = set(self.inputs) | (outer.variables if outer else set())
        """The values that change with the elements of the inputs, not only with their shapes."""
        for node in proto.node:
            self.producers |= dict.fromkeys(node.output, node)
            reads = not self.variables.isdisjoint(node.input) or any(_bodies(node))
            if reads and node.op_type not in _READS_ONLY_SHAPE:
                self.variables.update(filter(None, node.output))

    @classmethod
    def of(cls, model: Any) -> "Graph":
        if not model.HasField("graph") or not model.opset_import:
            raise InvalidArguments("the ONNX model is cut short: it lacks its graph or its opsets")
        if model.functions:
            model = require("onnx.inliner").inline_local_functions(model)
        opsets = {entry.domain: entry.version for entry in model.opset_import}
        return cls(model.graph, {"": opsets.get("ai.onnx", 0)} | opsets)

    def scopes(self) -> Iterator["Graph"]:
        """This graph, and all the bodies inside it."""
        yield self
        for node in self.proto.node:
            for body in _bodies(node):
                yield from Graph(body, self.opsets, self).scopes()

    def all_constants(self) -> dict[str, Array]:
        arrays: dict[str, Array] = {}
        for graph in self.scopes():
            names = [tensor.name for tensor in graph.proto.initializer]
            names += [node.output[0] for node in graph.proto.node if node.op_type == "Constant"]
            arrays |= {name: np.array(graph.evaluate(name, {})) for name in names}
        return arrays

    def evaluate(self, name: str, known: dict[str, Array]) -> Array:
        """A value, by ONNX's reference operators. `known` supplies inputs, and gains results."""
        if name in known:
            return known[name]
        if name in self.initializers:
            return require("onnx").numpy_helper.to_array(self.initializers[name])
        if name not in self.producers:
            raise InvalidArguments(f"{name}: expected a constant, got an input of the graph")
        node = self.producers[name]
        feeds = {source: self.evaluate(source, known) for source in node.input if source}
        try:
            evaluator = require("onnx.reference").ReferenceEvaluator(graph_of(node), self.opsets)
            known.update(zip(evaluator.output_names, evaluator.run(None, feeds), strict=True))
        except Exception as error:  # the operators raise whatever NumPy does
            raise InvalidArguments(f"{name}: cannot evaluate {node.op_type}: {error}") from error
        return known[name]

    def origins(self, name: str) -> tuple[set[str], set[str]]:
        """The values whose elements are moved into this one, and the operators that move them."""
        node = self.producers.get(name)
        if node is None or node.op_type not in MOVES:
            return {name}, set()
        found = [self.origins(n) for n in node.input[: None if node.op_type == "Concat" else 1]]
        return {n for names, _ in found for n in names}, {node.op_type}.union(
            *(o for _, o in found)
        )

    def is_zero(self, name: str) -> bool:
        """Whether a value that is not among `variables` is made of zeros, whatever its shape."""
        for origin in self.origins(name)[0]:
            node = self.producers.get(origin)
            if node is None or node.op_type == "Constant":
                values = [self.evaluate(origin, {})]
            elif node.op_type == "ConstantOfShape":
                values = [require("onnx").numpy_helper.to_array(a.t) for a in node.attribute]
            else:
                return False
            if any(value.any() for value in values):
                return False
        return True

    def sample_inputs(self, rng: np.random.Generator) -> Mapping[str, Array]:
        """Random inputs. Each free dimension gets a size of its own, so that mix-ups show."""
        free: dict[str | int, int] = {}
        samples = {}
        for name, value in self.inputs.items():
            tensor = value.type.tensor_type
            shape = [
                dim.dim_value
                if dim.dim_value > 0
                else free.setdefault(dim.dim_param or axis, 5 + len(free))
                for axis, dim in enumerate(tensor.shape.dim)
            ]
            dtype = require("onnx").helper.tensor_dtype_to_np_dtype(tensor.elem_type or 1)
            values = rng.standard_normal(shape) if "float" in dtype.name else np.ones(shape)
            samples[name] = values.astype(dtype)
        return samples


def graph_of(node: Any) -> Any:
    """A graph of one node. Given a bare node, ONNX's evaluator would assume the newest opset."""
    helper = require("onnx").helper
    inputs, outputs = (
        [helper.make_empty_tensor_value_info(name) for name in names if name]
        for names in (node.input, node.output)
    )
    return helper.make_graph([node], node.op_type, inputs, outputs)


def _bodies(node: Any) -> Iterator[Any]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))
