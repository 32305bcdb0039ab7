"""From one call of `scan` to a cell, the tensors that it runs on, and the places of its results."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import pydnn.graph as G
from pydnn.core.recent import Recent
from pydnn.frontends.tracing.aliasing import Holder
from pydnn.frontends.tracing.refusal import Refusal
from pydnn.frontends.tracing.values import (
    SharedRows,
    Traced,
    check_size,
    joined,
    over_rows,
    partwise,
    stored_as,
)
from pydnn.graph import Node
from pydnn.graph.graph import in_order
from pydnn.graph.node import name_of
from pydnn.graph.operators.control import grouped
from pydnn.scan.cell import TracedCell
from pydnn.torch.scanning.branches import MOST_PATHS, Way, merged
from pydnn.torch.scanning.layout import Axis, RowAxes, as_seen, rows_at
from pydnn.torch.scanning.loop import Request
from pydnn.torch.scanning.modules import Observer, Snapshot
from pydnn.torch.scanning.overriding import FunctionsAsCalls
from pydnn.torch.scanning.recorder import BRANCHES, Recorder
from pydnn.torch.scanning.rows import RowFinder
from pydnn.torch.scanning.standins import TYPES, StandIn, numpy_type, sizes_of, stand_in
from pydnn.torch.scanning.surroundings import Source
from pydnn.torch.scanning.tape import Step, checked_pair
from pydnn.torch.scanning.trees import Path, filled, leaves, mapped, spelled

_endings = Recent[Hashable, tuple[dict[Path, Traced], tuple[Node, ...]]](1024)


class Unsettled(Refusal):
    """The step returns its state in another form than it was given."""


class Trace(NamedTuple):
    cell: TracedCell
    layout: RowAxes
    results: tuple[Any, Any]
    """The nests of the last state and the outputs, with a `Traced` for each tensor."""
    tensors: Callable[[], list[Tensor]]
    """For the cell's parameters."""
    given: tuple[Any, Any]
    """The state and xs."""
    paths: tuple[TracedCell | None, ...]
    """If the step branches, what it computes on each path, unless it fails there. The cell's last
    output then tells which was taken."""

    @property
    def rows(self) -> RowFinder:
        axes = self.layout.state_axes + self.layout.input_axes
        given = zip(leaves(self.given), axes, strict=True)
        return RowFinder(
            {path: x.axis for path, x in leaves(self.results).items()},
            {path for path, axis in given if axis is not None},
        )

    def finish(self, tensors: Sequence[Tensor]) -> tuple[Any, Any]:
        """From the cell's results to the last state and the outputs."""
        (state, y), count = self.results, len(self.cell.outputs)
        outputs, finals = iter(tensors[:count]), iter(tensors[count:])

        def seen(rest: Iterator[Tensor], place: int, x: Traced) -> Tensor:
            if x.axis == 0 and x.dtype.kind == "f":
                return next(rest)
            parts = [as_seen(next(rest), place, x.axis) for _ in x.parts]
            if x.dtype.kind in "bc":
                return parts[0].bool() if x.dtype.kind == "b" else torch.complex(*parts)
            return parts[0].clone() if x.axis is None and not place else parts[0]

        values = leaves(state)
        lasts = {path: seen(finals, 0, values[path]) for path in leaves(self.given[0])}
        return filled(state, lasts), mapped(lambda _, x: seen(outputs, 1, x), y)


def trace(
    request: Request, layout: RowAxes, recorder: Recorder, snapshot: Snapshot | None
) -> Trace:
    """Without a snapshot of the modules, the step is a replay, and has one path only."""
    try:
        results, ways = _explored(request, layout, recorder, snapshot)
    finally:
        recorder.end()
    if request.lengths is not None and any(x.axis is None for x in leaves(results).values()):
        raise Refusal("with lengths, each state and output needs an axis for the rows")
    cell, sources, paths = _cell(
        layout.inputs + tuple([(node,) for node, _ in recorder.draws.values()]),
        layout.states,
        ways,
        layout.real,
        request.reverse,
        request.lengths is not None,
    )

    def laid_out(tree: Any, place: int, axes: Sequence[Axis]) -> list[Tensor]:
        return [
            part if axis == 0 else rows_at(part, place, axis, layout.rows)
            for x, axis in zip(leaves(tree).values(), axes, strict=True)
            for part in ((x.real, x.imag) if x.is_complex() else (x,))
        ]

    def tensors() -> list[Tensor]:
        return [
            *laid_out(request.xs, 1, layout.input_axes),
            *(
                rows_at(request.noise.sequence(*key), 1, axis, layout.rows)
                for key, (_, axis) in recorder.draws.items()
            ),
            *laid_out(request.state, 0, layout.state_axes),
            *itertools.starmap(recorder.surroundings.tensor_for, sources),
        ]

    return Trace(cell, layout, results, tensors, (request.state, request.xs), paths)


def _explored(
    request: Request, layout: RowAxes, recorder: Recorder, snapshot: Snapshot | None
) -> tuple[tuple[Any, Any], tuple[Way, ...]]:
    """The results of one path, and all ways through the step.

    A path may fail, as one that raises an error of the user's does. If the data takes it, the plain
    loop runs. Only with a batch is a refusal final, since the step may yet compile without one.
    """
    waiting: list[list[bool]] = [[]]
    ways: list[Way] = []
    failures: list[Exception] = []
    found = None
    while waiting:
        recorder.begin(choices := waiting.pop())
        try:
            results, nodes = _one_path(request, layout, recorder, snapshot or Snapshot())
            if found and _forms(results) != _forms(found):
                raise Refusal("the results differ in form between the arms of a branch")
            found = found or results
        except Exception as error:
            is_final = isinstance(error, Refusal) and layout.is_batched
            if is_final or not (recorder.decisions and snapshot):
                raise
            failures.append(error)
            nodes = None
        ways.append(Way((*recorder.decisions,), nodes))
        if not recorder.decisions:
            break
        taken = [each.is_taken for each in recorder.decisions]
        waiting += ([*taken[:n], False] for n in range(len(choices), len(taken)) if snapshot)
        if len(ways) + len(waiting) > MOST_PATHS:
            raise Refusal(BRANCHES)
    if found is None:
        raise failures[-1]
    failures.clear()  # their tracebacks hold this frame, so stand-ins would await a collection
    if len(ways) > 1 and request.lengths is not None:
        raise Refusal("with lengths, a branch on a value cannot be compiled; use torch.where")
    return found, tuple(ways)


def _forms(results: Any) -> dict[Path, Any]:
    return {path: (x.shape, x.dtype) for path, x in leaves(results).items()}


def _one_path(
    request: Request, layout: RowAxes, recorder: Recorder, snapshot: Snapshot
) -> tuple[tuple[Any, Any], tuple[Node, ...]]:
    """The nests of results, and the nodes of their parts."""
    state = _stand_ins(recorder, request.state, layout.states, layout.state_axes)
    x = _stand_ins(recorder, request.xs, layout.inputs, layout.input_axes)
    returned = checked_pair(_run(request.step, recorder, snapshot, state, x))
    given, tensors = leaves(state), leaves(returned)
    key = layout.states, layout.is_batched, layout.state_axes, layout.rows, *given, *tensors
    if {*map(type, tensors.values())} == {StandIn} and not recorder.with_own_gradients:
        key += tuple(map(recorder.key, tensors.values()))
        if (found := _endings.get(key)) is None:
            found = _endings[key] = _ending(recorder, layout, given, tensors)
    else:
        found = _ending(recorder, layout, given, tensors)
    return filled(returned, found[0]), found[1]


def _ending(
    recorder: Recorder, layout: RowAxes, states: dict[Path, Tensor], tensors: dict[Path, Any]
) -> tuple[dict[Path, Traced], tuple[Node, ...]]:
    """For the tensors that a step returns: their values, and the nodes of those, the states
    first."""
    if {path[1:] for path in tensors if path[0] == 0} != states.keys():
        raise Unsettled("the state changes its structure; return it as it came in")
    with G.for_any_rows():
        values = {
            (0, *path): _next_state(recorder, path, tensors[0, *path], recorder.value(old))
            for path, old in states.items()
        }
        outputs = (path for path in tensors if path[0] == 1)
        values |= {path: _output(recorder, path[1:], tensors[path], layout) for path in outputs}
    return values, tuple(part.node for x in values.values() for part in x.parts)


def _stand_ins(
    recorder: Recorder, tree: Any, nodes: Sequence[Sequence[Node]], axes: Sequence[Axis]
) -> Any:
    values = map(_argument, nodes, axes, itertools.repeat(recorder.batch.real))
    return mapped(lambda *_: stand_in(recorder, Holder(next(values), None, True)), tree)


@functools.lru_cache(1024)
def _argument(parts: Sequence[Node], axis: Axis, real: np.dtype[Any]) -> Traced:
    """Like a remembered result, it joins the trace's batch when it is read."""
    return joined([Traced(node, axis, SharedRows(real, (), None)) for node in parts])  # type: ignore[arg-type]


def _run(step: Step, recorder: Recorder, snapshot: Snapshot, state: Any, x: Any) -> object:
    """The data may never take this path, so it must leave the modules as they were."""
    try:
        with Observer(snapshot, recorder.refuse), recorder, FunctionsAsCalls():
            returned = step(state, x)
    except Exception:
        if recorder.refusal is None:
            raise
    finally:
        if has_traces := bool(recorder.decisions) and any(snapshot.changes()):
            snapshot.restore()
    if recorder.refusal:
        raise recorder.refusal
    if has_traces:
        raise Refusal("the step changes a module on one of its paths; put that in the state")
    return returned


def _result(recorder: Recorder, name: str, path: Path, tensor: object) -> Traced:
    if not isinstance(tensor, Tensor):
        raise Refusal(f"{spelled(name, path)} is a {type(tensor).__name__}; return a tensor")
    x = stored_as(recorder.value(tensor), numpy_type(tensor.dtype))
    if TYPES[x.dtype] is not tensor.dtype:
        raise Refusal(f"{spelled(name, path)} is of type {tensor.dtype}; return {x.dtype}")
    if recorder.with_own_gradients and x.key in recorder.with_own_gradients:
        raise Refusal("the step turns gradients on; do that around the scan")
    return x


def _next_state(recorder: Recorder, path: Path, tensor: Any, old: Traced) -> Traced:
    x = _result(recorder, "state", path, tensor)
    if (x.shape, x.dtype, x.has_rows) == (old.shape, old.dtype, True):
        return x
    shape = sizes_of(old.parts[0].node, old.axis, recorder.sizes)
    if (tensor.shape, x.dtype) != (shape, old.dtype):
        raise Unsettled(
            f"{spelled('state', path)} changes from {old.dtype}{list(shape)} to "
            f"{x.dtype}{list(tensor.shape)}; start from a state of the form that the step returns"
        )
    if x.axis is None:
        x = _in_all_rows(x) if old.axis is None else over_rows(x, old.axis)
    if x.axis != old.axis:
        raise Refusal(f"{spelled('state', path)} comes back with its rows on another axis")
    return x


def _output(recorder: Recorder, path: Path, tensor: object, layout: RowAxes) -> Traced:
    if (x := _result(recorder, "outputs", path, tensor)).axis is not None:
        return x
    is_of_rows = layout.is_batched and not x.has_rows and x.shape[:1] == (layout.rows,)
    return over_rows(x, 0) if is_of_rows else _in_all_rows(x)


@partwise(0)
def _in_all_rows(x: Traced) -> Traced:
    return x if x.has_rows else x.on(G.broadcast(x.node, (G.ROWS, *x.shape)))


@functools.lru_cache(256)
def _cell(
    parts_of_inputs: tuple[tuple[Node, ...], ...],
    parts_of_states: tuple[tuple[Node, ...], ...],
    ways: tuple[Way, ...],
    real: np.dtype[Any],
    reverse: bool,
    with_lengths: bool,
) -> tuple[TracedCell, list[tuple[Source, torch.dtype]], tuple[TracedCell | None, ...]]:
    """With the sources of its rows and weights, and the cells of its paths."""
    inputs, states = (tuple(itertools.chain(*x)) for x in (parts_of_inputs, parts_of_states))
    results = merged(ways, real) if len(ways) > 1 else ways[0].results or ()
    if any(0 in y.shape for y in results):
        raise Refusal("an output without elements cannot be compiled; leave it out")
    given = *inputs, *states
    others = [x for x in in_order(results) if x.op == "parameter" and x not in given]
    rows, weights = (
        tuple(x for x in others if (G.ROWS in x.shape) == has) for has in (True, False)
    )

    def cell_of(results: Sequence[Node]) -> TracedCell:
        """Flags leave as floats, which the engine for recurrences takes."""
        nexts, outputs = grouped(results, [len(states)])
        outputs = tuple(G.cast(y, real) if y.dtype == G.BOOL else y for y in outputs)
        step = G.Step(inputs, states, rows, weights, nexts, outputs)
        return TracedCell(step, tuple(f"y{i}" for i in range(len(outputs))), reverse, with_lengths)

    check_size((cell := cell_of(results)).step)
    sources = [(Source.of(name_of(x)), TYPES[x.dtype]) for x in (*rows, *weights)]
    paths = (None if way.results is None else cell_of(way.results) for way in ways)
    return cell, sources, (*paths,) if len(ways) > 1 else ()
