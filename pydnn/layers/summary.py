"""The table that `Layer.summary` prints."""

from collections.abc import Sequence
from typing import Any

from pydnn.layers.protocol import AnyCell

_HEADERS = (
    "layer",
    "cell",
    "type",
    "direction",
    "inputs",
    "outputs",
    "parameters",
    "multiply-adds\nper step",
    "weight\nbytes",
    "state bytes\nper row",
)


def summary_table(layers: Sequence[Sequence[tuple[AnyCell, bool]]]) -> str:
    """For each layer, its cells and whether they run against time. What a cell hides is "?"."""
    from tabulate import tabulate  # slow to import

    rows: list[list[Any]] = []
    for index, cells in enumerate(layers):
        for cell, reverse in cells:
            weights = getattr(cell, "weights", None)
            arrays = list(weights.values()) if isinstance(weights, dict) else None
            rows.append(
                [
                    index,
                    getattr(cell, "kind", type(cell).__name__),
                    getattr(cell, "dtype", None),
                    "backward" if reverse else "forward",
                    cell.feature_size,
                    cell.units,
                    arrays and sum(array.size for array in arrays),
                    getattr(cell, "macc", None),
                    arrays and sum(array.nbytes for array in arrays),
                    getattr(cell, "state_size", None),
                ]
            )
    counts = list(zip(*rows, strict=True))[6:]
    rows.append(
        ["total", *[""] * 5, *(None if None in column else sum(column) for column in counts)]
    )
    return tabulate(rows, _HEADERS, missingval="?")
