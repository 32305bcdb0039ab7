"""Time a whole training step of pydnn.torch's GRU and LSTM against torch.nn's.

    python benchmarks/torch_training.py [--rounds=3] [GRU:TxNxCxH | LSTM:TxNxCxH]...

A step is the forward pass, the backward pass to the input and the parameters, and an SGD update, so
pydnn packs new weights every time. Turns alternate, because machines drift. Each contestant has a
process of its own, paused between its turns so that its spinning threads slow no other. PyTorch
gets the better of one thread and all; pydnn gets its default. A time is the median step of the
median round. The first step's results must agree.
"""

import argparse
import contextlib
import functools
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np
from tabulate import tabulate

from pydnn.core.settings import usable_cores

SHAPES = ("100x8x64x64", "100x128x128x128", "50x32x256x256", "50x64x500x500")
KINDS = ("GRU", "LSTM")
TOLERANCE = 1e-4

Samples = list[list[float]]


@functools.lru_cache(1)
def prepare(who: str, problem: str) -> tuple[Callable[[], object], Samples]:
    """A training step, and samples of the first one's output and gradients."""
    import torch

    import pydnn.torch

    kind, sizes = problem.split(":")
    T, N, C, H = map(int, sizes.split("x"))
    torch.manual_seed(0)
    module = getattr(pydnn.torch if who == "pydnn" else torch.nn, kind)(C, H)
    x, dy = torch.randn(T, N, C, requires_grad=True), torch.randn(T, N, H) / (T * N)
    optimizer = torch.optim.SGD(module.parameters(), lr=1e-3)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        x.grad = None
        y = module(x)[0]
        y.backward(dy)
        optimizer.step()
        return y

    results = [step().detach(), x.grad, *(parameter.grad for parameter in module.parameters())]
    return step, [
        r.ravel()[np.linspace(0, r.numel() - 1, 500, dtype=int)].tolist() for r in results
    ]


def serve(who: str, seconds: float) -> None:
    """A contestant's process: answer each problem on stdin with its milliseconds and samples."""
    for line in sys.stdin:
        step, samples = prepare(who, line.strip())
        step()
        times: list[float] = []
        while len(times) < 3 or sum(times) < seconds:
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
        print(json.dumps([statistics.median(times) * 1e3, samples]), flush=True)


class Contestant:
    def __init__(self, who: str, seconds: float, threads: int | None = None) -> None:
        settings = {"OMP_NUM_THREADS": str(threads), "OMP_PROC_BIND": "true"} if threads else {}
        self.who = who
        command = [sys.executable, __file__, f"--serve={who}", f"--seconds={seconds}"]
        env, pipe = os.environ | settings, subprocess.PIPE
        self.child = subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True)

    def take_turn(self, problem: str) -> tuple[float, Samples]:
        assert self.child.stdout
        self.child.send_signal(signal.SIGCONT)
        print(problem, file=self.child.stdin, flush=True)
        if not (answer := self.child.stdout.readline()):
            raise SystemExit(f"{self.who} failed on {problem}")
        self.child.send_signal(signal.SIGSTOP)
        return json.loads(answer)

    def close(self) -> None:
        self.child.kill()
        self.child.wait()


def race(field: list[Contestant], problem: str, rounds: int) -> tuple[float, float]:
    """Milliseconds of PyTorch at its best, and of pydnn, which is last in the field."""
    turns = [[one.take_turn(problem) for one in field] for _ in range(rounds)]
    want, *others = (np.array(samples) for _, samples in turns[0])
    if not all((abs(got - want).max(1) <= TOLERANCE * abs(want).max(1)).all() for got in others):
        raise SystemExit(f"the results disagree on {problem}")
    *theirs, ours = np.median([[ms for ms, _ in turn] for turn in turns], axis=0)
    return min(theirs), ours


def report(times: dict[str, tuple[float, float]]) -> None:
    rows = [(problem, theirs, ours, theirs / ours) for problem, (theirs, ours) in times.items()]
    print(tabulate(rows, ["ms", "torch.nn", "pydnn.torch", "speed-up"], floatfmt=".2f"))
    for kind in KINDS:
        if ratios := [row[-1] for row in rows if row[0].startswith(kind)]:
            mean = statistics.geometric_mean(ratios)
            print(f"{kind}: geometric mean {mean:.2f}x, worst {min(ratios):.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("problems", nargs="*", default=[f"{k}:{s}" for k in KINDS for s in SHAPES])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.3, help="the least length of a turn")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(args.serve, args.seconds)
    if args.rounds < 1:
        parser.error(f"--rounds: expected at least 1, got {args.rounds}")
    for problem in args.problems:
        if not re.fullmatch(r"(GRU|LSTM):[1-9]\d*(x[1-9]\d*){3}", problem):
            parser.error(f"expected a problem like GRU:{SHAPES[0]}, got {problem!r}")
    entries = [("torch", threads) for threads in sorted({1, usable_cores()})] + [("pydnn", None)]
    with contextlib.ExitStack() as stack:
        field = [
            stack.enter_context(contextlib.closing(Contestant(who, args.seconds, threads)))
            for who, threads in entries
        ]
        report({problem: race(field, problem, args.rounds) for problem in args.problems})


if __name__ == "__main__":
    main()
