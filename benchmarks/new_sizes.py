"""What a new length or batch size costs: in time, against a known one, and in peak memory.

    python benchmarks/new_sizes.py [--units 128] [--threads 1] [--no-torch]

Each size is called three times in a row, on fresh data. To the first call it is new, and to the
last known; a figure is the median over the sizes. The first call in each class of sizes also plans
it, which the last column shows. Needs `pip install torch`, unless told not to.
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

import pydnn
from pydnn.layers import Cell, Rnn

Size = tuple[int, int]
Call = Callable[[], object]
Case = tuple[str, Callable[[int, int], Call], Sequence[Size]]

RNG = np.random.default_rng(0)
NEW_ROWS = [(10, int(N)) for N in RNG.permutation(range(2, 130))]
NEW_STEPS = [(int(T), 4) for T in RNG.permutation(range(11, 200))]
VARIED_STEPS = [int(T) for T in RNG.permutation(range(20, 220, 2))]


def normal(*shape: int) -> Any:
    return RNG.standard_normal(shape, np.float32)


def seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def new_and_known(name: str, at: Callable[[int, int], Call], sizes: Sequence[Size]) -> list[Any]:
    at(7, 1)()
    times = [[seconds(at(*size)) * 1e6 for _ in range(3)] for size in sizes]
    new, _, known = np.transpose(times)
    columns = known, new - known, new / known
    return [name, *map(statistics.median, columns), max(new - known) / 1e3]


def numpy_cases(units: int) -> Iterator[Case]:
    def layer(is_ragged: bool) -> Callable[[int, int], Call]:
        W, U = normal(2, units, 4, units) / units
        rnn = Rnn(Cell("lstm", W, U, normal(4, units)))

        def at(T: int, N: int) -> Call:
            x, lengths = normal(T, N, units), RNG.integers(1, T + 1, N) if is_ragged else None
            return lambda: rnn(x, lengths=lengths)

        return at

    def create(T: int, N: int) -> Call:
        sizes: dict[str, Any] = {"T": T, "MB": N, "SLC": units, "DIC": units}
        return lambda: pydnn.rnn_fwd_pd(pydnn.RnnDesc.from_sizes("gru", **sizes)).create()

    yield "layer, new N", layer(False), NEW_ROWS
    yield "layer, new T", layer(False), NEW_STEPS
    yield "layer, ragged rows, new N", layer(True), NEW_ROWS
    yield "layer, ragged rows, new T", layer(True), NEW_STEPS
    yield "descriptor and primitive", create, NEW_ROWS + NEW_STEPS


def training(library: str, units: int, threads: int) -> Callable[[int, int], Call]:
    import torch

    import pydnn.torch

    torch.set_num_threads(threads)
    kind: Any = pydnn.torch.LSTM if library == "pydnn.torch" else torch.nn.LSTM
    module = kind(units, units)

    def at(T: int, N: int) -> Call:
        x = torch.from_numpy(normal(T, N, units))
        return lambda: module(x)[0].sum().backward()

    return at


def speed_up_on_varied_lengths(units: int, threads: int) -> float:
    """No length comes twice. The two take turns at going first."""
    field = [training(library, units, threads) for library in ("torch.nn", "pydnn.torch")]
    for at in field:
        at(19, 16)()
    totals = [0.0, 0.0]
    for turn, T in enumerate(VARIED_STEPS):
        for index in (turn % 2, 1 - turn % 2):
            totals[index] += seconds(field[index](T, 16))
    return totals[0] / totals[1]


def peak_megabytes(library: str, lengths: Sequence[int], units: int, threads: int) -> float:
    """Of a process that has done nothing else. Linux only."""
    at = training(library, units, threads)
    for T in lengths:
        at(T, 32)()
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--units", type=int, default=128)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--torch", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    setting = options.units, options.threads
    pydnn.set_num_threads(options.threads)
    cases = [*numpy_cases(options.units)]
    if options.torch:
        cases.append(("training step, new N", training("pydnn.torch", *setting), NEW_ROWS))
        cases.append(("training step, new T", training("pydnn.torch", *setting), NEW_STEPS))
    headers = ["LSTM", "known us", "new: more us", "new / known", "worst: more ms"]
    print(tabulate([new_and_known(*case) for case in cases], headers, floatfmt=".2f"))
    if not options.torch:
        return
    print(f"\nTraining on varied T: {speed_up_on_varied_lengths(*setting):.2f} times torch.nn\n")
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        rows = [
            [library, *(pool.submit(peak_megabytes, library, s, *setting).result() for s in both)]
            for both in [([max(VARIED_STEPS)] * 3, VARIED_STEPS)]
            for library in ("pydnn.torch", "torch.nn")
        ]
    print(tabulate(rows, ["peak MB", "longest alone", "many lengths"], floatfmt=".0f"))


if __name__ == "__main__":
    main()
