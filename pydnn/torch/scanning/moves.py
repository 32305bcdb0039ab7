"""PyTorch's views, joins, indices and conversions on traced values, with PyTorch's signatures."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

import pydnn.graph as G
from pydnn.frontends.tracing import indexing, shapes, values
from pydnn.frontends.tracing.refusal import Refusal
from pydnn.frontends.tracing.ufuncs import call
from pydnn.frontends.tracing.values import Complex, Operand, Traced
from pydnn.graph.node import common_shape
from pydnn.torch.scanning.spellings import Axes, Table, listed
from pydnn.torch.scanning.standins import numpy_type


def _broadcast_tensors(*tensors: Any) -> list[Traced]:
    tensors = tuple(listed(tensors))
    nodes, axis = values.aligned([x.parts[0] for x in tensors])
    shape = Traced(G.full(common_shape([x.shape for x in nodes]), 0), axis, tensors[0].batch).shape
    return [shapes.broadcast_to(x, shape) for x in tensors]


def _like(number: float) -> Callable[..., Traced]:
    return lambda input, *, dtype=None: _full_like(input, number, dtype=dtype)


def _full_like(input: Traced, fill_value: float, *, dtype: Any = None) -> Traced:
    return values.filled_like(
        input, fill_value, input.dtype if dtype is None else numpy_type(dtype)
    )


def _filled(x: Traced, new: Operand) -> Traced:
    return indexing.assigned(x, ..., new)


def _scatter(combine: str | None) -> Callable[..., Traced]:
    def scatter(
        input: Traced, dim: int, index: Traced, src: Any = None, value: Any = None
    ) -> Traced:
        new = value if src is None else src
        new = new if isinstance(new, Traced) else input.batch.constant(new)
        for axis in range(new.ndim):
            if G.ROWS not in (new.shape[axis], index.shape[axis]):
                new = shapes.narrow(new, axis, slice(index.shape[axis]))
        if index.axis is None and new.axis is not None:
            index = values.over_rows(index, new.axis)
        return indexing.placed(*indexing.along_axis(input, dim, index), new, combine, False)

    return scatter


def _flip(x: Traced, axes: Iterable[int]) -> Traced:
    for axis in axes:
        x = shapes.narrow(x, axis, slice(None, None, -1))
    return x


def _repeat(x: Traced, counts: list[int]) -> Traced:
    x = shapes.expand_dims(x, range(len(counts) - x.ndim))
    for axis, count in enumerate(counts):
        x = x if count == 1 else shapes.concatenate([x] * count, axis)
    return x


def _split(tensor: Traced, split_size_or_sections: Any, dim: int = 0) -> list[Traced]:
    if isinstance(size := split_size_or_sections, int):
        return shapes.split(
            tensor, range(size, shapes.size_along(tensor, dim, "splitting"), size), dim
        )
    return shapes.split(tensor, accumulate(size[:-1]), dim)


def _chunk(input: Traced, chunks: int, dim: int = 0) -> list[Traced]:
    return _split(input, -(-shapes.size_along(input, dim, "splitting") // chunks), dim)


def _narrow(input: Traced, dim: int, start: int, length: int) -> Traced:
    return shapes.narrow(input, dim, slice(start, start + length or None if length else start))


def _flatten(input: Traced, start_dim: int = 0, end_dim: int = -1) -> Traced:
    first, last = (values.checked_axis(axis, input.ndim) for axis in (start_dim, end_dim))
    return shapes.reshape(input, [*input.shape[:first], -1, *input.shape[last + 1 :]])


def _unflatten(input: Traced, dim: int, sizes: Sequence[int]) -> Traced:
    axis = values.checked_axis(dim, input.ndim)
    return shapes.reshape(input, [*input.shape[:axis], *sizes, *input.shape[axis + 1 :]])


def _squeeze(input: Traced, dim: Axes = None) -> Traced:
    axes = values.checked_axes(dim, input.ndim)
    if input.axis in axes and 1 in input.batch.counts:
        raise Refusal("this squeeze removes the one row of the batch; name the axis to remove")
    return shapes.squeeze(input, [axis for axis in axes if input.shape[axis] == 1])


def _expand(input: Traced, *sizes: Any, size: Any = None) -> Traced:
    new = size or listed(sizes)
    old = [*[1] * (len(new) - input.ndim), *input.shape]
    return shapes.broadcast_to(input, [a if b == -1 else b for a, b in zip(old, new, strict=True)])


def _converted(input: Traced, *args: object, **options: object) -> Traced:
    """The result then gets the type that PyTorch gave it."""
    return input


COPIES: Table = {
    "cat concat concatenate": lambda tensors, dim=0: shapes.concatenate(tensors, dim),
    "hstack": lambda tensors: shapes.concatenate(tensors, min(tensors[0].ndim - 1, 1)),
    "stack": lambda tensors, dim=0: shapes.stack(tensors, dim),
    "zeros_like empty_like": _like(0),
    "ones_like": _like(1),
    "full_like": _full_like,
    "copy": lambda input, src: _filled(input, src),
    "fill": lambda input, value: _filled(input, value),
    "zero": lambda input: _filled(input, 0),
    "clone": lambda input: input,
    "flip": lambda input, *dims, **named: _flip(input, listed([*dims, *named.values()])),
    "roll": lambda input, shifts, dims=None: shapes.roll(input, shifts, dims),
    "diag": lambda input, diagonal=0: shapes.diag(input, diagonal),
    "diag_embed": lambda input, offset=0: shapes.diagonal_matrix(input, offset),
    "tril": lambda input, diagonal=0: shapes.banded(input, -np.inf, diagonal),
    "triu": lambda input, diagonal=0: shapes.banded(input, diagonal, np.inf),
    "gather": lambda input, dim, index: indexing.picked(
        *indexing.along_axis(input, dim, index), False
    ),
    "take_along_dim": lambda input, indices, dim: indexing.taken_along(input, indices, dim),
    "index_select": lambda input, dim, index: indexing.picked(
        input, {dim % input.ndim: shapes.reshape(index, index.shape or [1])}, False
    ),
    "scatter": _scatter(None),
    "scatter_add": _scatter("add"),
    "broadcast_tensors": _broadcast_tensors,
    "repeat": lambda input, *repeats: _repeat(input, listed(repeats)),
}

VIEWS: Table = {
    "reshape view": lambda input, *sizes, shape=None: shapes.reshape(input, shape or listed(sizes)),
    "reshape_as view_as": lambda input, other: shapes.reshape(input, other.shape),
    "flatten": _flatten,
    "unflatten": _unflatten,
    "unsqueeze": lambda input, dim: shapes.expand_dims(input, dim),
    "squeeze": _squeeze,
    "expand broadcast_to": _expand,
    "expand_as": lambda input, other: shapes.broadcast_to(input, other.shape),
    "transpose swapaxes swapdims": lambda input, dim0, dim1: shapes.swap_axes(input, dim0, dim1),
    "permute": lambda input, *axes, dims=None: shapes.transpose(input, dims or listed(axes)),
    "movedim moveaxis": lambda input, source, destination: shapes.move_axes(
        input, source, destination
    ),
    "t T": lambda input: shapes.transpose(input, range(input.ndim)[::-1]),
    "mT": lambda input: shapes.swap_axes(input, -1, -2),
    "split split_with_sizes": _split,
    "chunk": _chunk,
    "unbind": lambda input, dim=0: shapes.unstack(input, dim),
    "narrow": _narrow,
    "select": lambda input, dim, index: indexing.index(
        input, (*[slice(None)] * (dim % input.ndim), index)
    ),
    "__getitem__": indexing.index,
    "detach data": lambda input: values.detached(input),
    "diagonal": lambda input, offset=0, dim1=0, dim2=1: shapes.diagonal(input, offset, dim1, dim2),
    "real": lambda input: values.part(input, 0),
    "imag": lambda input: values.part(input, 1),
    "conj conj_physical": lambda input: call("conjugate", input),
    "view_as_real": lambda input: shapes.stack(input.parts, -1),
    "view_as_complex": lambda input: Complex(*shapes.unstack(input, -1)),
    "to type type_as float double cfloat cdouble bool int long cpu": _converted,
    "contiguous resolve_conj positive __pos__": _converted,
}
"""Their results may share the memory of their first argument."""
