"""Layers under fpmath="int8", at sizes where their products are of integers."""

import numpy as np
import pytest

import pydnn
from pydnn.layers import Bidirectional, Cell, Rnn, load, save
from tests.support.models import assert_close, normal, random_cell, random_state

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
