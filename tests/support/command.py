"""Running benchdnn as a user would, and reading what it printed."""

import contextlib
import io
import re
import subprocess
import sys
from typing import NamedTuple

from benchdnn.cli import main

COMMAND = [sys.executable, "-m", "benchdnn"]
_STATUS = re.compile(r"^(\d+):(\w+)(?: \((\D.*?)\))? (?:\(\d+ ms\) )?__REPRO: (.*)$", re.MULTILINE)


class Line(NamedTuple):
    index: int
    status: str
    reason: str
    repro: str


def status_lines(text):
    return [Line(int(index), *rest) for index, *rest in _STATUS.findall(text)]


class Run(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def lines(self):
        return status_lines(self.out)

    @property
    def statuses(self):
        return [line.status for line in self.lines]

    @property
    def repros(self):
        return [line.repro for line in self.lines]


def benchdnn(words, *more):
    """In this process. `words` is split at spaces; each of `more` is one argument."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main([*words.split(), *map(str, more)])
    return Run(code, out.getvalue(), err.getvalue())


def in_a_child(words, *more, **options):
    command = [*COMMAND, *words.split(), *map(str, more)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    return Run(done.returncode, done.stdout, done.stderr)


def assert_refused(run, *parts):
    """A usage error: status 2, one short line with all the parts, and nothing run."""
    assert (run.code, run.out) == (2, "")
    assert run.err.count("\n") == 1 and len(run.err) < 600
    for part in parts:
        assert part in run.err
