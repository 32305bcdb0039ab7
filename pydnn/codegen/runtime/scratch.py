"""The one pool of scratch. A running call holds a block, and nothing else does.

There are as many blocks as calls have run at the same time, and each grows to the largest need.
"""

import ctypes

from pydnn.core.dtypes import Array
from pydnn.core.memory import streaming_zeros


class Block:
    __slots__ = ("bytes", "pointer", "size")

    def __init__(self, bytes: Array) -> None:
        self.bytes, self.size = bytes, bytes.size
        self.pointer = ctypes.byref(ctypes.c_char.from_buffer(bytes.data))


_free: list[Block] = []


def take(size: int) -> Block:
    """At least `size` bytes that begin on a cache line, and hold anything."""
    try:
        if (block := _free.pop()).size >= size:
            return block
        del block  # before its successor exists
    except IndexError:
        pass
    # With room to grow, which takes no memory until it is touched.
    return Block(streaming_zeros(size + size // 4))


give_back = _free.append
