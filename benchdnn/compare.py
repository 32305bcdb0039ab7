"""From the comparisons of `pydnn.testing` to a driver's verdict."""

from collections.abc import Iterable

from benchdnn.driver import Verdict
from pydnn.testing.report import Row


def judge(rows: Iterable[Row]) -> Verdict:
    """Rows come from `pydnn.testing.report.compare(name, got, want, bound)`."""
    verdict = Verdict()
    for row in rows:
        (verdict.details if row.ok else verdict.failures).append(str(row))
    return verdict
