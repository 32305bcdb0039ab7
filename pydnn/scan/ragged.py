"""Rows of unequal lengths, for a sweep, which takes all rows at every step.

A row beyond its length repeats its last real step, whose results are dropped, and one without any
step follows the longest. So padding is never read, and adds no NaN to a gradient, and no error.
"""

import pydnn.graph as G
from pydnn.core.sizes import Dim
from pydnn.graph import Node
from pydnn.graph.graph import replaced
from pydnn.graph.node import like, name_of
from pydnn.scan.cell import TracedCell

_RUNS, _GOES_ON = (G.parameter(name, (G.ROWS,), G.BOOL) for name in ("%runs", "%goes_on"))


class Ragged:
    """Each state gets a twin that the step reads, and that stays put one step earlier."""

    def __init__(self, cell: TracedCell) -> None:
        self._cell, old = cell, cell.step
        twins = {x: like(x, f"%held.{name_of(x)}") for x in old.states}
        values = replaced(old.graph.outputs, twins)
        nexts, outputs = values[: len(twins)], values[len(twins) :]
        kept = [
            _where(flag, y, x)
            for flag, states in ((_RUNS, old.states), (_GOES_ON, twins.values()))
            for x, y in zip(states, nexts, strict=True)
        ]
        self.step = G.Step(
            (*old.inputs, _RUNS, _GOES_ON),
            (*old.states, *twins.values()),
            old.rows,
            old.weights,
            tuple(kept),
            tuple(_where(_RUNS, y, 0) for y in outputs),
        )

    def operands(self, given: dict[str, Node], T: Dim, N: Dim) -> dict[str, Node]:
        """Those of `step`, from the cell's."""
        lengths, rows, times = _lengths(N), G.iota(N), G.reshape(G.iota(T), (T, 1))
        most = G.reduce("max", lengths, [0])
        longest = G.reduce("max", G.where(lengths.equals(most), rows, 0), [0])
        sources = G.where(lengths > 0, rows, longest)
        places = (
            G.minimum(times, G.where(lengths > 0, lengths, most) - 1) * G.size_value(N) + sources
        )
        step, runs = self._cell.step, times < lengths
        new = {"%runs": runs, "%goes_on": runs if self._cell.reverse else times + 1 < lengths}

        def taken(x: Node, indices: Node) -> Node:
            return _where(most > 0, G.gather(x, indices, 0), 0)

        for name in map(name_of, step.inputs):
            new[name] = taken(G.reshape(given[name], (T * N, *given[name].shape[2:])), places)
        new |= {name: taken(given[name], sources) for name in map(name_of, step.rows)}
        new |= {f"%held.{x}": taken(given[x], sources) for x in map(name_of, step.states)}
        return given | new

    def gradients(self, found: dict[str, Node], T: Dim, N: Dim) -> dict[str, Node]:
        """Those of the cell's operands, from those of `step`'s."""
        step, lengths, new = self._cell.step, _lengths(N), dict(found)
        flags = [
            (step.inputs, G.reshape(G.iota(T), (T, 1)) < lengths),
            (step.rows, lengths > 0),
            (step.weights, G.reshape(G.reduce("max", lengths, [0]) > 0, ())),
        ]
        for group, flag in flags:
            new |= {x: _where(flag, found[x], 0) for x in map(name_of, group) if x in found}
        for name in found.keys() & map(name_of, step.states):
            new[name] += _where(lengths > 0, found[f"%held.{name}"], 0)
        return new


def _lengths(N: Dim) -> Node:
    return G.cast(G.parameter("lengths", (N,), "i4"), G.S64)


def _where(flags: Node, a: Node, b: Node | float) -> Node:
    """The flags run along the leading axes."""
    return G.where(G.reshape(flags, (*flags.shape, *[1] * (a.ndim - flags.ndim))), a, b)
