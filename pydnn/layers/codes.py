"""A cell's matrices in 8 bits, as `fpmath="int8"` makes them of any model's weights."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.graph.passes import codes


class MatrixScales(NamedTuple):
    """A weight is its code times the scales of its row and its column."""

    rows: Array
    """One f32 for each input of the matrix."""
    columns: Array
    """One f32 for each output: [G, H], or [units] for a projection."""

    def decode(self, matrix: Array) -> Array:
        return self.rows.reshape(-1, *[1] * self.columns.ndim) * (matrix * self.columns)


def coded(matrices: Mapping[str, Array]) -> dict[str, tuple[Array, MatrixScales]]:
    """Of those that are f32, and that 8 bits hold well in one block."""
    if codes.is_too_few(sum(matrix.size for matrix in matrices.values())):
        return {}
    found = {
        name: codes.in_blocks(matrix, codes.MATRIX)
        for name, matrix in matrices.items()
        if matrix.dtype == np.float32
    }
    return {
        name: (block.codes, MatrixScales(block.rows.reshape(-1), block.columns[0]))
        for name, blocks in found.items()
        for block in blocks
        if len(blocks) == 1
    }
