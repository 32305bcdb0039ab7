import numpy as np
import pytest

import pydnn
from pydnn.core.dtypes import DataType
from pydnn.layers import Bidirectional, Rnn, Stack
from tests.support.models import assert_close, normal, random_cell

RNG = np.random.default_rng(0)
X = normal(RNG, 12, 5, 4, scale=1)
MODEL = Stack([
    Bidirectional(random_cell(RNG, "lbr_gru", 4, 5), random_cell(RNG, "lbr_gru", 4, 5)),
    Bidirectional(random_cell(RNG, "gru", 10, 3), random_cell(RNG, "lstm", 10, 6, P=3)),
    random_cell(RNG, "lstm", 6, 4, weights_peephole=normal(RNG, 3, 4)),
])  # fmt: skip


@pytest.mark.parametrize(("dtype", "epsilon"), [("bf16", 2**-7), ("f16", 2**-10)])
def test_astype_rounds_and_takes_either_type(dtype, epsilon):
    model, narrow = MODEL.astype(dtype), DataType(dtype).numpy
    assert {cell.weights["weights_iter"].dtype for cell in model.cells} == {narrow}
    y, state = model.run(X)
    assert {array.dtype for array in (y, *state)} == {np.dtype(np.float32)}
    assert epsilon / 100 < np.abs(y - MODEL(X)).max() < 2 * epsilon
    assert model(X.astype(narrow)).dtype == narrow
    assert_close(model(X.astype(narrow)).astype(np.float32), y, 0)


def test_f64():
    y = MODEL.astype(np.float64)(X.astype(float))
    assert y.dtype == float
    assert_close(y, MODEL(X))


def test_quantize_reports_the_error_that_a_user_measures():
    model = MODEL.quantize(x for x in (X[:, :2], X[:, 2:]))
    assert {cell.weights["weights_layer"].dtype for cell in model.cells} == {np.dtype(np.int8)}
    error, report = model(X) - MODEL(X), model.quantization
    assert report.max_error == pytest.approx(np.abs(error).max(), rel=1e-3)
    assert report.rms_error == pytest.approx(np.sqrt(np.mean(error**2)), rel=1e-3)
    assert 0 < report.rms_error < 0.02 * report.rms_output
    assert f"{report.max_error:.3g}" in str(report) and MODEL.quantization is None
    assert_close(model.astype("f32")(X), MODEL(X), 0.02)


def test_calibration_covers_the_hidden_values_behind_a_last_output():
    cell = random_cell(RNG, "vanilla_rnn", 4, 2, activation="relu")
    report = Rnn(cell, return_sequences=False).quantize(X / 100).quantization
    assert report.rms_error < 0.02 * report.rms_output


def test_calibration_ignores_the_padding():
    lengths, padded = [12, 3, 0, 7, 1], X.copy()
    padding = np.arange(12)[:, None] >= lengths
    padded[padding] = np.nan
    model = MODEL.quantize({"x": padded, "lengths": lengths})
    assert model.quantization.rms_error < 0.02 * model.quantization.rms_output
    assert not model(padded, lengths=lengths)[padding].any()


@pytest.mark.parametrize("samples", [[], X[:0], X * np.inf, None, {"X": X}, [X[..., :2]]])
def test_useless_samples_are_refused(samples):
    with pytest.raises(pydnn.InvalidArguments):
        MODEL.quantize(samples)
