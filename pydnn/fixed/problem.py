"""A cell's checked weights, and one run of them over a batch of sequences."""

from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from pydnn.core.dtypes import Array, DataType
from pydnn.core.errors import InvalidArguments
from pydnn.core.memory import MemoryDesc, as_array, dense
from pydnn.core.signature import Slot
from pydnn.core.sizes import Dim, symbol
from pydnn.core.values import unknown
from pydnn.fixed.formats import Formats, Kind
from pydnn.fixed.tables import ACTIVATIONS


class SumOverflow(InvalidArguments):
    """The message begins with the name of the matrix whose sums do not fit."""


@dataclass(frozen=True, eq=False)
class Parameters:
    """Read-only int8 weights, with formats under which no sum can leave 32 bits."""

    kind: Kind
    w: Array
    u: Array
    b: Array
    formats: Formats
    activation: str
    packed: dict[object, Array] = field(default_factory=dict)
    """The kernel's copy for each geometry, which runs of every length share."""

    @classmethod
    def checked(
        cls, kind: object, w: object, u: object, b: object, formats: object, activation: str
    ) -> "Parameters":
        kind = Kind.parse("kind", kind)
        if not isinstance(formats, Formats):
            raise InvalidArguments(f"formats: expected Formats, got {type(formats).__name__}")
        formats.check_for(kind)
        if activation not in (choices := ACTIVATIONS if kind is Kind.simple else ("tanh",)):
            raise unknown("activation", activation, choices)
        G, shape = kind.gates, as_array("w", w).shape
        if len(shape) != 2 or 0 in shape or shape[0] % G:
            raise InvalidArguments(f"w: expected shape [{G} * units, features], got {shape}")
        H = shape[0] // G
        w, u, b = _copy("w", w, shape), _copy("u", u, (G * H, H)), _copy("b", b, (kind.biases * H,))
        parameters = cls(kind, w, u, b, formats, activation)
        parameters._refuse_overflow()
        return parameters

    @property
    def units(self) -> int:
        return self.u.shape[1]

    @property
    def feature_size(self) -> int:
        return self.w.shape[1]

    def starts(self) -> Array:
        """int64 [2, G·H]: what the sums of W·x and of U·h start from, biases and rounding."""
        kind, formats, H = self.kind, self.formats, self.units
        starts = np.zeros(2 * kind.gates * H, np.int64)
        starts[: self.b.size] = self.b.astype(np.int64) << (formats.sb + kind.widening)
        if kind is Kind.simple:  # quirk A
            starts[H - H % 4 : H] = starts[: H % 4].copy()
        return starts.reshape(2, -1) + np.array([[2**formats.si // 2], [2**formats.sh // 2]])

    def _refuse_overflow(self) -> None:
        """NNoM adds in 32 bits. No input and no state may take a sum beyond them."""
        scale = 2**self.kind.widening
        products = (
            ("w", self.w, 127 * scale, "dx + dw"),
            ("u", self.u, 128 * scale - 1, "dh + du"),
        )
        for (name, weights, highest, bits), start in zip(products, self.starts(), strict=True):
            up, down = (np.maximum(sign * weights.astype(np.int64), 0).sum(1) for sign in (1, -1))
            most = start + up * highest + down * 128 * scale
            least = start - up * 128 * scale - down * highest
            if (reach := np.maximum(most, -1 - least)).max() >= 2**31:
                raise SumOverflow(
                    f"{name}: expected sums that fit 32 bits, but row {reach.argmax()} can reach "
                    f"{reach.max()}, above {2**31 - 1}; "
                    f"lower {bits}, or the bias shift sb = {self.formats.sb}"
                )


@dataclass(frozen=True)
class Run:
    """T steps of N rows. The states advance in place."""

    symbols: ClassVar = ("T", "N")

    parameters: Parameters
    T: Dim
    N: Dim
    reverse: bool
    with_lengths: bool

    @property
    def sizes(self) -> tuple[int, int]:
        return int(self.T), int(self.N)

    @property
    def symbolic(self) -> "Run":
        return replace(self, T=symbol("T"), N=symbol("N"))

    def slots(self) -> list[Slot]:
        T, N, cell = self.T, self.N, self.parameters
        state = dense((N, cell.units), cell.kind.state_type)
        lengths = Slot("lengths", dense((N,), DataType.s32), bounds=(0, T))
        return [
            Slot("x", dense((T, N, cell.feature_size), DataType.s8)),
            *[lengths] * self.with_lengths,
            Slot("y", dense((T, N, cell.units), DataType.s8), is_output=True),
            *(Slot(name, state, is_output=True, is_updated=True) for name in cell.kind.states),
        ]


def _copy(name: str, given: object, shape: tuple[int, ...]) -> Array:
    array = np.array(Slot(name, MemoryDesc(shape, "s8")).check(given), order="C")
    array.flags.writeable = False
    return array
