"""Every product becomes one on panels, which the GEMM tile runs, or a plain sum."""

import functools
from collections.abc import Callable, Sequence

from pydnn.codegen.gemm import Int8AsF32, WeightFormat, weight_format
from pydnn.codegen.machine import Geometry
from pydnn.core.attr import FpMath
from pydnn.core.dtypes import DataType
from pydnn.core.sizes import Dim
from pydnn.graph.graph import Graph
from pydnn.graph.node import F32, S32, Node, reshape, volume
from pydnn.graph.operators.moves import Widths, pad
from pydnn.graph.operators.reductions import reduce
from pydnn.graph.operators.tiles import contiguous, panel_product
from pydnn.graph.operators.views import narrow, without_repeated_matrices
from pydnn.graph.passes.constants import is_constant
from pydnn.graph.passes.slices import sliced
from pydnn.lower.nests.passes.integers import IntegerOperand, integer_operand, is_coded
from pydnn.lower.nests.passes.panels import (
    channel_first,
    channel_last,
    filters_for_patches,
    narrowed,
    packed,
    padded,
    patches,
    summed,
    with_groups_side_by_side,
)
from pydnn.lower.nests.passes.phases import by_phases


def products_on_panels(graph: Graph, geometry: Geometry, fpmath: FpMath = FpMath.strict) -> Graph:
    """`fpmath` narrows constant weights. Sums stay f32."""
    product = _PanelRules(geometry, weight_format(fpmath.matrices, DataType.f32, geometry))
    rules: dict[str, Callable[..., Node]] = {
        "matmul": product.matmul,
        "conv": product.conv,
        "conv_transpose": functools.partial(by_phases, product.conv),
    }
    return graph.rewritten(lambda x: rules[x.op](*x.inputs, **x.attrs) if x.op in rules else x)


class _PanelRules:
    def __init__(self, geometry: Geometry, format: WeightFormat) -> None:
        self._geometry, self._format = geometry, format

    def matmul(self, a: Node, b: Node) -> Node:
        b = without_repeated_matrices(b)
        rows = volume(n for n, m in zip(a.shape[:-1], (*b.shape[:-2], 1), strict=True) if m == 1)
        if integers := self._integers(a, b) if b.shape[-1] != 1 else None:
            spare = -a.shape[-1] % integers.format.group
            a = padded(integers.narrowed(a), a.ndim - 1, 0, spare)
            b = padded(b, b.ndim - 2, 0, spare)
        matrices = reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
        if not (integers or self._takes_panels(a, b, rows)):
            return summed(a, matrices, a.ndim - 1)
        return self._on_panels(contiguous(a), matrices, a.ndim - 1, integers)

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
        integers = self._integers(x, w)
        spare = -w.shape[1] % integers.format.group if integers else 0
        if spare and groups > 1:
            integers, spare = None, 0
        for n, axis in enumerate(range(2, x.ndim)):
            x, w, dilations[n], widths[n] = _trimmed(x, w, axis, strides[n], dilations[n], pads[n])
        image = pad(channel_last(x), [(0, 0), *widths, (0, 0)])
        if integers:
            image, w = (
                padded(integers.narrowed(image), x.ndim - 1, 0, spare),
                padded(w, 1, 0, spare),
            )
        filters, kernel = filters_for_patches(w, groups), [*map(int, w.shape[2:])]
        is_tiled = integers or (
            self._takes_panels(x, filters, 2) and (w.shape[1] > 1 or groups == 1)
        )
        if not is_tiled and not is_constant(w) and groups > filters.shape[-1]:
            filters = with_groups_side_by_side(filters, x.ndim - 1)
        seen = patches(contiguous(image) if is_tiled else image, kernel, strides, dilations, groups)
        y = (
            self._on_panels(seen, filters, x.ndim, integers)
            if is_tiled
            else summed(seen, filters, x.ndim)
        )
        return channel_first(reshape(y, (*y.shape[:-2], w.shape[0])))

    def _integers(self, a: Node, b: Node) -> IntegerOperand | None:
        is_fit = a.dtype == S32 and is_coded(b) and 0 not in (*a.shape, *b.shape)
        return integer_operand(a, self._geometry) if is_fit else None

    def _takes_panels(self, a: Node, b: Node, rows: Dim) -> bool:
        """One column would waste the tile, and one row would not repay packing."""
        is_worth_it = b.shape[-1] != 1 and (rows != 1 or is_constant(b))
        return a.dtype == F32 and is_worth_it and 0 not in (*a.shape, *b.shape)

    def _on_panels(self, a: Node, b: Node, rank: int, integers: IntegerOperand | None) -> Node:
        if integers:
            format = integers.format
        else:
            format = (
                Int8AsF32() if is_coded(b) else self._format if is_constant(b) else WeightFormat()
            )
        panels = packed(b, rank, self._geometry.lanes)
        panels = panels if format == WeightFormat() else narrowed(panels, format)
        y = panel_product(a, panels, b.shape[-1], format)
        if integers is None or integers.shift is None:
            return y
        totals = reshape(reduce("sum", b, range(rank, b.ndim - 1)), (*b.shape[:rank], b.shape[-1]))
        return y - integers.shift * totals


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
            x = padded(x, axis, max(before, 0), max(after, 0))
            before, after = min(before, 0), min(after, 0)
        x = sliced(x, axis, -min(before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
    return x, w, dilation, (max(before, 0), max(after, 0))
