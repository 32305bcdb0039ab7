"""Which tensors a gradient reaches. The loop leaves the others' gradients `None`."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence

import pydnn.graph as G
from pydnn.graph.node import name_of
from pydnn.graph.operators.surrogates import SURROGATES
from pydnn.scan.cell import TracedCell


@functools.lru_cache(256)
def _sources(cell: TracedCell) -> Mapping[str, frozenset[str]]:
    """For each result, the parameters that its gradient reaches within one step."""
    reach: dict[G.Node, frozenset[str]] = {}
    for x in cell.step.graph.nodes:
        if x.dtype.kind != "f" or x.op == "detach":
            reach[x] = frozenset()
        else:
            own = [name_of(x)] if x.op == "parameter" else []
            inputs = x.inputs[:2] if x.op in SURROGATES else x.inputs
            reach[x] = frozenset(own).union(*(reach[y] for y in inputs))
    return {name: reach[y] for name, y in cell.results.items()}


def _horizon(cell: TracedCell) -> int:
    """After so many steps, a gradient has reached all that it ever will."""
    return len(cell.step.states) + 2


def lengths_that_matter(cell: TracedCell, lengths: Iterable[int]) -> frozenset[int]:
    return frozenset(min(length, _horizon(cell)) for length in lengths)


@functools.lru_cache(1024)
def reached(cell: TracedCell, seeded: tuple[str, ...], lengths: frozenset[int]) -> frozenset[str]:
    """The parameters that get a gradient from the `seeded` results, in rows of these lengths."""
    found, states = set[str](), {*map(name_of, cell.step.states)}
    for length in lengths:
        steps = _live_results(cell, seeded, length)
        found |= {name for live in steps[:-1] for y in live for name in _sources(cell)[y]} - states
        # States may take turns, so in a long row any of them may be the one that is reached.
        firsts = steps[1:] if length == _horizon(cell) else steps[-1:]
        found |= {name for name in states if any(f"dst_{name}" in live for live in firsts)}
    return frozenset(found)


def reached_along(route: Sequence[TracedCell], seeded: Collection[str]) -> set[str]:
    """The same for steps that took these paths, the last step first."""
    outputs, states = {*seeded} & {*route[0].outputs}, {*map(name_of, route[0].step.states)}
    found, live = set[str](), {name for name in states if f"dst_{name}" in seeded}
    for path in route:
        results = outputs | {f"dst_{name}" for name in live}
        read = set[str]().union(*(_sources(path)[name] for name in results))
        found, live = found | (read - states), read & states
    return found | live


@functools.lru_cache(1024)
def is_steady(cell: TracedCell, seeded: tuple[str, ...]) -> bool:
    """Whether each state has a gradient at every step or at none. One that is only read by the next
    step has none at the last, where the compiled pass multiplies its slopes by zero."""
    steps = _live_results(cell, seeded, _horizon(cell))
    values = [{cell.results[name] for name in live} for live in steps]
    through = [_with_ancestors(each) for each in values]
    return all(each == through[0] for each in through)


def _live_results(cell: TracedCell, seeded: Collection[str], length: int) -> list[set[str]]:
    """The results that have a gradient, from the last step back to before the first."""
    outputs, steps = {name for name in seeded if name in cell.outputs}, [set(seeded)]
    for _ in range(length):
        read = {f"dst_{name}" for result in steps[-1] for name in _sources(cell)[result]}
        steps.append(outputs | (read & cell.results.keys()))
    return steps


def _with_ancestors(values: Iterable[G.Node]) -> set[G.Node]:
    return {x for x in G.Graph((), tuple(values)).nodes if x.kind not in ("leaf", "view")}
