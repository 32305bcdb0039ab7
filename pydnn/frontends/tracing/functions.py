"""NumPy's functions on traced values, with NumPy's signatures. Ufuncs are in `ufuncs`."""

import functools
import operator
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

import pydnn.graph as G
from pydnn.core.sizes import Dim
from pydnn.frontends.tracing import indexing, products, shapes, ufuncs, values
from pydnn.frontends.tracing.refusal import Refusal
from pydnn.frontends.tracing.values import Traced, reduced


def _sizes(shape: Any) -> list[Dim]:
    listed = shape if isinstance(shape, Sequence) else [shape]
    return [size if size == G.ROWS else operator.index(size) for size in listed]


def _reduction(op: str) -> Callable[..., Traced]:
    def reduce(a: Traced, axis: Any = None, *, keepdims: bool = False, dtype: Any = None) -> Traced:
        a = a if dtype is None else _astype(a, dtype)
        y = values.repeated(op, a, axis, keepdims)
        return y if dtype is None else _astype(y, dtype)

    return reduce


def _mean(a: Traced, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Traced:
    return values.mean(a, axis, keepdims)


def _var(
    a: Traced,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    correction: float = 0,
) -> Traced:
    return reduced(lambda x, axes: G.variance(x, axes, ddof + correction), a, axis, keepdims)


def _std(a: Traced, *args: Any, **options: Any) -> Traced:
    return values.elementwise(G.root, _var(a, *args, **options))


def _norm(x: Traced, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Traced:
    if ord not in (None, "fro") and len(values.checked_axes(axis, x.ndim)) > 1:
        raise Refusal(f"a matrix norm of order {ord} cannot be compiled; leave `ord` out")
    order = 2 if ord in (None, "fro") else ord
    return reduced(functools.partial(values.norm, order=order), x, axis, keepdims)


def _array_split(ary: Traced, indices_or_sections: Any, axis: int = 0) -> list[Traced]:
    if np.ndim(indices_or_sections):
        return shapes.split(ary, indices_or_sections, axis)
    count = operator.index(indices_or_sections)
    size, longer = divmod(shapes.size_along(ary, axis, "splitting"), count)
    return shapes.split(ary, accumulate(size + (i < longer) for i in range(count - 1)), axis)


def _split(ary: Traced, indices_or_sections: Any, axis: int = 0) -> list[Traced]:
    size = shapes.size_along(ary, axis, "splitting")
    if not np.ndim(indices_or_sections) and size % indices_or_sections:
        raise Refusal(f"{size} elements do not split into {indices_or_sections} equal parts")
    return _array_split(ary, indices_or_sections, axis)


def _transpose(a: Traced, axes: Sequence[int] | None = None) -> Traced:
    return shapes.transpose(a, range(a.ndim)[::-1] if axes is None else axes)


def _clip(
    a: Traced, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Traced:
    return values.clip(a, min if a_min is None else a_min, max if a_max is None else a_max)


def _astype(x: Traced, dtype: Any, copy: bool = True) -> Traced:
    return values.converted(x, np.dtype(dtype))


def _full_like(a: Traced, fill_value: float, dtype: Any = None) -> Traced:
    return values.filled_like(a, fill_value, np.dtype(dtype or a.dtype))


def _einsum(equation: str, *operands: Traced, optimize: object = False) -> Traced:
    return products.einsum(equation, *operands)


def _outer(a: Traced, b: Traced) -> Traced:
    return products.einsum("i,j->ij", shapes.reshape(a, [-1]), shapes.reshape(b, [-1]))


def _place_of(op: str) -> Callable[..., Traced]:
    def place(a: Traced, axis: int | None = None, *, keepdims: bool = False) -> Traced:
        return values.extreme(op, *shapes.flattened(a, axis), keepdims)[1]

    return place


def _logical(op: str) -> Callable[..., Traced]:
    def reduce(a: Traced, axis: Any = None, *, keepdims: bool = False) -> Traced:
        return values.repeated(op, values.converted(a, G.BOOL), axis, keepdims)

    return reduce


def _pad(
    array: Traced, pad_width: Any, mode: str = "constant", *, constant_values: float = 0
) -> Traced:
    for axis, widths in enumerate(np.broadcast_to(pad_width, (array.ndim, 2)).tolist()):
        array = shapes.pad(array, axis, widths, mode, float(constant_values))
    return array


def _take(a: Traced, indices: Traced, axis: int | None = None) -> Traced:
    a, axis = shapes.flattened(a, axis)
    return indexing.picked(a, {values.checked_axis(axis, a.ndim): indices})


VIEWS: dict[Callable[..., Any], Callable[..., Any]] = {
    np.reshape: lambda a, shape: shapes.reshape(a, _sizes(shape)),
    np.transpose: _transpose,
    np.matrix_transpose: lambda x: shapes.swap_axes(x, -1, -2),
    np.swapaxes: lambda a, axis1, axis2: shapes.swap_axes(a, axis1, axis2),
    np.moveaxis: lambda a, source, destination: shapes.move_axes(a, source, destination),
    np.expand_dims: lambda a, axis: shapes.expand_dims(a, axis),
    np.squeeze: lambda a, axis=None: shapes.squeeze(a, axis),
    np.broadcast_to: lambda array, shape: shapes.broadcast_to(array, _sizes(shape)),
    np.split: _split,
    np.array_split: _array_split,
    np.hsplit: lambda ary, indices_or_sections: _split(
        ary, indices_or_sections, min(ary.ndim - 1, 1)
    ),
    np.real: lambda val: values.part(val, 0),
    np.imag: lambda val: values.part(val, 1),
    np.diagonal: lambda a, offset=0, axis1=0, axis2=1: shapes.diagonal(a, offset, axis1, axis2),
    np.unstack: lambda x, axis=0: shapes.unstack(x, axis),
}
"""Their results share the memory of their first argument."""

FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    **VIEWS,
    np.sum: _reduction("sum"),
    **dict.fromkeys([np.max, np.amax], _reduction("max")),
    **dict.fromkeys([np.min, np.amin], _reduction("min")),
    np.any: _logical("max"),
    np.all: _logical("min"),
    np.argmax: _place_of("max"),
    np.argmin: _place_of("min"),
    np.cumsum: lambda a, axis=None: values.cumsum(*shapes.flattened(a, axis)),
    **dict.fromkeys([np.round, np.around], lambda a, decimals=0: ufuncs.rounded(a, decimals)),
    np.angle: lambda z: ufuncs.angle(z),
    np.roll: lambda a, shift, axis=None: shapes.roll(a, shift, axis),
    np.pad: _pad,
    np.diag: lambda v, k=0: shapes.diag(v, k),
    np.tril: lambda m, k=0: shapes.banded(m, -np.inf, k),
    np.triu: lambda m, k=0: shapes.banded(m, k, np.inf),
    np.take: _take,
    np.take_along_axis: lambda arr, indices, axis=-1: indexing.taken_along(arr, indices, axis),
    np.linalg.inv: products.inverse,
    np.linalg.solve: products.solve,
    np.mean: _mean,
    np.var: _var,
    np.std: _std,
    np.linalg.norm: _norm,
    np.where: values.where,
    np.clip: _clip,
    np.dot: products.dot,
    np.einsum: _einsum,
    np.outer: _outer,
    np.concatenate: lambda arrays, axis=0: shapes.concatenate(arrays, axis),
    np.hstack: lambda tup: shapes.concatenate(tup, min(tup[0].ndim - 1, 1)),
    np.stack: lambda arrays, axis=0: shapes.stack(arrays, axis),
    np.zeros_like: lambda a, dtype=None: _full_like(a, 0, dtype),
    np.ones_like: lambda a, dtype=None: _full_like(a, 1, dtype),
    np.full_like: _full_like,
    np.astype: _astype,
    np.copy: lambda a: a,
}

OPERANDS: dict[Callable[..., Any], slice] = {
    np.where: slice(1),
    np.clip: slice(1),
    **dict.fromkeys([np.dot, np.outer, np.take, np.take_along_axis, np.linalg.solve], slice(2)),
    np.einsum: slice(1, None),
}
"""The arguments that must be values, even if they come as numbers or lists."""

TAKE_ARRAYS = {*OPERANDS, np.concatenate, np.hstack, np.stack}
"""To the other functions, a plain array is a list of sizes or axes."""
