"""Train a cell of your own, export it with a free length, and build it for own_cell.c.

    python docs/examples/own_cell.py build
    cc -Ibuild docs/examples/own_cell.c build/smoother.o -o smoother
    ./smoother < build/noisy.txt

The cell learns to follow a level that jumps now and then, through noise. The C program prints what
PyTorch has written to build/smoothed.txt.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import pydnn.torch
from pydnn.onnx import InferenceSession

UNITS = 16


class Smoother(nn.Module):
    """Each unit is a running mean, and the surprises of all set its rate."""

    def __init__(self) -> None:
        super().__init__()
        self.rates, self.head = nn.Linear(UNITS, UNITS), nn.Linear(UNITS, 1)

    def step(self, means: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        surprise = x - means
        means = means + self.rates(surprise.abs()).sigmoid() * surprise
        return means, self.head(means)

    def forward(self, noisy: Tensor) -> Tensor:
        return pydnn.torch.scan(self.step, noisy.new_zeros(noisy.shape[1], UNITS), noisy)[1]


def signals(steps: int, rows: int) -> tuple[Tensor, Tensor]:
    """With noise, and without."""
    levels = (torch.randn(steps, rows, 1) * (torch.rand(steps, rows, 1) < 0.03)).cumsum(0)
    return levels + 0.3 * torch.randn_like(levels), levels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    (folder := parser.parse_args().folder).mkdir(exist_ok=True)
    torch.manual_seed(0)
    model = Smoother()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for _ in range(300):
        noisy, clean = signals(100, 32)
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(model(noisy), clean)).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
    print(f"squared error {loss:.3f}, of the noise {(noisy - clean).square().mean():.3f}")

    path, example = folder / "smoother.onnx", (torch.zeros(5, 1, 1),)
    names = {"input_names": ["noisy"], "output_names": ["smoothed"]}
    torch.onnx.export(model, example, path, **names, dynamic_axes={"noisy": [0]}, dynamo=False)  # type: ignore[arg-type]
    free = {"shapes": {"noisy": ("T", 1, 1)}, "sizes": {"T": range(1, 10_001)}}
    InferenceSession(path).export(folder, **free)  # type: ignore[arg-type]
    noisy, _ = signals(777, 1)
    np.savetxt(folder / "noisy.txt", noisy.flatten(), "%.9g")
    np.savetxt(folder / "smoothed.txt", model(noisy).detach().flatten(), "%.6f")


if __name__ == "__main__":
    main()
