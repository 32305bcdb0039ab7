"""ONNX's operators, each a function from nodes to nodes.

Inputs arrive by position, and attributes by name, with the defaults of their opset. So where an
attribute became an input, one parameter serves both. A parameter `op` gets the operation itself.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import onnx
from onnx.defs import OpSchema

import pydnn.graph as G
from pydnn.core.errors import InvalidArguments, Unimplemented
from pydnn.frontends.onnx.known import Numbers, ints
from pydnn.frontends.onnx.model import Body, Operation
from pydnn.frontends.onnx.parser import Parser, plain
from pydnn.frontends.onnx.tensors import Tensors

Function = TypeVar("Function", bound=Callable[..., Any])
OLDEST_OPSET = 7
_NEWEST_OPSETS = {"": 29, "com.microsoft": 1}
"""By domain, the last versions that the operators here were written for."""
_OF_ANY_OPSET = ("RNN", "GRU", "LSTM", "BatchNormalization")
_CONTRIBUTED = ("LayerNormalization", "SimplifiedLayerNormalization")
"""ONNX Runtime has these in the standard's domain, also in opsets that lack them."""


class OnnxOperator(NamedTuple):
    function: Callable[..., Any]
    parameters: frozenset[str]
    choices: Mapping[str, Collection[object] | None]
    is_typed: bool
    """It gets f16 values as they are, and gives its results their types."""


OPERATORS: dict[str, OnnxOperator] = {}


def operator(*names: str, is_typed: bool = False, **choices: Any) -> Callable[[Function], Function]:
    """`choices` gives an attribute's values that pydnn has. None stands for all, and serves the
    attributes that the function takes from `op`."""

    def register(function: Function) -> Function:
        entry = OnnxOperator(
            function, frozenset(inspect.signature(function).parameters), choices, is_typed
        )
        OPERATORS.update(dict.fromkeys(names, entry))
        return function

    return register


@functools.lru_cache(1024)
def _schema(op_type: str, opset: int, domain: str) -> Any:
    """An `OpSchema`, whose type stubs are incomplete, or None."""
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def schema_of(op: Operation) -> Any:
    return _schema(op.op_type, op.opset, op.domain)


def _defaults(schema: Any) -> dict[str, onnx.AttributeProto]:
    attributes = schema.attributes if schema else {}
    return {name: a.default_value for name, a in attributes.items() if a.default_value.type}


@functools.lru_cache(1024)
def _default_values(op_type: str, opset: int, domain: str) -> dict[str, Any]:
    return {name: plain(a) for name, a in _defaults(_schema(op_type, opset, domain)).items()}


def attributes_of(op: Operation) -> dict[str, Any]:
    return {**_default_values(op.op_type, op.opset, op.domain), **op.attrs}


def check_opset(op: Operation) -> None:
    """Refuse a node that is newer than both pydnn and the onnx package: it could mean anything."""
    newest = _newest_opset(op.domain)
    if not op.function and 0 < newest < op.opset:
        raise Unimplemented(
            f"{op.label}: it is of opset {op.opset} of {op.domain or 'ai.onnx'}, "
            f"and the newest that pydnn knows is {newest}"
        )


@functools.lru_cache(64)
def _newest_opset(domain: str) -> int:
    """It is 0 for a domain that nothing here knows."""
    _, installed = onnx.defs.C.schema_version_map().get(domain, (0, 0))
    return max(int(installed), _NEWEST_OPSETS.get(domain, 0))


def check(op: Operation) -> None:
    """Refuse a node that the standard does not allow."""
    check_opset(op)
    if op.function or not (schema := schema_of(op)):
        return
    for attribute in op.proto.attribute:
        wanted = schema.attributes.get(attribute.name)
        if wanted and int(wanted.type) != attribute.type:
            raise InvalidArguments(f"{op.label}: {attribute.name} should be {wanted.type.name}")
    for name, attribute in schema.attributes.items():
        if attribute.required and name not in op.attrs:
            raise InvalidArguments(f"{op.label}: {name} is missing")
    for index, formal in enumerate(schema.inputs):
        is_needed = formal.option == OpSchema.FormalParameterOption.Single
        if is_needed and not any(op.inputs[index : index + 1]):
            raise InvalidArguments(f"{op.label}: the input {formal.name} is missing")
    if len(op.inputs) > schema.max_input or len(op.outputs) > schema.max_output:
        raise InvalidArguments(f"{op.label}: it has too many inputs or outputs")


def what_is_unsupported(op: Operation) -> str | None:
    """What pydnn would need to run this operation, if anything."""
    if op.function:
        return None
    schema, entry = schema_of(op), OPERATORS.get(op.name)
    if entry is None:
        body = definition(op, None)
        return op.name if body is None or any(map(what_is_unsupported, body.walk())) else None
    if not op.domain and (schema or op.op_type not in _CONTRIBUTED):
        oldest = _schema(op.op_type, max(op.opset, OLDEST_OPSET), "")
        is_same = schema and oldest and schema.since_version == oldest.since_version
        is_newer = schema and schema.since_version > _NEWEST_OPSETS[""]
        if not schema or is_newer or not (is_same or op.op_type in _OF_ANY_OPSET):
            return f"{op.name} of opset {op.opset}"
    for name, value in op.attrs.items():
        is_known = name in entry.parameters - {"op", "scope"} or name in entry.choices
        if not is_known or (schema and name not in schema.attributes):
            return f"{op.name} with {name}"
        if (choices := entry.choices.get(name)) and not any(
            repr(value) == repr(each) for each in choices
        ):
            return f"{op.name} with {name}={value!r}"
    return None


def definition(op: Operation, types: Sequence[G.Type | None] | None) -> Body | None:
    """The function that the model or the standard gives for an operator. Some depend on the types
    of the inputs. Without `types`, likely ones stand in."""
    if op.function or not (schema := schema_of(op)):
        return op.function
    plain_versions = [v for v in schema.function_opset_versions if v <= op.opset]
    versions = [v for v in schema.context_dependent_function_opset_versions if v <= op.opset]
    if versions:
        protos = _likely_types(op, schema) if types is None else map(_type_proto, types)
        try:
            data = schema.get_context_dependent_function_with_opset_version(
                max(versions), op.proto.SerializeToString(), [p.SerializeToString() for p in protos]
            )
        except (ValueError, RuntimeError, onnx.shape_inference.InferenceError):
            return None
    elif schema.function_opset_versions:
        version = max(plain_versions, default=min(schema.function_opset_versions))
        data = schema.get_function_with_opset_version(version)
    else:
        return None
    function = onnx.FunctionProto.FromString(data)
    for index, name in enumerate(function.output):
        if not any(name in node.output for node in function.node):  # one that op leaves out
            function.output[index] = function.input[0]
    given = _defaults(schema) | {attribute.name: attribute for attribute in op.proto.attribute}
    return Parser(Tensors(None)).function(function, op.opsets, given) if function.node else None


def _type_proto(given: G.Type | None) -> onnx.TypeProto:
    if given is None:
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else None for size in given.shape]
    code = onnx.helper.np_dtype_to_tensor_dtype(given.dtype)
    return onnx.helper.make_tensor_type_proto(code, shape)


def _likely_types(op: Operation, schema: OpSchema) -> Iterable[onnx.TypeProto]:
    for formal in schema.inputs[: len(op.inputs)]:
        yield _type_proto(G.Type((1,) * 4, G.F32 if "tensor(float)" in formal.types else G.S64))


def axis_of(x: G.Node | int, axis: int) -> int:
    """Counted from the front, for a node or a number of axes."""
    rank = x if isinstance(x, int) else x.ndim
    if not -rank <= axis < rank:
        raise InvalidArguments(f"there is no axis {axis} among {rank}")
    return axis % rank


def axes_of(x: G.Node | int, axes: Numbers) -> list[int]:
    found = [axis_of(x, axis) for axis in ints(axes)]
    expect(len(set(found)) == len(found), f"the axes {found} repeat")
    return found


def expect(is_right: object, complaint: str) -> None:
    if not is_right:
        raise InvalidArguments(complaint)


def without(x: G.Node, axes: Collection[int]) -> G.Node:
    return G.reshape(x, (size for axis, size in enumerate(x.shape) if axis not in axes))
