"""The body of a loop, as its kernel knows it: no sizes, so that one kernel serves them all.

`Columns` emits it for a few neighbouring columns of one row, and knows nothing of tiles, time or
threads. Its arguments are `views`, and for each port in `places` an offset and strides.
"""

import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from pydnn.codegen.dsl import (
    F32,
    I8,
    U8,
    Arguments,
    Format,
    Pointer,
    Quantization,
    Span,
    Type,
    Value,
    Variable,
    constant,
    first_lanes,
    fma,
    loop,
    select,
    shuffle,
)
from pydnn.codegen.gemm import gate_columns
from pydnn.codegen.isa import Isa
from pydnn.graph.graph import dependents, in_order, users_of
from pydnn.graph.node import BOOL, TABLE, Node
from pydnn.graph.operators.elementwise import element_of
from pydnn.graph.operators.reductions import COMBINE, identity
from pydnn.graph.recurrence.rows import Row

Walk: TypeAlias = Literal["dense", "padded", "same", "strided", "gate"]
"""How columns lie. Padded ones have room for whole vectors, and a gate is in a tile's order."""

_REDUCTIONS = {combine: reduction for reduction, combine in COMBINE.items()}


class Port(NamedTuple):
    """How a loop reaches one operand."""

    view: int
    rows: Literal["none", "own", "callers", "packed"]
    """Whether the view is a bare address, one of the engine's buffers, any `View`, or packed."""
    storage: Format | Type
    columns: Walk
    gate: tuple[int, int] = (0, 1)
    """Which, of how many."""
    is_far: bool = False
    """Whether it may lie in a distant cache."""

    @property
    def element(self) -> Type:
        return self.storage.element if isinstance(self.storage, Format) else self.storage


class Load(NamedTuple):
    port: Port
    value: Node
    """The parameter that stands for it."""
    is_overwritten: bool


class Put(NamedTuple):
    port: Port
    value: Node
    combine: str | None
    restarts: tuple[int, ...] | None
    """For a reduction that begins here, the outer axes that it runs over."""


class Body(NamedTuple):
    loads: tuple[Load, ...]
    puts: tuple[Put, ...]
    products: tuple[tuple[Node, ...], ...]
    """For each, the parameters that stand for its gates."""
    sums: Type
    axes: int
    """How many lie between the rows and the columns."""
    is_ragged: bool

    @property
    def ports(self) -> list[Port]:
        return [load.port for load in self.loads] + [put.port for put in self.puts]


class Columns:
    """A body at one row and one index of the outer axes."""

    def __init__(
        self, args: Arguments, isa: Isa, body: Body, row: Row, index: Sequence[Value] = ()
    ) -> None:
        self._args, self._lanes, self._body, self._index = args, isa.lanes, body, index
        self._nodes = in_order(put.value for put in body.puts)
        self._users, views = users_of(self._nodes), dict[int, Pointer]()
        self.starts = list[Pointer]()
        """For each port, its first column."""
        for number, port in enumerate(body.ports):
            if port.view not in views:
                views[port.view] = self._view(port, row)
            place = args.scope("places").scope(number)
            offset = sum((i * place.integer(2 + n) for n, i in enumerate(index)), place.integer(0))
            self.starts.append((views[port.view] + offset).view(port.element))
        self._scalars: dict[Node, Value] = {}
        self._totals: dict[int, Variable] = {}

    def begin(self) -> None:
        """Work out once what all columns share, and start the reductions across them."""
        body, span = self._body, Span(constant(0), self._lanes, None)
        varying = [load.value for load in body.loads if load.port.columns != "same"]
        varying += (x for gates in body.products for x in gates)
        not_uniform, values = dependents(self._nodes, varying), dict[Node, Value]()
        for x in self._nodes:
            if x not in not_uniform and x.number is None:
                self._scalars[x] = self._value(x, span, values).lane(0)
        for number, put in enumerate(body.puts, len(body.loads)):
            if put.port.columns == "same":
                self._totals[number] = Variable(self._identity(put, self._lanes))

    def run(self, span: Span, sums: Sequence[Pointer] = ()) -> None:
        """`sums` has each product's for this span, as [vector of columns][gate]."""
        values = {x: scalar.splat(span.lanes) for x, scalar in self._scalars.items()}
        for gates, start in zip(self._body.products, sums, strict=True):
            for gate, x in enumerate(gates):
                values[x] = gate_columns(start, span, gate, len(gates), self._lanes).to(F32)
        for load in self._body.loads:
            if load.is_overwritten:
                self._value(load.value, span, values)
        order = {x: position for position, x in enumerate(self._nodes)}
        puts = enumerate(self._body.puts, len(self._body.loads))
        for number, put in sorted(puts, key=lambda pair: order[pair[1].value]):
            value = self._value(_before_storing(put), span, values)
            if number not in self._totals:
                self._put(number, put, span, value)
                continue
            if span.count is not None:
                is_real = first_lanes(span.count, span.lanes)
                value = select(is_real, value, self._identity(put, span.lanes))
            self._totals[number].value = _combined(put, self._totals[number].value, value)

    def end(self) -> None:
        for number, total in self._totals.items():
            put, value, lanes = (
                self._body.puts[number - len(self._body.loads)],
                total.value,
                self._lanes,
            )
            for shift in range(1, lanes.bit_length()):
                other = shuffle([value], [lane ^ lanes >> shift for lane in range(lanes)])
                value = _combined(put, value, other)
            self._put(number, put, Span(constant(0), lanes, None), value)

    def _view(self, port: Port, row: Row) -> Pointer:
        views = self._args.scope("views")
        if port.rows == "none":
            return views.pointer(port.view, I8)
        if port.rows == "packed":
            return row.of_packed(views.scope(port.view))
        return row.of(views.scope(port.view), port.rows == "callers")

    def _value(self, x: Node, span: Span, values: dict[Node, Value]) -> Value:
        for node in in_order([x], values):
            if node in values:
                continue
            if node.number is not None:
                values[node] = constant(node.number, element_of(node.dtype).vector(span.lanes))
            elif node.op == "parameter":
                number = [load.value for load in self._body.loads].index(node)
                values[node] = self._load(number, node, span)
            else:
                values[node] = self._computed(node, values)
        return values[x]

    def _computed(self, x: Node, values: dict[Node, Value]) -> Value:
        if x.op in ("add", "subtract") and x.dtype.kind == "f":
            for side in (1, 0):
                if (term := x.inputs[side]).op == "multiply" and term not in self._scalars:
                    a, b, c = (values.get(y) for y in (*term.inputs, x.inputs[1 - side]))
                    if len(self._users[term]) == 1 and None not in (a, b):
                        assert a is not None and b is not None and c is not None
                        if x.op == "add":
                            return fma(a, b, c)
                        return fma(-a, b, c) if side else fma(a, b, -c)
        assert x.operator.emit is not None
        return x.operator.emit(*(values[y] for y in x.inputs), **x.attrs)

    def _load(self, number: int, like: Node, span: Span) -> Value:
        port, start = self._body.ports[number], self.starts[number]
        match port.columns:
            case "same":
                stored = start.load().splat(span.lanes)
            case "gate":
                gate, gates = port.gate
                stored = gate_columns(start + span.at * gates, span, gate, gates, self._lanes)
            case "strided":
                vector = Variable(constant(0, port.element.vector(span.lanes)))
                with loop(span.lanes if span.count is None else span.count) as lane:
                    element = self._strided(number, span.at + lane).load()
                    vector.value = vector.value.with_lane(lane, element)
                stored = vector.value
            case _:
                count = None if port.columns == "padded" else span.count
                stored = (start + span.at).load(span.lanes, count)
        if isinstance(port.storage, Format):
            return port.storage.decode(stored, self._quantization(port.storage))
        return stored > 0 if like.dtype == BOOL else stored.to(element_of(like.dtype))

    def _put(self, number: int, put: Put, span: Span, value: Value) -> None:
        port, start = put.port, self.starts[number]
        if put.combine and put.restarts != ():
            total = _combined(put, self._load(number, put.value, span), value)
            firsts = [self._index[axis].equals(0) for axis in put.restarts or ()]
            value = (
                select(functools.reduce(Value.__and__, firsts), value, total) if firsts else total
            )
        if not isinstance(port.storage, Format):
            stored = value.to(U8) if put.value.dtype == BOOL else value
        else:
            if port.columns == "padded" and span.count is not None and port.element != F32:
                # A dot product may read a lane past the last.
                value = select(first_lanes(span.count, span.lanes), value, 0)
            stored = port.storage.encode(value, self._quantization(port.storage))
        if port.columns == "same":
            start.store(stored.lane(0))
        elif port.columns == "strided":
            with loop(span.lanes if span.count is None else span.count) as lane:
                self._strided(number, span.at + lane).store(stored.lane(lane))
        else:
            (start + span.at).store(stored, None if port.columns == "padded" else span.count)

    def _strided(self, number: int, column: Value) -> Pointer:
        stride = self._args.scope("places").scope(number).integer(1)
        return self.starts[number].plus_bytes(column * stride)

    def _quantization(self, format: Format) -> Quantization | None:
        return Quantization.read(self._args) if format.is_quantized else None

    def _identity(self, put: Put, lanes: int) -> Value:
        number = identity(_REDUCTIONS[put.combine or "add"], put.value.dtype)
        return constant(number, element_of(put.value.dtype).vector(lanes))


def _combined(put: Put, a: Value, b: Value) -> Value:
    emit = TABLE[put.combine or "add"].emit
    assert emit is not None
    return emit(a, b)


def _before_storing(put: Put) -> Node:
    """The value, short of a rounding that storing it does anyway."""
    x, storage = put.value, put.port.storage
    x = x.inputs[0] if x.op == "operand" else x
    is_twice = (
        x.op == "rounded" and isinstance(storage, Format) and storage.dtype is x.attrs["dtype"]
    )
    return x.inputs[0] if is_twice and not put.combine else x
