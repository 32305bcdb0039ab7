"""Timing a call, warm or cold. Mode P and the race's contestants both use it."""

import copy
import itertools
import time
from array import array
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from benchdnn.driver import Call, Case
from pydnn.core.dtypes import Array
from pydnn.core.memory import PAGE, address_of, aligned_zeros

_FEWEST_CALLS = 3
_COLD_BYTES = 256 << 20  # beyond the last-level cache that a few cores can use
_MOST_COPIES = 64


def measure(calls: Iterator[Callable[[], object]], seconds: float, count: int) -> "array[float]":
    """The seconds of each call: `count` of them, or if that is 0, as many as fit in `seconds`."""
    next(calls)()  # the first call touches pages and starts threads
    times, clock = array("d"), time.perf_counter
    deadline = clock() + seconds
    for call in calls:
        start = clock()
        call()
        end = clock()
        times.append(end - start)
        if len(times) == count if count else end > deadline and len(times) >= _FEWEST_CALLS:
            break
    return times


def byte_size(tensor: Any) -> int:
    """Of an array or of packed weights; 0 for any other argument."""
    md = getattr(tensor, "md", None)
    return md.size * md.dtype.size if md else getattr(tensor, "nbytes", 0)


def cold_calls(case: Case, arguments: Mapping[str, Any], which: str) -> Iterator[Call]:
    """Calls that take turns on copies of the weights, or of all tensors.

    Copies also clear the caches of other cores. Where they are too small to fill the last level,
    a large buffer is rewritten after each lap.
    """
    cold = {
        name: tensor
        for name, tensor in arguments.items()
        if which == "all" or name.removeprefix("diff_").startswith(("weights", "bias"))
    }
    size = max(1, sum(map(byte_size, cold.values())))
    count = min(_COLD_BYTES // size + 2, _MOST_COPIES)
    calls = [case.bind({**arguments, **_copies(cold)}) for _ in range(count)]
    for call in calls:
        call()
    filler = np.zeros(max(0, _COLD_BYTES - count * size), np.uint8)
    for _ in itertools.count():
        filler += 1
        yield from calls


def _copies(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """An array that has two names, as in a call that works in place, stays one array."""
    twins = {id(x): _twin(x) for x in tensors.values() if isinstance(x, np.ndarray)}
    return copy.deepcopy(dict(tensors), twins)


def _twin(original: Array) -> Array:
    """A copy with the same strides and place in its page: a plain one is dense, and unaligned."""
    low, high = byte_bounds(original)
    page = low - low % PAGE
    memory, offset = aligned_zeros(high - page, np.uint8, PAGE), address_of(original) - page
    twin: Array = np.ndarray(original.shape, original.dtype, memory, offset, original.strides)
    twin[...] = original
    return twin
