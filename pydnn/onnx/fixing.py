"""A model with all that an export must know of its inputs: shapes, ranges of sizes, and values."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pydnn.codegen.export.bundle import FreeSize
from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments, Unimplemented
from pydnn.core.sizes import Dim, substitute, symbol
from pydnn.core.values import integer, mapping, sequence, unknown
from pydnn.frontends.onnx.entry import Reading
from pydnn.frontends.onnx.model import Interrupted, Port
from pydnn.graph.streaming import TIME
from pydnn.onnx import feeds
from pydnn.onnx.feedback import opened_along
from pydnn.onnx.opening import OpenModel
from pydnn.onnx.parts import InputKind

_MOST_COMBINATIONS = 1 << 21
_LARGEST_SIZE = 1 << 30
_SOME_FRAMES = 1920


class FixedModel:
    """`ports` are the inputs that a call takes or keeps, and `shapes` has theirs by name."""

    def __init__(
        self,
        opened: OpenModel,
        shapes: object,
        sizes: object,
        values: object,
        fed: Sequence[object],
        axes: Mapping[str, int],
    ) -> None:
        """`fed` names inputs that take an output, which may also be initializers. `axes` are those
        of time, if it is to be streamed along them."""
        interface = opened.interface
        interface = interface._replace(inputs=(*(opened_along(x, axes) for x in interface.inputs),))
        known = {port.name: port for port in (*interface.inputs, *interface.overridable)}
        given, fixed = by_name("shapes", shapes, known), by_name("values", values, known)
        for name in axes.keys() & fixed:
            raise InvalidArguments(f"values: {name!r} runs along time")
        self.sizes = _free_sizes(sizes)
        used = [
            x for x in known.values() if x in interface.inputs or x.name in (*fed, *given, *fixed)
        ]
        for port in (
            port for port in (*used, *interface.outputs) if port.dtype is None and port.type
        ):
            raise Unimplemented(f"{port.name}: an export takes only tensors, got {port.type}")
        self.values = {
            name: fixed_value(known[name], x, given.get(name)) for name, x in fixed.items()
        }
        self.ports = [port for port in used if port.name not in fixed]
        self._axes, self.chunk = axes, _chunk(given, axes)
        """Its length, if that is given."""
        self.shapes = self._shapes(given)
        self.subgraph = opened.part(used)
        self._kinds = tuple(
            InputKind(x.dtype, 0, x.shape, x.tobytes())
            if (x := self.values.get(port.name)) is not None
            else InputKind(np.dtype(port.dtype), len(self.shapes[port.name]))
            for port in used
        )

    def reading(self, fixed: Mapping[str, int]) -> Reading:
        """The graph, with these values for some of the free sizes. Call it under `guarding`."""
        dims = [substitute(size, fixed) for port in self.ports for size in self.shapes[port.name]]
        with _in_one_graph():
            return self.subgraph.reading(self._kinds, dims)

    def reading_along(self) -> Reading:
        """The graph over whole sequences. Call it under `guarding`."""
        dims = [
            TIME if axis == self._axes.get(port.name) else size
            for port in self.ports
            for axis, size in enumerate(self.shapes[port.name])
        ]
        with _in_one_graph():
            return self.subgraph.reading(self._kinds, dims)

    def _shapes(self, given: Mapping[str, Any]) -> dict[str, tuple[Dim, ...]]:
        """A size that the file names has the same value in all inputs."""
        symbols = {size.name: symbol(size.symbol) for size in self.sizes}
        shapes = {x.name: _shape(x, given[x.name], symbols) for x in self.ports if x.name in given}
        named = dict[object, Dim](symbols.items())
        for port in self.ports:
            pairs = zip(port.shape or (), shapes.get(port.name, ()), strict=False)
            named |= {name: size for name, size in pairs if isinstance(name, str)}
        for port in (port for port in self.ports if port.name not in shapes):
            own = [n if isinstance(n, int) else named.get(n) for n in port.shape or ()]
            if own and port.name in self._axes:
                own[self._axes[port.name]] = _SOME_FRAMES
            if port.shape is None or None in own:
                example = "x".join(str(1 if n is None else n) for n in own) or "1x512"
                raise InvalidArguments(
                    f"{port.name}: the file leaves its shape open, as {feeds.described(port)}; "
                    f"give it in `shapes`, as in --shape {port.name}:{example}"
                )
            shapes[port.name] = tuple(size for size in own if size is not None)
        for name, size in symbols.items():
            if not any(size in shape for shape in shapes.values()):
                raise InvalidArguments(f"sizes: no input's shape has {name!r}")
        return shapes


@contextlib.contextmanager
def _in_one_graph() -> Iterator[None]:
    try:
        yield
    except Interrupted as stop:
        if stop.inputs:
            raise InvalidArguments(
                f"{stop.op.label}: the input {stop.inputs[0]!r} decides a shape or a branch; "
                f"fix it in `values`, as in --value {stop.inputs[0]}:16000"
            ) from None
        cause = stop.unsupported or "it draws random numbers, or data decides a shape there"
        raise Unimplemented(
            f"{stop.op.label}: it would need Python during a call: {cause}"
        ) from None


def by_name(option: str, given: object, names: Mapping[str, object]) -> Mapping[str, Any]:
    found = mapping(option, {} if given is None else given)
    for name in found.keys() - names.keys():
        raise unknown(option, name, names)
    return found


def fixed_value(port: Port, given: object, shape: Any) -> Array:
    """One number fills the whole input, and a flat list is taken in order."""
    value: Array = feeds.as_value(port, given)
    shape = port.shape if shape is None else sequence(f"shapes: {port.name}", shape)
    is_known = shape is not None and all(isinstance(size, int | np.integer) for size in shape)
    if is_known and value.ndim <= 1 and value.size in (1, math.prod(shape)):
        value = np.resize(value, shape)
    feeds.check([port], [value])
    return value


def _chunk(shapes: Mapping[str, Any], axes: Mapping[str, int]) -> int | None:
    lengths = set[int]()
    for name in axes.keys() & shapes:
        if len(shape := sequence(f"shapes: {name}", shapes[name])) <= axes[name]:
            raise InvalidArguments(
                f"shapes: {name}: there is no axis {axes[name]} in {list(shape)}"
            )
        lengths.add(integer(f"shapes: {name}: the length of a chunk", shape[axes[name]], least=1))
    if len(lengths) > 1:
        raise InvalidArguments(f"shapes: expected one length along time, got {sorted(lengths)}")
    return lengths.pop() if lengths else None


def _free_sizes(sizes: object) -> tuple[FreeSize, ...]:
    sizes = mapping("sizes", {} if sizes is None else sizes)
    for name, values in sizes.items():
        is_range = isinstance(values, range) and values and values.step > 0
        if not (
            isinstance(name, str) and is_range and values[0] >= 0 and values[-1] < _LARGEST_SIZE
        ):
            raise InvalidArguments(
                f"sizes: expected a name with a range such as range(1, 33), got {name!r}: "
                f"{values!r}"
            )
    if math.prod(map(len, sizes.values())) > _MOST_COMBINATIONS:
        raise InvalidArguments(
            f"sizes: expected at most {_MOST_COMBINATIONS:,} combinations of values"
        )
    return tuple(FreeSize(name, f"n{index}", sizes[name]) for index, name in enumerate(sizes))


def _shape(port: Port, given: object, symbols: Mapping[str, Dim]) -> tuple[Dim, ...]:
    option, dims = f"shapes: {port.name}", list[Dim]()
    for size in sequence(option, given):
        if isinstance(size, str) and size not in symbols:
            raise InvalidArguments(
                f"{option}: the size {size!r} needs a range in `sizes`, as in --size {size}:1..32"
            )
        dims.append(symbols[size] if isinstance(size, str) else integer(option, size))
    declared = dims if port.shape is None else port.shape
    if len(declared) != len(dims) or any(
        isinstance(a, int) and a != b for a, b in zip(declared, dims, strict=True)
    ):
        raise InvalidArguments(
            f"{option}: expected {feeds.described(port)}, got {list(sequence(option, given))}"
        )
    return tuple(dims)
