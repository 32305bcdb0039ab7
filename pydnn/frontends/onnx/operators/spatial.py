"""Convolutions and pools, on [N, C, …]."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import pydnn.graph as G
from pydnn.core.arithmetic import ceil_div
from pydnn.core.sizes import Dim, equal, largest
from pydnn.frontends.onnx.known import dims, ints
from pydnn.frontends.onnx.model import Operation
from pydnn.frontends.onnx.operators.indexing import element_offsets, flat
from pydnn.frontends.onnx.operators.norms import per_channel
from pydnn.frontends.onnx.operators.products import ACTIVATIONS, activated
from pydnn.frontends.onnx.operators.reductions import first_true
from pydnn.frontends.onnx.table import expect, operator
from pydnn.graph import Node
from pydnn.graph.node import volume, with_axis
from pydnn.graph.operators.reductions import identity
from pydnn.graph.operators.views import moved

Pads = list[tuple[Dim, Dim]]
_AUTO_PADS = ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
WINDOW: dict[str, Any] = dict.fromkeys(("kernel_shape", "strides", "dilations", "pads"))
WINDOW["auto_pad"] = _AUTO_PADS
"""The attributes that `Window` reads."""


class Window(NamedTuple):
    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Pads
    auto_pad: str

    @classmethod
    def of(cls, op: Operation, x: Node, weights: Node | None = None) -> Self:
        rank, get = x.ndim - 2, op.attrs.get
        kernel = get("kernel_shape", ()) if weights is None else tuple(map(int, weights.shape[2:]))
        strides, dilations = get("strides") or (1,) * rank, get("dilations") or (1,) * rank
        pads, auto_pad = get("pads") or (0,) * 2 * rank, get("auto_pad") or "NOTSET"
        is_right = (
            rank > 0
            and (get("kernel_shape") or kernel) == kernel
            and len(kernel) == len(strides) == len(dilations) == len(pads) / 2 == rank
            and min(*kernel, *strides, *dilations) > 0 <= min(pads)
        )
        expect(is_right, f"the kernel {list(kernel)} and its attributes do not fit {x.type}")
        pairs = list(zip(pads[:rank], pads[rank:], strict=True))
        return cls(
            kernel, strides, dilations, pairs if auto_pad == "NOTSET" else [(0, 0)] * rank, auto_pad
        )

    @property
    def spans(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    def halves(self, total: Dim) -> tuple[Dim, Dim]:
        less = total // 2
        return (less, total - less) if self.auto_pad == "SAME_UPPER" else (total - less, less)

    def around(self, x: Node) -> Pads:
        if not self.auto_pad.startswith("SAME"):
            return self.pads
        axes = zip(x.shape[2:], self.strides, self.spans, strict=True)
        return [self.halves(max((n - 1) // s * s + span - n, 0)) for n, s, span in axes]

    def overhang(self, x: Node) -> Pads:
        """What a last window that starts inside x reaches beyond the pads."""
        extra: Pads = []
        for n, stride, span, (before, after) in zip(
            x.shape[2:], self.strides, self.spans, self.around(x), strict=True
        ):
            room = n + before + after - span
            last = min(-(-room // stride), (n + before - 1) // stride)
            extra.append((0, largest(last * stride - room, 0)))
        return extra

    def over(self, x: Node) -> Node:
        """[N, C, windows…, kernel…], for x with its pads."""
        axes = zip(self.spans, self.kernel, self.strides, self.dilations, strict=True)
        for axis, (span, width, *steps) in enumerate(axes, 2):
            if x.shape[axis] >= span:
                x = G.windows(x, axis, width, *steps)
            else:
                x = G.full((*with_axis(x.shape, axis, 0), width), 0, x.dtype)
        return x


def convolved(x: Node, weights: Node, op: Operation) -> Node:
    window, groups = Window.of(op, x, weights), op.attrs.get("group", 1)
    return G.conv(x, weights, window.strides, window.dilations, window.around(x), groups)


@operator("Conv", group=None, **WINDOW)
def conv(x: Node, weights: Node, bias: Node | None = None, *, op: Operation) -> Node:
    y = convolved(x, weights, op)
    return y if bias is None else y + per_channel(bias, y)


@operator("com.microsoft.FusedConv", group=None, activation=ACTIVATIONS, **WINDOW)
def fused_conv(
    x: Node,
    weights: Node,
    bias: Node | None = None,
    addend: Node | None = None,
    *,
    op: Operation,
    activation: str = "",
    activation_params: Sequence[float] = (),
) -> Node:
    y = conv(x, weights, bias, op=op)
    y = y if addend is None else y + G.broadcast(addend, y.shape)
    return activated(y, activation, activation_params)


@operator("ConvTranspose", **WINDOW)
def conv_transpose(
    x: Node,
    weights: Node,
    bias: Node | None = None,
    *,
    op: Operation,
    group: int,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
) -> Node:
    window, rank, pads = Window.of(op, x, weights), x.ndim - 2, []
    extras = output_padding or [0] * rank
    expect(len(extras) == rank and min(extras) >= 0, f"output_padding is {list(extras)}")
    expect(len(output_shape) in (0, rank, x.ndim), f"output_shape is {list(output_shape)}")
    for axis, (n, stride) in enumerate(zip(x.shape[2:], window.strides, strict=True)):
        full = (n - 1) * stride + window.spans[axis] + extras[axis]
        before, after = window.pads[axis]
        if output_shape:
            before = window.halves(max(full - output_shape[axis - rank], 0))[0]
            after = full - output_shape[axis - rank] - before
        elif window.auto_pad.startswith("SAME"):
            before, after = window.halves(max(full - n * stride, 0))
        pads.append((before, after - extras[axis]))
    y = G.conv(x, weights, window.strides, window.dilations, pads, group, is_transposed=True)
    return y if bias is None else y + per_channel(bias, y)


def _overlap_added(x: Node, stride: int, dilation: int) -> Node:
    """[…, windows, taps] as one axis. Blocks of `stride` taps are skewed against each other, by
    reading rows of one length as rows of another, and then summed."""
    *outer, count, taps = x.shape
    rank, blocks = len(outer), ceil_div(taps * dilation, stride)

    def grown(y: Node, axis: int, more: Dim) -> Node:
        return G.pad(y, [(0, more if a == rank + axis else 0) for a in range(y.ndim)])

    x = grown(G.reshape(x, (*x.shape, 1)), 2, dilation - 1)
    x = grown(G.reshape(x, (*outer, count, taps * dilation)), 1, blocks * stride - taps * dilation)
    x = grown(moved(G.reshape(x, (*outer, count, blocks, stride)), -2, -3), 1, blocks)
    length = count + blocks - 1
    x = G.narrow(G.reshape(x, (*outer, blocks * (length + 1), stride)), rank, 0, blocks * length)
    total = G.reduce("sum", G.reshape(x, (*outer, blocks, length * stride)), [rank])
    return G.reshape(total, (*outer, length * stride))


@operator("Col2Im")
def columns_to_image(
    x: Node,
    image_shape: Node,
    block_shape: Node,
    *,
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> Node:
    sizes, kernel = dims(image_shape), ints(block_shape)
    rank, ones = len(sizes), [1] * len(sizes)
    strides, dilations, pads = strides or ones, dilations or ones, pads or [0] * 2 * rank
    is_right = (
        x.ndim == 3 and len(kernel) == len(strides) == len(dilations) == len(pads) / 2 == rank
    )
    is_right = is_right and min(*kernel, *strides, *dilations) > 0 <= min(pads)
    expect(is_right, f"the block {kernel} and its attributes do not fit {x.type}")
    padded = [size + pads[axis] + pads[rank + axis] for axis, size in enumerate(sizes)]
    axes = [*zip(padded, kernel, strides, dilations, strict=True)]
    counts = [(size - (k - 1) * d - 1) // s + 1 for size, k, s, d in axes]
    y = G.reshape(x, (x.shape[0], x.shape[1] // math.prod(kernel), *kernel, *counts))
    for axis, (size, _, stride, dilation) in enumerate(axes):
        y = _overlap_added(moved(moved(y, 2 + rank - axis, -1), 2, -1), stride, dilation)
        y = G.pad(y, [(0, 0)] * (y.ndim - 1) + [(0, largest(size - y.shape[-1], 0))])
        y = G.narrow(y, y.ndim - 1, pads[axis], sizes[axis])
    return y


def _padded(x: Node, pads: Pads, value: float = 0) -> Node:
    return G.pad(x, [(0, 0), (0, 0), *pads], value)


def _joined(a: Pads, b: Pads) -> Pads:
    return [(p + r, q + s) for (p, q), (r, s) in zip(a, b, strict=True)]


def _pooled(name: str, windows: Node, rank: int) -> Node:
    return G.reshape(G.reduce(name, windows, range(rank, windows.ndim)), windows.shape[:rank])


@operator("MaxPool", **WINDOW)
def max_pool(x: Node, *, op: Operation, ceil_mode: int = 0, storage_order: int = 0) -> list[Node]:
    window = Window.of(op, x)
    pads = _joined(window.around(x), window.overhang(x)) if ceil_mode else window.around(x)
    windows = window.over(_padded(x, pads, identity("max", x.dtype)))
    y = _pooled("max", windows, x.ndim)
    if not any(op.outputs[1:]):
        return [y]
    order = [0, 1, *range(2, x.ndim)[:: -1 if storage_order else 1]]
    offsets = G.transpose(G.reshape(G.iota(x.size), (x.shape[a] for a in order)), order)
    rows = (*y.shape, volume(window.kernel))
    offsets = G.reshape(window.over(_padded(offsets, pads, -1)), rows)
    # The padding can tie with the maximum, and has no index.
    values, top = G.reshape(windows, rows), G.reshape(y, (*y.shape, 1))
    is_top = (values.equals(top) | ~values.equals(values)) & (offsets >= 0)
    places = element_offsets(offsets, first_true(is_top, x.ndim), x.ndim)
    return [y, G.reshape(G.gather(flat(offsets), places, 0), y.shape)]


@operator("AveragePool", **WINDOW)
def average_pool(x: Node, *, op: Operation, ceil_mode: int = 0, count_include_pad: int = 0) -> Node:
    window = Window.of(op, x)
    pads = window.around(x)
    extra: Pads = window.overhang(x) if ceil_mode else [(0, 0)] * len(pads)
    total = _pooled("sum", window.over(_padded(x, _joined(pads, extra))), x.ndim)
    uncounted = extra if count_include_pad else _joined(pads, extra)
    if all(equal(width, 0) for pair in uncounted for width in pair):
        return total / int(volume(window.kernel))
    ones = G.full((1, 1, *x.shape[2:]), 1, x.dtype)
    counted = _padded(_padded(ones, pads, int(bool(count_include_pad))), extra)
    return total / _pooled("sum", window.over(counted), x.ndim)


@operator("LpPool", **WINDOW)
def lp_pool(x: Node, *, op: Operation, p: int, ceil_mode: int = 0) -> Node:
    window = Window.of(op, x)
    pads = _joined(window.around(x), window.overhang(x)) if ceil_mode else window.around(x)
    return G.power(_pooled("sum", window.over(_padded(G.power(abs(x), p), pads)), x.ndim), 1 / p)
