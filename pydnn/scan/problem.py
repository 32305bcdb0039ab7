"""A scan problem: all that an implementation is told, and the tensors that it will be given."""

import abc
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydnn.core.memory import dense
from pydnn.core.primitive import Implementation
from pydnn.core.prop import Prop
from pydnn.core.signature import Slot
from pydnn.core.sizes import Dim
from pydnn.graph.node import name_of
from pydnn.scan.cell import TracedCell


@dataclass(frozen=True)
class Pass:
    """One pass of a cell, at no particular size. Plans and kernels are cached under this.

    Implementations always add to the weights' gradients: core clears them when it should.
    """

    cell: TracedCell
    prop: Prop
    wanted: tuple[str, ...]
    """What gets a gradient, in the order of the parameters. Both passes of training agree."""
    seeded: tuple[str, ...] = ()
    """The results whose gradients a backward pass takes."""

    def slots(self, T: Dim, MB: Dim, workspace: Dim, accumulates: bool = True) -> list[Slot]:
        """The sizes may be symbols. `workspace` counts elements."""
        cell, is_forward, slots = self.cell, self.prop is not Prop.backward, []
        states, weights = ({*map(name_of, each)} for each in (cell.step.states, cell.step.weights))

        def add(name: str, like: str, **rules: Any) -> None:
            slots.append(Slot(name, dense(*cell.type_of(like, T, MB)), **rules))

        for name in cell.parameters:
            owner = f"scan {name}" if name in weights else None
            add(name, name, is_optional=name in states, packed_for=owner)
        if cell.with_lengths:
            add("lengths", "lengths", bounds=(0, T), neutral=T)
        for name in cell.results:
            state = () if name in cell.outputs else (name.removeprefix("dst_"),)
            # The backward pass takes these, so that it can be given all, and does not read them.
            add(name, name, is_output=is_forward, is_optional=not is_forward, in_place_of=state)
        if not is_forward:
            for name in self.seeded:
                add(f"diff_{name}", name, is_optional=True)
            for name in self.wanted:
                is_sum = name in weights
                add(f"diff_{name}", name, is_output=True, is_sum=is_sum, accumulates=accumulates)
        if self.prop is not Prop.forward_inference:
            md = dense((workspace,), cell.dtype)
            slots.append(Slot("workspace", md, is_forward, is_workspace=True, is_private=True))
        return slots


@functools.lru_cache(256)
def pass_of(cell: TracedCell, prop: Prop, wanted: tuple[str, ...], seeded: tuple[str, ...]) -> Pass:
    """One object for equal passes, which caches then compare at once."""
    return Pass(cell, prop, wanted, seeded)


class ScanProblem(NamedTuple):
    pass_: Pass
    T: int
    MB: int
    sizes: tuple[int, ...]
    """The values of the cell's symbols."""


class ScanImplementation(Implementation[ScanProblem]):
    @abc.abstractmethod
    def workspace_size(self) -> int:
        """What the forward pass of training leaves for this family's backward pass, in elements."""

    @abc.abstractmethod
    def schedule(self) -> str:
        """For people: what is hoisted, the stages of a step, and what is saved."""
