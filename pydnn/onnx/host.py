"""The operations that run between native programs when data decides their shapes, or when their
values are sequences. Their bodies are native programs again."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

import pydnn.graph as G
from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments, Unimplemented
from pydnn.core.sizes import symbol
from pydnn.graph.onnx import Body, Operation
from pydnn.graph.onnx.table import OPERATORS, attributes_of, definition, expect, lack
from pydnn.onnx.compiled import Call, Values

Nesting: TypeAlias = Callable[[Body], tuple[Call, Sequence[str]]]
Attributes: TypeAlias = Mapping[str, Any]


def has(op: Operation) -> bool:
    return (_is_function(op) or op.name in _FUNCTIONS) and not lack(op)


def _is_function(op: Operation) -> bool:
    return op.function is not None or op.name not in OPERATORS


def call(op: Operation, nested: Nesting) -> Call:
    """It takes the values that the operation reads."""
    attrs = attributes_of(op)
    programs = {name: nested(body) for name, body in attrs.items() if isinstance(body, Body)}
    functions: dict[object, tuple[Call, int]] = {}

    def expanded(inputs: list[Any]) -> list[Any]:
        """The standard's functions depend on their inputs' types and ranks."""
        types = tuple(
            G.Type((symbol("n"),) * x.ndim, x.dtype) if isinstance(x, np.ndarray) else None
            for x in inputs
        )
        if types not in functions:
            if (body := definition(op, types)) is None:
                raise Unimplemented(f"{op.label}: {op.name} on these types")
            functions[types] = nested(body)[0], len(body.inputs)
        function, count = functions[types]
        return function(inputs + [None] * (count - len(inputs)))

    def run(values: Values) -> list[Any]:
        known = dict(zip(op.reads, values, strict=True))
        inputs = [known.get(name) for name in op.inputs]
        if _is_function(op):
            return expanded(inputs)
        bodies = {
            name: _closure(program, [known[x] for x in captured])
            for name, (program, captured) in programs.items()
        }
        return _FUNCTIONS[op.name](op, attrs | bodies, *inputs)

    return run


def _closure(program: Call, captured: Values) -> Call:
    return lambda values: program([*values, *captured])


def _branch(op: Operation, attrs: Attributes, condition: Array) -> list[Any]:
    body: Call = attrs["then_branch" if condition.item() else "else_branch"]
    return body([])


def _stacked(op: Operation, turns: Sequence[Values], carried: int) -> list[Array]:
    """The scan outputs. Without a turn, only the file tells their types."""
    if turns:
        return [np.stack(column) for column in zip(*turns, strict=True)]
    ports = op.attrs["body"].declared[carried:]
    shapes = ([n if isinstance(n, int) else 0 for n in port.shape or ()] for port in ports)
    return [np.zeros((0, *n), port.dtype or "f") for n, port in zip(shapes, ports, strict=True)]


def _loop(
    op: Operation, attrs: Attributes, count: Any = None, condition: Any = None, *starts: Any
) -> list[Any]:
    going, carried, turns = np.array(True) if condition is None else condition, [*starts], []
    for index in itertools.count() if count is None else range(count.item()):
        if not going.item():
            break
        going, *results = attrs["body"]([np.array(index, np.int64), going, *carried])
        carried = results[: len(starts)]
        if len(results) > len(starts):
            turns.append(results[len(starts) :])
    return carried + _stacked(op, turns, 1 + len(starts))


def _scan(op: Operation, attrs: Attributes, *inputs: Any) -> list[Any]:
    if op.opset >= 9:
        return _one_scan(op, attrs, inputs)
    lengths, count = inputs[0], len(inputs) - 1 - attrs["num_scan_inputs"]
    attrs, steps, rows = {**attrs, "scan_input_directions": attrs.get("directions")}, 0, []
    for row, parts in enumerate(zip(*inputs[1:], strict=True)):
        steps = len(parts[-1])
        length = steps if lengths is None else lengths[row]
        expect(0 <= length <= steps, f"{op.label}: a length is out of range")
        starts = [np.asarray(x) for x in parts[:count]]
        results = _one_scan(op, attrs, [*starts, *(x[:length] for x in parts[count:])])
        padded = (
            np.pad(y, [(0, steps - length)] + [(0, 0)] * (y.ndim - 1)) for y in results[count:]
        )
        rows.append([*results[:count], *padded])
    return [np.stack(column) for column in zip(*rows, strict=True)]


def _one_scan(op: Operation, attrs: Attributes, inputs: Values) -> list[Any]:
    def ways(side: str) -> Any:
        lists = (attrs.get(f"scan_{side}_{word}") for word in ("axes", "directions"))
        return zip(*(each or itertools.repeat(0) for each in lists), strict=False)

    count = len(inputs) - attrs["num_scan_inputs"]
    sequences = [
        np.moveaxis(x, axis, 0)[:: -1 if is_reversed else 1]
        for x, (axis, is_reversed) in zip(inputs[count:], ways("input"), strict=False)
    ]
    states, turns = [*inputs[:count]], []
    for frames in zip(*sequences, strict=True):
        results = attrs["body"]([*states, *map(np.asarray, frames)])
        states = results[:count]
        turns.append(results[count:])
    return states + [
        np.moveaxis(y[:: -1 if is_reversed else 1], 0, axis)
        for y, (axis, is_reversed) in zip(_stacked(op, turns, count), ways("output"), strict=False)
    ]


def _top_k(op: Operation, attrs: Attributes, x: Array, k: Any = None) -> list[Any]:
    axis, count = attrs["axis"], attrs["k"] if k is None else k.item()
    expect(0 <= count <= x.shape[axis], f"{op.label}: k is {count}, for {x.shape[axis]} elements")
    keys = x if not attrs.get("largest", 1) else ~x if x.dtype.kind in "iu" else -x
    places = np.argsort(keys, axis, kind="stable").take(np.arange(count), axis).astype(np.int64)
    return [np.take_along_axis(x, places, axis), places]


def _position(op: Operation, position: Array, sequence: list[Array], beyond: int = 0) -> int:
    if not -len(sequence) <= position.item() < len(sequence) + beyond:
        raise InvalidArguments(f"{op.label}: an index is out of range")
    return int(position.item())


def _insert(
    op: Operation, attrs: Attributes, xs: list[Array], x: Array, at: Any = None
) -> list[Any]:
    place = len(xs) if at is None else _position(op, at, xs, 1)
    return [[*xs[:place], x, *xs[place:]]]


def _split(op: Operation, attrs: Attributes, x: Array, split: Any = None) -> list[Any]:
    size = x.shape[axis := attrs["axis"]]
    if split is None and not attrs["keepdims"]:
        return [[*map(np.asarray, np.moveaxis(x, axis, 0))]]
    if split is None or not split.ndim:
        starts = range(0, size, step := 1 if split is None else split.item())
        split = np.array([min(step, size - start) for start in starts], int)
    expect(split.sum() == size and (split >= 0).all(), f"{op.label}: cannot split {size} so")
    return [np.split(x, split.cumsum(), axis)[:-1]]


_FUNCTIONS: dict[str, Callable[..., list[Any]]] = {
    "If": _branch,
    "Loop": _loop,
    "Scan": _scan,
    "TopK": _top_k,
    "Identity": lambda op, attrs, x: [x],
    "SequenceEmpty": lambda op, attrs: [[]],
    "SequenceConstruct": lambda op, attrs, *parts: [[*parts]],
    "SequenceInsert": _insert,
    "SequenceAt": lambda op, attrs, xs, at: [xs[_position(op, at, xs)]],
    "SequenceLength": lambda op, attrs, xs: [np.array(len(xs), np.int64)],
    "SplitToSequence": _split,
    "ConcatFromSequence": lambda op, attrs, xs: [
        (np.stack if attrs["new_axis"] else np.concatenate)(xs, attrs["axis"])
    ],
}
