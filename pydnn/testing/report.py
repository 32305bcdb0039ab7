"""What a check found: one row for each tensor and each thing that it was compared with."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.testing.places import Place


@dataclass(frozen=True)
class Row:
    """The worst disagreement in one tensor."""

    tensor: str
    check: str
    """"reference" or "differences"."""
    index: tuple[int, ...] | str
    """An element, or the name of a mean or of the direction of a finite difference."""
    got: float
    want: float
    bound: float

    @property
    def error(self) -> float:
        return abs(self.got - self.want)

    @property
    def ok(self) -> bool:
        """False for NaN and infinity too."""
        return self.error <= self.bound < math.inf

    def __str__(self) -> str:
        return (
            f"{self.tensor} at {self.index}: got {self.got:.8g}, want {self.want:.8g} "
            f"({self.check}); error {self.error:.3g}, bound {self.bound:.3g}"
        )


class Report:
    """The rows of a check. It prints as a table, and is false if any row failed."""

    def __init__(
        self,
        rows: Iterable[Row],
        places: Mapping[str, Place] | None = None,
        mistakes: Iterable[str] = (),
        unchecked: Iterable[str] = (),
    ) -> None:
        self.rows = tuple(rows)
        self.places = dict(places or {})
        """Where each failed tensor first differs."""
        self.mistakes = tuple(mistakes)
        """The usual mistakes that give the results of a failed pass."""
        self.unchecked = tuple(unchecked)
        """The gradients that the kernel did not return."""

    @property
    def failures(self) -> tuple[Row, ...]:
        return tuple(row for row in self.rows if not row.ok)

    @property
    def ok(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        from tabulate import tabulate  # slow to import

        table = tabulate(
            [
                (r.tensor, r.check, str(r.index), r.got, r.want, r.error, r.bound, _VERDICTS[r.ok])
                for r in self.rows
            ],
            ["tensor", "against", "worst at", "got", "want", "error", "bound", "result"],
            floatfmt=("", "", "", ".7g", ".7g", ".1e", ".1e"),
        )
        notes = [f"{tensor} first differs at {place}" for tensor, place in self.places.items()]
        notes += [f"This mistake gives such results: {mistake}" for mistake in self.mistakes]
        notes += [f"Not checked: {', '.join(self.unchecked)}"] if self.unchecked else []
        return "\n".join([table, "", *notes]) if notes else table


_VERDICTS = {True: "ok", False: "FAILED"}


def compare(tensor: str, got: Array, want: Array, bound: float, check: str = "reference") -> Row:
    """The element where two arrays of one shape differ most. NaN differs most of all."""
    if not want.size:
        return Row(tensor, check, (), 0.0, 0.0, bound)
    with np.errstate(invalid="ignore"):
        place = np.abs(np.asarray(got, np.float64) - want).argmax()
    index = tuple(map(int, np.unravel_index(place, want.shape)))
    return Row(tensor, check, index, float(got[index]), float(want[index]), bound)


def compare_means(tensor: str, got: Array, want: Array, bound: float) -> Row:
    """Rounding errors cancel in a mean, and a wrong offset or scale does not.

    `bound` is that of one element. Rows of a batch may all round alike, so a tensor with few
    channels gains little.
    """
    bound *= max(1 / 8, 1 / want.shape[-1], 1 / math.sqrt(want.size))
    with np.errstate(invalid="ignore"):
        return worst(
            Row(
                tensor, "reference", label, float(np.mean(got * s)), float(np.mean(want * s)), bound
            )
            for label, s in (("mean", 1), ("mean size", np.sign(want)))
        )


def worst(rows: Iterable[Row]) -> Row:
    """The first row that failed, or else the one nearest to its bound."""
    return max(rows, key=lambda row: row.error / (row.bound or 1) if row.ok else math.inf)
