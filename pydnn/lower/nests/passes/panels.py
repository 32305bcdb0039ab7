"""The functions that bring the operands of a product into the form that the GEMM tile runs.

A convolution is a product of *windows* of its channel-last input, which are a view: nothing is
unfolded. Packing weights into panels is a pad and a transpose, so for constants it is folded.
"""

from collections.abc import Sequence

from pydnn.codegen.gemm import PANEL, WeightFormat
from pydnn.core.arithmetic import ceil_div
from pydnn.core.sizes import Dim
from pydnn.graph.node import Node, reshape, volume
from pydnn.graph.operators.elementwise import cast
from pydnn.graph.operators.moves import concat, pad
from pydnn.graph.operators.reductions import reduce
from pydnn.graph.operators.tiles import contiguous
from pydnn.graph.operators.views import narrow, transpose, windows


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


def narrowed(panels: Node, format: WeightFormat) -> Node:
    """Plain panels, in a format. Their depth is a multiple of its group."""
    rank, (*outer, depth, width) = panels.ndim - 1, panels.shape
    rows = reshape(panels, (*outer, depth // format.group, format.group, PANEL, width // PANEL))
    rows = transpose(rows, (*range(rank), *format.row_axes((rank, rank + 1, rank + 2))))
    return cast(reshape(rows, panels.shape), format.weights.numpy)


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


def with_groups_side_by_side(filters: Node, axis: int) -> Node:
    """The same, laid out so that a vector can run along the groups."""
    order = [*range(axis), *range(axis + 1, filters.ndim), axis]
    return transpose(contiguous(transpose(filters, order)), map(order.index, range(filters.ndim)))


def channel_last(x: Node) -> Node:
    return transpose(x, (0, *range(2, x.ndim), 1))


def channel_first(x: Node) -> Node:
    return transpose(x, (0, x.ndim - 1, *range(1, x.ndim - 1)))
