"""A primitive's tensors, and the checks that every argument passes before any kernel sees it."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments
from pydnn.core.memory import (
    PAGE,
    MemoryDesc,
    address_of,
    aligned_empty,
    aligned_zeros,
    as_array,
    dense,
    may_overlap_itself,
)
from pydnn.core.packed import Packed
from pydnn.core.sizes import evaluator
from pydnn.core.values import unknown

# Checked arguments by name. Each is an array, or `Packed` in exactly its slot's layout.
Tensors: TypeAlias = dict[str, Any]
Dims: TypeAlias = tuple[int, ...]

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
    is_private: bool = False
    """A workspace that only its implementation reads. A fresh one holds anything."""
    bounds: tuple[Any, Any] | None = None
    """The least and greatest value of an input that kernels use as an index."""
    packed_for: str | None = None
    """The owner that packed weights must name. None if only arrays will do."""
    scales: tuple[float, ...] | None = None
    """The scales that packed weights must have been quantized with."""

    def check(self, tensor: object, dims: Dims | None = None) -> Array | Packed:
        """`dims` are those of `md` at the sizes of the call, if it has symbols."""
        dims = self.md.dims if dims is None else dims
        if isinstance(tensor, Packed):
            return self._check_packed(tensor)
        array, md = as_array(self.name, tensor), self.md
        if array.dtype != md.dtype.numpy:
            got = array.dtype if array.dtype.isnative else f"{array.dtype.str}, another byte order"
            raise self._error(f"type {md.dtype} ({md.dtype.numpy})", got)
        if self.is_workspace:
            self._check_workspace(array, dims[0])
        elif array.shape != dims:
            raise self._error(f"shape {dims}", array.shape)
        if self.is_output:
            self._check_writable(array)
        return array

    def check_bounds(self, array: Array, bounds: tuple[int, int] | None = None) -> None:
        low, high = bounds or self.bounds or (0, 0)
        if array.size and not low <= array.min() <= array.max() <= high:
            index = int(np.flatnonzero((array < low) | (array > high))[0])
            raise self._error(f"values from {low} to {high}", f"{array.flat[index]} at {index}")

    def allocator(self) -> Callable[[Dims, np.dtype[Any]], Array]:
        if self.is_private:
            return lambda dims, dtype: aligned_empty(dims, dtype, PAGE)
        if self.is_workspace:
            return lambda dims, dtype: aligned_zeros(dims[0], dtype, PAGE)
        return aligned_empty if self.md.is_dense else lambda *_: self.md.allocate()

    def _check_packed(self, packed: Packed) -> Array | Packed:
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

    def _check_workspace(self, array: Array, size: int) -> None:
        if array.ndim != 1 or array.size < size:
            raise self._error(f"a flat array of {size} elements", f"shape {array.shape}")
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

    `optional` names the tensors that others of its kind have. They may be passed as None. The dims
    of dense tensors, bounds and neutral values may be sizes in `symbols`. Such a signature serves
    all sizes, and `at` gives the one that checks a call.
    """

    def __init__(
        self, slots: Iterable[Slot], optional: Collection[str] = (), symbols: Sequence[str] = ()
    ) -> None:
        self.slots, self._optional = {slot.name: slot for slot in slots}, optional
        slots = self.slots.values()
        self.inputs = tuple(s.name for s in slots if not s.is_output)
        self.outputs = tuple(s.name for s in slots if s.is_output)
        self.bounded = tuple(s.name for s in slots if s.bounds)
        self.sums = tuple(s for s in slots if s.is_sum)
        self._rows = [
            (s.name, s, s.md.dtype.numpy, not (s.is_output or s.is_workspace), s.allocator())
            for s in slots
        ]
        numbers = tuple(s.md.dims for s in slots), tuple((s.neutral, s.bounds) for s in slots)
        self._dims, self._values = numbers
        self._numbers_at = evaluator(numbers, symbols) if symbols else None
        self._places = {name: place for place, name in enumerate(self.slots)}
        self._stand_ins: dict[str, Array] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        slots = [
            replace(slot, md=self.md(name), neutral=neutral, bounds=bounds)
            for (name, slot), (neutral, bounds) in zip(
                self.slots.items(), self._values, strict=True
            )
        ]
        return Signature, (slots, self._optional)

    def at(self, *sizes: int) -> "Signature":
        assert self._numbers_at is not None
        sized = object.__new__(Signature)
        sized.__dict__ = vars(self).copy()
        (sized._dims, sized._values), sized._stand_ins = self._numbers_at(*sizes), {}
        return sized

    def md(self, name: str) -> MemoryDesc:
        md, dims = self.slots[name].md, self._dims[self._places[name]]
        return md if md.dims == dims else dense(dims, md.dtype)

    def complete(self, given: Mapping[str, object]) -> Tensors:
        """Check what the caller gave and allocate the rest. Nothing of theirs is written."""
        if not given.keys() <= self.slots.keys():
            for name in sorted(given.keys() - self.slots.keys()):
                if given[name] is not None or name not in self._optional:
                    raise unknown("tensor name", name, self.slots)
        tensors: Tensors = {}
        passed_outputs = []
        for (name, slot, dtype, is_input, allocate), dims in zip(self._rows, self._dims):  # noqa: B905
            tensor = given.get(name)
            if tensor is None:
                is_fresh = slot.is_output and not slot.is_updated
                tensor = allocate(dims, dtype) if is_fresh else self._stand_in(slot, name in given)
            elif not (  # the usual cases, which a comparison or two spare the full check
                is_input and tensor.dtype is dtype and tensor.shape == dims
                if type(tensor) is np.ndarray
                else type(tensor) is Packed and tensor._md is slot.md and not slot.scales
            ):
                tensor = slot.check(tensor, dims)
                if slot.is_output:
                    passed_outputs.append(slot)
            tensors[name] = tensor
        if passed_outputs:
            owners = {name: _owner(t) for name, t in tensors.items() if type(t) is not Packed}
            for slot in passed_outputs:
                _refuse_overlap(slot, tensors, owners)
        return tensors

    def checked_indices(self, name: str, indices: Array) -> Array:
        """A copy of a bounded input, which no other thread can change after the check."""
        array = indices.copy()
        self.slots[name].check_bounds(array, self._values[self._places[name]][1])
        return array

    def sums_to_clear(self, given: Mapping[str, object]) -> list[str]:
        return [s.name for s in self.sums if not s.accumulates or given.get(s.name) is None]

    def _stand_in(self, slot: Slot, is_named: bool) -> Array:
        """The values of an omitted input: one row, which kernels can read without a copy."""
        name, place = slot.name, self._places[slot.name]
        if not (slot.is_optional or (is_named and slot.neutral is not None)):
            raise InvalidArguments(f"{name}: missing; expected {self.md(name).plain()}")
        if name not in self._stand_ins:
            dims, (neutral, _) = self._dims[place], self._values[place]
            row = np.empty(dims[-1:], slot.md.dtype.numpy)
            row[...], row.flags.writeable = neutral or 0, False
            strides = (0,) * (len(dims) - 1) + row.strides
            self._stand_ins[name] = np.ndarray(dims, row.dtype, row, 0, strides)
        return self._stand_ins[name]


def _owner(array: Array) -> int | None:
    """The id of the array that allocated this one's memory, if NumPy did."""
    base = array if array.base is None else array.base
    return id(base) if type(base) is np.ndarray and base.flags.owndata else None


def _refuse_overlap(slot: Slot, tensors: Tensors, owners: Mapping[str, int | None]) -> None:
    output, own = tensors[slot.name], owners[slot.name]
    for name, owner in owners.items():
        is_apart = own and owner and own != owner
        if is_apart or name == slot.name or not _overlap(output, other := tensors[name]):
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
