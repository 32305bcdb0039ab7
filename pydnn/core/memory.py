"""Memory descriptors: the shape, type and layout of a tensor."""

import collections
import contextlib
import ctypes
import math
import mmap
import string
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np

from pydnn.core.arithmetic import round_up
from pydnn.core.dtypes import Array, DataType
from pydnn.core.errors import InvalidArguments
from pydnn.core.lazy import lazy
from pydnn.core.sizes import Dim
from pydnn.core.values import integer, sequence

PAGE = 4096
CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
_WORTH_ALIGNING = 2048
_WORTH_HUGE_PAGES = 96 << 10
_rest_of_huge_page = collections.deque[Array](maxlen=1)

# A tag lists the axes from the outermost in memory to the innermost; "a" is the first of dims.
_NAMES_OF_TAGS = {
    "a": ["x"],
    "ab": ["nc", "oi"],
    "ba": ["cn", "io"],
    "abc": ["tnc", "ncw", "oiw"],
    "acb": ["nwc", "owi"],
    "bac": ["ntc"],
    "cba": ["wio"],
    "abcd": ["ldnc", "ldgo", "ldio", "nchw", "oihw"],
    "abdc": ["ldoi"],
    "acdb": ["nhwc", "ohwi"],
    "cdba": ["hwio"],
    "abcde": ["ldigo"],
    "abdec": ["ldgoi"],
}
_TAG_ALIASES = {name: tag for tag, names in _NAMES_OF_TAGS.items() for name in names}

# Which of an Attr's scales turn real numbers into a tensor's integers.
Scaling: TypeAlias = Literal["data", "weights", "projection"]


class Layout(Protocol):
    """An order of elements that suits a kernel, and that strides cannot express. Hashable."""

    @property
    def owner(self) -> str:
        """What the tensor is packed for, such as "gru weights_iter"."""

    def pack(self, plain: Array) -> Array:
        """The packed bytes of an array that has the descriptor's dims and type."""

    def unpack(self, data: Array) -> Array:
        """The inverse of `pack`."""


@dataclass(frozen=True, init=False, repr=False)
class MemoryDesc:
    """`MemoryDesc(dims, dtype, tag or strides)`. Strides count elements.

    The tag "any" leaves the layout to the primitive. A descriptor decides how fresh outputs are
    laid out; an array that is passed in may have any strides.
    """

    dims: tuple[int, ...]
    dtype: DataType
    strides: tuple[int, ...]
    layout: Layout | None
    scaling: Scaling | None = field(compare=False)

    def __init__(
        self,
        dims: Sequence[int],
        dtype: object = "f32",
        tag: str | Sequence[int] | None = None,
        *,
        strides: Sequence[int] | None = None,
    ) -> None:
        shape = tuple([integer("dims", size) for size in sequence("dims", dims)])
        if tag is not None and strides is not None:
            raise InvalidArguments("expected a tag or strides, got both")
        order = tag if strides is None else strides
        if order is None or isinstance(order, str):
            steps = _strides_of_tag(shape, "any" if order is None else order)
        else:
            steps = _checked_strides(shape, order)
        vars(self).update(
            dims=shape, dtype=DataType.of("dtype", dtype), strides=steps, layout=None, scaling=None
        )

    @classmethod
    def of(cls, name: str, tensor: object) -> "MemoryDesc":
        """The plain descriptor that a descriptor, packed weights or an array stands for."""
        md = getattr(tensor, "md", tensor)
        if isinstance(md, MemoryDesc):
            return md.plain()
        array = as_array(name, tensor)
        if array.flags.c_contiguous or 0 in array.strides:
            return dense(array.shape, DataType.of(name, array.dtype))
        outermost_first = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
        tag = "".join(string.ascii_lowercase[axis % 26] for axis in outermost_first)
        return cls(array.shape, DataType.of(name, array.dtype), tag)

    def replace(self, **changes: Any) -> "MemoryDesc":
        """A copy with other fields. They are not checked: this is for pydnn's own use."""
        return _memory_desc(**{name: getattr(self, name) for name in _FIELDS} | changes)

    def resized(self, dims: tuple[Any, ...]) -> "MemoryDesc":
        """Other dims, unchecked, with the axes in the same order and without padding."""
        if self.is_dense:
            return dense(dims, self.dtype)
        order = sorted(range(len(dims)), key=lambda a: (-self.strides[a], self.dims[a] == 1))
        return _memory_desc(dims, self.dtype, dense_strides(_at_least_one(dims), 1, order))

    def plain(self) -> "MemoryDesc":
        return self if self.layout is None else self.replace(layout=None)

    @lazy
    def size(self) -> int:
        """The number of elements, padding aside."""
        return math.prod(self.dims)

    @lazy
    def is_dense(self) -> bool:
        """Whether this is C order without padding."""
        return self.strides == dense_strides(_at_least_one(self.dims))

    def allocate(self) -> Array:
        """An uninitialized array with these dims, type and strides."""
        if self.is_dense or not self.size:
            return aligned_empty(self.dims, self.dtype.numpy)
        span = 1 + sum((n - 1) * step for n, step in zip(self.dims, self.strides, strict=True))
        strides = [step * self.dtype.size for step in self.strides]
        return np.ndarray(self.dims, self.dtype.numpy, np.zeros(span, self.dtype.numpy), 0, strides)

    def __repr__(self) -> str:
        if self.layout is not None:
            order = f", packed for {self.layout.owner}"
        else:
            order = "" if self.is_dense else f", strides={self.strides}"
        return f"MemoryDesc({self.dims}, {self.dtype!r}{order})"


_FIELDS = [entry.name for entry in fields(MemoryDesc)]


def dense(dims: tuple[Any, ...], dtype: DataType) -> MemoryDesc:
    """C order, for dims that need no check. They may be sizes in symbols."""
    strides, step = [], 1
    for size in dims[::-1]:
        strides.append(step)
        step *= 1 if size == 0 else size
    md = _memory_desc(dims, dtype, tuple(strides[::-1]))
    vars(md)["is_dense"] = True
    return md


def dense_strides(
    dims: Sequence[Dim], itemsize: int = 1, order: Sequence[int] | None = None
) -> tuple[Any, ...]:
    """For axes that lie in `order` from the outermost: by default as they come."""
    strides: list[Dim] = [0] * len(dims)
    step: Dim = itemsize
    for axis in reversed(range(len(dims)) if order is None else order):
        strides[axis], step = step, step * dims[axis]
    return tuple(strides)


def _at_least_one(dims: Sequence[Dim]) -> list[Dim]:
    return [1 if size == 0 else size for size in dims]


def _memory_desc(
    dims: tuple[Any, ...],
    dtype: DataType,
    strides: tuple[Any, ...],
    layout: Layout | None = None,
    scaling: Scaling | None = None,
) -> MemoryDesc:
    md = object.__new__(MemoryDesc)
    vars(md).update(dims=dims, dtype=dtype, strides=strides, layout=layout, scaling=scaling)
    return md


def _strides_of_tag(dims: tuple[int, ...], tag: str) -> tuple[int, ...]:
    axes = string.ascii_lowercase[: len(dims)]
    order = axes if tag == "any" else _TAG_ALIASES.get(tag, tag)
    if len(order) != len(dims) or (order is not axes and sorted(order) != list(axes)):
        names = [name for name, letters in _TAG_ALIASES.items() if len(letters) == len(dims)]
        raise InvalidArguments(
            f"tag: expected {', '.join(['any', *names])} or an order of the letters {axes!r} "
            f"for dims {dims}; got {tag!r}"
        )
    return dense_strides(_at_least_one(dims), 1, [*map(axes.index, order)])


def _checked_strides(dims: tuple[int, ...], given: object) -> tuple[int, ...]:
    strides = tuple(integer("strides", step) for step in sequence("strides", given))
    if len(strides) != len(dims):
        raise InvalidArguments(f"strides: expected one for each of dims {dims}, got {strides}")
    if may_overlap_itself(dims, strides, 1):
        raise InvalidArguments(
            f"strides: expected a place of its own for each element of dims {dims}, got {strides}"
        )
    return strides


def may_overlap_itself(dims: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    """False if each axis steps over all that the axes inside it cover."""
    if 0 in dims:
        return False
    covered = itemsize
    for step, size in sorted(zip(map(abs, strides), dims, strict=True)):
        if size > 1 and step < covered:
            return True
        covered += step * (size - 1)
    return False


def as_array(name: str, tensor: object) -> Array:
    """A NumPy view of an array or of a DLPack tensor. It never copies and never casts."""
    if type(tensor) is np.ndarray:
        return tensor
    if isinstance(tensor, np.ndarray):
        if isinstance(tensor, np.ma.MaskedArray):
            raise InvalidArguments(f"{name}: expected a plain array, got a masked one")
        return np.asarray(tensor)
    if not hasattr(tensor, "__dlpack__"):
        raise InvalidArguments(
            f"{name}: expected a NumPy array or a DLPack tensor, got {type(tensor).__name__}"
        )
    try:
        array = np.from_dlpack(tensor)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArguments(f"{name}: NumPy cannot view this tensor: {error}") from error
    if array.size and is_torch_tensor(tensor):
        _check_torch_memory(name, tensor)
    return array


def is_torch_tensor(tensor: object) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch"), "Tensor", ()))


def torch_placement(tensor: Any) -> tuple[object, ...]:
    """All that a view of a PyTorch tensor rests on. PyTorch can change each part in place."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_neg()


def _check_torch_memory(name: str, tensor: Any) -> None:
    """PyTorch also exports tensors whose memory does not hold their values."""
    if tensor.is_neg():
        raise InvalidArguments(
            f"{name}: expected a tensor that stores its values, got a lazily negated one; "
            "call resolve_neg() on it"
        )
    if not tensor.data_ptr() or not tensor.untyped_storage().nbytes():
        raise InvalidArguments(f"{name}: expected a tensor with memory, got one without")


_WORD = ctypes.sizeof(ctypes.c_size_t)
_FIRST_FIELDS = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_size_t))


def address_of(array: Array) -> int:
    """Where the first element lies.

    This reads the field that NumPy's `PyArray_DATA` reads, which is part of its stable ABI.
    `array.ctypes.data` takes several times as long, and a streaming step needs a dozen addresses.
    """
    return _FIRST_FIELDS[id(array) // _WORD]


def addresses_of(tensors: Iterable[Any]) -> list[int]:
    """Of arrays, and of packed weights."""
    return [_FIRST_FIELDS[id(t) // _WORD] if type(t) is np.ndarray else t._address for t in tensors]


def aligned_empty(dims: tuple[int, ...], dtype: np.dtype[Any], alignment: int = 0) -> Array:
    """By default on a cache line, unless it is small: vectors are stored faster there."""
    if (count := math.prod(dims)) < _WORTH_ALIGNING and not alignment:
        return np.empty(dims, dtype)
    raw = np.empty(count * dtype.itemsize + (alignment := alignment or CACHE_LINE), np.uint8)
    return np.ndarray(dims, dtype, raw, -address_of(raw) % alignment)


def aligned_zeros(count: int, dtype: Any, alignment: int = CACHE_LINE) -> Array:
    """A flat array whose address is a multiple of `alignment` bytes."""
    size = count * np.dtype(dtype).itemsize
    raw = np.zeros(size + alignment, np.uint8)
    return np.ndarray((count,), dtype, raw, -address_of(raw) % alignment)


def streaming_zeros(size: int) -> Array:
    """Page-aligned bytes that kernels will read over and over, such as packed weights.

    Large ones lie in huge pages. Small pages land anywhere in the second-level cache, so some of
    its sets overflow long before it is full. Neighbours share a huge page, so as not to waste it.
    """
    if size < _WORTH_HUGE_PAGES:
        return aligned_zeros(size, np.uint8, PAGE)
    if size >= _HUGE_PAGE:
        return _huge_pages(round_up(size, _HUGE_PAGE))[:size]
    try:
        room = _rest_of_huge_page.pop()
    except IndexError:
        room = _huge_pages(_HUGE_PAGE)
    if room.size < size:
        room = _huge_pages(_HUGE_PAGE)
    _rest_of_huge_page.append(room[round_up(size, PAGE) :])
    return room[:size]


def _huge_pages(size: int) -> Array:
    try:
        mapping = mmap.mmap(-1, size + _HUGE_PAGE, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {size:,} bytes") from error
    with contextlib.suppress(AttributeError, OSError):  # only Linux takes this advice
        mapping.madvise(mmap.MADV_HUGEPAGE)
    raw = np.frombuffer(mapping, np.uint8)
    return raw[-address_of(raw) % _HUGE_PAGE :][:size]
