"""Every cell, direction and option against the f64 reference and finite differences."""

import numpy as np
import pytest

import pydnn
from pydnn.rnn.activations import PARAMETERS
from pydnn.testing.data import generate
from tests.support.rnn import (
    CELLS,
    DIRECTIONS,
    assert_close,
    assert_correct,
    assert_same,
    each_cell,
    each_impl,
    infer,
    primitives,
    small,
    train,
)

pytestmark = each_impl

COMMON = {
    "plain": {},
    "no_bias": {"with_bias": False},
    "no_src_iter": {"with_src_iter": False},
    "no_dst_iter": {"with_dst_iter": False},
    "lengths": {"with_lengths": True},
    "clip": {"clip": 0.6},
}
SPECIAL = {
    "vanilla_rnn": {
        "relu": {"activation": "relu"},
        "relu_slope": {"activation": "relu", "alpha": 0.25},
        "relu_negative_slope": {"activation": "relu", "alpha": -0.5},
        "logistic": {"activation": "logistic"},
    },
    "lstm": {
        "peephole": {"with_peephole": True},
        "projection": {"with_projection": True, "DHC": 7},
        "input_forget": {"input_forget": True},
        "everything": {
            "with_peephole": True, "with_projection": True, "DHC": 3, "with_lengths": True,
            "input_forget": True, "clip": 0.6,
        },
    },
}  # fmt: skip
LINEAR = {"vanilla_rnn": [0.7], "lstm": [0.5, 0.7, 1.1, 0.9, 1.2]}


def options_of(cell):
    linear = {"linear": {"linear_scales": LINEAR.get(cell, [0.5, 0.7, 1.1])}}
    return COMMON | linear | SPECIAL.get(cell, {})


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(("cell", "option"), [(c, o) for c in CELLS for o in options_of(c)])
def test_three_layers(cell, option, direction, impl):
    assert_correct(small(cell, L=3, direction=direction, **options_of(cell)[option]), impl)


@each_cell
def test_element_by_element(cell, impl):
    lstm = {"with_peephole": True, "with_projection": True, "DHC": 4} if cell == "lstm" else {}
    assert_correct(small(cell, L=2, SLC=3, DIC=3, direction="concat", **lstm), impl, full=True)


@pytest.mark.parametrize("name", PARAMETERS)
@pytest.mark.parametrize(("cell", "roles"), [("vanilla_rnn", 1), ("gru", 2), ("lstm", 3)])
def test_activations_in_every_role(cell, roles, name, impl):
    entry = (name, *(0.3, 0.6)[: len(PARAMETERS[name])])
    assert_correct(small(cell, L=2, activations=[entry] * roles), impl)


@pytest.mark.parametrize(
    ("cell", "activations"),
    [("lbr_augru", ["hard_sigmoid", "relu"]), ("lstm", ["hard_sigmoid", "softsign", "elu"])],
)
def test_mixed_activations_with_clip(cell, activations, impl):
    assert_correct(small(cell, L=2, activations=activations, clip=0.8, direction="sum"), impl)


@pytest.mark.parametrize("cell", ["vanilla_rnn", "lstm"])
@pytest.mark.parametrize("SIC", [2, 19])
def test_one_step_from_a_state_of_another_width(cell, SIC, impl):
    assert_correct(small(cell, T=1, L=2, SIC=SIC, direction="concat"), impl)


@each_cell
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_ragged_row_equals_that_row_alone(cell, direction, impl):
    desc = small(cell, T=5, L=2, direction=direction, with_lengths=True)
    inputs, diff_dst, _ = generate(desc)
    inputs["lengths"] = lengths = np.array([2, 0, 5, 1], np.int32)
    tensors, padding = inputs | diff_dst, np.arange(5)[:, None] >= lengths
    for name in tensors.keys() & {"src_layer", "attention", "diff_dst_layer"}:
        tensors[name][padding] = np.nan
    got = train(desc, inputs, diff_dst, impl)

    def part(name, array, row):
        if name.endswith(("src_layer", "dst_layer", "attention")):
            return array[: lengths[row], row : row + 1]
        return array[:, :, row : row + 1] if name.endswith(("_iter", "_c")) else array

    def is_weight(name):
        return "weights" in name or "bias" in name

    # One row of a tensor may be small by cancellation, while its rounding errors are not. So the
    # rows are put together, and each tensor is compared as a whole.
    want = {name: np.zeros_like(array) for name, array in got.items()}
    for row, T in enumerate(lengths):
        own = {n: x if is_weight(n) else part(n, x, row) for n, x in tensors.items()}
        own_diffs = {name: own.pop(name) for name in diff_dst}
        del own["lengths"]
        alone = train(small(cell, T=T, MB=1, L=2, direction=direction), own, own_diffs, "ref")
        for name, whole in want.items():
            (whole if is_weight(name) else part(name, whole, row))[...] += alone[name]
    assert_close(got, want)
    for name in got.keys() & {"dst_layer", "diff_src_layer", "diff_attention"}:
        assert (got[name][padding] == 0).all(), name


@each_cell
def test_backward_never_reads_the_slots_of_ended_rows(cell, impl):
    desc = small(cell, L=2, direction="concat", with_lengths=True)
    inputs, diff_dst, _ = generate(desc)
    inputs["lengths"] = np.array([1, 0, 3, 2], np.int32)
    forward, backward = primitives(desc, impl)
    dst = forward.execute(**inputs)
    want = backward.execute(**inputs, **dst, **diff_dst)
    layout = pydnn.rnn_fwd_pd(desc, "forward_training", impl=impl).ws_layout
    for row, T in enumerate(inputs["lengths"]):
        layout.view(dst["workspace"], "gates")[:, :, T:, row] = np.nan
        layout.view(dst["workspace"], "states")[:, :, T + 1 :, :, row] = np.nan
    layout.view(dst["workspace"], "states")[0] = np.nan
    layout.view(dst["workspace"], "diff_states")[...] = np.nan
    assert_same(backward.execute(**inputs, **dst, **diff_dst), want)


@each_cell
def test_no_steps_pass_the_state_through(cell, impl):
    desc = small(cell, T=0, L=2, direction="concat")
    inputs, diff_dst, _ = generate(desc)
    got = train(desc, inputs, diff_dst, impl)
    assert got["dst_layer"].shape == (0, 4, 10)
    assert_same(got, {"dst_iter": inputs["src_iter"], "diff_src_iter": diff_dst["diff_dst_iter"]})
    assert_same(infer(desc, inputs, impl), {"dst_iter": inputs["src_iter"]})
    assert not got["diff_weights_iter"].any()


@each_cell
@pytest.mark.parametrize("with_lengths", [False, True])
def test_no_rows(cell, with_lengths, impl):
    desc = small(cell, MB=0, with_lengths=with_lengths)
    got = train(desc, *generate(desc)[:2], impl)
    assert got["dst_layer"].shape == (3, 0, 5)
    assert not got["diff_weights_layer"].any() and not got["diff_bias"].any()
