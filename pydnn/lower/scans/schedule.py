"""Divide a recurrence into phases, so that a step does only what the next one waits for.

once        work on weights alone
begin       the first states
for each chunk of steps:
    ahead       products and reductions that read no state, for all its steps at once
    step        for each of its steps
    behind      those that no state needs: outputs' projections, the gradients of inputs
    outers      the gradients of matrices
end         the last states
closing     gradients of what `once` computed
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from pydnn.codegen.dsl import F32, F32_FORMAT, Format
from pydnn.codegen.gemm import WeightFormat
from pydnn.core.dtypes import DataType
from pydnn.graph.derivative import terms_of
from pydnn.graph.graph import base_of, dependents, in_order, replaced
from pydnn.graph.node import Node, broadcast, full, like, name_of
from pydnn.graph.operators.views import transposed
from pydnn.lower.scans.algebra import regrouped, with_copies, with_scalars_inline
from pydnn.lower.scans.equations import Recurrence, Write, has_rows
from pydnn.lower.scans.fusion import Buffers, fused
from pydnn.lower.scans.pieces import in_pieces
from pydnn.lower.scans.reciprocals import with_reciprocals
from pydnn.lower.scans.stages import (
    GateProducts,
    OuterProduct,
    ScanBuffer,
    Stage,
    Store,
    products_of,
)


class Numerics(NamedTuple):
    """How products are computed."""

    format: WeightFormat = WeightFormat()
    exceptions: tuple[tuple[str, WeightFormat], ...] = ()
    """Weights, by name, that have another."""
    data: DataType = DataType.f32
    """The type that the left of every product has been rounded to."""
    data_scale: float = 1.0
    data_shift: float = 0.0
    """These two give the meaning of 8-bit tensors that belong to rows."""

    def of(self, matrix: Node) -> WeightFormat:
        return dict(self.exceptions).get(base_of(matrix).attrs.get("name", ""), self.format)

    def operand(self, matrix: Node) -> Format:
        format = self.of(matrix).operand(self.data)
        return F32_FORMAT if format.element == F32 else format


@dataclass(frozen=True, eq=False)
class Schedule:
    once: tuple[Stage, ...]
    begin: tuple[Stage, ...]
    ahead: tuple[Stage, ...]
    step: tuple[Stage, ...]
    behind: tuple[Stage, ...]
    outer_products: tuple[OuterProduct, ...]
    end: tuple[Stage, ...]
    closing: tuple[Stage, ...]
    buffers: Mapping[Node, ScanBuffer]
    state_of: Mapping[Node, Node]
    """For the parameter that takes a state's next value, that state."""
    results: tuple[Node, ...]
    """The caller's parameters that belong to rows and are written at every step."""
    sums: tuple[Node, ...]
    """The caller's parameters that are added to: gradients of weights."""
    numerics: Numerics
    is_backward: bool
    keeps_denormals: bool

    @property
    def stages(self) -> tuple[Stage, ...]:
        phases = self.once, self.begin, self.ahead, self.step, self.behind, self.end, self.closing
        return tuple(stage for phase in phases for stage in phase)

    @property
    def products(self) -> list[GateProducts]:
        return [product for stage in self.stages for product in products_of(stage)]


@functools.lru_cache(256)
def schedule(recurrence: Recurrence, numerics: Numerics | None = None) -> Schedule:
    numerics, buffers = numerics or Numerics(), Buffers()
    recurrence = regrouped(in_pieces(recurrence.pruned()))
    recurrence = with_reciprocals(with_scalars_inline(recurrence))
    recurrence, outer_products, flushes = _as_stores(recurrence, buffers)
    recurrence = with_copies(recurrence, numerics.operand)
    once, recurrence = _hoist_weights(recurrence, buffers)

    state_of = {like(state, f"{name_of(state)}'"): state for state in recurrence.states}
    for new, (state, _, value) in zip(state_of, recurrence.carries, strict=True):
        buffers[state] = buffers[new] = ScanBuffer("state", value.attrs.get("format"))
    begin = [*(Store(c.state, c.initial) for c in recurrence.carries), *_stores(recurrence.before)]
    nexts = [
        Store(new, carry.next) for new, carry in zip(state_of, recurrence.carries, strict=True)
    ]
    others = [*_stores(recurrence.writes), *_stores(recurrence.totals, "add")]
    ahead, step, behind = _around_steps(nexts, others, recurrence.states, buffers)

    own = {x for x in buffers if buffers[x].lifetime == "total"}
    targets = [to for to, *_ in outer_products] + [to for to, *_ in flushes]
    targets += (to for to, _ in recurrence.closing)
    return Schedule(
        once,
        fused(begin, buffers, "step").stages,
        ahead,
        step,
        behind + fused(flushes, buffers, "weight").stages,
        tuple(outer_products),
        fused(_stores(recurrence.after), buffers, "step").stages,
        fused(_stores(recurrence.closing, "add"), buffers, "weight").stages,
        buffers,
        state_of,
        _bases((to for to, _ in recurrence.writes), buffers),
        _bases(targets, own),
        numerics,
        recurrence.is_backward,
        recurrence.keeps_denormals,
    )


def _stores(writes: Iterable[Write], combine: str | None = None) -> list[Store]:
    return [Store(to, value, combine) for to, value in writes]


def _bases(views: Iterable[Node], but: Iterable[Node]) -> tuple[Node, ...]:
    excluded = set(but)
    return tuple(x for x in dict.fromkeys(map(base_of, views)) if x not in excluded)


def _as_stores(
    recurrence: Recurrence, buffers: Buffers
) -> tuple[Recurrence, list[OuterProduct], list[Store]]:
    """Take the totals apart. An outer product gets its two sides written to chunk buffers. A sum
    over rows grows in a buffer, which is emptied after each chunk lest a long sum drift."""
    sides: dict[Node, Node] = {}
    totals, outer_products, flushes = list[Write](), list[OuterProduct](), list[Store]()

    def side(x: Node) -> Node:
        if x not in sides:
            sides[x] = buffers.location(x, "chunk")
        return sides[x]

    for to, total in recurrence.totals:
        if name_of(base_of(to)).startswith("%"):
            buffers[base_of(to)] = ScanBuffer("total")
        for term in terms_of(total):
            if term.op == "matmul":
                outer_products.append(
                    OuterProduct(to, side(transposed(term.inputs[0])), side(term.inputs[1]))
                )
            else:
                part = buffers.location(term, "total")
                totals.append(Write(broadcast(part, term.inputs[0].shape), term.inputs[0]))
                flushes += Store(to, part, "add"), Store(part, full(part.shape, 0, part.dtype))
    writes = (*recurrence.writes, *(Write(to, x) for x, to in sides.items()))
    return replace(recurrence, writes=writes, totals=tuple(totals)), outer_products, flushes


def _hoist_weights(
    recurrence: Recurrence, buffers: Buffers
) -> tuple[tuple[Stage, ...], Recurrence]:
    nodes = in_order(recurrence.values)
    operands = (base_of(y) for x in nodes if has_rows(x) for y in x.inputs if not has_rows(y))
    kept = [x for x in dict.fromkeys(operands) if x.kind != "leaf"]
    stages, locations = fused([], buffers, "weight", kept)
    locations = {x: locations[x] for x in kept}
    return stages, recurrence.mapped(lambda values: replaced(values, locations))


def _around_steps(
    nexts: Sequence[Store], others: Sequence[Store], states: Sequence[Node], buffers: Buffers
) -> tuple[tuple[Stage, ...], tuple[Stage, ...], tuple[Stage, ...]]:
    """The stages ahead of the steps, in one, and behind them."""
    values = [store.value for store in (*nexts, *others)]
    nodes, needed = in_order(values), set(in_order(store.value for store in nexts))
    stateful = dependents(nodes, states)
    heavy = [x for x in nodes if x.kind in ("product", "reduce")]
    early = {x for x in heavy if x in needed and x not in stateful}
    late = dependents(nodes, (x for x in heavy if x not in needed))

    hoisted = [x for x in in_order(values, early) if x in early]
    ahead, locations = fused([], buffers, "ahead", hoisted)
    locations = {x: locations[x] for x in hoisted}

    def is_late(store: Store) -> bool:
        return store.value in late or (store.to in buffers and store.value not in stateful)

    in_step = [*nexts, *(store for store in others if not is_late(store))]
    after = [store for store in others if is_late(store)]
    inner = {x for x in stateful - late if x.kind != "view"}
    passed = {store.value: store.to for store in in_step[len(nexts) :] if store.to in buffers}
    for x in in_order((store.value for store in after), inner):
        if x in inner and x not in passed:
            passed[x] = buffers.location(x, "chunk")
            in_step.append(Store(passed[x], x))
    step = fused(_reading(in_step, locations), buffers, "step").stages
    return ahead, step, fused(_reading(after, locations | passed), buffers, "chunk").stages


def _reading(stores: Sequence[Store], locations: Mapping[Node, Node]) -> list[Store]:
    values = replaced([store.value for store in stores], locations)
    return [store._replace(value=x) for store, x in zip(stores, values, strict=True)]
