"""Matrix products and convolutions. Inputs and result have one type."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.core.sizes import Dim, equal
from pydnn.graph.node import TABLE, Node, Operator, Type, apply, are_equal, require, reshape
from pydnn.graph.operators.moves import Widths
from pydnn.graph.operators.views import narrow, transpose, transposed

Steps = tuple[int, ...]


def _matmul_type(a: Node, b: Node) -> Type:
    is_right = (
        a.dtype == b.dtype
        and a.dtype.kind in "fiu"
        and a.ndim == b.ndim >= 2
        and are_equal(a.shape[:-2], b.shape[:-2])
        and equal(a.shape[-1], b.shape[-2])
    )
    require(is_right, "matmul", a, b)
    return Type((*a.shape[:-1], b.shape[-1]), a.dtype)


TABLE["matmul"] = Operator(
    "product", _matmul_type, np.matmul, lambda g, y, a, b: [g @ transposed(b), transposed(a) @ g]
)


def conv(
    x: Node,
    weights: Node,
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[tuple[Dim, Dim]],
    groups: int = 1,
    is_transposed: bool = False,
) -> Node:
    """x is [N, C, …]. Weights are [M, C / groups, …], or [C, M / groups, …] if transposed.

    `pads` are zeros around x. If transposed, they are cut from the result, or added if negative.
    """
    op = "conv_transpose" if is_transposed else "conv"
    steps = {"strides": tuple(strides), "dilations": tuple(dilations)}
    return apply(op, x, weights, **steps, pads=tuple(pads), groups=groups)


def _spans(x: Node, w: Node, strides: Steps, dilations: Steps, pads: Widths, groups: int) -> Steps:
    """What the filter covers along each axis."""
    is_right = (
        x.dtype == w.dtype
        and x.ndim == w.ndim > 2
        and len(strides) == len(dilations) == len(pads) == x.ndim - 2
        and min(*strides, *dilations, groups, *w.shape) > 0
        and w.shape[0] % groups == 0
    )
    require(is_right, "conv", x, w, strides=strides, dilations=dilations, pads=pads, groups=groups)
    return tuple((int(k) - 1) * d + 1 for k, d in zip(w.shape[2:], dilations, strict=True))


def _conv_type(
    x: Node, w: Node, strides: Steps, dilations: Steps, pads: Widths, groups: int
) -> Type:
    spans = _spans(x, w, strides, dilations, pads, groups)
    room = [sum(pair, n) - span for n, pair, span in zip(x.shape[2:], pads, spans, strict=True)]
    is_right = equal(x.shape[1], w.shape[1] * groups)
    is_right = is_right and all(n >= 0 for n in itertools.chain(room, *pads))
    require(is_right, "conv", x, w, pads=pads, groups=groups)
    sizes = (n // stride + 1 for n, stride in zip(room, strides, strict=True))
    return Type((x.shape[0], w.shape[0], *sizes), x.dtype)


def _conv_transpose_type(
    x: Node, w: Node, strides: Steps, dilations: Steps, pads: Widths, groups: int
) -> Type:
    spans = _spans(x, w, strides, dilations, pads, groups)
    axes = zip(x.shape[2:], strides, spans, pads, strict=True)
    sizes = [(n - 1) * stride + span - sum(pair) for n, stride, span, pair in axes]
    is_right = equal(x.shape[1], w.shape[0]) and all(n > 0 for n in (*x.shape[2:], *sizes))
    require(is_right, "conv_transpose", x, w, pads=pads, groups=groups)
    return Type((x.shape[0], w.shape[1] * groups, *sizes), x.dtype)


def _taps(
    w: Array, counts: Sequence[int], strides: Steps, dilations: Steps, groups: int
) -> Iterator[tuple[Array, tuple[slice, ...]]]:
    """Each tap's matrices by group, and the positions that it meets in the larger tensor."""
    for tap in np.ndindex(w.shape[2:]):
        axes = zip(tap, counts, strides, dilations, strict=True)
        places = (slice(k * d, k * d + (n - 1) * s + 1, s) for k, n, s, d in axes)
        yield w[(..., *tap)].reshape(groups, -1, w.shape[1]), (slice(None), slice(None), *places)


def _by_group(matrices: Array, x: Array) -> Array:
    groups, rows, depth = matrices.shape
    product = matrices @ x.reshape(len(x), groups, depth, np.prod(x.shape[2:]))
    return np.reshape(product, (len(x), groups * rows, *x.shape[2:]))


def _conv(x: Array, w: Array, strides: Steps, dilations: Steps, pads: Widths, groups: int) -> Array:
    x = np.pad(x, np.array([(0, 0), (0, 0), *pads]))
    axes = zip(x.shape[2:], w.shape[2:], strides, dilations, strict=True)
    counts = [(n - (k - 1) * d - 1) // s + 1 for n, k, s, d in axes]
    y = np.zeros((len(x), len(w), *counts), x.dtype)
    for matrices, places in _taps(w, counts, strides, dilations, groups):
        y += _by_group(matrices, x[places])
    return y


def _conv_transpose(
    x: Array, w: Array, strides: Steps, dilations: Steps, pads: Widths, groups: int
) -> Array:
    axes = zip(x.shape[2:], w.shape[2:], strides, dilations, strict=True)
    sizes = [(n - 1) * s + (k - 1) * d + 1 for n, k, s, d in axes]
    y = np.zeros((len(x), w.shape[1] * groups, *sizes), x.dtype)
    for matrices, places in _taps(w, x.shape[2:], strides, dilations, groups):
        y[places] += _by_group(matrices.swapaxes(1, 2), x)
    widths = np.array([(0, 0), (0, 0), *pads])
    y = np.pad(y, np.maximum(-widths, 0))
    cuts = zip(y.shape, np.maximum(widths, 0), strict=True)
    return y[tuple(slice(before, size - after) for size, (before, after) in cuts)]


def _conv_pullback(
    g: Node, y: Node, x: Node, w: Node, strides: Steps, dilations: Steps, pads: Widths, groups: int
) -> list[Node]:
    spans = _spans(x, w, strides, dilations, pads, groups)
    axes = zip(x.shape[2:], y.shape[2:], strides, spans, pads, strict=True)
    cuts = [(before, (m - 1) * s + span - before - n) for n, m, s, span, (before, _) in axes]
    if set(strides) == {1} and all(
        n < span for pair, span in zip(pads, spans, strict=True) for n in pair
    ):
        rims = [(span - 1 - a, span - 1 - b) for span, (a, b) in zip(spans, pads, strict=True)]
        of_x = conv(g, _mirrored(w, groups), strides, dilations, rims, groups)
    else:
        of_x = conv(g, w, strides, dilations, cuts, groups, is_transposed=True)
    return [of_x, _filter_gradient(x, g, w, strides, dilations, pads, groups)]


def _conv_transpose_pullback(
    g: Node, y: Node, x: Node, w: Node, strides: Steps, dilations: Steps, pads: Widths, groups: int
) -> list[Node]:
    for axis, (before, after) in enumerate(pads, 2):
        g = narrow(g, axis, max(-before, 0), g.shape[axis] + min(before, 0) + min(after, 0))
    form = strides, dilations, tuple((max(a, 0), max(b, 0)) for a, b in pads), groups
    return [conv(g, w, *form), _filter_gradient(g, x, w, *form)]


def _mirrored(w: Node, groups: int) -> Node:
    """The filters that lead back from a convolution's result."""
    w = _swapped(w, groups)
    for axis, taps in enumerate(w.shape[2:], 2):
        w = narrow(w, axis, taps - 1, taps, -1)
    return w


def _swapped(w: Node, groups: int) -> Node:
    """From [groups · A, B, …] to [groups · B, A, …]."""
    (_, columns, *rest), each = w.shape, w.shape[0] // groups
    by_group = reshape(w, (groups, each, columns, *rest))
    moved = transpose(by_group, (0, 2, 1, *range(3, by_group.ndim)))
    return reshape(moved, (groups * columns, each, *rest))


def _filter_gradient(
    x: Node, g: Node, w: Node, strides: Steps, dilations: Steps, pads: Widths, groups: int
) -> Node:
    """A convolution of x by g, in which the batch and the channels change places. For
    filters of one tap it is a plain product."""
    if {groups, *w.shape[2:], *strides} == {1} and x.shape[2:] == g.shape[2:]:
        last = 0, *range(2, x.ndim), 1
        inputs, outputs = (
            reshape(transpose(z, last), (z.size // z.shape[1], z.shape[1])) for z in (x, g)
        )
        return reshape(transposed(outputs) @ inputs, w.shape)
    order = 1, 0, *range(2, x.ndim)
    images = transpose(_swapped(transpose(x, order), groups), order)
    total = transpose(conv(images, transpose(g, order), dilations, strides, pads, groups), order)
    for axis, taps in enumerate(w.shape[2:], 2):
        total = narrow(total, axis, 0, taps)
    return total


TABLE["conv"] = Operator("product", _conv_type, _conv, _conv_pullback)
TABLE["conv_transpose"] = Operator(
    "product", _conv_transpose_type, _conv_transpose, _conv_transpose_pullback
)
