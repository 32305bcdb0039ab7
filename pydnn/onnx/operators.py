"""RNN, GRU and LSTM as operators for ONNX's evaluator, on top of `pydnn.layers`."""

from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun

from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments
from pydnn.core.memory import as_array
from pydnn.layers.importers.common import shaped
from pydnn.layers.importers.onnx_node import INPUTS, WEIGHTS, RecurrentNode
from pydnn.layers.layer import Layer


class _Recurrent(OpRun):
    op_domain = ""

    def __init__(self, onnx_node: Any, run_params: dict[str, Any]) -> None:
        self._node = RecurrentNode(onnx_node)
        self._last: tuple[list[object], Layer] | None = None
        super().__init__(onnx_node, run_params)

    def _run(self, *inputs: Any, **attributes: Any) -> tuple[Array, ...]:
        node = self._node
        given = {
            role: as_array(role, value)
            for role, value in zip(INPUTS, inputs, strict=False)
            if role in node.inputs
        }
        X, lengths = given["X"], given.get("sequence_lens")
        for role, array in given.items():
            if role != "sequence_lens" and array.dtype != X.dtype:
                raise InvalidArguments(f"{role}: expected X's type {X.dtype}, got {array.dtype}")
        if X.ndim != 3:
            raise InvalidArguments(f"X: expected 3 axes, got shape {X.shape}")
        layer, x = self._layer({k: given[k] for k in WEIGHTS if k in given}), node.swapped(X)

        state, count = list(layer.initial_state(x.shape[1])), len(node.states)
        for index, role in enumerate(node.states):
            if role in given:
                shape = node.swapped(np.stack(state[index::count])).shape
                start = node.swapped(shaped(role, given[role], *shape))
                state[index::count] = start.astype(state[index].dtype)
        y, final = layer.run(x, state, lengths)

        outputs = [node.as_Y(y)]
        for index in range(count):
            last = np.stack(final[index::count])
            if lengths is not None:
                last[:, lengths == 0] = 0  # ONNX Runtime's choice; a layer keeps the state
            outputs.append(node.swapped(last))
        return tuple(np.ascontiguousarray(array, X.dtype) for array in outputs)

    def run(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        # The evaluator files an unnamed output under "", where it also looks up absent inputs.
        results = zip(self.onnx_node.output, self._run(*args), strict=False)
        return tuple(array if name else None for name, array in results)

    def _layer(self, weights: dict[str, Array]) -> Layer:
        """Weights may be inputs, so they are packed again whenever their values have changed."""
        key: list[object] = [(a.shape, a.dtype, a.tobytes()) for a in weights.values()]
        if not (last := self._last) or last[0] != key:
            last = self._last = key, self._node.layer(weights)
        return last[1]


# The evaluator knows an operator by the name of its class.
OPERATORS: list[type[OpRun]] = [type(name, (_Recurrent,), {}) for name in ("RNN", "GRU", "LSTM")]
