"""`check_rnn` says where a user's kernel goes wrong, and names the mistake."""

import numpy as np
import pytest

import pydnn
from pydnn.testing import check_rnn
from pydnn.testing.data import generate
from pydnn.testing.mistakes import Mistake
from pydnn.testing.oracle import Oracle
from pydnn.testing.places import Place
from tests.support.rnn import as_users_kernels, assert_close, each_cell, small

pytestmark = pytest.mark.filterwarnings("error")
GATED = ("weights_layer", "weights_iter", "bias")


def misreading(kernel, names, change):
    return lambda **t: kernel(**t | {name: change(t[name].copy()).copy() for name in names})


def spoiling(kernel, **changes):
    def call(**tensors):
        results = kernel(**tensors)
        return results | {name: change(results[name]) for name, change in changes.items()}

    return call


def bumped(*index, by=0.1):
    def change(array):
        array[index] += by
        return array

    return change


def by_hand(fault):
    """A bidirectional vanilla RNN with lengths, as someone might write it."""

    def rows(t):
        T, MB, _ = t["src_layer"].shape
        for d, n in np.ndindex(2, MB):
            steps = range(T if d and fault == "padding" else t["lengths"][n])[:: 1 - 2 * d]
            W, U, h = t["weights_layer"][0, d, :, 0], t["weights_iter"][0, d, :, 0], []
            h.append(t["src_iter"][0, d, n])
            for k in steps:
                h.append(np.tanh(t["src_layer"][k, n] @ W + h[-1] @ U + t["bias"][0, d, 0]))
            yield d, n, steps, W, U, h

    def forward(**t):
        y, final = np.zeros((*t["src_layer"].shape[:2], 2, 5)), np.zeros((1, 2, 4, 5))
        for d, n, steps, _, _, h in rows(t):
            for k, state in zip(sorted(steps) if fault == "flip" else steps, h[1:], strict=True):
                y[k, n, d] = state
            final[0, d, n] = h[-1]
        return {"dst_layer": y.reshape(*y.shape[:2], 10), "dst_iter": final}

    def backward(**t):
        diff_x, diff_U = np.zeros_like(t["src_layer"]), np.zeros_like(t["weights_iter"])
        for d, n, steps, W, U, h in rows(t):
            dh, own = t["diff_dst_iter"][0, d, n], 0
            for index, k in reversed(list(enumerate(steps))):
                dy = t["diff_dst_layer"][k, n, 5 * d : 5 * d + 5]
                is_lost = fault == "dh" or (fault == "final" and k == steps[-1])
                dz = (dy if is_lost else dh + dy) * (1 - h[index + 1] ** 2)
                diff_x[k, n] = W @ dz + (fault != "directions") * diff_x[k, n]
                own, dh = np.outer(h[index], dz) + (fault != "steps") * own, U @ dz
            diff_U[0, d, :, 0] += own
        return {"diff_src_layer": diff_x, "diff_weights_iter": diff_U}

    return forward, backward


RAGGED = small("vanilla_rnn", T=6, direction="concat", with_lengths=True)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("padding", "starts in the padding"),
        ("flip", "not put back"),
        ("steps", "overwritten where they should add up: the weights' hold the first step"),
        ("directions", "the input's holds the last direction"),
        ("dh", "replaces what later steps send back"),
        ("final", "diff_dst_layer replaces diff_dst_iter"),
    ],
)
def test_wrong_loops_are_named(fault, words):
    report = check_rnn(RAGGED, *by_hand(fault))
    assert not report and words in report.mistakes[0] and words in str(report)


def test_some_gradients_are_enough():
    report = check_rnn(RAGGED, *by_hand(None), full=True)
    assert report and not report.places and not report.mistakes
    assert report.unchecked == ("diff_src_iter", "diff_weights_layer", "diff_bias")
    assert "Not checked: diff_src_iter, diff_weights_layer, diff_bias" in str(report)
    with pytest.raises(pydnn.InvalidArguments, match=r"some of diff_src_layer.*'diff_x'"):
        check_rnn(RAGGED, backward=lambda **t: {"diff_x": t["src_layer"]})


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize(
    ("cell", "names", "change", "words"),
    [
        ("gru", GATED, lambda w: w[..., [1, 0, 2], :], "reset, update, candidate (as in PyTorch)"),
        ("lstm", GATED, lambda w: w[..., [0, 2, 3, 1], :], "input, output, forget, candidate"),
        ("lstm", GATED, lambda w: w[..., ::-1, :], "order is taken for output, candidate, forget"),
        ("gru", ["bias"], lambda w: w[..., [1, 0, 2], :], "candidate, in bias"),
        ("lstm", ["weights_iter"], lambda w: w.swapaxes(2, 4), "transposed weights: weights_iter"),
        ("gru", GATED[:1], lambda w: w.reshape(2, 2, 15, 5).mT.reshape(w.shape), "transposed"),
        (
            "lbr_gru",
            ["bias"],
            lambda b: b * np.float32([[1], [1], [1], [0]]),
            "second bias is miss",
        ),
        ("lstm", ["src_iter_c"], np.zeros_like, "initial state is ignored"),
    ],
)
def test_misread_tensors_are_named(cell, names, change, words, dtype):
    desc = small(cell, L=2, direction="sum", dtype=dtype)
    (mistake,) = check_rnn(desc, misreading(as_users_kernels(desc)[0], names, change)).mistakes
    assert words in mistake


def test_the_other_gru_variant_is_named_both_ways():
    plain, lbr = small("gru"), small("lbr_gru")
    fold = np.float32([[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 1]])
    forward, backward = (misreading(k, ["bias"], fold.__matmul__) for k in as_users_kernels(plain))
    report = check_rnn(lbr, forward, spoiling(backward, diff_bias=fold.T.__matmul__))
    assert [mistake[:27] for mistake in report.mistakes] == ["the other GRU variant, gru:"]
    forward = misreading(as_users_kernels(lbr)[0], ["bias"], np.eye(4, 3, dtype="f").__matmul__)
    assert "the other GRU variant, lbr_gru" in check_rnn(plain, forward).mistakes[0]


def test_a_gradient_alone_may_be_transposed():
    backward = spoiling(as_users_kernels(small())[1], diff_weights_iter=lambda w: w.swapaxes(2, 4))
    (mistake,) = check_rnn(small(), backward=backward).mistakes
    assert mistake == "transposed weights: weights_iter, in the gradients only"


def test_padding_that_is_not_cleared():
    forward = spoiling(by_hand(None)[0], dst_layer=lambda y: np.where(y == 0, np.nan, y))
    assert "padding is not cleared" in check_rnn(RAGGED, forward).mistakes[0]


@pytest.mark.parametrize(("direction", "d"), [("concat", 0), ("concat", 1), ("sum", 1)])
def test_the_first_step_layer_and_direction(direction, d):
    """A wrong x at steps 2 and 4 of one direction; and a wrong bias in a middle layer."""
    desc = small("lstm", T=7, L=3, direction=direction)
    forward = as_users_kernels(desc)[0]

    def with_wrong_x(**t):
        only = t | {"weights_layer": t["weights_layer"].copy()}
        only["weights_layer"][-1, 1 - d] = 0  # the other direction's output no longer sees x
        right, wrong = forward(**only), misreading(forward, ["src_layer"], bumped([2, 4]))(**only)
        results = forward(**t)
        for name in "dst_iter", "dst_iter_c":
            results[name][:, d] = wrong[name][:, d]
        return results | {
            "dst_layer": results["dst_layer"] + wrong["dst_layer"] - right["dst_layer"]
        }

    report = check_rnn(desc, with_wrong_x)
    assert report.places["dst_layer"] == Place(4 if d else 2, 0, d) and not report.mistakes
    report = check_rnn(desc, misreading(forward, ["bias"], bumped(1, d)))
    assert f"dst_layer first differs at step {6 * d}, layer 1, direction {d}" in str(report)
    assert report.places["dst_iter_c"] == Place(None, 1, d)


def test_gradients_are_followed_from_the_top_and_the_end():
    desc = small("gru", T=6, L=3, direction="concat")
    backward = spoiling(
        as_users_kernels(desc)[1],
        diff_src_layer=bumped([1, 3], 2),
        diff_weights_iter=bumped([0, 1], 0, 4, [2, 1]),
        diff_bias=lambda b: bumped(1, 0, 2, by=np.nan)(bumped(1, 0, 0)(b)),
    )
    assert check_rnn(desc, backward=backward).places == {
        "diff_src_layer": Place(3, 1, 0),
        "diff_weights_iter": Place(None, 1, 0, ("reset",)),
        "diff_bias": Place(None, 1, 0, ("candidate", "update")),
    }


@each_cell
@pytest.mark.parametrize("direction", ["right2left", "sum"])
def test_without_a_mistake_the_unrolled_loops_are_the_reference(cell, direction):
    lstm = {"with_peephole": True, "with_projection": True, "DHC": 7} if cell == "lstm" else {}
    desc = small(cell, L=2, direction=direction, with_lengths=True, dtype="f64", **lstm)
    oracle = Oracle(desc, data := generate(desc))
    assert_close(Mistake("").results(desc, data.attr, data.inputs, None), oracle.outputs)
    gradients = Mistake("").results(desc, data.attr, data.inputs, data.diff_dst)
    assert_close(gradients, oracle.gradients)
