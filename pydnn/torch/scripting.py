"""What TorchScript compiles in place of the modules' `forward`: PyTorch's own operators.

It cannot compile the parents' `forward` for a subclass, since it looks for the overloads of a
method in the source of the module's own class.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

if TYPE_CHECKING:
    _Module = nn.RNNBase
else:
    _Module = object


def builtin_layers(
    mode: str,
    x: Tensor,
    batch_sizes: Tensor | None,
    states: list[Tensor],
    parameters: list[Tensor],
    bias: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
) -> list[Tensor]:
    """y and the final states, from x [T, N, C] or packed data."""
    options = (bias, layers, dropout, training, bidirectional)
    if batch_sizes is None:
        if mode == "LSTM":
            return list(torch.lstm(x, states, parameters, *options, False))
        if mode == "GRU":
            return list(torch.gru(x, states[0], parameters, *options, False))
        if mode == "RNN_TANH":
            return list(torch.rnn_tanh(x, states[0], parameters, *options, False))
        return list(torch.rnn_relu(x, states[0], parameters, *options, False))
    if mode == "LSTM":
        return list(torch.lstm(x, batch_sizes, states, parameters, *options))
    if mode == "GRU":
        return list(torch.gru(x, batch_sizes, states[0], parameters, *options))
    if mode == "RNN_TANH":
        return list(torch.rnn_tanh(x, batch_sizes, states[0], parameters, *options))
    return list(torch.rnn_relu(x, batch_sizes, states[0], parameters, *options))


class Scriptable(_Module):
    def _scripted_dense(self, input: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        if input.dim() == 2:
            y, states = self._layers(input.unsqueeze(1), None, [s.unsqueeze(1) for s in states])
            return y.squeeze(1), [state.squeeze(1) for state in states]
        y, states = self._layers(input.transpose(0, 1) if self.batch_first else input, None, states)
        return y.transpose(0, 1) if self.batch_first else y, states

    def _scripted_packed(
        self, input: PackedSequence, states: list[Tensor]
    ) -> tuple[PackedSequence, list[Tensor]]:
        data, batch_sizes, order, inverse = input
        if order is not None:
            states = [state.index_select(1, order) for state in states]
        y, states = self._layers(data, batch_sizes, states)
        if inverse is not None:
            states = [state.index_select(1, inverse) for state in states]
        return PackedSequence(y, batch_sizes, order, inverse), states

    def _layers(
        self, x: Tensor, batch_sizes: Tensor | None, states: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        self.check_input(x, batch_sizes)
        count = self.num_layers * (2 if self.bidirectional else 1)
        rows = x.size(1) if batch_sizes is None else int(batch_sizes[0])
        widths = [self.proj_size if self.proj_size > 0 else self.hidden_size, self.hidden_size]
        if len(states) == 0:
            states = [x.new_zeros(count, rows, width) for width in widths]
        for index, state in enumerate(states):
            self.check_hidden_size(state, (count, rows, widths[index]))
        parameters: list[Tensor] = self._flat_weights  # type: ignore[assignment]
        options = (self.bias, self.num_layers, self.dropout, self.training, self.bidirectional)
        results = builtin_layers(self.mode, x, batch_sizes, states, parameters, *options)
        return results[0], results[1:]
