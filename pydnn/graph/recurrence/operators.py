"""Operators that only recurrences have: narrow types, and products as the tile computes them."""

import numpy as np

from pydnn.codegen.dsl import Format, Quantization, Value
from pydnn.core.dtypes import Array, DataType
from pydnn.graph.node import TABLE, Node, Operator, Type, apply, elementwise


def rounded(x: Node, dtype: DataType, *quantization: Node) -> Node:
    """The nearest value that `dtype` holds. 8 bits need a scale, a shift and 1 / scale.

    The gradient passes straight through.
    """
    return x if dtype is DataType.f32 else elementwise("rounded", x, *quantization, dtype=dtype)


def _rounded(x: Array, *quantization: Array, dtype: DataType) -> Array:
    if dtype.is_float:
        return x.astype(dtype.numpy)
    (scale, shift, step), limits = quantization, np.iinfo(dtype.numpy)
    return (np.clip(np.rint(x * scale + shift), limits.min, limits.max) - shift) * step


def _emit_rounded(x: Value, *quantization: Value, dtype: DataType) -> Value:
    return Format.of(dtype).round(x, Quantization(*quantization) if quantization else None)


TABLE["rounded"] = Operator(
    "elementwise",
    lambda x, *quantization, dtype: x.type,
    _rounded,
    lambda g, y, x, *quantization, dtype: [g, *[None] * len(quantization)],
    _emit_rounded,
)


def as_operand(x: Node, format: Format) -> Node:
    """x, copied to where a product can read it, in the format that its tile wants."""
    return apply("operand", x, format=format)


TABLE["operand"] = Operator(
    "elementwise", lambda x, format: x.type, lambda x, format: x, emit=lambda x, format: x
)


def products(lefts: tuple[Node, ...], matrices: tuple[Node, ...]) -> Node:
    """Σ left @ matrix, over segments of one depth. With 8-bit weights, it multiplies the codes."""
    return apply("products", *lefts, *matrices)


def lefts_of(x: Node) -> tuple[Node, ...]:
    return x.inputs[: len(x.inputs) // 2]


def matrices_of(x: Node) -> tuple[Node, ...]:
    return x.inputs[len(x.inputs) // 2 :]


TABLE["products"] = Operator(
    "product",
    lambda *inputs: Type((inputs[0].shape[0], inputs[-1].shape[1]), inputs[0].dtype),
    lambda *inputs: sum(map(np.matmul, inputs, inputs[len(inputs) // 2 :])),
)


def column_sums(matrix: Node) -> Node:
    """Of 8-bit weights that a product uses. Packing leaves them behind the panels."""
    return apply("column_sums", matrix)


TABLE["column_sums"] = Operator(
    "packed", lambda matrix: Type(matrix.shape[1:], matrix.dtype), lambda matrix: matrix.sum(0)
)


def gate_of(sums: Node, gate: int, gates: int) -> Node:
    """One of the products whose sums a buffer holds side by side, in the order of the panels."""
    return apply("gate", sums, gate=gate, gates=gates)


def _gate(sums: Array, gate: int, gates: int) -> Array:
    """For vectors of one lane."""
    return sums[:, gate::gates]


TABLE["gate"] = Operator(
    "packed",
    lambda sums, gate, gates: Type((sums.shape[0], sums.shape[1] // gates), sums.dtype),
    _gate,
)
