"""How the tensors of a call become a cell's: their type, and where each has the rows."""

import functools
import itertools
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

import pydnn.graph as G
from pydnn.frontends.tracing.refusal import Refusal
from pydnn.graph import Node
from pydnn.torch.scanning.loop import Request
from pydnn.torch.scanning.standins import numpy_type
from pydnn.torch.scanning.surroundings import require_plain
from pydnn.torch.scanning.trees import leaves, spelled

Form: TypeAlias = tuple[torch.Size, torch.dtype]
Forms: TypeAlias = tuple[tuple[Form, ...], tuple[Form, ...]]
"""Of the states, and of the inputs of one step."""
Axis: TypeAlias = int | None
"""Where a tensor of one step has the rows. None if it is the same for all."""


Placement: TypeAlias = tuple[bool, tuple[Axis, ...]]
"""What a layout has chosen: whether there is a batch, and the states' axes."""

_MOST_PLACEMENTS = 8


class RowAxes(NamedTuple):
    real: np.dtype[Any]
    rows: int
    is_batched: bool
    states: tuple[tuple[Node, ...], ...]
    inputs: tuple[tuple[Node, ...], ...]
    """These two have the parts of each tensor."""
    state_axes: tuple[Axis, ...]
    input_axes: tuple[Axis, ...]

    @property
    def placement(self) -> Placement:
        return self.is_batched, self.state_axes


def layouts_of(request: Request) -> list[RowAxes]:
    """The likeliest first. A wrong guess does no harm: its trace is exact, or it is refused."""
    if torch.is_autocast_enabled("cpu"):
        raise Refusal("a step cannot be compiled under autocast; turn that off around the scan")
    states, inputs = leaves(request.state), leaves(request.xs)
    for name, tensors in ("state", states), ("xs", inputs):
        for path, x in tensors.items():
            if not isinstance(x, Tensor):
                raise Refusal(f"{spelled(name, path)} is a {type(x).__name__}; make it a tensor")
            require_plain(x, name)
    forms = (
        tuple([(h.shape, h.dtype) for h in states.values()]),
        tuple([(x.shape[1:], x.dtype) for x in inputs.values()]),
    )
    return _layouts(forms, None if request.lengths is None else len(request.lengths))


@functools.lru_cache(1024)
def _layouts(forms: Forms, rows: int | None) -> list[RowAxes]:
    return [
        _layout(forms, count, axes)
        for count in (_row_counts(forms) if rows is None else [rows])
        for axes in _state_axes([shape for shape, _ in forms[0]], count)
    ]


def _row_counts(forms: Forms) -> list[int | None]:
    """How many rows there may be. None stands for a step that has no batch, or mixes its rows: all
    of each tensor is then one row."""
    states, inputs = ([shape for shape, _ in each] for each in forms)
    counts = [x[0] for x in inputs if x] + [h[0] for h in states if len(h) > 1]

    def fits(count: int) -> bool:
        is_found = not states or any(count in h for h in states)
        return is_found and all(count in h or len(h) < 2 for h in states)

    return [*itertools.islice(filter(fits, counts), 1), None]


def _state_axes(shapes: list[torch.Size], count: int | None) -> list[tuple[Axis, ...]]:
    """Where several axes have the size of the batch, states most likely agree on one."""
    choices: list[list[Axis]] = [
        [axis for axis, size in enumerate(shape) if size == count] or [None] for shape in shapes
    ]
    alike = (tuple(axes[min(n, len(axes) - 1)] for axes in choices) for n in range(3))
    others = itertools.islice(itertools.product(*choices), _MOST_PLACEMENTS)
    return [*dict.fromkeys([*alike, *others])][:_MOST_PLACEMENTS]


def _layout(forms: Forms, count: int | None, state_axes: tuple[Axis, ...]) -> RowAxes:
    states, inputs = forms
    is_wide = any(dtype in (torch.float64, torch.complex128) for _, dtype in (*states, *inputs))
    input_axes = tuple(0 if shape[:1] == (count,) else None for shape, _ in inputs)
    return RowAxes(
        np.dtype(np.float64 if is_wide else np.float32),
        1 if count is None else count,
        count is not None,
        _parameters("h", states, state_axes),
        _parameters("x", inputs, input_axes),
        state_axes,
        input_axes,
    )


def _parameters(
    name: str, forms: tuple[Form, ...], axes: tuple[Axis, ...]
) -> tuple[tuple[Node, ...], ...]:
    pairs = enumerate(zip(forms, axes, strict=True))
    return tuple(parameters_for(f"{name}{index}", *form, axis) for index, (form, axis) in pairs)


@functools.lru_cache(1024)
def parameters_for(
    name: str, shape: tuple[int, ...], dtype: torch.dtype, axis: Axis
) -> tuple[Node, ...]:
    """One for each part of a tensor."""
    if 0 in (own := [size for each, size in enumerate(shape) if each != axis]):
        raise Refusal("a tensor without elements cannot be compiled; leave it out")
    names = [f"{name}_real", f"{name}_imag"] if dtype.is_complex else [name]
    return tuple(G.parameter(each, (G.ROWS, *own), numpy_type(dtype.to_real())) for each in names)


def rows_at(tensor: Tensor, place: int, axis: Axis, rows: int) -> Tensor:
    """`place` is 1 for a sequence, and 0 for a state."""
    if axis is None:
        return tensor.unsqueeze(place).expand(*tensor.shape[:place], rows, *tensor.shape[place:])
    return tensor.movedim(place + axis, place) if axis else tensor


def as_seen(tensor: Tensor, place: int, axis: Axis) -> Tensor:
    """The inverse of `rows_at`."""
    if axis is None:
        return tensor.squeeze(place) if tensor.shape[place] == 1 else tensor.select(place, 0)
    return tensor.movedim(place, place + axis).contiguous() if axis else tensor
