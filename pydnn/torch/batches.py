"""The forms in which PyTorch passes sequences, to and from the primitive's [T, N, C]."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from pydnn.core.errors import InvalidArguments


class DenseBatch:
    """[T, N, C], [N, T, C], or one sequence [T, C]."""

    lengths = None

    def __init__(self, input: Tensor, batch_first: bool) -> None:
        if input.ndim not in (2, 3):
            raise InvalidArguments(f"input: expected 2 or 3 axes, got shape {tuple(input.shape)}")
        self._is_single, self._batch_first = input.ndim == 2, batch_first
        self.rows = () if self._is_single else (input.shape[0 if batch_first else 1],)
        """The axes of a state between its first and its last."""

    def data_of(self, name: str, sequences: Tensor | PackedSequence) -> Tensor:
        if isinstance(sequences, PackedSequence):
            raise InvalidArguments(f"{name}: expected a tensor like input, got a PackedSequence")
        return sequences

    def to_steps(self, data: Tensor) -> Tensor:
        if self._is_single:
            return data.unsqueeze(1)
        return data.transpose(0, 1) if self._batch_first else data

    def from_steps(self, steps: Tensor) -> Tensor:
        return steps.squeeze(1) if self._is_single else self.to_steps(steps)

    def state_in(self, state: Tensor) -> Tensor:
        return state.unsqueeze(1) if self._is_single else state

    def state_out(self, state: Tensor) -> Tensor:
        return state.squeeze(1) if self._is_single else state

    def dropout(self, steps: Tensor, p: float) -> Tensor:
        return torch.dropout(steps, p, True)


class Padding:
    """Between packed data and [T, N, C]."""

    def __init__(self, batch_sizes: Tensor) -> None:
        is_real = torch.arange(int(batch_sizes[0]), device="cpu") < batch_sizes[:, None]
        self._shape, self._places = is_real.shape, is_real.flatten().nonzero().squeeze(1)
        self.lengths = is_real.sum(0, dtype=torch.int32)

    def added(self, data: Tensor) -> Tensor:
        padded = data.new_zeros(self._shape.numel(), data.shape[1])
        padded = padded.index_copy(0, self._places.to(data.device), data)
        return padded.view(*self._shape, data.shape[1])

    def removed(self, steps: Tensor) -> Tensor:
        return steps.flatten(0, 1).index_select(0, self._places.to(steps.device))


class PackedBatch:
    """A `PackedSequence`. Its rows stay sorted, longest first, and the primitive skips padding."""

    def __init__(self, input: PackedSequence) -> None:
        data, sizes = input.data, input.batch_sizes
        if data.ndim != 2:
            raise InvalidArguments(f"input: expected packed data with 2 axes, got {data.ndim}")
        if not len(sizes) or sizes[-1] < 0 or sizes.diff().gt(0).any() or sizes.sum() != len(data):
            raise InvalidArguments(
                f"input: expected batch_sizes that never grow and add up to {len(data)}, "
                f"got {sizes.tolist()}"
            )
        self._input, self.rows = input, (int(sizes[0]),)
        self._padding = Padding(sizes)
        self.lengths = self._padding.lengths

    def data_of(self, name: str, sequences: Tensor | PackedSequence) -> Tensor:
        if not isinstance(sequences, PackedSequence):
            raise InvalidArguments(f"{name}: expected a PackedSequence like input, got a tensor")
        if sequences is not self._input and _packing(sequences) != _packing(self._input):
            raise InvalidArguments(f"{name}: expected the lengths and order of input, got others")
        return sequences.data

    def to_steps(self, data: Tensor) -> Tensor:
        return self._padding.added(data)

    def from_steps(self, steps: Tensor) -> PackedSequence:
        return PackedSequence(self._padding.removed(steps), *self._input[1:])

    def state_in(self, state: Tensor) -> Tensor:
        return _permuted(state, self._input.sorted_indices)

    def state_out(self, state: Tensor) -> Tensor:
        return _permuted(state, self._input.unsorted_indices)

    def dropout(self, steps: Tensor, p: float) -> Tensor:
        """On the packed data, so that a seed gives the mask that it gives in `torch.nn`."""
        return self.to_steps(torch.dropout(self.from_steps(steps).data, p, True))


def _permuted(state: Tensor, order: Tensor | None) -> Tensor:
    return state if order is None else state.index_select(1, order)


def _packing(sequences: PackedSequence) -> tuple[list[int], list[int]]:
    sizes, order = sequences.batch_sizes.tolist(), sequences.sorted_indices
    return sizes, list(range(max(sizes, default=0))) if order is None else order.tolist()
