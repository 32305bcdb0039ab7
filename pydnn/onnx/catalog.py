"""The plans of one part, for one kind of inputs and one machine, and the choice among them.

A call that lies outside the box of all earlier ones may plan. It then also plans whatever else the
larger box needs, so that no call inside the box ever does.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pydnn.codegen.machine import Machine
from pydnn.codegen.program import Image
from pydnn.codegen.runtime.loader import Plan, Program
from pydnn.core.attr import FpMath
from pydnn.core.errors import Error
from pydnn.core.sizes import Dim, Guards, Size, guarding, substitute, symbols_in
from pydnn.frontends.onnx.model import Interrupted
from pydnn.onnx.parts import Adaptation, Kinds, Subgraph
from pydnn.onnx.ranges import Domain, Ranges, least_for, symbolic
from pydnn.onnx.store import ModelStore

if TYPE_CHECKING:
    from pydnn.graph import Graph

MOST_PLANS = 256
"""Beyond these, the newest gives way to the next, so that what was warmed up stays."""
_MOST_EXTRA_PLANS = 12
"""That one call makes for the rest of its box."""


class PlanSettings(NamedTuple):
    machine: Machine
    fpmath: FpMath
    is_timed: bool = False
    streams: int = 1
    """With more, every input and output has a new first axis for them."""


class _Entry(NamedTuple):
    """All that is needed to choose a plan, without its image."""

    domain: Domain
    example: tuple[int, ...]
    adaptation: Adaptation


def image_for(
    part: Subgraph,
    kinds: Kinds,
    dims: Sequence[Dim],
    settings: PlanSettings,
    example: Sequence[int],
    least: Sequence[int],
) -> tuple[Image, Adaptation]:
    from pydnn.graph.passes.batching import batched  # A plan from the cache needs no compiler.
    from pydnn.lower.model import planned

    def graph() -> "Graph":
        reading = part.reading(kinds, dims)
        adaptations.append(Adaptation.of(part, kinds, reading))
        return reading.graph if streams == 1 else batched(reading.graph, streams)

    adaptations, (machine, fpmath, is_timed, streams) = list[Adaptation](), settings
    sizes, lowest = _sizes(dims, example), _sizes(dims, least)
    image = planned(graph, machine, sizes, least=lowest, fpmath=fpmath, is_timed=is_timed)
    return image, adaptations[0]


class Catalog:
    """Threads that race here only repeat each other's work."""

    def __init__(
        self, part: Subgraph, kinds: Kinds, settings: PlanSettings, store: ModelStore
    ) -> None:
        self._part, self._kinds, self._settings, self._store = part, kinds, settings, store
        self._name = part.name, kinds, settings
        self._ranges, self._is_coverable = Ranges([*part.origins(kinds)]), not settings.is_timed
        self._plans: list[tuple[_Entry, Plan]] = []  # It is replaced, and never changed.

    def find(self, numbers: tuple[int, ...]) -> tuple[Program, Adaptation]:
        is_inside = numbers in self._ranges
        if not (found := self._best(numbers, must_be_tuned=not is_inside)):
            entry, plan = self._stored(numbers, True) or self._for_call(numbers)
            if not (program := plan.at([*_sizes(entry.domain.dims, numbers).values()])):
                raise MemoryError(f"no memory is large enough for the sizes {list(numbers)}")
            found = program, entry.adaptation
        self._ranges.add(numbers)
        if not is_inside and self._is_coverable:
            self._cover()
        return found

    def _best(
        self, numbers: Sequence[int], must_be_tuned: bool
    ) -> tuple[Program, Adaptation] | None:
        """Of the plans that are right: one that is tuned, has few symbols, and was made nearby."""
        choices = []
        for entry, plan in self._plans:
            if (sizes := entry.domain.sizes(numbers)) is not None:
                is_tuned = plan.is_tuned_for(values := [*sizes.values()])
                pairs = [*zip(entry.example, numbers, strict=True)]
                # Users cannot warm such sizes up, and a smaller call is brief on any plan.
                is_tuned |= self._part.has_sizes_from_data and all(a >= b for a, b in pairs)
                distance = sum(abs(math.log(a / b)) for a, b in pairs if a != b)
                if is_tuned or not must_be_tuned:
                    choices.append(((not is_tuned, len(sizes), distance), entry, plan, values))
        for _, entry, plan, values in sorted(choices, key=lambda choice: choice[0]):
            if program := plan.at(values):
                return program, entry.adaptation
        return None

    def _entries(self) -> list[_Entry]:
        return self._store.read(self._name, "entries") or []

    def _stored(self, numbers: Sequence[int], must_be_tuned: bool) -> tuple[_Entry, Plan] | None:
        row = np.array([numbers], np.int64)
        for entry in sorted(self._entries(), key=lambda entry: entry.example != numbers):
            is_wanted = entry.domain.holds(row, and_prefers=must_be_tuned).all()
            if is_wanted and (image := self._store.read(self._name, entry)):
                return self._keep(entry, Plan(image))
        return None

    def _for_call(self, numbers: tuple[int, ...]) -> tuple[_Entry, Plan]:
        """A number that earlier processes have planned several values of will change again."""
        rows = [numbers, *(entry.example for entry in self._entries())]
        counts = Counter(
            place for place, _ in {x for row in rows for x in enumerate(row) if x[1] > 1}
        )
        free = {place for place, count in counts.items() if count > 2}
        least = [*numbers]
        if self._part.has_sizes_from_data:  # Users cannot warm up its least sizes.
            free |= self._unpinned(numbers)
            least = [min(number, 2) for number in numbers]
        return self._planned(self._ranges.dims(numbers, free), numbers, least)

    def _unpinned(self, numbers: Sequence[int]) -> set[int]:
        """The numbers that may change from call to call: those that the file leaves open, or that
        come from data, unless the graph allows only one value."""
        origins = enumerate(self._ranges.origins)
        free = {
            n
            for n, x in origins
            if not x.is_users or (x.is_axis and not isinstance(x.declared, int))
        }
        dims = self._ranges.dims(numbers, free)
        guards = self._guards_of_graph(dims, numbers).required

        def is_pinned(dim: Dim, number: int) -> bool:
            own = [guard for guard in guards if symbols_in(guard) == {repr(dim)}]
            neighbours = ({repr(dim): number + step} for step in (-1, 1))
            return all(any(substitute(guard, at) < 0 for guard in own) for at in neighbours)

        return {place for place in free if not is_pinned(dims[place], numbers[place])}

    def _cover(self) -> None:
        """Plan for the sizes in the box that have no plan yet, from the greatest down."""
        rows, groups, varying = self._ranges.box()
        for entry, _ in self._plans:
            rows = rows[~entry.domain.holds(rows)]
        for _ in range(_MOST_EXTRA_PLANS):
            if not len(rows):
                return
            dims = symbolic(example := tuple(rows[-1].tolist()), groups, varying)
            least = least_for(rows[Domain(dims, Guards([], [])).holds(rows)])
            served = self._domain_around(dims, example, least).holds(rows)
            served[-1] = True
            rows = rows[~served]
            if served.sum() == 1 and len(rows) > _MOST_EXTRA_PLANS and any(map(symbols_in, dims)):
                self._is_coverable = False  # The model ties each plan to one size.
                return

    def _domain_around(
        self, dims: tuple[Dim, ...], example: tuple[int, ...], least: Sequence[int]
    ) -> Domain:
        """That of a plan for the example or, if the model refuses it, what it refuses alike."""
        try:
            return (self._stored(example, False) or self._planned(dims, example, least))[0].domain
        except (Error, Interrupted, MemoryError):
            return Domain(dims, self._guards_of_graph(dims, example))

    def _guards_of_graph(self, dims: Sequence[Dim], numbers: Sequence[int]) -> Guards:
        with guarding(_sizes(dims, numbers)) as guards, contextlib.suppress(Error, Interrupted):
            self._part.reading(self._kinds, dims)
        return guards

    def _planned(
        self, dims: tuple[Dim, ...], example: tuple[int, ...], least: Sequence[int]
    ) -> tuple[_Entry, Plan]:
        image, adaptation = image_for(self._part, self._kinds, dims, self._settings, example, least)
        entry, plan = _Entry(Domain(dims, image.guards), example, adaptation), Plan(image)
        self._store.write(image, self._name, entry)
        others = [other for other in self._entries() if other.domain != entry.domain]
        self._store.write([*others[: MOST_PLANS - 1], entry], self._name, "entries")
        return self._keep(entry, plan)

    def _keep(self, entry: _Entry, plan: Plan) -> tuple[_Entry, Plan]:
        self._plans = [*self._plans[: MOST_PLANS - 1], (entry, plan)]
        return entry, plan


def _sizes(dims: Sequence[Dim], numbers: Sequence[int]) -> dict[str, int]:
    return {repr(dim): n for dim, n in zip(dims, numbers, strict=True) if isinstance(dim, Size)}
