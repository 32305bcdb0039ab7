"""`scan`: the checks of its arguments, and the choice between the compiled cell and the loop."""

import contextlib
import inspect
import traceback
import warnings
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from pydnn.core.errors import InvalidArguments
from pydnn.core.values import flag
from pydnn.frontends.tracing.generators import Draws, generators_of
from pydnn.frontends.tracing.refusal import Refusal, place_of_function
from pydnn.scan.families import Member
from pydnn.torch.context import is_eager
from pydnn.torch.scanning.carrying import Carrying, carrying
from pydnn.torch.scanning.compiled import run
from pydnn.torch.scanning.draws import Noise
from pydnn.torch.scanning.exporting import exported, is_exporting
from pydnn.torch.scanning.history import History, history_of, note_pass, steps_to_watch
from pydnn.torch.scanning.layout import RowAxes, layouts_of
from pydnn.torch.scanning.loop import PlainLoop, Request, concatenated, forms_of, plain_loop
from pydnn.torch.scanning.modules import Snapshot
from pydnn.torch.scanning.recorder import Recorder
from pydnn.torch.scanning.tape import Step, checked_pair
from pydnn.torch.scanning.tracing import Trace, Unsettled, trace
from pydnn.torch.scanning.trees import Path, leaves, spelled
from pydnn.torch.scanning.watching import KEEPS, Impurity, Watch
from pydnn.torch.workspaces import return_freed_memory

Leaves = dict[Path, Any]
Results = tuple[Any, Any]

_MOST_FIRST_STEPS = 3

_warned: weakref.WeakKeyDictionary[object, set[str]] = weakref.WeakKeyDictionary()


def scan(
    step: Step,
    state: Any,
    xs: Any,
    reverse: bool = False,
    lengths: Tensor | Sequence[int] | None = None,
) -> tuple[Any, Any]:
    """The final state and the stacked outputs of `state, y = step(state, x)`, for each x in `xs`.

    A pure step is compiled. Later calls run it only once, on stand-ins. The state, `xs`
    and y are each a tensor, or tuples, lists and dicts of them; y may be None. Gradients reach the
    state, `xs`, and all tensors that the step closes over. Beyond its length, a row keeps its state
    and gives zeros. A step that cannot be compiled runs as the plain loop, after a warning.
    """
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(_scan)(step, state, xs, reverse, lengths)  # type: ignore[no-untyped-call]
    if not torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return _scan(step, state, xs, reverse, lengths)
    with warnings.catch_warnings():  # our own checks of shapes put nothing into the trace
        warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module="pydnn")  # type: ignore[attr-defined]
        return _scan(step, state, xs, reverse, lengths)


def _scan(step: Step, state: Any, xs: Any, reverse: bool, lengths: Any) -> tuple[Any, Any]:
    if not callable(step):
        raise InvalidArguments(f"step: expected a function, got {type(step).__name__}")
    reverse, inputs = flag("reverse", reverse), leaves(xs)
    T = _steps(inputs)
    if lengths is not None:
        lengths = _checked_lengths(lengths, T, inputs)
    request = Request(step, state, xs, reverse, lengths, Noise.of(T))
    if not is_eager() or T == 0:  # a tracer or a transform needs to see PyTorch's operators
        try:
            if is_exporting() and T != 0:
                return exported(request)
        except Refusal as refusal:
            _warn_once(step, f"{place_of_function(step)}: {refusal}, so its length is fixed")
        return plain_loop(request)
    history = history_of(step)
    parts: list[Any] = []
    while True:
        given = carrying(request, history.attributes) if history.attributes else request
        may_pause = lengths is None and len(parts) < _MOST_FIRST_STEPS
        (state, ys), is_done = _steps_taken(given, history, may_pause)
        state = given.step.stored(state) if isinstance(given.step, Carrying) else state
        parts.append(ys)
        if is_done or request.steps == 1:
            return state, concatenated(parts[:: -1 if reverse else 1])
        request = request.after_first_step(state)


def _steps_taken(request: Request, history: History, may_pause: bool) -> tuple[Results, bool]:
    """The results, and whether they are of all steps. If it `may_pause`, a first step that gives
    the state its lasting form is taken alone."""
    if may_pause and history.unsettled and _forms(request) in history.unsettled:
        loop = PlainLoop(request)
        loop.advance(*checked_pair(request.step(*loop.arguments())))
        return loop.so_far(), False
    snapshot, layout = Snapshot(history.modules), None
    with contextlib.suppress(Refusal):
        layout = history.layout_for(request.steps, layouts_of(request))
    if layout and (known := _traced_at_once(request, layout, history, snapshot)):
        return _compiled(request, *known), True

    for module in history.modules:
        for each in module.modules():
            snapshot.add(each)
    watch = Watch(request, snapshot)
    if may_pause and ((stored := watch.stored()) or watch.changes_form()):
        history.attributes |= dict.fromkeys(stored)
        if watch.changes_form() and not watch.draws:
            history.unsettled[_forms(request)] = None
        return watch.first_step_alone(), False
    try:
        traced = _watched(watch, request, history)
    except Refusal as refusal:
        if layout and isinstance(refusal, Impurity):  # the trace has used up one step's worth
            snapshot.restore()
            raise InvalidArguments(str(refusal)) from None
        cause = str(refusal)
    else:
        del watch  # with the loop's results, and all that autograd has saved for them
        return_freed_memory()
        return _compiled(request, traced, _member(traced, history)), True
    results = watch.loop.finish()
    _warn_once(request.step, cause)
    return results, True


def _forms(request: Request) -> Hashable:
    frames = (x.shape[1:] for x in leaves(request.xs).values())
    return *forms_of(request.state).items(), *frames


def _member(traced: Trace, history: History) -> Member:
    if traced.paths or traced.cell.symbols:
        return Member(traced.cell)
    return history.family.member(traced.cell, not traced.layout.is_batched)


def _compiled(request: Request, traced: Trace, member: Member) -> Results:
    """Where the data is at fault, the loop raises PyTorch's own error, at the user's line."""
    cell, constants = member
    tensors = [*traced.tensors(), *map(torch.tensor, constants)]
    try:
        return traced.finish(run(cell, tensors, request.lengths, traced.paths))
    except InvalidArguments as error:
        cause = f"{place_of_function(request.step)}: {error}"
    results = plain_loop(request)
    _warn_once(request.step, cause)
    return results


def _traced_at_once(
    request: Request, layout: RowAxes, history: History, snapshot: Snapshot
) -> tuple[Trace, Member] | None:
    """None, unless the step does what it did when it was watched."""
    draws, free = Draws(history.generators), history.free
    recorder, traced, is_unsettled = Recorder(layout, history.code, free), None, False
    try:
        traced = trace(request, layout, recorder, snapshot)
    except Exception as error:
        is_unsettled = isinstance(error, Unsettled)
    if (
        traced
        and (member := _member(traced, history)).cell in history.cells
        and not (draws.have_happened() or recorder.stand_ins.survivors())
    ):
        return traced, member
    snapshot.restore()
    if recorder.stand_ins.survivors():
        raise InvalidArguments(f"{place_of_function(request.step)}: {KEEPS}")
    if free and not is_unsettled:  # the step computes with its lengths, or has changed
        history.free = {}
        return _traced_at_once(request, layout, history, snapshot)
    history.steps = history.steps if is_unsettled else 0
    return None


def _watched(watch: Watch, request: Request, history: History) -> Trace:
    step, traced = request.step, watch.first_step()
    if cause := history.refusals.get(first := traced.cell):
        raise Refusal(cause)
    history.generators = generators_of(step)
    watch.further_steps(steps_to_watch(step, first, request.steps), history.generators)
    try:
        traced = watch.all_paths() if watch.branches else traced
    except Refusal as refusal:
        history.refusals[first] = str(refusal)
        raise
    note_pass(step, first)
    history.add(_member(traced, history).cell, traced.layout, request.steps)
    return traced


def _steps(inputs: Leaves) -> int:
    if not inputs:
        raise InvalidArguments("xs: expected at least one tensor, got none")
    first = next(iter(inputs.values()))
    for path, x in inputs.items():
        if not isinstance(x, Tensor) or not x.ndim:
            got = "a scalar" if isinstance(x, Tensor) else type(x).__name__
            raise InvalidArguments(f"{spelled('xs', path)}: expected a tensor [T, ...], got {got}")
        if x.shape[0] != first.shape[0]:
            raise InvalidArguments(
                f"{spelled('xs', path)}: expected {len(first)} steps, got {len(x)}"
            )
    return first.shape[0]


def _checked_lengths(given: object, T: int, inputs: Leaves) -> Tensor:
    try:
        lengths = torch.as_tensor(given)
    except (TypeError, ValueError, RuntimeError):
        raise InvalidArguments(f"lengths: expected integers, got {given!r}") from None
    if lengths.is_floating_point() or lengths.is_complex() or lengths.dtype is torch.bool:
        raise InvalidArguments(f"lengths: expected integers, got {lengths.dtype}")
    counts = [x.shape[1] for x in inputs.values() if x.ndim > 1]
    if lengths.ndim != 1 or (counts and lengths.shape[0] not in counts):
        rows = counts[0] if counts else "N"
        raise InvalidArguments(f"lengths: expected shape ({rows},), got {tuple(lengths.shape)}")
    if is_eager() and (wrong := [n for n in lengths.tolist() if not 0 <= n <= T]):
        raise InvalidArguments(f"lengths: expected values from 0 to {T}, got {wrong[0]}")
    return lengths


def _warn_once(step: Step, cause: str) -> None:
    """For a step that is made anew on each call, Python's own filter drops the repeats."""
    with contextlib.suppress(TypeError):  # not every callable can be referred to weakly
        step = step.__wrapped__ if isinstance(step, Carrying) else step
        causes = _warned.setdefault(getattr(step, "__self__", step), set())
        if cause in causes:
            return
        causes.add(cause)
    frames = traceback.walk_stack(inspect.currentframe())
    depth = next(n for n, (frame, _) in enumerate(frames, 1) if frame.f_code is scan.__code__)
    warnings.warn(f"pydnn.torch.scan runs the plain loop: {cause}", RuntimeWarning, depth + 1)
