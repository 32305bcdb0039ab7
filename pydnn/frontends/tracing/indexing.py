"""Reading and writing traced values by index. A *pick* is an index that is a value itself."""

import contextlib
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import pydnn.graph as G
from pydnn.core.errors import InvalidArguments
from pydnn.core.sizes import Dim
from pydnn.frontends.tracing.refusal import Refusal, mixing
from pydnn.frontends.tracing.shapes import (
    broadcast_to,
    concatenate,
    expand_dims,
    move_axes,
    narrow,
    reshape,
    size_along,
    split,
    transpose,
)
from pydnn.frontends.tracing.values import (
    Operand,
    Traced,
    checked_axis,
    converted,
    elementwise,
    over_rows,
    partwise,
    where,
)
from pydnn.graph.graph import base_of
from pydnn.graph.node import Node, volume, with_axis

Picks: TypeAlias = Mapping[int, Traced]
"""By the axis that each chooses from. They broadcast against each other."""


def _items(key: object) -> list[Any]:
    return [*key] if isinstance(key, tuple) else [key]


def has_picks(key: object) -> bool:
    """If so, reading gives a copy, and else a view."""
    return any(isinstance(item, Traced | list | range) for item in _items(key))


def _spelled_out(key: object, x: Traced) -> list[Any]:
    """An index with one entry for each axis, and None for each new one."""
    items = [
        x.batch.constant(each) if type(each) in (list, range) else each for each in _items(key)
    ]
    for item in items:
        if isinstance(item, bool) or (isinstance(item, Traced) and item.dtype.kind != "i"):
            raise Refusal(
                "a mask as an index selects a number of elements that depends on the data; "
                "write where(mask, a, b), or assign one number through the mask"
            )
    missing = x.ndim - sum(item is not None and item is not ... for item in items)
    if missing < 0 or items.count(...) > 1:
        raise Refusal(f"expected an index for {x.ndim} axes, got {key}")
    at = items.index(...) if ... in items else len(items)
    return [*items[:at], *[slice(None)] * missing, *items[at + 1 :]]


def _as_slice(x: Traced, axis: int, item: Any) -> slice:
    if isinstance(item, slice):
        return item
    size = size_along(x, axis, "indexing")
    if not -size <= (place := operator.index(item)) < size:
        raise Refusal(f"index {place} is out of range for axis {axis} of {list(x.shape)}")
    return slice(place % size, place % size + 1)


def _sliced(x: Traced, key: object) -> tuple[Traced, Picks]:
    """x after all of the index but its picks."""
    shape, picks, axes = list[Dim](), {}, iter(range(x.ndim))
    for item in _spelled_out(key, x):
        if item is None:
            shape.append(1)
            continue
        axis = next(axes)
        if isinstance(item, Traced):
            picks[len(shape)] = item
        elif item != slice(None):
            x = narrow(x, axis, _as_slice(x, axis, item))
        if isinstance(item, slice | Traced):
            shape.append(x.shape[axis])
    return reshape(x, shape), picks


def index(x: Traced, key: object) -> Traced:
    x, picks = _sliced(x, key)
    return picked(x, picks) if picks else x


def assigned(x: Traced, key: object, new: Operand) -> Traced:
    """x after `x[key] = new`."""
    new = new if isinstance(new, Traced) else x.batch.constant(new)
    new, (mask, *rest) = converted(new, x.dtype), _items(key) or [None]
    is_masked = isinstance(mask, Traced) and mask.dtype == G.BOOL and not rest
    if is_masked and new.axis is None and new.ndim <= x.ndim - mask.ndim:
        return where(expand_dims(mask, range(mask.ndim, x.ndim)), new, x)
    if x.axis is None and any(getattr(y, "axis", None) is not None for y in (new, *_items(key))):
        for axis in (axis for axis, size in enumerate(x.shape) if size in x.batch.counts):
            with contextlib.suppress(InvalidArguments):
                return assigned(over_rows(x, axis), key, new)
        raise mixing(f"writing {list(new.shape)} into {list(x.shape)}")
    if has_picks(key):
        region, picks = _sliced(x, key)
        items = [slice(None) if isinstance(y, Traced) else y for y in _spelled_out(key, x)]
        return assigned(x, tuple(items), placed(region, picks, new))
    items = [item for item in _spelled_out(key, x) if item is not None]
    new = broadcast_to(new, index(x, key).shape)

    if all(item == slice(None) for item in items) and x.has_rows and x.parts[0].node.number is None:
        # What is overwritten gets zeros for its gradient, and not none.
        return where(x.batch.constant(True), reshape(new, x.shape), x)

    def replaced(old: Traced, axis: int) -> Traced:
        if axis == x.ndim:
            return reshape(new, old.shape)
        if items[axis] == slice(None):
            return replaced(old, axis + 1)
        taken = range(size_along(old, axis, "writing"))[_as_slice(old, axis, items[axis])]
        if taken.step != 1:
            raise Refusal("a write cannot skip elements; build the value with stack and reshape")
        before, middle, after = split(old, [taken.start, taken.start + len(taken)], axis)
        return concatenate([before, replaced(middle, axis + 1), after], axis)

    return replaced(x, 0)


class _LookUp(NamedTuple):
    """Picks as one index into a table, whose items have the axes that are not picked."""

    order: list[int]
    """Of the axes of x: the picked ones, and then the rest."""
    x: Traced
    """In that order."""
    item: G.Shape
    place: Traced
    """Within one row of the table."""
    axis: int | None
    """Of the rows in the result, whose axes are those of the index and of an item."""

    @property
    def table(self) -> Node:
        """Of one row, or of all of them, one after another."""
        return G.reshape(self.x.node, (self.x.node.size // volume(self.item), *self.item))

    @property
    def in_table(self) -> Node:
        if not self.x.has_rows:
            return self.place.node
        starts = G.iota(G.ROWS) * G.size_value(self.table.shape[0] // G.ROWS)
        own = self.place.node.ndim - self.place.has_rows
        return self.place.node + G.reshape(starts, (G.ROWS, *[1] * own))


def _look_up(x: Traced, picks: Picks, wraps: bool) -> _LookUp:
    if x.axis is None and any(pick.axis is not None for pick in picks.values()):
        # A table that the step closes over belongs to the rows, if each reads its own part.
        owns = (a for a, pick in picks.items() if x.shape[a] in x.batch.counts and _own_rows(pick))
        x = x if (axis := next(owns, None)) is None else over_rows(x, axis)
    index = x.batch.constant(0)
    for axis, pick in picks.items():
        size = x.shape[axis]
        if axis != x.axis:
            pick = pick.on(G.valid_indices(pick.node, size, "indexing", wraps))
        elif rows := _own_rows(pick):
            size, pick = 1, rows.on(G.full(rows.node.shape, 0, G.S64))
        else:
            raise mixing(f"choosing along axis {axis}", "let each row choose from its own elements")
        index = elementwise(lambda a, n, b: a * n + b, index, int(size), pick, is_real=False)
    rest = [axis for axis in range(x.ndim) if axis not in picks]
    if x.axis in rest and index.axis is not None:
        raise mixing("this index", "choose each row's own elements, as x[arange(len(x)), index]")
    item = tuple(x.shape[axis] for axis in rest if axis != x.axis)
    found = index.ndim + rest.index(x.axis) if x.axis in rest else index.axis
    return _LookUp([*picks, *rest], transpose(x, [*picks, *rest]), item, index, found)


def _own_rows(pick: Traced) -> Traced | None:
    """If it numbers the rows, the same with an axis for them."""
    if (base := base_of(pick.node)) is G.iota(G.ROWS):
        return pick
    count = pick.node.size
    if base.op != "constant" or count not in pick.shape or count not in pick.batch.counts:
        return None
    is_counting = np.array_equal(
        G.evaluate(G.Graph((), (pick.node,)), [])[0].flat, range(int(count))
    )
    return _positions(pick, pick.shape.index(count), G.ROWS) if is_counting else None


def _positions(like: Traced, axis: int, count: Dim) -> Traced:
    """0, 1, … along one axis."""
    ones = (1,) * like.ndim
    if count == G.ROWS:
        return Traced(G.reshape(G.iota(count), (count, *ones[1:])), axis, like.batch)
    return Traced(G.reshape(G.iota(count), with_axis(ones, axis, count)), None, like.batch)


def _result_axes(picks: Picks, places: _LookUp) -> tuple[range, range]:
    """Those of the index, and where they go: in place of the picks, if these are neighbours."""
    first = min(picks) if max(picks) - min(picks) < len(picks) else 0
    return range(places.place.ndim), range(first, first + places.place.ndim)


@partwise(0)
def picked(x: Traced, picks: Picks, wraps: bool = True) -> Traced:
    """If it `wraps`, negative picks count from the end."""
    places = _look_up(x, picks, wraps)
    if places.x.has_rows and not places.place.has_rows:
        tables = G.reshape(places.table, (G.ROWS, places.table.shape[0] // G.ROWS, *places.item))
        node = G.gather(tables, places.place.node, 1)
    else:
        node = G.gather(places.table, places.in_table, 0)
    return move_axes(Traced(node, places.axis, x.batch), *_result_axes(picks, places))


@partwise(0, 2)
def placed(
    x: Traced, picks: Picks, new: Traced, combine: str | None = None, wraps: bool = True
) -> Traced:
    """x with `new` at the picks, or combined with what is there by the operator of that name."""
    x = x if x.has_rows else x.on(G.broadcast(x.node, (G.ROWS, *x.shape)))
    places, shape = _look_up(x, picks, wraps), picked(x, picks, wraps).shape
    if places.x.axis is None and G.ROWS in shape:
        raise mixing("this write")
    new = move_axes(
        broadcast_to(converted(new, x.dtype), shape), *_result_axes(picks, places)[::-1]
    )
    indices = places.in_table
    updates = G.broadcast(new.node, (*indices.shape, *places.item))
    flat = G.reshape(indices, [indices.size]), G.reshape(updates, (indices.size, *places.item))
    node = G.reshape(G.scatter(places.table, *flat, combine), places.x.node.shape)
    return transpose(places.x.on(node), map(places.order.index, range(x.ndim)))


def along_axis(x: Traced, axis: int, indices: Traced) -> tuple[Traced, Picks]:
    """For `take_along_axis` and its inverse: x, and the picks that choose along just one axis."""
    axis = checked_axis(axis, x.ndim)
    if indices.axis is None and x.axis not in (None, axis):
        indices = over_rows(indices, x.axis or 0)
    if x.axis is None and indices.axis not in (None, axis):
        x = over_rows(x, indices.axis or 0)
    return x, {
        each: indices if each == axis else _positions(indices, each, size)
        for each, size in enumerate(indices.shape)
    }


def taken_along(x: Traced, indices: Traced, axis: int) -> Traced:
    """Along the other axes, the indices are broadcast."""
    axis, pairs = checked_axis(axis, x.ndim), zip(x.shape, indices.shape, strict=True)
    shape = [size if n == 1 and each != axis else n for each, (size, n) in enumerate(pairs)]
    return picked(*along_axis(x, axis, broadcast_to(indices, shape)))
