"""Time loops as PyTorch's users write them: a converted module against the same on torch.nn.

    python benchmarks/torch_loops.py [fixed | varied | stepwise | CLASS:LOOP:TxNxCxH]...

CLASS is GRU, LSTM, RNN, one of those with Bi before it (two bidirectional layers), or a cell.

    fixed      training on one shape
    varied     training with another length on every call
    packed     the same on a PackedSequence whose rows all differ
    decode     inference with another length on every call
    steps      training through a Python loop that calls the module once a step
    rollout    that loop without gradients

Turns alternate, because machines drift. Each contestant has a process of its own, paused between
its turns so that its spinning threads slow no other. PyTorch gets the better of one thread and all;
pydnn gets all. A time is the median pass of the median round. The results must agree.
"""

import argparse
import contextlib
import functools
import itertools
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

LAYERS = ("GRU", "LSTM", "BiLSTM")
SUITES = {
    "fixed": (LAYERS, ("fixed:100x8x64x64", "fixed:100x32x128x128", "fixed:50x32x256x256")),
    "varied": (LAYERS, ("varied:120x8x40x64", "packed:120x16x100x128", "decode:200x1x80x128")),
    "stepwise": (
        ("GRU", "LSTM", "GRUCell", "LSTMCell"),
        ("steps:64x8x32x128", "steps:32x32x256x256", "rollout:64x1x64x256"),
    ),
}
PROBLEM = re.compile(
    r"((Bi)?(GRU|LSTM|RNN):(fixed|varied|packed|decode)|(GRU|LSTM|RNN)(Cell)?:(steps|rollout))"
    r":[1-9]\d*(x[1-9]\d*){3}"
)
TOLERANCE = 1e-4

Samples = list[list[float]]


@functools.lru_cache(1)
def prepare(who: str, problem: str) -> tuple[Callable[[], object], Samples]:
    """Two passes, and samples of one's output and gradients."""
    import torch
    from torch.nn.utils.rnn import pack_padded_sequence

    import pydnn.torch

    kind, loop, sizes = problem.split(":")
    T, N, C, H = map(int, sizes.split("x"))
    torch.manual_seed(0)
    options = {"num_layers": 2, "bidirectional": True} if kind.startswith("Bi") else {}
    module = getattr(torch.nn, kind.removeprefix("Bi"))(C, H, **options)
    if who == "pydnn":
        pydnn.torch.convert(module)
    data, is_training = torch.randn(2 * T, N, C), loop not in ("decode", "rollout")
    torch.set_grad_enabled(is_training)

    def whole(x: torch.Tensor) -> torch.Tensor:
        if loop != "packed":
            return module(x)[0]
        lengths = torch.linspace(len(x), max(len(x) // 3, 1), N).long()
        return module(pack_padded_sequence(x, lengths))[0].data

    def stepwise(x: torch.Tensor) -> torch.Tensor:
        state, outputs = None, []
        for frame in x.unbind():
            if kind.endswith("Cell"):
                state = module(frame, state)
                outputs.append(state[0] if kind == "LSTMCell" else state)
            else:
                y, state = module(frame[None], state)
                outputs.append(y[0])
        return torch.stack(outputs)

    def once(length: int) -> list[torch.Tensor]:
        y = (stepwise if loop in ("steps", "rollout") else whole)(data[:length])
        gradients = torch.autograd.grad(y.sum(), [*module.parameters()]) if is_training else ()
        return [y.detach(), *gradients]

    # Two lengths an equal way from T: other shapes every time, and the same work.
    varies = loop in ("varied", "packed", "decode")
    offsets = itertools.cycle(range(T * 3 // 4 + 1) if varies else [0])
    samples = [r.ravel()[np.linspace(0, r.numel() - 1, 500, dtype=int)].tolist() for r in once(T)]
    return lambda: (once(T + (offset := next(offsets))), once(T - offset)), samples


def serve(who: str, seconds: float) -> None:
    """A contestant's process: answer each problem on stdin with its milliseconds and samples."""
    for line in sys.stdin:
        two_passes, samples = prepare(who, line.strip())
        two_passes()
        times: list[float] = []
        while len(times) < 3 or sum(times) < seconds:
            start = time.perf_counter()
            two_passes()
            times.append(time.perf_counter() - start)
        print(json.dumps([statistics.median(times) * 1e3 / 2, samples]), flush=True)


class Contestant:
    def __init__(self, who: str, seconds: float, threads: int) -> None:
        self.who = who
        command = [sys.executable, __file__, f"--serve={who}", f"--seconds={seconds}"]
        env, pipe = os.environ | {"OMP_NUM_THREADS": str(threads)}, subprocess.PIPE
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
    ratios = [row[-1] for row in rows]
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x\n")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("problems", nargs="*", default=list(SUITES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.3, help="the least length of a turn")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(args.serve, args.seconds)
    if args.rounds < 1:
        parser.error(f"--rounds: expected at least 1, got {args.rounds}")
    singles = [problem for problem in args.problems if problem not in SUITES]
    for problem in singles:
        if not PROBLEM.fullmatch(problem):
            parser.error(
                f"expected a suite, or a problem like GRU:fixed:9x8x64x64, got {problem!r}"
            )
    suites = [SUITES[name] for name in args.problems if name in SUITES]
    tables = [[":".join(parts) for parts in itertools.product(*suite)] for suite in suites]
    entries = [("torch", threads) for threads in sorted({1, usable_cores()})] + [
        ("pydnn", usable_cores())
    ]
    with contextlib.ExitStack() as stack:
        field = [
            stack.enter_context(contextlib.closing(Contestant(who, args.seconds, threads)))
            for who, threads in entries
        ]
        for problems in filter(None, [*tables, singles]):
            report({problem: race(field, problem, args.rounds) for problem in problems})


if __name__ == "__main__":
    main()
