"""A scan problem: all that an implementation is told, and the tensors that it will be given."""

import abc
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydnn.core.dtypes import DataType
from pydnn.core.memory import MemoryDesc
from pydnn.core.primitive import Implementation
from pydnn.core.prop import Prop
from pydnn.core.signature import Slot
from pydnn.core.sizes import Dim
from pydnn.graph.operators.views import dense_strides
from pydnn.scan.cell import Cell, name_of

_SCALAR = MemoryDesc(())


@dataclass(frozen=True)
class Pass:
    """One pass of a cell, at no particular size. Plans and kernels are cached under this.

    Implementations always add to the weights' gradients: core clears them when it should.
    """

    cell: Cell
    prop: Prop
    wanted: tuple[str, ...]
    """What gets a gradient, in the order of the parameters. Both passes of training agree."""

    def slots(self, T: Dim, MB: Dim, workspace: Dim, accumulates: bool = True) -> list[Slot]:
        """The sizes may be symbols. `workspace` counts elements."""
        slots = []
        for name, (like, fixed, rules) in self._tensors.items():
            if fixed and accumulates:
                slots.append(fixed)
            else:
                md = _dense(*self.cell.type_of(like, T, MB))
                slots.append(Slot(name, md, accumulates=accumulates, **rules))
        if self.cell.with_lengths:
            md = _dense((MB,), DataType.s32)
            slots.append(Slot("lengths", md, bounds=(0, T), neutral=T))  # type: ignore[arg-type]
        if self.prop is not Prop.forward_inference:
            md, is_output = _dense((workspace,), self.cell.dtype), self.prop is not Prop.backward
            slots.append(Slot("workspace", md, is_output, is_workspace=True))
        return slots

    @functools.cached_property
    def _tensors(self) -> "Mapping[str, _Tensor]":
        cell, is_forward = self.cell, self.prop is not Prop.backward
        states, weights = (
            {*map(name_of, group)} for group in (cell.step.states, cell.step.weights)
        )
        tensors = {}

        def add(name: str, like: str, **rules: object) -> None:
            md = _dense(*cell.type_of(like, 0, 0))
            fixed = Slot(name, md, accumulates=True, **rules) if like in weights else None  # type: ignore[arg-type]
            tensors[name] = _Tensor(like, fixed, rules)

        for name in cell.parameters:
            owner = f"scan {name}" if name in weights else None
            add(name, name, is_optional=name in states, packed_for=owner)
        for name in cell.results:
            state = () if name in cell.outputs else (name.removeprefix("dst_"),)
            add(name, name, is_output=is_forward, in_place_of=state)
        if not is_forward:
            for name in cell.results:
                add(f"diff_{name}", name, is_optional=True)
            for name in self.wanted:
                add(f"diff_{name}", name, is_output=True, is_sum=name in weights)
        return tensors


class _Tensor(NamedTuple):
    like: str
    """The parameter or result whose shape and type it has."""
    fixed: Slot | None
    """Its slot, if that is the same at all sizes."""
    rules: Mapping[str, Any]


@functools.lru_cache(256)
def pass_of(cell: Cell, prop: Prop, wanted: tuple[str, ...]) -> Pass:
    """One object for equal passes, so that what it has worked out serves every size."""
    return Pass(cell, prop, wanted)


def _dense(dims: tuple[Dim, ...], dtype: DataType) -> MemoryDesc:
    strides = dense_strides(tuple([1 if size == 0 else size for size in dims]))
    return _SCALAR.replace(dims=dims, dtype=dtype, strides=strides)


class ScanProblem(NamedTuple):
    pass_: Pass
    T: int
    MB: int


class ScanImplementation(Implementation[ScanProblem]):
    @abc.abstractmethod
    def workspace_size(self) -> int:
        """What the forward pass of training leaves for this family's backward pass, in elements."""

    @abc.abstractmethod
    def schedule(self) -> str:
        """For people: what is hoisted, the stages of a step, and what is saved."""
