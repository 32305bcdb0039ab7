"""Workspaces as tensors, recycled, because a fresh one costs a page fault for every page.

A buffer becomes free when the storage of its tensor dies, so it stays intact for exactly as long
as any graph can still run backward through it.
"""

import ctypes
import platform
import weakref

import torch

from pydnn.core.dtypes import Array, DataType
from pydnn.core.memory import PAGE, streaming_zeros

_MOST_FREE = 64

# By id. There is no lock, since the collector may release a buffer at any point of any thread:
# whoever pops a buffer owns it.
_free: dict[int, Array] = {}


def new_workspace(count: int, dtype: DataType) -> torch.Tensor:
    """A flat, page-aligned tensor that holds anything."""
    size = count * dtype.size
    buffer = _take(size)
    view = buffer[:size].view(dtype.numpy)
    weakref.finalize(view, _release, buffer).atexit = False
    return torch.from_numpy(view)


def aligned(workspace: torch.Tensor, dtype: DataType) -> torch.Tensor:
    """The workspace on a page boundary again, if a hook for saved tensors has moved it."""
    if workspace.data_ptr() % PAGE == 0:
        return workspace
    return new_workspace(len(workspace), dtype).copy_(workspace)


def return_freed_memory() -> None:
    """glibc keeps the many small tensors of a loop in its heap, where no workspace can use them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _take(size: int) -> Array:
    for key, buffer in sorted(_free.copy().items(), key=lambda item: item[1].size):
        if buffer.size >= size and _free.pop(key, None) is not None:
            return buffer
    # Dropping what has proved too small keeps the pool within what was once in use together.
    _free.clear()
    # Rounding up lets longer sequences fit later. Pages that are never touched take no memory.
    return streaming_zeros(1 << size.bit_length())


def _release(buffer: Array) -> None:
    if len(_free) < _MOST_FREE:
        _free[id(buffer)] = buffer
