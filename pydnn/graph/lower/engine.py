"""The entry to the lowering: a model's plans, and the choice among them.

    engine = Engine(build)                      # build(key) -> Graph, whose shapes may hold symbols
    runner = engine.runner({"T": 100}, key)     # keep it for as long as the sizes and the key last
    outputs = runner(inputs)
"""

import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from pydnn.core.dtypes import Array
from pydnn.core.sizes import Size, guarding, substitute
from pydnn.graph.evaluation import evaluate
from pydnn.graph.graph import Graph

MAX_PLANS = 16


class Timing(NamedTuple):
    """One fused step of a program."""

    description: str
    labels: tuple[str, ...]
    """From `Graph.labels`, for the nodes that the step computes."""
    is_native: bool
    seconds: float


class Runner:
    """A plan, bound to sizes. Any number of threads may call it at once."""

    def __init__(self, graph: Graph, sizes: Mapping[str, int]) -> None:
        self.graph, self._sizes = graph, dict(sizes)

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        """Fresh outputs. The caller vouches that each input is an ndarray of the type and shape
        of its parameter in `graph.inputs`. Strides are free."""
        return [y.copy() for y in evaluate(self.graph, inputs, self._sizes)]

    def profile(self, inputs: Sequence[Array]) -> list[Timing]:
        start = time.perf_counter()
        self(inputs)
        labels = tuple(self.graph.labels.values())
        return [Timing("graph", labels, False, time.perf_counter() - start)]


class Engine:
    """`build(key)` gives the graph. It is called under `guarding`, once for each key and class of
    sizes. The key is whatever else the graph depends on, such as the values of some inputs.

    `threads` lowers the process's limit. `fpmath` is `Attr`'s.
    """

    def __init__(
        self,
        build: Callable[[Hashable], Graph],
        *,
        threads: int | None = None,
        fpmath: str | None = None,
    ) -> None:
        self._build, self._lock = build, threading.Lock()
        self._plans: list[tuple[Hashable, list[Size], Graph]] = []

    def runner(self, sizes: Mapping[str, int], key: Hashable = None) -> Runner:
        """Cheap if a plan's guards hold for these values of the symbols."""
        with self._lock:
            for known, guards, graph in self._plans:
                if known == key and all(substitute(guard, sizes) >= 0 for guard in guards):
                    return Runner(graph, sizes)
            with guarding(sizes) as guards:
                graph = self._build(key)
            self._plans = [(key, guards, graph), *self._plans[: MAX_PLANS - 1]]
            return Runner(graph, sizes)
