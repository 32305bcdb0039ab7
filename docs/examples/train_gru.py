"""Train one model with pydnn's GRU and with PyTorch's, and plot both losses.

    python docs/examples/train_gru.py --plot=loss.png

The task is the adding problem: of a sequence of random numbers, add the two that are marked.
Needs `pip install torch matplotlib`.
"""

import argparse

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import pydnn.torch

BATCH, LENGTH, UNITS = 32, 30, 48
GUESSING = 1 / 6  # the loss of always answering 1: the variance of a sum of two uniform numbers


def draw_batch() -> tuple[Tensor, Tensor]:
    """Numbers and marks [T, N, 2], and the sums [N, 1]."""
    numbers = torch.rand(LENGTH, BATCH)
    marks = (torch.rand(LENGTH, BATCH).argsort(0) < 2).float()
    return torch.stack([numbers, marks], 2), (numbers * marks).sum(0)[:, None]


def train(layer: type[nn.GRU], steps: int) -> list[float]:
    """The loss at each step. The seed gives both layers the same weights and batches."""
    torch.manual_seed(0)
    gru, head = layer(2, UNITS), nn.Linear(UNITS, 1)
    optimizer = torch.optim.Adam([*gru.parameters(), *head.parameters()], lr=0.01)
    losses = []
    for _ in range(steps):
        x, sums = draw_batch()
        loss = nn.functional.mse_loss(head(gru(x)[1][0]), sums)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def plot(ours: list[float], theirs: list[float]) -> Figure:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes, steps = figure.subplots(), range(1, len(ours) + 1)
    axes.semilogy(steps, theirs, color="#f2b880", linewidth=3.5, label="torch.nn.GRU")
    axes.semilogy(steps, ours, color="#174a7e", linewidth=0.9, label="pydnn.torch.GRU")
    axes.axhline(GUESSING, color="gray", linestyle=":", label="always answering 1")
    axes.set(xlabel="Training step", ylabel="Mean squared error", xlim=(0, len(ours)))
    axes.set_title("The adding problem, from the same weights and batches")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower left")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--plot", metavar="FILE", default="loss.png")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps: expected at least 1, got {args.steps}")
    ours, theirs = train(pydnn.torch.GRU, args.steps), train(nn.GRU, args.steps)
    plot(ours, theirs).savefig(args.plot, dpi=110)
    print(f"last loss: pydnn {ours[-1]:.6f}, torch {theirs[-1]:.6f}; plot in {args.plot}")


if __name__ == "__main__":
    main()
