"""Train a small causal denoiser on whole recordings, and save it as it is, for causal_denoiser.c.

    python docs/examples/causal_denoiser.py build
    pydnn export build/denoiser.onnx --along noisy:2 --shape noisy:1x1x64 --out build
    cc -Ibuild docs/examples/causal_denoiser.c build/denoiser.o -o denoiser
    ./denoiser < build/noisy.raw > clean.raw

It learns to keep tones and to drop hiss. The C program takes 64 samples at a time, and writes what
PyTorch has written to build/clean.raw for the whole recording.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn

import pydnn.torch

HOP, UNITS = 16, 48


class Denoiser(nn.Module):
    """A learned filter bank, a mask from the past of its bands, and the way back."""

    def __init__(self) -> None:
        super().__init__()
        self.bands = nn.Conv1d(1, UNITS, 4 * HOP, HOP, padding=3 * HOP, bias=False)
        self.context = nn.Conv1d(UNITS, UNITS, 3, dilation=2)
        self.gru, self.mask = nn.GRU(UNITS, UNITS), nn.Linear(UNITS, UNITS)
        self.back = nn.ConvTranspose1d(UNITS, 1, 4 * HOP, HOP, padding=3 * HOP, bias=False)

    def forward(self, noisy: Tensor) -> Tensor:
        bands = self.bands(noisy)
        context = self.context(nn.functional.pad(bands.abs(), (4, 0))).relu()
        memory, _ = self.gru(context.permute(2, 0, 1))
        return self.back(bands * self.mask(memory).sigmoid().permute(1, 2, 0))


def recordings(rows: int, samples: int) -> tuple[Tensor, Tensor]:
    """With hiss, and without."""
    pitches, phases = 0.05 + 0.5 * torch.rand(rows, 1, 1), 7 * torch.rand(rows, 1, 1)
    tones = 0.5 * torch.sin(pitches * torch.arange(samples) + phases)
    return tones + 0.25 * torch.randn_like(tones), tones


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    (folder := parser.parse_args().folder).mkdir(exist_ok=True)
    torch.manual_seed(0)
    model = pydnn.torch.convert(Denoiser())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(200):
        noisy, clean = recordings(16, 640)
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(model(noisy), clean)).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
    print(f"squared error {loss:.4f}, of the noise {(noisy - clean).square().mean():.4f}")

    (noisy, _), path = recordings(1, 16_000), folder / "denoiser.onnx"
    names = {"input_names": ["noisy"], "output_names": ["clean"]}
    torch.onnx.export(model, (noisy,), path, **names, dynamic_axes={"noisy": [2]}, dynamo=False)  # type: ignore[arg-type]
    noisy.numpy().tofile(folder / "noisy.raw")
    model(noisy).detach().numpy().tofile(folder / "clean.raw")


if __name__ == "__main__":
    main()
