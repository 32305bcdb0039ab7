"""Nodes without inputs."""

from typing import NoReturn

import numpy as np

from pydnn.core.sizes import Dim
from pydnn.graph.node import S64, TABLE, Node, Operator, Type, apply, constant, require


def size_value(size: Dim) -> Node:
    """A size as an s64 scalar."""
    return constant(size, S64) if isinstance(size, int) else apply("size", size=size)


def iota(count: Dim) -> Node:
    """0, 1, … as s64."""
    return apply("iota", count=count)


def _iota_type(count: Dim) -> Type:
    require(count >= 0, "iota", count=count)
    return Type((count,), S64)


def _unbound(name: str, type: Type) -> NoReturn:
    raise AssertionError(f"{name} is not among the graph's inputs")


TABLE["parameter"] = Operator("leaf", lambda name, type: type, _unbound)
TABLE["constant"] = Operator(
    "leaf", lambda value: Type(value.array.shape, value.array.dtype), lambda value: value.array
)
TABLE["size"] = Operator("leaf", lambda size: Type((), S64), lambda size: size)
TABLE["iota"] = Operator("leaf", _iota_type, lambda count: np.arange(count))
