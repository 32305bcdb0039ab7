"""The kinds of cell, and the fraction bits of their tensors. The bottom of this package."""

from dataclasses import dataclass

import numpy as np

from pydnn.core.dtypes import Array, DataType
from pydnn.core.errors import InvalidArguments
from pydnn.core.values import Choice, integer

MAX_SHIFT = 31
TABLE_BITS = 4
"""The tables of the activations have an entry every 1/16, from −8 on."""


class Kind(Choice):
    simple = "simple"
    gru = "gru"
    lstm = "lstm"

    @property
    def gates(self) -> int:
        return {"simple": 1, "gru": 3, "lstm": 4}[self]

    @property
    def biases(self) -> int:
        """Entries of the bias per unit. The GRU's recurrent product has its own."""
        return 6 if self is Kind.gru else self.gates

    @property
    def states(self) -> tuple[str, ...]:
        return ("h", "c") if self is Kind.lstm else ("h",)

    @property
    def state_type(self) -> DataType:
        return DataType.s8 if self is Kind.simple else DataType.s16

    @property
    def widening(self) -> int:
        """The fraction bits that x and the bias gain when they enter the cell."""
        return 0 if self is Kind.simple else 8


@dataclass(frozen=True, kw_only=True)
class Formats:
    """Fraction bits: with d of them, the 8-bit integer v stands for v / 2**d.

    They are those of the input, W, U, the bias, the hidden state, the pre-activations and an
    LSTM's carry. Where a cell holds 16 bits, it has 8 more.
    """

    dx: int
    dw: int
    du: int
    db: int
    dh: int = 7
    dz: int
    dc: int | None = None

    def __post_init__(self) -> None:
        for name, bits in vars(self).items():
            if name != "dc" or bits is not None:
                vars(self)[name] = _within(name, integer(name, bits, least=-128), -128, 127)
        _within("si = dx + dw - dz", self.si, 0, MAX_SHIFT)
        _within("sh = dh + du - dz", self.sh, 0, MAX_SHIFT)
        _within("sb = dx + dw - db", self.sb, 0, MAX_SHIFT)

    @property
    def si(self) -> int:
        """The right shift of the input product."""
        return self.dx + self.dw - self.dz

    @property
    def sh(self) -> int:
        """The right shift of the recurrent product."""
        return self.dh + self.du - self.dz

    @property
    def sb(self) -> int:
        """The left shift of the bias."""
        return self.dx + self.dw - self.db

    def check_for(self, kind: Kind) -> None:
        """Refuse what NNoM's activations leave undefined."""
        if (self.dc is None) == (kind is Kind.lstm):
            raise InvalidArguments(
                f"dc: expected with an LSTM, and only then; got {self.dc} with {kind}"
            )
        if kind is Kind.simple:
            _within("dz", self.dz, -128, TABLE_BITS + MAX_SHIFT)
        else:
            _within("dz", self.dz, 0, 7)
            _within("dc", self.dc or 0, 0, 7)


def to_int8(values: Array, bits: int) -> Array:
    """Round to the nearest, ties to even, and saturate."""
    with np.errstate(over="ignore"):
        return np.clip(np.rint(values.astype(np.float64) * 2.0**bits), -128, 127).astype(np.int8)


def _within(name: str, bits: int, least: int, most: int) -> int:
    if not least <= bits <= most:
        raise InvalidArguments(f"{name}: expected a value from {least} to {most}, got {bits}")
    return bits
