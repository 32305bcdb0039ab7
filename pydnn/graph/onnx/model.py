"""An ONNX model as plain values: its operations in order, with attributes and constants decoded."""

import contextlib
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx

import pydnn.graph as G
from pydnn.core.dtypes import Array
from pydnn.core.errors import Error, InvalidArguments
from pydnn.core.lazy import lazy
from pydnn.graph.onnx.tensors import dtype_of

Constants: TypeAlias = Mapping[str, G.Node | Array]
"""An array stays one only if graphs lack its type."""


@dataclass(frozen=True, eq=False)
class Operation:
    """A node of the file. An input or output that is left out is ""."""

    op_type: str
    domain: str
    opsets: Mapping[str, int]
    label: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: Mapping[str, Any]
    """Numbers, strings, arrays, bodies, and tuples of those."""
    function: "Body | None"
    """The model's own definition of this operator."""
    proto: onnx.NodeProto

    @property
    def opset(self) -> int:
        return self.opsets.get(self.domain, 0)

    @property
    def name(self) -> str:
        return f"{self.domain}.{self.op_type}" if self.domain else self.op_type

    @property
    def bodies(self) -> list["Body"]:
        return [value for value in self.attrs.values() if isinstance(value, Body)]

    @lazy
    def reads(self) -> tuple[str, ...]:
        captured = (name for body in self.bodies for name in body.captured)
        return tuple(dict.fromkeys(filter(None, (*self.inputs, *captured))))


@dataclass(frozen=True, eq=False)
class Body:
    """A graph or a function. Only the operations that the outputs need are kept."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: Constants
    operations: tuple[Operation, ...]
    declared: tuple["Port", ...] = ()
    """A graph's outputs."""

    @lazy
    def captured(self) -> tuple[str, ...]:
        """What it reads of the graphs around it."""
        own = {*self.inputs, *self.constants, *(y for op in self.operations for y in op.outputs)}
        read = [*(x for op in self.operations for x in op.reads), *self.outputs]
        return tuple(name for name in dict.fromkeys(read) if name and name not in own)

    def part(self, inputs: Sequence[str], outputs: Sequence[str]) -> "Body":
        """What leads from some values to others."""
        needed, given, kept = {*outputs}, {*inputs}, []
        for op in reversed(self.operations):
            if any(name in needed and name not in given for name in op.outputs):
                needed.update(op.reads)
                kept.append(op)
        constants = {x: self.constants[x] for x in needed - given if x in self.constants}
        return Body(tuple(inputs), tuple(outputs), constants, tuple(reversed(kept)))

    def walk(self) -> Iterator[Operation]:
        """All operations, at any depth."""
        for op in self.operations:
            yield op
            for body in [op.function] if op.function else op.bodies:
                yield from body.walk()


class Port(NamedTuple):
    """An input or output as the file declares it. None stands for whatever it leaves open."""

    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[int | str | None, ...] | None

    @classmethod
    def of(cls, value: onnx.ValueInfoProto) -> "Port":
        tensor = value.type.tensor_type
        shape = tuple(
            dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else name or None
            for dim in tensor.shape.dim
            for name in [str(dim.dim_param)]
        )
        dtype = dtype_of(tensor.elem_type) if tensor.elem_type else None
        return cls(value.name, dtype, shape if tensor.HasField("shape") else None)


@dataclass(frozen=True, eq=False)
class Model:
    body: Body
    inputs: tuple[Port, ...]
    overridable: tuple[Port, ...]
    """Inputs that have an initializer."""
    outputs: tuple[Port, ...]
    metadata: Mapping[str, Any]


@contextlib.contextmanager
def blaming(cause: str) -> Iterator[None]:
    """What other libraries raise about a model's content is the model's fault."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        detail = textwrap.shorten(str(error), 300)
        raise InvalidArguments(f"{cause} ({type(error).__name__}: {detail})") from error
