"""What a module computes, apart from its tensors and the sizes T and N.

Everything below the modules takes a `Stack` and one list of tensors:

    x [T, N, C], AUGRU's attention [T, N, 1], h [L·D, N, P], LSTM's c [L·D, N, H],
    then the parameters in PyTorch's order

and gives y [T, N, D·P] and the final states. States that are None stand for zeros. In a packed
batch, one axis takes the place of T and N. A cell has neither the first axes nor y.
One sequence may come without the axis N.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

Shape = tuple[int, ...]


class Mode(NamedTuple):
    gates: int
    states: int = 1
    has_attention: bool = False
    resets_first: bool = False
    """Whether a GRU's reset gate scales h before its product with the weights."""
    attention_scales_update: bool = False


# Exported programs hold these names.
MODES = {
    "tanh": Mode(1),
    "relu": Mode(1),
    "lstm": Mode(4, states=2),
    "lbr_gru": Mode(3),
    "augru": Mode(3, has_attention=True, resets_first=True),
    "lbr_augru": Mode(3, has_attention=True),
    "update_augru": Mode(3, has_attention=True, resets_first=True, attention_scales_update=True),
    "lbr_update_augru": Mode(3, has_attention=True, attention_scales_update=True),
}


class Stack(NamedTuple):
    mode: str
    channels: int
    units: int
    with_bias: bool
    projection: int = 0
    layers: int = 1
    bidirectional: bool = False
    is_cell: bool = False

    @classmethod
    def of_layer(cls, mode: str, tensors: Sequence[Tensor]) -> "Stack":
        """The one layer that takes these tensors."""
        gates, states, has_attention, *_ = MODES[mode]
        x, h = tensors[0], tensors[1 + has_attention]
        parameters = tensors[1 + has_attention + states :]
        units, outputs = int(parameters[0].shape[0]) // gates, int(h.shape[2])
        with_bias = any(parameter.ndim == 1 for parameter in parameters)
        projection = 0 if outputs == units else outputs
        return cls(mode, int(x.shape[2]), units, with_bias, projection, 1, int(h.shape[0]) == 2)

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def outputs(self) -> int:
        """The channels of one direction's h."""
        return self.projection or self.units

    @property
    def state_widths(self) -> Shape:
        return (self.outputs, self.units)[: MODES[self.mode].states]

    @property
    def state_places(self) -> slice:
        """Where the states lie in the list of tensors."""
        first = 1 + MODES[self.mode].has_attention
        return slice(first, first + MODES[self.mode].states)

    def layer(self, index: int) -> "Stack":
        channels = self.directions * self.outputs if index else self.channels
        return Stack(
            self.mode, channels, self.units, self.with_bias, self.projection, 1, self.bidirectional
        )

    def direction_shapes(self) -> dict[str, Shape]:
        """The parameters of one direction of the first layer, by their names without a suffix."""
        rows = MODES[self.mode].gates * self.units
        shapes: dict[str, Shape] = {
            "weight_ih": (rows, self.channels),
            "weight_hh": (rows, self.outputs),
        }
        if self.with_bias:
            shapes.update(bias_ih=(rows,), bias_hh=(rows,))
        if self.projection:
            shapes.update(weight_hr=(self.projection, self.units))
        return shapes

    def parameter_shapes(self) -> dict[str, Shape]:
        if self.is_cell:
            return self.direction_shapes()
        return {
            f"{stem}_l{index}{suffix}": shape
            for index in range(self.layers)
            for suffix in ("", "_reverse")[: self.directions]
            for stem, shape in self.layer(index).direction_shapes().items()
        }
