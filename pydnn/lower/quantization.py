"""Products with 8-bit weights, as products of integers.

Inputs that are codes already stay so. Others get a scale for each row at run time, from their
largest magnitude, and about 16 bits. So none saturates, and NaN spreads through the scale.
"""

import enum
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

import pydnn.graph as G
from pydnn.codegen.machine import Geometry
from pydnn.core.dtypes import Array
from pydnn.core.sizes import example
from pydnn.graph import Node
from pydnn.graph.graph import in_order, replaced
from pydnn.graph.node import S32, volume
from pydnn.graph.operators.control import grouped
from pydnn.graph.operators.views import without_repeated_matrices
from pydnn.graph.passes.codes import MATRIX, Coded, WeightAxes, in_blocks, is_too_few, recognised
from pydnn.graph.passes.constants import array_of, is_constant
from pydnn.graph.passes.winograd import gains_from_winograd
from pydnn.lower.nests.passes.integers import centred_codes

_LEAST_SIDE = 32
"""Of the depth and the columns. With less, rounding the input costs what integers save."""
_FEW_ROWS = 4
_SMALLEST_PEAK = 1e-30

Coder = Callable[[Node, WeightAxes], Sequence[Coded]]
"""From weights to their blocks of channels, or to nothing."""


class Rounding(enum.Enum):
    """What becomes of an input of floats."""

    none = enum.auto()
    """The weights become floats in registers."""
    words = enum.auto()
    bytes = enum.auto()
    """Two products, of the high and the low byte, where only bytes have a dot product."""


def keep_codes(graph: G.Graph, geometry: Geometry, may_round: bool) -> G.Graph:
    """For weights that come as codes. It must precede the folding of constants. Unless it
    `may_round`, only a recurrence whose input is in 8 bits has its states rounded."""

    def coder(weights: Node, axes: WeightAxes) -> Sequence[Coded]:
        return [coded] if (coded := recognised(weights, axes)) else []

    has_codes = any(x.dtype in (np.int8, np.uint8) for x in graph.nodes)
    return graph.rewritten(_Quantizer(coder, geometry, may_round, True)) if has_codes else graph


def quantize_weights(graph: G.Graph, geometry: Geometry, saves_bytes: bool) -> G.Graph:
    """For weights in f32. Unless it `saves_bytes`, those that would be slower so stay."""

    def coder(weights: Node, axes: WeightAxes) -> Sequence[Coded]:
        is_plain = is_constant(weights) and all(x.dtype == G.F32 for x in in_order([weights]))
        return in_blocks(array_of(weights), axes) if is_plain else []

    return graph.rewritten(_Quantizer(coder, geometry, True, saves_bytes))


class _OperandRoles(NamedTuple):
    """How a product meets its operands."""

    product: Callable[[Node, Node], Node]
    channels: int
    """The input's axis."""
    shared: tuple[int, ...]
    """The axes along which the input must have one scale."""
    to_input: Callable[[Array], Array]
    to_result: Callable[[Array], Array]
    """These two bring scales from the shape of the weights into one that broadcasts."""
    totals: Callable[[Node], Node]
    """The product with weights that are all 1."""


def _matrix_form(rank: int) -> _OperandRoles:
    def totals(x: Node) -> Node:
        return G.reduce("sum", x, [rank - 1])

    return _OperandRoles(
        Node.__matmul__, rank - 1, (rank - 1,), np.matrix_transpose, np.asarray, totals
    )


def _filter_form(conv: Node) -> _OperandRoles:
    taps = conv.inputs[1].shape[2:]
    is_pointwise = set(taps) == {1} and conv.shape[2:] == conv.inputs[0].shape[2:]
    is_pointwise = is_pointwise and set(conv.attrs["strides"]) == {1}

    def by_channel(scales: Array) -> Array:
        return scales.reshape(1, -1, *[1] * len(taps))

    def totals(x: Node) -> Node:
        return conv.on(G.reduce("sum", x, [1]), G.full((1, 1, *taps), 1, x.dtype))

    shared = (1,) if is_pointwise else tuple(range(1, conv.ndim))
    return _OperandRoles(conv.on, 1, shared, by_channel, by_channel, totals)


@dataclass(frozen=True)
class _Quantizer:
    coder: Coder
    geometry: Geometry
    may_round: bool
    saves_bytes: bool

    def __call__(self, node: Node) -> Node:
        if node.op == "scan":
            return self._scan(node)
        if node.op not in ("matmul", "conv", "conv_transpose") or node.dtype not in (G.F32, S32):
            return node
        x, w = node.inputs
        if node.op == "matmul":
            w = without_repeated_matrices(w)
            axes, form = WeightAxes((w.ndim - 2,), w.ndim - 2), _matrix_form(x.ndim)
        else:
            inner, is_grouped = int(node.op == "conv"), node.attrs["groups"] > 1
            axes = WeightAxes((inner, *range(2, w.ndim)), None if is_grouped else inner)
            form = _filter_form(node)
            if is_grouped and (not inner or w.shape[1] == 1):
                return node
        if not isinstance(w.size, int) or (
            is_too_few(w.size, self.saves_bytes) and node.dtype == G.F32
        ):
            return node
        rounding = self._rounding(node, w, axes)
        if not self.saves_bytes and (rounding is Rounding.none or gains_from_winograd(node)):
            return node
        blocks = self.coder(w, axes)
        if not blocks or (node.attrs.get("groups", 1) > 1 and blocks[0].offsets.any()):
            return node
        codes = centred_codes(x) if blocks[0].rows.size == len(blocks) == 1 else None
        if codes is not None:
            return _of_codes(*codes, blocks[0], form, node.dtype)
        if node.dtype == S32:
            return node
        return _of_floats(x, blocks, axes, form, rounding, _wide_constant)

    def _rounding(self, product: Node, w: Node, axes: WeightAxes) -> Rounding:
        depth = example(volume(w.shape[axis] for axis in axes.depth))
        columns = example(w.shape[-1] if product.op == "matmul" else w.size // depth)
        channels = example(w.shape[axes.depth[0]])
        if not self.may_round or min(depth, columns, 4 * channels) < _LEAST_SIDE:
            return Rounding.none
        return self._fastest(example(product.size) // max(example(w.size) // depth, 1))

    def _fastest(self, rows: int) -> Rounding:
        """NEON multiplies 16-bit integers no faster than floats, but widens them sooner."""
        if self.geometry.has_signed_dot:
            return Rounding.bytes
        return (
            Rounding.none
            if self.geometry.multiplies_by_lane and rows > _FEW_ROWS
            else Rounding.words
        )

    def _scan(self, node: Node) -> Node:
        """Products with one left become one. The engine has one type for the sums of all."""
        step = G.Step.of(node.attrs["body"], node.attrs["counts"])
        inputs, states, rows, weights, lengths = grouped(node.inputs, step.counts)
        outside, siblings = dict(zip(step.weights, weights, strict=True)), dict[Node, list[Node]]()
        products = [x for x in step.graph.nodes if x.kind == "product"]
        for x in products:
            if (
                x.op != "matmul"
                or x.ndim != 2
                or x.dtype != G.F32
                or not isinstance(x.inputs[1].size, int)
            ):
                return node
            siblings.setdefault(x.inputs[0], []).append(x)
        if is_too_few(sum(int(x.inputs[1].size) for x in products), self.saves_bytes):
            return node
        matrices = {
            left: G.concat(replaced([x.inputs[1] for x in group], outside), 1)
            for left, group in siblings.items()
        }
        coded = {left: self.coder(matrix, MATRIX) for left, matrix in matrices.items()}
        if not any(coded.values()):
            return node
        may_round = self.may_round or any(centred_codes(x) is not None for x in inputs)
        rounding = self._fastest(1) if may_round and all(coded.values()) else Rounding.none
        names = (f"%coded{n}" for n in itertools.count(len(outside)))

        def weight(array: Array, _: object = None) -> Node:
            name = next(name for name in names if all(name != x.attrs["name"] for x in outside))
            outside[parameter := G.parameter(name, array.shape, array.dtype)] = G.constant(array)
            return G.cast(parameter, G.F32)

        parts: dict[Node, Node] = {}

        def rule(old: Node, x: Node) -> Node:
            if old.op == "matmul" and old not in parts and (blocks := coded[old.inputs[0]]):
                group = siblings[old.inputs[0]]
                y = _of_floats(x.inputs[0], blocks, MATRIX, _matrix_form(2), rounding, weight)
                parts.update(
                    zip(group, G.split(y, [each.shape[1] for each in group], 1), strict=True)
                )
            return parts.get(old, x)

        body = step.graph.mapped(rule)
        used = {x: operand for x, operand in outside.items() if x in body.users}
        nexts, outputs = grouped(body.outputs, [len(states)])
        step = replace(step, weights=(*used,), next_states=nexts, outputs=outputs)
        attrs = {**node.attrs, "body": step.graph, "counts": step.counts}
        return G.apply("scan", *inputs, *states, *rows, *used.values(), *lengths, **attrs)


def _wide_constant(array: Array, dtype: np.dtype[np.generic] = G.F32) -> Node:
    return G.cast(G.constant(array), dtype)


def _of_codes(
    centred: Node,
    scale: Node | None,
    coded: Coded,
    form: _OperandRoles,
    dtype: np.dtype[np.generic],
) -> Node:
    """The input is `centred` · `scale`, and the sums are exact."""
    sums = form.product(centred, _wide_constant(coded.codes, S32))
    if coded.offsets.any():
        sums += form.totals(centred) * G.constant(form.to_result(coded.offsets), S32)
    columns = form.to_result(coded.columns * coded.rows)
    factor = G.constant(columns, dtype)
    return G.cast(sums, dtype) * (factor if scale is None else scale * factor)


def _of_floats(
    x: Node,
    blocks: Sequence[Coded],
    axes: WeightAxes,
    form: _OperandRoles,
    rounding: Rounding,
    weight: Callable[..., Node],
) -> Node:
    """`weight` gives the node for an array, in f32 or in a type that it is asked for."""
    sizes = [block.codes.shape[axes.channels or 0] for block in blocks]
    parts = G.split(x, sizes, form.channels) if len(blocks) > 1 else [x]
    terms = []
    for part, (codes, rows, columns, offsets) in zip(parts, blocks, strict=True):
        part = part if (rows == 1).all() else part * weight(form.to_input(rows))
        if rounding is Rounding.none:
            y = form.product(part, weight(codes))
        else:
            y = _rounded_product(part, codes, axes, form, rounding, weight)
        if offsets.any():
            y += form.totals(part) * weight(form.to_result(offsets))
        terms.append(y * weight(form.to_result(columns)))
    return functools.reduce(Node.__add__, terms)


def _rounded_product(
    x: Node,
    codes: Array,
    axes: WeightAxes,
    form: _OperandRoles,
    rounding: Rounding,
    weight: Callable[..., Node],
) -> Node:
    weights = weight(codes, S32)

    def product(whole: Node, narrow: type) -> Node:
        left = whole if weights.dtype == G.F32 else G.cast(G.cast(whole, narrow), S32)
        return G.cast(form.product(left, weights), G.F32)

    # No sum can then leave 32 bits.
    heaviest = max(int(np.abs(codes, dtype=np.int16).sum(axes.depth).max()), 1)
    limit = min((2**31 - 1) // heaviest, 2**15 - 1 if rounding is Rounding.words else 127 * 128)
    peak = G.maximum(G.reduce("max", abs(x), form.shared), _SMALLEST_PEAK)
    scaled = x * (limit / peak)
    if rounding is Rounding.words:
        sums = product(G.rint(scaled), np.int16)
    else:
        high = G.rint(scaled * (1 / 128))
        sums = product(high, np.int8) * 128 + product(G.rint(scaled - high * 128), np.int8)
    return sums * (peak * (1 / limit))
