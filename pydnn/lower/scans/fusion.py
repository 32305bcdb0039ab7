"""Fuse the nodes of one phase into stages.

A product, a reduction or a view needs whole rows in memory, so it comes a level after its input.
Products and reductions run at the first level that they can, and elementwise work at the last.
The work of one level and one shape is a stage, or several if it is large and falls apart.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from pydnn.graph.graph import base_of, in_order, replaced, users_of
from pydnn.graph.node import Node, Shape, broadcast, parameter
from pydnn.graph.operators.reductions import COMBINE
from pydnn.graph.operators.tiles import gate_of, lefts_of, matrices_of
from pydnn.graph.operators.views import narrow
from pydnn.lower.scans.algebra import is_uniform
from pydnn.lower.scans.equations import dense_view
from pydnn.lower.scans.stages import (
    GateProducts,
    Lifetime,
    Loop,
    Multiply,
    ScanBuffer,
    Stage,
    Store,
    expression,
)

MOST_GATES = 6
_MOST_NODES = 100  # of a loop that is made of independent parts
_CHEAP = ("add", "subtract", "multiply", "negative")


class Buffers(dict[Node, ScanBuffer]):
    def new(self, shape: Shape, like: Node, buffer: ScanBuffer) -> Node:
        self[x := parameter(f"%{buffer.lifetime}.{len(self)}", shape, like.dtype)] = buffer
        return x

    def location(self, value: Node, lifetime: Lifetime) -> Node:
        operand = self[value].operand if value in self else value.attrs.get("format")
        return self.new(value.shape, value, ScanBuffer(lifetime, operand))


class Fused(NamedTuple):
    stages: tuple[Stage, ...]
    locations: dict[Node, Node]
    """Where values are left."""


def fused(
    stores: Sequence[Store], buffers: Buffers, lifetime: Lifetime, kept: Sequence[Node] = ()
) -> Fused:
    """The stages for some stores, and for leaving the `kept` values in memory."""
    return _Fusion(stores, buffers, lifetime, kept).result()


class _Fusion:
    def __init__(
        self, roots: Sequence[Store], buffers: Buffers, lifetime: Lifetime, kept: Sequence[Node]
    ) -> None:
        self._buffers, self._lifetime, self._kept = buffers, lifetime, set(kept)
        self._nodes = in_order([*kept, *(store.value for store in roots)])
        self._users = users_of(self._nodes)
        self._locations: dict[Node, Node] = {}
        self._first: dict[Node, int] = {}
        for x in self._nodes:
            self._first[x] = max((self._needs(x, y) for y in x.inputs), default=0)
        self._stores = [*self._placed(roots), *self._of_reductions_and_joins()]
        self._levels = self._last_levels()
        self._groups = _groups([x for x in self._nodes if x.op == "products"])
        self._raw = {group: self._sums(group) for group in self._groups if not self._fuses(group)}
        self._reuse(roots)
        for x in self._nodes:
            if x not in self._locations and self._outlives_its_stage(x):
                self._locations[x] = buffers.location(x, lifetime)
                self._stores.append((self._levels[x], Store(self._locations[x], x)))

    def result(self) -> Fused:
        stages = list[Stage]()
        for level in sorted({*self._levels.values(), *(level for level, _ in self._stores)}):
            locations = {
                x: location for x, location in self._locations.items() if self._is_left(x, level)
            }
            groups = [group for group in self._groups if self._levels[group.gates[0]] == level]
            local = {group: _reading(group, locations) for group in groups}
            stages += (Multiply(local[g], self._raw[g]) for g in groups if g in self._raw)
            stores = [store for at, store in self._stores if at == level]
            values = replaced([store.value for store in stores], locations)
            stores = [store._replace(value=x) for store, x in zip(stores, values, strict=True)]
            stages += _loops(stores, [local[g] for g in groups if g not in self._raw])
        return Fused(tuple(stages), self._locations)

    def _is_left(self, x: Node, level: int) -> bool:
        """Whether a stage of this level finds x in memory."""
        return self._locations[x].op == "gate" or self._levels[x] < level

    def _needs(self, user: Node | None, x: Node) -> int:
        """The first level at which x can serve."""
        return self._first[x] + _waits(user, x)

    def _placed(self, roots: Sequence[Store]) -> Iterator[tuple[int, Store]]:
        """A store that could come before all else of its shape joins the first such stage."""
        heavy = [x for x in self._nodes if x.kind in ("product", "reduce")]
        busy = {(self._first[x], (x.inputs[0] if x.kind == "reduce" else x).shape) for x in heavy}
        firsts = [(self._needs(None, store.value), store.value.shape) for store in roots]
        busy |= {(level, shape) for level, shape in firsts if level}
        lefts = (y for x in heavy if x.op == "products" for y in lefts_of(x) if y.inputs)
        busy |= {(self._first[y], y.shape) for y in lefts}
        for (first, shape), store in zip(firsts, roots, strict=True):
            yield min((at for at, its in busy if its == shape and at >= first), default=0), store

    def _of_reductions_and_joins(self) -> Iterator[tuple[int, Store]]:
        for x in self._nodes:
            if x.kind in ("reduce", "move"):
                location = self._locations[x] = self._buffers.location(x, self._lifetime)
            if x.kind == "reduce":
                to = broadcast(location, x.inputs[0].shape)
                yield self._first[x], Store(to, x.inputs[0], COMBINE[x.op], is_fresh=True)
            elif x.kind == "move":
                axis = x.attrs["axis"]
                starts = accumulate((y.shape[axis] for y in x.inputs), initial=0)
                for y, start in zip(x.inputs, starts, strict=False):
                    yield self._first[x], Store(narrow(location, axis, start, y.shape[axis]), y)

    def _last_levels(self) -> dict[Node, int]:
        wanted = defaultdict[Node, list[int]](list)
        for level, store in self._stores:
            wanted[store.value].append(level)
        levels: dict[Node, int] = {}
        for x in reversed(self._nodes):
            uses = [*wanted[x], *(levels[y] - _waits(y, x) for y in self._users[x])]
            is_late = x.kind in ("elementwise", "view") and x not in self._kept
            levels[x] = min(uses) if is_late else self._first[x]
        return levels

    def _fuses(self, group: GateProducts) -> bool:
        """An epilogue sees only a block of a row's columns, and only one step."""
        level, shape = self._levels[group.gates[0]], group.gates[0].shape
        return self._lifetime == "step" and not any(
            (at, store.value.shape) == (level, shape) and store.reduces_columns
            for at, store in self._stores
        )

    def _sums(self, group: GateProducts) -> Node:
        first, count = group.gates[0], len(group.gates)
        shape = first.shape[0], count * group.units
        sums = self._buffers.new(shape, first, ScanBuffer(self._lifetime, gates=count))
        self._locations |= {x: gate_of(sums, gate, count) for gate, x in enumerate(group.gates)}
        return sums

    def _reuse(self, roots: Sequence[Store]) -> None:
        """A value that goes into one of the engine's buffers anyway is found there."""
        offered = {
            store.value: store.to
            for level, store in self._stores[: len(roots)]
            if store.to in self._buffers
            and store.combine is None
            and store.value.kind == "elementwise"
            and level == self._levels[store.value]
            and (self._buffers[store.to].lifetime == "chunk" or store.value not in self._locations)
        }
        # The segments of a product must lie at the same distances at every step.
        segments = {y for g in self._groups if len(g.lefts) > 1 for y in g.lefts if y.inputs}
        if any(y not in offered or self._buffers[offered[y]].lifetime != "chunk" for y in segments):
            offered = {x: location for x, location in offered.items() if x not in segments}
        self._locations |= offered

    def _outlives_its_stage(self, x: Node) -> bool:
        if x.kind not in ("elementwise", "product"):
            return False
        if x in self._kept or any(_waits(user, x) for user in self._users[x]):
            return True
        uses = [self._levels[user] for user in self._users[x]]
        uses += (level for level, store in self._stores if store.value is x)
        # Computed again, it may differ in its last bit, and would then not equal its own maximum.
        is_searched = any(user.op in ("max", "min") for user in self._users[x])
        return max(uses, default=0) > self._levels[x] and (is_searched or not _is_free(x))


def _waits(user: Node | None, x: Node) -> bool:
    """Whether x has to be in memory, whole, before `user` begins."""
    if x.kind in ("reduce", "move"):
        return True
    return x.kind in ("elementwise", "product") and user is not None and user.kind in _READ_ROWS


_READ_ROWS = ("view", "product")


def _is_free(x: Node) -> bool:
    """Whether to compute x again is cheaper than to store and load it."""
    nodes = expression([x])
    work = [y.op for y in nodes if y.kind == "elementwise"]
    if any(y.kind == "product" for y in nodes):
        return False
    return is_uniform(x) or (len(work) <= 2 and all(op in _CHEAP for op in work))


def _reading(group: GateProducts, locations: dict[Node, Node]) -> GateProducts:
    return GateProducts(tuple(x.on(*replaced(x.inputs, locations)) for x in group.gates))


def _groups(nodes: Sequence[Node]) -> list[GateProducts]:
    """One call packs and multiplies all gates of a group, which must therefore be evenly spaced."""
    kin = defaultdict[Hashable, list[tuple[list[int], Node]]](list)
    for x in nodes:
        bases, starts, strides = zip(*map(dense_view, matrices_of(x)), strict=True)
        kin[lefts_of(x), x.shape, bases, strides].append(([*starts], x))
    groups = list[GateProducts]()
    for members in kin.values():
        runs: list[list[tuple[list[int], Node]]] = [[]]
        for offsets, x in sorted(members, key=lambda member: member[0]):
            places = [*(place for place, _ in runs[-1][-2:]), offsets]
            is_even = len(places) < 3 or all(
                a + c == 2 * b for a, b, c in zip(*places, strict=True)
            )
            if not is_even or len(runs[-1]) == MOST_GATES:
                runs.append([])
            runs[-1].append((offsets, x))
        groups += (GateProducts(tuple(x for _, x in run)) for run in runs)
    return groups


def _loops(stores: Sequence[Store], groups: Sequence[GateProducts]) -> list[Loop]:
    """Stores that share work stay together. Others join them while the loop is small."""
    parts: list[tuple[set[Hashable], list[Store]]] = []
    group_of = {x: group for group in groups for x in group.gates}
    for store in stores:
        nodes = expression([store.value])
        work: set[Hashable] = {x for x in nodes if x.kind == "elementwise"}
        work |= {group_of[x] for x in nodes if x in group_of}
        joined = [part for part in parts if not work.isdisjoint(part[0])]
        parts = [part for part in parts if work.isdisjoint(part[0])]
        members = [*(other for _, others in joined for other in others), store]
        parts.append((work.union(*(its for its, _ in joined)), members))

    loops: list[Loop] = []
    for work, members in parts:
        loop = Loop(members[0].value.shape, tuple(members), tuple(g for g in groups if g in work))
        for index, other in enumerate(loops):
            both = Loop(loop.shape, other.stores + loop.stores, other.products + loop.products)
            is_small = len(both.body) <= _MOST_NODES and not (other.products and loop.products)
            if other.shape == loop.shape and is_small and not any(map(is_copy, (loop, other))):
                loops[index] = both
                break
        else:
            loops.append(loop)
    return loops


def is_copy(stage: Stage) -> bool:
    """Of a product's operand, which may turn out to be good where it is."""
    if not isinstance(stage, Loop) or len(stage.stores) > 1:
        return False
    value = stage.stores[0].value
    return value.op == "operand" and base_of(value.inputs[0]).op == "parameter"
