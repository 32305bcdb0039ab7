"""What a generated implementation may ask for while it lays out the program of a call."""

import string
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from pydnn.codegen.dsl import Address
from pydnn.core.arithmetic import ceil_div, round_up
from pydnn.core.dtypes import Array
from pydnn.core.memory import CACHE_LINE, MemoryDesc, aligned_zeros
from pydnn.core.signature import Slot, Tensors

# The buffers of a call, by number. After these come the tensors, and then what is derived.
CONSTANTS, SCRATCH, FIRST_TENSOR = 0, 1, 2


class Tensor(NamedTuple):
    """Where an argument will be. Strides count bytes; packed weights have none."""

    address: Address
    strides: tuple[int, ...]

    @property
    def is_packed(self) -> bool:
        return not self.strides

    def at(self, *index: int) -> Address:
        """The address of an element, or of the first one that has these leading indices."""
        return self.address.plus(
            sum(i * step for i, step in zip(index, self.strides, strict=False))
        )


def row_pitch(size: int) -> int:
    """Bytes per row: whole cache lines, and an odd number of them, so that the rows of a tile fall
    into different cache sets."""
    return (ceil_div(size, CACHE_LINE) | 1) * CACHE_LINE


class Planning:
    """The facts of one call that a program may depend on: threads and strides, never values."""

    def __init__(
        self, slots: Mapping[str, Slot], strides: Mapping[str, tuple[int, ...]], threads: int
    ) -> None:
        self.threads = threads
        self.is_brief = False
        """Set this if the call is worth sharing only with workers that are awake."""
        self._slots, self._strides = slots, strides
        self._numbers = {name: number for number, name in enumerate(slots, FIRST_TENSOR)}
        self._constants = bytearray()
        self._known_constants: dict[bytes, Address] = {}
        self.scratch_size = 0
        self.staged: dict[str, MemoryDesc] = {}
        self.derivations: list[Callable[[Tensors], Array]] = []

    def __contains__(self, name: str) -> bool:
        return name in self._slots

    def tensor(self, name: str, *, contiguous: int | None = -1, tag: str | None = None) -> Tensor:
        """An argument, in a form that the kernels can take.

        That is dense in the order `tag` if one is given; else with the axis `contiguous` dense, or
        with any strides if that is None. An argument that came otherwise is copied around the call.
        Ask for one tensor always in the same way.
        """
        md, strides = self._slots[name].md, self._strides[name]
        if strides and md.size and (wanted := _staging(md, strides, contiguous, tag)):
            self.staged[name], strides = wanted, byte_strides(wanted)
        return Tensor(Address(self._numbers[name], 0), strides)

    def scratch(self, size: int) -> Address:
        """`size` bytes on a cache line. They hold anything when the call begins."""
        address = Address(SCRATCH, self.scratch_size)
        self.scratch_size += round_up(size, CACHE_LINE)
        return address

    def constant(self, array: Array) -> Address:
        """A read-only copy of `array` on a cache line."""
        data = array.tobytes()
        if data not in self._known_constants:
            self._known_constants[data] = Address(CONSTANTS, len(self._constants))
            self._constants += data.ljust(round_up(len(data), CACHE_LINE), b"\0")
        return self._known_constants[data]

    def derived(self, derive: Callable[[Tensors], Array]) -> Address:
        """A contiguous array that Python computes from the tensors before each call."""
        self.derivations.append(derive)
        return Address(FIRST_TENSOR + len(self._slots) + len(self.derivations) - 1, 0)

    def constants(self) -> Array:
        array = aligned_zeros(len(self._constants), np.uint8)
        array[:] = np.frombuffer(self._constants, np.uint8)
        return array


def byte_strides(md: MemoryDesc) -> tuple[int, ...]:
    return tuple(step * md.dtype.size for step in md.strides)


def _staging(
    md: MemoryDesc, strides: tuple[int, ...], contiguous: int | None, tag: str | None
) -> MemoryDesc | None:
    """The layout to copy a tensor into, or None if its own strides will do."""
    if tag is not None:
        wanted = MemoryDesc(md.dims, md.dtype, tag)
        axes = zip(md.dims, strides, byte_strides(wanted), strict=True)
        return wanted if any(size > 1 and got != step for size, got, step in axes) else None
    if contiguous is None or md.dims[contiguous] == 1 or strides[contiguous] == md.dtype.size:
        return None
    order = list(string.ascii_lowercase[: len(md.dims)])
    order.append(order.pop(contiguous))
    return MemoryDesc(md.dims, md.dtype, "".join(order))
