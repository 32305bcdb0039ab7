"""Keras models as people have them: frozen in part, from CuDNN, nested, shared or subclassed."""

import json
import os

import numpy as np
import pytest

import pydnn
from pydnn.layers import from_keras
from tests.support.keras_models import C, N, T, X, randomized
from tests.support.models import assert_close, normal

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore")]
EVERY = {"return_sequences": True}


@pytest.fixture
def keras():
    os.environ.setdefault("KERAS_BACKEND", "torch")
    return pytest.importorskip("keras")


def output(keras, model, x=X):
    return keras.ops.convert_to_numpy(model(x))


def sources(model, folder):
    for name in "model.keras", "model.h5":
        model.save(folder / name)
    return model, folder / "model.keras", folder / "model.h5"


@pytest.mark.parametrize("frozen", ["forward", "/bias", "/kernel", "first"])
def test_frozen_weights_are_not_mixed_up(keras, tmp_path, frozen):
    L = keras.layers
    cells = [L.GRUCell(2 * C, name="first"), L.GRUCell(2 * C, name="second")]
    inner = keras.Sequential([keras.Input((T, 2 * C)), L.RNN(cells, **EVERY), L.GRU(2 * C)])
    model = keras.Sequential([keras.Input((T, C)), L.Bidirectional(L.LSTM(C, **EVERY)), inner])
    for weight in randomized(model).weights:
        weight.trainable = frozen not in weight.path
    assert model.non_trainable_weights
    for source in sources(model, tmp_path):
        assert_close(from_keras(source)(X), output(keras, model))


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_bidirectional_cudnn_layers(keras, tmp_path, name):
    both = keras.layers.Bidirectional(getattr(keras.layers, name)(4, **EVERY))
    model = randomized(keras.Sequential([keras.Input((T, C)), both]))
    config = {"name": "rnn", "units": 4, "go_backwards": False, **EVERY}
    layer = {"class_name": f"CuDNN{name}", "config": config}
    wrapper = {"name": "both", "layer": layer, "merge_mode": "concat"}
    arrays = {}
    for direction in "backward", "forward":
        W, R, bias = getattr(both, f"{direction}_layer").get_weights()
        for role, matrix in ("kernel", W), ("recurrent_kernel", R):
            blocks = [block.T.reshape(-1, 4) for block in np.hsplit(matrix, W.shape[1] // 4)]
            arrays[f"both/{direction}_rnn/{role}:0"] = np.hstack(blocks)
        halves = bias if name == "GRU" else np.stack([bias - 1, np.ones_like(bias)])
        arrays[f"both/{direction}_rnn/bias:0"] = halves.ravel()
    with pytest.importorskip("h5py").File(tmp_path / "model.h5", "w") as file:
        layers = [{"class_name": "Bidirectional", "config": wrapper}]
        file.attrs["keras_version"] = "2.1.6"
        file.attrs["model_config"] = json.dumps({"class_name": "Sequential", "config": layers})
        group = file.create_group("model_weights/both")
        group.attrs["weight_names"] = np.bytes_(list(arrays))
        group.update(arrays)
    assert_close(from_keras(tmp_path / "model.h5")(X), output(keras, model))


@pytest.mark.parametrize("is_model", [False, True])
def test_layers_inside_time_distributed(keras, tmp_path, is_model):
    L = keras.layers
    inner = L.Bidirectional(L.GRU(2))
    if is_model:
        inner = keras.Sequential([keras.Input((T, C)), L.LSTM(3, **EVERY), inner])
    words, sentences = L.TimeDistributed(inner, name="words"), L.GRU(2, name="sentences")
    model = randomized(keras.Sequential([keras.Input((2, T, C)), words, sentences]))
    want = output(keras, words, X.reshape(-1, 2, T, C)).reshape(N, -1)
    assert_close(from_keras(words)(X), want)
    for source in sources(model, tmp_path):
        assert_close(from_keras(source, "words")(X), want)
        with pytest.raises(pydnn.InvalidArguments, match="one stack"):
            from_keras(source)


@pytest.mark.parametrize("name", ["Encoder", "Model"])
def test_a_subclassed_model_is_named(keras, tmp_path, name):
    class Encoder(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.gru = keras.layers.GRU(4, name="gru")

        def call(self, x):
            return self.gru(x)

    Encoder.__name__ = name
    model = Encoder(name="encoder")
    want = output(keras, model)
    assert_close(from_keras(model, "gru")(X), want)
    for whole in model, keras.Sequential([keras.Input((T, C)), model]):
        whole.save(tmp_path / "model.keras")
        with pytest.raises(pydnn.Unimplemented, match="subclass"):
            from_keras(tmp_path / "model.keras", "encoder/gru")


def test_layers_that_share_a_cell(keras, tmp_path):
    cell = keras.layers.GRUCell(C)
    layers = [keras.layers.RNN(cell, **EVERY) for _ in range(2)]
    model = randomized(keras.Sequential([keras.Input((T, C)), *layers]))
    live, archive, h5 = sources(model, tmp_path)
    for source in live, h5:
        assert_close(from_keras(source)(X), output(keras, model))
    with pytest.raises(pydnn.InvalidArguments, match="shares its cell"):
        from_keras(archive)


def test_what_the_config_does_not_show_is_found_by_the_probe(keras):
    gru, x = keras.layers.GRU(4, **EVERY), keras.Input((T, C))
    always_drops = keras.Model(x, keras.layers.Dropout(0.5)(gru(x)))
    always_drops.layers[-1].call = lambda x, training=False: x * 2
    with pytest.raises(pydnn.Unimplemented, match="on a probe, its output differs"):
        from_keras(always_drops)
    assert_close(from_keras(gru)(X), output(keras, gru))
    gru.call = lambda x, **_: keras.layers.GRU.call(gru, -x)
    with pytest.raises(pydnn.Unimplemented, match="on a probe"):
        from_keras(gru)


@pytest.mark.filterwarnings("error:.*probe")
def test_the_probe_leaves_a_stream_where_it_was(keras):
    def stream():
        both = keras.layers.Bidirectional(keras.layers.LSTM(2, stateful=True, **EVERY))
        model = keras.Sequential([keras.Input((None, C), batch_size=N), both])
        output(keras, randomized(model))
        return model

    probed, x = stream(), normal(np.random.default_rng(1), N, 2, C)
    assert from_keras(probed).state is None
    assert_close(output(keras, probed, x), output(keras, stream(), x), 0)
