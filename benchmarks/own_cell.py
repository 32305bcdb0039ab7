"""Time the layer-norm GRU of docs/cells.md: as a Python loop, and through `pydnn.torch.scan`.

    python benchmarks/own_cell.py [TxNxCxH]...

Training is the forward pass and the gradients of the parameters. Turns alternate, because machines
drift. The loop gets the better of one thread and all. A time is the median call of the median turn.
"""

import argparse
import functools
import itertools
import re
import statistics
from collections.abc import Callable

import torch
from tabulate import tabulate
from torch import Tensor, nn

import pydnn.torch
from benchdnn.timing import measure

PROBLEMS = ["100x1x64x64", "100x8x64x64", "100x32x128x128", "50x32x256x256"]
ROUNDS, SECONDS = 5, 0.1


class NormGRU(nn.Module):
    def __init__(self, channels: int, units: int) -> None:
        super().__init__()
        self.linear = nn.Linear(channels + units, 3 * units, bias=False)
        self.norm = nn.LayerNorm(3 * units)

    def step(self, h: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        reset, new, update = self.norm(self.linear(torch.cat([x, h], -1))).chunk(3, -1)
        h = torch.lerp(h, torch.tanh(reset.sigmoid() * new), torch.sigmoid(update - 1))
        return h, h

    def loop(self, xs: Tensor, h: Tensor) -> Tensor:
        ys = []
        for x in xs:
            h, y = self.step(h, x)
            ys.append(y)
        return torch.stack(ys)

    def scan(self, xs: Tensor, h: Tensor) -> Tensor:
        return pydnn.torch.scan(self.step, h, xs)[1]


def race(problem: str, trains: bool) -> tuple[float, float]:
    """Milliseconds of the loop, and of the scan."""
    T, N, C, H = map(int, problem.split("x"))
    cell, xs, h, seed = NormGRU(C, H), torch.randn(T, N, C), torch.zeros(N, H), torch.randn(T, N, H)

    def once(forward: Callable[[Tensor, Tensor], Tensor]) -> list[Tensor]:
        with torch.set_grad_enabled(trains):
            ys = forward(xs, h)
        return [ys, *(torch.autograd.grad(ys, [*cell.parameters()], seed) if trains else ())]

    def turn(forward: Callable[[Tensor, Tensor], Tensor], threads: int) -> float:
        torch.set_num_threads(threads)
        calls = itertools.repeat(functools.partial(once, forward))
        return 1e3 * statistics.median(measure(calls, SECONDS, 0))

    for got, want in zip(once(cell.scan), once(cell.loop), strict=True):
        if not (got - want).abs().max() <= 1e-3 * want.abs().max():
            raise SystemExit(f"the results disagree on {problem}")
    cores = pydnn.get_num_threads()
    field = [(cell.loop, 1), (cell.loop, cores), (cell.scan, cores)]
    rounds = [[turn(*entry) for entry in field] for _ in range(ROUNDS)]
    *loops, scan = map(statistics.median, zip(*rounds, strict=True))
    return min(loops), scan


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("problems", nargs="*", default=PROBLEMS)
    problems = parser.parse_args().problems
    for problem in problems:
        if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){3}", problem):
            parser.error(f"expected sizes like 100x8x64x64, got {problem!r}")
    torch.manual_seed(0)
    rows = [
        (problem, "training" if trains else "inference", loop, scan, loop / scan)
        for trains, problem in itertools.product((False, True), problems)
        for loop, scan in [race(problem, trains)]
    ]
    print(tabulate(rows, ["T×N×C×H", "", "loop, ms", "scan, ms", "speed-up"], "pipe", ".2f"))


if __name__ == "__main__":
    main()
