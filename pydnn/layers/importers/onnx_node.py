"""One ONNX RNN, GRU or LSTM node as a layer. Serves `from_onnx` and `pydnn.onnx.Backend`."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments, Unimplemented
from pydnn.core.values import flag, unknown
from pydnn.layers.cell import Cell
from pydnn.layers.importers.common import cell_from_blocks, listed, shaped
from pydnn.layers.importers.files import require
from pydnn.layers.layer import Layer
from pydnn.layers.rnn import Bidirectional, Rnn
from pydnn.rnn.activations import PARAMETERS, Activation
from pydnn.rnn.kinds import CellKind

INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
WEIGHTS = ("W", "R", "B", "P")

_KINDS = {"RNN": CellKind.vanilla_rnn, "GRU": CellKind.gru, "LSTM": CellKind.lstm}
_DIRECTIONS = ("forward", "reverse", "bidirectional")
_OWN_ATTRIBUTES = {"GRU": {"linear_before_reset"}, "LSTM": {"input_forget"}, "RNN": set()}
_ATTRIBUTES = {
    "activation_alpha", "activation_beta", "activations", "clip", "direction", "hidden_size",
    "layout", "output_sequence",
}  # fmt: skip


def is_recurrent(node: Any) -> bool:
    return node.op_type in _KINDS and node.domain in ("", "ai.onnx")


class RecurrentNode:
    """A node's checked attributes, and the names of its inputs by their roles."""

    def __init__(self, node: Any) -> None:
        self.name, self.kind = node.name or node.op_type, _KINDS[node.op_type]
        value_of = require("onnx").helper.get_attribute_value
        self._attributes = given = {entry.name: value_of(entry) for entry in node.attribute}
        if strangers := given.keys() - _ATTRIBUTES - _OWN_ATTRIBUTES[node.op_type]:
            raise Unimplemented(f"{self.name}: unknown attributes {listed(sorted(strangers))}")
        roles = INPUTS if self.kind is CellKind.lstm else INPUTS[:6]
        self.inputs = {role: name for role, name in zip(roles, node.input, strict=False) if name}
        if len(node.input) > len(roles) or not self.inputs.keys() >= {"X", "W", "R"}:
            raise InvalidArguments(
                f"{self.name}: expected X, W, R and at most {len(roles)} inputs, got {node.input}"
            )
        if given.get("linear_before_reset"):
            self.kind = CellKind.lbr_gru
        self.direction = given.get("direction", b"forward").decode()
        if self.direction not in _DIRECTIONS:
            raise unknown(f"{self.name}: direction", self.direction, _DIRECTIONS)
        self.D = 2 if self.direction == "bidirectional" else 1
        self.batch_first = flag(f"{self.name}: layout", given.get("layout", 0))
        self.states = ("initial_h", "initial_c")[: self.kind.states]
        self._activations = self._parse_activations()

    def layer(
        self, weights: Mapping[str, Array], initial: Mapping[str, Array] | None = None
    ) -> Layer:
        """A time-major layer. `initial` may hold a [D, H] start for initial_h and initial_c."""
        D, G, given = self.D, self.kind.gates, self._attributes
        R = shaped(f"{self.name}: R", weights["R"], D, "G·H", "H")
        H = int(given.get("hidden_size") or R.shape[2])
        sizes: dict[str, tuple[int | str, ...]] = {
            "W": (G * H, "C"), "R": (G * H, H), "B": (2 * G * H,), "P": (3 * H,),
        }  # fmt: skip
        for role, array in weights.items():
            shaped(f"{self.name}: {role}", array, D, *sizes[role])

        def cell(d: int) -> Cell:
            peephole = weights["P"][d].reshape(3, H)[[0, 2, 1]] if "P" in weights else None
            return cell_from_blocks(
                self.kind, weights["W"][d], R[d],
                np.split(weights["B"][d], 2) if "B" in weights else [],
                (0, 2, 3, 1) if self.kind is CellKind.lstm else None,  # ONNX has i, o, f, c
                weights_peephole=peephole, activations=self._activations[d], clip=given.get("clip"),
                input_forget=bool(given.get("input_forget")),
                initial=[initial.get(role, np.zeros((D, H)))[d] for role in self.states]
                if initial
                else None,
            )  # fmt: skip

        if D == 2:
            return Bidirectional(cell(0), cell(1))
        return Rnn(cell(0), go_backwards=self.direction == "reverse")

    def swapped(self, array: Array) -> Array:
        """X or a state, from this node's layout to layout 0, or back."""
        return array.swapaxes(0, 1) if self.batch_first else array

    def as_Y(self, y: Array) -> Array:
        """From a layer's [T, N, D·H]."""
        T, N, width = y.shape
        y = y.reshape(T, N, self.D, width // self.D)
        return y.swapaxes(0, 1) if self.batch_first else y.swapaxes(1, 2)

    def _parse_activations(self) -> list[list[Activation] | None]:
        """For each direction. As in ONNX Runtime, only a function with a parameter uses one up."""
        names = [name.decode() for name in self._attributes.get("activations", ())]
        count = 1 + self.kind.is_gru + 2 * (self.kind is CellKind.lstm)
        if not names:
            return [None] * self.D
        if len(names) != count * self.D and (count, len(names)) != (1, 2):  # RNN's default has two
            raise InvalidArguments(
                f"{self.name}: expected {count * self.D} activations, got {len(names)}"
            )
        supplies: list[Iterator[float]] = [
            iter(self._attributes.get(f"activation_{letter}", ())) for letter in ("alpha", "beta")
        ]
        functions = []
        for name in (Activation.parse(name).name for name in names):
            takes = 0 if name == "relu" else len(PARAMETERS[name])
            functions.append(Activation.parse((name, *(next(s, None) for s in supplies[:takes]))))
        return [functions[d * count : (d + 1) * count] for d in range(self.D)]
