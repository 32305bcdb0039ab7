"""A cell's weights in the order that NNoM stores them, as a C header."""

import re
import textwrap
from dataclasses import asdict

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments
from pydnn.fixed.formats import Kind
from pydnn.fixed.problem import Parameters

_GROUP = 4
# The order within a tile of four rows. The digits are a row and a column.
_BYTE_TILE = "00 10 02 12 20 30 22 32 01 11 03 13 21 31 23 33"
_WORD_TILE = "00 10 01 11 20 30 21 31"


def stored_order(matrix: Array, kind: Kind) -> Array:
    """Groups of four rows, each as its tiles and then its leftover columns; then leftover rows."""
    tile = (_BYTE_TILE if kind is Kind.simple else _WORD_TILE).split()
    rows, columns = np.array([list(map(int, place)) for place in tile]).T
    width = len(tile) // _GROUP
    grouped, tiled = len(matrix) // _GROUP * _GROUP, matrix.shape[1] // width * width
    parts = []
    for group in matrix[:grouped].reshape(-1, _GROUP, matrix.shape[1]):
        parts += [group[rows, columns + np.arange(0, tiled, width)[:, None]], group[:, tiled:].T]
    return np.concatenate([*parts, matrix[grouped:]], axis=None)


def c_header(cell: Parameters, name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name):
        raise InvalidArguments(
            f"name: expected a C identifier that begins with a letter, got {name!r}"
        )
    prefix = name.upper()
    numbers = {"FEATURES": cell.feature_size, "UNITS": cell.units}
    numbers |= {key.upper(): bits for key, bits in asdict(cell.formats).items() if bits is not None}
    arrays = {
        "weights": stored_order(cell.w, cell.kind),
        "recurrent_weights": stored_order(cell.u, cell.kind),
        "bias": cell.b,
    }
    sections = [
        f"/* For NNoM's {cell.kind} cell with {cell.activation}, in its stored order. */\n"
        f"#ifndef {prefix}_WEIGHTS_H\n#define {prefix}_WEIGHTS_H",
        "#include <stdint.h>",
        "\n".join(f"#define {prefix}_{key} ({number})" for key, number in numbers.items()),
        *(
            f"static const int8_t {name}_{key}[{array.size}] = {{\n{_initializers(array)}\n}};"
            for key, array in arrays.items()
        ),
        "#endif\n",
    ]
    return "\n\n".join(sections)


def _initializers(array: Array) -> str:
    return textwrap.indent(textwrap.fill(", ".join(map(str, array.tolist())), 96), "    ")
