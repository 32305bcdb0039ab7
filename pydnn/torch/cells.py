"""The cells. As with the modules, only `forward` is new, and the parent's serves what it cannot.

TorchScript follows `wraps` to the parent's source, and compiles that with this file's globals.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch  # noqa: F401
from torch import _VF, Tensor, nn  # noqa: F401

from pydnn.torch.calls import as_leaf


class RNNCell(nn.RNNCell):
    """`torch.nn.RNNCell` on pydnn's kernels."""

    @functools.wraps(nn.RNNCell.forward)
    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        states = _step(self, self.nonlinearity, input, hx)
        return states[0] if states else super().forward(input, hx)


class GRUCell(nn.GRUCell):
    """`torch.nn.GRUCell` on pydnn's kernels."""

    @functools.wraps(nn.GRUCell.forward)
    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        states = _step(self, "lbr_gru", input, hx)
        return states[0] if states else super().forward(input, hx)


class LSTMCell(nn.LSTMCell):
    """`torch.nn.LSTMCell` on pydnn's kernels."""

    @functools.wraps(nn.LSTMCell.forward)
    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        states = _step(self, "lstm", input, hx)
        return (states[0], states[1]) if states else super().forward(input, hx)


def _step(cell: nn.RNNCellBase, mode: str, input: Any, hx: Any) -> Sequence[Tensor]:
    """The next states, or nothing if this is a call for the parent's `forward`."""
    if (call := as_leaf(cell, input, hx)) is not None:
        return (call[0], call[1]) if mode == "lstm" else (call,)
    return ()
