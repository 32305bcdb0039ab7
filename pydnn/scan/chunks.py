"""Training on long sequences in little memory: the backward pass goes a chunk of steps at a time.

So it collects the factors of weights' gradients for one chunk only. A large state is also saved
only once a chunk, which is then run forward again. All chunks but the last in time are full.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

import pydnn.graph as G
from pydnn.core.sizes import Dim, largest
from pydnn.graph import Node
from pydnn.graph.node import like, name_of
from pydnn.scan.cell import TracedCell
from pydnn.scan.sweeps import Named, Sweeps, bound

STEPS = 16


def count_of(steps: Dim) -> Dim:
    return largest(steps - 1, 0) // STEPS + 1


class Chunks:
    """It has the passes of `Sweeps`, with other saved values."""

    def __init__(self, cell: TracedCell, wanted: Iterable[str], recomputes: bool) -> None:
        self.recomputes = recomputes
        self._cell, self._wanted = cell, [*wanted]
        self._states, self._inputs = (
            [*map(name_of, x)] for x in (cell.step.states, cell.step.inputs)
        )
        reals = [name for name in self._states if name in cell.differentiable]
        self._sweeps = Sweeps(cell, dict.fromkeys([*reals, *self._wanted]))
        widest_first = sorted(cell.step.states, key=lambda x: -x.dtype.itemsize)
        self.saved = [like(x, f"%saved.{name_of(x)}") for x in widest_first]
        self.saved = self.saved if recomputes else self._sweeps.saved

    def forward(self, T: Dim, N: Dim) -> Named:
        if not self.recomputes:
            return self._sweeps.forward(T, N)
        given, full = self._sweeps.parameters(T, N), count_of(T) - 1

        def chunk(steps: Dim, operands: Named) -> tuple[Named, Named]:
            made = bound(self._sweeps.forward(steps, N, saves=False), given | operands)
            states = {name: made[f"dst_{name}"] for name in self._states}
            firsts = {f"%saved.{name}": _one(operands[name]) for name in self._states}
            return states, {name: made[name] for name in self._cell.outputs} | firsts

        frames = self._frames(given, self._inputs, T, full)
        starts = {name: given[name] for name in self._states}
        lasts, stacks = _over_chunks(chunk, T, frames, starts, self._cell.reverse)
        return stacks | {f"dst_{name}": x for name, x in lasts.items()}

    def backward(self, T: Dim, N: Dim, seeded: Sequence[str]) -> Named:
        given, full = self._sweeps.parameters(T, N), count_of(T) - 1
        live = self._sweeps.live_states(seeded)
        fixed = [name for name in self._wanted if name not in (*self._states, *self._inputs)]
        seeds = [f"diff_{name}" for name in seeded if name in self._cell.outputs]

        def chunk(steps: Dim, operands: Named) -> tuple[Named, Named]:
            found = self._sweeps.gradients(steps, N, given | operands)
            carried = {f"diff_dst_{name}": found[name] for name in live}
            carried |= {f"%sum.{name}": operands[f"%sum.{name}"] + found[name] for name in fixed}
            return carried, {name: found[name] for name in self._inputs if name in self._wanted}

        for name in seeded:
            dims, dtype = self._cell.type_of(name, T, N)
            given[f"diff_{name}"] = G.parameter(f"diff_{name}", dims, dtype.numpy)
        kept = {} if self.recomputes else self._sweeps.saved_sequences(T, N)
        frames = self._frames(given | kept, [*self._inputs, *seeds, *kept], T, full)
        for name in self._states if self.recomputes else ():
            x = given[name]
            saved = G.parameter(f"%saved.{name}", (full + 1, *x.shape), x.dtype)
            frames[name] = (
                G.narrow(saved, 0, 0, full),
                G.reshape(G.narrow(saved, 0, full, 1), x.shape),
            )
        starts = {f"diff_dst_{x}": given.get(f"diff_dst_{x}", _zeros(given[x])) for x in live}
        weights = {*map(name_of, self._cell.step.weights)}
        starts |= {
            f"%sum.{x}": like(given[x], f"diff_{x}") if x in weights else _zeros(given[x])
            for x in fixed
        }
        lasts, found = _over_chunks(chunk, T, frames, starts, not self._cell.reverse)
        found |= {x: lasts.get(f"diff_dst_{x}", _zeros(given[x])) for x in self._states}
        found |= {x: lasts[f"%sum.{x}"] for x in fixed}
        return {f"diff_{name}": found[name] for name in self._wanted}

    def _frames(
        self, given: Named, names: Iterable[str], T: Dim, full: Dim
    ) -> dict[str, tuple[Node, Node]]:
        """Of these sequences, and of the lengths: the full chunks, and the last."""
        frames, start = {}, full * STEPS
        for name in names:
            head, tail = G.split(given[name], [start, T - start], 0)
            frames[name] = G.reshape(head, (full, STEPS, *head.shape[1:])), tail
        if self._cell.with_lengths:
            left = G.cast(given["lengths"], G.S64) - G.reshape(
                G.iota(full + 1) * STEPS, (full + 1, 1)
            )
            head, tail = G.split(G.cast(G.clip(left, 0, STEPS), "i4"), [full, 1], 0)
            frames["lengths"] = head, G.reshape(tail, tail.shape[1:])
        return frames


def _over_chunks(
    chunk: Callable[[Dim, Named], tuple[Named, Named]],
    T: Dim,
    frames: Mapping[str, tuple[Node, Node]],
    carried: Named,
    reverse: bool,
) -> tuple[Named, Named]:
    """From its steps and its operands, a `chunk` gives what is carried on, and parts of
    sequences."""
    full = count_of(T) - 1

    def head(starts: Named) -> tuple[Named, Named]:
        own = {
            name: G.parameter(f"%chunk.{name}", x.shape[1:], x.dtype)
            for name, (x, _) in frames.items()
        }
        inner = {name: like(x, f"%chunk.{name}") for name, x in starts.items()}
        nexts, parts = chunk(STEPS, own | inner)
        lasts, stacks = G.sweep(
            full,
            {own[name]: x for name, (x, _) in frames.items()},
            {inner[name]: (starts[name], nexts[name]) for name in starts},
            [*parts.values()],
            reverse,
        )
        merged = (G.reshape(x, (full * x.shape[1], *x.shape[2:])) for x in stacks)
        return dict(zip(starts, lasts, strict=True)), dict(zip(parts, merged, strict=True))

    def tail(starts: Named) -> tuple[Named, Named]:
        return chunk(T - full * STEPS, starts | {name: x for name, (_, x) in frames.items()})

    parts = {}
    for each in (tail, head) if reverse else (head, tail):
        carried, parts[each] = each(carried)
    return carried, {name: G.concat([x, parts[tail][name]], 0) for name, x in parts[head].items()}


def _one(x: Node) -> Node:
    return G.reshape(x, (1, *x.shape))


def _zeros(x: Node) -> Node:
    return G.full(x.shape, 0, x.dtype)
