"""Arrays that show a kernel reading or writing where it should not."""

import ctypes
import mmap
import sys
from dataclasses import replace

import numpy as np

from pydnn.codegen.machine import AVX2, AVX512, GENERIC, NEON, Geometry

GEOMETRIES = {
    "avx512": AVX512,
    "avx512_dot": Geometry("avx512", 16, 32, has_bf16_dot=True, has_int8_dot=True),
    "avx2": AVX2,
    "generic": GENERIC,
    "neon": NEON,
}
INTEGER_GEOMETRIES = GEOMETRIES | {
    "neon_dot": replace(NEON, has_int8_dot=True),
    "scalar": Geometry("scalar", 1, 12),
}

_SENTINEL = 0xA5
_MARGIN = 256


def _forbid_page(address):
    page = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        no_access, before = 1, ctypes.c_ulong()
        assert ctypes.windll.kernel32.VirtualProtect(*page, no_access, ctypes.byref(before))
    else:
        assert ctypes.CDLL(None).mprotect(*page, 0) == 0


def guarded(array, *, at_start=False):
    """A copy that ends right before an unreadable page, or begins right after one."""
    array = np.asarray(array)
    page = mmap.PAGESIZE
    room = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for offset in (0, page + room):
        _forbid_page(memory.ctypes.data + offset)
    copy = np.ndarray(
        array.shape, array.dtype, memory, page + (0 if at_start else room - array.nbytes)
    )
    copy[...] = array
    return copy


class Fenced:
    """An output `array` with sentinel bytes before it, after it, and after each of its rows."""

    def __init__(self, shape, dtype, gap=3):
        *outer, width = shape
        padded = (*outer, width + gap)
        size = int(np.prod(padded)) * np.dtype(dtype).itemsize
        self._bytes = np.full(size + 2 * _MARGIN, _SENTINEL, np.uint8)
        self._rows = np.ndarray(padded, dtype, self._bytes, _MARGIN)
        self.array = self._rows[..., :width]

    def is_intact(self):
        gaps = np.ascontiguousarray(self._rows[..., self.array.shape[-1] :]).view(np.uint8)
        fences = (self._bytes[:_MARGIN], self._bytes[-_MARGIN:], gaps)
        return all((fence == _SENTINEL).all() for fence in fences)
