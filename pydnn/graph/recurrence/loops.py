"""From a loop and the places of its operands to a kernel's body and arguments."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from pydnn.codegen.compile import Call
from pydnn.codegen.dsl import F32, Type
from pydnn.codegen.isa import Isa
from pydnn.codegen.runtime import Node as ProgramNode
from pydnn.codegen.runtime import Tensor, parallel, useful_threads
from pydnn.core.arithmetic import Interval, divide
from pydnn.core.sizes import Dim
from pydnn.graph.node import Node, apply, constant, full, parameter, volume
from pydnn.graph.recurrence.body import Body, Load, Port, Put, Walk
from pydnn.graph.recurrence.equations import base_of, has_rows
from pydnn.graph.recurrence.kernels import loop_nest
from pydnn.graph.recurrence.memory import Place, storage_of
from pydnn.graph.recurrence.rows import Rows
from pydnn.graph.recurrence.stages import Loop, Store

Gate = tuple[int, int]


class Bound(NamedTuple):
    body: Body
    arguments: dict[str, Any]
    width: Dim


def bound(
    loop: Loop,
    find: Callable[[Node], tuple[Place, Gate | None]],
    *,
    is_ragged: bool = False,
    sums: Type = F32,
    adds_to: Collection[Node] = (),
    overwritten: Collection[Node] = (),
) -> Bound:
    """`find` gives an operand's place, and its gate if it is in the order of a tile's sums."""
    loads, inner = _scalars(loop).loads, _scalars(loop).values
    operands = [*loads, *(store.to for store in loop.stores)]
    places, gates = zip(*map(find, operands), strict=True)
    shape = loop.shape[has_rows(loop.stores[0].value) :]
    *outer, (width, *steps) = _merged(shape, [place.strides for place in places])
    views = list(dict.fromkeys(_memory(x) for x in operands))

    def port(number: int) -> Port:
        place, gate, step = places[number], gates[number], steps[number]
        is_load = number < len(loads)
        columns: Walk
        if gate:
            columns = "gate"
        elif step == 0 and (is_load or width != 1):
            columns = "same"
        elif step == place.storage.size or width == 1:
            columns = "padded" if place.is_padded else "dense"
        else:
            columns = "strided"
        view = views.index(_memory(operands[number]))
        is_far = place.is_far and bool(loop.products)
        return Port(view, place.rows, place.storage, columns, gate or (0, 1), is_far)

    def put(number: int, store: Store) -> Put:
        combine = store.combine or ("add" if base_of(store.to) in adds_to else None)
        restarts = tuple(axis for axis, (_, *each) in enumerate(outer) if each[number] == 0)
        return Put(port(number), inner[store.value], combine, restarts if store.is_fresh else None)

    body = Body(
        tuple(Load(port(n), inner[x], base_of(x) in overwritten) for n, x in enumerate(loads)),
        tuple(put(number, store) for number, store in enumerate(loop.stores, len(loads))),
        tuple(tuple(inner[x] for x in product.gates) for product in loop.products),
        sums,
        len(outer),
        is_ragged and has_rows(loop.stores[0].value),
    )
    view_of = {_memory(x): place.view for x, place in zip(operands, places, strict=True)}
    arguments = {
        "views": tuple(view_of[x] for x in views),
        "places": tuple(
            (place.offset, steps[number], *(axis[1 + number] for axis in outer))
            for number, place in enumerate(places)
        ),
        "sizes": tuple(size for size, *_ in outer),
    }
    return Bound(body, arguments, width)


def _memory(x: Node) -> Node:
    return x.inputs[0] if x.op == "gate" else base_of(x)


class _Scalars(NamedTuple):
    loads: list[Node]
    values: dict[Node, Node]
    """Each node of a loop as one without a shape."""


@functools.lru_cache(1024)
def _scalars(loop: Loop) -> _Scalars:
    loads, values = loop.loads, dict[Node, Node]()
    for x in [*loads, *(x for product in loop.products for x in product.gates)]:
        values[x] = parameter(f"{len(values)}", (), x.dtype)
    for x in loop.body:
        if x.number is not None:
            values[x] = constant(x.number, x.dtype)
        elif x not in values:
            values[x] = apply(x.op, *(values[y] for y in x.inputs), **x.attrs)
    return _Scalars(loads, values)


def _merged(shape: Sequence[Dim], strides: Sequence[Sequence[Dim]]) -> list[tuple[Dim, ...]]:
    """As few axes as there can be, each as its size and every operand's stride."""
    axes: list[tuple[Dim, ...]] = []
    for size, *steps in zip(shape, *strides, strict=True):
        if size == 1:
            continue
        if axes and [*axes[-1][1:]] == [step * size for step in steps]:
            size *= axes.pop()[0]
        axes.append((size, *steps))
    return axes or [(1, *[0] * len(strides))]


def filled_with_zeros(isa: Isa, to: Tensor, threads: int, **numbers: float) -> list[ProgramNode]:
    """8-bit codes need `data_scale` and `data_shift`."""
    return parallel([[_over(isa, some, to, None, numbers)] for some in _divided(isa, to, threads)])


def added_up(isa: Isa, to: Tensor, terms: Sequence[Tensor], threads: int) -> list[ProgramNode]:
    """Add each of the terms to `to`."""
    parts = _divided(isa, to, threads)
    return parallel([[_over(isa, some, to, term, {}) for term in terms] for some in parts])


def _divided(isa: Isa, tensor: Tensor, threads: int) -> list[Interval]:
    """The first axis."""
    parts = useful_threads(volume(tensor.dims) // isa.lanes, threads)
    return divide(tensor.dims[0] if tensor.dims else 1, parts)


def _over(
    isa: Isa, some: Interval, to: Tensor, term: Tensor | None, numbers: dict[str, float]
) -> Call:
    shape = (some.size, *to.dims[1:]) if to.dims else ()
    target, source = parameter("to", shape), parameter("term", shape)

    def find(x: Node) -> tuple[Place, None]:
        tensor = term if term and x is source else to
        return Place(tensor.at(some.start), "none", storage_of(to), 0, tensor.strides), None

    store = Store(target, source, "add") if term else Store(target, full(shape, 0))
    body, arguments, width = bound(Loop(shape, (store,)), find)
    return loop_nest(isa, body)(arguments, numbers, rows=Rows(), columns=(0, width))
