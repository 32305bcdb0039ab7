"""Mistakes that other libraries made, each reduced to a small case."""

import os

import numpy as np
import pytest

import pydnn
from pydnn.layers import Cell, Rnn, from_keras, from_onnx, from_torch
from tests.support.keras_models import randomized
from tests.support.models import (
    assert_close,
    normal,
    onnx_inputs,
    onnx_model,
    random_cell,
    random_state,
    run_onnxruntime,
)

frameworks = pytest.mark.frameworks
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Layer .* mask")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def keras():
    os.environ.setdefault("KERAS_BACKEND", "torch")
    return pytest.importorskip("keras")


@pytest.fixture
def run_node():
    pytest.importorskip("onnx")
    from pydnn.onnx import Backend

    return lambda *node, **attributes: Backend.run_model(*onnx_model(*node, **attributes))


def without_lbr(cell):
    bias = cell.weights["bias"]
    return Cell("gru", **cell.weights | {"bias": np.stack([bias[0], bias[1], bias[2] + bias[3]])})


@frameworks
@pytest.mark.filterwarnings("ignore")
def test_a_pytorch_gru_is_linear_before_reset(rng, tmp_path):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module, x = torch.nn.GRU(1, 32), normal(rng, 10, 1, 1)
    want = module(torch.from_numpy(x))[0].detach().numpy()
    torch.onnx.export(module, (torch.from_numpy(x),), tmp_path / "gru.onnx", dynamo=False)
    for model in from_torch(module), from_onnx(tmp_path / "gru.onnx"):
        assert model.cells[0].kind == "lbr_gru"
        assert_close(model(x), want, 1e-6)
        assert np.abs(Rnn(without_lbr(model.cells[0]))(x) - want).max() > 0.01


def test_lbr_biases_are_2_2_1_1():
    shapes = {"weight_ih": (24, 6), "weight_hh": (24, 8), "bias_ih": 24, "bias_hh": 24}
    (cell,) = from_torch({f"{k}_l0": np.ones(s, np.float32) for k, s in shapes.items()}).cells
    assert cell.weights["bias"][:, 0].tolist() == [2, 2, 1, 1]
    twos = Cell("lbr_gru", **cell.weights | {"bias": np.full((4, 8), 2.0)})
    first = [Rnn(c)(np.zeros((2, 6), np.float32))[0, 0] for c in (cell, without_lbr(cell), twos)]
    assert first == pytest.approx([0.1137867, 0.1149149, 0.1190742], abs=1e-6)


@frameworks
def test_the_two_rows_of_a_keras_gru_bias(keras, rng):
    layer, x = keras.layers.GRU(128), normal(rng, 2, 3, 4)
    layer.build(x.shape)
    given, own = randomized(layer).get_weights()[2].reshape(2, 3, 128)
    model = from_keras(layer)
    assert_close(model.cells[0].weights["bias"], np.stack([*(given + own)[:2], given[2], own[2]]))
    assert_close(model(x), keras.ops.convert_to_numpy(layer(x)))


def test_no_bias_is_a_zero_bias_on_every_call(rng):
    w, u, x = normal(rng, 2, 3, 3), normal(rng, 3, 3, 3), normal(rng, 3, 3, 2)
    layer, want = Rnn(Cell("lbr_gru", w, u)), Rnn(Cell("lbr_gru", w, u, np.zeros((4, 3))))(x)
    assert_close([layer(x) for _ in range(3)], [want] * 3, 1e-6)


@frameworks
def test_a_row_of_length_0(rng, run_node):
    inputs = onnx_inputs(rng, "RNN", 3, 2, 2, 3) | {"sequence_lens": np.int32([0, 3])}
    Y, Y_h = run_node("RNN", inputs)
    assert not Y[:, :, 0].any() and not Y_h[:, 0].any()
    assert_close([Y, Y_h], run_onnxruntime(*onnx_model("RNN", inputs)))
    start = inputs["initial_h"][0]
    y, (h,) = from_onnx(onnx_model("RNN", inputs)[0]).run(inputs["X"], (start,), [0, 3])
    assert_close((y, h), (Y[:, 0], np.stack([start[0], Y_h[0, 1]])))


@pytest.mark.parametrize("kind", ["gru", "lbr_gru", "lstm"])
def test_outputs_past_the_longest_row_are_0(rng, kind):
    cell, x, lengths = random_cell(rng, kind, 2, 3), normal(rng, 5, 2, 2), np.int32([3, 2])
    desc = pydnn.RnnDesc.from_sizes(
        kind, T=5, MB=2, SLC=2, DIC=3, with_lengths=True, with_src_iter=False
    )
    y = np.full((5, 2, 3), np.nan, np.float32)
    weights = {name: array[None, None] for name, array in cell.weights.items()}
    pydnn.rnn_fwd_pd(desc).create().execute(src_layer=x, lengths=lengths, dst_layer=y, **weights)
    assert not y[3:].any() and not y[2, 1].any() and y[:2].all()
    assert_close(Rnn(cell)(x, lengths=lengths), y)


@frameworks
def test_reverse_begins_at_the_last_valid_step(rng, run_node):
    both = onnx_inputs(rng, "GRU", 7, 3, 9, 5, D=2) | {"sequence_lens": np.int32([7, 4, 2])}
    half = both | {name: both[name][1:] for name in ("W", "R", "B", "initial_h")}
    Y, Y_h = run_node("GRU", both, direction="bidirectional")
    assert_close(run_node("GRU", half, direction="reverse"), (Y[:, 1:], Y_h[1:]))
    assert_close(
        (Y[:, 1:], Y_h[1:]), run_onnxruntime(*onnx_model("GRU", half, direction="reverse"))
    )


@frameworks
@pytest.mark.parametrize("N", [2, 3])
@pytest.mark.parametrize("op", ["RNN", "GRU", "LSTM"])
def test_layout_1(rng, run_node, op, N):
    inputs = onnx_inputs(rng, op, 3, N, 2, 3)
    want = run_onnxruntime(*onnx_model(op, inputs))[0].transpose(2, 0, 1, 3)
    inputs = {k: a if k in list("WRB") else a.swapaxes(0, 1) for k, a in inputs.items()}
    assert want.shape == (N, 3, 1, 3)
    assert_close(run_node(op, inputs, layout=1)[0], want)
    state = [inputs[name][:, 0] for name in ("initial_h", "initial_c") if name in inputs]
    assert_close(from_onnx(onnx_model(op, inputs, layout=1)[0])(inputs["X"], state), want[:, :, 0])


@frameworks
@pytest.mark.parametrize(
    ("op", "option"),
    [
        ("GRU", {"activations": ["HardSigmoid", "Tanh"]}),
        ("LSTM", {"activations": ["HardSigmoid", "Tanh", "Tanh"]}),
        ("GRU", {"clip": 0.1}),
        ("LSTM", {"input_forget": 1}),
    ],
)
def test_every_option_has_its_effect(rng, op, option):
    pytest.importorskip("onnx")
    inputs = {k: a for k, a in onnx_inputs(rng, op, 5, 2, 3, 4).items() if k in list("XWRB")}
    model, feeds = onnx_model(op, inputs, **option)
    y = from_onnx(model)(inputs["X"])
    assert_close(y, run_onnxruntime(model, feeds)[0][:, 0])
    assert np.abs(y - from_onnx(onnx_model(op, inputs)[0])(inputs["X"])).max() > 0.01


@frameworks
def test_keras_repeats_at_padding_and_onnx_gives_0(keras, rng):
    layer, x = keras.layers.LSTM(3, return_sequences=True), normal(rng, 1, 4, 2)
    layer.build(x.shape)
    W, R, b = (
        w.T.reshape(4, 3, -1)[[0, 3, 1, 2]].reshape(1, 12, -1)
        for w in randomized(layer).get_weights()
    )
    inputs = {"X": x.swapaxes(0, 1), "W": W, "R": R, "B": np.pad(b[..., 0], [(0, 0), (0, 12)])}
    mask = np.array([[True, True, False, False]])
    repeated, state = from_keras(layer).run(x, mask=mask)
    zeroed, final = from_onnx(onnx_model("LSTM", inputs)[0], batch_first=True).run(x, mask=mask)
    assert_close(repeated, keras.ops.convert_to_numpy(layer(x, mask=mask)))
    assert_close(
        (repeated, zeroed, state), (zeroed[:, [0, 1, 1, 1]], repeated * mask[..., None], final)
    )


def test_a_stateful_layer_does_not_go_back_to_its_initial_state(rng):
    cell = random_cell(rng, "lbr_gru", 4, 2, initial=[normal(rng, 2)])
    x = np.full((2, 1, 4), 0.5, np.float32)
    for start in None, random_state(rng, cell, 1):
        layer = Rnn(cell, stateful=True)
        assert_close(np.concatenate([layer(x[:1], start), layer(x[1:])]), Rnn(cell)(x, start))


@frameworks
@pytest.mark.parametrize(("version", "want"), [("2.15.0", 0.7), ("3.0.0", 2 / 3)])
def test_hard_sigmoid_goes_by_the_version_of_the_file(keras, tmp_path, version, want):
    layer = keras.layers.SimpleRNN(1, activation="hard_sigmoid", kernel_initializer="ones")
    keras.Sequential([keras.Input((1, 1)), layer]).save(tmp_path / "model.h5")
    with pytest.importorskip("h5py").File(tmp_path / "model.h5", "r+") as file:
        file.attrs["keras_version"] = version
    assert_close(from_keras(tmp_path / "model.h5")(np.ones((1, 1), np.float32)), np.array([want]))


@frameworks
def test_every_layer_of_a_state_dict_is_loaded_or_named(rng):
    torch = pytest.importorskip("torch")
    module, x = torch.nn.GRU(4, 4, 2), normal(rng, 3, 4)
    weights = module.state_dict()
    assert_close(from_torch(weights)(x), module(torch.from_numpy(x))[0].detach().numpy())
    with pytest.raises(pydnn.InvalidArguments, match=r"unused.*weight_ih_l2"):
        from_torch({key.replace("l1", "l2"): value for key, value in weights.items()})


@pytest.mark.parametrize("direction", ["left2right", "concat"])
@pytest.mark.parametrize("kind", ["lstm", "gru", "lbr_gru"])
def test_gradients_of_three_layers(kind, direction):
    from pydnn.testing import check_rnn

    desc = pydnn.RnnDesc.from_sizes(kind, T=3, MB=2, SLC=3, DIC=3, L=3, direction=direction)
    report = check_rnn(desc)
    assert report.ok, report


@pytest.mark.parametrize("z", [88, 89, 2000, -88, -89, -2000])
def test_gates_saturate(z):
    x, one = np.full((1, 1, 1), z, np.float32), np.ones((1, 1, 1), np.float32)
    assert_close(Rnn(Cell("vanilla_rnn", one, one, activation="logistic"))(x), one * (z > 0), 1e-6)
    for kind, gates in ("gru", 3), ("lbr_gru", 3), ("lstm", 4):
        w = np.ones((1, 1, 1, gates, 1), np.float32)
        args = {"src_layer": x, "weights_layer": w, "weights_iter": w}
        pd = pydnn.rnn_fwd_pd(pydnn.RnnDesc(kind, **args), "forward_training")
        out = pd.create().execute(**args)
        want = np.tanh(1) * (z > 0) if kind == "lstm" else -1 * (z < 0)
        assert_close(out["dst_layer"], one * want, 1e-6)
        grads = pydnn.rnn_bwd_pd(pd).create().execute(**args, **out, diff_dst_layer=one)
        assert all(np.isfinite(grad).all() for grad in grads.values())


def test_a_state_of_the_wrong_width(rng):
    with pytest.raises(pydnn.InvalidArguments, match=r"400\), got \(1, 300\)"):
        Rnn(random_cell(rng, "gru", 2, 400))(normal(rng, 3, 1, 2), (normal(rng, 1, 300),))
