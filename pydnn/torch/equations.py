"""A stack in PyTorch's own operators, which it can differentiate twice, batch, export and move."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from pydnn.torch.batches import Padding
from pydnn.torch.scripting import builtin_layers
from pydnn.torch.stack import MODES, Mode, Stack

_BUILTIN = {"tanh": "RNN_TANH", "relu": "RNN_RELU", "lstm": "LSTM", "lbr_gru": "GRU"}
_BUILTIN_CELLS = {
    "tanh": torch.rnn_tanh_cell,
    "relu": torch.rnn_relu_cell,
    "lbr_gru": torch.gru_cell,
}


def compute(stack: Stack, lengths: Tensor | None, tensors: Sequence[Tensor]) -> list[Tensor]:
    """`lengths` are positive, and never grow."""
    x, states = tensors[0], list(tensors[stack.state_places])
    parameters = list(tensors[stack.state_places.stop :])
    if stack.is_cell:
        if stack.mode == "lstm":
            return list(torch.lstm_cell(x, states, *parameters))
        return [_BUILTIN_CELLS[stack.mode](x, states[0], *parameters)]
    if MODES[stack.mode].has_attention:
        return _augru(stack, lengths, x, tensors[1], states[0], parameters)
    options = stack.with_bias, stack.layers, 0.0, torch.is_grad_enabled(), stack.bidirectional
    if lengths is None:
        return builtin_layers(_BUILTIN[stack.mode], x, None, states, parameters, *options)
    padding = Padding(sizes := (torch.arange(len(x))[:, None] < lengths).sum(1))
    y, *states = builtin_layers(
        _BUILTIN[stack.mode], padding.removed(x), sizes, states, parameters, *options
    )
    return [padding.added(y), *states]


def differentiate(
    stack: Stack,
    lengths: Tensor | None,
    tensors: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """The wanted gradients, by a second forward pass that autograd records."""
    with torch.enable_grad():
        # Aliases, so that a tensor which is given twice, or made from another, counts only once.
        tensors = [tensor.view_as(tensor) for tensor in tensors]
        outputs = compute(stack, lengths, tensors)
    pairs = [pair for pair in zip(outputs, grads, strict=True) if pair[1] is not None]
    results = iter(
        torch.autograd.grad(
            [output for output, _ in pairs],
            [tensor for tensor, is_wanted in zip(tensors, wanted, strict=True) if is_wanted],
            [grad for _, grad in pairs],  # type: ignore[misc]
            create_graph=torch.is_grad_enabled(),
            allow_unused=True,
        )
    )
    return [next(results) if is_wanted else None for is_wanted in wanted]


def _augru(
    stack: Stack,
    lengths: Tensor | None,
    x: Tensor,
    attention: Tensor,
    initial: Tensor,
    parameters: Sequence[Tensor],
) -> list[Tensor]:
    count, finals = len(stack.direction_shapes()), []
    for layer in range(stack.layers):
        halves = []
        for direction in range(stack.directions):
            index = layer * stack.directions + direction
            w, u, b_w, b_u = [*parameters[index * count : (index + 1) * count], None, None][:4]
            assert w is not None and u is not None
            h, steps, order = initial[index], [], -1 if direction else 1
            inputs = zip(linear(x, w, b_w).unbind(), attention.unbind(), strict=True)
            for t, (from_x, a) in list(enumerate(inputs))[::order]:
                y = _augru_step(MODES[stack.mode], from_x, a, h, u, b_u)
                if lengths is None:
                    h = y
                else:
                    is_running = (t < lengths).to(x.device)[:, None]
                    h, y = y.where(is_running, h), y.where(is_running, 0)
                steps.append(y)
            halves.append(torch.stack(steps[::order]))
            finals.append(h)
        x = torch.cat(halves, 2)
    return [x, torch.stack(finals)]


def _augru_step(
    mode: Mode, from_x: Tensor, a: Tensor, h: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    (x_r, x_z, x_n), (h_r, h_z, h_n) = from_x.chunk(3, 1), linear(h, weight, bias).chunk(3, 1)
    r, z = torch.sigmoid(x_r + h_r), torch.sigmoid(x_z + h_z)
    if mode.resets_first:
        carried = linear(r * h, weight.chunk(3)[2], None if bias is None else bias.chunk(3)[2])
    else:
        carried = r * h_n
    kept = 1 - a * z if mode.attention_scales_update else (1 - a) * z
    return kept * h + (1 - kept) * torch.tanh(x_n + carried)
