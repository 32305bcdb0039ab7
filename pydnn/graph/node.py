"""Nodes and the operator table. A node is a value: an operator, applied to other nodes.

Nodes never change, and equal ones are one object. So `==` and `hash` cost nothing, and a common
subexpression cannot exist twice.
"""

import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeAlias, Union

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from pydnn.codegen.dsl.values import Value
from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments
from pydnn.core.interning import InternTable
from pydnn.core.lazy import lazy
from pydnn.core.sizes import Dim, equal

Shape: TypeAlias = tuple[Dim, ...]
Operand: TypeAlias = Union["Node", float]

BOOL, F32, S32, S64 = np.dtype(bool), np.dtype(np.float32), np.dtype(np.int32), np.dtype(np.int64)


class Type(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]

    def __repr__(self) -> str:
        return f"{dtype_name(self.dtype)}{list(self.shape)}"


@functools.cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    """NumPy takes microseconds to spell it."""
    return str(dtype)


@dataclass(frozen=True)
class Operator:
    """All that is known of an operator. Each function also gets the node's attributes by name."""

    kind: str
    """leaf, elementwise, view, move, reduce, product or control."""
    infer: Callable[..., Type | list[Type]]
    """From the input nodes, the type, or the types of several results. It refuses what does not
    fit, and generated code relies on that."""
    numpy: Callable[..., Any]
    """The meaning, on arrays."""
    pullback: Callable[..., Sequence["Node | None"]] | None = None
    """From the result's gradient, the result and the inputs: each input's gradient, or None."""
    emit: Callable[..., Value] | None = None
    """For an elementwise operator, the code, on traced vectors."""
    view: Callable[..., tuple[Dim, Shape] | None] | None = None
    """For a view, its offset and strides, from the input and its strides. None if it has none."""
    cycles: float = 0.5
    """For an elementwise operator, about what its code takes for each vector."""


TABLE: dict[str, Operator] = {}


@dataclass(frozen=True, eq=False)
class Node:
    op: str
    inputs: tuple["Node", ...]
    attrs: Mapping[str, Any]
    shape: Shape
    dtype: np.dtype[Any]
    results: tuple[Type, ...]
    """Of a node that has several, which `item` nodes pick."""
    digest: str
    """Equal for equal structures, in any process."""
    signature: str
    """All of that structure but the inputs."""

    __array_ufunc__ = None

    def __repr__(self) -> str:
        return f"<{self.op} {self.type} {self.digest}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unique, (self.op, self.inputs, self.attrs, self.types, self.signature)

    def __bool__(self) -> NoReturn:
        raise TypeError("a node has no value yet")

    @property
    def operator(self) -> Operator:
        return TABLE[self.op]

    @property
    def kind(self) -> str:
        return TABLE[self.op].kind

    @property
    def type(self) -> Type:
        return Type(self.shape, self.dtype)

    @property
    def types(self) -> tuple[Shape, np.dtype[Any], tuple[Type, ...]]:
        return self.shape, self.dtype, self.results

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return volume(self.shape)

    @lazy
    def number(self) -> float | None:
        """What every element is, if the node is one constant, broadcast."""
        if self.op == "constant" and self.size == 1:
            return self.attrs["value"].array.item()
        below = self
        while below.kind == "view" and "number" not in vars(below):  # a chain may be of any length
            below = below.inputs[0]
        return None if below is self else below.number

    def on(self, *inputs: "Node") -> "Node":
        """The same operator on other inputs."""
        if inputs == self.inputs:
            return self
        if [x.types for x in inputs] != [x.types for x in self.inputs]:
            return apply(self.op, *inputs, **self.attrs)
        return _unique(self.op, inputs, self.attrs, self.types, self.signature)

    def __add__(self, other: Operand) -> "Node":
        return elementwise("add", self, other)

    def __sub__(self, other: Operand) -> "Node":
        return elementwise("subtract", self, other)

    def __rsub__(self, other: float) -> "Node":
        return elementwise("subtract", other, self)

    def __mul__(self, other: Operand) -> "Node":
        return elementwise("multiply", self, other)

    def __truediv__(self, other: Operand) -> "Node":
        return elementwise("divide", self, other)

    def __rtruediv__(self, other: float) -> "Node":
        return elementwise("divide", other, self)

    def __neg__(self) -> "Node":
        return elementwise("negative", self)

    def __abs__(self) -> "Node":
        return elementwise("abs", self)

    def __lt__(self, other: Operand) -> "Node":
        return elementwise("less", self, other)

    def __le__(self, other: Operand) -> "Node":
        return elementwise("less_equal", self, other)

    def __gt__(self, other: Operand) -> "Node":
        return elementwise("less", other, self)

    def __ge__(self, other: Operand) -> "Node":
        return elementwise("less_equal", other, self)

    def equals(self, other: Operand) -> "Node":
        return elementwise("equal", self, other)

    def __and__(self, other: Operand) -> "Node":
        return elementwise("and", self, other)

    def __or__(self, other: Operand) -> "Node":
        return elementwise("or", self, other)

    def __invert__(self) -> "Node":
        return elementwise("not", self)

    def __matmul__(self, other: "Node") -> "Node":
        """For two or more axes each. Those before the last two are broadcast."""
        batch = common_shape([self.shape[:-2], other.shape[:-2]])
        return apply("matmul", *(broadcast(x, batch + x.shape[-2:]) for x in (self, other)))

    __radd__, __rmul__ = __add__, __mul__


class ConstantData:
    """A constant's array, which nobody writes, compared by its content."""

    def __init__(self, array: Array) -> None:
        self.array = array
        content = hashlib.sha256(array.reshape(-1).view(np.uint8).data).hexdigest()[:32]
        self._text = f"{dtype_name(array.dtype)}{list(array.shape)} {content}"

    def __repr__(self) -> str:
        return self._text


_NODES = InternTable[Node]()


def apply(op: str, *inputs: Node, **attrs: Any) -> Node:
    """The one node of this operator on these inputs. The `repr` of attributes must tell all."""
    # Also for a node that exists: its shape rule may leave guards that this plan needs.
    inferred = TABLE[op].infer(*inputs, **attrs)
    types = (*inferred, ()) if isinstance(inferred, Type) else ((), BOOL, tuple(inferred))
    return _unique(op, inputs, attrs, types, repr((op, sorted(attrs.items()), inferred)))


def _unique(
    op: str,
    inputs: tuple[Node, ...],
    attrs: Mapping[str, Any],
    types: tuple[Shape, np.dtype[Any], tuple[Type, ...]],
    signature: str,
) -> Node:
    text = signature + "".join([x.digest for x in inputs])
    digest = hashlib.sha256(text.encode()).hexdigest()[:32]
    if (known := _NODES.get(digest)) is not None:
        return known
    return _NODES.intern(digest, Node(op, inputs, attrs, *types, digest, signature))


def parameter(name: str, shape: Iterable[Dim], dtype: DTypeLike = F32) -> Node:
    """An input of a graph."""
    return apply("parameter", name=name, type=Type(tuple(shape), np.dtype(dtype)))


def like(x: Node, name: str) -> Node:
    """A parameter of the same type."""
    return parameter(name, x.shape, x.dtype)


def name_of(parameter: Node) -> str:
    return parameter.attrs["name"]


def constant(value: ArrayLike, dtype: DTypeLike | None = None) -> Node:
    with np.errstate(over="ignore"):
        array = np.array(value, dtype, order="C")
    array.flags.writeable = False
    return apply("constant", value=ConstantData(array))


def full(shape: Iterable[Dim], number: float, dtype: DTypeLike = F32) -> Node:
    return broadcast(constant(number, dtype), shape)


def elementwise(op: str, *operands: Operand, **attrs: Any) -> Node:
    """Operands are broadcast against each other. Numbers take the type of the last node."""
    nodes = [x for x in operands if isinstance(x, Node)]
    shape, dtype = nodes[0].shape, nodes[-1].dtype
    if any(x.shape != shape for x in nodes):
        shape = common_shape([x.shape for x in nodes])
    inputs = [broadcast(x if isinstance(x, Node) else constant(x, dtype), shape) for x in operands]
    node = apply(op, *inputs, **attrs)
    for side, neutral in _NEUTRAL.get(op, ()):
        if inputs[side].number == neutral:
            return inputs[1 - side]
    return node


_NEUTRAL = {"add": [(0, 0), (1, 0)], "subtract": [(1, 0)], "multiply": [(0, 1), (1, 1)]}


def reshape(x: Node, shape: Iterable[Dim]) -> Node:
    shape = tuple(shape)
    x = x.inputs[0] if x.op == "reshape" else x
    if shape == x.shape:
        return x
    node = apply("reshape", x, shape=shape)
    return full(shape, x.number, x.dtype) if x.op == "broadcast" and x.number is not None else node


def broadcast(x: Node, shape: Iterable[Dim]) -> Node:
    """As in NumPy, axes are added in front. The node itself keeps the number of axes."""
    shape = tuple(shape)
    if shape == x.shape:
        return x
    if x.ndim > len(shape):
        raise InvalidArguments(f"cannot broadcast {list(x.shape)} to {list(shape)}")
    padded = (1,) * (len(shape) - x.ndim) + x.shape
    # Sizes that are equal under a guard, and differ in form, take the form that is wanted.
    narrow = tuple(
        1 if old == 1 else new if old == new or equal(old, new) else 1 if equal(old, 1) else old
        for old, new in zip(padded, shape, strict=True)
    )
    if x.op == "broadcast" and narrow == padded:
        x = x.inputs[0]
        narrow = (1,) * (len(shape) - x.ndim) + x.shape
    x = reshape(x, narrow)
    return x if narrow == shape else apply("broadcast", x, shape=shape)


def common_shape(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    common: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if common[axis] == 1:
                common[axis] = size
            elif size not in (1, common[axis]) and not equal(size, common[axis]):
                if equal(common[axis], 1):
                    common[axis] = size
                elif not equal(size, 1):
                    listed = " and ".join(str(list(shape)) for shape in shapes)
                    raise InvalidArguments(f"the shapes {listed} do not broadcast")
    return tuple(common)


def volume(shape: Iterable[Dim]) -> Dim:
    return math.prod(shape)


def with_axis(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def are_equal(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(equal, a, b))


def require(is_right: bool, op: str, *inputs: Node, **attrs: Any) -> None:
    """For shape rules."""
    if not is_right:
        given = [*(str(x.type) for x in inputs), *(f"{k}={v}" for k, v in attrs.items())]
        raise InvalidArguments(f"{op} cannot take {', '.join(given)}")
