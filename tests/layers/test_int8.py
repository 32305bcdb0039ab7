"""Layers under fpmath="int8", at sizes where their products are of integers."""

import pickle

import numpy as np
import pytest

import pydnn
from pydnn.layers import Bidirectional, Cell, Rnn, Stack, load, save
from tests.support.models import assert_close, fitted_to, normal, random_cell, random_state

KINDS = ["vanilla_rnn", "lstm", "gru", "lbr_gru", "augru", "lbr_augru"]


def cell(kind, seed=0, C=50, H=75, **options):
    whole = random_cell(np.random.default_rng(seed), kind, C, H, **options)
    return Cell(kind, **{name: w / 5 for name, w in whole.weights.items()})


def error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def assert_runs_its_codes(model, **call):
    small = model.astype("f32", fpmath="int8")
    assert {each.weights["weights_iter"].dtype for each in small.cells} == {np.dtype("i1")}
    (y, state), (exact, exact_state) = (m.run(**call) for m in (small, small.astype("f32")))
    assert 1e-4 < error(y, model(**call)) < 0.02
    for got, want in zip((y, *state), (exact, *exact_state), strict=True):
        assert_close(got, want, 1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_cell(kind):
    rng, model = np.random.default_rng(1), Rnn(cell(kind), go_backwards=kind == "gru")
    for T, N in (9, 5), (1, 1), (3, 21):
        extra = {"attention": rng.random((T, N, 1), "f")} if "augru" in kind else {}
        x, state = normal(rng, T, N, 50, scale=1), random_state(rng, model, N)
        assert_runs_its_codes(model, x=x, state=state, **extra)


def test_two_directions_with_a_projection_lengths_and_strides():
    model = Bidirectional(*(cell("lstm", seed, P=40) for seed in (1, 2)), batch_first=True)
    x = normal(np.random.default_rng(2), 4, 7, 100, scale=1)[..., ::2]
    assert_runs_its_codes(model, x=x, lengths=[7, 0, 3, 1])
    assert model.astype("f32", fpmath="int8")(x[:, :0]).shape == (4, 0, 80)


def test_quantize_is_the_same_and_a_stream_equals_one_call():
    model, x = Rnn(cell("lstm"), stateful=True), normal(np.random.default_rng(3), 20, 2, 50)
    stream = model.astype("f32", fpmath="int8")
    frames = np.concatenate([stream(frame[None]) for frame in x])
    assert_close(frames, model.quantize(x * 3)(x), 1e-4)


def readings(seed, T=30, N=4):
    """Each of 50 channels has a spread of 1, and a mean of up to 2,000."""
    noise = normal(np.random.default_rng(seed), T, N, 50, scale=1)
    return noise + np.linspace(-500, 2000, 50, dtype="f")


def assert_needs_and_gets_centring(model, seen, **call):
    small, want = model.quantize(seen), model(**call)
    assert (
        error(small(**call), want) < 0.02 < error(model.astype("f32", fpmath="int8")(**call), want)
    )
    assert {w.dtype for c in small.cells for w in c.weights.values() if w.ndim == 3} == {
        np.dtype("i1")
    }
    return small


@pytest.mark.parametrize("kind", KINDS)
def test_quantize_centres_inputs_that_are_far_from_0(kind):
    model = Rnn(fitted_to(readings(0), cell(kind)))
    extra = {"attention": np.full((30, 4), 0.3, "f")} if "augru" in kind else {}
    assert_needs_and_gets_centring(model, {"x": readings(0), **extra}, x=readings(1), **extra)


def test_padding_and_a_rare_peak_do_not_move_the_centre():
    model = Bidirectional(*(fitted_to(readings(0), cell("gru", seed)) for seed in (1, 2)))
    seen, mask = readings(0), np.random.default_rng(2).random((30, 4)) < 0.3
    seen[~mask], mask[-1, 0], seen[-1, 0] = np.nan, True, 1e5
    assert_needs_and_gets_centring(model, {"x": seen, "mask": mask}, x=readings(1))


def test_an_inner_layer_is_centred_too():
    """The first layer, which has no bias, lifts a signal by a constant channel."""
    x = normal(np.random.default_rng(0), 30, 4, 2, scale=1)
    x[..., 1] = 1000
    W = np.stack([np.linspace(1, 2, 50, dtype="f"), np.linspace(1, 2, 50, dtype="f")[::-1]])[
        :, None
    ]
    lift = Rnn(Cell("vanilla_rnn", W, np.zeros((50, 1, 50), "f"), activation="relu"))
    model = Stack([lift, fitted_to(lift(x), cell("lstm"))])
    small = model.quantize(x)
    assert error(small(x), model(x)) < 0.02 < error(model.astype("f32", fpmath="int8")(x), model(x))
    assert small.cells[1].weights["weights_layer"].dtype == np.int8


def test_a_centred_model_streams_saves_and_widens(tmp_path):
    model, x = Rnn(fitted_to(readings(0), cell("lstm"))), readings(1)
    small = model.quantize(readings(0))
    save(small, tmp_path / "small")
    stream = load(tmp_path / "small", stateful=True)
    assert_close(np.concatenate([stream(frame[None]) for frame in x]), small(x), 1e-4)
    assert np.array_equal(pickle.loads(pickle.dumps(small))(x), small(x))
    assert error(small.astype("f32")(x), small(x)) < 0.002


def test_the_file_is_a_quarter_as_large(tmp_path):
    model, x = Rnn(cell("gru", C=256, H=256)), normal(np.random.default_rng(4), 3, 1, 256)
    small = model.astype("f32", fpmath="int8")
    for name, each in ("f32", model), ("int8", small):
        save(each, tmp_path / name)
    assert (tmp_path / "int8").stat().st_size < 0.27 * (tmp_path / "f32").stat().st_size
    assert np.array_equal(load(tmp_path / "int8")(x), small(x))


def test_few_weights_stay():
    model, x = Rnn(cell("gru", C=8, H=16)), normal(np.random.default_rng(5), 3, 1, 8)
    assert model.quantize(x).quantization.max_error == 0


def test_arguments_are_checked():
    small = Rnn(cell("gru")).astype("f32", fpmath="int8")
    with pytest.raises(pydnn.InvalidArguments, match="x: expected type float32"):
        small(np.zeros((3, 1, 50)))
