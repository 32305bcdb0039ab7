"""What a model means: its graphs, evaluated in NumPy. Generated code is checked against this."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import pydnn.graph as G
from pydnn.core.sizes import guarding
from pydnn.graph.onnx import load
from pydnn.graph.onnx.parser import Source
from pydnn.onnx.compiled import Call
from pydnn.onnx.program import Tools
from pydnn.onnx.runnable import Runnable
from pydnn.onnx.session import refuse_what_is_lacked


class _Evaluator:
    """Stands in for the lowering's engine."""

    def __init__(self, build: Callable[[Hashable], G.Graph]) -> None:
        self._build = build

    def runner(self, sizes: Mapping[str, int], key: Hashable) -> Call:
        with guarding(sizes):
            graph = self._build(key)
        return lambda inputs: [y.copy() for y in G.evaluate(graph, inputs, sizes)]


def meaning(source: Source) -> Callable[[Mapping[str, Any]], list[Any]]:
    """The model, as a function from its inputs by name to all its outputs."""
    refuse_what_is_lacked(model := load(source))
    return Runnable(model, Tools(_Evaluator), is_strict=True).run  # type: ignore[arg-type]
