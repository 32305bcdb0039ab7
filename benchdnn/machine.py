"""How much memory a problem may take here."""

import contextlib
import functools
import math
import os

from pydnn.core import cgroups


@functools.cache
def memory_limit() -> float:
    """Bytes: the machine's memory, or its container's if that is less."""
    limits: list[float] = [2**47]  # the address space, where the system tells nothing
    with contextlib.suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min([*limits, *cgroups.memory_limits()])


def in_units(size: float) -> str:
    power = min(int(math.log2(max(size, 1))) // 10, 6)
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB', 'EiB')[power]}"
