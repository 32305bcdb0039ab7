"""The words that name a cell, a direction and a pass."""

from pydnn.core.prop import Prop as Prop
from pydnn.core.values import Choice


class CellKind(Choice):
    vanilla_rnn = "vanilla_rnn"
    lstm = "lstm"
    gru = "gru"
    lbr_gru = "lbr_gru"
    augru = "augru"
    lbr_augru = "lbr_augru"

    @property
    def is_gru(self) -> bool:
        """Any of the four cells with an update and a reset gate."""
        return self.endswith("gru")

    @property
    def is_lbr(self) -> bool:
        """Linear before reset: the reset gate scales hU, not h."""
        return self.startswith("lbr")

    @property
    def has_attention(self) -> bool:
        return self.endswith("augru")

    @property
    def gates(self) -> int:
        return 3 if self.is_gru else 4 if self is CellKind.lstm else 1

    @property
    def states(self) -> int:
        return 2 if self is CellKind.lstm else 1


class Direction(Choice):
    left2right = "left2right"
    right2left = "right2left"
    concat = "concat"
    sum = "sum"

    @classmethod
    def _missing_(cls, value: object) -> "Direction | None":
        return _ONEDNN_DIRECTIONS.get(value) if isinstance(value, str) else None

    @property
    def reversals(self) -> tuple[bool, ...]:
        """For each of the D stacks, whether it runs against time."""
        if self in (Direction.concat, Direction.sum):
            return False, True
        return (self is Direction.right2left,)


_ONEDNN_DIRECTIONS = {
    "unidirectional": Direction.left2right,
    "unidirectional_left2right": Direction.left2right,
    "unidirectional_right2left": Direction.right2left,
    "bidirectional_concat": Direction.concat,
    "bidirectional_sum": Direction.sum,
}
