"""The workspace: what the forward pass leaves for the backward pass, in one flat buffer."""

import math
from dataclasses import dataclass, fields

from pydnn.core.arithmetic import round_up
from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments
from pydnn.core.memory import PAGE, as_array
from pydnn.core.values import unknown
from pydnn.rnn.desc import RnnDesc


@dataclass(frozen=True)
class Region:
    """A C-ordered array inside the workspace. Everything counts elements."""

    offset: int
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def end(self) -> int:
        return self.offset + self.size


@dataclass(frozen=True)
class WorkspaceLayout:
    """Five regions, each starting on a page. Time counts in the order of processing."""

    gates: Region
    """[L, D, T, MB, G, DHC]: activated, or the input where `RnnDesc.keeps_preactivation`."""
    states: Region
    """[L + 1, D, T + 1, S, MB, wic]: [l + 1, d, k] is layer l's state before its k-th step."""
    diff_states: Region
    """[L + 1, D, T + 1, S + 1, MB, wic]: room for a backward pass."""
    grid_comp: Region
    """[L, D, T, MB, DHC]: hU_o + b_3, when a linear-before-reset cell trains."""
    cell_comp: Region
    """[MB, G, DHC]: one linear-before-reset cell's hU. Scratchpad: it lies past the workspace."""

    @classmethod
    def of(cls, desc: RnnDesc, is_training: bool) -> "WorkspaceLayout":
        T, MB, L, SLC, SIC, DHC, DIC = desc.sizes
        cell = desc.cell
        D, G, S = len(desc.direction.reversals), cell.gates, cell.states
        wic = max(SLC, SIC, DHC, DIC)
        regions: list[Region] = []
        for shape in (
            (L, D, T, MB, G, DHC),
            (L + 1, D, T + 1, S, MB, wic),
            (L + 1, D, T + 1, S + 1, MB, wic),
            (L, D, T, MB, DHC) if cell.is_lbr and is_training else (0,),
            (MB, G, DHC) if cell.is_lbr else (0,),
        ):
            regions.append(Region(round_up(regions[-1].end, PAGE) if regions else 0, shape))
        return cls(*regions)

    def view(self, buffer: object, name: str) -> Array:
        """A region of `buffer` as a shaped array."""
        if name not in (names := [region.name for region in fields(self)]):
            raise unknown("region", name, names)
        array, region = as_array("buffer", buffer), getattr(self, name)
        if array.ndim != 1 or (region.size and array.size < region.end):
            raise InvalidArguments(
                f"buffer: expected a flat array of at least {region.end} elements for {name}, "
                f"got shape {array.shape}"
            )
        return array[region.offset : region.end].reshape(region.shape)
