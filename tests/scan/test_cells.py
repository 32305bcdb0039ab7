"""Cells of unlike kinds on generated code, with their work divided in each way."""

import numpy as np
import pytest

import pydnn
from pydnn.lower.scans import program
from pydnn.lower.scans.partition import Partition
from pydnn.scan import jit
from pydnn.testing import check_scan
from pydnn.testing.scan_data import draw, draw_seeds
from tests.support.guarded import guarded
from tests.support.random_steps import random_desc
from tests.support.scans import assert_close, both_passes, desc_of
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
        monkeypatch.setattr(
            jit, "_lowered", lambda *a: jit._OnTheEngine(*a[:2])
        )  # plans of its own
        assert_close(both_passes(desc, arguments, seeds, "jit"), want)
        assert asked


@pytest.mark.parametrize("options", [{}, {"reverse": True, "with_lengths": True}])
def test_the_backward_pass_of_a_long_sweep_goes_by_chunks(options, monkeypatch):
    monkeypatch.setattr(jit, "_MOST_HISTORY_BYTES", 0)
    desc = random_desc(
        3, T=37, MB=3, dtype="f64", **{"reverse": False, "with_lengths": False} | options
    )
    arguments, seeds = ({n: guarded(x) for n, x in f(desc).items()} for f in (draw, draw_seeds))
    assert_close(*(both_passes(desc, arguments, seeds, impl) for impl in ("jit", "ref")))


@pytest.mark.parametrize("T", [17, 32, 49])
@pytest.mark.parametrize("options", [{}, {"reverse": True, "with_lengths": True}])
def test_a_large_state_is_saved_once_a_chunk(options, T, monkeypatch):
    def step(x, context, S, count, W):
        key = np.tanh(x @ W + context)
        S = 0.9 * S + key[:, :, None] * x[:, None] / (1 + count[:, None] % 2)
        return {"S": S, "count": count + 1, "y": np.einsum("ni,nij->nj", key, S)}

    shapes = {"x": (36,)}, {"S": (36, 36), "count": ("s64", 1)}, {"W": (36, 36)}, {"context": (36,)}
    desc = desc_of(step, *shapes, T=T, MB=3, **options)
    every_step = pydnn.scan_fwd_pd(desc, "forward_training").ws_size
    monkeypatch.setattr(jit, "_MOST_HISTORY_BYTES", 0)
    assert pydnn.scan_fwd_pd(desc, "forward_training").ws_size < every_step / 8
    arguments, seeds = ({n: guarded(x) for n, x in f(desc).items()} for f in (draw, draw_seeds))
    assert_close(*(both_passes(desc, arguments, seeds, impl) for impl in ("jit", "ref")))


@pytest.mark.parametrize(
    "inner", [lambda c, x: c / np.sqrt(c.var(1, keepdims=True)), lambda c, x: c * x + c]
)
def test_a_maximum_passes_its_gradient_on_whatever_the_last_bit_of_its_operand(inner):
    def step(x, c):
        z = inner(c, x)
        top = z.reshape(-1, 3, 4).max(1) + z.max(1, keepdims=True)
        return {"c": 0.4 * c + np.tanh(x * top.sum(1, keepdims=True)), "y": c * x}

    report = check_scan(desc_of(step, {"x": (12,)}, {"c": (12,)}, {}, T=3, MB=5))
    assert report, report
