"""Packed tensors: weights in the order that a kernel reads them."""

from typing import Any

from pydnn.core.dtypes import Array
from pydnn.core.memory import Layout, MemoryDesc, address_of


class Packed:
    """An opaque, immutable copy of a tensor, made by `reorder`. `md` describes it."""

    __slots__ = ("_address", "_data", "_layout", "_md", "_other_forms", "_scales")

    strides = ()

    def __init__(self, plain: Array, md: MemoryDesc, scales: tuple[float, ...] | None) -> None:
        assert md.layout is not None and (plain.shape, plain.dtype) == (md.dims, md.dtype.numpy)
        self._md, self._layout, self._scales = md, md.layout, scales
        self._data = md.layout.pack(plain)
        self._data.flags.writeable = False
        self._address = address_of(self._data)
        self._other_forms: dict[Layout | None, Array | Packed] = {}

    @property
    def md(self) -> MemoryDesc:
        return self._md

    @property
    def layout(self) -> Layout:
        return self._layout

    @property
    def address(self) -> int:
        return self._address

    @property
    def scales(self) -> tuple[float, ...] | None:
        """The scales that `reorder` quantized it with, if it did."""
        return self._scales

    def unpack(self) -> Array:
        return self._layout.unpack(self._data)

    def in_layout(self, layout: Layout | None) -> "Array | Packed":
        """The same values for another pass or implementation. Each form is made once."""
        if layout is self._layout or layout == self._layout:
            return self
        if layout not in self._other_forms:
            plain, md = self.unpack(), self._md.replace(layout=layout)
            self._other_forms[layout] = plain if layout is None else Packed(plain, md, self._scales)
        return self._other_forms[layout]

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the bytes would lose their alignment.
        return Packed, (self.unpack(), self._md, self._scales)

    def __repr__(self) -> str:
        return f"<{self._md}>"
