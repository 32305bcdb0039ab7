"""The steps that the engine takes. Others run as a sweep."""

from pydnn.graph.node import F32, Node
from pydnn.graph.operators.control import ROWS, Step
from pydnn.graph.operators.reductions import COMBINE


def takes(step: Step) -> bool:
    """Its states and results are f32, and its only products are those of rows by weights."""
    are_reals = all(x.dtype == F32 for x in (*step.weights, *step.next_states, *step.outputs))
    return are_reals and all(map(_is_known, step.graph.nodes))


def _is_known(x: Node) -> bool:
    if (x.dtype.kind == "f" and x.dtype != F32) or x.op in ("checked", "windows"):
        return False
    if x.op == "matmul":
        return x.ndim == 2 and x.shape[0] == ROWS and ROWS not in x.inputs[1].shape
    is_simple = x.kind in ("elementwise", "view") or x.op in ("parameter", "constant", "concat")
    return (is_simple or x.op in COMBINE) and all(isinstance(n, int) or n == ROWS for n in x.shape)
