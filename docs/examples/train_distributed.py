"""Train a GRU on several processes with DistributedDataParallel.

    torchrun --standalone --nproc-per-node=2 docs/examples/train_distributed.py

Each process takes its share of every batch, so the weights are those that one process reaches with
the whole batch. The task is to tell a noisy sine wave's frequency.
"""

import argparse

import torch
import torch.distributed as dist
from torch import Tensor, nn

import pydnn.torch

BATCH, LENGTH = 48, 32


class Estimator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru = pydnn.torch.GRU(1, 32, num_layers=2, batch_first=True)
        self.head = nn.Linear(32, 1)

    def forward(self, waves: Tensor) -> Tensor:
        _, h = self.gru(waves)
        return self.head(h[-1])


def draw_batch() -> tuple[Tensor, Tensor]:
    """Waves [N, T, 1], and their frequencies [N, 1] in radians a step."""
    frequency, phase = 2 * torch.rand(BATCH, 1), 2 * torch.pi * torch.rand(BATCH, 1)
    waves = torch.sin(frequency * torch.arange(LENGTH) + phase) + 0.1 * torch.randn(BATCH, LENGTH)
    return waves[..., None], frequency


def train(steps: int) -> Estimator:
    rank, processes = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)  # every process draws the same batches
    model = Estimator()
    parallel = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for step in range(1, steps + 1):
        waves, frequency = (tensor[rank::processes] for tensor in draw_batch())
        # DDP averages over processes; this scale makes that the batch's mean for unequal shares.
        loss = (parallel(waves) - frequency).square().sum() * processes / BATCH
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and step % 20 == 0:
            print(f"step {step:4}  loss {loss.item():.4f}", flush=True)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save", metavar="FILE", help="where to write the final state dict")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    model = train(args.steps)
    if args.save and dist.get_rank() == 0:
        torch.save(model.state_dict(), args.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
