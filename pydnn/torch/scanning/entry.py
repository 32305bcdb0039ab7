"""`scan`: the checks of its arguments, and the choice between the compiled cell and the loop."""

import contextlib
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pydnn.core.errors import InvalidArguments
from pydnn.core.values import flag
from pydnn.graph.tracing.closure import Closure, Reader, Readers, reader_of
from pydnn.graph.tracing.refusal import Refusal, is_library, located
from pydnn.torch.context import is_eager
from pydnn.torch.scanning.compiled import run
from pydnn.torch.scanning.layout import Leaves, forms_of, layout_of, row_counts
from pydnn.torch.scanning.loop import Step, plain_loop
from pydnn.torch.scanning.surroundings import DRAW
from pydnn.torch.scanning.tracing import Trace, trace
from pydnn.torch.scanning.trees import leaves, spelled

_IMPURE = (
    "the step changes a variable, list or dict that it closes over, and is called once and not for "
    "each step; put the value in the state or the outputs"
)
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}

_warned: weakref.WeakKeyDictionary[object, set[str]] = weakref.WeakKeyDictionary()


def scan(
    step: Step,
    state: Any,
    xs: Any,
    reverse: bool = False,
    lengths: Tensor | Sequence[int] | None = None,
) -> tuple[Any, Any]:
    """The final state and the stacked outputs of `state, y = step(state, x)`, for each x in `xs`.

    The step must be a pure function: it is called once, on stand-ins, and compiled. The state, `xs`
    and y are each a tensor, or tuples, lists and dicts of them; y may be None. Gradients reach the
    state, `xs`, and all tensors that the step closes over. Beyond its length, a row keeps its state
    and gives zeros. A step that cannot be compiled runs as the plain loop, after a warning.
    """
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(_scan)(step, state, xs, reverse, lengths)  # type: ignore[no-untyped-call]
    return _scan(step, state, xs, reverse, lengths)


def _scan(step: Step, state: Any, xs: Any, reverse: bool, lengths: Any) -> tuple[Any, Any]:
    if not callable(step):
        raise InvalidArguments(f"step: expected a function, got {type(step).__name__}")
    reverse, states, inputs = flag("reverse", reverse), leaves(state), leaves(xs)
    T = _steps(inputs)
    if lengths is not None:
        lengths = _checked_lengths(lengths, T, inputs)
    if not is_eager() or T == 0:  # a tracer or a transform needs to see PyTorch's operators
        return plain_loop(step, state, xs, reverse, lengths)
    try:
        traced = _traced(step, state, xs, states, inputs, reverse, lengths)
    except Refusal as refusal:
        cause = str(located(refusal, step))
    else:
        return traced.finish(run(traced, lengths))
    # If the step is simply wrong, the loop says so in PyTorch's words, and needs no warning.
    results = plain_loop(step, state, xs, reverse, lengths)
    _warn_once(step, cause)
    return results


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
    if lengths.ndim != 1 or (counts and len(lengths) not in counts):
        rows = counts[0] if counts else "N"
        raise InvalidArguments(f"lengths: expected shape ({rows},), got {tuple(lengths.shape)}")
    if is_eager() and (wrong := [n for n in lengths.tolist() if not 0 <= n <= T]):
        raise InvalidArguments(f"lengths: expected values from 0 to {T}, got {wrong[0]}")
    return lengths


def _traced(
    step: Step,
    state: Any,
    xs: Any,
    states: Leaves,
    inputs: Leaves,
    reverse: bool,
    lengths: Tensor | None,
) -> Trace:
    forms = forms_of(states, inputs)
    counts = row_counts(forms) if lengths is None else [len(lengths)]

    def attempt() -> Trace:
        refusals = []
        for count in counts:
            try:
                return trace(
                    step,
                    (state, xs),
                    (states, inputs),
                    layout_of(forms, count),
                    reverse,
                    lengths is not None,
                )
            except Exception as error:
                refusals.append(located(error, step))
        raise refusals[-1]

    closure = Closure(step, _reader_of)
    try:
        return attempt()
    finally:
        if closure.has_changed():
            raise InvalidArguments(f"{closure.place_of(Closure.has_changed, attempt)}: {_IMPURE}")
        if closure.has_drawn():
            place = closure.place_of(Closure.has_drawn, attempt)
            closure.undo_draws()
            raise Refusal(DRAW, place)


def _of_module(module: nn.Module) -> list[Any]:
    """What is registered counts as an attribute, since each level of the search has its price."""
    held = [each for name, each in vars(module).items() if name not in _BOOKKEEPING]
    held += *module._modules.values(), *module._buffers.values(), *module._parameters.values()
    return held if is_library(type(module).__module__) else [*held, type(module).forward]


@Readers
def _reader_of(kind: type) -> Reader | None:
    if issubclass(kind, Tensor):
        return None
    if issubclass(kind, nn.Module):
        return _of_module
    return reader_of(kind)


def _warn_once(step: Step, cause: str) -> None:
    """For a step that is made anew on each call, Python's own filter drops the repeats."""
    with contextlib.suppress(TypeError):  # not every callable can be referred to weakly
        causes = _warned.setdefault(getattr(step, "__self__", step), set())
        if cause in causes:
            return
        causes.add(cause)
    warnings.warn(f"pydnn.torch.scan runs the plain loop: {cause}", RuntimeWarning, 4)
