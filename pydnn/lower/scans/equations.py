"""A recurrence: all that one pass of a scan reads, carries and writes, as nodes.

Both passes have this one form. Memory appears as parameters, also where it is written to. A
parameter that has ROWS may have a value for each step. Names that begin with % are the engine's.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from pydnn.core.memory import dense_strides
from pydnn.core.sizes import Dim
from pydnn.graph.denormals import has_denormal_scalar
from pydnn.graph.graph import Graph, base_of, in_order
from pydnn.graph.node import Node, Shape, like, name_of
from pydnn.graph.operators.control import ROWS, Step
from pydnn.graph.operators.views import strided


class Write(NamedTuple):
    to: Node
    """A parameter, or a view of one."""
    value: Node


class Carry(NamedTuple):
    state: Node
    initial: Node
    next: Node


@dataclass(frozen=True)
class Recurrence:
    carries: tuple[Carry, ...]
    writes: tuple[Write, ...]
    """At every step."""
    before: tuple[Write, ...] = ()
    """Once for each row. These read no states."""
    after: tuple[Write, ...] = ()
    """Once for each row, from its last states."""
    totals: tuple[Write, ...] = ()
    """Sums over the rows, or products leftᵀ·right, that every step adds to a weight's gradient."""
    closing: tuple[Write, ...] = ()
    """What is added to weights' gradients at the end, from totals."""
    is_backward: bool = False
    keeps_denormals: bool = False
    """Whether the step has a denormal scalar, which both of its passes must then respect."""

    @classmethod
    def of(
        cls,
        step: Step,
        outputs: Sequence[str | None],
        finals: Sequence[str | None],
        initials: Mapping[Node, Node] | None = None,
    ) -> "Recurrence":
        """With names for the step's outputs and its last states, or None to drop them.

        A state begins as the tensor of its own name, unless `initials` has another value for it.
        """
        inner = {x: like(x, f"%{name_of(x)}") for x in step.states}
        graph = step.graph.rewritten(lambda node: inner.get(node, node))
        nexts, values = graph.outputs[: len(inner)], graph.outputs[len(inner) :]
        carries = (
            Carry(inner[x], (initials or {}).get(x, x), new)
            for x, new in zip(inner, nexts, strict=True)
        )
        return cls(
            tuple(carries),
            _named(outputs, values),
            after=_named(finals, inner.values()),
            keeps_denormals=has_denormal_scalar(graph.nodes),
        )

    @property
    def states(self) -> list[Node]:
        return [carry.state for carry in self.carries]

    @property
    def all_writes(self) -> list[Write]:
        return [write for field in WRITES for write in getattr(self, field)]

    @property
    def values(self) -> list[Node]:
        carried = (x for carry in self.carries for x in (carry.initial, carry.next))
        return [*carried, *(write.value for write in self.all_writes)]

    def mapped(self, function: Callable[[Sequence[Node]], Iterable[Node]]) -> "Recurrence":
        """With `function(self.values)` for its values."""
        new = iter(function(self.values))
        carries = tuple(Carry(state, next(new), next(new)) for state in self.states)
        writes = [tuple(Write(to, next(new)) for to, _ in getattr(self, field)) for field in WRITES]
        return self.with_parts(carries, writes)

    def with_parts(
        self, carries: tuple[Carry, ...], writes: Sequence[tuple[Write, ...]]
    ) -> "Recurrence":
        """With other carries, and other writes for each field in `WRITES`."""
        each_step, before, after, totals, closing = writes
        flags = self.is_backward, self.keeps_denormals
        return Recurrence(carries, each_step, before, after, totals, closing, *flags)

    def rewritten(self, rule: Callable[[Node], Node]) -> "Recurrence":
        return self.mapped(lambda values: Graph((), tuple(values)).rewritten(rule).outputs)

    def pruned(self) -> "Recurrence":
        """Without the states that nothing written depends on."""
        roots, kept = [write.value for write in self.all_writes], set[Node]()
        while found := set(in_order(roots)).intersection(self.states) - kept:
            kept |= found
            roots = [carry.next for carry in self.carries if carry.state in found]
        return replace(self, carries=tuple(c for c in self.carries if c.state in kept))


WRITES = ("writes", "before", "after", "totals", "closing")


def has_rows(x: Node) -> bool:
    return ROWS in x.shape


def seen_with(view: Node, strides: Shape) -> tuple[Node, Dim, Shape] | None:
    """A view's base, offset and strides, if the base has these. None if it would need a copy."""
    base = base_of(view)
    return strided(view, lambda x: strides if x is base else None)


def dense_view(view: Node) -> tuple[Node, int, tuple[int, ...]]:
    """The same for a view of a dense weight, in elements."""
    seen = seen_with(view, dense_strides(base_of(view).shape))
    assert seen is not None
    return seen[0], int(seen[1]), tuple(map(int, seen[2]))


def width_of(x: Node) -> int:
    """The size of the last axis, unless that is the rows."""
    return size if x.shape and isinstance(size := x.shape[-1], int) else 1


def _named(names: Sequence[str | None], values: Iterable[Node]) -> tuple[Write, ...]:
    pairs = zip(names, values, strict=True)
    return tuple(Write(like(value, name), value) for name, value in pairs if name is not None)
