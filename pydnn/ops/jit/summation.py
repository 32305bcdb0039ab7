"""Sums that stay accurate at any length.

Adding n terms in f32 can lose n/2 units in the last place, and does when the terms are alike. So a
long sum is cut into runs. Each run is added in f32, at full speed, and the runs in f64.
"""

import contextlib
from collections.abc import Iterator

from pydnn.codegen.dsl import F32, F64, Int, Value, Variable, constant, loop, minimum

RUN = 1024
"""The most terms that are added in f32. They lose at most 6e-5 of their magnitudes' sum."""


class Accumulators:
    """Vectors that a loop adds to. Unless `is_long`, they may hold a maximum instead."""

    def __init__(self, count: int, lanes: int, is_long: bool, initial: float = 0.0) -> None:
        self.running = [Variable(constant(initial, F32.vector(lanes))) for _ in range(count)]
        self._carried = [Variable(constant(0, F64.vector(lanes))) for _ in range(count * is_long)]

    @contextlib.contextmanager
    def runs(self, first: Int, stop: Value, step: int = 1) -> Iterator[tuple[Int, Value]]:
        """The parts of a range that has one term for every `step` elements."""
        if not self._carried:
            yield first, stop
            return
        with loop(first, stop, RUN * step) as start:
            yield start, minimum(start + RUN * step, stop)
            for running, carried in zip(self.running, self._carried, strict=True):
                carried.value += running.value.to(F64)
                running.value = 0.0

    def totals(self) -> list[Value]:
        return [total.value.to(F32) for total in self._carried or self.running]
