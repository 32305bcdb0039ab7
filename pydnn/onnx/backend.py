"""ONNX's backend interface. Recurrent nodes run on pydnn, all others on ONNX's own reference."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend import base
from onnx.reference import ReferenceEvaluator

from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments, Unimplemented
from pydnn.core.values import unknown
from pydnn.layers.importers.files import blaming
from pydnn.layers.importers.onnx_graph import Graph, graph_of
from pydnn.onnx.operators import OPERATORS


class Prepared(base.BackendRep):
    """A model that is ready to run. It keeps its recurrent weights packed between runs."""

    def __init__(self, graph: Graph) -> None:
        try:
            self._evaluator = ReferenceEvaluator(graph.proto, graph.opsets, new_ops=OPERATORS)
        except NotImplementedError as error:
            raise Unimplemented(str(error).partition("\n")[0][:300]) from error
        self._inputs, self._outputs = list(graph.inputs), self._evaluator.output_names
        self._result = base.namedtupledict("Outputs", self._outputs)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Array, ...]:
        """From a list in the graph's order, or a dict, to a tuple that names index too."""
        if not isinstance(inputs, Iterable):
            raise InvalidArguments(f"inputs: expected {self._inputs}, got {type(inputs).__name__}")
        if not isinstance(inputs, Mapping):
            arrays = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
            if len(arrays) != len(self._inputs):
                raise InvalidArguments(f"inputs: expected {self._inputs}, got {len(arrays)} arrays")
            inputs = dict(zip(self._inputs, arrays, strict=True))
        for name in inputs.keys() - set(self._evaluator.input_names):
            raise unknown("inputs", name, self._evaluator.input_names)
        if missing := [name for name in self._inputs if name not in inputs]:
            raise InvalidArguments(f"inputs: missing {', '.join(missing)}")
        with blaming("the graph cannot run on these inputs"):
            return self._result(*self._evaluator.run(self._outputs, dict(inputs)))


class Backend(base.Backend):
    """Where ONNX's text leaves a recurrent node's meaning open, this follows ONNX Runtime."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device)
        except (InvalidArguments, Unimplemented):
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
        cls._check("model", model, onnx.ModelProto, device)
        with blaming("model: not a valid ONNX model"):
            return Prepared(Graph.of(model))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Array, ...]:
        cls._check("node", node, onnx.NodeProto, device)
        opsets = {"": kwargs.get("opset_version", onnx.defs.onnx_opset_version())}
        with blaming("node: not a valid ONNX node"):
            return Prepared(Graph(graph_of(node), opsets)).run(inputs)

    @classmethod
    def _check(cls, name: str, proto: object, kind: type, device: str) -> None:
        if not isinstance(proto, kind):
            raise InvalidArguments(
                f"{name}: expected a {kind.__name__}, got {type(proto).__name__}"
            )
        if not cls.supports_device(device):
            raise Unimplemented(f"device: expected CPU, got {device!r}")
