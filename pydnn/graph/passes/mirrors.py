"""Filters that are their own mirror image, or its negative, need half the multiplications.

Audio models begin with such a bank: a windowed Fourier basis, or band-pass filters of linear phase.
The two samples that meet one weight are added or subtracted first.
"""

import itertools

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.graph.graph import Graph
from pydnn.graph.node import F32, Node, constant, reshape
from pydnn.graph.operators.moves import concat, pad
from pydnn.graph.operators.views import narrow, transposed, windows

_LEAST_TAPS = 32
_LEAST_FILTERS = 32  # in a run of one sign: fewer do not repay folding the signal
_TOLERANCE = 2.0**-22  # of a filter's largest weight, since each weight was rounded on its own


def fold_mirrored_filters(graph: Graph) -> Graph:
    def rule(node: Node) -> Node:
        if node.op != "conv" or node.dtype != F32 or node.attrs["groups"] != 1:
            return node
        w = node.inputs[1]
        is_bank = w.op == "constant" and w.ndim == 3 and w.shape[1] == 1
        return _folded(node, w.attrs["value"].array[:, 0]) if is_bank else node

    return graph.rewritten(rule)


def _folded(conv: Node, filters: Array) -> Node:
    # A periodic window begins with a zero, and only the rest of it is symmetric.
    used = np.flatnonzero(filters.any(0))
    if not used.size or (taps := int(used[-1] - used[0]) + 1) < _LEAST_TAPS:
        return conv
    first, width = int(used[0]), filters.shape[1]
    if not (runs := _runs(filters := filters[:, first : first + taps])):
        return conv
    x = pad(conv.inputs[0], [(0, 0), (0, 0), *conv.attrs["pads"]])
    (stride,), (dilation,), half = conv.attrs["strides"], conv.attrs["dilations"], (taps + 1) // 2
    frames = windows(reshape(x, x.shape[::2]), 1, width, stride, dilation)
    early, late = narrow(frames, 2, first, half), narrow(frames, 2, first + taps - 1, half, -1)
    parts = []
    for sign, run in runs:
        weights = (run.astype(float) + sign * run[:, ::-1])[:, :half] / 2
        weights[:, taps // 2 :] /= 2  # a middle sample is counted twice
        pairs = early + late if sign > 0 else early - late
        parts.append(transposed(pairs @ constant(weights.T, F32)))
    return concat(parts, 1)


def _runs(filters: Array) -> list[tuple[int, Array]]:
    """Neighbours with the same sign of symmetry. A filter of zeros has both."""
    bound = _TOLERANCE * np.abs(filters).max(1)
    fits = {sign: np.abs(filters - sign * filters[:, ::-1]).max(1) <= bound for sign in (1, -1)}
    if not (np.isfinite(bound) & (fits[1] | fits[-1])).all():
        return []
    signs = np.where(fits[1], 1, -1)
    for index in np.flatnonzero(fits[1] & fits[-1])[::-1]:
        signs[index] = signs[index + 1] if index + 1 < len(signs) else signs[index - 1]
    cuts = [0, *(np.flatnonzero(np.diff(signs)) + 1), len(signs)]
    runs = [(int(signs[a]), filters[a:b]) for a, b in itertools.pairwise(cuts)]
    return runs if min(len(run) for _, run in runs) >= _LEAST_FILTERS else []
