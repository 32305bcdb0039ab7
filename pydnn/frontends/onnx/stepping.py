"""A loop that counts, as a scan. The scan engine then hoists its products and packs its weights.
Any other loop along sequences becomes a sweep.

A scan works on rows that never mix. Here the rows are each value's first axis that is longer than
1, or else all of the loop is one row.
"""

import contextlib
import itertools
from collections.abc import Mapping, Sequence

import pydnn.graph as G
from pydnn.core.sizes import Dim, example
from pydnn.graph import ROWS, Node
from pydnn.graph.graph import dependents, in_order, replaced
from pydnn.graph.node import name_of, volume
from pydnn.graph.operators.views import moved

_MOST_NODES = 2000
_MOST_NEW_ELEMENTS = 1 << 24
"""In a sequence that is larger than what it is gathered from."""
_REDUCTIONS = ("sum", "max", "min")


class _NoScan(Exception):
    pass


def as_scan(
    index: Node, steps: Dim, carried: Mapping[Node, tuple[Node, Node]], collected: Sequence[Node]
) -> list[Node] | None:
    """The last value of each that is carried, and all values of each that is collected. `carried`
    has each parameter's start and next value. None, if the body is no step of a scan."""
    roots = [*(update for _, update in carried.values()), *collected]
    if not roots or any(y.dtype != G.F32 for y in roots):
        return None
    long = [size for size in roots[0].shape if size != 1]
    for rows in [*long[:-1][:1], 1]:
        with contextlib.suppress(_NoScan):
            return _StepBuilder(index, steps, rows, carried, roots).results()
    return None


def as_sweep(
    index: Node, steps: Dim, carried: Mapping[Node, tuple[Node, Node]], collected: Sequence[Node]
) -> list[Node] | None:
    """The same for any body. None, if no sequence goes in or out: only memory bounds the steps of a
    sweep, which Ctrl-C does not stop."""
    roots = [*(update for _, update in carried.values()), *collected]
    nodes = in_order(roots)
    sequences = _sequences(index, steps, nodes, dependents(nodes, [index, *carried]))
    if not collected and all(x.op != "gather" for x in sequences):
        return None
    read = [x for x in in_order(roots, sequences) if x in sequences]
    frames = {x: G.parameter(f"{name_of(index)}.{n}", *x.type) for n, x in enumerate(read)}
    roots = replaced(roots, frames)
    changes = {x: (start, y) for (x, (start, _)), y in zip(carried.items(), roots, strict=False)}
    given = {frame: sequences[x] for x, frame in frames.items()}
    lasts, stacks = G.sweep(steps, given, changes, roots[len(carried) :])
    return [*lasts, *stacks]


def _sequences(
    index: Node, steps: Dim, nodes: Sequence[Node], varying: set[Node]
) -> dict[Node, Node]:
    """For what reads no state, its values at all steps."""
    sequences = {index: G.iota(steps)}
    for x in (x for x in nodes if x in varying and x.inputs):
        shape, first = (steps, *x.shape), x.inputs[0]
        if any(y in varying and y not in sequences for y in x.inputs):
            continue
        if example(steps * x.size) > max(_MOST_NEW_ELEMENTS, example(first.size)):
            continue
        inputs = [sequences.get(y, y) for y in x.inputs]
        if x.op == "gather" and first not in varying:
            axis = x.attrs["axis"]
            sequences[x] = moved(G.gather(first, inputs[1], axis), axis, 0)
        elif x.op in ("reshape", "broadcast"):
            sequences[x] = (G.reshape if x.op == "reshape" else G.broadcast)(inputs[0], shape)
        elif x.kind == "elementwise":
            sequences[x] = x.on(*(G.broadcast(y, shape) for y in inputs))
    return sequences


def _require(is_right: object) -> None:
    if not is_right:
        raise _NoScan


def _leading_ones(shape: G.Shape) -> int:
    return len([*itertools.takewhile(lambda size: size == 1, shape)])


class _StepBuilder:
    def __init__(
        self,
        index: Node,
        steps: Dim,
        rows: Dim,
        carried: Mapping[Node, tuple[Node, Node]],
        roots: Sequence[Node],
    ) -> None:
        self._steps, self._rows, self._carried, self._roots = steps, rows, carried, roots
        nodes = in_order(roots)
        self._varying = dependents(nodes, [index, *carried])
        _require(len(self._varying) <= _MOST_NODES)
        self._sequences = _sequences(index, steps, nodes, self._varying)
        self._operands = {role: dict[Node, Node]() for role in ("input", "state", "row", "weight")}
        """By role, the parameter for each operand of the scan."""
        self._lifted = dict[Node, Node]()
        needed = {*carried, *roots}
        for x in reversed(nodes):
            if x in needed:
                needed.update(self._inner_inputs(x))
        for x in dict.fromkeys([*carried, *(x for x in nodes if x in needed)]):
            self._lifted[x] = G.reshape(self._lift(x), (ROWS, *self._row_shape(x.shape)))

    def results(self) -> list[Node]:
        inputs, _, rows, weights = self._operands.values()
        states = [self._lifted[x] for x in self._carried]
        values = [self._lifted[y] for y in self._roots]
        _require(inputs or (states and len(values) > len(states)))  # Memory bounds the steps.
        step = G.Step(
            (*inputs.values(),),
            (*states,),
            (*rows.values(),),
            (*weights.values(),),
            (*values[: len(states)],),
            (*values[len(states) :],),
        )
        starts = [self._in_rows(start) for start, _ in self._carried.values()]
        results = G.scan(step, [*inputs, *starts, *rows, *weights], self._steps)
        times = [()] * len(states) + [(self._steps,)] * (len(values) - len(states))
        triples = zip(results, times, self._roots, strict=True)
        return [G.reshape(result, (*time, *y.shape)) for result, time, y in triples]

    def _row_axes(self, shape: G.Shape) -> int:
        """How many leading axes stand for the rows."""
        ones = _leading_ones(shape)
        if self._rows == 1:
            return ones
        _require(shape[ones : ones + 1] == (self._rows,))
        return ones + 1

    def _row_shape(self, shape: G.Shape) -> G.Shape:
        own = shape[self._row_axes(shape) :]
        _require(all(isinstance(size, int) and size for size in own))
        return own or (1,)

    def _in_rows(self, x: Node) -> Node:
        return G.reshape(x, (self._rows, *self._row_shape(x.shape)))

    def _keeps_rows(self, broadcast: Node) -> bool:
        axes = self._row_axes(broadcast.shape)
        return broadcast.inputs[0].shape[:axes] == broadcast.shape[:axes]

    def _inner_inputs(self, x: Node) -> Sequence[Node]:
        """The inputs from which the step computes x. There are none if it takes x as it is."""
        if x.op == "broadcast" and x.number is None and self._keeps_rows(x):
            return x.inputs
        if x not in self._varying or x in self._sequences:
            return ()
        return [y for y in x.inputs if y in self._varying] if x.op == "matmul" else x.inputs

    def _parameter(self, role: str, operand: Node, shape: G.Shape) -> Node:
        known = self._operands[role]
        return known.setdefault(operand, G.parameter(f"{role}{len(known)}", shape, operand.dtype))

    def _lift(self, x: Node) -> Node:
        shape = (ROWS, *self._row_shape(x.shape))
        _require(x.dtype in (G.F32, G.BOOL) and x.op != "checked")
        if x in self._carried:
            return self._parameter("state", x, shape)
        if inputs := self._inner_inputs(x):
            return self._product(x) if x.op == "matmul" else self._applied(x, inputs)
        if x in self._sequences:
            sequence = G.reshape(self._sequences[x], (self._steps, self._rows, *shape[1:]))
            return self._parameter("input", sequence, shape)
        _require(x not in self._varying)
        if x.number is not None:
            return G.full(shape, x.number, x.dtype)
        if x.dtype == G.F32 and (self._rows == 1 or x.op == "broadcast"):
            same = x.inputs[0] if x.op == "broadcast" else x
            weight = G.reshape(same, same.shape[self._row_axes(x.shape) :] or (1,))
            return G.broadcast(self._parameter("weight", weight, weight.shape), shape)
        return self._parameter("row", self._in_rows(x), shape)

    def _product(self, x: Node) -> Node:
        """Of a vector in each row and a matrix that stays."""
        left, right = x.inputs
        if left not in self._varying and self._rows == 1:
            left, right = right, G.transposed(left)
        _require(right not in self._varying and _leading_ones(right.shape) >= right.ndim - 2)
        matrix = G.reshape(right, right.shape[-2:])
        _require(tuple(volume(self._row_shape(y.shape)) for y in (left, x)) == matrix.shape)
        vectors = G.reshape(self._lifted[left], (ROWS, matrix.shape[0]))
        return vectors @ self._parameter("weight", matrix, matrix.shape)

    def _applied(self, x: Node, inputs: Sequence[Node]) -> Node:
        if x.op == "reshape":
            return self._lifted[inputs[0]]
        if x.kind == "elementwise":
            return x.on(*(self._lifted[y] for y in inputs))
        if x.op == "broadcast":
            own = inputs[0].shape[self._row_axes(x.shape) :] or (1,)
            narrow = G.reshape(self._lifted[inputs[0]], (ROWS, *own))
            return G.broadcast(narrow, (ROWS, *self._row_shape(x.shape)))
        _require(x.op in ("slice", "concat", "transpose", *_REDUCTIONS))
        attrs = dict(x.attrs)
        touched = attrs.get("axes") or (attrs["axis"],)
        if x.op == "transpose":
            touched = [axis for place, axis in enumerate(touched) if place != axis]
        skipped = min(self._row_axes(y.shape) for y in (x, *inputs))
        skipped = min(skipped, *touched) if self._rows == 1 else skipped
        _require(min(touched) >= skipped and isinstance(attrs.get("start", 0), int))
        if "axis" in attrs:
            attrs["axis"] += 1 - skipped
        else:
            axes = (axis + 1 - skipped for axis in attrs["axes"] if axis >= skipped)
            attrs["axes"] = (0, *axes) if x.op == "transpose" else (*axes,)
        operands = (G.reshape(self._lifted[y], (ROWS, *y.shape[skipped:])) for y in inputs)
        return G.apply(x.op, *operands, **attrs)
