"""Values as a step's author sees them, with elementwise work and reductions.

The author may put the rows on any axis. In a node they are always axis 0, and the other axes follow
in the author's order.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

import pydnn.graph as G
from pydnn.core.lazy import lazy
from pydnn.core.sizes import Dim
from pydnn.frontends.tracing.refusal import MOST_OPERATIONS, Refusal, mixing, too_large
from pydnn.graph.node import Node, Shape, common_shape

Operand: TypeAlias = "Traced | float"
Function = TypeVar("Function", bound=Callable[..., "Traced"])
INTEGERS = (np.dtype(np.int32), G.S64)


@dataclass(frozen=True)
class SharedRows:
    """What all values of one trace share."""

    real: np.dtype[Any]
    """The type in which floats are computed."""
    counts: Container[object]
    """The plain integers that may stand for the number of rows."""
    as_rows: Callable[["Traced", int], Node]
    """For a value of no row, whose axis meets the rows: its node as one that belongs to rows."""

    def constant(self, array: Any) -> "Traced":
        if (array := np.asarray(array)).dtype.kind == "c":
            return Complex(self.constant(array.real), self.constant(array.imag))
        if array.dtype.kind not in "biuf":
            raise Refusal(f"expected numbers or truth values, got {array.dtype} values")
        is_kept = array.dtype == G.BOOL or array.dtype in INTEGERS
        dtype = array.dtype if is_kept else self.real if array.dtype.kind == "f" else G.S64
        return Traced(G.constant(array, dtype), None, self)


@dataclass(frozen=True, eq=False)
class Traced:
    node: Node
    axis: int | None
    """Where the author sees the rows. None for weights, and for a value that is alike in all rows
    and so has no such axis, though its node does."""
    batch: SharedRows

    @property
    def has_rows(self) -> bool:
        return self.node.shape[:1] == (G.ROWS,)

    @property
    def prefix(self) -> Shape:
        return (G.ROWS,) if self.has_rows else ()

    @property
    def shape(self) -> Shape:
        own = self.node.shape[self.has_rows :]
        return own if self.axis is None else (*own[: self.axis], G.ROWS, *own[self.axis :])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.node.dtype

    @property
    def parts(self) -> tuple["Traced", ...]:
        """The real values that it is made of."""
        return (self,)

    @lazy
    def key(self) -> Hashable:
        """Equal for equal values, in any trace."""
        return self.node, self.axis

    def within(self, batch: SharedRows) -> "Traced":
        return Traced(self.node, self.axis, batch)

    def on(self, node: Node) -> "Traced":
        return Traced(node, self.axis, self.batch)

    def node_axis(self, axis: int, what: str) -> int:
        """For work along one of the author's axes, which must not be the rows."""
        if (axis := checked_axis(axis, self.ndim)) == self.axis:
            raise mixing(f"{what} along axis {axis}", "name another axis, such as -1")
        return axis + self.has_rows - (self.axis is not None and axis > self.axis)


class Complex(Traced):
    """A pair of real values. Only what is `partwise` or `bilinear`, or knows of this class, can
    take one: all else asks for its node."""

    def __init__(self, real: Traced, imag: Traced) -> None:
        batch = real.batch
        nodes, axis = aligned([converted(x, batch.real) for x in (real, imag)])
        shape = common_shape([x.shape for x in nodes])
        self._parts = tuple(Traced(G.broadcast(x, shape), axis, batch) for x in nodes)
        vars(self).update(axis=axis, batch=batch)

    @property
    def node(self) -> Node:
        raise Refusal("this cannot be compiled for complex numbers; apply it to .real and .imag")

    @property
    def parts(self) -> tuple[Traced, ...]:
        return self._parts

    @property
    def has_rows(self) -> bool:
        return self._parts[0].has_rows

    @property
    def shape(self) -> Shape:
        return self._parts[0].shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(self.batch.real, np.complex64)

    @lazy
    def key(self) -> Hashable:
        return tuple(each.key for each in self._parts)

    def within(self, batch: SharedRows) -> Traced:
        return joined([each.within(batch) for each in self._parts])


def joined(parts: Sequence[Traced]) -> Traced:
    """The value that has these `parts`."""
    return Complex(*parts) if len(parts) > 1 else parts[0]


def part(x: Any, index: int) -> Any:
    """The real or the imaginary part of a value, a number, or each of a list."""
    if isinstance(x, Complex):
        return x.parts[index]
    if isinstance(x, list | tuple):
        return [part(each, index) for each in x]
    if isinstance(x, Traced):
        return filled_like(x, 0, x.batch.real) if index else x
    return (x.real, x.imag)[index]


def is_complex(x: object) -> bool:
    return any(map(is_complex, x)) if isinstance(x, list | tuple) else type(x) in (Complex, complex)


def partwise(*places: int) -> Callable[[Function], Function]:
    """For a function that is linear in the arguments at these places, taken together."""

    def decorate(function: Any) -> Any:
        @functools.wraps(function)
        def on_parts(*args: Any) -> Any:
            if not is_complex([args[place] for place in places]):
                return function(*args)
            given = ([part(x, i) if n in places else x for n, x in enumerate(args)] for i in (0, 1))
            return Complex(*(function(*each) for each in given))

        return on_parts

    return decorate


def bilinear(product: Callable[[Traced, Traced], Traced], a: Traced, b: Traced) -> Traced:
    """The product for complex factors too. Imaginary parts that are plainly 0 cost nothing."""
    if not is_complex([a, b]):
        return product(a, b)
    terms: tuple[list[Traced], list[Traced]] = [], []
    for (i, x), (j, y) in itertools.product(enumerate(a.parts), enumerate(b.parts)):
        if not ((i and x.node.number == 0) or (j and y.node.number == 0)):
            terms[(i + j) % 2].append(product(x, y))

    def total(combine: Callable[..., Node], each: list[Traced]) -> Traced:
        return elementwise(combine, *each) if len(each) > 1 else each[0]

    return Complex(
        total(operator.sub, terms[0]), total(operator.add, terms[1] or [a.batch.constant(0.0)])
    )


def checked_axis(axis: int, rank: int) -> int:
    if not -rank <= (axis := operator.index(axis)) < rank:
        raise Refusal(f"expected an axis from {-rank} to {rank - 1}, got {axis}")
    return axis % rank


def checked_axes(axes: int | Iterable[int] | None, rank: int) -> list[int]:
    listed = range(rank) if axes is None else axes if isinstance(axes, Iterable) else [axes]
    found = [checked_axis(axis, rank) for axis in listed]
    if len(set(found)) < len(found):
        raise Refusal(f"expected each axis once, got {axes}")
    return found


def without(shape: Shape, axes: Sequence[int | None]) -> tuple[Dim, ...]:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


@partwise(0)
def over_rows(x: Traced, axis: int) -> Traced:
    """A value without an axis for rows, of which this axis turns out to be one."""
    size, rest = x.shape[axis], without(x.shape, [axis])
    if size == 1:
        alike = G.reshape(x.node, (*(x.prefix or (1,)), *rest))
        return Traced(G.broadcast(alike, (G.ROWS, *rest)), axis, x.batch)
    if size not in x.batch.counts or x.has_rows:
        raise Refusal(f"axis {axis} of a {list(x.shape)} value meets the rows, and does not fit")
    return Traced(x.batch.as_rows(x, axis), axis, x.batch)


def aligned(values: Sequence[Traced]) -> tuple[list[Node], int | None]:
    """Nodes that broadcast as the values do, and the axis of the result's rows."""
    rank = max(x.ndim for x in values)
    axes = {x.axis + rank - x.ndim for x in values if x.axis is not None}
    if len(axes) > 1:
        shapes = " with ".join(str(list(x.shape)) for x in values)
        raise mixing(f"broadcasting {shapes}", "line the rows up with new axes, as in x[:, None]")
    axis, nodes = next(iter(axes), None), []
    for x in values:
        added = rank - x.ndim
        if x.axis is None and axis is not None and axis >= added and x.shape[axis - added] != 1:
            x = over_rows(x, axis - added)
        own = without((1,) * added + x.shape, [axis])
        nodes.append(G.reshape(x.node, x.prefix + own))
    return nodes, axis


def common_type(operands: Sequence[Operand], is_real: bool = False) -> list[Traced]:
    """As in NumPy, Python's numbers adapt. Any float makes all the one float type."""
    batch = next(x.batch for x in operands if isinstance(x, Traced))
    operands = [batch.constant(x) if isinstance(x, complex) else x for x in operands]
    dtype = np.result_type(*(x.dtype if isinstance(x, Traced) else x for x in operands))
    dtype = batch.real if is_real or dtype.kind == "f" else dtype
    return [
        converted(x, dtype) if isinstance(x, Traced) else Traced(G.constant(x, dtype), None, batch)
        for x in operands
    ]


def converted(x: Traced, dtype: np.dtype[Any]) -> Traced:
    dtype = x.batch.real if dtype.kind == "f" else dtype
    if dtype.kind == "c":
        return x if isinstance(x, Complex) else Complex(x, x.batch.constant(0.0))
    if dtype == x.dtype:
        return x
    if dtype not in (x.batch.real, G.BOOL, *INTEGERS):
        raise Refusal(f"a step has no {dtype} values; use floats, bool, int32 or int64")
    if x.node.op == "constant":
        return x.on(G.constant(x.node.attrs["value"].array.astype(dtype)))
    return x.on(G.cast(x.node, dtype))


def stored_as(x: Traced, dtype: np.dtype[Any]) -> Traced:
    """The same, where a float may also be narrower than the type in which it was computed."""
    x = converted(x, dtype)
    return x.on(G.cast(x.node, dtype)) if dtype == G.F32 else x


def elementwise(function: Callable[..., Node], *operands: Operand, is_real: bool = True) -> Traced:
    values = common_type(operands, is_real)
    nodes, axis = aligned(values)
    return Traced(function(*nodes), axis, values[0].batch)


@partwise(1, 2)
def where(condition: Traced, a: Operand, b: Operand) -> Traced:
    if not isinstance(a, Traced) and not isinstance(b, Traced):
        a = condition.batch.constant(a)
    nodes, axis = aligned([converted(condition, G.BOOL), *common_type([a, b])])
    return Traced(G.where(*nodes), axis, condition.batch)


def clip(x: Traced, low: "Operand | None", high: "Operand | None") -> Traced:
    if low is not None:
        x = elementwise(lambda x, low: G.clip(x, low, None), x, low, is_real=False)
    if high is not None:
        x = elementwise(lambda x, high: G.clip(x, None, high), x, high, is_real=False)
    return x.on(x.node)


def filled_like(x: Traced, number: float, dtype: np.dtype[Any]) -> Traced:
    like, element = x.parts[0], converted(x.batch.constant(number), dtype)
    return joined([like.on(G.broadcast(each.node, like.node.shape)) for each in element.parts])


@partwise(0)
def detached(x: Traced) -> Traced:
    return x.on(G.detach(x.node))


def along(
    function: Callable[[Node, list[int]], Node], x: Traced, axes: int | Iterable[int] | None
) -> Traced:
    """A function that works along some axes, and keeps them."""
    return x.on(function(x.node, [x.node_axis(a, "reducing") for a in checked_axes(axes, x.ndim)]))


def reduced(
    function: Callable[[Node, list[int]], Node],
    x: Traced,
    axes: int | Iterable[int] | None,
    keeps_axes: bool,
    is_real: bool = True,
) -> Traced:
    axes = checked_axes(axes, x.ndim)
    if is_real:
        x = converted(x, x.batch.real)
    y = along(function, x, axes)
    if keeps_axes:
        return y
    node = G.reshape(y.node, y.prefix + without(y.shape, [y.axis, *axes]))
    return Traced(node, None if y.axis is None else y.axis - sum(a < y.axis for a in axes), y.batch)


def repeated(op: str, x: Traced, axes: int | Iterable[int] | None, keeps_axes: bool) -> Traced:
    """A "sum", "max" or "min" in x's own kind of number. Integers are added in 64 bits."""
    if op == "sum" and isinstance(x, Complex):
        return Complex(*(repeated(op, each, axes, keeps_axes) for each in x.parts))
    is_counted = x.dtype.kind != "f" and (op == "sum" or x.dtype == G.BOOL)
    wide = converted(x, G.S64) if is_counted else x
    y = reduced(functools.partial(G.reduce, op), wide, axes, keeps_axes, is_real=False)
    return y if op == "sum" else converted(y, x.dtype)


@partwise(0)
def mean(x: Traced, axes: int | Iterable[int] | None, keeps_axes: bool) -> Traced:
    return reduced(G.mean, x, axes, keeps_axes)


@partwise(0)
def cumsum(x: Traced, axis: int) -> Traced:
    x = x if x.dtype.kind == "f" else converted(x, G.S64)
    return along(lambda node, axes: G.cumsum(node, *axes), x, axis)


def extreme(op: str, x: Traced, axis: int, keeps_axis: bool) -> list[Traced]:
    """The "max" or "min", and its index. The first of equal values has all of the gradient."""

    def places(x: Node, axes: list[int]) -> tuple[Node, Node]:
        shape = [int(size) if axis in axes else 1 for axis, size in enumerate(x.shape)]
        every = G.constant(np.arange(max(shape)).reshape(shape), x.dtype)
        is_found = x.equals(G.reduce(op, x, axes)) | ~x.equals(x)
        return every, G.reduce("min", G.where(is_found, every, max(shape)), axes)

    def value(x: Node, axes: list[int]) -> Node:
        every, first = places(x, axes)
        return G.reduce("sum", G.where(every.equals(first), x, 0), axes)

    def index(x: Node, axes: list[int]) -> Node:
        return G.cast(places(x, axes)[1], G.S64)

    x = converted(x, G.S64) if x.dtype == G.BOOL else x
    return [reduced(each, x, axis, keeps_axis, is_real=False) for each in (value, index)]


def norm(x: Node, axes: Sequence[int], order: object) -> Node:
    if order == 2:
        return G.root(G.reduce("sum", x * x, axes))
    if order in (1, np.inf):
        return G.reduce("sum" if order == 1 else "max", abs(x), axes)
    raise Refusal(f"a norm of order {order} cannot be compiled; write it with abs, ** and sum")


def check_size(step: G.Step) -> None:
    if sum(node.kind not in ("leaf", "view") for node in step.graph.nodes) > MOST_OPERATIONS:
        raise too_large()
