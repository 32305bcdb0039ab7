"""Cut values into pieces of columns, so that slices and concatenations vanish.

`split(x @ W, 4)` becomes four products with views of W, and `concatenate([x, h]) @ W` the sum of
two. Gates are then values of one width, which meet in one loop.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise

from pydnn.core.memory import dense_strides
from pydnn.graph.graph import base_of, in_order
from pydnn.graph.node import (
    Node,
    apply,
    broadcast,
    elementwise,
    full,
    like,
    name_of,
    reshape,
    with_axis,
)
from pydnn.graph.operators.moves import concat
from pydnn.graph.operators.reductions import COMBINE
from pydnn.graph.operators.views import narrow
from pydnn.lower.scans.equations import (
    WRITES,
    Carry,
    Recurrence,
    Write,
    has_rows,
    seen_with,
    width_of,
)

_MOST_PIECES = 64  # slices that overlap, as in a roll, would cut every column from the next

Cuts = defaultdict[Node, set[int]]


def in_pieces(recurrence: Recurrence) -> Recurrence:
    recurrence = recurrence.rewritten(_as_columns)
    states, nodes = set(recurrence.states), in_order([*recurrence.states, *recurrence.values])

    def is_in_memory(x: Node) -> bool:
        """Any columns of such a value are there for the taking."""
        base = base_of(x)
        return not has_rows(base) or (base.kind == "leaf" and base not in states)

    computed = [x for x in nodes if x.ndim > 1 and not is_in_memory(x) and _is_of_rows(x)]
    cuts = _cuts(recurrence, computed)
    if cuts is None:
        return recurrence
    pieces = _Pieces(nodes, cuts, set(computed), states)
    carries = tuple(
        Carry(*(pieces.columns(x, *span) for x in carry))
        for carry in recurrence.carries
        for span in pieces.spans(carry.state)
    )
    writes = [
        tuple(
            Write(_columns(to, *span), pieces.columns(value, *span))
            for to, value in getattr(recurrence, field)
            for span in pieces.spans(value)
        )
        for field in WRITES
    ]
    return recurrence.with_parts(carries, writes)


def _is_of_rows(x: Node) -> bool:
    return has_rows(x) and not isinstance(x.shape[0], int)


def _as_columns(x: Node) -> Node:
    """Say padding as a concatenation, and say in columns what splits or joins heads."""
    if x.op == "pad":
        padded = x.inputs[0]
        for axis, widths in enumerate(x.attrs["widths"]):
            if widths != (0, 0):
                shapes = (with_axis(padded.shape, axis, width) for width in widths)
                before, after = (full(shape, x.attrs["value"], x.dtype) for shape in shapes)
                padded = concat([before, padded, after], axis)
        return padded
    if x.kind != "view" or x.ndim != 2 or not _is_of_rows(x):
        return x
    rows, inner, base = x.shape[0], x.inputs[0], base_of(x)
    if x.op == "reshape" and inner.op == "concat" and inner.attrs["axis"] == 1:
        parts = (reshape(part, (rows, part.size // rows)) for part in inner.inputs)
        return concat([_as_columns(part) for part in parts], 1)
    if base.ndim == 2 and _is_of_rows(base):
        seen = seen_with(x, dense_strides(base.shape))
        if seen and (seen[2][1] == 1 or x.shape[1] == 1):
            return narrow(base, 1, seen[1], x.shape[1])
    return x


def _links(x: Node) -> Iterator[tuple[Node, int]]:
    """The inputs whose columns are those of x, each with the column of x where it begins."""
    last = x.ndim - 1
    if x.op == "concat" and x.attrs["axis"] == last:
        yield from zip(x.inputs, accumulate(map(width_of, x.inputs), initial=0), strict=False)
    elif x.op == "slice" and x.attrs["axis"] == last:
        if x.attrs["step"] == 1:
            yield x.inputs[0], -x.attrs["start"]
    elif x.op == "transpose":
        if x.attrs["axes"][last] == last:
            yield x.inputs[0], 0
    elif x.op != "matmul":
        yield from ((y, 0) for y in x.inputs if width_of(y) == width_of(x) > 1)


def _cuts(recurrence: Recurrence, computed: Sequence[Node]) -> Cuts | None:
    """Where a value is cut, so is all that shares its columns. None if there is no end to it."""
    cuts, is_computed = Cuts(set), set(computed).__contains__
    links = [(x, y, at) for x in computed for y, at in _links(x)]
    links += [(carry.state, carry.next, 0) for carry in recurrence.carries]
    links += [(carry.state, carry.initial, 0) for carry in recurrence.carries]

    def cut(x: Node, places: Sequence[int]) -> bool:
        new = {at for at in places if 0 < at < width_of(x) and is_computed(x)} - cuts[x]
        cuts[x] |= new
        return bool(new)

    is_changing = True
    while is_changing:
        is_changing = False
        for x, y, at in links:
            is_changing |= cut(x, [place + at for place in (0, *cuts[y], width_of(y))])
            is_changing |= cut(y, [place - at for place in (0, *cuts[x], width_of(x))])
        if max(map(len, cuts.values()), default=0) >= _MOST_PIECES:
            return None
    return cuts


def _columns(x: Node, start: int, stop: int) -> Node:
    if (start, stop) == (0, width_of(x)):
        return x
    if x.op == "broadcast" and width_of(x.inputs[0]) > 1:
        return broadcast(_columns(x.inputs[0], start, stop), (*x.shape[:-1], stop - start))
    return narrow(x, x.ndim - 1, start, stop - start)


class _Pieces:
    def __init__(
        self, nodes: Sequence[Node], cuts: Cuts, computed: set[Node], states: set[Node]
    ) -> None:
        self._cuts, self._states = cuts, states
        self._pieces: dict[Node, dict[tuple[int, int], Node]] = {}
        for x in nodes:
            make: Callable[..., Node] = self._piece if x in computed else self._uncut
            self._pieces[x] = {span: make(x, *span) for span in self.spans(x)}

    def spans(self, x: Node) -> list[tuple[int, int]]:
        return list(pairwise([0, *sorted(self._cuts[x]), width_of(x)]))

    def columns(self, x: Node, start: int, stop: int) -> Node:
        parts = [
            _columns(piece, max(start, a) - a, min(stop, b) - a)
            for (a, b), piece in self._pieces[x].items()
            if (a < stop and start < b) or not self._cuts[x]
        ]
        return parts[0] if len(parts) == 1 else concat(parts, x.ndim - 1)

    def _whole(self, x: Node) -> Node:
        return self.columns(x, 0, width_of(x))

    def _uncut(self, x: Node, start: int, stop: int) -> Node:
        if x.kind == "reduce" and x.inputs[0].ndim - 1 in x.attrs["axes"]:
            return self._reduced(x)
        return _columns(x.on(*map(self._whole, x.inputs)), start, stop)

    def _piece(self, x: Node, start: int, stop: int) -> Node:
        if x in self._states:
            whole = like(narrow(x, x.ndim - 1, start, stop - start), f"{name_of(x)}[{start}:]")
            return whole if self._cuts[x] else x
        if x.op == "matmul":
            left, right = x.inputs[0], _columns(self._whole(x.inputs[1]), start, stop)
            terms = (y @ narrow(right, 0, a, b - a) for (a, b), y in self._pieces[left].items())
            return functools.reduce(operator.add, terms)
        if not (links := list(_links(x))):
            return self._uncut(x, start, stop)
        inputs = [
            self.columns(y, start - at, stop - at)
            for y, at in links
            if at <= start and stop <= at + width_of(y)
        ]
        if x.op in ("slice", "concat") and x.attrs["axis"] == x.ndim - 1:
            return inputs[0] if inputs else x
        if x.op in ("reshape", "broadcast"):
            view = reshape if x.op == "reshape" else broadcast
            return view(inputs[0], (*x.shape[:-1], stop - start))
        return elementwise(x.op, *inputs, **x.attrs) if x.kind == "elementwise" else x.on(*inputs)

    def _reduced(self, x: Node) -> Node:
        """Pieces of one width are combined first, since a reduction across lanes is dear."""
        combine = functools.partial(apply, COMBINE[x.op])
        by_width = defaultdict[int, list[Node]](list)
        for piece in self._pieces[x.inputs[0]].values():
            by_width[width_of(piece)].append(piece)
        parts = (x.on(functools.reduce(combine, pieces)) for pieces in by_width.values())
        return functools.reduce(combine, parts)
