"""Weights that a narrower type holds exactly, as in an f16 model, are stored in it.

A product of few rows waits for its weights. With many rows, widening them would cost more.
"""

import numpy as np

from pydnn.codegen.gemm import Int8AsF32, WidenedF16
from pydnn.core.dtypes import Array
from pydnn.core.sizes import example
from pydnn.graph.graph import Graph
from pydnn.graph.node import F32, Node, constant, volume
from pydnn.graph.operators.tiles import panel_product

_MOST_ROWS = 4
_SAMPLE = 256


def narrow_exact_weights(graph: Graph) -> Graph:
    def rule(node: Node) -> Node:
        if node.op != "panel_product":
            return node
        a, panels = node.inputs
        rows = volume(n for n, m in zip(a.shape, panels.shape[:-3], strict=False) if m == 1)
        if (panels.op, panels.dtype) != ("constant", F32) or example(rows) > _MOST_ROWS:
            return node
        weights = panels.attrs["value"].array
        for format in Int8AsF32(), WidenedF16():
            dtype = format.weights.numpy
            if _fits(weights.reshape(-1)[:_SAMPLE], dtype) and _fits(weights, dtype):
                return panel_product(a, constant(weights, dtype), node.shape[-1], format)
        return node

    return graph.rewritten(rule)


def _fits(weights: Array, dtype: np.dtype[np.generic]) -> bool:
    with np.errstate(all="ignore"):
        return np.array_equal(weights.astype(dtype), weights)
