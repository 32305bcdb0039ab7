"""Published models as a live program meets them: paced frames, opening, memory and agreement.

    python benchmarks/onnx_streams.py DENOISERS [--tables live opening memory agreement]

Each figure is taken in a new process. onnx_published.py says what the folder DENOISERS holds. Needs
Linux, and `pip install onnx onnxruntime huggingface_hub`.
"""

import argparse
import itertools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from onnx_published import STREAMING, Feeds, disagreement, onnxruntime_session, path_of
from tabulate import tabulate

import pydnn
from pydnn.onnx import InferenceSession

PERIOD, ROUNDS = 0.01, 3
Rows = Iterator[list[Any]]


def _sequence(length: int) -> Feeds:
    zeros = np.zeros((1, 1, 128), "f")
    return {"input": np.full((length, 576), 0.1, "f"), "h": zeros, "c": zeros}


OFFLINE: dict[str, tuple[Callable[[int], Feeds], range]] = {
    "silero_sequence": (_sequence, range(10, 1010)),
    "pyannote": (lambda n: {"input_values": np.full((1, 1, n), 0.1, "f")}, range(8000, 80_000, 72)),
}
"""The inputs for a length, and 1,000 lengths."""


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def paced(name: str, path: str, peer_threads: int, count: int) -> tuple[list[float], float]:
    """Each frame's seconds, and the CPU's for all threads, the pauses included."""
    session = onnxruntime_session(path, peer_threads) if peer_threads else InferenceSession(path)
    step, frames, times = STREAMING[name].stream(session), STREAMING[name].frames(count), []
    for frame in frames[:20]:
        step(frame)
    time.sleep(0.5)  # until NumPy's own threads have stopped spinning
    begin, used = time.perf_counter(), time.process_time()
    for index, frame in enumerate(frames, 1):
        time.sleep(max(begin + index * PERIOD - time.perf_counter(), 0))
        start = time.perf_counter()
        step(frame)
        times.append(time.perf_counter() - start)
    return times, (time.process_time() - used) / count


def live(options: argparse.Namespace) -> Rows:
    yield ["a frame every 10 ms", "library", "median µs", "99% µs", "CPU µs"]
    field = {0: "pydnn"} | {n: f"ONNX Runtime, threads: {n}" for n in (1, pydnn.get_num_threads())}
    for name in (name for name in options.models if name in STREAMING):
        path, turns = path_of(name, options.denoisers), {who: [] for who in field}
        for _, who in itertools.product(range(ROUNDS), field):
            turns[who].append(apart(paced, name, path, who, options.frames // ROUNDS))
        for who, taken in turns.items():
            times, used = zip(*taken, strict=True)
            figures = *np.percentile(times, [50, 99]), np.mean(used)
            yield [name, field[who], *(round(1e6 * each) for each in figures)]


def opened(name: str, path: str, cache: str) -> float:
    os.environ["PYDNN_CACHE_DIR"] = cache
    feeds = STREAMING[name].frames(1)[0] if name in STREAMING else None
    start, session = time.perf_counter(), InferenceSession(path)
    if feeds:
        STREAMING[name].stream(session)(feeds)
    else:
        inputs, lengths = OFFLINE[name]
        session.run(None, inputs(lengths[300]))
    return time.perf_counter() - start


def opening(options: argparse.Namespace) -> Rows:
    yield ["opening and the first call", "empty cache s", "warm cache s"]
    for name in options.models:
        with tempfile.TemporaryDirectory() as cache:
            path = path_of(name, options.denoisers)
            yield [name, *(round(apart(opened, name, path, cache), 2) for _ in range(2))]


def resident() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


def grown(name: str, path: str) -> list[Any]:
    """Megabytes after a tenth of the calls, and after all."""
    session = InferenceSession(path)
    if name in STREAMING:
        step, frames = STREAMING[name].stream(session), STREAMING[name].frames(100)
        calls = (step(frame) for frame in itertools.cycle(frames))
        count, what = 100_000, "frames"
    else:
        inputs, lengths = OFFLINE[name]
        order = np.random.default_rng(0).permutation(lengths).tolist()
        calls = (session.run(None, inputs(length)) for length in order)
        count, what = len(order), "lengths"
    sizes = []
    for part in (count // 10, count - count // 10):
        sum(1 for _ in itertools.islice(calls, part))
        sizes.append(round(resident(), 1))
    return [f"{count:,} {what}", *sizes]


def memory(options: argparse.Namespace) -> Rows:
    yield ["resident memory", "over", "MB after a tenth", "MB at the end"]
    for name in options.models:
        yield [name, *apart(grown, name, path_of(name, options.denoisers))]


def agreement(options: argparse.Namespace) -> Rows:
    yield ["1,000 frames of speech", "largest relative difference from ONNX Runtime"]
    for name in (name for name in options.models if name in STREAMING):
        yield [name, f"{disagreement(name, options.denoisers):.1e}"]


TABLES = {table.__name__: table for table in (live, opening, memory, agreement)}


def main() -> None:
    models = [*STREAMING, *OFFLINE]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("denoisers", type=Path)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--frames", type=int, default=900, help="for each library, in `live`")
    options = parser.parse_args()
    for table in options.tables:
        print(tabulate([*TABLES[table](options)], "firstrow", "github"), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
