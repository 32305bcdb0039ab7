"""Operators that only lowering brings in: narrow types, and products as the tile computes them."""

import numpy as np

from pydnn.codegen.dsl import Format, Quantization, Value
from pydnn.codegen.gemm import PANEL, WeightFormat
from pydnn.core.arithmetic import ceil_div
from pydnn.core.dtypes import Array, DataType
from pydnn.core.sizes import Dim
from pydnn.graph.node import (
    F32,
    S32,
    TABLE,
    Node,
    Operator,
    Type,
    apply,
    are_equal,
    elementwise,
    require,
    volume,
)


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


def contiguous(x: Node) -> Node:
    """x, with neighbours along its last axis side by side in memory."""
    return apply("contiguous", x)


TABLE["contiguous"] = Operator("move", lambda x: x.type, lambda x: x)


def panel_product(a: Node, panels: Node, columns: Dim, format: WeightFormat) -> Node:
    """[rows…, terms…] by [rows or 1…, panel, all terms, its columns] gives [rows…, columns].

    The last two axes of the panels are in the order of the format.
    """
    return apply("panel_product", a, panels, columns=columns, format=format)


def _panel_product_type(a: Node, panels: Node, columns: Dim, format: WeightFormat) -> Type:
    *matrices, count, depth, width = panels.shape
    rows, terms = a.shape[: len(matrices)], a.shape[len(matrices) :]
    is_right = (
        (a.dtype.itemsize * format.group, panels.dtype) == (F32.itemsize, format.weights.numpy)
        and terms[-1] % format.group == 0
        and are_equal((count, depth), (ceil_div(columns, width), volume(terms)))
        and all(m == 1 or are_equal((m,), (n,)) for m, n in zip(matrices, rows, strict=True))
    )
    require(is_right, "panel_product", a, panels, columns=columns)
    return Type((*rows, columns), F32 if format.sums.is_float else S32)


def _panel_product(a: Array, panels: Array, columns: int, format: WeightFormat) -> Array:
    *matrices, count, depth, width = panels.shape
    rows = panels.reshape(-1, *format.row_axes((format.group, PANEL, width // PANEL)))
    panels = rows.transpose(0, *np.argsort(format.row_axes((1, 2, 3))) + 1).reshape(panels.shape)
    wide = F32 if format.sums.is_float else S32
    b = panels.astype(wide).swapaxes(-3, -2).reshape(*matrices, depth, count * width)
    return (a.astype(wide).reshape(*a.shape[: len(matrices)], 1, depth) @ b)[..., 0, :columns]


TABLE["panel_product"] = Operator("product", _panel_product_type, _panel_product)
