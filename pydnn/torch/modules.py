"""The modules. They inherit their parameters from `torch.nn`, and replace only `forward`.

They add no state of their own, so copying, pickling and state dicts are PyTorch's.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from pydnn.core.errors import InvalidArguments, Unimplemented
from pydnn.core.values import flag
from pydnn.torch.batches import DenseBatch, PackedBatch
from pydnn.torch.operators import DATA_TYPES, run_layer


class RNN(nn.RNN):
    """`torch.nn.RNN` on pydnn's kernels."""

    def forward(self, input: Any, hx: Tensor | None = None) -> tuple[Any, Tensor]:
        output, (h,) = _run(self, self.nonlinearity, input, None if hx is None else [hx])
        return output, h


class GRU(nn.GRU):
    """`torch.nn.GRU` on pydnn's kernels."""

    def forward(self, input: Any, hx: Tensor | None = None) -> tuple[Any, Tensor]:
        output, (h,) = _run(self, "lbr_gru", input, None if hx is None else [hx])
        return output, h


class LSTM(nn.LSTM):
    """`torch.nn.LSTM` on pydnn's kernels."""

    def forward(
        self, input: Any, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Any, tuple[Tensor, Tensor]]:
        if hx is not None and not (isinstance(hx, tuple | list) and len(hx) == 2):
            got = f"{len(hx)} items" if isinstance(hx, tuple | list) else type(hx).__name__
            raise InvalidArguments(f"hx: expected a pair (h, c), got {got}")
        output, (h, c) = _run(self, "lstm", input, hx)
        return output, (h, c)


class AUGRU(nn.RNNBase):
    """A GRU whose update gate z is scaled by an attention a: h' = ũ·h + (1 − ũ)·n, ũ = (1 − a)·z.

    The parameters are `torch.nn.GRU`'s, and so is the result where a = 0. Without
    `linear_before_reset`, the reset gate scales h before its product with the weights.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        linear_before_reset: bool = True,
    ) -> None:
        super().__init__(
            "GRU", input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional,
            device=device, dtype=dtype,
        )  # fmt: skip
        self.mode = "AUGRU"  # so that no exporter takes it for a GRU
        self.linear_before_reset = flag("linear_before_reset", linear_before_reset)

    def forward(self, input: Any, attention: Any, hx: Tensor | None = None) -> tuple[Any, Tensor]:
        """`attention` is laid out or packed like `input`, with one channel or no channel axis."""
        mode = "lbr_augru" if self.linear_before_reset else "augru"
        output, (h,) = _run(self, mode, input, None if hx is None else [hx], attention)
        return output, h

    def flatten_parameters(self) -> None:
        """Nothing to do: this prepares for cuDNN, which has no such cell."""

    def extra_repr(self) -> str:
        option = "" if self.linear_before_reset else ", linear_before_reset=False"
        return super().extra_repr() + option


def _run(
    module: nn.RNNBase, mode: str, input: Any, hx: Sequence[Tensor] | None, attention: Any = None
) -> tuple[Tensor | PackedSequence, list[Tensor]]:
    """The output and the final states. Each layer is a primitive of its own, because PyTorch
    feeds both directions to the next layer, where the primitive's stacks keep them apart."""
    data = input.data if isinstance(input, PackedSequence) else input
    _check_kind("input", data)
    batch = DenseBatch(data, module.batch_first) if data is input else PackedBatch(input)
    layers, dtype = _parameters(module)
    x = batch.to_steps(_checked("input", data, (*data.shape[:-1], module.input_size), dtype))
    shared = []
    if mode.endswith("augru"):
        scores = batch.data_of("attention", attention)
        _check_kind("attention", scores)
        shape = (*data.shape[:-1], 1)[: max(scores.ndim, data.ndim - 1)]
        scores = _checked("attention", scores, shape, dtype)
        shared.append(batch.to_steps(scores.reshape(*data.shape[:-1], 1)))
    initial = _initial_states(module, batch, x, hx)
    finals = []
    for index, parameters in enumerate(layers):
        if index and module.training and module.dropout:
            x = batch.dropout(x, module.dropout)
        x, *states = run_layer(mode, batch.lengths, [x, *shared, *initial[index], *parameters])
        finals.append(states)
    return batch.from_steps(x), [
        batch.state_out(torch.cat(parts) if len(parts) > 1 else parts[0])
        for parts in zip(*finals, strict=True)
    ]


def _parameters(module: nn.RNNBase) -> tuple[list[list[Tensor]], torch.dtype]:
    """Each layer's parameters as they are now, whoever supplies them, and the type to run in."""
    D, H = 1 + bool(module.bidirectional), module.hidden_size
    P, rows = module.proj_size or H, H * {"LSTM": 4, "GRU": 3, "AUGRU": 3}.get(module.mode, 1)
    layers, dtype = [], None
    for layer in range(module.num_layers):
        shapes: dict[str, tuple[int, ...]] = {
            "weight_ih": (rows, D * P if layer else module.input_size),
            "weight_hh": (rows, P),
        }
        if module.bias:
            shapes.update(bias_ih=(rows,), bias_hh=(rows,))
        if module.proj_size:
            shapes.update(weight_hr=(P, H))
        parameters = []
        for suffix in ("", "_reverse")[:D]:
            for stem, shape in shapes.items():
                name = f"{stem}_l{layer}{suffix}"
                parameter = getattr(module, name)
                dtype = dtype or _type_under_autocast(parameter)
                parameters.append(_checked(name, parameter, shape, dtype))
        layers.append(parameters)
    assert dtype is not None
    return layers, dtype


def _initial_states(
    module: nn.RNNBase, batch: DenseBatch | PackedBatch, x: Tensor, hx: Sequence[Tensor] | None
) -> list[Sequence[Tensor]]:
    """For each layer h, and for LSTM c: [D, N, width]."""
    L, D, H = module.num_layers, 1 + bool(module.bidirectional), module.hidden_size
    widths = {"hx[0]": module.proj_size or H, "hx[1]": H} if module.mode == "LSTM" else {"hx": H}
    if hx is None:
        return [[x.new_zeros(D, x.shape[1], width) for width in widths.values()]] * L
    states = [
        batch.state_in(_checked(name, state, (L * D, *batch.rows, width), x.dtype))
        for state, (name, width) in zip(hx, widths.items(), strict=True)
    ]
    return list(zip(*[state.chunk(L) for state in states], strict=True)) if L > 1 else [states]


def _type_under_autocast(tensor: Tensor) -> torch.dtype:
    is_cast = torch.is_autocast_enabled("cpu") and tensor.dtype != torch.float64
    return torch.get_autocast_dtype("cpu") if is_cast else tensor.dtype


def _check_kind(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise InvalidArguments(f"{name}: expected a tensor, got {type(tensor).__name__}")
    if tensor.device.type != "cpu":
        raise Unimplemented(f"{name}: expected a tensor on the CPU, got device {tensor.device}")
    if tensor.is_nested or tensor.layout != torch.strided:
        got = "a nested one" if tensor.is_nested else tensor.layout
        raise Unimplemented(f"{name}: expected a dense tensor, got {got}")
    if tensor.dtype not in DATA_TYPES:
        types = ", ".join(map(str, DATA_TYPES))
        raise Unimplemented(f"{name}: expected one of the types {types}; got {tensor.dtype}")


def _checked(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """The tensor in `dtype`. Only autocast may convert it."""
    _check_kind(name, tensor)
    if tensor.shape != shape:
        raise InvalidArguments(f"{name}: expected shape {shape}, got {tuple(tensor.shape)}")
    if tensor.dtype == dtype:
        return tensor
    if _type_under_autocast(tensor) != dtype:
        raise InvalidArguments(f"{name}: expected the weights' type {dtype}, got {tensor.dtype}")
    return tensor.to(dtype)
