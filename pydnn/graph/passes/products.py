"""Every product becomes one that the GEMM tile can run, or a plain sum of multiplications.

A convolution is a product of *windows* of its channel-last input, which are a view: nothing is
unfolded. Packing the weights into panels is a pad and a transpose, so for constants it is folded.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from pydnn.codegen.gemm import PANEL
from pydnn.core.arithmetic import ceil_div
from pydnn.core.attr import FpMath
from pydnn.core.dtypes import Array, DataType
from pydnn.core.sizes import Dim
from pydnn.graph.graph import Graph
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
    with_axis,
)
from pydnn.graph.operators.elementwise import cast
from pydnn.graph.operators.moves import Widths, pad
from pydnn.graph.operators.reductions import reduce
from pydnn.graph.operators.views import narrow, transpose, transposed, windows
from pydnn.graph.passes.constants import is_constant
from pydnn.graph.passes.slices import sliced

_NARROW = {FpMath.f16: DataType.f16, FpMath.tf32: DataType.f16, FpMath.bf16: DataType.bf16}
_NARROW[FpMath.any] = DataType.bf16


def contiguous(x: Node) -> Node:
    """x, with neighbours along its last axis side by side in memory."""
    return apply("contiguous", x)


TABLE["contiguous"] = Operator("move", lambda x: x.type, lambda x: x)


def panel_product(a: Node, panels: Node, columns: Dim) -> Node:
    """[rows…, terms…] by [rows… or 1…, panel, all terms, a panel's columns] gives [rows…, columns].

    bf16 panels interleave their two vectors, as the tile wants them.
    """
    return apply("panel_product", a, panels, columns=columns)


def _panel_product_type(a: Node, panels: Node, columns: Dim) -> Type:
    *matrices, count, depth, width = panels.shape
    rows, terms = a.shape[: len(matrices)], a.shape[len(matrices) :]
    is_right = a.dtype == F32 and are_equal(
        (count, depth), (ceil_div(columns, width), volume(terms))
    )
    is_right = is_right and all(
        m == 1 or are_equal((m,), (n,)) for m, n in zip(matrices, rows, strict=True)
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


def products_on_panels(graph: Graph, lanes: int, fpmath: FpMath = FpMath.strict) -> Graph:
    """`fpmath` narrows constant weights. Sums stay f32."""
    product = _Product(lanes, _NARROW.get(fpmath))
    new: dict[Node, Node] = {}
    labels: dict[Node, str] = {}
    for node in graph.nodes:
        inputs = [new[x] for x in node.inputs]
        if node.op == "matmul":
            new[node] = product.matmul(*inputs)
        elif node.op == "conv":
            new[node] = product.conv(*inputs, **node.attrs)
        elif node.op == "conv_transpose":
            new[node] = product.conv_transpose(*inputs, **node.attrs)
        else:
            new[node] = node.on(*inputs)
        if label := graph.labels.get(node):
            computed = new[node]
            while computed.kind == "view" and node.kind != "view":
                computed = computed.inputs[0]
            labels[computed] = label
    return Graph(graph.inputs, tuple(new[y] for y in graph.outputs), labels)


def windows_of(
    x: Node, kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> Node:
    """From [N, places…, C] to [N, windows…, C, taps…]."""
    for axis, steps in enumerate(zip(kernel, strides, dilations, strict=True), 1):
        x = windows(x, axis, *steps)
    return x


def by_group(seen: Node, groups: int) -> Node:
    """From [N, windows…, C, taps…] to [N, windows…, group, taps…, C / groups]."""
    rank = seen.ndim // 2
    channels = seen.shape[rank] // groups
    split = reshape(seen, (*seen.shape[:rank], groups, channels, *seen.shape[rank + 1 :]))
    return transpose(split, (*range(rank + 1), *range(rank + 2, split.ndim), rank + 1))


def channel_last(x: Node) -> Node:
    return transpose(x, (0, *range(2, x.ndim), 1))


def channel_first(x: Node) -> Node:
    return transpose(x, (0, x.ndim - 1, *range(1, x.ndim - 1)))


class _Product:
    def __init__(self, lanes: int, narrow: DataType | None) -> None:
        self._lanes, self._narrow = lanes, narrow

    def matmul(self, a: Node, b: Node) -> Node:
        b = b.inputs[0] if b.op == "broadcast" and b.inputs[0].shape[-2:] == b.shape[-2:] else b
        matrices = reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
        rows = volume(n for n, m in zip(a.shape[:-1], matrices.shape, strict=False) if m == 1)
        if not self._takes_panels(a, b, rows):
            return self._summed(a, matrices)
        return self._on_panels(contiguous(a), matrices)

    def conv(
        self,
        x: Node,
        w: Node,
        strides: Sequence[int],
        dilations: Sequence[int],
        pads: Widths,
        groups: int,
    ) -> Node:
        strides, dilations, widths = [*strides], [*dilations], [*pads]
        for n, axis in enumerate(range(2, x.ndim)):
            x, w, dilations[n], widths[n] = _trimmed(x, w, axis, strides[n], dilations[n], pads[n])
        units, channels, kernel = w.shape[0] // groups, w.shape[1], [*map(int, w.shape[2:])]
        image, rank = pad(channel_last(x), [(0, 0), *widths, (0, 0)]), x.ndim - 1
        filters = reshape(w, (groups, units, channels, volume(kernel)))
        filters = reshape(
            transpose(filters, (0, 3, 2, 1)), (*[1] * rank, groups, volume(w.shape[1:]), units)
        )
        is_tiled = self._takes_panels(x, filters, 2) and (channels > 1 or groups == 1)
        seen = windows_of(contiguous(image) if is_tiled else image, kernel, strides, dilations)
        y = (self._on_panels if is_tiled else self._summed)(by_group(seen, groups), filters)
        return channel_first(reshape(y, (*y.shape[:rank], w.shape[0])))

    def conv_transpose(
        self,
        x: Node,
        w: Node,
        strides: Sequence[int],
        dilations: Sequence[int],
        pads: Widths,
        groups: int,
    ) -> Node:
        """With stride s, each of s phases of the result is a plain convolution by every s-th tap.
        All phases go side by side, as more channels."""
        rank, units, dilations = x.ndim - 2, w.shape[1], [*dilations]
        w = reshape(w, (groups, w.shape[0] // groups, *w.shape[1:]))
        widths, cuts = [], []
        for n, (stride, (before, after)) in enumerate(zip(strides, pads, strict=True)):
            axis, size = 3 + 2 * n, x.shape[2 + n]
            count = (size - 1) * stride + (w.shape[axis] - 1) * dilations[n] + 1 - before - after
            if stride > 1:
                w, dilations[n] = _dilated(w, axis, dilations[n]), 1
            taps = ceil_div(int(w.shape[axis]), stride)
            w = _padded(w, axis, 0, taps * stride - w.shape[axis])
            w = reshape(w, (*w.shape[:axis], taps, stride, *w.shape[axis + 1 :]))
            w = narrow(w, axis, taps - 1, taps, -1)
            # The result's places from `before` on lie in the turns from `first` up to `stop`.
            first, stop = before // stride, ceil_div(before + count, stride)
            widths.append(((taps - 1) * dilations[n] - first, stop - size))
            cuts.append((before - first * stride, count))
        w = transpose(w, (0, *range(4, w.ndim, 2), 2, 1, *range(3, w.ndim, 2)))
        w = reshape(w, (groups * volume(strides) * units, *w.shape[-rank - 1 :]))
        y = channel_last(self.conv(x, w, [1] * rank, dilations, tuple(widths), groups))
        places = y.shape[1:-1]
        y = reshape(y, (*y.shape[:-1], groups, *strides, units))
        pairs = itertools.chain(*((1 + n, rank + 2 + n) for n in range(rank)))
        y = transpose(y, (0, *pairs, rank + 1, y.ndim - 1))
        sizes = (n * stride for n, stride in zip(places, strides, strict=True))
        y = reshape(y, (y.shape[0], *sizes, groups * units))
        for axis, cut in enumerate(cuts, 1):
            y = narrow(y, axis, *cut)
        return channel_first(y)

    def _takes_panels(self, a: Node, b: Node, rows: Dim) -> bool:
        """One column would waste the tile, and one row would not repay packing."""
        is_worth_it = b.shape[-1] != 1 and (rows != 1 or is_constant(b))
        return a.dtype == F32 and is_worth_it and 0 not in (*a.shape, *b.shape)

    def _summed(self, a: Node, b: Node) -> Node:
        """For a as in `panel_product`, and b as [rows… or 1…, all terms, columns]."""
        rank, columns = b.ndim - 2, b.shape[-1]
        b = reshape(b, (*b.shape[:rank], *a.shape[rank:], columns))
        total = reduce("sum", reshape(a, (*a.shape, 1)) * b, range(rank, a.ndim))
        return reshape(total, (*a.shape[:rank], columns))

    def _on_panels(self, a: Node, b: Node) -> Node:
        *leading, columns = b.shape
        width = PANEL * self._lanes
        count = ceil_div(columns, width)
        padded = _padded(b, b.ndim - 1, 0, count * width - columns)
        panels = reshape(padded, (*leading, count, width))
        panels = transpose(panels, (*range(b.ndim - 2), b.ndim - 1, b.ndim - 2, b.ndim))
        if self._narrow and is_constant(b):
            if self._narrow is DataType.bf16:
                halves = reshape(panels, (*panels.shape[:-1], PANEL, self._lanes))
                panels = reshape(transposed(halves), panels.shape)
            panels = cast(panels, self._narrow.numpy)
        return panel_product(a, panels, columns)


def _padded(x: Node, axis: int, before: Dim, after: Dim) -> Node:
    return pad(x, [(before, after) if a == axis else (0, 0) for a in range(x.ndim)])


def _dilated(w: Node, axis: int, dilation: int) -> Node:
    """With zeros between its taps."""
    taps = w.shape[axis]
    apart = reshape(w, (*w.shape[: axis + 1], 1, *w.shape[axis + 1 :]))
    spread = reshape(
        _padded(apart, axis + 1, 0, dilation - 1), with_axis(w.shape, axis, taps * dilation)
    )
    return narrow(spread, axis, 0, (taps - 1) * dilation + 1)


def _trimmed(
    x: Node, w: Node, axis: int, stride: int, dilation: int, pads: tuple[Dim, Dim]
) -> tuple[Node, Node, int, tuple[Dim, Dim]]:
    """Without the taps that see only padding, and the places that no tap sees. Padding that is
    negative cuts x."""
    (before, after), size, taps = pads, x.shape[axis], int(w.shape[axis])
    if all(isinstance(number, int) for number in (size, before, after)):
        last = int(size + before + after - (taps - 1) * dilation - 1) // stride * stride
        useful = [t for t in range(taps) if -last <= t * dilation - before < size] or [0]
        w, taps = narrow(w, axis, useful[0], len(useful)), len(useful)
        before -= useful[0] * dilation
        after = last + (taps - 1) * dilation + 1 - before - size
        if last == 0 and before <= 0 and after <= 0:
            return sliced(x, axis, -before, taps, dilation), w, 1, (0, 0)
    if before < 0 or after < 0:
        if size + min(before, 0) + min(after, 0) < 0:
            x = _padded(x, axis, max(before, 0), max(after, 0))
            before, after = min(before, 0), min(after, 0)
        x = sliced(x, axis, -min(before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
    return x, w, dilation, (max(before, 0), max(after, 0))
