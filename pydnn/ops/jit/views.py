"""Strided tensors as a program sees them, and the base of the generated operators."""

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple

from pydnn.codegen.dsl import Address
from pydnn.codegen.runtime import JitImplementation, Node, Planning
from pydnn.core.dtypes import DataType
from pydnn.core.lazy import lazy
from pydnn.core.signature import Slot
from pydnn.ops.base import Desc, OpProblem

CHANNEL_LAST = (0, 2, 3, 1)


class View(NamedTuple):
    """Strides count bytes, and may be anything."""

    address: Address
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DataType = DataType.f32

    @classmethod
    def scratch(cls, planning: Planning, dims: Sequence[int], order: Sequence[int]) -> "View":
        """Dense f32, with the axes in `order` from the outermost."""
        strides, size = [0] * len(dims), DataType.f32.size
        for axis in reversed(order):
            strides[axis], size = size, size * dims[axis]
        return cls(planning.scratch(size), tuple(dims), tuple(strides))

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def order(self) -> list[int]:
        """The axes from the outermost in memory. Those of one element come first."""
        axes = range(len(self.dims))
        return sorted(axes, key=lambda axis: (self.dims[axis] > 1, -abs(self.strides[axis])))

    def is_contiguous(self, axis: int) -> bool:
        return self.dims[axis] == 1 or self.strides[axis] == self.dtype.size

    def part(self, axis: int, indices: range) -> "View":
        dims = *self.dims[:axis], len(indices), *self.dims[axis + 1 :]
        address = self.address.plus(indices.start * self.strides[axis])
        return self._replace(address=address, dims=dims)

    def as_image(self) -> "View":
        """[N, C, H, W], from fewer axes."""
        missing = 4 - len(self.dims)
        dims = *self.dims[:2], *[1] * missing, *self.dims[2:]
        strides = *self.strides[:2], *[0] * missing, *self.strides[2:]
        return self._replace(dims=dims, strides=strides)

    def pixel_pitch(self) -> int | None:
        """The step from pixel to pixel, if the image is a plain matrix [N·H·W, C]."""
        axes = [axis for axis in (3, 2, 0) if self.dims[axis] > 1]
        pitch = step = self.strides[axes[0]] if axes else 0
        for axis in axes:
            if self.strides[axis] != step:
                return None
            step *= self.dims[axis]
        return pitch if self.is_contiguous(1) else None


class JitOp(JitImplementation[OpProblem[Desc]], Generic[Desc]):
    """A subclass writes `nodes`, which is never asked about an empty output."""

    @property
    def desc(self) -> Desc:
        return self.problem.desc

    def slots(self) -> list[Slot]:
        return self.problem.slots()

    def program(self, planning: Planning) -> Sequence[Node]:
        return self.nodes(planning) if self.desc.dst.size else []

    def nodes(self, planning: Planning) -> Sequence[Node]:
        raise NotImplementedError

    def view(self, planning: Planning, name: str) -> View:
        md, given = self._by_name[name].md, planning.tensor(name, contiguous=None)
        return View(given.address, md.dims, given.strides, md.dtype)

    @lazy
    def _by_name(self) -> dict[str, Slot]:
        return {slot.name: slot for slot in self.slots()}
