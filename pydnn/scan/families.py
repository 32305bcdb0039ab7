"""One cell for a step whose tensors change in length from call to call, as an encoder's output
does.

Each length is traced as it is. From two such cells that differ only in numbers, a general one is
guessed, with symbols for the lengths. It serves a call only if it gives that call's very numbers.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pydnn.graph as G
from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments
from pydnn.core.lazy import lazy
from pydnn.core.recent import Recent
from pydnn.core.sizes import Dim, Size, substitute, symbol
from pydnn.graph import Node
from pydnn.graph.graph import in_order
from pydnn.scan.cell import TracedCell

_MOST_EXAMPLES = 4
_MOST_STRUCTURES = 16
_MOST_CELLS = 256


class Member(NamedTuple):
    """What runs in place of a traced cell."""

    cell: TracedCell
    constants: Sequence[Array] = ()
    """For its last weights."""


class _Outline:
    """A cell, taken apart into its structure and its numbers."""

    def __init__(self, cell: TracedCell) -> None:
        self.cell, graph = cell, cell.step.graph
        self.nodes = in_order([*graph.inputs, *graph.outputs])
        self.numbers: list[Dim] = []
        places = {x: n for n, x in enumerate(self.nodes)}
        forms = (
            (x.op, *map(places.get, x.inputs), _filled(_attributes(x), self.numbers.append))
            for x in self.nodes
        )
        ends = (*map(places.get, graph.outputs), cell.step.counts, cell.reverse, cell.with_lengths)
        self.structure: Hashable = (*forms, ends)

    @lazy
    def sizes(self) -> list[int]:
        """Of the parameters."""
        return [n for x in self.cell.step.graph.inputs for n in x.shape if isinstance(n, int)]


def _attributes(x: Node) -> tuple[Any, ...]:
    return (x.type,) if x.op == "constant" else tuple(x.attrs.values())


def _filled(attribute: Any, function: Callable[[Dim], Any]) -> Any:
    """With a function of each number in its place."""
    if isinstance(attribute, G.Type):
        return G.Type(_filled(attribute.shape, function), attribute.dtype)
    if isinstance(attribute, tuple):
        return tuple(_filled(each, function) for each in attribute)
    return function(attribute) if type(attribute) in (int, Size) else attribute


class _Guess:
    def __init__(self, examples: Sequence[_Outline]) -> None:
        self._first = first = examples[0]
        columns = [*zip(*(each.sizes for each in examples), strict=True)]
        varying = dict.fromkeys(column for column in columns if len(set(column)) > 1)
        self._places = {f"S{n}": columns.index(column) for n, column in enumerate(varying)}
        points = [*map(self._point, examples)]
        self._formulas = [
            _formula(numbers, points)
            for numbers in zip(*(x.numbers for x in examples), strict=True)
        ]
        constants = (n for n, x in enumerate(first.nodes) if x.op == "constant")
        self._is_lifted = {n: len({each.nodes[n] for each in examples}) > 1 for n in constants}
        with G.for_any_rows([*self._places]):
            self.cell = self._general()

    def _point(self, outline: _Outline) -> dict[str, int]:
        return {name: outline.sizes[place] for name, place in self._places.items()}

    def _general(self) -> TracedCell:
        formulas, new, lifted = iter(self._formulas), dict[Node, Node](), list[Node]()
        for n, x in enumerate(self._first.nodes):
            values = _filled(_attributes(x), lambda _: next(formulas))
            if self._is_lifted.get(n):
                lifted.append(G.parameter(f"constant{n}", *values[0]))
                new[x] = lifted[-1]
            elif x.op == "constant":
                new[x] = x
            else:
                attrs = dict(zip(x.attrs, values, strict=True))
                new[x] = G.apply(x.op, *(new[each] for each in x.inputs), **attrs)
        old = self._first.cell.step
        step = G.Step(*(tuple(new[x] for x in group) for group in vars(old).values()))
        return replace(self._first.cell, step=replace(step, weights=(*step.weights, *lifted)))

    def member(self, outline: _Outline) -> Member | None:
        point, nodes, flags = self._point(outline), outline.nodes, self._is_lifted.items()
        if [substitute(each, point) for each in self._formulas] != outline.numbers or any(
            not is_lifted and nodes[n] is not self._first.nodes[n] for n, is_lifted in flags
        ):
            return None
        return Member(
            self.cell, [nodes[n].attrs["value"].array for n, is_lifted in flags if is_lifted]
        )


def _formula(numbers: Sequence[Dim], points: Sequence[dict[str, int]]) -> Dim:
    """The simplest that gives each number at its point."""
    for guess in _candidates(numbers, points):
        if [substitute(guess, point) for point in points] == [*numbers]:
            return guess
    raise InvalidArguments("the numbers follow no formula")


def _candidates(numbers: Sequence[Dim], points: Sequence[dict[str, int]]) -> Iterator[Dim]:
    first, symbols = numbers[0], [*map(symbol, points[0])]
    products = [a * b for a, b in itertools.combinations_with_replacement(symbols, 2)]
    yield first
    for term in (*symbols, *products):
        yield first // substitute(term, points[0]) * term
    for term, (number, point) in itertools.product(symbols, zip(numbers, points, strict=True)):
        start = substitute(term, points[0])
        yield first + (number - first) // (substitute(term, point) - start or 1) * (term - start)


class Family:
    """The cells of one step."""

    def __init__(self) -> None:
        self._examples = Recent[Hashable, list[_Outline]](_MOST_STRUCTURES)
        self._guesses = Recent[Hashable, _Guess](_MOST_STRUCTURES)
        self._members = Recent[TracedCell, Member](_MOST_CELLS)

    def member(self, cell: TracedCell, mixes_rows: bool) -> Member:
        """A cell that `mixes_rows` has the batch among its lengths."""
        if (known := self._members.get(cell)) is None:
            known = self._members[cell] = self._new_member(_Outline(cell), mixes_rows)
        return known

    def _new_member(self, outline: _Outline, mixes_rows: bool) -> Member:
        guess = self._guesses.get(outline.structure)
        earlier = self._examples.setdefault(outline.structure, [])
        kin = [x for x in earlier if _are_kin(x.cell.step, outline.cell.step, mixes_rows)]
        if kin and guess and (member := guess.member(outline)):
            return member
        earlier[:] = *earlier[1 - _MOST_EXAMPLES :], outline
        try:
            guess = _Guess([*kin, outline]) if kin else None
        except InvalidArguments:
            guess = None
        if guess is None:
            return Member(outline.cell)
        self._guesses[outline.structure] = guess
        return guess.member(outline) or Member(outline.cell)


def _are_kin(a: G.Step, b: G.Step, mixes_rows: bool) -> bool:
    """Whether they seem to be one layer on other data. Layers of other widths may share their code
    too, and each deserves a cell of its own."""
    if (a.inputs, a.states) == (b.inputs, b.states):
        return (a.rows, a.weights) != (b.rows, b.weights)
    return a.weights == b.weights and (mixes_rows or a.rows != b.rows)
