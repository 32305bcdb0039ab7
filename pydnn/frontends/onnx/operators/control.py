"""If, Loop and Scan.

Where shapes differ between branches or from one iteration to the next, no one graph can say it.
These then raise `DependsOnData`, and the caller runs their bodies one at a time.
"""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import replace

import pydnn.graph as G
from pydnn.core.errors import Error
from pydnn.core.sizes import Dim, equal
from pydnn.frontends.onnx.counting import Carried, counters_of, trip_limits
from pydnn.frontends.onnx.known import DependsOnData, deciding, dim, truth
from pydnn.frontends.onnx.model import Body, Operation
from pydnn.frontends.onnx.reader import Scope, Stacks, Value, parameter
from pydnn.frontends.onnx.stepping import as_scan, as_sweep
from pydnn.frontends.onnx.table import axis_of, expect, operator
from pydnn.frontends.onnx.tensors import widened
from pydnn.graph import Node
from pydnn.graph.graph import dependents, in_order, replaced
from pydnn.graph.node import are_equal
from pydnn.graph.operators.views import moved

_TRUE = G.constant(True)
_FALLIBLE = ("checked", "branch", "loop")
"""Such a node may raise an error, or never end."""


def _tensors(values: Sequence[Value]) -> list[Node]:
    if not all(isinstance(x, Node) for x in values):
        raise DependsOnData
    return [x for x in values if isinstance(x, Node)]


def _agree(a: Node, b: Node) -> bool:
    return a.dtype == b.dtype and are_equal(a.shape, b.shape)


def _closed(roots: Sequence[Node], outer: set[Node]) -> tuple[list[Node], list[Node], list[Node]]:
    """The roots with parameters in place of the outer nodes that they read; those parameters; and
    those nodes. Constants stay inside, where passes can see them."""
    captured = [x for x in in_order(roots, outer) if x in outer]
    parameters = [G.parameter(f"outer{index}", *x.type) for index, x in enumerate(captured)]
    return replaced(roots, dict(zip(captured, parameters, strict=True))), parameters, captured


def _varying(roots: Sequence[Node]) -> set[Node]:
    nodes = in_order(roots)
    return dependents(nodes, (x for x in nodes if x.op == "parameter"))


def _read_by(op: Operation, scope: Scope) -> set[Node]:
    """The varying nodes that exist whether or not the operation's bodies run."""
    values = [scope.values[name] for name in op.reads]
    nodes = [y for x in values for y in (x.nodes if isinstance(x, Stacks) else [x])]
    return _varying([x for x in nodes if isinstance(x, Node)])


def _either(
    condition: Node, then: Sequence[Node], otherwise: Sequence[Node], outer: set[Node]
) -> list[Node]:
    """Beyond the `outer` nodes, only the side that is chosen is computed."""
    outputs, parameters, captured = _closed([*map(widened, [*then, *otherwise])], outer)
    sides = (outputs[: len(then)], outputs[len(then) :])
    graphs = [G.Graph(tuple(parameters), tuple(side)) for side in sides]
    results = G.branch(G.reshape(condition, ()), graphs[0], graphs[1], captured)
    return [G.cast(y, like.dtype) for y, like in zip(results, then, strict=True)]


@operator("If", is_typed=True)
def branch(
    condition: Node, *, op: Operation, scope: Scope, then_branch: Body, else_branch: Body
) -> Sequence[Value]:
    try:
        is_true = truth(condition)
    except DependsOnData:
        # With such an input known, the other branch costs nothing, and need not even be valid.
        if (inputs := deciding(condition)) and all(x in scope.inputs for x in inputs):
            raise
    else:
        return scope.call(then_branch if is_true else else_branch, [])
    try:
        then, otherwise = (_tensors(scope.call(body, [])) for body in (then_branch, else_branch))
    except Error:  # no error, unless that branch is taken
        raise DependsOnData from None
    if len(then) != len(otherwise) or not all(map(_agree, then, otherwise)):
        raise DependsOnData
    return _either(condition, then, otherwise, _read_by(op, scope))


class _Iterations:
    """Builds a loop, whose body is read once, on parameters."""

    def __init__(self, scope: Scope) -> None:
        self._prefix = f"loop{scope.depth}."
        self.index = G.parameter(f"{self._prefix}index", (), G.S64)
        self._carried = {self.index: G.size_value(0)}

    def carry(self, start: Node) -> Node:
        inside = parameter(f"{self._prefix}{len(self._carried)}", *start.type)
        self._carried[widened(inside)] = widened(start)
        return inside

    def changes(self, updates: Sequence[Node]) -> Carried:
        """For each that is carried, its start and its next value."""
        pairs = zip([*self._carried.items()][1:], updates, strict=True)
        return {inside: (start, widened(update)) for (inside, start), update in pairs}

    def run(
        self,
        count: Node | None,
        going: tuple[Node, Node],
        updates: Sequence[Node],
        collected: Sequence[Node] = (),
        iterations: Dim | None = None,
    ) -> tuple[list[Node], list[Node]]:
        """`going` has the condition at first and after an iteration, and `updates` the next value
        of each that is carried. Gives the last of those, and all values of each collected. That
        needs the number of `iterations`."""
        news = [self.index + 1, *map(widened, updates)]
        if not all(map(_agree, news, self._carried)):
            raise DependsOnData
        results = None
        if iterations is not None:
            results = self._along_time(
                self.changes(updates), [*map(widened, collected)], iterations
            )
        results = results or self._as_loop(count, going, news)
        ends = [G.cast(y, x.dtype) for y, x in zip(results, [*updates, *collected], strict=True)]
        return ends[: len(updates)], ends[len(updates) :]

    def _along_time(self, carried: Carried, collected: list[Node], steps: Dim) -> list[Node] | None:
        def counters(index: Node) -> dict[Node, Node]:
            pairs = counters_of(carried).items()
            return {x: carried[x][0] + G.cast(index * step, x.dtype) for x, step in pairs}

        lasts = counters(G.size_value(steps))
        states = [x for x in carried if x not in lasts]
        roots = replaced([*(carried[x][1] for x in states), *collected], counters(self.index))
        changes = {x: (carried[x][0], y) for x, y in zip(states, roots, strict=False)}
        body = self.index, steps, changes, roots[len(states) :]
        if not (results := as_scan(*body) or as_sweep(*body)):
            return None
        lasts |= zip(states, results, strict=False)
        return [*(lasts[x] for x in carried), *results[len(states) :]]

    def _as_loop(
        self, count: Node | None, going: tuple[Node, Node], news: list[Node]
    ) -> list[Node]:
        first, again = going
        if count is not None:
            first, again = first & (count > 0), again & (news[0] < count)
        roots = [again, *news]
        own = [G.parameter(f"{self._prefix}going", (), G.BOOL), *self._carried]
        outer = _varying(roots) - dependents(in_order(roots), own)
        outputs, parameters, captured = _closed(roots, outer)
        body = G.Graph((*own, *parameters), tuple(outputs))
        return G.loop(body, [first, *self._carried.values(), *captured])[2:]


def index_and_condition_shapes(body: Body, condition_rank: int) -> list[tuple[int, ...]]:
    """A Loop's body gets each of the two as a scalar or as a vector, as it declares them."""
    expect(len(body.inputs) >= 2, "its body must take an index and a condition")
    index, condition = (port.shape for port in body.declared_inputs[:2])
    ranks = len(index or ()), condition_rank if condition is None else len(condition)
    return [(1,) if rank else () for rank in ranks]


def _unless_skipped(
    is_entered: Node, ends: list[Node], starts: Sequence[Node], outer: set[Node]
) -> list[Node]:
    """What is the same in each iteration is computed ahead of the loop. If that can fail, it must
    wait until the loop is known to run."""
    fallible = [x for x in in_order(ends, outer) if x.op in _FALLIBLE and x not in outer]
    if len(fallible) <= 1:  # one is the loop itself
        return ends
    with contextlib.suppress(DependsOnData):
        return ends if truth(is_entered) else [*starts]
    return _either(is_entered, ends, starts, outer)


def _no_values(y: Node) -> Node:
    return G.cast(G.full((0, *y.shape), 0, widened(y).dtype), y.dtype)


def _on_changing(
    body: Body, first: tuple[int, int], starts: Sequence[Value], scope: Scope
) -> tuple[Body, Scope, list[bool]]:
    """The body without the variables that it only passes on, such as weights; a scope that has
    those; and for each variable whether it changes. `first` has the places of the first variable,
    among the inputs and the outputs."""
    (input, output), count = first, len(starts)
    is_right = len(body.inputs) >= input + count and len(body.outputs) >= output + count
    expect(is_right, "its body takes or gives too few values")
    changes = [not body.passes_on(input + n, output + n) for n in range(count)]

    def kept(names: Sequence[str], at: int) -> tuple[str, ...]:
        return *names[:at], *itertools.compress(names[at:], changes), *names[at + count :]

    triples = zip(body.inputs[input:], starts, changes, strict=False)
    same = {name: start for name, start, is_changed in triples if not is_changed}
    inner = replace(body, inputs=kept(body.inputs, input), outputs=kept(body.outputs, output))
    return inner, replace(scope, values=scope.values.new_child(same)), changes


def _merged(starts: Sequence[Value], changes: list[bool], results: Sequence[Value]) -> list[Value]:
    rest = iter(results)
    return [*(next(rest) if new else x for x, new in zip(starts, changes, strict=True)), *rest]


@operator("Loop", is_typed=True)
def loop(
    count: Node | None = None,
    condition: Node | None = None,
    *starts: Value,
    op: Operation,
    scope: Scope,
    body: Body,
) -> Sequence[Value]:
    outer = _read_by(op, scope)
    body, scope, changes = _on_changing(body, (2, 1), starts, scope)
    changing = [*itertools.compress(starts, changes)]
    return _merged(starts, changes, _loop(count, condition, changing, scope, body, outer))


def _loop(
    count: Node | None,
    condition: Node | None,
    starts: Sequence[Value],
    scope: Scope,
    body: Body,
    outer: set[Node],
) -> Sequence[Value]:
    iterations = _Iterations(scope)
    first = _TRUE if condition is None else G.reshape(condition, ())
    carried = [
        Stacks((), object()) if isinstance(x, Stacks) else iterations.carry(*_tensors([x]))
        for x in starts
    ]
    index_shape, going_shape = index_and_condition_shapes(
        body, 0 if condition is None else condition.ndim
    )
    index, is_going = G.reshape(iterations.index, index_shape), G.full(going_shape, True, G.BOOL)
    try:
        again, *results = scope.call(body, [index, is_going, *carried])
    except Error:  # no error, unless the loop takes an iteration
        raise DependsOnData from None
    again = G.reshape(_tensors([again])[0], ())
    updates, collected = list[Node](), list[Node]()
    for inside, result in zip(carried, results, strict=False):
        if not isinstance(inside, Stacks):
            updates += _tensors([result])
        elif isinstance(result, Stacks) and (result.earlier, len(result.nodes)) == (
            inside.earlier,
            1,
        ):
            collected += result.nodes
        else:
            raise DependsOnData
    collected += _tensors(results[len(starts) :])

    count = None if count is None else G.reshape(count, ())
    is_entered = first if count is None else first & (count > 0)
    try:
        limits = [] if count is None else [dim(count)]
        limits += trip_limits(again, iterations.index, iterations.changes(updates))
        if not truth(is_entered):
            return [*starts, *map(_no_values, _tensors(results[len(starts) :]))]
        if not limits:
            raise DependsOnData
    except DependsOnData:
        if collected:
            raise
        lasts, _ = iterations.run(count, (first, again), updates)
        return _unless_skipped(is_entered, lasts, _tensors(starts), outer)
    total = min(limits)
    ends, stacks = map(iter, iterations.run(count, (first, again), updates, collected, total))
    finals: list[Value] = []
    for start in starts:
        if isinstance(start, Stacks):
            added = next(stacks)
            shape = (total * added.shape[1], *added.shape[2:])
            added = G.cast(G.reshape(widened(added), shape), added.dtype)
            finals.append(Stacks((*start.nodes, added), start.earlier))
        else:
            finals.append(next(ends))
    return [*finals, *stacks]


def _turned(x: Node, is_reversed: int) -> Node:
    return G.narrow(x, 0, x.shape[0] - 1, x.shape[0], -1) if is_reversed else x


@operator("Scan", is_typed=True)
def scan(
    *inputs: Node,
    op: Operation,
    scope: Scope,
    body: Body,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    if op.opset < 9:  # a batch of scans, each of its own length
        raise DependsOnData
    expect(0 < num_scan_inputs <= len(inputs), f"num_scan_inputs is {num_scan_inputs}")
    variables, zeros = inputs[:-num_scan_inputs], [0] * num_scan_inputs
    body, scope, changes = _on_changing(body, (0, 0), variables, scope)
    starts = [*itertools.compress(variables, changes)]
    given = inputs[len(variables) :], scan_input_axes or zeros, scan_input_directions or zeros
    sequences = [
        _turned(moved(widened(x), axis_of(x, axis), 0), direction)
        for x, axis, direction in zip(*given, strict=True)
    ]
    steps, iterations = sequences[0].shape[0], _Iterations(scope)
    expect(all(equal(x.shape[0], steps) for x in sequences), "its inputs differ in length")
    frames = [
        G.cast(
            G.gather(x, iterations.index, 0) if steps > 0 else G.full(x.shape[1:], 0, x.dtype),
            like.dtype,
        )
        for x, like in zip(sequences, given[0], strict=True)
    ]
    results = _tensors(scope.call(body, [*map(iterations.carry, starts), *frames]))
    updates, collected = results[: len(starts)], results[len(starts) :]
    if steps > 0:
        ends, stacks = iterations.run(
            G.size_value(steps), (_TRUE, _TRUE), updates, collected, steps
        )
    else:
        ends, stacks = [*starts], [*map(_no_values, collected)]
    zeros = [0] * len(stacks)
    for y, axis, direction in zip(
        stacks, scan_output_axes or zeros, scan_output_directions or zeros, strict=True
    ):
        ends.append(G.cast(moved(_turned(widened(y), direction), 0, axis_of(y, axis)), y.dtype))
    return _merged(variables, changes, ends)
