"""From one call of `scan` to a cell, the tensors that it runs on, and the places of its results."""

import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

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
from pydnn.torch.scanning.layout import Axis, Layout, Leaves, as_seen, rows_at
from pydnn.torch.scanning.loop import Step, checked_pair
from pydnn.torch.scanning.recorder import Recorder
from pydnn.torch.scanning.standins import TYPES, sizes_of, stand_in
from pydnn.torch.scanning.surroundings import source_of
from pydnn.torch.scanning.trees import Path, filled, leaves, mapped, spelled

_tracing = threading.local()


class Trace(NamedTuple):
    cell: Cell
    differentiable: frozenset[str]
    """The parameters that a gradient can reach."""
    rows: int
    tensors: list[Tensor]
    """For the cell's parameters."""
    finish: Callable[[tuple[Tensor, ...]], tuple[Any, Any]]
    """From the cell's results to the final state and the outputs."""


def trace(
    step: Step,
    trees: tuple[Any, Any],
    given: tuple[Leaves, Leaves],
    layout: Layout,
    reverse: bool,
    with_lengths: bool,
) -> Trace:
    """`trees` are the state and xs, and `given` their leaves."""
    (states, inputs), rows = given, layout.rows
    recorder = Recorder(layout.real, rows, getattr(step, "__code__", None) or type(step))
    state = _stand_ins(recorder, trees[0], layout.states, layout.state_axes)
    x = _stand_ins(recorder, trees[1], layout.inputs, layout.input_axes)
    try:
        new_state, y = checked_pair(_run(step, recorder, state, x))
        if (new := leaves(new_state)).keys() != states.keys():
            raise Refusal("the state changes its structure; return it as it came in")
        olds = zip(states.items(), layout.states, layout.state_axes, strict=True)
        finals = [_next_state(recorder, p, new[p], h, node, axis) for (p, h), node, axis in olds]
        outputs = {p: _output(recorder, p, each, layout) for p, each in leaves(y).items()}
    finally:
        recorder.is_over = True
    if with_lengths and None in (*layout.state_axes, *(each.axis for each in outputs.values())):
        raise Refusal("with lengths, each state and output needs an axis for the rows")
    cell, differentiable, sources = _cell(
        (*layout.inputs, *[node for node, _ in recorder.masks]),
        layout.states,
        tuple(finals),
        tuple([each.node for each in outputs.values()]),
        reverse,
        with_lengths,
    )

    def laid_out(tensors: Leaves, place: int, axes: tuple[Axis, ...]) -> list[Tensor]:
        pairs = zip(tensors.values(), axes, strict=True)
        return [rows_at(tensor, place, axis, rows) for tensor, axis in pairs]

    tensors, dtype = laid_out(inputs, 1, layout.input_axes), layout.dtype
    for node, probability in recorder.masks:
        tensors.append(_mask((len(tensors[0]), rows, *node.shape[1:]), dtype, probability))
    tensors += laid_out(states, 0, layout.state_axes)
    for index, axis in sources:
        tensor = recorder.surroundings.tensors[index]
        tensor = tensor if tensor.dtype is dtype else tensor.to(dtype)
        tensors.append(tensor.movedim(axis, 0) if axis else tensor)

    def finish(results: tuple[Tensor, ...]) -> tuple[Any, Any]:
        rest, ys, last = iter(results), {}, {}
        for path, value in outputs.items():
            tensor = as_seen(next(rest), 1, value.axis)
            ys[path] = tensor.bool() if value.dtype.kind == "b" else tensor
        for path, axis in zip(states, layout.state_axes, strict=True):
            last[path] = as_seen(next(rest), 0, axis)
        return filled(new_state, last), filled(y, ys)

    return Trace(cell, differentiable, rows, tensors, finish)


def _stand_ins(
    recorder: Recorder, tree: Any, nodes: tuple[Node, ...], axes: tuple[Axis, ...]
) -> Any:
    values = map(Value, nodes, axes, itertools.repeat(recorder.batch))
    return mapped(lambda *_: stand_in(recorder, Variable(next(values), None, True)), tree)


def _run(step: Step, recorder: Recorder, state: Any, x: Any) -> object:
    hooks, _tracing.recorder = torch_module._global_forward_pre_hooks, recorder
    hooks[key := -id(recorder)] = _refuse_hooks
    try:
        with recorder:
            returned = step(state, x)
    except Exception:
        if recorder.refusal is None:
            raise
    finally:
        del hooks[key], _tracing.recorder
    if recorder.refusal:
        raise recorder.refusal
    return returned


def _refuse_hooks(module: nn.Module, _: object) -> None:
    """A hook for all modules, which runs before a module's own."""
    if (recorder := getattr(_tracing, "recorder", None)) and _has_hooks(module):
        cause = f"a {type(module).__name__} in the step has hooks, which would run only once"
        raise recorder.noted(Refusal(f"{cause}; remove them to have it compiled"))


def _has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_backward_pre_hooks
        or torch_module._global_backward_hooks
        or {*torch_module._global_forward_pre_hooks.values()} != {_refuse_hooks}
    )


def _result(recorder: Recorder, name: str, path: Path, tensor: object) -> Value:
    if not isinstance(tensor, Tensor):
        raise Refusal(f"{spelled(name, path)} is a {type(tensor).__name__}; return a tensor")
    if tensor.dtype not in (torch.bool, TYPES[real := recorder.batch.real]):
        raise Refusal(f"{spelled(name, path)} is of type {tensor.dtype}; return {real}")
    return recorder.value(tensor)


def _next_state(
    recorder: Recorder, path: Path, tensor: object, old: Tensor, node: Node, axis: Axis
) -> Node:
    x = _result(recorder, "state", path, tensor)
    if (x.node.shape, x.node.dtype, x.axis) == (node.shape, node.dtype, axis):
        return x.node
    if (shape := sizes_of(x.node, x.axis, recorder.rows)) != old.shape or x.dtype == G.BOOL:
        raise Refusal(
            f"{spelled('state', path)} changes from {old.dtype}{list(old.shape)} to "
            f"{x.dtype}{list(shape)}; start from a state of the form that the step returns"
        )
    if x.axis is None:
        x = _in_all_rows(x) if axis is None else over_rows(x, axis)
    if x.axis != axis:
        raise Refusal(f"{spelled('state', path)} comes back with its rows on another axis")
    return x.node


def _output(recorder: Recorder, path: Path, tensor: object, layout: Layout) -> Value:
    if (x := _result(recorder, "outputs", path, tensor)).axis is not None:
        return x
    is_of_rows = layout.is_batched and not x.has_rows and x.shape[:1] == (layout.rows,)
    return over_rows(x, 0) if is_of_rows else _in_all_rows(x)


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
) -> tuple[Cell, frozenset[str], list[tuple[int, Axis]]]:
    """With the parameters that gradients reach, and the sources of its rows and weights."""
    if any(0 in y.shape for y in outputs):
        raise Refusal("an output without elements cannot be compiled")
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
    cell = Cell(step, tuple(f"y{i}" for i in range(len(outputs))), reverse, with_lengths)
    return cell, reached, [source_of(name_of(x)) for x in (*rows, *weights)]


def _mask(shape: tuple[Any, ...], dtype: torch.dtype, probability: float) -> Tensor:
    mask = torch.empty(shape, dtype=dtype, device="cpu").bernoulli_(1 - probability)
    return mask if probability == 1 else mask.div_(1 - probability)
