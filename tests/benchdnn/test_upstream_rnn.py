"""oneDNN's own files, against what its benchdnn prints for them."""

import gzip
import random

import pytest

from benchdnn import modes
from benchdnn.driver import Skip
from benchdnn.script import Script
from tests.support.command import status_lines

CI_FILES = ["test_rnn_ci", "test_lstm_ci", "test_gru_ci", "test_augru_ci"]


def script(upstream, name):
    return Script(["--rnn", f"--batch={upstream / 'rnn' / name}"])


def recorded(upstream, name):
    return status_lines(
        gzip.decompress((upstream / f"expected/{name}.txt.gz").read_bytes()).decode()
    )


def test_every_file_has_as_many_problems(upstream):
    counts = dict(map(str.split, (upstream / "expected/counts.tsv").read_text().splitlines()))
    assert len(counts) == 72
    for name, count in counts.items():
        ours = script(upstream, name)
        assert (name, ours.size, ours.unused) == (name, int(count), None)


@pytest.mark.parametrize("name", CI_FILES)
def test_repro_lines_are_the_same_and_in_order(upstream, name):
    ours = [(task.index, task.repro) for task in script(upstream, name).tasks()]
    assert ours == [(line.index, line.repro) for line in recorded(upstream, name)]


@pytest.mark.parametrize("name", CI_FILES)
def test_we_skip_only_what_upstream_skips(upstream, name):
    pairs = list(zip(script(upstream, name).tasks(), recorded(upstream, name), strict=True))
    for task, line in random.Random(0).sample(pairs, min(len(pairs), 1500)):
        try:
            task.problem.memory()
            assert task.problem.problem.desc
        except Skip as skip:
            is_8_bit_training = "--prop" in line.repro and "8" in task.problem.values["cfg"]
            assert line.status == "SKIPPED", line
            assert line.reason == skip.reason == "Invalid case" or is_8_bit_training, line


@pytest.mark.parametrize("name", CI_FILES)
def test_a_sample_of_what_upstream_runs_or_lacks_passes(upstream, name):
    tasks = [
        task
        for task, line in zip(script(upstream, name).tasks(), recorded(upstream, name), strict=True)
        if line.reason != "Invalid case" and not ("--prop" in line.repro and "u8" in line.repro)
    ]
    for task in random.Random(0).sample(tasks, 12):
        result = modes.run(task)
        assert (task.repro, result.status, result.lines) == (task.repro, "PASSED", [])
