"""Random offline models as streams, beside ONNX Runtime on the whole input."""

import numpy as np
import pytest

from pydnn.onnx import engines
from tests.support.breadth import seeds

pytestmark = pytest.mark.frameworks
support = pytest.importorskip("tests.support.onnx_models")
causal = pytest.importorskip("tests.support.causal_models")


def assert_streams_right(seed, lengths):
    drawn = causal.CausalModel(seed)
    stream = support.InferenceSession(drawn.model()).stream(along={"x": 2})
    for sizes in lengths:
        cuts = np.cumsum(drawn.rng.choice(sizes, 400))
        cuts = cuts[: np.searchsorted(cuts, 250) + 1]
        want = support.oracle(drawn.model()).run(None, feeds := drawn.feeds(cuts[-1]))
        support.assert_same(causal.joined(stream, feeds, {"x": 2}, cuts, [2, 2]), want, 2e-4)


@pytest.mark.parametrize("seed", seeds(150))
def test_what_the_derived_graph_means(seed, monkeypatch):
    monkeypatch.setattr(engines, "why_no_code", lambda: "none is wanted")
    assert_streams_right(seed, [[0, 1, 1, 2, 3, 7, 40], [251], [6, 12]])


@pytest.mark.parametrize("seed", seeds(20))
def test_its_generated_code(seed):
    assert_streams_right(1000 + seed, [[0, 1, 1, 2, 3, 7, 40], [6]])
