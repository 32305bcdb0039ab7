"""The limits that Linux's control groups set. A group is held to those of all groups above it."""

import os
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
# For each resource, the files that hold a limit: in version 1's controller, and in version 2.
_CPU = {"cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"], "": ["cpu.max"]}
_MEMORY = {"memory": ["memory.limit_in_bytes"], "": ["memory.max"]}


def cpu_quotas(root: Path = ROOT, membership: Path = MEMBERSHIP) -> list[float]:
    """In cores."""
    return [limit[0] / limit[1] for limit in _limits(_CPU, root, membership) if len(limit) == 2]


def memory_limits(root: Path = ROOT, membership: Path = MEMBERSHIP) -> list[int]:
    """In bytes."""
    return [limit[0] for limit in _limits(_MEMORY, root, membership)]


def _limits(files: dict[str, list[str]], root: Path, membership: Path) -> Iterator[list[int]]:
    """The numbers in these files, for each group that sets a limit.

    A container may see its own group as the root, so that the rest of the path does not exist.
    """
    lines = [line.split(":", 2) for line in _read(membership).splitlines()]
    paths = {name: line[2] for line in lines if len(line) == 3 for name in line[1].split(",")}
    for controller, names in files.items():
        own = Path(paths.get(controller, "").lstrip("/"))
        for group in own, *own.parents:
            words = " ".join(_read(root / controller / group / name) for name in names).split()
            if words and all(word.isdecimal() and int(word) for word in words):
                yield [int(word) for word in words]


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
