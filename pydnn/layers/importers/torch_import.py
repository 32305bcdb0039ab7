"""`from_torch`. It reads arrays by their keys, so only modules and .pt files need PyTorch."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments
from pydnn.core.values import unknown
from pydnn.layers.cell import Cell
from pydnn.layers.importers.common import (
    cell_from_blocks,
    checked_prefix,
    choice_error,
    listed,
    shaped,
)
from pydnn.layers.importers.files import Format, arrays_of, reading
from pydnn.layers.importers.weights import read_weights
from pydnn.layers.layer import Layer
from pydnn.layers.rnn import Bidirectional, Rnn, model_of
from pydnn.rnn.kinds import CellKind

_KEY = re.compile(r"(.*?)weight_[ih]h(_l\d+(_reverse)?)?", re.DOTALL)
_KINDS = {1: CellKind.vanilla_rnn, 3: CellKind.lbr_gru, 4: CellKind.lstm}


def from_torch(
    source: Any,
    prefix: str = "",
    batch_first: bool | None = None,
    nonlinearity: str | None = None,
    stateful: bool = False,
) -> Layer:
    """The RNN, GRU or LSTM (or single cell) in a module, state dict, .pt or .safetensors file.

    `prefix` chooses it among other weights. Only a module records `batch_first`, without which a
    3-D input is refused, and `nonlinearity`, which a vanilla RNN needs.
    """
    modules = dict(source.named_modules()) if hasattr(source, "named_modules") else {}
    arrays = _arrays(source.state_dict() if modules else source)
    leaves = [f"{name}." for name, module in modules.items() if not list(module.children())]
    part = _choose(list(arrays), [name for name in leaves if name != "."], checked_prefix(prefix))
    reader = _Reader({key: array for key, array in arrays.items() if key.startswith(part)}, part)

    if (module := modules.get(part.removesuffix("."))) is not None:
        if batch_first is None:
            # A single cell has no time axis. A traced module has one, and forgets which.
            batch_first = getattr(module, "batch_first", False if reader.is_single_cell else None)
        recorded = getattr(module, "nonlinearity", nonlinearity)
        if nonlinearity not in (None, recorded):
            raise InvalidArguments(
                f"nonlinearity: expected the module's {recorded!r}, got {nonlinearity!r}"
            )
        nonlinearity = recorded
        if getattr(module, "mode", None) == "AUGRU":  # pydnn.torch's, with a GRU's keys
            reader.kind = CellKind.lbr_augru if module.linear_before_reset else CellKind.augru
    layers = reader.layers(_activation(reader.kind, nonlinearity))
    return model_of(layers, batch_first=batch_first, stateful=stateful)


def _arrays(source: Any) -> dict[str, Array]:
    if isinstance(source, Mapping):
        return arrays_of(source)
    if not isinstance(source, str | os.PathLike):
        raise InvalidArguments(
            f"source: expected a module, a state dict or a path, got {type(source).__name__}"
        )
    with reading(source, Format.torch, Format.safetensors, Format.npz):
        return read_weights(source)


def _choose(keys: Sequence[str], modules: Sequence[str], prefix: str) -> str:
    """What the keys of the one selected part begin with."""
    parts = list(dict.fromkeys(match[1] for key in keys if (match := _KEY.fullmatch(key))))
    if not parts:
        raise InvalidArguments(
            f"source: expected recurrent weights such as weight_ih_l0, got {listed(keys)}. "
            "If PyTorch has quantized the module, import the float one and call quantize()."
        )
    # "rnn" means the module of that name, not "rnn2" as well.
    start = f"{prefix}." if any(key.startswith(f"{prefix}.") for key in keys) else prefix
    chosen = [part for part in parts if part.startswith(start)]
    names = [part.removesuffix(".") for part in parts]
    if len(chosen) != 1:
        raise choice_error(prefix, names, f"{len(chosen) or 'no'} recurrent parts")
    selected = [name for name in keys if name.startswith(start)]
    selected += [name for name in modules if name.startswith(start)]
    if others := [name.removesuffix(".") for name in selected if not name.startswith(chosen[0])]:
        raise choice_error(prefix, names, f"other layers too ({listed(others)})")
    return chosen[0]


def _activation(kind: CellKind, nonlinearity: str | None) -> str:
    if kind is not CellKind.vanilla_rnn:
        if nonlinearity is not None:
            raise InvalidArguments(f"nonlinearity: expected none for {kind}, got {nonlinearity!r}")
        return "tanh"
    if nonlinearity is None:
        raise InvalidArguments(
            "nonlinearity: missing; a vanilla RNN's weights do not tell 'tanh' from 'relu'"
        )
    if nonlinearity not in ("tanh", "relu"):
        raise unknown("nonlinearity", nonlinearity, ("tanh", "relu"))
    return nonlinearity


class _Reader:
    """Takes the arrays of one part, each once, so that what is left over can be named."""

    def __init__(self, arrays: dict[str, Array], part: str) -> None:
        self._arrays, self._part = arrays, part
        self._first = first = "" if self._has("weight_ih") or self._has("weight_hh") else "_l0"
        self.is_single_cell = not first
        self._has_bias = any(key.startswith(f"{part}bias_") for key in arrays)
        self._has_projection = self._has(f"weight_hr{first}")
        self._rows, self._units = self._get(f"weight_hh{first}", "G·H", "H").shape
        gates = 4 if self._has_projection else self._rows // self._units
        if gates not in _KINDS or self._rows % (4 if self._has_projection else self._units):
            raise InvalidArguments(
                f"{part}weight_hh{first}: expected shape (G·H, H) with G = 1, 3 or 4, "
                f"got {(self._rows, self._units)}"
            )
        self.kind = _KINDS[gates]

    def layers(self, activation: str) -> list[Layer]:
        layers: list[Layer] = []
        is_bidirectional = self._has("weight_ih_l0_reverse") or self._has("weight_hh_l0_reverse")
        suffix = self._first
        while not layers or (self._first and self._has(f"weight_ih{suffix}")):
            cell = self._cell(suffix, layers[-1].units if layers else "C", activation)
            if is_bidirectional:
                reverse = self._cell(f"{suffix}_reverse", cell.feature_size, activation)
            layers.append(Bidirectional(cell, reverse) if is_bidirectional else Rnn(cell))
            suffix = f"_l{len(layers)}"
        if self._arrays:
            raise InvalidArguments(f"unused tensors beside the {self.kind}: {listed(self._arrays)}")
        return layers

    def _cell(self, suffix: str, inputs: int | str, activation: str) -> Cell:
        def take(name: str, *shape: int | str) -> Array:
            array = self._get(name + suffix, *shape)
            del self._arrays[self._part + name + suffix]
            return array

        rows, units = self._rows, self._units
        return cell_from_blocks(
            self.kind,
            take("weight_ih", rows, inputs),
            take("weight_hh", rows, units),
            [take("bias_ih", rows), take("bias_hh", rows)] if self._has_bias else [],
            (1, 0, 2) if self.kind.is_gru else None,  # PyTorch has reset before update
            weights_projection=take("weight_hr", units, rows // 4).T
            if self._has_projection
            else None,
            activation=activation,
        )

    def _has(self, name: str) -> bool:
        return self._part + name in self._arrays

    def _get(self, name: str, *shape: int | str) -> Array:
        if not self._has(name):
            raise InvalidArguments(f"{self._part}{name}: missing; there is {listed(self._arrays)}")
        return shaped(self._part + name, self._arrays[self._part + name], *shape)
