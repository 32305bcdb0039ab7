"""From a user's NumPy function to a `Step`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import pydnn.graph as G
from pydnn.core.errors import InvalidArguments
from pydnn.frontends.tracing.aliasing import Holder
from pydnn.frontends.tracing.arrays import DRAW, ROW_ARITHMETIC, ArrayRecorder, TracedArray
from pydnn.frontends.tracing.generators import GLOBAL_GENERATORS, Draws, generators_of
from pydnn.frontends.tracing.refusal import Refusal, located, place_of_function
from pydnn.frontends.tracing.values import (
    Complex,
    SharedRows,
    Traced,
    check_size,
    converted,
    over_rows,
    without,
)
from pydnn.graph.node import Node, with_axis

# What `len(x)` gives in the two runs of a step. If it got into a value, their graphs differ.
_COUNTS = 13, 17
_IMPURE = (
    "the step computes something else each time that it is called; pass random numbers among the "
    "inputs, and keep what changes among the states"
)


def trace(
    function: Callable[..., Any], parameters: G.Step, count: int
) -> tuple[G.Step, tuple[str, ...]]:
    """The step with these parameters, and the names of its outputs. `count` is the number of rows
    that the user has in mind, and may have written into shapes."""
    names = [x.attrs["name"] for x in parameters.graph.inputs]
    try:
        inspect.signature(function).bind(**dict.fromkeys(names))
    except TypeError as error:
        cause = f"the step must take {', '.join(names)} as keywords: {error}"
        raise Refusal(cause, place_of_function(function)) from None
    real = next(x.dtype for x in parameters.graph.inputs if x.dtype.kind == "f")

    draws = Draws([*GLOBAL_GENERATORS, *generators_of(function)])

    def run(seen: int) -> tuple[dict[str, Node], ArrayRecorder]:
        recorder = ArrayRecorder(SharedRows(real, (seen, count), _alike_in_all_rows), seen, draws)
        return _results(function, parameters, recorder), recorder

    results, recorder = run(_COUNTS[0])
    if run(_COUNTS[1])[0] != results:
        again, other = run(_COUNTS[0])
        if again == results:
            raise Refusal(ROW_ARITHMETIC, recorder.count_taken_at)
        changed = (place for node, place in other.places.items() if node not in recorder.places)
        raise Refusal(_IMPURE, next(changed, None) or place_of_function(function))
    states = tuple(results.pop(x.attrs["name"]) for x in parameters.states)
    given = parameters.inputs, parameters.states, parameters.rows, parameters.weights
    step = G.Step(*given, states, tuple(results.values()))
    try:
        check_size(step)
    except Refusal as error:
        raise located(error, function) from None
    return step, tuple(results)


def _results(
    function: Callable[..., Any], parameters: G.Step, recorder: ArrayRecorder
) -> dict[str, Node]:
    arguments = {}
    for node in parameters.graph.inputs:
        value = Traced(node, None if node in parameters.weights else 0, recorder.batch)
        arguments[node.attrs["name"]] = TracedArray(recorder, Holder(value, is_argument=True))
    try:
        returned = function(**arguments)
    except Exception:
        if recorder.refusal is None:
            raise
    if not recorder.refusal and recorder.draws.have_happened():
        raise Refusal(DRAW, place_of_function(function))
    if recorder.refusal:
        raise recorder.refusal
    states, start = {x.attrs["name"]: x for x in parameters.states}, place_of_function(function)
    if not isinstance(returned, Mapping) or not all(
        isinstance(name, str) and name[:1] not in "%" for name in returned
    ):
        got = type(returned).__name__
        raise Refusal(
            f"the step must return a dict of states and outputs by name, got {got}", start
        )
    if missing := [name for name in states if name not in returned]:
        raise Refusal(
            f"the step returns no next value for the state {missing[0]!r}; add it to the dict",
            start,
        )
    results = {}
    for name, result in returned.items():
        try:
            results[name] = _result(name, recorder.value(result), states.get(name))
        except InvalidArguments as error:
            is_given = any(result is each for each in arguments.values())
            is_made = isinstance(result, TracedArray) and not is_given
            cause = error.cause if isinstance(error, Refusal) else str(error)
            raise Refusal(cause, result.place if is_made else start) from None
    return results


def _result(name: str, x: Traced, state: Node | None) -> Node:
    shape = list(x.shape)
    if x.axis is None and x.shape[:1] and x.shape[0] in x.batch.counts:
        x = over_rows(x, 0)
    if state is not None and x.shape != state.shape:
        raise Refusal(
            f"the state {name!r} changes its shape from {list(state.shape)} to {shape}; return "
            "it in the shape that it came in, with keepdims=True, reshape or np.broadcast_to"
        )
    if x.axis != 0 or 0 in shape:
        raise Refusal(
            f"the output {name!r} has the shape {shape}; it needs elements, and the rows as its "
            "first axis, by transpose or np.broadcast_to"
        )
    if isinstance(x, Complex):
        raise Refusal(f"{name!r} is complex; return its .real and its .imag as two values")
    if state is not None and not np.can_cast(x.dtype, state.dtype, "same_kind"):
        raise Refusal(f"the state {name!r} changes from {state.dtype} to {x.dtype}; use astype")
    return converted(x, x.batch.real if state is None else state.dtype).node


def _alike_in_all_rows(x: Traced, axis: int) -> Node:
    """Such as `np.zeros((len(h), 4))`. Whatever else would tie the cell to one batch size."""
    if x.node.op == "constant":
        array = x.node.attrs["value"].array
        first = array.take([0], axis)
        is_alike = np.array_equal(array, np.broadcast_to(first, array.shape), equal_nan=True)
        node = (
            G.full(first.shape, first.flat[0], x.dtype)
            if (first == first.flat[0]).all()
            else G.constant(first)
        )
    else:
        is_alike = x.node.op == "broadcast" and x.node.inputs[0].shape[axis] == 1
        node = G.broadcast(x.node.inputs[0], with_axis(x.shape, axis, 1)) if is_alike else x.node
    if not is_alike:
        raise Refusal(
            f"a {list(x.shape)} weight or constant meets the rows along its axis {axis}; "
            "pass what differs by row as rows={...}"
        )
    rest = without(x.shape, [axis])
    return G.broadcast(G.reshape(node, rest), (G.ROWS, *rest))
