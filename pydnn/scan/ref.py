"""The reference scan: the step's graph as it was traced, evaluated in NumPy."""

import functools
from collections.abc import Iterator

import numpy as np

import pydnn.graph as G
from pydnn.core.dtypes import Array
from pydnn.core.primitive import Executor
from pydnn.core.prop import Prop
from pydnn.core.signature import Tensors
from pydnn.graph.node import name_of
from pydnn.scan.cell import TracedCell
from pydnn.scan.problem import Pass, ScanImplementation, ScanProblem


class RefScan(ScanImplementation):
    """Accepts every problem. Its backward pass repeats the forward one, so any may precede it."""

    family = "ref"

    def workspace_size(self) -> int:
        return 0

    def schedule(self) -> str:
        listing = G.listing(self.problem.pass_.cell.step.graph)
        return f"hoisted: nothing\nsaved: nothing\none stage: {listing}"

    def create(self) -> Executor:
        return _ScanExecutor(self.problem)


class _ScanExecutor(Executor):
    def __init__(self, problem: ScanProblem) -> None:
        self._problem = problem

    def run(self, tensors: Tensors) -> None:
        with np.errstate(all="ignore"):  # NaN and infinity are values like any other
            if self._problem.pass_.prop is Prop.backward:
                self._backward(tensors)
            else:
                self._forward(tensors)

    def _steps(
        self, tensors: Tensors, results: Tensors
    ) -> Iterator[tuple[int, Array, list[Array]]]:
        """Fill `results`. On the way, give each step's time, running rows and arguments."""
        pass_, T, MB, _ = self._problem
        cell, step, graph = pass_.cell, pass_.cell.step, pass_.cell.step.graph
        lengths = tensors["lengths"] if cell.with_lengths else np.full(MB, T)
        states = [results[f"dst_{name_of(x)}"] for x in step.states]
        for state, x in zip(states, step.states, strict=True):
            state[...] = tensors[name_of(x)]
        for name in cell.outputs:
            results[name][...] = 0
        for t in range(T)[:: -1 if cell.reverse else 1]:
            if not (running := np.flatnonzero(t < lengths)).size:
                continue
            arguments = [
                *(tensors[name_of(x)][t, running] for x in step.inputs),
                *(state[running] for state in states),
                *(tensors[name_of(x)][running] for x in step.rows),
                *(tensors[name_of(x)] for x in step.weights),
            ]
            yield t, running, arguments
            targets = [*states, *(results[name][t] for name in cell.outputs)]
            for target, value in zip(targets, G.evaluate(graph, arguments), strict=True):
                target[running] = value

    def _forward(self, tensors: Tensors) -> None:
        for _ in self._steps(tensors, tensors):
            pass

    def _backward(self, tensors: Tensors) -> None:
        pass_ = self._problem.pass_
        cell, step = pass_.cell, pass_.cell.step
        names, graph = _pullback(pass_)
        diffs = {name: np.zeros(tensors[name].shape) for name in names}
        for name in (states := [name_of(x) for x in step.states if x.dtype.kind == "f"]):
            diffs[name] = np.zeros(tensors[name].shape, tensors[name].dtype)
            if f"dst_{name}" in pass_.seeded:
                diffs[name] += tensors[f"diff_dst_{name}"]
        outputs = [name for name in cell.outputs if name in pass_.seeded]
        results = {
            name: np.empty(tensors[name].shape, tensors[name].dtype) for name in cell.results
        }
        for t, running, arguments in reversed([*self._steps(tensors, results)]):
            seeds = [diffs[name][running] for name in states]
            seeds += [tensors[f"diff_{name}"][t, running] for name in outputs]
            for name, diff in zip(names, G.evaluate(graph, arguments + seeds), strict=True):
                if (x := cell.parameters[name]) in step.weights:
                    diffs[name] += diff
                elif x in step.rows:
                    diffs[name][running] += diff
                else:
                    (diffs[name][t] if x in step.inputs else diffs[name])[running] = diff
        for name in pass_.wanted:
            if cell.parameters[name] in step.weights:
                tensors[f"diff_{name}"] += diffs[name]
            else:
                tensors[f"diff_{name}"][...] = diffs[name]


@functools.lru_cache(64)
def _pullback(pass_: Pass) -> tuple[list[str], G.Graph]:
    """From a step's arguments and the gradients of its results, those of the named parameters."""
    cell: TracedCell = pass_.cell
    graph = cell.step.graph
    states = [x for x in cell.step.states if x.dtype.kind == "f"]
    names = [*dict.fromkeys([*map(name_of, states), *pass_.wanted])]
    wanted = [cell.parameters[name] for name in names]
    results = [cell.results[f"dst_{name_of(x)}"] for x in states]
    results += (cell.results[name] for name in cell.outputs if name in pass_.seeded)
    seeds = [G.parameter(f"seed {i}", y.shape, y.dtype) for i, y in enumerate(results)]
    pairs, count = [*zip(results, seeds, strict=True)], len(states)
    carried = dict(zip(states, pairs, strict=False))
    firsts = [x for x in states if f"dst_{name_of(x)}" in pass_.seeded]
    with G.for_any_rows([*cell.symbols]):
        found = G.gradients_through_time(pairs[count:], carried, firsts, wanted)
    diffs = [
        G.full(x.shape, 0, x.dtype) if g is None else g for x, g in zip(wanted, found, strict=True)
    ]
    return names, G.Graph((*graph.inputs, *seeds), tuple(diffs))
