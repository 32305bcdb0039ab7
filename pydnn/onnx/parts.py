"""A part of a model that is one graph, and what a plan for it assumes of its inputs.

The inputs of a call have a *kind*: their types and ranks, and the values of those that decide a
shape or a branch. All else that a plan depends on is a row of *numbers*: the size of each axis, and
each element of the short vectors of integers that decide. A plan has a constant or a symbol for
each.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.core.sizes import Dim
from pydnn.frontends.onnx.model import Body, Port

if TYPE_CHECKING:
    from pydnn.frontends.onnx.entry import Reading

_MOST_FREE_VALUES = 16


class InputKind(NamedTuple):
    dtype: np.dtype[Any]
    numbers: int
    """How many of the row are its own."""
    shape: tuple[int, ...] | None = None
    """Only an input that decides has one, and its numbers are then its elements."""
    value: bytes | None = None
    """An input that decides and has no numbers has this instead."""


Kinds: TypeAlias = tuple[InputKind, ...]


def kinds_and_numbers(
    arrays: Sequence[Array], deciding: Collection[int]
) -> tuple[Kinds, tuple[int, ...]]:
    kinds, numbers = list[InputKind](), list[int]()
    for index, x in enumerate(arrays):
        if index not in deciding:
            kinds.append(InputKind(x.dtype, x.ndim))
            numbers += x.shape
        elif x.dtype.kind == "i" and 0 < x.size <= _MOST_FREE_VALUES:
            kinds.append(InputKind(x.dtype, x.size, x.shape))
            numbers += x.ravel().tolist()
        else:
            kinds.append(InputKind(x.dtype, 0, x.shape, x.tobytes()))
    return tuple(kinds), tuple(numbers)


class Origin(NamedTuple):
    """Where a number comes from."""

    input: int
    index: int  # type: ignore[assignment]
    is_axis: bool
    is_users: bool
    """Whether the input is one of the model's own."""
    declared: int | str | None
    """What the file says of the axis."""


@dataclass(frozen=True)
class Subgraph:
    name: Hashable
    """It is the same in any process, and tells the parts of one model apart."""
    inputs: tuple[str, ...]
    body: Callable[[], Body]
    """Calling it may parse the model."""
    ports: Mapping[str, Port] = field(default_factory=dict)
    has_sizes_from_data: bool = False
    """Whether data decides sizes somewhere in the model, which users then cannot warm up."""

    def origins(self, kinds: Kinds) -> Iterator[Origin]:
        for place, (name, kind) in enumerate(zip(self.inputs, kinds, strict=True)):
            port, is_axis = self.ports.get(name), kind.shape is None
            shape = port.shape if port and is_axis and port.shape else ()
            for index in range(kind.numbers):
                declared = shape[index] if len(shape) == kind.numbers else None
                yield Origin(place, index, is_axis, port is not None, declared)

    def reading(self, kinds: Kinds, dims: Sequence[Dim]) -> "Reading":
        """Its graph, with these in place of the numbers. It may raise `Interrupted`."""
        import pydnn.graph as G  # A model whose plans are in the cache needs none of these.
        from pydnn.frontends.onnx.entry import parameter, read
        from pydnn.frontends.onnx.known import from_dims
        from pydnn.frontends.onnx.tensors import is_supported, literal

        inputs, rest = dict[str, G.Node | Array](), iter(dims)
        for name, (dtype, count, shape, value) in zip(self.inputs, kinds, strict=True):
            own = tuple(next(rest) for _ in range(count))
            if not is_supported(dtype):
                inputs[name] = np.empty(0, dtype)
            elif shape is None:
                inputs[name] = parameter(name, own, dtype)
            elif value is None:
                inputs[name] = G.cast(G.reshape(from_dims(own), shape), dtype)
            else:
                inputs[name] = G.reshape(literal(np.frombuffer(value, dtype)), shape)
        return read(self.body(), inputs)


class Adaptation(NamedTuple):
    """How a graph's inputs and outputs stand to those of its part."""

    taken: tuple[int, ...]
    """The inputs that it takes."""
    widened: tuple[int, ...]
    """Those of them that it takes as f32, though they come in 16 bits."""
    narrowed: tuple[np.dtype[Any] | None, ...]
    """For each output, the 16-bit type that it has in the model, if the graph gives f32 for
    that."""

    @classmethod
    def of(cls, part: Subgraph, kinds: Kinds, reading: "Reading") -> "Adaptation":
        graph = reading.graph
        dtypes = {part.inputs.index(x.attrs["name"]): x.dtype for x in graph.inputs}
        widened = (place for place, dtype in dtypes.items() if dtype != kinds[place].dtype)
        pairs = zip(graph.outputs, reading.dtypes, strict=True)
        narrowed = (None if y.dtype == dtype else dtype for y, dtype in pairs)
        return cls(tuple(dtypes), tuple(widened), tuple(narrowed))
