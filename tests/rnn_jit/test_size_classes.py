"""Sequences of sizes around every boundary between two plans, against the reference."""

import functools
import itertools

import numpy as np
import pytest

import pydnn
from pydnn.codegen.runtime import plans
from pydnn.layers import Bidirectional, Rnn
from pydnn.testing.data import generate
from pydnn.testing.oracle import Oracle
from tests.support.guarded import Fenced, guarded
from tests.support.models import normal, random_cell

PROBLEMS = {
    "gru": {"SLC": 9, "DIC": 40},
    "lstm": {"SLC": 17, "DIC": 17, "direction": "concat"},
    "lbr_gru": {"SLC": 5, "DIC": 24, "direction": "right2left", "with_lengths": True},
}
MOST = {"T": 40, "MB": 70}


@pytest.fixture(autouse=True)
def threads(monkeypatch):
    monkeypatch.setattr("pydnn.core.settings._chosen_threads", 3)


def passes(desc, trains):
    forward = pydnn.rnn_fwd_pd(desc, "forward_training" if trains else "forward_inference")
    return [forward, pydnn.rnn_bwd_pd(forward, True)] if trains else [forward]


def plans_of(desc, trains):
    return [pd.create()._executor._last[-1].plan for pd in passes(desc, trains)]


def around_boundaries(desc, trains, axis):
    """Both sides of each place along this axis where a pass changes its plan."""
    line = [desc.resized(**{axis: size}) for size in range(MOST[axis])]
    found = [plans_of(each, trains) for each in line]
    changes = [index for index in range(1, len(line)) if found[index] != found[index - 1]]
    return [line[index + side] for index in changes for side in (-1, 0)]


def run_guarded(pd, args, at_start):
    inputs = {name: guarded(args[name], at_start=at_start) for name in pd.inputs}
    fenced = {name: Fenced(pd.md(name).dims, pd.md(name).dtype.numpy, gap=0) for name in pd.outputs}
    results = pd.create().execute(**inputs, **{name: f.array for name, f in fenced.items()})
    assert all(fence.is_intact() for fence in fenced.values())
    return results


def check(desc, trains, at_start):
    inputs, diff_dst, _ = data = generate(desc)
    forward, *backward = passes(desc, trains)
    out = run_guarded(forward, inputs, at_start)
    oracle = Oracle(desc, data, out.get("workspace"))
    rows = oracle.check_outputs(out)
    for pd in backward:
        rows += oracle.check_gradients(run_guarded(pd, inputs | out | diff_dst, at_start))
    assert all(row.ok for row in rows), (desc.sizes, [row for row in rows if not row.ok])


@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("cell", PROBLEMS)
def test_sizes_around_every_boundary_in_any_order(cell, trains):
    describe = functools.partial(pydnn.RnnDesc.from_sizes, cell, **PROBLEMS[cell])
    lines = [("T", 0, 1), ("T", 0, 5), ("MB", 3, 0), *[("MB", 1, 0)] * (not trains)]
    descs = {
        desc: None
        for axis, T, MB in lines
        for desc in around_boundaries(describe(T=T, MB=MB), trains, axis)
    }
    assert 4 <= len(descs) < 100  # there are boundaries, and far fewer than sizes
    rng = np.random.default_rng(0)
    for desc in rng.permutation(np.array([*descs], object)):
        check(desc, trains, at_start=rng.random() < 0.3)


@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.parametrize("directions", [1, 2])
def test_a_layer_needs_few_plans_for_many_sizes(directions, is_ragged, monkeypatch):
    rng, built, plan = np.random.default_rng(0), [], plans.Plan
    cell, x = random_cell(rng, "gru", 3, 6), normal(rng, 300, 100, 3)
    layer = Rnn(cell) if directions == 1 else Bidirectional(cell, cell)
    monkeypatch.setattr(plans, "Plan", lambda *args: built.append(None) or plan(*args))
    for T, N in itertools.chain(((T, 2) for T in range(300)), ((9, N) for N in range(100))):
        lengths = rng.integers(0, T + 1, N) if is_ragged else None
        assert layer(x[:T, :N], lengths=lengths).shape == (T, N, 6 * directions)
    assert 0 < len(built) <= 30
