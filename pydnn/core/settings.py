"""Process-wide settings, and the environment variables behind them."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path

from pydnn.core.errors import InvalidArguments
from pydnn.core.values import integer

MAX_THREADS = 256
# Where a control group keeps its quota and period: in version 2, and in version 1's controller.
_QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}

_chosen_threads: int | None = None


def set_num_threads(n: int) -> None:
    """Let each later call, bound ones too, use up to `n` threads, the caller's among them."""
    global _chosen_threads
    _chosen_threads = min(integer("n", n, least=1), MAX_THREADS)


def get_num_threads() -> int:
    """The most threads that one call may use."""
    return _chosen_threads or _default_threads()


def is_verbose() -> bool:
    return os.environ.get("PYDNN_VERBOSE", "0").strip().lower() not in ("", "0", "none", "false")


@functools.cache
def _default_threads() -> int:
    if text := os.environ.get("PYDNN_NUM_THREADS", "").strip():
        if not (count := _count(text)):
            raise InvalidArguments(f"PYDNN_NUM_THREADS: expected a positive integer, got {text!r}")
        return min(count, MAX_THREADS)
    # OpenMP allows a list, one count per nesting level. The variable is not ours to refuse.
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(_count(outermost) or usable_cores(), MAX_THREADS)


def _count(text: str) -> int:
    return int(text) if text.isdecimal() and len(text) < 10 else 0


def usable_cores(
    cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    """The cores that this process may run on, and has the quota to keep busy."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, int(min([cores or 1, *_cpu_quotas(cgroups, membership)])))


def _cpu_quotas(cgroups: Path, membership: Path) -> Iterator[float]:
    """In cores: those of this process's control group, and of each group above it.

    A container may show its own group as the root, so that the rest of the path does not exist.
    """
    lines = [line.split(":", 2) for line in _read(membership).splitlines()]
    paths = {name: line[-1] for line in lines if len(line) == 3 for name in line[1].split(",")}
    for controller, files in _QUOTA_FILES.items():
        own = Path(paths.get(controller, "").lstrip("/"))
        for group in own, *own.parents:
            text = " ".join(_read(cgroups / controller / group / name) for name in files)
            if len(numbers := [*map(_count, text.split())]) == 2 and all(numbers):
                yield numbers[0] / numbers[1]


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
