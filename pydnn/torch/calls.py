"""A module's call: its arguments checked, and brought into the form that a `Stack` takes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.utils.rnn import PackedSequence

from pydnn.core.errors import InvalidArguments
from pydnn.torch import autocast, context, doubles, equations, operators, private, recurrence
from pydnn.torch.batches import DenseBatch, PackedBatch, PackedRows
from pydnn.torch.kernels import Kernels, Tensors, kernels_of
from pydnn.torch.stack import MODES, Shape, Stack

Route: TypeAlias = Callable[[Stack, PackedRows | None, Tensors], Sequence[Tensor]]


def by_kernels(module: nn.RNNBase, mode: str, input: Any, hx: Any) -> tuple[Any, ...]:
    """What `forward` returns, or nothing if this is a call for the parent's."""
    if torch.compiler.is_compiling():
        return run(module, mode, input, hx, has_parent=True)
    # Having given up on a recurrent module, `torch.compile` would try each function that it calls.
    compiler = private.set_frame_hook(None)
    try:
        if context.is_usual(input) and (results := _usual_call(module, mode, input, hx)):
            return results
        if isinstance(input, Tensor) and not input.is_cpu:
            return ()
        if (call := as_leaf(module, input, hx)) is not None:
            return call[0], call[1]
        return run(module, mode, input, hx, has_parent=True)
    finally:
        private.set_frame_hook(compiler)


def _usual_call(module: nn.RNNBase, mode: str, input: Tensor, hx: Any) -> tuple[Any, ...]:
    """A short way for dense input in f32. `run` takes all that it refuses, and names the fault."""
    states = (hx,) if mode != "lstm" else (None, None) if hx is None else hx
    if type(states) not in (tuple, list):
        return ()
    kernels, swaps = kernels_of(*_fields(module, mode)), module.batch_first and input.ndim == 3
    tensors = input.transpose(0, 1) if swaps else input, *states, *parameters_of(module, kernels)
    if not (checked := recurrence.checked(kernels, tensors)):
        return ()
    if module.dropout and module.training and module.num_layers > 1:
        results = _layer_by_layer(recurrence.run, kernels.stack, None, checked[2], module.dropout)
    else:
        results = recurrence.computed(*checked)
    y = results[0].transpose(0, 1) if swaps else results[0]
    return y, (results[1], results[2]) if mode == "lstm" else results[1]


def _fields(m: nn.RNNBase, mode: str) -> tuple[str, int, int, bool, int, int, bool, bool]:
    """Of its `Stack`."""
    return (
        mode,
        m.input_size,
        m.hidden_size,
        m.bias,
        m.proj_size,
        m.num_layers,
        m.bidirectional,
        False,
    )


def parameters_of(module: nn.Module, kernels: Kernels) -> Sequence[Tensor]:
    try:
        return kernels.parameters_in(module._parameters)
    except KeyError:  # pruning or a parametrization supplies one
        return [getattr(module, name) for name in kernels.stack.parameter_shapes()]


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
    if isinstance(input, PackedSequence) and torch.compiler.is_dynamo_compiling():
        return _run_uncompiled(module, mode, input, hx, attention, has_parent)
    hx = _listed(hx, MODES[mode].states)
    stack = Stack(*_fields(module, mode))
    shapes = stack.parameter_shapes()
    parameters = [getattr(module, name) for name in shapes]
    data, scores = (s.data if isinstance(s, PackedSequence) else s for s in (input, attention))
    route = _route([data, scores, *hx, *parameters], is_packed=data is not input)
    if has_parent and route is None:
        return ()
    route = route or equations.compute

    _check_tensor("input", data)
    batch = DenseBatch(data, module.batch_first) if data is input else PackedBatch(input)
    dtype = autocast.product_type(parameters[0])
    wide = dtype if route in (equations.compute, doubles.run) else torch.float32
    parameters = [
        _checked(name, parameter, shape, dtype).to(wide)
        for parameter, (name, shape) in zip(parameters, shapes.items(), strict=True)
    ]
    x = batch.to_steps(_checked("input", data, (*data.shape[:-1], stack.channels), dtype).to(wide))
    shared = []
    if MODES[mode].has_attention:
        _check_tensor("attention", scores := batch.data_of("attention", attention))
        shape = (*data.shape[:-1], 1)[: max(scores.ndim, data.ndim - 1)]
        scores = _checked("attention", scores, shape, dtype).to(wide)
        shared.append(batch.to_steps(scores.reshape(*data.shape[:-1], 1)))
    names = ["hx[0]", "hx[1]"] if mode == "lstm" else ["hx"]
    leading = stack.layers * stack.directions, *batch.rows
    states: list[Any] = [
        batch.state_in(_checked(name, state, (*leading, width), dtype).to(wide))
        for name, state, width in zip(names, hx, stack.state_widths, strict=False)
    ]
    tensors = [x, *shared, *(states or [None] * len(names)), *parameters]
    dropout = module.dropout if module.training else 0
    if stack.layers > 1 and (dropout or route is operators.run_layer):
        y, *states = _layer_by_layer(route, stack, batch.packing, tensors, dropout)
    else:
        y, *states = route(stack, batch.packing, tensors)
    types = autocast.result_types(stack, data, hx, is_packed=data is not input)
    states = [batch.state_out(state.to(each)) for state, each in zip(states, types, strict=True)]
    return batch.from_steps(y.to(types[0])), tuple(states) if len(states) > 1 else states[0]


_run_uncompiled = private.uncompiled(run)


def _layer_by_layer(
    route: Route, stack: Stack, packing: PackedRows | None, tensors: Tensors, dropout: float
) -> Sequence[Tensor]:
    full, places = equations.with_states(stack, packing, tensors), stack.state_places
    x, *shared = full[: places.start]
    initial, parameters = [s.chunk(stack.layers) for s in full[places]], full[places.stop :]
    finals, count = [], len(parameters) // stack.layers
    for index in range(stack.layers):
        x = torch.dropout(x, dropout, True) if index and dropout else x
        own = [*(parts[index] for parts in initial), *parameters[index * count :][:count]]
        x, *states = route(stack.layer(index), packing, [x, *shared, *own])
        finals.append(states)
    return [x, *(torch.cat(parts) for parts in zip(*finals, strict=True))]


def _listed(hx: Any, count: int) -> Sequence[Tensor]:
    if hx is None or count == 1:
        return () if hx is None else (hx,)
    if not (isinstance(hx, tuple | list) and len(hx) == 2):
        got = f"{len(hx)} items" if isinstance(hx, tuple | list) else type(hx).__name__
        raise InvalidArguments(f"hx: expected a pair (h, c), got {got}")
    return hx


def _route(arguments: Sequence[object], is_packed: bool) -> Route | None:
    """None if the parent's `forward` is best. The checks will refuse what is no tensor."""
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    has_kernels = all(context.is_supported(tensor) for tensor in tensors)
    if torch.compiler.is_compiling():
        is_hidden = is_packed or context.hides_operators()
        return operators.run_layer if has_kernels and not is_hidden else None
    if not (context.is_eager() and all(map(context.has_memory, tensors))):
        return None
    if has_kernels:
        return recurrence.run
    is_double = any(tensor.dtype == torch.float64 for tensor in tensors)
    return doubles.run if is_double and all(tensor.is_cpu for tensor in tensors) else None


def _check_tensor(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise InvalidArguments(f"{name}: expected a tensor, got {type(tensor).__name__}")


def _checked(name: str, tensor: Tensor, shape: Shape, dtype: torch.dtype) -> Tensor:
    """The tensor, which is of `dtype` or which autocast would convert to that."""
    _check_tensor(name, tensor)
    if tensor.shape != shape:
        raise InvalidArguments(f"{name}: expected shape {shape}, got {tuple(tensor.shape)}")
    if tensor.dtype != dtype and autocast.product_type(tensor) != dtype:
        raise InvalidArguments(f"{name}: expected the weights' type {dtype}, got {tensor.dtype}")
    return tensor
