"""The PyTorch side of conv_gru.py: define the model, and save its weights.

    python docs/examples/conv_gru_export.py model.safetensors

The weights are untrained. A trained model is saved with the same one line.
"""

import argparse

import torch
from safetensors.torch import save_file
from torch import nn


class Classifier(nn.Module):
    """From [N, 40, frames] to the probabilities of 12 classes."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv1d(40, 64, kernel_size=5, stride=2, padding=2)
        self.norm = nn.BatchNorm1d(64)
        self.gru = nn.GRU(64, 96, num_layers=2, batch_first=True)
        self.dense = nn.Linear(96, 12)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        frames = self.norm(self.conv(features)).relu()
        states, _ = self.gru(frames.transpose(1, 2))
        return self.dense(states[:, -1]).softmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="the .safetensors file to write")
    save_file(Classifier().state_dict(), parser.parse_args().model)


if __name__ == "__main__":
    main()
