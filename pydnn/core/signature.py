"""A primitive's tensors, and the checks that every argument passes before any kernel sees it."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments
from pydnn.core.lazy import lazy
from pydnn.core.memory import (
    PAGE,
    MemoryDesc,
    address_of,
    aligned_zeros,
    as_array,
    may_overlap_itself,
)
from pydnn.core.packed import Packed
from pydnn.core.values import unknown

# Checked arguments by name. Each is an array, or `Packed` in exactly its slot's layout.
Tensors: TypeAlias = dict[str, Any]

# Deciding exactly whether two strided arrays overlap can take exponential time.
_OVERLAP_EFFORT = 100_000


@dataclass(frozen=True)
class Slot:
    """One named tensor of a primitive, and the rules for it."""

    name: str
    md: MemoryDesc
    is_output: bool = False
    is_optional: bool = False
    """An input that is all `neutral`, or zeros, when omitted."""
    neutral: int | None = None
    """What an input holds when it is passed as None. Unless it is optional, it must be named."""
    is_updated: bool = False
    """An output that is read too, so the caller has to pass it."""
    in_place_of: tuple[str, ...] = ()
    """The inputs that this output may be the very same memory as."""
    is_sum: bool = False
    """An output that implementations add to. It starts at zero, unless it accumulates."""
    accumulates: bool = False
    """A sum that keeps what the caller passed in."""
    is_workspace: bool = False
    """Flat, contiguous, and at least as long as `md` says. A fresh one is page-aligned."""
    bounds: tuple[int, int] | None = None
    """The least and greatest value of an input that kernels use as an index."""
    packed_for: str | None = None
    """The owner that packed weights must name. None if only arrays will do."""
    scales: tuple[float, ...] | None = None
    """The scales that packed weights must have been quantized with."""

    def allocate(self) -> Array:
        if self.is_workspace:
            return aligned_zeros(self.md.size, self.md.dtype.numpy, PAGE)
        return self.md.allocate()

    @lazy
    def stand_in(self) -> Array:
        """The values of an omitted input: one row, which kernels can read without a copy."""
        row = np.full(self.md.dims[-1:], self.neutral or 0, self.md.dtype.numpy)
        return np.broadcast_to(row, self.md.dims)

    def check(self, tensor: object) -> Array | Packed:
        if isinstance(tensor, Packed):
            return self._check_packed(tensor)
        array, md = as_array(self.name, tensor), self.md
        if array.dtype != md.dtype.numpy:
            got = array.dtype if array.dtype.isnative else f"{array.dtype.str}, another byte order"
            raise self._error(f"type {md.dtype} ({md.dtype.numpy})", got)
        if self.is_workspace:
            self._check_workspace(array)
        elif array.shape != md.dims:
            raise self._error(f"shape {md.dims}", array.shape)
        if self.is_output:
            self._check_writable(array)
        return array

    def check_bounds(self, array: Array) -> None:
        assert self.bounds is not None
        low, high = self.bounds
        if array.size and not low <= array.min() <= array.max() <= high:
            index = int(np.flatnonzero((array < low) | (array > high))[0])
            raise self._error(f"values from {low} to {high}", f"{array.flat[index]} at {index}")

    def _check_packed(self, packed: Packed) -> Array | Packed:
        if packed.md is self.md and not self.scales:  # made for this very slot
            return packed
        owner, md = packed.layout.owner, packed.md
        if self.packed_for is None:
            raise self._error("a plain array", f"weights packed for {owner}")
        if owner != self.packed_for:
            raise self._error(f"weights packed for {self.packed_for}", f"those of {owner}")
        if md.dims != self.md.dims:
            raise self._error(f"shape {self.md.dims}", f"packed weights of shape {md.dims}")
        if md.dtype is not self.md.dtype:
            raise self._error(f"type {self.md.dtype}", f"packed weights of type {md.dtype}")
        if self.scales and packed.scales and self.scales != packed.scales:
            raise self._error("weights quantized with this primitive's attr", "other scales")
        return packed.in_layout(self.md.layout)

    def _check_workspace(self, array: Array) -> None:
        if array.ndim != 1 or array.size < self.md.size:
            raise self._error(f"a flat array of {self.md.size} elements", f"shape {array.shape}")
        if not array.flags.c_contiguous:
            raise self._error("a contiguous array", f"strides {array.strides}")

    def _check_writable(self, array: Array) -> None:
        flags = array.flags
        if not flags.writeable:
            raise self._error("a writable array", "a read-only one")
        if not flags.forc and may_overlap_itself(array.shape, array.strides, array.itemsize):
            raise self._error("elements that do not overlap", f"strides {array.strides}")

    def _error(self, expected: str, got: object) -> InvalidArguments:
        return InvalidArguments(f"{self.name}: expected {expected}, got {got}")


class Signature:
    """All the slots of one primitive, in order.

    `optional` names the tensors that others of its kind have. They may be passed as None.
    """

    def __init__(self, slots: Iterable[Slot], optional: Collection[str] = ()) -> None:
        self._optional = optional
        self.slots = {slot.name: slot for slot in slots}
        self.inputs = tuple(s.name for s in self.slots.values() if not s.is_output)
        self.outputs = tuple(s.name for s in self.slots.values() if s.is_output)
        self.bounded = [slot for slot in self.slots.values() if slot.bounds]
        self._sums = [slot for slot in self.slots.values() if slot.is_sum]
        # What an input is in the usual case, where one comparison spares it the full check.
        self._usual = [
            (s.name, s, None if s.is_output or s.is_workspace else (s.md.dims, s.md.dtype.numpy))
            for s in self.slots.values()
        ]

    def complete(self, given: Mapping[str, object]) -> Tensors:
        """Check what the caller gave and allocate the rest. Nothing of theirs is written."""
        if not given.keys() <= self.slots.keys():
            for name in sorted(given.keys() - self.slots.keys()):
                if given[name] is not None or name not in self._optional:
                    raise unknown("tensor name", name, self.slots)
        tensors: Tensors = {}
        passed_outputs = []
        for name, slot, usual in self._usual:
            tensor = given.get(name)
            if type(tensor) is np.ndarray and (tensor.shape, tensor.dtype) == usual:
                tensors[name] = tensor
            elif tensor is not None:
                tensors[name] = slot.check(tensor)
                if slot.is_output:
                    passed_outputs.append(slot)
            elif slot.is_output and not slot.is_updated:
                tensors[name] = slot.allocate()
            elif slot.is_optional or (slot.neutral is not None and name in given):
                tensors[name] = slot.stand_in
            else:
                raise InvalidArguments(f"{name}: missing; expected {slot.md.plain()}")
        for slot in passed_outputs:
            _refuse_overlap(slot, tensors)
        return tensors

    def sums_to_clear(self, given: Mapping[str, object]) -> list[str]:
        if not self._sums:
            return []
        return [s.name for s in self._sums if not s.accumulates or given.get(s.name) is None]


def _refuse_overlap(slot: Slot, tensors: Tensors) -> None:
    output = tensors[slot.name]
    for name, other in tensors.items():
        if name == slot.name or isinstance(other, Packed) or not _overlap(output, other):
            continue
        if name not in slot.in_place_of:
            raise InvalidArguments(
                f"{slot.name}: expected memory of its own, got an overlap with {name}"
            )
        if _placement(output) != _placement(other):
            raise InvalidArguments(
                f"{slot.name}: expected {name} itself or other memory, got a partial overlap"
            )


def _overlap(a: Array, b: Array) -> bool:
    try:
        return np.shares_memory(a, b, _OVERLAP_EFFORT)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _placement(array: Array) -> tuple[object, ...]:
    steps = [step for step, size in zip(array.strides, array.shape, strict=True) if size > 1]
    return address_of(array), array.shape, array.dtype, steps
