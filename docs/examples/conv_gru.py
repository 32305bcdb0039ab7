"""Run a PyTorch model of a convolution, a GRU, a dense layer and softmax, without PyTorch.

    python docs/examples/conv_gru_export.py model.safetensors   # where PyTorch is installed
    python docs/examples/conv_gru.py model.safetensors [FEATURES.npy]

It prints the likeliest class of each sequence. The features are float32 [N, channels, frames], such
as a spectrogram; without a file, they are noise.
"""

import argparse

import numpy as np
from numpy.typing import NDArray

import pydnn
import pydnn.layers

Floats = NDArray[np.float32]

# A state dict does not record these.
STRIDE, PADDING, EPSILON = 2, 2, 1e-5


class Classifier:
    """For features of one shape. It compiles and packs once, and can then be called many times."""

    def __init__(self, path: str, shape: tuple[int, ...]) -> None:
        tensors = pydnn.layers.read_weights(path)

        # The output is [N, C, T] with the channels last in memory, which suits the GRU.
        weights = tensors["conv.weight"]
        fused = {"with_scale": True, "with_bias": True, "relu": True}
        src = pydnn.MemoryDesc(shape, "f32")
        conv = pydnn.ConvDesc(src, weights, "acb", strides=STRIDE, padding=PADDING, **fused)
        pd = pydnn.conv_pd(conv)
        norm = (tensors[f"norm.{x}"] for x in ("weight", "bias", "running_mean", "running_var"))
        scale, bias = pydnn.fold_batch_norm(*norm, epsilon=EPSILON, bias=tensors["conv.bias"])
        packed = pydnn.reorder(weights, pd.md("weights"))
        self._conv, self._conv_args = pd.create(), {"weights": packed, "scale": scale, "bias": bias}

        self._gru = pydnn.layers.from_torch(path, prefix="gru", batch_first=True)

        weights = tensors["dense.weight"]
        state = pydnn.MemoryDesc((shape[0], weights.shape[1]), "f32")
        pd = pydnn.inner_product_pd(pydnn.InnerProductDesc(state, weights, with_bias=True))
        packed = pydnn.reorder(weights, pd.md("weights"))
        self._dense = pd.create()
        self._dense_args = {"weights": packed, "bias": tensors["dense.bias"]}

        self._softmax = pydnn.softmax_pd(pydnn.SoftmaxDesc(pd.md("dst"))).create()

    def __call__(self, features: Floats) -> Floats:
        frames = self._conv.execute(src=features, **self._conv_args)["dst"]
        last = self._gru(frames.transpose(0, 2, 1))[:, -1]
        logits = self._dense.execute(src=last, **self._dense_args)["dst"]
        return self._softmax.execute(src=logits)["dst"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="the .safetensors file that conv_gru_export.py wrote")
    parser.add_argument("features", nargs="?", help="a .npy file, float32 [N, channels, frames]")
    args = parser.parse_args()
    if args.features:
        features = np.load(args.features)
    else:
        features = np.random.default_rng(0).standard_normal((2, 40, 100), np.float32)
    for row in Classifier(args.model, features.shape)(features):
        print(f"class {row.argmax()}: {row.max():.1%}")


if __name__ == "__main__":
    main()
