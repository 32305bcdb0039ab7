"""The product that the GEMM tile runs, and the functions that bring its operands into form.

A convolution is a product of *windows* of its channel-last input, which are a view: nothing is
unfolded. Packing weights into panels is a pad and a transpose, so for constants it is folded.
"""

from collections.abc import Sequence

import numpy as np

from pydnn.codegen.gemm import PANEL
from pydnn.core.arithmetic import ceil_div
from pydnn.core.dtypes import Array, DataType
from pydnn.core.sizes import Dim
from pydnn.graph.node import (
    F32,
    TABLE,
    Node,
    Operator,
    Type,
    apply,
    are_equal,
    require,
    reshape,
    volume,
)
from pydnn.graph.operators.elementwise import cast
from pydnn.graph.operators.moves import concat, pad
from pydnn.graph.operators.reductions import reduce
from pydnn.graph.operators.views import narrow, transpose, transposed, windows


def contiguous(x: Node) -> Node:
    """x, with neighbours along its last axis side by side in memory."""
    return apply("contiguous", x)


TABLE["contiguous"] = Operator("move", lambda x: x.type, lambda x: x)


def panel_product(a: Node, panels: Node, columns: Dim) -> Node:
    """[rows…, terms…] by [rows or 1…, panel, all terms, its columns] gives [rows…, columns]."""
    return apply("panel_product", a, panels, columns=columns)


def _panel_product_type(a: Node, panels: Node, columns: Dim) -> Type:
    *matrices, count, depth, width = panels.shape
    rows, terms = a.shape[: len(matrices)], a.shape[len(matrices) :]
    is_right = (
        a.dtype == F32
        and are_equal((count, depth), (ceil_div(columns, width), volume(terms)))
        and all(m == 1 or are_equal((m,), (n,)) for m, n in zip(matrices, rows, strict=True))
    )
    require(is_right, "panel_product", a, panels, columns=columns)
    return Type((*rows, columns), F32)


def _panel_product(a: Array, panels: Array, columns: int) -> Array:
    *matrices, count, depth, width = panels.shape
    if panels.dtype.name == "bfloat16":
        panels = np.concatenate([panels[..., 0::2], panels[..., 1::2]], -1)
    b = panels.astype(F32).swapaxes(-3, -2).reshape(*matrices, depth, count * width)
    return (a.reshape(*a.shape[: len(matrices)], 1, depth) @ b)[..., 0, :columns]


TABLE["panel_product"] = Operator("product", _panel_product_type, _panel_product)


def packed(b: Node, rank: int, lanes: int) -> Node:
    """The panels of [rows or 1…, terms…, columns], which has `rank` axes before its terms."""
    width, axis, columns = PANEL * lanes, b.ndim - 1, b.shape[-1]
    count = ceil_div(columns, width)
    # Only the last panel is padded, where it is known which that is.
    whole = columns // width * width if isinstance(columns, int) else 0
    last = padded(narrow(b, axis, whole, columns - whole), axis, 0, count * width - columns)
    parts = [
        reshape(part, (*b.shape[:-1], part.shape[-1] // width, width))
        for part in (narrow(b, axis, 0, whole), last)
    ]
    order = *range(rank), axis, *range(rank, axis), axis + 1
    panels = concat([transpose(part, order) for part in parts], rank)
    return reshape(panels, (*b.shape[:rank], count, volume(b.shape[rank:-1]), width))


def narrowed(panels: Node, dtype: DataType) -> Node:
    """The tile wants the two vectors of a bf16 panel interleaved."""
    if dtype is DataType.bf16:
        vectors = reshape(panels, (*panels.shape[:-1], PANEL, panels.shape[-1] // PANEL))
        panels = reshape(transposed(vectors), panels.shape)
    return cast(panels, dtype.numpy)


def summed(a: Node, b: Node, rank: int) -> Node:
    """The product without the tile, for b as `packed` takes it."""
    total = reduce("sum", reshape(a, (*a.shape, 1)) * b, range(rank, a.ndim))
    return reshape(total, (*a.shape[:rank], b.shape[-1]))


def padded(x: Node, axis: int, before: Dim, after: Dim) -> Node:
    return pad(x, [(before, after) if a == axis else (0, 0) for a in range(x.ndim)])


def patches(
    image: Node,
    kernel: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    groups: int,
) -> Node:
    """From [N, places…, C] to [N, windows…, group, taps…, C / groups]."""
    rank = image.ndim - 1
    x = reshape(image, (*image.shape[:rank], groups, image.shape[rank] // groups))
    for axis, steps in enumerate(zip(kernel, strides, dilations, strict=True), 1):
        x = windows(x, axis, *steps)
    return transpose(x, (*range(rank + 1), *range(rank + 2, x.ndim), rank + 1))


def filters_for_patches(w: Node, groups: int) -> Node:
    """From [M, C / groups, taps…] to [1, 1…, group, taps…, C / groups, M / groups]."""
    by_group = reshape(w, (groups, w.shape[0] // groups, *w.shape[1:]))
    filters = transpose(by_group, (0, *range(3, by_group.ndim), 2, 1))
    return reshape(filters, (*[1] * (w.ndim - 1), *filters.shape))


def channel_last(x: Node) -> Node:
    return transpose(x, (0, *range(2, x.ndim), 1))


def channel_first(x: Node) -> Node:
    return transpose(x, (0, x.ndim - 1, *range(1, x.ndim - 1)))
