"""The passes of a scan as plain graphs around a sweep.

This serves the steps that the engine for recurrences does not take: those in f64, or with integer
states, indices, convolutions, or products of matrices inside a row. Parameters and results have the
names of the primitive's tensors.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import pydnn.graph as G
from pydnn.core.sizes import Dim
from pydnn.graph import Node
from pydnn.graph.derivative import terms_of, worth_saving
from pydnn.graph.graph import dependents, in_order, invariants, replaced, resized
from pydnn.graph.node import like, name_of
from pydnn.graph.operators.surrogates import SURROGATES
from pydnn.scan.cell import TracedCell
from pydnn.scan.ragged import Ragged

Named = dict[str, Node]

_FEW_TERMS = 32
"""For each row. A shorter sum leaves the tile waiting for the gradient that it is added to."""


def bound(made: Named, operands: Named) -> Named:
    """With these in place of the parameters of their names."""
    parameters = (x for x in in_order(made.values()) if x.op == "parameter")
    new = {x: operands[name_of(x)] for x in parameters if name_of(x) in operands}
    return dict(zip(made, replaced([*made.values()], new), strict=True))


class _Backward(NamedTuple):
    """One step of the backward pass."""

    seeds: Mapping[str, Node]
    """The parameter for the gradient of each result that has one."""
    of_states: Sequence[Node]
    of_inputs: Mapping[Node, Node]
    of_fixed: Mapping[Node, Node]
    """For what is computed from weights and rows alone, what this step adds to its gradient."""

    @property
    def values(self) -> list[Node]:
        return [*self.of_states, *self.of_inputs.values(), *self.of_fixed.values()]


class Sweeps:
    def __init__(self, cell: TracedCell, wanted: Iterable[str]) -> None:
        self._cell, self._wanted = cell, [cell.parameters[name] for name in wanted]
        with G.for_any_rows([*cell.symbols]):
            self._ragged = Ragged(cell) if cell.with_lengths else None
            self._step = step = self._ragged.step if self._ragged else cell.step
            self._states = [x for x in step.states if x.dtype.kind == "f"]
            self._ranks = {x.ndim for x in step.graph.nodes if x.op.startswith("conv")}
            varying = dependents(step.graph.nodes, (*step.inputs, *step.states))
            # The forward pass cannot know which results will get gradients, and saves for all.
            values = self._backward_step(cell.real_results).values if self._wanted else []
            saved = worth_saving([x for x in step.graph.nodes if x in varying], step.states, values)
        self._saved = sorted(saved, key=lambda x: -x.dtype.itemsize)
        self.saved = [like(self._stored(x), f"%saved{n}") for n, x in enumerate(self._saved)]
        """What the backward pass needs of each step, the widest types first."""

    def parameters(self, T: Dim, N: Dim) -> Named:
        """What both passes take."""
        names = *self._cell.parameters, *(["lengths"] if self._ragged else [])
        types = {name: self._cell.type_of(name, T, N) for name in names}
        return {name: G.parameter(name, dims, each.numpy) for name, (dims, each) in types.items()}

    def forward(self, T: Dim, N: Dim, saves: bool = True) -> Named:
        """The results, and what is saved."""
        step, given, at = self._step, self._given(T, N), _AtRows(N)
        outputs = [*step.outputs, *map(self._stored, self._saved if saves else ())]
        lasts, stacks = self._sweep(
            T,
            {at(x): given[name_of(x)] for x in step.inputs},
            [(at(x), given[name_of(x)], at(y)) for x, y in self._next_states.items()],
            [*map(at, outputs)],
            {at(x): given[name_of(x)] for x in step.rows},
        )
        names = *self._cell.outputs, *map(name_of, self.saved)
        made = dict(zip(names, stacks, strict=saves))
        finals = zip(self._cell.step.states, lasts, strict=False)
        return made | {f"dst_{name_of(x)}": last for x, last in finals}

    def backward(self, T: Dim, N: Dim, seeded: Sequence[str]) -> Named:
        """The gradients. Those of weights are added to parameters of their own names."""
        step, given, at = self._step, self._given(T, N), _AtRows(N)
        with G.for_any_rows([*self._cell.symbols]):
            back = self._backward_step(seeded)
            known = {x: self._loaded(each) for x, each in zip(self._saved, self.saved, strict=True)}
            values = iter(replaced(back.values, known))
        of_states = [at(next(values)) for _ in back.of_states]
        of_inputs = {x: at(next(values)) for x in back.of_inputs}
        sums = _WeightSums({at(x): at(next(values)) for x in back.of_fixed}, N)

        frames = {at(x): given[name_of(x)] for x in step.inputs}
        seeds = [back.seeds[name] for name in seeded if name in self._cell.outputs]
        frames |= {at(x): _sequence(at(x), T) for x in (*self.saved, *seeds)}
        carried = []
        for x, gradient in zip(self._states, of_states, strict=True):
            seed, is_seeded = at(back.seeds[f"dst_{name_of(x)}"]), f"dst_{name_of(x)}" in seeded
            last = like(seed, f"diff_dst_{name_of(x)}") if is_seeded else _zeros(seed)
            carried.append((seed, last, gradient))
        rows = {at(x): given[name_of(x)] for x in step.rows}
        lasts, stacks = self._sweep(
            T, frames, [*carried, *sums.carried], [*of_inputs.values(), *sums.factors], rows, True
        )

        found = dict(zip(map(name_of, self._states), lasts, strict=False))
        found |= zip(map(name_of, of_inputs), stacks, strict=False)
        totals = sums.totals(lasts[len(carried) :], stacks[len(of_inputs) :])
        fixed = [at(x) for x in self._wanted if x in (*step.rows, *step.weights)]
        closing = [*map(_or_zeros, G.gradients(totals, fixed), fixed)]
        found |= zip(map(name_of, fixed), _without_hints(closing), strict=True)
        if self._ragged:
            found = self._ragged.gradients(found, T, N)
        for x in step.weights:
            if x in self._wanted:
                found[name_of(x)] = like(x, f"diff_{name_of(x)}") + found[name_of(x)]
        return {f"diff_{name_of(x)}": found[name_of(x)] for x in self._wanted}

    def gradients(self, T: Dim, N: Dim, operands: Named) -> Named:
        """Of the wanted operands, by both passes unless the saved values are among them. The
        results that have a `diff_` are seeded."""
        seeded = [name for name in self._cell.results if f"diff_{name}" in operands]
        zeros = {f"diff_{name_of(x)}": _zeros(x) for x in self._cell.step.weights}
        saved = bound(self.forward(T, N), operands)
        found = bound(self.backward(T, N, seeded), saved | operands | zeros)
        return {name.removeprefix("diff_"): x for name, x in found.items()}

    def saved_sequences(self, T: Dim, N: Dim) -> Named:
        return {name_of(x): _sequence(_AtRows(N)(x), T) for x in self.saved}

    def live_states(self, seeded: Sequence[str]) -> list[str]:
        """Those that have a gradient at some step."""
        with G.for_any_rows([*self._cell.symbols]):
            plain = Sweeps(replace(self._cell, with_lengths=False), ())
            pairs = zip(plain._states, plain._backward_step(seeded).of_states, strict=True)
        return [name_of(x) for x, g in pairs if g.number != 0 or f"dst_{name_of(x)}" in seeded]

    @property
    def _next_states(self) -> dict[Node, Node]:
        return dict(zip(self._step.states, self._step.next_states, strict=True))

    def _given(self, T: Dim, N: Dim) -> Named:
        """The operand for each of the step's parameters."""
        given = self.parameters(T, N)
        return self._ragged.operands(given, T, N) if self._ragged else given

    def _backward_step(self, seeded: Iterable[str]) -> _Backward:
        step, states, nexts = self._step, self._states, self._next_states
        outputs = dict(zip(self._cell.outputs, step.outputs, strict=True))
        results = outputs | {f"dst_{name_of(x)}": nexts[x] for x in states}
        seeds = {name: like(y, f"%diff_{name}") for name, y in results.items()}
        trained = dependents(step.graph.nodes, self._wanted)
        fixed = invariants(step.graph.outputs, (*step.inputs, *step.states))
        fixed = [x for x in fixed if x in trained and x.dtype.kind == "f"]
        inputs = [x for x in step.inputs if x in self._wanted]
        found = G.gradients_through_time(
            [(y, seeds[name]) for name, y in outputs.items() if name in seeded],
            {x: (nexts[x], seeds[f"dst_{name_of(x)}"]) for x in states},
            [x for x in states if f"dst_{name_of(x)}" in seeded],
            wanted := [*states, *inputs, *fixed],
        )
        of = dict(zip(wanted, found, strict=True))
        return _Backward(
            seeds,
            [_or_zeros(of[x], x) for x in states],
            {x: _or_zeros(of[x], x) for x in inputs},
            {x: g for x in fixed if (g := of[x]) is not None},
        )

    def _sweep(
        self,
        steps: Dim,
        frames: Mapping[Node, Node],
        carried: Sequence[tuple[Node, Node, Node]],
        collected: Sequence[Node],
        rows: Mapping[Node, Node],
        is_backward: bool = False,
    ) -> tuple[list[Node], list[Node]]:
        """Each carried value has its parameter, its start and its next value."""
        inner = [like(self._stored(x), f"%carried{n}") for n, (x, _, _) in enumerate(carried)]
        names = {x: self._loaded(each) for (x, _, _), each in zip(carried, inner, strict=True)}
        names |= (own := {x: like(x, f"%frame.{name_of(x)}") for x in frames})
        roots = (*(self._stored(y) for _, _, y in carried), *collected)
        roots = _without_hints(replaced(roots, {**rows, **names}))
        starts = (self._stored(start) for _, start, _ in carried)
        read, made = {*in_order(roots)}, roots[len(carried) :]
        sequences = {own[x]: sequence for x, sequence in frames.items()}
        new = [*dict.fromkeys(y for y in made if y not in sequences)]
        lasts, stacks = G.sweep(
            steps,
            {x: sequence for x, sequence in sequences.items() if x in read},
            dict(zip(inner, zip(starts, roots, strict=False), strict=True)),
            new,
            self._cell.reverse != is_backward,
        )
        sequences |= zip(new, stacks, strict=True)
        return [*map(self._loaded, lasts)], [sequences[y] for y in made]

    def _stored(self, x: Node) -> Node:
        """What may meet a convolution is kept with its channels last, as that reads and writes."""
        return G.transpose(x, (0, *range(2, x.ndim), 1)) if x.ndim in self._ranks else x

    def _loaded(self, x: Node) -> Node:
        order = 0, x.ndim - 1, *range(1, x.ndim - 1)
        return G.transpose(x, order) if x.ndim in self._ranks else x


class _WeightSums:
    """Gradients that all steps add to. A product of few terms, or a scatter, is done once for all
    steps at the end. So is a sum over the rows, which would make threads wait for each other at
    every step. Other terms are added as the steps go."""

    def __init__(self, terms: Mapping[Node, Node], rows: Dim) -> None:
        self.carried: list[tuple[Node, Node, Node]] = []
        self.factors: list[Node] = []
        """What the sweep collects for the end."""
        self._closing: list[tuple[Node, Node, Node]] = []
        """For each carried value: its owner, a term, and the node in that whose total it is."""
        self._deferred: list[tuple[Node, Node]] = []
        for x, gradient in terms.items():
            others = []
            for term in terms_of(gradient):
                if factors := _factors(term, rows):
                    self._deferred.append((x, term))
                    self.factors += factors
                elif _sums_rows(core := _core(term), rows):
                    self._carry(x, term, core.inputs[0])
                else:
                    others.append(term)
            if others:
                self._carry(x, total := sum(others[1:], others[0]), total)

    def _carry(self, owner: Node, term: Node, part: Node) -> None:
        total = like(part, f"%total{len(self.carried)}")
        self.carried.append((total, _zeros(part), total + part))
        self._closing.append((owner, term, part))

    def totals(self, lasts: Sequence[Node], stacks: Sequence[Node]) -> list[tuple[Node, Node]]:
        """Pairs of a value and a part of its gradient."""
        merged = (G.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:])) for x in stacks)
        found = [
            (x, replaced([term], {part: last})[0])
            for (x, term, part), last in zip(self._closing, lasts, strict=True)
        ]
        for x, term in self._deferred:
            core, first, second = _core(term), next(merged), next(merged)
            is_product = core.op == "matmul"
            whole = (
                G.transposed(first) @ second
                if is_product
                else core.on(core.inputs[0], first, second)
            )
            found.append((x, replaced([term], {core: whole})[0]))
        return found


def _sums_rows(x: Node, rows: Dim) -> bool:
    return x.op == "sum" and x.attrs["axes"] == (0,) and x.inputs[0].shape[0] == rows


def _core(term: Node) -> Node:
    while term.op in ("reshape", "transpose") or (term.op == "pad" and term.attrs["value"] == 0):
        term = term.inputs[0]
    return term


def _factors(term: Node, rows: Dim) -> tuple[Node, ...]:
    """The two operands that have an item for each term of the sum, if it is better deferred."""
    core = _core(term)
    if core.op == "scatter" and core.inputs[0].number == 0 and core.attrs["combine"] == "add":
        return core.inputs[1:]
    if core.op == "matmul" and core.ndim == 2:
        count = core.inputs[1].shape[0] // rows
        if isinstance(count, int) and 0 < count <= _FEW_TERMS:
            return G.transposed(core.inputs[0]), core.inputs[1]
    return ()


class _AtRows:
    """Gives a step's nodes at some number of rows."""

    def __init__(self, rows: Dim) -> None:
        self._sizes, self._known = {"rows": rows}, dict[Node, Node]()

    def __call__(self, root: Node) -> Node:
        for x in in_order([root], self._known):
            if x not in self._known:
                self._known[x] = resized(x, [self._known[y] for y in x.inputs], self._sizes)
        return self._known[root]


def _without_hints(roots: Sequence[Node]) -> tuple[Node, ...]:
    """What only steers gradients would stand in the way of hoisting and fusion."""

    def plain(x: Node) -> Node:
        if x.op in ("detach", *SURROGATES):
            return x.inputs[0]
        if x.op == "transpose":
            return G.transpose(x.inputs[0], x.attrs["axes"])
        return x.inputs[1] if x.op == "where" and x.inputs[1] is x.inputs[2] else x

    return G.Graph((), tuple(roots)).rewritten(plain).outputs


def _sequence(frame: Node, steps: Dim) -> Node:
    return G.parameter(
        name_of(frame).replace("%diff_", "diff_"), (steps, *frame.shape), frame.dtype
    )


def _zeros(x: Node) -> Node:
    return G.full(x.shape, 0, x.dtype)


def _or_zeros(gradient: Node | None, x: Node) -> Node:
    return _zeros(x) if gradient is None else gradient
