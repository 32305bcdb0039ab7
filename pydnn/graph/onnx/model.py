"""An ONNX model as plain values: its operations in order, with attributes and constants decoded."""

import contextlib
import dataclasses
import graphlib
import heapq
import os
import textwrap
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
from onnx import AttributeProto

import pydnn.graph as G
from pydnn.core.dtypes import Array
from pydnn.core.errors import Error, InvalidArguments
from pydnn.core.lazy import lazy
from pydnn.graph.onnx.tensors import Tensors, dtype_of, is_supported, literal

Source: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto
Constants: TypeAlias = Mapping[str, G.Node | Array]
"""An array stays one only if graphs lack its type."""

_MOST_EXPANDED = 1 << 26
"""Bytes of nodes. Functions that call each other twice double them at each level."""
_NODE_BYTES = 2048
"""What a node costs, whatever its size in the file."""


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


def load(source: Source) -> Model:
    path = source if isinstance(source, str | os.PathLike) else None
    if path is not None:
        with open(path, "rb") as file:
            source = file.read()
    if not isinstance(source, bytes | bytearray | memoryview | onnx.ModelProto):
        raise InvalidArguments(
            f"model: expected a path, bytes or a ModelProto, got {type(source).__name__}"
        )
    with blaming(f"{'model' if path is None else os.fspath(path)}: not a valid ONNX model"):
        is_parsed = isinstance(source, onnx.ModelProto)
        proto: Any = source if is_parsed else onnx.ModelProto.FromString(bytes(source))
        if not proto.HasField("graph") or not proto.opset_import:
            raise InvalidArguments("the ONNX model is cut short: it lacks its graph or its opsets")
        body = Parser(Tensors(path), proto.functions).graph(proto.graph, opsets_of(proto), {})
        if body.captured:
            raise InvalidArguments(f"nothing in the model defines {body.captured[0]!r}")
        ports = [Port.of(value) for value in proto.graph.input]
        metadata = {
            "producer_name": proto.producer_name,
            "graph_name": proto.graph.name,
            "domain": proto.domain,
            "description": proto.doc_string,
            "graph_description": proto.graph.doc_string,
            "version": proto.model_version,
            "custom_metadata_map": {entry.key: entry.value for entry in proto.metadata_props},
        }
        return Model(
            body,
            tuple(port for port in ports if port.name not in body.constants),
            tuple(port for port in ports if port.name in body.constants),
            body.declared,
            metadata,
        )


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


def opsets_of(proto: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in proto.opset_import}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


Arguments: TypeAlias = Mapping[str, AttributeProto]
"""The attributes of the call whose function is being parsed."""


class Parser:
    def __init__(self, tensors: Tensors, functions: Iterable[onnx.FunctionProto] = ()) -> None:
        self._tensors, self._expanded = tensors, 0
        self._functions = {(_domain(f.domain), f.name, f.overload): f for f in functions}
        self._bodies: dict[object, tuple[Body, int]] = {}
        self._defined = sum(function.ByteSize() for function in self._functions.values())

    def graph(self, proto: onnx.GraphProto, opsets: Mapping[str, int], given: Arguments) -> Body:
        arrays = {each.name: _held(self._tensors.dense(each)) for each in proto.initializer}
        for each in proto.sparse_initializer:
            arrays[each.values.name] = _held(self._tensors.sparse(each))
        inputs, outputs = ([value.name for value in side] for side in (proto.input, proto.output))
        operations = [self._operation(node, opsets, given) for node in proto.node]
        body = _body([x for x in inputs if x not in arrays], outputs, arrays, operations)
        return dataclasses.replace(body, declared=tuple(map(Port.of, proto.output)))

    def function(
        self, proto: onnx.FunctionProto, opsets: Mapping[str, int], given: Arguments
    ) -> Body:
        given = ChainMap(dict(given), {each.name: each for each in proto.attribute_proto})
        opsets = {**opsets, **opsets_of(proto)}
        operations = [self._operation(node, opsets, given) for node in proto.node]
        body = _body(proto.input, proto.output, {}, operations)
        if body.captured:
            raise InvalidArguments(f"{proto.name}: nothing defines {body.captured[0]!r}")
        return body

    def _called(
        self, proto: onnx.FunctionProto, opsets: Mapping[str, int], given: Arguments
    ) -> Body:
        """Calls that are alike share a body, but each counts toward the limit."""
        key = id(proto), *((name, each.SerializeToString()) for name, each in given.items())
        if key in self._bodies:
            self._expanded += self._bodies[key][1]
        else:
            before = self._expanded
            self._expanded += proto.ByteSize() + sum(each.ByteSize() for each in given.values())
            self._expanded += _NODE_BYTES * len(proto.node)
            self._bodies[key] = self.function(proto, opsets, given), self._expanded - before
        if self._expanded > _MOST_EXPANDED + self._defined:
            raise InvalidArguments(f"{proto.name}: the model's functions expand too far")
        return self._bodies[key][0]

    def _operation(
        self, node: onnx.NodeProto, opsets: Mapping[str, int], given: Arguments
    ) -> Operation:
        proto = onnx.NodeProto(op_type=node.op_type, domain=_domain(node.domain), name=node.name)
        proto.input.extend(node.input)
        proto.output.extend(node.output)
        attributes = {
            each.name: given[each.ref_attr_name] if each.ref_attr_name else each
            for each in node.attribute
            if not each.ref_attr_name or each.ref_attr_name in given
        }
        for name, attribute in attributes.items():
            is_decoded = node.op_type in ("Constant", "If", "Loop", "Scan")  # and may be large
            proto.attribute.append(AttributeProto(type=attribute.type) if is_decoded else attribute)
            proto.attribute[-1].name = name
        definition = self._functions.get((proto.domain, node.op_type, node.overload))
        return Operation(
            node.op_type,
            proto.domain,
            opsets,
            node.name or f"{node.op_type}({', '.join(filter(None, node.output))})",
            tuple(node.input),
            tuple(node.output),
            {name: self._value(each, opsets, given) for name, each in attributes.items()},
            definition and self._called(definition, opsets, attributes),
            proto,
        )

    def _value(self, attribute: AttributeProto, opsets: Mapping[str, int], given: Arguments) -> Any:
        match attribute.type:
            case AttributeProto.GRAPH:
                return self.graph(attribute.g, opsets, given)
            case AttributeProto.TENSOR:
                return self._tensors.dense(attribute.t)
            case AttributeProto.SPARSE_TENSOR:
                return self._tensors.sparse(attribute.sparse_tensor)
        return plain(attribute)


def plain(attribute: AttributeProto) -> Any:
    def decoded(value: Any) -> Any:
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    value = onnx.helper.get_attribute_value(attribute)
    return tuple(map(decoded, value)) if isinstance(value, list) else decoded(value)


def _held(array: Array) -> G.Node | Array:
    return literal(array) if is_supported(array.dtype) else array


def _body(
    inputs: Sequence[str], outputs: Sequence[str], stored: Constants, nodes: Sequence[Operation]
) -> Body:
    constants, producers, defined = dict(stored), {}, {*inputs, *stored}
    for index, op in enumerate(nodes):
        for name in filter(None, op.outputs):
            if name in defined:
                raise InvalidArguments(f"{op.label}: {name!r} is defined twice")
            defined.add(name)
            if op.name == "Constant":
                constants[name] = _held(_constant(op))
            else:
                producers[name] = index

    sources: dict[int, set[int]] = {}
    waiting = [producers[name] for name in outputs if name in producers]
    while waiting:
        if (index := waiting.pop()) not in sources:
            sources[index] = {producers[x] for x in nodes[index].reads if x in producers}
            waiting += sources[index]
    return Body(tuple(inputs), tuple(outputs), constants, tuple(_in_order(nodes, sources)))


def _in_order(nodes: Sequence[Operation], sources: dict[int, set[int]]) -> Iterator[Operation]:
    """Each after its sources, and otherwise as in the file."""
    sorter, ready = graphlib.TopologicalSorter(sources), list[int]()
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        raise InvalidArguments(f"{nodes[error.args[1][0]].label} depends on itself") from None
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        yield nodes[index := heapq.heappop(ready)]
        sorter.done(index)


def _constant(op: Operation) -> Array:
    ((name, value),) = op.attrs.items()
    dtypes = {"value_float": "f4", "value_int": "i8", "value_string": "O"}
    return np.asarray(value, dtypes.get(name.removesuffix("s")))
