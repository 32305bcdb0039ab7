"""A stream's state in one piece of memory. It has two sides: a call reads one and writes the other,
so one that fails has changed nothing."""

import math
import struct
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import numpy as np

from pydnn.core.arithmetic import round_up
from pydnn.core.dtypes import Array
from pydnn.core.memory import CACHE_LINE, address_of, aligned_zeros

State: TypeAlias = dict[str, Any]
Types: TypeAlias = tuple[tuple[str, tuple[int, ...], np.dtype[Any]], ...]

NOW, NEXT, RINGS = range(3)
"""The places of a stream's tensors in a batch."""
_PLACES = struct.Struct("3q").pack


def types_of(state: Mapping[str, Any], names: Collection[str]) -> Types | None:
    """None, unless all are arrays."""
    if all(type(state.get(name)) is np.ndarray for name in names):
        return tuple((name, state[name].shape, state[name].dtype) for name in names)
    return None


class StateLayout:
    """`rings` lie there once, since a call writes only parts of them that hold nothing yet."""

    def __init__(self, types: Types, rings: Collection[str]) -> None:
        self.types, self.rings = types, rings
        self.names = tuple(name for name, _, _ in types)
        self.sizes = {name: math.prod(shape) * dtype.itemsize for name, shape, dtype in types}
        self.offsets, ends = dict[str, int](), [0, 0]
        for name, size in self.sizes.items():
            self.offsets[name] = ends[name in rings]
            ends[name in rings] += round_up(size, CACHE_LINE)
        self.side_size, self.rings_size = ends

    def sides(self) -> tuple["Side", "Side"]:
        memory = aligned_zeros(2 * self.side_size + self.rings_size, np.uint8)
        *starts, rings = (n * self.side_size for n in range(3))

        def arrays(start: int) -> tuple[Array, ...]:
            return tuple(
                np.ndarray(shape, dtype.char, memory, at + self.offsets[name])
                for name, shape, dtype in self.types
                for at in [rings if name in self.rings else start]
            )

        (a, b), base = map(arrays, starts), address_of(memory)
        first, second = (base + start for start in starts)
        return Side(a + b, first, second, base + rings), Side(b + a, second, first, base + rings)


class Side:
    __slots__ = ("arrays", "in_place", "to_other")

    def __init__(self, arrays: tuple[Array, ...], own: int, other: int, rings: int) -> None:
        self.arrays = arrays
        """Its own, and then those of the other side."""
        self.in_place, self.to_other = _PLACES(own, own, rings), _PLACES(own, other, rings)
        """The places for a batch that cannot fail, and for one that can."""
