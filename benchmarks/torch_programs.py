"""Time two whole training programs, with `pydnn.torch.convert` and without it.

    python benchmarks/torch_programs.py [--rounds=3] [--scale=1] [ctc | ppo]...

    ctc    two bidirectional LSTM layers learn to transcribe noisy frames, in packed batches of
           varied lengths, and then decode utterances one by one
    ppo    sb3-contrib's RecurrentPPO learns CartPole with its defaults (`pip install sb3-contrib`)

Each run has a process of its own, and runs alternate. The time is that of the whole run after its
imports, so it includes planning, and loading kernels from the cache, which a short run first fills.
PyTorch gets the better of one thread and all; pydnn gets all. Their scores should be alike.
"""

import argparse
import importlib
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import torch
from tabulate import tabulate
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence, pad_packed_sequence

import pydnn.torch
from pydnn.core.settings import usable_cores

Convert = Callable[[nn.Module], object]
Program = Callable[[Convert, float], float]

FEATURES, SYMBOLS, UNITS, BATCH = 40, 28, 128, 16


class Transcriber(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(FEATURES, UNITS, num_layers=2, bidirectional=True)
        self.head = nn.Linear(2 * UNITS, SYMBOLS + 1)

    def forward(self, frames: Tensor | PackedSequence) -> Tensor:
        y = self.lstm(frames)[0]
        y = pad_packed_sequence(y)[0] if isinstance(y, PackedSequence) else y
        scores: Tensor = self.head(y)
        return scores.log_softmax(-1)


def utterance(sounds: Tensor) -> tuple[Tensor, Tensor]:
    """Frames, and their text: each symbol sounds for a few frames, and never twice in a row."""
    text = torch.randint(1, SYMBOLS, (int(torch.randint(5, 30, ())),)).cumsum(0) % SYMBOLS
    frames = sounds[text.repeat_interleave(torch.randint(2, 7, text.shape))]
    return frames + torch.randn_like(frames), text + 1


def ctc(convert: Convert, scale: float) -> float:
    """The share of new utterances that are transcribed without an error."""
    model, sounds = Transcriber(), torch.randn(SYMBOLS, FEATURES)
    convert(model)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(round(150 * scale)):
        frames, texts = zip(*(utterance(sounds) for _ in range(BATCH)), strict=True)
        scores = model(pack_sequence(list(frames), enforce_sorted=False))
        steps, symbols = (torch.tensor([len(x) for x in items]) for items in (frames, texts))
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.ctc_loss(scores, torch.cat(texts), steps, symbols))
        optimizer.step()
    right = []
    with torch.no_grad():
        for heard, text in (utterance(sounds) for _ in range(max(round(200 * scale), 1))):
            best = model(heard).argmax(1).unique_consecutive()
            right.append(torch.equal(best[best != 0], text))
    return statistics.mean(right)


def ppo(convert: Convert, scale: float) -> float:
    """The mean length of the last episodes."""
    from sb3_contrib import RecurrentPPO

    agent = RecurrentPPO("MlpLstmPolicy", "CartPole-v1", seed=0)
    convert(agent.policy)
    agent.learn(round(2048 * scale))
    return float(statistics.mean(episode["l"] for episode in agent.ep_info_buffer or ()))


PROGRAMS: dict[str, Program] = {"ctc": ctc, "ppo": ppo}


def run_here(name: str, who: str, scale: float) -> None:
    # Imports are left out of the time. An optimizer makes the first of these.
    for module in ["torch._dynamo", *["sb3_contrib"] * (name == "ppo")]:
        importlib.import_module(module)
    torch.manual_seed(0)
    start = time.perf_counter()
    score = PROGRAMS[name](pydnn.torch.convert if who == "pydnn" else id, scale)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps([time.perf_counter() - start, megabytes, score]))


def run_apart(name: str, who: str, threads: int, scale: float) -> list[float]:
    command = [sys.executable, __file__, name, f"--as={who}", f"--scale={scale}"]
    env = os.environ | {"OMP_NUM_THREADS": str(threads)}
    figures: list[float] = json.loads(subprocess.check_output(command, env=env))
    return figures


def race(name: str, rounds: int, scale: float) -> list[list[object]]:
    cores = usable_cores()
    field = [("torch.nn", threads) for threads in sorted({1, cores})] + [("pydnn", cores)]
    run_apart(name, "pydnn", cores, scale / 5)
    turns = [[run_apart(name, *entry, scale) for entry in field] for _ in range(rounds)]
    *theirs, ours = (sorted(runs)[rounds // 2] for runs in zip(*turns, strict=True))
    best = min(theirs)
    return [[name, "torch.nn", *best], [name, "pydnn.torch", *ours, best[0] / ours[0]]]


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("programs", nargs="*", default=list(PROGRAMS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="of the length of a run")
    parser.add_argument("--as", dest="who", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not set(args.programs) <= set(PROGRAMS) or args.rounds < 1 or not args.scale > 0:
        parser.error("expected ctc or ppo, at least one round, and a positive scale")
    if args.who:
        return run_here(args.programs[0], args.who, args.scale)
    rows = [row for name in args.programs for row in race(name, args.rounds, args.scale)]
    print(tabulate(rows, ["", "", "seconds", "peak MB", "score", "speed-up"], floatfmt=".2f"))


if __name__ == "__main__":
    main()
