import itertools

import pytest

from pydnn.codegen.gemm import MAX_BLOCK
from pydnn.codegen.isa import AVX2, AVX512, GENERIC
from pydnn.core.arithmetic import split
from pydnn.rnn.jit.partition import (
    MAX_SOLO_UNITS,
    Partition,
    Work,
    block_vectors,
    chunk_steps,
    crews_per_share,
    is_brief,
    partition,
)

L2 = 512 * 1024


def work(steps, batch, units, is_backward=False):
    return Work(steps, 1, batch, units, units, 3, 1, 4, is_backward, units <= MAX_SOLO_UNITS)


@pytest.mark.parametrize("geometry", [AVX512, AVX2, GENERIC], ids=lambda g: g.name)
def test_every_thread_count_gets_a_valid_partition(geometry):
    sizes = itertools.product(range(1, 129), (1, 5, 64, 1000), (1, 36, 650, 4096), (1, 2))
    for threads, batch, units, directions in sizes:
        way = partition(work(100, batch, units), directions, threads, geometry, L2)
        assert 1 <= way.threads <= threads
        assert not way.is_solo or (way.shares, way.parts) == (batch, 1)
        assert way.is_solo or not way.is_fed
        assert directions % way.directions == 0
        for count, parts, grain in (
            (batch, way.shares * crews_per_share(batch, way.shares), 1),
            (units, way.parts, geometry.lanes),
        ):
            ranges = split(count, parts, grain)
            assert len(ranges) == parts
            assert all(r and r.start % grain == 0 for r in ranges)
            assert [r.start for r in ranges] + [count] == [0] + [r.stop for r in ranges]
            assert max(map(len, ranges)) - min(map(len, ranges)) < 2 * grain


@pytest.mark.parametrize(
    ("problem", "directions", "want"),
    [
        (work(1, 1, 32), 1, Partition()),
        (work(100, 128, 36), 1, Partition(shares=2)),
        (work(100, 1, 256), 1, Partition(parts=2)),
        (work(100, 1, 150), 2, Partition(directions=2)),
        (work(100, 1, 40), 1, Partition(is_solo=True, is_fed=True)),
    ],
    ids=["small stays alone", "batch", "units", "directions", "a second thread for x"],
)
def test_the_rules(problem, directions, want):
    assert partition(problem, directions, 2, AVX2, L2) == want


def test_a_single_step_does_not_wait_for_a_worker_to_wake():
    assert is_brief(work(1, 1, 128), AVX2, L2)
    assert not is_brief(work(100, 1, 128), AVX2, L2)


def test_a_large_problem_uses_a_large_machine():
    assert partition(work(100, 512, 2048), 2, 128, AVX512, L2).threads == 128


def test_chunks_and_blocks_fit_their_buffers():
    for rows, units, is_backward in itertools.product((0, 1, 7, 64, 5000), (8, 999), (False, True)):
        steps = chunk_steps(work(100, rows, units, is_backward), Partition(), rows, AVX2, L2)
        assert steps.bit_count() == 1 and steps >= 1 + is_backward
        for gates in range(1, 5):
            block = block_vectors(rows, gates, AVX2)
            assert block % 2 == 0 and 0 < block * gates <= MAX_BLOCK
