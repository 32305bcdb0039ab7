"""How many threads a call may use, and how many some work is worth."""

import contextvars

from pydnn.core.settings import MAX_THREADS, chosen_threads, get_num_threads
from pydnn.core.sizes import Dim

BRIEF_CYCLES = 100_000
"""A worker that sleeps would come too late for a call that takes less."""

_LEAST_TASK = 8000  # cycles: several times what it costs to hand work to another core

offered = contextvars.ContextVar("offered", default=0)
"""A calling framework's number of threads. It takes the place of pydnn's default."""


def useful_threads(cycles: Dim | float, threads: int, items: Dim | None = None) -> int:
    """Among how many threads to divide work that would take one of them about so many cycles,
    and that may come in only so many indivisible `items`."""
    while threads > 1 and (
        cycles < threads * _LEAST_TASK or (items is not None and items < threads)
    ):
        threads = threads * 3 // 4  # in few steps, since each is a class of sizes
    return threads


def allowed_threads() -> int:
    """`get_num_threads()`, or what is `offered`."""
    if threads := offered.get():
        return min(threads, chosen_threads() or MAX_THREADS)
    return get_num_threads()
