"""Values worked out by hand, for what no golden file covers. The oracle shares ref's equations."""

import math

import numpy as np
import pytest

from pydnn.testing.data import generate
from tests.support.rnn import assert_same, each_cell, each_impl, infer, small, train

pytestmark = [each_impl, pytest.mark.filterwarnings("error")]

FORMULAS = [
    ("logistic", lambda x: 1 / (1 + np.exp(-x))),
    ("Tanh", np.tanh),
    ("Relu", lambda x: np.maximum(x, 0)),
    ("LeakyRelu", lambda x: np.maximum(x, 0.01 * x)),
    ("ThresholdedRelu", lambda x: x * (x > 1)),
    (("affine", 2, -1), lambda x: 2 * x - 1),
    (("scaled_tanh", 2, 0.5), lambda x: 2 * np.tanh(x / 2)),
    ("HardSigmoid", lambda x: np.clip(0.2 * x + 0.5, 0, 1)),
    (("hard_sigmoid", 1 / 6, 0.5), lambda x: np.clip(x / 6 + 0.5, 0, 1)),
    (("elu", 0.5), lambda x: np.where(x > 0, x, (np.exp(x) - 1) / 2)),
    ("softsign", lambda x: x / (1 + abs(x))),
    ("softplus", lambda x: np.log(1 + np.exp(x))),
]


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def apply(x, impl, **options):
    """φ(x) and its slope, from a vanilla cell of one unit."""
    desc = small(
        "vanilla_rnn", T=1, MB=len(x), SLC=1, DIC=1, with_bias=False, with_src_iter=False, **options
    )
    one, x = np.ones((1,) * 5, np.float32), np.array(x, np.float32).reshape(1, -1, 1)
    inputs = {"src_layer": x, "weights_layer": one, "weights_iter": one}
    got = train(desc, inputs, {"diff_dst_layer": np.ones_like(x)}, impl)
    return got["dst_layer"].ravel(), got["diff_src_layer"].ravel()


def one_unit(cell, impl, values, **options):
    """One step without weights, so that the bias is each gate's input."""
    desc = small(cell, T=1, MB=1, SLC=1, DIC=1, **options)
    inputs = {name: np.zeros_like(x) for name, x in generate(desc).inputs.items()}
    for name, value in values.items():
        inputs[name].flat = value
    return {name: x.item() for name, x in infer(desc, inputs, impl).items()}


@pytest.mark.parametrize(("entry", "formula"), FORMULAS, ids=[str(e) for e, _ in FORMULAS])
def test_activation(entry, formula, impl):
    x = np.arange(-64, 65) / 8
    np.testing.assert_allclose(apply(x, impl, activations=[entry])[0], formula(x), 2e-6, 1e-6)


@pytest.mark.parametrize("entry", [entry for entry, _ in FORMULAS], ids=str)
def test_nan_passes_through_every_activation(entry, impl):
    y, _ = apply([np.nan, 1], impl, activations=[entry])
    assert np.isnan(y).tolist() == [True, False]


@pytest.mark.parametrize(
    ("name", "low"), [("logistic", 0), ("tanh", -1), ("hard_sigmoid", 0), ("softsign", -1)]
)
def test_huge_inputs_saturate(name, low, impl):
    x = np.array([1e9, 3e38, np.inf, *([] if name == "softsign" else [88, 89, 2000])])
    y, slope = apply([*x, *-x], impl, activations=[name])
    np.testing.assert_allclose(y, [1] * len(x) + [low] * len(x), 0, 1e-6)
    np.testing.assert_allclose(slope, 0, 0, 2e-6)


def test_relu_of_infinity(impl):
    assert apply([-np.inf, np.inf], impl, activation="relu")[0].tolist() == [0, np.inf]


def test_clip_stops_the_gradient_and_lets_nan_through(impl):
    y, slope = apply([-3, 0.25, 3, np.nan], impl, clip=0.5)
    np.testing.assert_allclose(y, np.tanh([-0.5, 0.25, 0.5, np.nan]), 2e-6)
    np.testing.assert_allclose(slope[:3], [0, 1 - math.tanh(0.25) ** 2, 0], 2e-6)


def test_lstm_clips_after_the_peephole_and_leaves_c_alone(impl):
    values = {"bias": [0.1, 0.2, -2, 0.3], "weights_peephole": [1, -1, -1], "src_iter_c": 6}
    got = one_unit("lstm", impl, values, clip=0.5, with_peephole=True)
    c = sigmoid(-0.5) * 6 + sigmoid(0.5) * math.tanh(-0.5)
    assert got["dst_iter_c"] == pytest.approx(c, 1e-5)
    assert got["dst_layer"] == pytest.approx(sigmoid(-0.5) * math.tanh(c), 1e-5)


def test_coupled_forget_gate_is_one_minus_the_input_gate(impl):
    got = one_unit("lstm", impl, {"bias": [1, 9, 0.5, 0], "src_iter_c": 2}, input_forget=True)
    c = (1 - sigmoid(1)) * 2 + sigmoid(1) * math.tanh(0.5)
    assert got["dst_iter_c"] == pytest.approx(c, 1e-5)


def test_lstm_roles_are_gates_candidate_output(impl):
    values = {"bias": [1, -1, 3, 2], "src_iter_c": 2}
    got = one_unit("lstm", impl, values, activations=["hard_sigmoid", "relu", "softsign"])
    c = 0.3 * 2 + 0.7 * 3
    assert got["dst_layer"] == pytest.approx(0.9 * c / (1 + c), 1e-5)


def test_linear_mode_scales_each_gate(impl):
    values = {"bias": [1, 2, 3, 4], "src_iter_c": 5}
    got = one_unit("lstm", impl, values, linear_scales=[0.5, 0.25, 2, 0.125, 3])
    assert got["dst_layer"] == pytest.approx(0.5 * 3 * (0.5 * 5 + 0.5 * 6), 1e-6)


@pytest.mark.parametrize("cell", ["augru", "lbr_augru"])
def test_attention_weakens_the_update_gate(cell, impl):
    got = one_unit(cell, impl, {"bias": [1, 0, 0.5, 0], "attention": 0.25, "src_iter": 2})
    keep = (1 - 0.25) * sigmoid(1)
    assert got["dst_layer"] == pytest.approx(keep * 2 + (1 - keep) * math.tanh(0.5), 1e-5)


@each_cell
@pytest.mark.parametrize("poison", [np.nan, np.inf, -3e38])
def test_poison_stays_in_its_row(cell, poison, impl):
    desc = small(cell, MB=9, L=2)
    inputs, diff_dst, _ = generate(desc)
    clean = train(desc, inputs, diff_dst, impl)
    inputs["src_layer"][1, 4, 2] = poison
    got = train(desc, inputs, diff_dst, impl)
    by_row = [name for name in got if "weights" not in name and name != "diff_bias"]
    assert_same(*({n: np.delete(run[n], 4, -2) for n in by_row} for run in (got, clean)))
    assert (got["dst_layer"][0] == clean["dst_layer"][0]).all()
    later = got["dst_layer"][1:, 4]
    assert np.isnan(later).all() if np.isnan(poison) else (np.abs(later) <= 1 + 1e-6).all()
