import numpy as np
import pytest

from pydnn import InvalidArguments, Unimplemented, layers
from pydnn.fixed import QuantizationWarning, quantize

pytestmark = pytest.mark.filterwarnings("error::pydnn.fixed.QuantizationWarning")

KINDS = "vanilla_rnn", "lbr_gru", "lstm"
X = np.random.default_rng(1).normal(size=(30, 4, 6)).astype(np.float32)
STEP = 2.0**-7


def weights(kind, H=16, F=6):
    rng, G = np.random.default_rng(0), 1 if kind == "vanilla_rnn" else 4 if kind == "lstm" else 3
    shapes = (F, G, H), (H, G, H), (G + (kind == "lbr_gru"), H)
    return [rng.uniform(-0.3, 0.3, shape).astype(np.float32) for shape in shapes]


def layer_of(kind, H=16, **options):
    return layers.Rnn(layers.Cell(kind, *weights(kind, H), **options))


def error_of(cell, layer, x):
    y = layers.Rnn(cell, go_backwards=layer.go_backwards)(cell.encode(x))
    return y[..., : layer.units] * STEP - layer(x)


def rms(values):
    return np.sqrt(np.mean(values**2))


def bound(kind):
    """The simple cell's table has no interpolation, and an entry every 8 steps of the output."""
    return (4 if kind == "vanilla_rnn" else 1) * STEP


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_is_accurate_and_reports_its_error(kind, reverse):
    layer = layers.Rnn(layers.Cell(kind, *weights(kind)), go_backwards=reverse)
    cell = quantize(layer, X)
    error = error_of(cell, layer, X)
    assert rms(error) < bound(kind)
    assert cell.quantization.rms_error == pytest.approx(rms(error), rel=1e-3)
    assert cell.quantization.max_error == pytest.approx(np.abs(error).max(), rel=1e-3)
    assert cell.formats.dh == 7 and 4 <= cell.formats.dz <= 7


def test_sigmoid_and_no_bias():
    source = layers.Cell("vanilla_rnn", *weights("vanilla_rnn", 6)[:2], activation="logistic")
    cell = quantize(source, X)
    assert cell.activation == "sigmoid" and cell.quantization.rms_error < STEP


@pytest.mark.parametrize(("input_gain", "recurrent_gain"), [(1, 1), (1 / 16, 1), (1, 1 / 16)])
def test_compensates_for_quirk_b(input_gain, recurrent_gain):
    w, u, b = weights("lbr_gru")
    b[3] *= 3
    layer = layers.Rnn(layers.Cell("lbr_gru", w * input_gain, u * recurrent_gain, b))
    cell = quantize(layer, X)
    assert rms(error_of(cell, layer, X)) < 1.5 * STEP
    assert cell.formats.dx + cell.formats.dw != cell.formats.dh + cell.formats.du


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scale", [1e-9, 1e-3, 1e3])
def test_the_scale_of_the_inputs_does_not_matter(kind, scale):
    w, u, b = weights(kind)
    cell = quantize(layers.Cell(kind, w / np.float32(scale), u, b), X * np.float32(scale))
    assert cell.quantization.rms_error < 1.5 * bound(kind)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("gain", [0, 1e-7])
def test_tiny_weights_beside_a_large_bias_do_not_overflow(kind, gain):
    w, u, b = weights(kind)
    cell = quantize(layers.Cell(kind, w * gain, u * gain, b * 4), X)
    assert cell.quantization.rms_error < 1.5 * bound(kind)


def test_quirk_a_warns_unless_padded():
    layer = layer_of("vanilla_rnn", H=6)
    with pytest.warns(QuantizationWarning, match="quirk A"):
        shared = quantize(layer, X)
    padded = quantize(layer, X, pad=True)
    assert (shared.units, padded.units) == (6, 8)
    assert rms(error_of(padded, layer, X)) < bound("vanilla_rnn") < shared.quantization.rms_error
    assert quantize(layer_of("vanilla_rnn", H=3), X, pad=True).units == 3


def test_large_preactivations_saturate_and_never_wrap():
    w, u, b = weights("lbr_gru")
    cell = quantize(layers.Cell("lbr_gru", w * 30, u, b), X)
    assert cell.formats.dz == 4 and cell.quantization.rms_error < 8 * STEP


def test_warns_of_a_carry_out_of_range():
    w, u, b = weights("lstm")
    with pytest.warns(QuantizationWarning, match="dc = 4: the carry reaches"):
        assert quantize(layers.Cell("lstm", w, u, b + 4), X).formats.dc == 4


def test_warns_of_products_too_large():
    w, u, b = weights("lbr_gru")
    with pytest.warns(QuantizationWarning, match="dz = 3.*quirk C"):
        quantize(layers.Cell("lbr_gru", w * 32, u, b), X * 32)
    cancelling = layers.Cell("vanilla_rnn", *np.float32([[[[0]]], [[[-12]]]]), np.float32([[20]]))
    with pytest.warns(QuantizationWarning, match="should cancel"):
        quantize(cancelling, X[..., :1])


def test_padding_does_not_count():
    x, lengths = X.copy(), [30, 3, 0, 11]
    x[np.arange(30)[:, None] >= lengths] = np.nan
    layer = layer_of("lstm")
    ragged = quantize(layer, {"x": x, "lengths": lengths})
    apart = quantize(layer, [x[:length, row] for row, length in enumerate(lengths)])
    assert ragged.formats == apart.formats
    assert ragged.quantization.rms_error == pytest.approx(apart.quantization.rms_error, rel=1e-3)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("gru", {}, "reset gate after the product"),
        ("vanilla_rnn", {"activation": "relu"}, "activations relu"),
        ("lstm", {"activations": ["hard_sigmoid", "tanh", "tanh"]}, "activations hard_sigmoid"),
        ("lstm", {"weights_peephole": np.ones((3, 16), np.float32)}, "peepholes"),
        ("lstm", {"clip": 3.0}, "clipping"),
        ("lstm", {"input_forget": True}, "coupled"),
        ("lbr_gru", {"initial": [np.ones(16, np.float32)]}, "initial state"),
    ],
)
def test_cells_that_nnom_lacks(kind, options, message):
    with pytest.raises(Unimplemented, match=message):
        quantize(layer_of(kind, **options), X)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "at least one step"),
        (X[:0], "at least one step"),
        (X * np.inf, "finite values"),
        (X.astype(np.int8), "a float type"),
        (X[..., :5], "x: expected shape"),
        ({"x": X, "state": (np.zeros((4, 16), np.float32),)}, "no state"),
    ],
)
def test_wrong_samples(samples, message):
    with pytest.raises(InvalidArguments, match=message):
        quantize(layer_of("lbr_gru"), samples)


def test_wrong_layers():
    w, u, b = weights("lstm")
    cell = layers.Cell("lstm", w, u, b)
    with pytest.raises(InvalidArguments, match="expected one cell, got 2"):
        quantize(layers.Bidirectional(cell, cell), X)
    with pytest.raises(InvalidArguments, match="finite weights"):
        quantize(layers.Cell("lstm", w * np.nan, u, b), X)


@pytest.mark.frameworks
@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
def test_from_torch(name):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module = getattr(torch.nn, name)(6, 16, batch_first=True)
    cell = quantize(layers.from_torch(module), X)
    y = layers.Rnn(cell, batch_first=True)(cell.encode(X))
    want = module(torch.from_numpy(X))[0].detach().numpy()
    assert rms(y * STEP - want) < bound("vanilla_rnn" if name == "RNN" else name)
