"""A feed-forward problem as an ONNX model, for the peers that run those.

All but the activations are constants, so a peer packs its weights once and fuses what it can.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from benchdnn.driver import UNSUPPORTED, Entry, Skip
from benchdnn.peers import libraries
from pydnn.core.dtypes import Array

if TYPE_CHECKING:
    from benchdnn.drivers._operator import Operator

_OPSET, _IR_VERSION = 19, 9
_LAYOUT_NOTE = (
    "it takes and gives channel-first tensors, so its time includes its own reorders, while "
    "pydnn is channel-last; the tag abx makes pydnn do the same"
)


class Graph:
    def __init__(self) -> None:
        import onnx

        self._onnx = onnx
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def node(self, operator: str, *inputs: str | Array, **attributes: object) -> str:
        """Add a node, and name its output. An array among the inputs becomes a constant."""
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        output = f"node_{len(self._nodes)}"
        make_node: Any = self._onnx.helper.make_node
        self._nodes.append(make_node(operator, names, [output], **attributes))
        return output

    def model(self, feed: dict[str, Array], output: str, dims: Sequence[int]) -> bytes:
        helper, f32 = self._onnx.helper, self._onnx.TensorProto.FLOAT
        inputs = [helper.make_tensor_value_info(name, f32, x.shape) for name, x in feed.items()]
        outputs = [helper.make_tensor_value_info(output, f32, dims)]
        graph = helper.make_graph(self._nodes, "benchdnn", inputs, outputs, self._constants)
        opsets = [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
        return model.SerializeToString()

    def _constant(self, array: Array) -> str:
        name = f"constant_{len(self._constants)}"
        self._constants.append(self._onnx.numpy_helper.from_array(array, name))
        return name


def _entry(load: Callable[..., Entry], problem: "Operator[Any]", threads: int) -> Entry:
    pd, inputs, graph = problem.pd("ref"), problem.inputs(), Graph()
    if any(pd.md(name).dtype != "f32" for name in (*pd.inputs, "dst")):
        raise Skip(UNSUPPORTED, "the peers run f32 problems only")
    feed = {name: x for name, x in inputs.items() if name.startswith(("src", "residual"))}
    output = problem.graph(graph, **(inputs | {name: name for name in feed}))
    if "residual" in feed:
        output = graph.node("Add", output, "residual")
    if "relu" in problem.post_ops:
        output = graph.node("Relu", output)
    model = graph.model(feed, output, pd.md("dst").dims)
    entry = load(model, feed, threads, lambda outputs: {"dst": np.asarray(outputs[0])})
    is_same = all(pd.md(name).is_dense for name in (*feed, "dst"))
    return entry._replace(note="" if is_same else _LAYOUT_NOTE)


PEERS = {
    "onnxruntime": functools.partial(_entry, libraries.onnxruntime_entry),
    "openvino": functools.partial(_entry, libraries.openvino_entry),
}
