"""Small models that Keras 3 and tf.keras 2 both build.

Run as a program, with tf_keras and tensorflow installed, it rewrites tests/data/saved/tf_keras.
"""

from pathlib import Path

import numpy as np

FIXTURES = Path(__file__).parent.parent / "data" / "saved" / "tf_keras"
N, T, C = 4, 5, 3
# Right padding, left padding with a hole, a full row and an empty one.
MASK = np.array([[1, 1, 0, 0, 0], [0, 1, 0, 1, 1], [1, 1, 1, 1, 1], [0, 0, 0, 0, 0]], bool)
X = np.random.default_rng(0).standard_normal((N, T, C)).astype(np.float32) * MASK[..., None]


def randomized(layer, seed=0):
    rng = np.random.default_rng(seed)
    layer.set_weights([rng.normal(0, 0.5, w.shape).astype(w.dtype) for w in layer.get_weights()])
    return layer


def masked_stack(keras):
    L, every = keras.layers, {"return_sequences": True}
    return keras.Sequential([
        keras.Input((T, C)),
        L.Masking(),
        L.GRU(4, recurrent_activation="hard_sigmoid", **every),
        L.Dropout(0.5),
        L.Bidirectional(L.LSTM(2, **every)),
        L.GRU(3, reset_after=False, go_backwards=True, **every),
        L.SimpleRNN(2, activation="relu", use_bias=False, **every),
    ])  # fmt: skip


def nested_functional(keras):
    L, every = keras.layers, {"return_sequences": True}
    inner = keras.Sequential(
        [keras.Input((T, C)), L.LSTM(3, name="a", **every), L.LSTM(2, name="b", **every)],
        name="inner",
    )
    x = keras.Input((T, C))
    y = L.RNN([L.GRUCell(2), L.LSTMCell(3), L.GRUCell(3)], **every)(inner(L.Masking()(x)))
    backward = L.SimpleRNN(2, go_backwards=True, activation="softsign")
    return keras.Model(x, L.Bidirectional(L.GRU(2), "ave", backward_layer=backward)(y))


BUILDERS = {"masked_stack": masked_stack, "nested_functional": nested_functional}

if __name__ == "__main__":
    import tf_keras

    x, layers = tf_keras.Input((T, C)), tf_keras.layers
    models = {name: build(tf_keras) for name, build in BUILDERS.items()}
    models["time_major"] = tf_keras.Model(
        x, layers.LSTM(2, time_major=True, return_sequences=True)(x)
    )
    outputs = {name: randomized(model)(X).numpy() for name, model in models.items()}
    np.savez(FIXTURES / "outputs.npz", x=X, **outputs)
    for name, model in models.items():
        model.save(FIXTURES / f"{name}.h5")
        model.save(FIXTURES / f"{name}.keras")
