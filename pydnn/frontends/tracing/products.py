"""Products of traced values, all as one contraction over labelled axes.

A few vectors in each row by weights are one `matmul` each, which the engine for recurrences takes.
Matrices inside a row are one `matmul` in all. Every other product is a multiplication and a sum.
"""

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import pydnn.graph as G
from pydnn.core.errors import InvalidArguments
from pydnn.core.sizes import Dim, example
from pydnn.frontends.einsum import parsed
from pydnn.frontends.tracing.refusal import Refusal, mixing
from pydnn.frontends.tracing.shapes import expand_dims, size_along, squeeze
from pydnn.frontends.tracing.values import Traced, aligned, bilinear, common_type, over_rows
from pydnn.graph.node import Node, common_shape, volume

Labels: TypeAlias = Sequence[Hashable]

# Each head brings a kernel call of its own. Beyond this many, they are too small to pay for it.
_MOST_HEADS = 32
_MOST_VECTORS = 4
"""Of one row, by one matrix. More fill a tile better as rows of their own."""
_LEAST_SIDE = 8
"""Of matrices that both belong to a row, since one of them must be packed for each product."""
_ROW = "rows"


class _Subscripted(NamedTuple):
    node: Node
    labels: Labels

    @property
    def sizes(self) -> dict[Hashable, Dim]:
        return dict(zip(self.labels, self.node.shape, strict=True))

    def size(self, labels: Labels) -> int:
        """Of the elements along these, in one row."""
        return math.prod(example(self.sizes[x]) for x in labels if x != _ROW)

    def arranged(self, *groups: Labels) -> Node:
        """With one axis for each group of labels. A label that it lacks has size 1."""
        order = [self.labels.index(x) for group in groups for x in group if x in self.labels]
        shape = [volume(self.sizes.get(x, 1) for x in group) for group in groups]
        return G.reshape(G.transpose(self.node, order), shape)

    def summed(self, labels: Labels) -> "_Subscripted":
        node = G.reduce("sum", self.node, map(self.labels.index, labels))
        kept = {x: size for x, size in self.sizes.items() if x not in labels}
        return _Subscripted(G.reshape(node, kept.values()), [*kept])


def contract(a: Traced, of_a: Labels, b: Traced, of_b: Labels, result: Labels) -> Traced:
    """The sum over all labels that `result` lacks."""
    return bilinear(lambda a, b: _real_contraction(a, of_a, b, of_b, result), a, b)


def _real_contraction(a: Traced, of_a: Labels, b: Traced, of_b: Labels, result: Labels) -> Traced:
    what = f"this product of {list(a.shape)} and {list(b.shape)}"
    if any(len(set(labels)) < len(labels) for labels in (of_a, of_b, result)):
        raise Refusal(f"{what} takes a diagonal; multiply by an identity matrix and sum instead")
    operands = [*zip(common_type([a, b]), (of_a, of_b), strict=True)]
    if operands[0][0].dtype == G.BOOL:
        raise Refusal(f"{what} is of truth values; make one of them a float")
    rows = {labels[x.axis] for x, labels in operands if x.axis is not None}
    if len(rows) > 1 or not rows <= set(result):
        raise mixing(what, "keep the rows in the result, as in h @ W")
    row = next(iter(rows), None)
    left, right = (_factor(x, labels, row) for x, labels in operands)
    if any(
        1 not in (n, right.sizes.get(x, n)) and n != right.sizes.get(x, n)
        for x, n in left.sizes.items()
    ):
        raise Refusal(f"the sizes in {what} do not match")
    kept = [_ROW] * (a.has_rows or b.has_rows) + [x for x in result if x != row]
    product = _product(*((right, left) if _ROW in right.labels else (left, right)), kept)
    node = product.arranged(*([x] for x in kept))
    return Traced(node, None if row is None else result.index(row), a.batch)


def _factor(x: Traced, labels: Labels, row: Hashable) -> _Subscripted:
    """Axes of one element are left out, which is all that broadcasting needs."""
    if x.axis is None and row in labels and x.shape[labels.index(row)] != 1:
        x = over_rows(x, labels.index(row))
    own = {label: n for label, n in zip(labels, x.shape, strict=True) if label != row and n != 1}
    return _Subscripted(G.reshape(x.node, (*x.prefix, *own.values())), [*[_ROW] * x.has_rows, *own])


def _product(a: _Subscripted, b: _Subscripted, kept: Labels) -> _Subscripted:
    """If only one factor belongs to rows, it is the first."""
    a, b = (
        x.summed([label for label in x.labels if label not in (*kept, *other.labels)])
        for x, other in ((a, b), (b, a))
    )
    inner = [x for x in a.labels if x not in kept]
    columns = [x for x in b.labels if x not in a.labels]
    heads = [x for x in a.labels if x in b.labels and x not in inner]
    free = [x for x in a.labels if x not in b.labels]
    if _ROW in a.labels and a.node.dtype.kind == "f" and inner and columns:
        vectors, count = (a.size(each) for each in (free, [*heads, *free]))
        if _ROW not in b.labels and vectors <= _MOST_VECTORS and count <= _MOST_HEADS:
            return _by_weights(a, b, inner, columns)
        if _ROW not in b.labels or min(vectors, a.size(inner), b.size(columns)) >= _LEAST_SIDE:
            apart, labels = [[x] for x in heads], [*heads, *free, *columns]
            product = a.arranged(*apart, free, inner) @ b.arranged(*apart, inner, columns)
            sizes = a.sizes | b.sizes
            return _Subscripted(G.reshape(product, (sizes[x] for x in labels)), labels)
    # The larger factor keeps its order, so that a matrix state is read as it lies.
    larger = max(a, b, key=lambda x: (_ROW in x.labels, len(x.labels)))
    labels = [*dict.fromkeys([*larger.labels, *kept] if inner else kept)]
    left, right = (x.arranged(*([label] for label in labels)) for x in (a, b))
    return _Subscripted(left * right, labels).summed(inner)


def _by_weights(x: _Subscripted, w: _Subscripted, inner: Labels, columns: Labels) -> _Subscripted:
    heads = [label for label in x.labels if label in w.labels and label not in inner]
    free = [label for label in x.labels[1:] if label not in w.labels]
    depth, repeats, count = map(x.size, (inner, free, heads))
    left, right = x.arranged([_ROW], [*heads, *free, *inner]), w.arranged([*heads, *inner], columns)
    parts = [
        G.narrow(left, 1, part * depth, depth) @ G.narrow(right, 0, part // repeats * depth, depth)
        for part in range(count * repeats)
    ]
    labels = [_ROW, *heads, *free, *columns]
    return _Subscripted(
        G.reshape(G.concat(parts, 1), map((x.sizes | w.sizes).__getitem__, labels)), labels
    )


def _require_depth(a: Traced, b: Traced, axis_of_b: int) -> None:
    """Unlike einsum, these products do not broadcast the axis that they sum."""
    if min(a.ndim, b.ndim) == 0 or (a.shape[-1] == 1) != (b.shape[axis_of_b] == 1):
        raise Refusal(
            f"the sizes in this product of {list(a.shape)} and {list(b.shape)} do not match"
        )


def matmul(a: Traced, b: Traced) -> Traced:
    _require_depth(a, b, -min(b.ndim, 2))
    rows, columns = ["i"] * (a.ndim > 1), ["j"] * (b.ndim > 1)
    of_a, of_b = [*range(2 - a.ndim, 0), *rows, "k"], [*range(2 - b.ndim, 0), "k", *columns]
    return contract(a, of_a, b, of_b, [*range(2 - max(a.ndim, b.ndim), 0), *rows, *columns])


def dot(a: Traced, b: Traced) -> Traced:
    if b.ndim in (1, 2):
        return matmul(a, b)
    if min(a.ndim, b.ndim) == 0:
        return contract(a, range(a.ndim), b, range(b.ndim), range(a.ndim + b.ndim))
    _require_depth(a, b, -2)
    first, second = [*range(a.ndim - 1)], [*range(2 - b.ndim, 0)]
    return contract(a, [*first, "k"], b, [*second, "k", "j"], [*first, *second, "j"])


def linear(x: Traced, weights: Traced) -> Traced:
    """x @ weights.T"""
    _require_depth(x, weights, -1)
    outer, columns = [*range(x.ndim - 1)], ["j"] * (weights.ndim > 1)
    return contract(x, [*outer, "k"], weights, [*columns, "k"], [*outer, *columns])


def einsum(equation: object, *operands: Traced) -> Traced:
    """From left to right. A single operand is multiplied by 1."""
    if not isinstance(equation, str):
        raise Refusal("einsum with lists of axes cannot be compiled; write its equation as text")
    try:
        (labels, *rest), result = parsed(equation, [x.ndim for x in operands])
    except InvalidArguments as error:
        raise Refusal(str(error)) from None
    product, *factors = operands
    if not factors:
        return contract(product, labels, product.batch.constant(np.int32(1)), [], result)
    for factor in factors:
        own, *rest = rest
        wanted = {*result}.union(*rest)
        kept = [x for x in dict.fromkeys([*labels, *own]) if x in wanted] if rest else result
        product, labels = contract(product, labels, factor, own, kept), kept
    return product


def conv(x: Traced, weights: Traced, **form: Any) -> Traced:
    """x is [images, channels, …], or one image. `form` is that of the graph's `conv`."""
    x, weights = common_type([x, weights], is_real=True)
    if weights.has_rows:
        raise Refusal("these filters change from step to step; multiply by shifted slices instead")
    leading = x.ndim - weights.ndim + 1
    if x.axis is not None and x.axis >= leading:
        raise mixing(f"a convolution of {list(x.shape)}", "put the rows on the first axis")
    batch, image = x.node.shape[: 1 - weights.ndim], x.node.shape[1 - weights.ndim :]
    y = G.conv(G.reshape(x.node, (volume(batch), *image)), weights.node, **form)
    return x.on(G.reshape(y, (*batch, *y.shape[1:])))


def solve(a: Traced, b: Traced) -> Traced:
    """b holds matrices, or is one vector."""
    if b.ndim == 1:
        return squeeze(solve(a, expand_dims(b, -1)), -1)
    for x, axis in itertools.product((a, b), (-2, -1)):
        x.node_axis(axis, "solving")
    nodes, rows = aligned(common_type([a, b], is_real=True))
    batch = common_shape([x.shape[:-2] for x in nodes])
    return Traced(G.solve(*(G.broadcast(x, batch + x.shape[-2:]) for x in nodes)), rows, a.batch)


def inverse(a: Traced) -> Traced:
    return solve(a, a.batch.constant(np.eye(size_along(a, -1, "inverting"))))
