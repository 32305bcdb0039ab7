"""Where a wrong tensor first goes wrong, in the order in which its pass computes it.

A fault spreads along time and through the layers, so its first appearance lies nearest to it.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from pydnn.core.dtypes import Array
from pydnn.rnn.desc import RnnDesc
from pydnn.rnn.kinds import CellKind, Direction

_GRU_GATES = ("update", "reset", "candidate", "candidate's second bias")
_LSTM_GATES = ("input", "forget", "candidate", "output")
_PEEPHOLES = ("input", "forget", "output")


@dataclass(frozen=True)
class Place:
    """Indices along T, L and D. One that the results do not tell is None."""

    step: int | None
    layer: int | None
    direction: int | None
    gates: tuple[str, ...] = ()
    """Of weights, those that differ, the worst first."""

    def __str__(self) -> str:
        indices = {"step": self.step, "layer": self.layer, "direction": self.direction}
        parts = [f"{axis} {index}" for axis, index in indices.items() if index is not None]
        if self.gates:
            worst, *others = self.gates
            parts.append(f"gate {worst}" + (f" (less in {', '.join(others)})" if others else ""))
        return ", ".join(parts)


def gate_names(cell: CellKind) -> tuple[str, ...]:
    return _GRU_GATES if cell.is_gru else _LSTM_GATES if cell is CellKind.lstm else ()


def locate(desc: RnnDesc, excess: Mapping[str, Array], lengths: Array | None) -> dict[str, Place]:
    """The places of one pass's tensors. `excess` is each error beyond its bound, and else 0."""
    is_backward = any(name.startswith("diff_") for name in excess)
    sequences = {"dst_layer", "diff_src_layer", "diff_attention"}
    places = {
        name: _in_grid(desc, name, errors)
        for name, errors in excess.items()
        if name not in sequences and errors.any()
    }
    # A sequence has passed through all layers, so only the other tensors tell which spoiled it.
    suspects = np.zeros((desc.sizes.L, len(desc.direction.reversals)), bool)
    for name in places:
        suspects |= excess[name].reshape(*suspects.shape, -1).any(-1)
    return {
        name: places.get(name) or _in_time(desc, errors > 0, suspects, lengths, is_backward)
        for name, errors in excess.items()
        if errors.any()
    }


def _in_grid(desc: RnnDesc, name: str, errors: Array) -> Place:
    """For a tensor that starts with L and D."""
    is_wrong = np.asarray(errors.reshape(*errors.shape[:2], -1).any(-1))
    layer = _first(np.any(is_wrong, 1), name.startswith("diff_"))
    direction = _first(is_wrong[layer])
    has_gates = name.endswith(("weights_layer", "weights_iter", "bias", "peephole"))
    names = _PEEPHOLES if name.endswith("peephole") else gate_names(desc.cell)
    if not (has_gates and names):
        return Place(None, layer, direction)
    by_gate = errors[layer, direction].max(-1).reshape(-1, errors.shape[-2]).max(0)
    worst_first = np.argsort(-by_gate, kind="stable")
    return Place(None, layer, direction, tuple(names[g] for g in worst_first if by_gate[g]))


def _in_time(
    desc: RnnDesc, is_wrong: Array, suspects: Array, lengths: Array | None, is_backward: bool
) -> Place:
    """For [T, MB, channels]. `suspects` is [L, D]."""
    (T, MB, _), (L, D) = is_wrong.shape, suspects.shape
    direction: int | None = 0
    if desc.direction is Direction.concat and not is_backward:
        halves = np.split(is_wrong, 2, -1)
        is_wrong = halves[direction := int(not halves[0].any())]
    elif D == 2:  # both directions add to it
        direction = _first(suspects.any(0)) if suspects.any() else None
    layer: int | None = 0 if L == 1 else None
    if direction is not None and suspects[:, direction].any():
        layer = _first(suspects[:, direction], is_backward)

    time, ends = np.arange(T)[:, None], np.full(MB, T) if lengths is None else lengths
    runs_down = desc.direction.reversals[direction or 0] != is_backward
    turn = np.where(time < ends, ends - 1 - time if runs_down else time, T)  # the padding is last
    step = np.where(is_wrong.any(-1), turn, T + 1).argmin() // MB
    return Place(int(step), layer, direction)


def _first(flags: ArrayLike, from_the_end: bool = False) -> int:
    return int(np.flatnonzero(flags)[-1 if from_the_end else 0])
