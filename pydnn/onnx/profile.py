"""Where a model's time goes."""

import textwrap

from pydnn.codegen.program import Timing

_WIDTH = 60


class Profile(list[Timing]):
    """The steps in order. Each has `description`, `labels`, `is_native`, `seconds` and
    `weights_bytes`."""

    def __str__(self) -> str:
        from tabulate import tabulate  # slow to import

        total = sum(step.seconds for step in self)
        rows = [
            (
                step.description,
                "native" if step.is_native else "NumPy",
                f"{1e6 * step.seconds:.1f}",
                f"{100 * step.seconds / (total or 1):.1f}",
                f"{step.weights_bytes / 1024:,.0f}",
                textwrap.fill(", ".join(step.labels), _WIDTH),
            )
            for step in self
        ]
        weights = sum(step.weights_bytes for step in self)
        rows.append(("total", "", f"{1e6 * total:.1f}", "", f"{weights / 1024:,.0f}", ""))
        headers = "step", "code", "µs", "%", "KiB", "nodes"
        sides = ("left",) * 2 + ("right",) * 3
        return tabulate(rows, headers, disable_numparse=True, colalign=sides)

    __repr__ = __str__
