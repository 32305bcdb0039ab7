"""What the importers share: from a framework's gate blocks to a cell, and the choice of a part."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments
from pydnn.layers.cell import Cell
from pydnn.rnn.kinds import CellKind

_MOST_NAMES = 12


def cell_from_blocks(
    kind: CellKind,
    W: Array,
    R: Array,
    biases: Sequence[Array],
    order: Sequence[int] | None = None,
    **options: Any,
) -> Cell:
    """W is [G·H, C], R [G·H, units], and `biases` the input's and the state's, as far as present.

    Our gate g is the framework's block `order[g]`.
    """
    gates = list(order or range(kind.gates))

    def blocks(array: Array) -> Array:
        return array.T.reshape(*array.shape[1:], kind.gates, -1)[..., gates, :]

    bias = None
    if biases:
        parts = [blocks(part).astype(np.float64) for part in biases]
        bias = np.sum(parts, axis=0)
        if kind.is_lbr:  # the reset gate scales the candidate's second bias alone
            bias = np.stack([bias[0], bias[1], parts[0][2], parts[1][2]])
    return Cell(kind, blocks(W), blocks(R), bias, **options)


def shaped(name: str, array: Array, *shape: int | str) -> Array:
    """`array`, if it holds real numbers in this shape. A letter stands for any size but 0."""
    if array.ndim != len(shape) or not all(
        got > 0 if isinstance(size, str) else got == size
        for got, size in zip(array.shape, shape, strict=True)
    ):
        sizes = ", ".join(map(str, shape)) + "," * (len(shape) == 1)
        raise InvalidArguments(f"{name}: expected shape ({sizes}), got {array.shape}")
    if "float" not in array.dtype.name:
        raise InvalidArguments(f"{name}: expected real numbers, got {array.dtype}")
    return array


def checked_prefix(prefix: object) -> str:
    if not isinstance(prefix, str):
        raise InvalidArguments(f"prefix: expected a string, got {prefix!r}")
    return prefix


def choice_error(
    prefix: str, parts: Sequence[str], problem: str, example: str = ""
) -> InvalidArguments:
    """For a prefix that does not select exactly one recurrent part."""
    subject = f"prefix {prefix!r} selects" if prefix else "the model holds"
    return InvalidArguments(
        f"{subject} {problem}. The recurrent parts are {', '.join(map(repr, parts))}: choose one, "
        f"as in prefix={example or parts[0]!r}. read_weights gives the other arrays of a file."
    )


def listed(names: Iterable[str]) -> str:
    words = list(dict.fromkeys(names))
    more = f" and {len(words) - _MOST_NAMES} more" if len(words) > _MOST_NAMES else ""
    return ", ".join(words[:_MOST_NAMES]) + more or "nothing"
