"""A stack in f64, as a scan for each layer and direction."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pydnn.scan.cell import TracedCell
from pydnn.torch import equations
from pydnn.torch.batches import PackedRows
from pydnn.torch.scanning import compiled
from pydnn.torch.schedules import step_of
from pydnn.torch.stack import Stack

_LEAST_STEPS = 4
"""Fewer do not repay laying the weights out."""


def run(stack: Stack, packing: PackedRows | None, tensors: Sequence[Tensor | None]) -> list[Tensor]:
    full, places = equations.with_states(stack, packing, tensors), stack.state_places
    if 0 in full[0].shape or (packing.sizes if packing else full[0].shape)[0] < _LEAST_STEPS:
        return equations.compute(stack, packing, tensors)
    (x, *shared), firsts, parameters = full[: places.start], full[places], full[places.stop :]
    is_real = lengths = None
    if packing:
        is_real = packing.batch_sizes[:, None] > torch.arange(packing.sizes[1])
        lengths = is_real.sum(0)
        x, *shared = (
            y.new_zeros(*is_real.shape, y.shape[1]).index_put((is_real,), y) for y in (x, *shared)
        )
    count, lasts = len(stack.direction_shapes()), list[Sequence[Tensor]]()
    for index in range(stack.layers):
        halves = []
        for reverse in (False, True)[: stack.directions]:
            cell, place = _cell(stack.layer(index), reverse, packing is not None), len(lasts)
            own = *(first[place] for first in firsts), *parameters[place * count :][:count]
            y, *states = compiled.run(cell, [x, *shared, *own], lengths)
            halves.append(y)
            lasts.append(states)
        x = torch.cat(halves, 2) if stack.bidirectional else halves[0]
    return [x if is_real is None else x[is_real], *map(torch.stack, zip(*lasts, strict=True))]


@functools.lru_cache(64)
def _cell(layer: Stack, reverse: bool, with_lengths: bool) -> TracedCell:
    return TracedCell(step_of(layer, np.float64), ("y",), reverse, with_lengths)
