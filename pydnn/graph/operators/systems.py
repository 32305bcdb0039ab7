"""Systems of linear equations."""

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments
from pydnn.graph.node import TABLE, Node, Operator, Type, apply, are_equal, require
from pydnn.graph.operators.views import transposed

SINGULAR = "solve: a matrix is singular"


def solve(a: Node, b: Node) -> Node:
    """x with a @ x = b, for each matrix. A singular one is an error."""
    return apply("solve", a, b)


def _solve_type(a: Node, b: Node) -> Type:
    is_right = a.dtype == b.dtype and a.dtype.kind == "f" and b.ndim >= 2
    require(is_right and are_equal(a.shape, (*b.shape[:-1], b.shape[-2])), "solve", a, b)
    return b.type


def _solve(a: Array, b: Array) -> Array:
    try:
        return np.linalg.solve(a, b)
    except np.linalg.LinAlgError:
        raise InvalidArguments(SINGULAR) from None


def _solve_pullback(g: Node, y: Node, a: Node, b: Node) -> list[Node]:
    of_b = solve(transposed(a), g)
    return [-(of_b @ transposed(y)), of_b]


TABLE["solve"] = Operator("product", _solve_type, _solve, _solve_pullback)
