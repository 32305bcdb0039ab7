import pickle

import numpy as np
import pytest

import pydnn
from pydnn.core.dtypes import DataType
from pydnn.graph.passes import codes
from pydnn.layers import Bidirectional, Cell, Rnn, Stack
from tests.support.models import assert_close, fitted_to, normal, random_cell, random_state

RNG = np.random.default_rng(0)
X = normal(RNG, 12, 5, 4, scale=1)
MODEL = Stack([
    Bidirectional(random_cell(RNG, "lbr_gru", 4, 5), random_cell(RNG, "lbr_gru", 4, 5)),
    Bidirectional(random_cell(RNG, "gru", 10, 3), random_cell(RNG, "lstm", 10, 6, P=3)),
    random_cell(RNG, "lstm", 6, 4, weights_peephole=normal(RNG, 3, 4)),
])  # fmt: skip


@pytest.fixture(autouse=True)
def no_weights_are_too_few(monkeypatch):
    monkeypatch.setattr(codes, "_LEAST_WEIGHTS", 0)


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


def test_quantize_measures_a_last_output():
    cell = random_cell(RNG, "vanilla_rnn", 4, 2, activation="relu")
    report = Rnn(cell, return_sequences=False).quantize(X / 100).quantization
    assert report.rms_error < 0.02 * report.rms_output


def test_quantize_ignores_the_padding():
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


def relative_error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def fitted(kind, x, H=16):
    return fitted_to(x, random_cell(np.random.default_rng(1), kind, x.shape[-1], H), 1 / 2)


FEATURES = {
    "decibels": lambda rng, shape: -80 * rng.random(shape),
    "counts": lambda rng, shape: np.rint(30_000 + 200 * rng.standard_normal(shape)),
    "offsets": lambda rng, shape: rng.standard_normal(shape) + np.linspace(-3e3, 1e4, shape[-1]),
    "scales": lambda rng, shape: rng.standard_normal(shape) * np.logspace(-6, 6, shape[-1]),
    "magnitudes": lambda rng, shape: rng.exponential(np.logspace(0, 3, shape[-1]), shape),
    "one-hot": lambda rng, shape: np.eye(shape[-1])[rng.integers(shape[-1], size=shape[:-1])],
}


@pytest.mark.parametrize("kind", ["lbr_gru", "lstm"])
@pytest.mark.parametrize("features", FEATURES)
def test_quantize_follows_each_channels_range_and_offset(features, kind):
    seen, unseen = FEATURES[features](np.random.default_rng(2), (2, 60, 6, 16)).astype(np.float32)
    model = Rnn(fitted(kind, seen))
    small = model.quantize(seen)
    for x in seen, unseen:
        assert relative_error(small(x), model(x)) < 0.03
    assert relative_error(small.astype("f32")(unseen), model(unseen)) < 0.02


def test_a_channel_that_the_samples_do_not_move_still_counts():
    model, still = Rnn(random_cell(np.random.default_rng(3), "lstm", 4, 5)), X.copy()
    still[..., 0] = 0.25
    moved = still + np.float32([0.1, 0, 0, 0])
    error = relative_error(model.quantize(still)(moved), model(moved))
    assert error < 0.02 < relative_error(model(still), model(moved)) / 2


def test_a_rare_peak_in_the_samples_does_no_harm():
    x = normal(np.random.default_rng(4), 100, 20, 4, scale=1)
    model, peaked = Rnn(fitted("lbr_gru", x)), x.copy()
    peaked[-1, 0] = 1e4
    assert relative_error(model.quantize(peaked)(x), model(x)) < 0.03


def test_a_slow_gru_does_not_stand_still():
    """Its update gate keeps 99.9% of h, so that a step moves h by far less than a code."""
    weights = random_cell(np.random.default_rng(5), "lbr_gru", 4, 5).weights
    bias = weights["bias"] + np.float32([[7], [0], [2], [0]])
    model = Rnn(Cell("lbr_gru", **weights | {"bias": bias}))
    x = normal(np.random.default_rng(6), 1000, 1, 4)
    small = model.quantize(x)
    assert relative_error(small(x), model(x)) < 0.02
    stream = Rnn(small.cell, stateful=True)
    assert_close(np.concatenate([stream(frame[None]) for frame in x[:50]]), small(x[:50]))


def test_quantize_warns_of_a_large_error():
    """The result is the small difference of two large terms."""
    rng = np.random.default_rng(7)
    W = normal(rng, 3, 1, 3, scale=1000)
    W -= W.mean(0)
    x = normal(rng, 50, 4, 1) + normal(rng, 50, 4, 3) / 1000
    with pytest.warns(UserWarning, match=r"8 bits are too few.*%"):
        small = Rnn(Cell("vanilla_rnn", W, 0 * W)).quantize(x)
    assert small.quantization.relative_error > 0.1


@pytest.mark.parametrize("factor", [1e-3, 4, 30])
@pytest.mark.parametrize("kind", ["vanilla_rnn", "gru", "lbr_gru", "lstm"])
def test_no_input_or_first_state_saturates(kind, factor):
    rng = np.random.default_rng(8)
    model = Rnn(fitted(kind, X))
    small, state = model.quantize(X / 5), random_state(rng, model, 5)
    for call in [factor * X / 5], [X[:2], [factor * part for part in state]]:
        assert relative_error(small(*call), model(*call)) < 0.03


def test_a_state_may_grow_beyond_the_samples():
    """The cell adds up its inputs."""
    eye = np.eye(4, dtype=np.float32)[:, None]
    small = Rnn(Cell("vanilla_rnn", eye, eye, activation="relu")).quantize(X / 100)
    assert relative_error(small(1000 * np.abs(X)), np.cumsum(1000 * np.abs(X), axis=0)) < 2**-14


@pytest.mark.parametrize("where", range(len(MODEL.initial_state(1)) + 1))
def test_nan_spreads_as_in_f32(where):
    x, state = X.copy(), MODEL.initial_state(5)
    (x[3], *state)[where][2, 1] = np.nan
    (y, final), (want, wanted) = (m.run(x, state) for m in (MODEL.quantize(X), MODEL))
    assert np.isnan(y[:, 2]).any()
    for ours, theirs in zip((y, *final), (want, *wanted), strict=True):
        assert np.array_equal(np.isnan(ours), np.isnan(theirs))


def test_nan_spreads_in_a_stream():
    stream = Rnn(Rnn(MODEL.cells[0]).quantize(X).cell, stateful=True)
    frames = X[:1], X[1:2], X[2:3] * np.nan, X[3:4]
    assert [np.isnan(stream(frame)).mean() for frame in frames] == [0, 0, 1, 1]


def test_a_quantized_model_copies_and_widens_without_a_change():
    small = MODEL.quantize(X + 1)
    assert_close(pickle.loads(pickle.dumps(small))(X), small(X), 0)
    assert_close(small.astype("f64")(X.astype(float)), small(X))
    with pytest.raises(pydnn.InvalidArguments, match="x: expected type float32"):
        small(X.astype(float))


def test_weights_of_zero_and_infinite_ones_stay():
    W = np.float32([[0, 0], [0, 1], [0, -0.5], [0, 0]])[:, None]
    model = Rnn(Cell("vanilla_rnn", W, 0 * W[:2]))
    assert_close(model.quantize(X)(X), model(X))
    small = Rnn(Cell("vanilla_rnn", W, W[:2] + np.inf)).astype("f32", fpmath="int8")
    assert [x.dtype for x in small.cell.weights.values()] == [np.int8, np.float32]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dtype": "bf16", "attr": None}, "only with dtype f32"),
        ({"scales": None}, "weights_layer: expected real numbers"),
        ({"scales": [1]}, "expected a dict"),
        ({"scales": {"bias": ([1], [1])}}, "names of int8 matrices, got 'bias'"),
        ({"scales": {"weights_iter": ([1], [1])}}, r"expected shapes \[\(5,\), \(3, 5\)\]"),
        ({"scales": {"weights_iter": ([np.nan] * 5, np.ones((3, 5)))}}, "expected finite"),
    ],
)
def test_bad_scales_are_refused(options, cause):
    cell = Rnn(MODEL.cells[0]).quantize(X).cell
    with pytest.raises(pydnn.InvalidArguments, match=cause):
        Cell(**cell.weights | cell.options | options)


def test_a_u8_cell_reads_its_input_through_the_map():
    attr = pydnn.Attr(data_scale=32, data_shift=128, weights_scales=64)
    arguments = MODEL.cells[0].weights | {"dtype": "u8", "attr": attr}
    mapped = Rnn(Cell("lbr_gru", **arguments, input_offset=[8] * 4, input_scale=[0.5] * 4))
    x = np.rint(X * 32) / 32
    assert_close(mapped(2 * x + 8), Rnn(Cell("lbr_gru", **arguments))(x), 0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"input_scale": [1, 1]}, r"input_scale: expected shape \(4,\)"),
        ({"input_offset": [0, 0, np.nan, 0]}, "input_offset: expected finite"),
        ({"input_scale": [1] * 4, "dtype": "f32", "attr": None}, "only with u8 and s8"),
    ],
)
def test_a_bad_input_map_is_refused(options, cause):
    arguments = MODEL.cells[0].weights | {"dtype": "u8", "attr": pydnn.Attr()} | options
    with pytest.raises(pydnn.InvalidArguments, match=cause):
        Cell("lbr_gru", **arguments)
