"""A module's call: its arguments checked, and brought into the form that a `Stack` takes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.utils.rnn import PackedSequence

from pydnn.core.errors import InvalidArguments
from pydnn.torch import context, equations, operators, recurrence
from pydnn.torch.batches import DenseBatch, PackedBatch
from pydnn.torch.stack import MODES, Shape, Stack

Way: TypeAlias = Callable[[Stack, Tensor | None, Sequence[Tensor]], Sequence[Tensor]]


def by_kernels(module: nn.RNNBase, mode: str, input: Any, hx: Any) -> tuple[Any, ...]:
    """What `forward` returns, or nothing if this is a call for the parent's."""
    if (call := as_leaf(module, input, hx)) is not None:
        return call[0], call[1]
    return run(module, mode, input, hx, has_parent=True)


def as_leaf(module: nn.Module, input: Any, hx: Any) -> Any:
    """`torch.fx` looks into every module that is not of `torch.nn`. This records the call whole."""
    if not isinstance(input, Proxy):
        return None
    tracer: Any = input.tracer
    return tracer.create_proxy("call_module", tracer.path_of_module(module), (input, hx), {})


def run(
    module: nn.RNNBase,
    mode: str,
    input: Any,
    hx: Any,
    attention: Any = None,
    has_parent: bool = False,
) -> tuple[Any, ...]:
    hx = _listed(hx, MODES[mode].states)
    sizes = module.input_size, module.hidden_size
    stack = Stack(
        mode, *sizes, module.bias, module.proj_size, module.num_layers, module.bidirectional
    )
    shapes = stack.parameter_shapes()
    parameters = [getattr(module, name) for name in shapes]
    data, scores = (s.data if isinstance(s, PackedSequence) else s for s in (input, attention))
    way = _way([data, scores, *hx, *parameters])
    if has_parent and way is equations.compute:
        return ()

    _check_tensor("input", data)
    batch = DenseBatch(data, module.batch_first) if data is input else PackedBatch(input)
    dtype = _type_under_autocast(parameters[0])
    parameters = [
        _checked(name, parameter, shape, dtype)
        for parameter, (name, shape) in zip(parameters, shapes.items(), strict=True)
    ]
    x = batch.to_steps(_checked("input", data, (*data.shape[:-1], stack.channels), dtype))
    shared = []
    if MODES[mode].has_attention:
        _check_tensor("attention", scores := batch.data_of("attention", attention))
        shape = (*data.shape[:-1], 1)[: max(scores.ndim, data.ndim - 1)]
        scores = _checked("attention", scores, shape, dtype)
        shared.append(batch.to_steps(scores.reshape(*data.shape[:-1], 1)))
    states = _initial_states(stack, batch, x, hx)

    finals, count = [], len(parameters) // stack.layers
    initial = [state.chunk(stack.layers) for state in states]
    for index in range(stack.layers):
        if index and module.training and module.dropout:
            x = batch.dropout(x, module.dropout)
        own = [*(parts[index] for parts in initial), *parameters[index * count :][:count]]
        x, *states = way(stack.layer(index), batch.lengths, [x, *shared, *own])
        finals.append(states)
    states = [torch.cat(p) if len(p) > 1 else p[0] for p in zip(*finals, strict=True)]
    states = [batch.state_out(state) for state in states]
    return batch.from_steps(x), tuple(states) if len(states) > 1 else states[0]


def _listed(hx: Any, count: int) -> Sequence[Tensor]:
    if hx is None or count == 1:
        return () if hx is None else (hx,)
    if not (isinstance(hx, tuple | list) and len(hx) == 2):
        got = f"{len(hx)} items" if isinstance(hx, tuple | list) else type(hx).__name__
        raise InvalidArguments(f"hx: expected a pair (h, c), got {got}")
    return hx


def _way(arguments: Sequence[object]) -> Way:
    """What is not a tensor is left for the checks to refuse."""
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    if all(context.is_supported(tensor) for tensor in tensors):
        if torch.compiler.is_compiling():
            return equations.compute if context.hides_operators() else operators.run_layer
        if context.is_eager() and all(map(context.has_memory, tensors)):
            return recurrence.run
    return equations.compute


def _initial_states(
    stack: Stack, batch: DenseBatch | PackedBatch, x: Tensor, hx: Sequence[Tensor]
) -> list[Tensor]:
    count, widths = stack.layers * stack.directions, stack.state_widths
    if not hx:
        return [x.new_zeros(count, x.shape[1], width) for width in widths]
    names = ["hx[0]", "hx[1]"] if len(widths) > 1 else ["hx"]
    return [
        batch.state_in(_checked(name, state, (count, *batch.rows, width), x.dtype))
        for name, state, width in zip(names, hx, widths, strict=True)
    ]


def _type_under_autocast(tensor: Tensor) -> torch.dtype:
    device = tensor.device.type
    is_cast = device != "meta" and torch.is_autocast_enabled(device)
    if is_cast and tensor.is_floating_point() and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return tensor.dtype


def _check_tensor(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise InvalidArguments(f"{name}: expected a tensor, got {type(tensor).__name__}")


def _checked(name: str, tensor: Tensor, shape: Shape, dtype: torch.dtype) -> Tensor:
    """The tensor in `dtype`. Only autocast may convert it."""
    _check_tensor(name, tensor)
    if tensor.shape != shape:
        raise InvalidArguments(f"{name}: expected shape {shape}, got {tuple(tensor.shape)}")
    if tensor.dtype == dtype:
        return tensor
    if _type_under_autocast(tensor) != dtype:
        raise InvalidArguments(f"{name}: expected the weights' type {dtype}, got {tensor.dtype}")
    return tensor.to(dtype)
