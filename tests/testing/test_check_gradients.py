import numpy as np
import pytest

from pydnn import InvalidArguments
from pydnn.testing import check_gradients

pytestmark = pytest.mark.filterwarnings("error")
each_form = pytest.mark.parametrize("full", [False, True], ids=["quick", "full"])


def loss(x, w):
    return np.tanh(x @ w).sum()


def problem(dtype=np.float64):
    rng = np.random.default_rng(0)
    x, w = rng.uniform(-1, 1, (2, 6, 6)).astype(dtype)
    d = 1 - np.tanh(x @ w) ** 2
    return {"x": x, "w": w}, {"x": d @ w.T, "w": x.T @ d}


@each_form
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_right_gradients_pass(dtype, full):
    inputs, grads = problem(dtype)
    report = check_gradients(loss, inputs, grads, full=full)
    assert report and report.ok and [row.tensor for row in report.rows] == ["x", "w"]
    assert (inputs["x"] == problem(dtype)[0]["x"]).all()


def one_element(value):
    def spoil(grad):
        grad[2, 3] = value
        return grad

    return spoil


@each_form
@pytest.mark.parametrize(
    "spoil",
    [lambda g: 1.001 * g, np.transpose, np.zeros_like, *map(one_element, (0, np.nan, np.inf))],
    ids=["scaled", "transposed", "zeros", "hole", "nan", "inf"],
)
def test_a_wrong_gradient_is_named(spoil, full):
    inputs, grads = problem()
    report = check_gradients(loss, inputs, grads | {"w": spoil(grads["w"])}, full=full)
    assert not report and [row.tensor for row in report.failures] == ["w"]
    assert [line.split()[-1] for line in str(report).splitlines()[2:]] == ["ok", "FAILED"]


def test_the_full_form_gives_the_element_and_both_values():
    inputs, grads = problem()
    right, grads["x"][2, 3] = grads["x"][2, 3], 5
    [row] = check_gradients(loss, inputs, grads, full=True).failures
    assert (row.index, row.got, row.want) == ((2, 3), 5, pytest.approx(right))


@each_form
def test_a_loss_that_is_nan_fails(full):
    assert not check_gradients(lambda x: np.nan * x.sum(), np.ones(3), np.ones(3), full=full)


def test_forms_of_arguments():
    inputs, grads = problem()
    (x, w), (diff_x, diff_w) = inputs.values(), grads.values()
    assert check_gradients(loss, [x, w], [diff_x, diff_w])
    assert check_gradients(loss, (x, w), (None, diff_w))
    assert check_gradients(lambda x: loss(x, w), x, diff_x)
    assert check_gradients(lambda arrays: loss(**arrays), inputs, grads)
    assert check_gradients(lambda x, at: x[at] ** 2, {"x": [3.0], "at": 0}, {"x": [6.0]})
    assert check_gradients(lambda x: x**2, 3.0, 6.0) and not check_gradients(np.square, 3.0, 5.0)


@each_form
@pytest.mark.parametrize("scale", [1e-3, 1, 1e6])
def test_the_step_follows_the_input(scale, full):
    x = scale * np.arange(1.0, 9)
    assert check_gradients(lambda x: np.log(x).sum(), x, 1 / x, full=full)
    assert not check_gradients(lambda x: np.log(x).sum(), x, 1.01 / x, full=full)


@each_form
def test_zero_and_empty_gradients_can_be_right(full):
    arrays = [np.zeros(3), np.zeros(0)]
    assert check_gradients(lambda x, y: np.cos(x).sum() + y.sum(), arrays, arrays, full=full)


@pytest.mark.parametrize(
    ("f", "grads", "message"),
    [
        (loss, {"y": 0}, "grads: expected one of x, w"),
        (loss, {}, "grads: expected at least one"),
        (loss, {"x": np.zeros(6)}, r"grads, x: expected shape \(6, 6\), got \(6,\)"),
        (loss, {"x": np.zeros((6, 6), complex)}, "expected real numbers"),
        (lambda x, w: x @ w, None, "f: expected it to return one float64"),
        (lambda x, w: np.float32(loss(x, w)), None, "got float32"),
        (None, None, "f: expected a function"),
    ],
)
def test_refusals(f, grads, message):
    inputs, right = problem()
    with pytest.raises(InvalidArguments, match=message):
        check_gradients(f, inputs, right if grads is None else grads)
