"""An RNN problem: all that an implementation is told, and the tensors that it will be given."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pydnn.core.attr import Attr
from pydnn.core.errors import Unimplemented
from pydnn.core.lazy import Keyed, lazy
from pydnn.core.memory import MemoryDesc, Scaling, dense
from pydnn.core.reorder import quantize, scale_array, scales_of
from pydnn.core.signature import Slot
from pydnn.rnn.desc import RnnDesc
from pydnn.rnn.kinds import Prop
from pydnn.rnn.tensors import DESTINATIONS, MATRICES, NAMES, WEIGHTS
from pydnn.rnn.workspace import WorkspaceLayout

SCALINGS: dict[str, Scaling] = {
    "weights_layer": "weights",
    "weights_iter": "weights",
    "weights_projection": "projection",
}
_IN_PLACE = {"dst_iter": ("src_iter",), "dst_iter_c": ("src_iter_c",)}
OPTIONAL_TENSORS = frozenset([*NAMES, *(f"diff_{name}" for name in NAMES), "workspace"])
# So many products of a u8 and an s8 always fit 32 bits. Dot instructions take s8 data as u8 too.
_MOST_INT8_TERMS = 2**31 // (255 * 128)


@dataclass(frozen=True)
class RnnProblem:
    """Implementations always add to the weight gradients: core clears them when it should."""

    desc: RnnDesc
    prop: Prop
    attr: Attr
    diff_weights_overwrite: bool = False

    def __post_init__(self) -> None:
        if self.desc.dtype.is_float:
            return
        if self.is_training:
            raise Unimplemented(
                f"prop: expected forward_inference for {self.desc.dtype} data, got {self.prop}"
            )
        for name, scaling in SCALINGS.items():
            if md := getattr(self.desc, name):
                scale_array(md.dims, self.attr, scaling)  # refuses a wrong number of scales

    @property
    def is_training(self) -> bool:
        return self.prop is not Prop.forward_inference

    @lazy
    def ws_layout(self) -> WorkspaceLayout:
        return WorkspaceLayout.of(self.desc, self.is_training)

    @lazy
    def symbolic(self) -> "RnnProblem":
        """This problem with the symbols "T" and "N" for its steps and rows.

        All its sizes share one such object, under which plans and signatures are cached.
        """
        key = self.desc._form, self.prop, self.attr, self.diff_weights_overwrite
        return _symbolic(Keyed(key, self))

    def require_32_bit_sums(self) -> None:
        """For implementations that add 8-bit products as integers."""
        desc, sizes = self.desc, self.desc.sizes
        if desc.dtype.is_float:
            return
        depths = {"SLC + SIC": sizes.SLC + sizes.SIC}
        if desc.weights_projection:
            depths["DHC"] = sizes.DHC
        for name, terms in depths.items():
            if terms > _MOST_INT8_TERMS:
                raise Unimplemented(
                    f"{name}: expected at most {_MOST_INT8_TERMS} channels of {desc.dtype} data, "
                    f"whose sums must fit 32 bits; got {terms}"
                )

    def owner(self, name: str) -> str:
        """What a packed form of these weights is for."""
        return f"{self.desc.cell} {name}"

    def slots(self) -> Iterator[Slot]:
        desc, is_forward = self.desc, self.prop is not Prop.backward
        for name, md in desc.tensors.items():
            if name in DESTINATIONS:
                yield Slot(name, md, is_output=is_forward, in_place_of=_IN_PLACE.get(name, ()))
            elif name in MATRICES:
                scales = None if md.dtype.is_float else scales_of(self.attr, SCALINGS[name])
                md = md.replace(scaling=SCALINGS[name])
                yield Slot(name, md, packed_for=self.owner(name), scales=scales)
            elif name == "lengths":
                yield Slot(name, md, bounds=(0, desc.sizes.T), neutral=desc.sizes.T)
            elif name in ("src_iter", "src_iter_c"):
                yield Slot(name, md, is_optional=True, neutral=self._zero(md))
            else:
                yield Slot(name, md, neutral=0 if name in WEIGHTS else None)
        if not is_forward:
            yield from self._gradient_slots()
        if self.is_training:
            md = dense((self.ws_layout.grid_comp.end,), desc.real_dtype)
            yield Slot("workspace", md, is_output=is_forward, is_workspace=True)

    def _zero(self, md: MemoryDesc) -> int:
        """The code that stands for 0."""
        return 0 if md.dtype.is_float else int(quantize(np.zeros(()), md.dtype, self.attr))

    def _gradient_slots(self) -> Iterator[Slot]:
        for name, md in self.desc.tensors.items():
            if name == "lengths":
                continue
            yield Slot(
                f"diff_{name}",
                md.replace(dtype=self.desc.real_dtype),
                is_output=name not in DESTINATIONS,
                is_optional=name in DESTINATIONS,
                is_sum=name in WEIGHTS,
                accumulates=not self.diff_weights_overwrite,
            )


class _Symbolic(RnnProblem):
    __eq__, __hash__ = object.__eq__, object.__hash__


@functools.lru_cache(256)
def _symbolic(keyed: Keyed[RnnProblem]) -> RnnProblem:
    problem = keyed.value
    desc = problem.desc._symbolic()
    return _Symbolic(desc, problem.prop, problem.attr, problem.diff_weights_overwrite)
