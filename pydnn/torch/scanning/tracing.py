"""From one call of `scan` to a cell, the tensors that it runs on, and the places of its results."""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

import pydnn.graph as G
from pydnn.graph import Node
from pydnn.graph.graph import in_order
from pydnn.graph.tracing.aliasing import Variable
from pydnn.graph.tracing.refusal import Refusal
from pydnn.graph.tracing.values import Value, check_size, over_rows
from pydnn.scan.cell import Cell, name_of
from pydnn.torch.scanning.loop import Step, checked_pair
from pydnn.torch.scanning.recorder import Recorder
from pydnn.torch.scanning.spellings import numpy_type
from pydnn.torch.scanning.standins import StandIn, sizes_of
from pydnn.torch.scanning.surroundings import require_plain, source_of
from pydnn.torch.scanning.trees import Path, filled, leaves, spelled

Leaves = dict[Path, Tensor]
Axis = int | None
"""Where a tensor of one step has the rows. None if it is the same for all."""


class Trace(NamedTuple):
    cell: Cell
    differentiable: frozenset[str]
    """The parameters that a gradient can reach."""
    rows: int
    tensors: list[Tensor]
    """For the cell's parameters."""
    finish: Callable[[tuple[Tensor, ...]], tuple[Any, Any]]
    """From the cell's results to the final state and the outputs."""


def row_counts(states: Leaves, xs: Leaves) -> list[int | None]:
    """How many rows there may be. None stands for tensors without a batch, which make one row.

    A wrong guess does no harm: the trace is exact, or it is refused.
    """
    counts = [x.shape[1] for x in xs.values() if x.ndim > 1]
    counts += [h.shape[0] for h in states.values() if h.ndim > 1]

    def fits(count: int) -> bool:
        found = [count in h.shape for h in states.values()]
        return (any(found) or not states) and all(
            has or h.ndim < 2 for has, h in zip(found, states.values(), strict=True)
        )

    guess: list[int | None] = next(([count] for count in counts if fits(count)), [])
    is_flat = all(x.ndim <= 2 for x in xs.values())
    return guess + [None] * (not guess or (is_flat and any(h.ndim < 2 for h in states.values())))


def trace(
    step: Step, state: Any, xs: Any, count: int | None, reverse: bool, with_lengths: bool
) -> Trace:
    states, inputs = leaves(state), leaves(xs)
    real, rows = _real_type(states, inputs), 1 if count is None else count
    recorder = Recorder(real, rows, getattr(step, "__code__", type(step)))
    input_axes = {p: 0 if x.shape[1:2] == (count,) else None for p, x in inputs.items()}
    state_axes = {p: h.shape.index(count) if count in h.shape else None for p, h in states.items()}
    given = [
        {
            p: _argument(f"{name}{i}", x.shape[skip:], x.dtype, axes[p])
            for i, (p, x) in enumerate(tensors.items())
        }
        for name, tensors, axes, skip in (
            ("h", states, state_axes, 0),
            ("x", inputs, input_axes, 1),
        )
    ]
    arguments = (
        filled(
            tree,
            {
                p: StandIn.of(recorder, Variable(Value(node, axes[p], recorder.batch), None, True))
                for p, node in nodes.items()
            },
        )
        for tree, nodes, axes in zip((state, xs), given, (state_axes, input_axes), strict=True)
    )
    try:
        new_state, y = checked_pair(_run(step, recorder, *arguments))
        new = leaves(new_state)
        if new.keys() != states.keys():
            raise Refusal("the state changes its structure; return it as it came in")
        finals = [_next_state(recorder, p, new[p], states[p], state_axes[p]) for p in states]
        outputs = {p: _output(recorder, p, each, count) for p, each in leaves(y).items()}
    finally:
        recorder.is_over = True
    if with_lengths and None in (*state_axes.values(), *(x.axis for x in outputs.values())):
        raise Refusal("with lengths, each state and output needs an axis for the rows")
    cell, differentiable = _cell(
        (*given[1].values(), *(node for node, _ in recorder.masks)),
        tuple(given[0].values()),
        tuple(finals),
        tuple([x.node for x in outputs.values()]),
        reverse,
        with_lengths,
    )

    first = next(iter(inputs.values()))
    dtype = getattr(torch, real.name)
    tensors = [_rows_at(x, 1, input_axes[p], rows) for p, x in inputs.items()]
    tensors += [_mask((len(first), rows, *node.shape[1:]), dtype, p) for node, p in recorder.masks]
    tensors += [_rows_at(h, 0, state_axes[p], rows) for p, h in states.items()]
    for index, axis in _sources(cell):
        tensor = recorder.surroundings.tensors[index]
        tensor = tensor if tensor.dtype is dtype else tensor.to(dtype)
        tensors.append(tensor.movedim(axis, 0) if axis else tensor)

    def finish(results: tuple[Tensor, ...]) -> tuple[Any, Any]:
        ys = {
            p: _as_seen(ys, 1, x.axis) for (p, x), ys in zip(outputs.items(), results, strict=False)
        }
        ys |= {p: ys[p].bool() for p, x in outputs.items() if x.dtype == G.BOOL}
        last = zip(state_axes.items(), results[len(outputs) :], strict=True)
        return filled(new_state, {p: _as_seen(h, 0, axis) for (p, axis), h in last}), filled(y, ys)

    return Trace(cell, differentiable, rows, tensors, finish)


def _real_type(states: Leaves, xs: Leaves) -> np.dtype[Any]:
    if torch.is_autocast_enabled("cpu"):
        raise Refusal("a step cannot be compiled under autocast; turn that off around the scan")
    reals = {h.dtype for h in states.values()} | {
        x.dtype for x in xs.values() if x.is_floating_point()
    }
    if reals not in ({torch.float32}, {torch.float64}):
        found = " and ".join(sorted(map(str, reals))) or "no floats"
        raise Refusal(
            f"the state, and the floats in xs, must all be float32 or float64; got {found}"
        )
    for tensor in (*states.values(), *xs.values()):
        require_plain(tensor, "a tensor in the state or in xs")
    return numpy_type(reals.pop())


@functools.lru_cache(1024)
def _argument(name: str, shape: torch.Size, dtype: torch.dtype, axis: Axis) -> Node:
    own = [size for each, size in enumerate(shape) if each != axis]
    if 0 in own:
        raise Refusal(f"a tensor of shape {list(shape)}, without channels, cannot be compiled")
    return G.parameter(name, (G.ROWS, *own), numpy_type(dtype))


def _run(step: Step, recorder: Recorder, state: Any, x: Any) -> object:
    thread = threading.get_ident()

    def refuse_hooks(module: nn.Module, _: object) -> None:
        """Hooks for all modules, such as this one, run before a module's own."""
        if threading.get_ident() == thread and _has_hooks(module):
            cause = f"a {type(module).__name__} in the step has hooks, which would run only once"
            raise recorder.noted(Refusal(f"{cause}; remove them to have it compiled"))

    refuse_hooks.is_ours = True  # type: ignore[attr-defined]
    try:
        with torch_module.register_module_forward_pre_hook(refuse_hooks), recorder:
            returned = step(state, x)
    except Exception:
        if recorder.refusal is None:
            raise
    if recorder.refusal:
        raise recorder.refusal
    return returned


def _has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_backward_pre_hooks
        or torch_module._global_backward_hooks
        or not all(
            hasattr(hook, "is_ours") for hook in [*torch_module._global_forward_pre_hooks.values()]
        )
    )


def _result(recorder: Recorder, name: str, path: Path, tensor: object) -> Value:
    if not isinstance(tensor, Tensor):
        raise Refusal(f"{spelled(name, path)} is a {type(tensor).__name__}; return a tensor")
    if tensor.dtype is not torch.bool and tensor.dtype is not getattr(
        torch, recorder.batch.real.name
    ):
        raise Refusal(
            f"{spelled(name, path)} is of type {tensor.dtype}; return {recorder.batch.real}"
        )
    return recorder.value(tensor)


def _next_state(recorder: Recorder, path: Path, tensor: object, old: Tensor, axis: Axis) -> Node:
    x = _result(recorder, "state", path, tensor)
    if (shape := sizes_of(x, recorder.rows)) != old.shape or x.dtype == G.BOOL:
        raise Refusal(
            f"{spelled('state', path)} changes from {old.dtype}{list(old.shape)} to "
            f"{x.dtype}{list(shape)}; start from a state of the form that the step returns"
        )
    if x.axis is None:
        x = _in_all_rows(x) if axis is None else over_rows(x, axis)
    if x.axis != axis:
        raise Refusal(f"{spelled('state', path)} comes back with its rows on another axis")
    return x.node


def _output(recorder: Recorder, path: Path, tensor: object, count: int | None) -> Value:
    x = _result(recorder, "outputs", path, tensor)
    if 0 in x.shape:
        raise Refusal(f"{spelled('outputs', path)} has no elements")
    if x.has_rows:
        return x
    return over_rows(x, 0) if x.shape[:1] == (count,) else _in_all_rows(x)


def _in_all_rows(x: Value) -> Value:
    return x if x.has_rows else x.on(G.broadcast(x.node, (G.ROWS, *x.shape)))


@functools.lru_cache(256)
def _cell(
    inputs: tuple[Node, ...],
    states: tuple[Node, ...],
    finals: tuple[Node, ...],
    outputs: tuple[Node, ...],
    reverse: bool,
    with_lengths: bool,
) -> tuple[Cell, frozenset[str]]:
    real = next(x.dtype for x in (*states, *inputs) if x.dtype.kind == "f")
    outputs = tuple(G.cast(y, real) for y in outputs)
    results, given = (*finals, *outputs), (*inputs, *states)
    others = [x for x in in_order(results) if x.op == "parameter" and x not in given]
    rows, weights = (
        tuple(x for x in others if (G.ROWS in x.shape) == has) for has in (True, False)
    )
    step = G.Step(inputs, states, rows, weights, finals, outputs)
    check_size(step)
    parameters = step.graph.inputs
    found = G.gradients([(y, G.parameter("seed", *y.type)) for y in results], parameters)
    reached = frozenset(
        name_of(x) for x, diff in zip(parameters, found, strict=True) if diff is not None
    )
    return Cell(step, tuple(f"y{i}" for i in range(len(outputs))), reverse, with_lengths), reached


@functools.lru_cache(256)
def _sources(cell: Cell) -> list[tuple[int, Axis]]:
    return [source_of(name_of(x)) for x in (*cell.step.rows, *cell.step.weights)]


def _rows_at(tensor: Tensor, place: int, axis: Axis, rows: int) -> Tensor:
    """`place` is 1 for a sequence, and 0 for a state."""
    if axis is None:
        return tensor.unsqueeze(place).expand(*tensor.shape[:place], rows, *tensor.shape[place:])
    return tensor.movedim(place + axis, place) if axis else tensor


def _as_seen(tensor: Tensor, place: int, axis: Axis) -> Tensor:
    """The inverse of `_rows_at`."""
    if axis is None:
        return tensor.select(place, 0)
    return tensor.movedim(place, place + axis).contiguous() if axis else tensor


def _mask(shape: tuple[Any, ...], dtype: torch.dtype, probability: float) -> Tensor:
    mask = torch.empty(shape, dtype=dtype, device="cpu").bernoulli_(1 - probability)
    return mask if probability == 1 else mask.div_(1 - probability)
