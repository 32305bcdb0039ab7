"""Process-wide settings, and the environment variables behind them."""

import functools
import os
from pathlib import Path

from pydnn.core import cgroups
from pydnn.core.errors import InvalidArguments
from pydnn.core.values import integer

MAX_THREADS = 256

_chosen_threads: int | None = None


def set_num_threads(n: int) -> None:
    """Let each later call, bound ones too, use up to `n` threads, the caller's among them."""
    global _chosen_threads
    _chosen_threads = min(integer("n", n, least=1), MAX_THREADS)


def get_num_threads() -> int:
    """The most threads that one call may use."""
    return _chosen_threads or _default_threads()


def chosen_threads() -> int:
    """`get_num_threads()` if that was set for pydnn itself, and else 0."""
    return _chosen_threads or _variable_threads()


def is_verbose() -> bool:
    return os.environ.get("PYDNN_VERBOSE", "0").strip().lower() not in ("", "0", "none", "false")


@functools.cache
def _variable_threads() -> int:
    if text := os.environ.get("PYDNN_NUM_THREADS", "").strip():
        if not (count := _count(text)):
            raise InvalidArguments(f"PYDNN_NUM_THREADS: expected a positive integer, got {text!r}")
        return min(count, MAX_THREADS)
    return 0


@functools.cache
def _default_threads() -> int:
    if count := _variable_threads():
        return count
    # OpenMP allows a list, one count per nesting level. The variable is not ours to refuse.
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(_count(outermost) or usable_cores(), MAX_THREADS)


def _count(text: str) -> int:
    return int(text) if text.isdecimal() and len(text) < 10 else 0


def usable_cores(cgroup: Path = cgroups.ROOT, membership: Path = cgroups.MEMBERSHIP) -> int:
    """The cores that this process may run on, and has the quota to keep busy."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, int(min([cores or 1, *cgroups.cpu_quotas(cgroup, membership)])))
