"""Cells of unlike kinds on generated code, with their work divided in each way."""

import pytest

import pydnn
from pydnn.lower.scans import program
from pydnn.lower.scans.partition import Partition
from pydnn.scan import jit
from pydnn.testing.scan_data import draw, draw_seeds
from tests.support.guarded import guarded
from tests.support.scans import assert_close, both_passes
from tests.support.zoo import zoo_desc


@pytest.mark.parametrize(
    ("name", "options"),
    [("delta_rule", {"reverse": True}), ("lru", {"with_lengths": True}), ("interleaved", {})],
)
def test_both_passes(name, options, monkeypatch):
    desc, threads = zoo_desc(name, T=5, MB=7, **options), min(2, pydnn.get_num_threads())
    arguments, seeds = ({n: guarded(x) for n, x in f(desc).items()} for f in (draw, draw_seeds))
    want = both_passes(desc, arguments, seeds, "ref")
    for way in Partition(shards=threads), Partition(parts=threads):
        asked = []
        monkeypatch.setattr(program, "best_partition", lambda *_, w=way, a=asked: a.append(w) or w)
        monkeypatch.setattr(jit, "_lowered", jit._OnTheEngine)  # plans of its own
        assert_close(both_passes(desc, arguments, seeds, "jit"), want)
        assert asked
