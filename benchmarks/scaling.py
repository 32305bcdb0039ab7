"""How time depends on threads, T, MB, denormals and `fpmath`, and how long a start takes.

    python benchmarks/scaling.py

Each figure is the median ratio of two calls that take alternating turns.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import numpy as np
from tabulate import tabulate

import pydnn

Call = Callable[[], Any]
CELLS = ("lbr_gru", "lstm")
ROUNDS = 11

FIRST_RESULT = """
import time
began = time.perf_counter()
import numpy as np, pydnn
pd = pydnn.rnn_fwd_pd(pydnn.RnnDesc.from_sizes("gru", T=50, MB=8, SLC=64, DIC=128))
pd.create().execute(**{name: np.zeros(pd.md(name).dims, "f") for name in pd.inputs})
print(time.perf_counter() - began)
"""


def bound(
    cell: str,
    T: int,
    MB: int,
    units: int,
    threads: int = 0,
    state: float = 0,
    fpmath: str | None = None,
) -> Call:
    """A forward call. With `state`, there is no input, and h decays from that value."""
    desc = pydnn.RnnDesc.from_sizes(cell, T=T, MB=MB, SLC=units, DIC=units)
    pd = pydnn.rnn_fwd_pd(desc, attr=pydnn.Attr(fpmath=fpmath))
    rng, threads = np.random.default_rng(0), threads or pydnn.get_num_threads()
    args = {n: rng.normal(0, 0.5 / units**0.5, pd.md(n).dims).astype("f") for n in pd.inputs}
    if state:
        args["src_layer"][...], args["bias"][...], args["src_iter"][...] = 0, 0, state
    packed = {name: pydnn.reorder(array, pd.md(name)) for name, array in args.items()}
    call = pd.create().bind(**packed)

    def with_threads() -> Any:
        before = pydnn.get_num_threads()
        pydnn.set_num_threads(threads)
        outputs = call()
        pydnn.set_num_threads(before)
        return outputs["dst_layer"]

    return with_threads


def seconds(call: Call) -> float:
    call()
    times: list[float] = []
    while sum(times) < 0.02:
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def ratio(first: Call, second: Call) -> float:
    return statistics.median(seconds(first) / seconds(second) for _ in range(ROUNDS))


def first_result(cache: str) -> float:
    environment = os.environ | {"PYDNN_CACHE_DIR": cache}
    return float(subprocess.check_output([sys.executable, "-c", FIRST_RESULT], env=environment))


def measure() -> Iterator[tuple[str, float]]:
    for cell, (T, units), fpmath in product(CELLS, ((100, 256), (30, 512)), ("f16", "bf16")):
        exact, narrow = bound(cell, T, 1, units), bound(cell, T, 1, units, fpmath=fpmath)
        name = f"{cell} t{T}mb1sic{units}, fpmath={fpmath}"
        yield f"{name}: speed-up", ratio(exact, narrow)
        error = np.linalg.norm(narrow() - exact()) / np.linalg.norm(exact())
        yield f"{name}: relative RMS error, in thousandths", 1000 * float(error)
    threads = pydnn.get_num_threads()
    for cell in CELLS:
        for sizes in ((50, 64, 512), (50, 16, 256), (30, 1, 512), (100, 1, 32), (1, 1, 128)):
            label = f"{cell} {sizes}: 1 thread / {threads}"
            yield label, ratio(bound(cell, *sizes, threads=1), bound(cell, *sizes))
    for T, MB, units in ((629, 1, 128), (100, 128, 36), (50, 16, 256)):
        base = bound("lbr_gru", T, MB, units)
        yield f"{T, MB, units}: 10 T / T", ratio(bound("lbr_gru", 10 * T, MB, units), base)
        yield f"{T, MB, units}: 10 MB / MB", ratio(bound("lbr_gru", T, 10 * MB, units), base)
    decaying, usual = bound("lbr_gru", 200, 8, 128, state=1e-36), bound("lbr_gru", 200, 8, 128)
    yield "a state that decays through denormals / a usual one", ratio(decaying, usual)

    starts = []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as cache:
            starts.append((first_result(cache), first_result(cache)))
    for kind, times in zip(("no", "a warm"), zip(*starts, strict=True), strict=True):
        yield (
            f"seconds from import to the first result, with {kind} cache",
            statistics.median(times),
        )


if __name__ == "__main__":
    print(tabulate(measure(), ["(T, MB, units)", ""], floatfmt=".2f"))
