"""What a run prints: upstream's status lines and summary, a progress bar, and JUnit XML."""

import collections
import re
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

from tqdm import tqdm

from benchdnn import perf
from benchdnn.modes import FAILURES, Result
from benchdnn.settings import BenchTask, Settings

_COUNTERS = {
    "passed": ("PASSED", "INITIALIZED", "EXECUTED"),
    "skipped": ("SKIPPED",),
    "mistrusted": ("MISTRUSTED",),
    "unimplemented": ("UNIMPLEMENTED",),
    "invalid_arguments": ("INVALID_ARGUMENTS",),
    "failed": FAILURES,
    "listed": ("LISTED",),
}
_QUIET_SECONDS = 1.0  # a shorter run gets no bar
_NOT_IN_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class Reporter:
    def __init__(self, count: int, settings: Settings) -> None:
        self._settings, self._start = settings, time.perf_counter()
        self._statuses: collections.Counter[str] = collections.Counter()
        self._impls: collections.Counter[str] = collections.Counter()
        self._failures: list[str] = []
        self._cases: list[ElementTree.Element] = []
        self._template, self._least, self._mean = "", 0.0, 0.0
        self._bar = tqdm(
            total=count, unit="prb", leave=False, delay=_QUIET_SECONDS, disable=None, miniters=1
        )

    @property
    def has_failures(self) -> bool:
        return bool(self._failures)

    def print(self, *lines: str) -> None:
        shares_screen = not self._bar.disable and sys.stdout.isatty()
        if redraws := shares_screen and time.perf_counter() > self._start + _QUIET_SECONDS:
            self._bar.clear()
        print(*lines, sep="\n", flush=True)
        if redraws:
            self._bar.refresh()

    def add(self, task: BenchTask, result: Result) -> None:
        settings = task.settings
        reason = result.reason and f" ({result.reason})"
        status = (
            f"{task.index}:{result.status}{reason} ({result.seconds * 1e3:.0f} ms) "
            f"__REPRO: {task.repro}"
        )
        notes = [*result.lines, *result.notes, *(result.details if settings.verbose > 1 else ())]
        if settings.verbose and result.impl_name:
            notes.insert(0, f"implementation: {result.impl_name}")
        is_only_timed = result.status == "PASSED" and settings.mode in ("P", "F")
        lines = [] if is_only_timed else [status]
        lines += [f"    {note}" for note in notes]
        self.print(*lines, *self._perf_lines(task, result))

        self._bar.update()
        self._statuses[result.status] += 1
        self._impls[result.impl_name] += 1
        if result.status in FAILURES:
            self._failures.append(status)
        if self._settings.junit:
            self._cases.append(_test_case(task, result))

    def _perf_lines(self, task: BenchTask, result: Result) -> list[str]:
        if not (measurement := result.measurement):
            return []
        template = perf.template(task.settings.perf_template, type(task.problem))
        is_new, self._template = template != self._template, template
        self._least += measurement.least
        self._mean += measurement.mean
        heading = [f"Template entries: {template}", perf.header(template)] if is_new else []
        return [*heading, perf.line(template, task, result.impl_name, measurement)]

    def close(self) -> None:
        self._bar.close()

    def summarize(self) -> None:
        seconds = time.perf_counter() - self._start
        counts = {"tests": self._statuses.total()}
        counts |= {name: sum(self._statuses[s] for s in of) for name, of in _COUNTERS.items()}
        if self._settings.junit:
            self._write_junit(self._settings.junit, counts, seconds)
        if "impl" in self._settings.summary:
            self.print("= Implementation statistics (--summary=no-impl to disable) =")
            for name, count in self._impls.most_common():
                if name:
                    self.print(f"    {name}: {count}")
        if "failures" in self._settings.summary and self._failures:
            self.print("= Failed cases summary (--summary=no-failures to disable) =")
            self.print(*(f"    {line}" for line in self._failures))
        self.print(" ".join(f"{name}:{count}" for name, count in counts.items()))
        if self._template:
            self.print(f"total perf: min(ms):{self._least * 1e3:g} avg(ms):{self._mean * 1e3:g}")
        self.print(f"total: {seconds:.2f}s;")

    def _write_junit(self, path: Path, counts: dict[str, int], seconds: float) -> None:
        root = ElementTree.Element("testsuites")
        suite = ElementTree.SubElement(
            root,
            "testsuite",
            name="benchdnn",
            tests=str(counts["tests"]),
            failures=str(counts["failed"]),
            errors="0",
            skipped=str(counts["tests"] - counts["passed"] - counts["failed"]),
            time=f"{seconds:.3f}",
        )
        suite.extend(self._cases)
        ElementTree.indent(root)
        ElementTree.ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)


def _test_case(task: BenchTask, result: Result) -> ElementTree.Element:
    name, text = (_NOT_IN_XML.sub("?", t) for t in (task.repro, "\n".join(result.lines)))
    case = ElementTree.Element(
        "testcase",
        classname=f"benchdnn.{task.driver}",
        name=f"{task.index}: {name}",
        time=f"{result.seconds:.3f}",
    )
    if result.status not in _COUNTERS["passed"]:
        tag = "failure" if result.status in FAILURES else "skipped"
        ElementTree.SubElement(case, tag, message=result.reason or result.status).text = text
    return case
