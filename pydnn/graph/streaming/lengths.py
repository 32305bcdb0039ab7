"""Sizes as functions of `TIME`, the length of the whole input."""

import contextlib
import functools
import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments
from pydnn.core.sizes import Dim, Factor, Size, substitute, symbol, symbols_in, values_at
from pydnn.graph.composite import modulo
from pydnn.graph.evaluation import evaluate
from pydnn.graph.graph import Graph, dependents, in_order
from pydnn.graph.node import S64, Node, Shape, apply, broadcast, constant, reshape, with_axis
from pydnn.graph.operators.elementwise import maximum, minimum, quotient

TIME = symbol("time")
_LONG = 1 << 30
_TRIED = 1, 2, 97, 1000
_OPERATIONS: dict[str, Callable[[Node, Node], Node]] = {
    "floordiv": lambda a, b: quotient(a - modulo(a, b), b),
    "min": minimum,
    "max": maximum,
}


def varies(attribute: object) -> bool:
    match attribute:
        case Size():
            return repr(TIME) in symbols_in(attribute)
        case Graph():
            return any(varies((x.shape, *x.attrs.values())) for x in attribute.nodes)
        case tuple():
            return any(map(varies, attribute))
    return False


def time_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if varies(size)]


def at(size: Dim, frames: int) -> int:
    return int(substitute(size, {repr(TIME): frames}))


def at_each(size: Dim, frames: Array) -> Array:
    """As the length of an axis, which is never negative."""
    values = np.broadcast_to(values_at(size, {repr(TIME): frames}), frames.shape)
    return np.maximum(values, 0).astype(np.int64)


def as_node(size: Dim, frames: Node) -> Node:
    if not isinstance(size, Size) or not varies(size):
        return constant(int(size), S64)

    def factor(name: str, operands: tuple[Dim, ...]) -> Node:
        return _OPERATIONS[name](*(as_node(x, frames) for x in operands)) if operands else frames

    terms = (
        functools.reduce(Node.__mul__, (factor(*each) for each in factors), constant(times, S64))
        for factors, times in size.terms
    )
    return functools.reduce(Node.__add__, terms)


def slope(size: Dim) -> Fraction:
    """By how much it grows with each frame, in the long run."""
    period = _period(size)
    return Fraction(at(size, (_LONG + 1) * period) - at(size, _LONG * period), period)


def steady_value(size: Dim) -> int | None:
    """If it is the same for all long inputs."""
    period = _period(size)
    values = {at(size, _LONG * period + n) for n in range(period + 1)}
    return values.pop() if len(values) == 1 else None


def _period(size: Dim) -> int:
    def of(factor: Factor) -> int:
        inner = math.lcm(*map(_period, factor.operands))
        divisor = factor.operands[1] if factor.name == "floordiv" else 1
        return inner * (divisor if isinstance(divisor, int) else 1)

    terms = size.terms if isinstance(size, Size) else ()
    return math.lcm(*(of(factor) for factors, _ in terms for factor in factors))


def value_at(x: Node, frames: int) -> Array | None:
    """Of a node that depends on no input, if it has one at this length."""
    if all(each.op != "parameter" for each in in_order([x])):
        with contextlib.suppress(InvalidArguments, ValueError):
            return evaluate(Graph((), (x,)), [], {repr(TIME): frames})[0]
    return None


def without_idle_lengths(graph: Graph) -> Graph:
    """Exporters mention the length where it changes nothing: in the check of an index, or as the
    lengths of a scan's rows. Upsampling comes as a gather, whose indices depend on it."""
    sizes = [x for x in graph.nodes if x.op == "size" and varies(x.attrs["size"])]
    given = dependents(graph.nodes, graph.inputs)
    measured = dependents(graph.nodes, sizes) - given

    def rule(old: Node, node: Node) -> Node:
        if node.op == "scan" and len(node.inputs) > sum(node.attrs["counts"]):
            steps, lengths = node.attrs["steps"], node.inputs[-1]
            if all(np.all(value_at(lengths, n) == at(steps, n)) for n in _TRIED[-2:]):
                return apply("scan", *node.inputs[:-1], **node.attrs)
        elif node.op == "gather" and varies(node.inputs[1].shape):
            return _as_repetition(node)
        elif old in measured and not varies(node.shape) and not node.results:
            first, *others = (value_at(node, n) for n in _TRIED)
            if first is not None and all(x is not None and (x == first).all() for x in others):
                return constant(first)
        return node

    return graph.mapped(rule)


def _as_repetition(node: Node) -> Node:
    (x, indices), axis = node.inputs, node.attrs["axis"]
    times = indices.size // x.shape[axis] if varies(x.shape[axis]) else None
    if not isinstance(times, int) or indices.ndim != 1:
        return node
    for frames in _TRIED[-2:]:
        wanted = np.arange(at(x.shape[axis], frames)).repeat(times)
        if (got := value_at(indices, frames)) is None or not np.array_equal(
            got.clip(0, wanted.max(initial=0)), wanted
        ):
            return node
    apart = reshape(x, (*x.shape[: axis + 1], 1, *x.shape[axis + 1 :]))
    return reshape(broadcast(apart, with_axis(apart.shape, axis + 1, times)), node.shape)
