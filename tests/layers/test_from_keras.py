import os
from contextlib import nullcontext

import numpy as np
import pytest

import pydnn
from pydnn.layers import from_keras, read_weights
from tests.support.keras_models import BUILDERS, FIXTURES, MASK, C, N, T, X, randomized
from tests.support.models import assert_close, random_state

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore")]
CELLS = [("SimpleRNN", {}), ("GRU", {}), ("GRU", {"reset_after": False}), ("LSTM", {})]


@pytest.fixture
def keras():
    os.environ.setdefault("KERAS_BACKEND", "torch")
    return pytest.importorskip("keras")


def built(layer):
    layer.build(X.shape)
    return randomized(layer)


def called(keras, layer, **args):
    tensors = keras.tree.map_structure(keras.ops.convert_to_tensor, (X, args))
    return keras.tree.map_structure(keras.ops.convert_to_numpy, layer(tensors[0], **tensors[1]))


def saved(model, folder):
    """The model itself, and both kinds of file."""
    paths = [folder / "model.keras", folder / "model.h5"]
    for path in paths:
        model.save(path)
    return [model, *paths]


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"use_bias": False},
        {"return_sequences": True},
        {"return_sequences": True, "zero_output_for_mask": True},
    ],
)
@pytest.mark.parametrize(("name", "own"), CELLS)
def test_layers(keras, name, own, options, backwards):
    cls = getattr(keras.layers, name)
    layer = built(cls(4, return_state=True, go_backwards=backwards, **own, **options))
    model = from_keras(layer)
    y, *final = called(keras, layer, mask=MASK)
    assert_close(model.run(X, mask=MASK), (y, final))
    state = random_state(np.random.default_rng(0), model, N)
    y, *final = called(keras, layer, initial_state=list(state))
    assert_close(model.run(X, state), (y, final))


@pytest.mark.parametrize("sequences", [False, True])
@pytest.mark.parametrize("merge", ["concat", "sum", "mul", "ave", None])
def test_bidirectional(keras, merge, sequences):
    inner = keras.layers.LSTM(4, return_sequences=sequences, return_state=True)
    layer = built(keras.layers.Bidirectional(inner, merge))
    results = called(keras, layer, mask=MASK)
    y = results[:2] if merge is None else results[0]
    assert_close(from_keras(layer).run(X, mask=MASK), (y, results[-4:]))


@pytest.mark.parametrize(
    "function",
    [None, "sigmoid", "hard_sigmoid", "relu", "leaky_relu", "elu", "softsign", "softplus"],
)
def test_activations(keras, function):
    for option in "activation", "recurrent_activation":
        layer = built(keras.layers.LSTM(4, **{option: function}))
        assert_close(from_keras(layer)(X), called(keras, layer))


def test_stateful(keras):
    layer = built(keras.layers.GRU(4, stateful=True))
    model = from_keras(layer)
    assert_close([model(X), model(X)], [called(keras, layer), called(keras, layer)])
    assert not from_keras(layer, stateful=False).stateful


@pytest.mark.parametrize("name", BUILDERS)
def test_models_and_their_files(keras, name, tmp_path):
    original = randomized(BUILDERS[name](keras))
    want = called(keras, original)
    for source in saved(original, tmp_path):
        model = from_keras(source)
        assert_close(model(X, mask=MASK), want)
        with pytest.raises(pydnn.InvalidArguments, match="mask: missing"):
            model(X)


@pytest.mark.parametrize("suffix", ["h5", "keras"])
@pytest.mark.parametrize("name", [*BUILDERS, "time_major"])
def test_files_of_tf_keras_2(name, suffix):
    pytest.importorskip("h5py")
    model = from_keras(FIXTURES / f"{name}.{suffix}")
    with np.load(FIXTURES / "outputs.npz") as want:
        assert_close(model(want["x"], mask=MASK if name in BUILDERS else None), want[name])


@pytest.mark.parametrize("version", ["3.15.1", "3.16.0"])
def test_the_mask_goes_as_far_as_it_did_in_keras(keras, tmp_path, version):
    parts = [keras.layers.GRU(C, return_sequences=True, name=name) for name in "ab"]
    for part in parts:
        part.supports_masking = version < "3.16"
    original = randomized(keras.Sequential([keras.Input((T, C)), keras.layers.Masking(), *parts]))
    original.save(tmp_path / "model.h5")
    with pytest.importorskip("h5py").File(tmp_path / "model.h5", "r+") as file:
        file.attrs["keras_version"] = version
    for source in original, tmp_path / "model.h5":
        with nullcontext() if version < "3.16" else pytest.warns(match="does not reach b"):
            model = from_keras(source)
        assert_close(model(X, mask=MASK), called(keras, original))


def test_choosing_a_part(keras, tmp_path):
    L, every = keras.layers, {"return_sequences": True}
    parts = [
        L.GRU(C, name="rnn_a", **every),
        L.LSTM(4, name="rnn_b", **every),
        L.Dense(C),
        L.GRU(2, name="top"),
    ]
    whole = keras.Sequential([keras.Input((T,)), L.Embedding(9, C, mask_zero=True), *parts])
    randomized(whole)
    want = called(keras, keras.Sequential(parts[:2]))
    for source in saved(whole, tmp_path):
        model = from_keras(source, "rnn_")
        assert_close(model(X, lengths=[T] * N), want)
        assert model.needs_mask
        assert_close(from_keras(source, "top")(X, mask=MASK), called(keras, parts[3], mask=MASK))
        for prefix in "", "absent":
            with pytest.raises(pydnn.InvalidArguments, match=r"'rnn_b', 'top'.*prefix='rnn_a'"):
                from_keras(source, prefix)
    table = read_weights(tmp_path / "model.keras")["layers/embedding/vars/0"]
    assert_close(table, whole.get_weights()[0], 0)


def test_wiring_other_than_a_stack_needs_a_prefix(keras):
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.rnn = keras.layers.GRU(C, name="a")

        def call(self, x):
            return self.rnn(x) * 2

    a, b = (keras.layers.GRU(C, name=n, return_sequences=True, return_state=True) for n in "ab")
    x, own = keras.Input((T, C)), Own()
    y, h = a(x)
    called(keras, own)
    for model in (
        keras.Model(x, b(x, initial_state=h)[0]),
        keras.Model(x, b(y, initial_state=h)[0]),
        keras.Model(x, [y, b(y)[0]]),
        keras.Model(x, a(y)[0]),
        keras.Model(x, y * 2),
        keras.Model(x, b(keras.layers.Masking()(y))[0]),
        own,
    ):
        with pytest.raises(pydnn.InvalidArguments, match="prefix='a'"):
            from_keras(model)
        assert from_keras(model, "a").units == C


def test_what_is_unsupported_is_named(keras):
    class OwnCell(keras.layers.GRUCell):
        pass

    L = keras.layers
    for layer, name in (
        (L.GRU(2, activation="gelu"), "gelu"),
        (L.GRU(2, activation=lambda x: x), "activation"),
        (L.RNN(OwnCell(2)), "OwnCell"),
        (L.GRU(2, zero_output_for_mask=True), "zero_output_for_mask"),
        (L.Bidirectional(L.GRU(2, go_backwards=True), backward_layer=L.GRU(2)), "go_backwards"),
    ):
        with pytest.raises(pydnn.Unimplemented, match=name):
            from_keras(built(layer))
    with pytest.raises(pydnn.InvalidArguments, match="been built"):
        from_keras(L.GRU(2))
    with pytest.raises(pydnn.InvalidArguments, match="got Dense"):
        from_keras(L.Dense(2))


def test_a_subclass_under_keras_own_name_is_refused(keras, tmp_path):
    L, path = keras.layers, tmp_path / "model.keras"
    GRU, GRUCell = (type(c.__name__, (c,), {"__module__": "mine"}) for c in (L.GRU, L.GRUCell))
    for layer in GRU(2), L.RNN(GRUCell(2)):
        model = keras.Sequential([keras.Input((T, C)), layer])
        model.save(path)
        for source in layer, model, path:
            with pytest.raises(pydnn.Unimplemented, match="is not Keras's own"):
                from_keras(source)


def test_weights_alone_and_damaged_files(keras, tmp_path):
    model = keras.Sequential([keras.Input((T, C)), keras.layers.GRU(2)])
    model.save_weights(tmp_path / "only.weights.h5")
    with pytest.raises(pydnn.InvalidArguments, match="weights alone"):
        from_keras(tmp_path / "only.weights.h5")
    for path in saved(model, tmp_path)[1:]:
        path.write_bytes(path.read_bytes()[:3000])
        with pytest.raises(pydnn.InvalidArguments, match="damaged"):
            from_keras(path)


def test_data_in_other_files_is_not_read(tmp_path):
    h5py = pytest.importorskip("h5py")
    (tmp_path / "other").write_bytes(bytes(4))
    with h5py.File(tmp_path / "model.h5", "w") as file:
        file.create_dataset("kernel", (4,), "u1", external=[(str(tmp_path / "other"), 0, 4)])
    with pytest.raises(pydnn.InvalidArguments, match="link to another"):
        read_weights(tmp_path / "model.h5")
