"""RNN, GRU and LSTM, as scans of the built-in cells. Where the standard is silent, ONNX Runtime
decides: which activations use up a parameter, and that a row of length 0 ends in zeros."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import pydnn.graph as G
from pydnn.core.sizes import Dim
from pydnn.core.values import flag, positive, unknown
from pydnn.frontends.onnx.model import Operation
from pydnn.frontends.onnx.operators.indexing import valid_lengths
from pydnn.frontends.onnx.table import expect, operator, without
from pydnn.graph import Node
from pydnn.graph.cells import CellEquations, Function, Weights
from pydnn.graph.node import are_equal
from pydnn.graph.operators.views import along, moved

INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
GATES = {"rnn": (0,), "gru": (0, 1, 2), "lbr_gru": (0, 1, 2), "lstm": (0, 2, 3, 1)}
"""Where each of a cell's gates lies in ONNX's weights. Its LSTM has i, o, f, c."""
PEEPHOLES = (0, 2, 1)
_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_ACTIVATIONS: dict[str, tuple[str, tuple[float, ...]]] = {
    "sigmoid": ("logistic", ()),
    "tanh": ("tanh", ()),
    "relu": ("relu", ()),
    "leakyrelu": ("leaky_relu", (0.01,)),
    "thresholdedrelu": ("thresholded_relu", (1.0,)),
    "affine": ("affine", (1.0, 0.0)),
    "scaledtanh": ("scaled_tanh", (1.0, 1.0)),
    "hardsigmoid": ("hard_sigmoid", (0.2, 0.5)),
    "elu": ("elu", (1.0,)),
    "softsign": ("softsign", ()),
    "softplus": ("softplus", ()),
}
ATTRIBUTES: dict[str, Any] = dict.fromkeys(
    (
        "activation_alpha",
        "activation_beta",
        "activations",
        "clip",
        "direction",
        "hidden_size",
        "layout",
        "output_sequence",
    )
)


class RecurrentAttributes(NamedTuple):
    """What a node's attributes say. There is a cell for each direction."""

    cells: tuple[CellEquations, ...]
    is_reversed: tuple[bool, ...]
    is_batch_first: bool
    hidden_size: int | None

    @classmethod
    def of(cls, op: Operation) -> Self:
        get = op.attrs.get
        if (direction := get("direction", "forward")) not in _DIRECTIONS:
            raise unknown("direction", direction, _DIRECTIONS)
        gru = "lbr_gru" if get("linear_before_reset") else "gru"
        kind: Any = {"RNN": "rnn", "GRU": gru}.get(op.op_type, "lstm")
        clip = positive("clip", get("clip")) if "clip" in op.attrs else None
        cells = tuple(
            CellEquations(kind, functions, clip, bool(get("input_forget")))
            for functions in _functions(op.attrs, kind, len(_DIRECTIONS[direction]))
        )
        layout = flag("layout", get("layout", 0))
        return cls(cells, _DIRECTIONS[direction], layout, get("hidden_size"))


def _functions(attrs: Mapping[str, Any], kind: str, directions: int) -> list[tuple[Function, ...]]:
    roles = {"rnn": (0,), "lstm": (0, 0, 1, 0, 2)}.get(kind, (0, 0, 1))
    names, count = attrs.get("activations", ()), max(roles) + 1
    if not names:
        return [()] * directions
    is_right = len(names) == count * directions or (count, len(names)) == (1, 2)  # RNN's default
    expect(is_right, f"expected {count * directions} activations, got {len(names)}")
    supplies = [iter(attrs.get(f"activation_{letter}", ())) for letter in ("alpha", "beta")]
    functions = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise unknown("activations", name, _ACTIVATIONS)
        word, defaults = _ACTIVATIONS[name.lower()]
        functions.append(Function(word, *map(next, supplies, defaults)))
    return [tuple(functions[d * count + role] for role in roles) for d in range(directions)]


def _step(cell: CellEquations, channels: Dim, stored: Mapping[str, Node]) -> G.Step:
    weights = {role: G.parameter(role, *x.type) for role, x in stored.items()}
    units, dtype, order = stored["R"].shape[1], stored["R"].dtype, GATES[cell.kind]
    x = G.parameter("x", (G.ROWS, channels), dtype)
    states = [G.parameter(name, (G.ROWS, units), dtype) for name in "hc"[: 1 + (len(order) == 4)]]

    def blocks(role: str, order: Sequence[int], first: int = 0) -> list[Node]:
        places = order if role in weights else ()
        return [G.narrow(weights[role], 0, (first + place) * units, units) for place in places]

    of_input, of_state = blocks("B", order), blocks("B", order, len(order))
    biases = [a + b for a, b in zip(of_input, of_state, strict=True)]
    if cell.kind == "lbr_gru":
        biases[2:] = of_input[2:] + of_state[2:]
    W, U = ([*map(G.transposed, blocks(role, order))] for role in "WR")
    h, c, *_ = cell(Weights(W, U, biases, blocks("P", PEEPHOLES)), x, *states)
    return G.Step(
        (x,), tuple(states), (), tuple(weights.values()), (h,) if c is None else (h, c), (h,)
    )


@operator("RNN", **ATTRIBUTES)
@operator("GRU", linear_before_reset=None, **ATTRIBUTES)
@operator("LSTM", input_forget=None, **ATTRIBUTES)
def recurrent(*inputs: Node | None, op: Operation) -> list[Node]:
    given = {role: x for role, x in zip(INPUTS, inputs, strict=False) if x is not None}
    cells, is_reversed, is_batch_first, hidden_size = RecurrentAttributes.of(op)
    x, lengths = given.pop("X"), given.pop("sequence_lens", None)
    expect(x.ndim == 3, f"X: expected 3 axes, got shape {x.shape}")

    def swapped(y: Node) -> Node:
        return moved(y, 0, 1) if is_batch_first else y

    (T, N, C), D, gates = swapped(x).shape, len(cells), len(GATES[cells[0].kind])
    H = hidden_size or given["R"].shape[-1]
    state = (N, D, H) if is_batch_first else (D, N, H)
    shapes = {"W": (D, gates * H, C), "R": (D, gates * H, H), "B": (D, 2 * gates * H)}
    shapes |= {"P": (D, 3 * H), "initial_h": state, "initial_c": state}
    for role, y in given.items():
        expect(y.dtype == x.dtype, f"{role}: expected X's type {x.dtype}, got {y.dtype}")
        expect(are_equal(y.shape, shapes[role]), f"{role}: expected {shapes[role]}, got {y.shape}")
        given[role] = G.reshape(y, shapes[role])
    roles = ("initial_h", "initial_c")[: 1 + (gates == 4)]
    starts = [swapped(given.get(role, G.full(state, 0, x.dtype))) for role in roles]
    lengths = None if lengths is None else valid_lengths(lengths, N, T, op)

    def of_direction(y: Node, d: int) -> Node:
        return without(G.narrow(y, 0, d, 1), [0])

    runs = []
    for d, cell in enumerate(cells):
        stored = {role: of_direction(given[role], d) for role in "WRBP" if role in given}
        operands = [swapped(x), *(of_direction(y, d) for y in starts), *stored.values()]
        runs.append(G.scan(_step(cell, C, stored), operands, T, is_reversed[d], lengths))
    *finals, outputs = zip(*runs, strict=True)
    states = [G.stack(parts, 0) for parts in finals]
    if lengths is not None:
        states = [G.where(along(lengths, 1, 3) > 0, y, 0) for y in states]
    # Exporters go on to [T, N, D·H], so the directions are joined in that order.
    Y = G.reshape(G.concat(outputs, 2), (T, N, D, H))
    return [moved(Y, 0, 1) if is_batch_first else moved(Y, 2, 1), *map(swapped, states)]
