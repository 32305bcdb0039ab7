"""One layer's parameters as the primitive's weights, and its gradients as theirs.

This is NumPy's work, not PyTorch's, whose copies would wake OpenMP threads that then spin on the
cores that the kernels need. Nothing is kept between calls, so nothing can go stale.
"""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.rnn.desc import RnnDesc

# One direction's arrays, under PyTorch's names without the suffix: "weight_ih", "bias_hh", ...
Parameters: TypeAlias = Mapping[str, Array]

_MATRICES = {"weight_ih": "weights_layer", "weight_hh": "weights_iter"}


def to_primitive(desc: RnnDesc, directions: Sequence[Parameters]) -> dict[str, Array]:
    """The weights by the primitive's names: views of the parameters, where strides can say it."""
    real, units = desc.real_dtype.numpy, desc.sizes.DHC
    weights = {
        ours: _gather(desc, [d[theirs] for d in directions]).transpose(0, 1, 4, 2, 3)
        for theirs, ours in _MATRICES.items()
    }
    if desc.weights_projection:
        projection = np.array([[d["weight_hr"] for d in directions]], real)
        weights["weights_projection"] = projection.swapaxes(2, 3)
    if desc.bias:
        bias = weights["bias"] = np.zeros(desc.bias.dims, real)
        for rows, direction in zip(bias[0], directions, strict=True):
            for name, places in _bias_rows(desc).items():
                rows[places] += direction[name].reshape(-1, units)
    return weights


def write_gradients(
    desc: RnnDesc, diffs: Mapping[str, Array], directions: Sequence[Parameters]
) -> None:
    """Fill `directions`, which are contiguous, from the backward primitive's outputs."""
    for d, direction in enumerate(directions):
        for theirs, ours in _MATRICES.items():
            blocks = direction[theirs].reshape(desc.cell.gates, desc.sizes.DHC, -1)
            for block, gate in zip(blocks, _gate_order(desc), strict=True):
                block[...] = diffs[f"diff_{ours}"][0, d, :, gate].T
        if desc.weights_projection:
            direction["weight_hr"][...] = diffs["diff_weights_projection"][0, d].T
        if desc.bias:
            for name, places in _bias_rows(desc).items():
                direction[name][...] = diffs["diff_bias"][0, d, places].ravel()


def _gate_order(desc: RnnDesc) -> list[int]:
    """PyTorch's GRU has the reset gate before the update gate. The swap is its own inverse."""
    return [1, 0, 2] if desc.cell.is_gru else list(range(desc.cell.gates))


def _bias_rows(desc: RnnDesc) -> dict[str, list[int]]:
    """The row of the primitive's bias that each gate of PyTorch's two is added to."""
    order = _gate_order(desc)
    return {"bias_ih": order, "bias_hh": [1, 0, 3] if desc.cell.is_lbr else order}


def _gather(desc: RnnDesc, matrices: Sequence[Array]) -> Array:
    """A [G·H, C] matrix for each direction, as [1, D, G, H, C] in the primitive's gate order."""
    blocks = [matrix.reshape(desc.cell.gates, desc.sizes.DHC, -1) for matrix in matrices]
    if len(blocks) == 1 and not desc.cell.is_gru:
        return blocks[0][None, None]
    return np.array([[[gates[gate] for gate in _gate_order(desc)] for gates in blocks]])
