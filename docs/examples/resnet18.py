"""ResNet-18 from pydnn's operators, with timm's ImageNet weights (Apache-2.0).

    python docs/examples/resnet18.py [IMAGES.npy]

It prints the five likeliest ImageNet classes of each image, by number. The file holds RGB bytes as
[N, H, W, 3]; the network was trained at 224 x 224. Without a file, it looks at a chessboard. Needs
`pip install huggingface_hub`, which downloads 47 MB once.
"""

import argparse
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

import pydnn
import pydnn.layers

Floats = NDArray[np.float32]

MODEL, REVISION = "timm/resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf"
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def published_weights() -> Mapping[str, Floats]:
    return pydnn.layers.read_weights(hf_hub_download(MODEL, "model.safetensors", revision=REVISION))


class ResNet18:
    """A chain of bound calls for images of one shape, [N, 3, H, W]. Each reads an earlier dst."""

    def __init__(self, weights: Mapping[str, Floats], shape: tuple[int, ...]) -> None:
        self._weights = weights
        self._calls: list[Callable[[], object]] = []
        # The channels are last in memory, and every later tensor inherits that.
        self._images = pydnn.MemoryDesc(shape, "f32", "acdb").allocate()

        x = self._conv(self._images, "conv1", "bn1", stride=2)
        x = self._add(pydnn.pool_pd(pydnn.PoolDesc("max", x, kernel=3, strides=2, padding=1)), x)
        for layer in range(1, 5):
            x = self._block(x, f"layer{layer}.0", stride=1 if layer == 1 else 2)
            x = self._block(x, f"layer{layer}.1", stride=1)
        x = self._add(pydnn.pool_pd(pydnn.PoolDesc("avg", x)), x)
        dense = {"weights": weights["fc.weight"], "bias": weights["fc.bias"]}
        desc = pydnn.InnerProductDesc(x, dense["weights"], with_bias=True)
        self._logits = self._add(pydnn.inner_product_pd(desc), x, **dense)

    def __call__(self, images: Floats) -> Floats:
        if images.shape != self._images.shape:
            raise ValueError(f"expected images of shape {self._images.shape}, got {images.shape}")
        self._images[...] = images
        for call in self._calls:
            call()
        return self._logits.copy()

    def _block(self, x: Floats, name: str, stride: int) -> Floats:
        y = self._conv(x, f"{name}.conv1", f"{name}.bn1", stride)
        if stride > 1:
            x = self._conv(x, f"{name}.downsample.0", f"{name}.downsample.1", stride, relu=False)
        return self._conv(y, f"{name}.conv2", f"{name}.bn2", residual=x)

    def _conv(
        self, x: Floats, conv: str, norm: str, stride: int = 1, relu: bool = True, **fused: Floats
    ) -> Floats:
        """A convolution, its batch norm, a residual if given, and ReLU, as one primitive."""
        weights = self._weights[f"{conv}.weight"]
        parts = "weight", "bias", "running_mean", "running_var"
        statistics = (self._weights[f"{norm}.{part}"] for part in parts)
        scale, bias = pydnn.fold_batch_norm(*statistics, epsilon=1e-5)
        desc = pydnn.ConvDesc(
            x,
            weights,
            strides=stride,
            padding=weights.shape[-1] // 2,
            with_scale=True,
            with_bias=True,
            with_residual="residual" in fused,
            relu=relu,
        )
        return self._add(pydnn.conv_pd(desc), x, weights=weights, scale=scale, bias=bias, **fused)

    def _add(self, pd: Any, src: Floats, **args: Any) -> Floats:
        """Append a primitive to the chain, and return the array that it will write."""
        if "weights" in args:
            args["weights"] = pydnn.reorder(args["weights"], pd.md("weights"))
        dst = pd.md("dst").allocate()
        self._calls.append(pd.create().bind(src=src, dst=dst, **args))
        return dst


def chessboard() -> NDArray[np.uint8]:
    squares = np.indices((1, 224, 224, 3))[1:3] // 28
    return (squares.sum(0) % 2 * 255).astype(np.uint8)


def normalized(pixels: NDArray[np.uint8]) -> Floats:
    return np.moveaxis((pixels / 255 - MEAN) / DEVIATION, -1, 1).astype(np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images", nargs="?", help="a .npy file of RGB bytes, [N, H, W, 3]")
    path = parser.parse_args().images
    pixels = np.load(path) if path else chessboard()
    if pixels.dtype != np.uint8 or pixels.shape[3:] != (3,):
        raise SystemExit(f"expected uint8 [N, H, W, 3], got {pixels.dtype} {list(pixels.shape)}")
    images = normalized(pixels)
    logits = ResNet18(published_weights(), images.shape)(images)
    softmax = pydnn.softmax_pd(pydnn.SoftmaxDesc(logits)).create()
    for row in softmax.execute(src=logits)["dst"]:
        print(", ".join(f"{index}: {row[index]:.1%}" for index in np.argsort(-row)[:5]))


if __name__ == "__main__":
    main()
