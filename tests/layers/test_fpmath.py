import numpy as np
import pytest

import pydnn
from pydnn.layers import Cell, Rnn, load, save

RNG = np.random.default_rng(0)
W, U, X = (RNG.normal(0, 0.3, shape).astype("f") for shape in [(5, 4, 20), (20, 4, 20), (7, 2, 5)])


def test_a_model_with_narrow_matrices_runs_and_is_saved(tmp_path):
    model = Rnn(Cell("lstm", W, U))
    lighter = model.astype("f32", fpmath="f16")
    rounded = Rnn(Cell("lstm", *(w.astype("f2").astype("f") for w in (W, U))))
    assert np.abs(lighter(X) - rounded(X)).max() < 1e-6 < 1e-5 < np.abs(lighter(X) - model(X)).max()
    save(lighter, tmp_path / "model")
    assert np.array_equal(load(tmp_path / "model")(X), lighter(X))
    assert np.array_equal(lighter.astype("f32")(X), model(X))


def test_fpmath_is_for_f32():
    with pytest.raises(pydnn.InvalidArguments, match="fpmath: expected the dtype f32"):
        Rnn(Cell("lstm", W, U)).astype("bf16", fpmath="f16")
