"""What runs the parts of a model: generated code, or NumPy where no code can be generated."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from pydnn.codegen.host import current_isa, host_machine
from pydnn.codegen.locks import meanwhile
from pydnn.codegen.machine import Isa
from pydnn.codegen.program import Timing
from pydnn.codegen.runtime.linking import linked
from pydnn.codegen.runtime.loader import Program
from pydnn.codegen.runtime.runner import Runner
from pydnn.codegen.runtime.team import why_no_code
from pydnn.codegen.runtime.threads import allowed_threads
from pydnn.core.attr import FpMath
from pydnn.core.dtypes import Array, DataType
from pydnn.core.errors import InvalidArguments
from pydnn.core.recent import Recent
from pydnn.core.settings import MAX_THREADS
from pydnn.frontends.onnx.model import Interrupted, Model
from pydnn.frontends.onnx.source import ModelFiles
from pydnn.onnx.catalog import Catalog, PlanSettings
from pydnn.onnx.opening import parsed
from pydnn.onnx.parts import Adaptation, Kinds, Subgraph
from pydnn.onnx.store import ModelStore

if TYPE_CHECKING:
    from pydnn.graph import Graph

_MOST_KINDS = 256


class NativeEngine:
    def __init__(
        self, part: Subgraph, store: ModelStore, isa: Isa, threads: int, fpmath: FpMath
    ) -> None:
        self._part, self._store = part, store
        self._isa, self.threads, self._fpmath = isa, threads, fpmath
        self._catalogs = Recent[tuple[Kinds, int, bool, int], Catalog](_MOST_KINDS)

    def runner(
        self, kinds: Kinds, numbers: tuple[int, ...], is_timed: bool = False
    ) -> tuple[Runner, Adaptation]:
        catalog = self._catalog(kinds, min(self.threads, allowed_threads()), is_timed, 1)
        try:
            program, adaptation = catalog.find(numbers)
        except InvalidArguments:
            with contextlib.suppress(Interrupted):  # The same complaint is clearer in numbers.
                self._part.reading(kinds, numbers)
            raise
        return Runner(program), adaptation

    def for_block(self, kinds: Kinds, numbers: tuple[int, ...], streams: int) -> Program:
        """For one thread, and so many streams side by side."""
        return self._catalog(kinds, 1, False, streams).find(numbers)[0]

    def _catalog(self, kinds: Kinds, threads: int, is_timed: bool, streams: int) -> Catalog:
        if (catalog := self._catalogs.get(key := (kinds, threads, is_timed, streams))) is None:
            settings = PlanSettings(
                host_machine(threads, self._isa), self._fpmath, is_timed, streams
            )
            catalog = self._catalogs[key] = Catalog(self._part, kinds, settings, self._store)
        return catalog


@dataclass(frozen=True)
class Evaluation:
    """A graph in NumPy, with the interface of a `Runner`."""

    graph: "Graph"

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        from pydnn.graph import evaluate

        return [y.copy() for y in evaluate(self.graph, inputs)]

    def profile(self, inputs: Sequence[Array]) -> list[Timing]:
        start = time.perf_counter()
        self(inputs)
        labels = tuple(dict.fromkeys(self.graph.labels.values()))
        return [Timing("reference", labels, False, time.perf_counter() - start)]


class ReferenceEngine:
    """It shares no pass, kernel or symbol with generated code."""

    def __init__(self, part: Subgraph, store: ModelStore) -> None:
        self._part = part

    def runner(
        self, kinds: Kinds, numbers: tuple[int, ...], is_timed: bool = False
    ) -> tuple[Evaluation, Adaptation]:
        reading = self._part.reading(kinds, numbers)
        return Evaluation(reading.graph), Adaptation.of(self._part, kinds, reading)


Engines: TypeAlias = Callable[[Subgraph, ModelStore], NativeEngine | ReferenceEngine]


def parsed_for_engines(files: ModelFiles, threads: int, fpmath: FpMath) -> Model:
    """Nearly every model needs the tile, so LLVM begins on it while onnx starts and passes run."""
    if not why_no_code() and min(threads or MAX_THREADS, allowed_threads()) > 1:
        from pydnn.codegen.gemm import multiply, weight_format  # A warm start does without it.

        isa = current_isa()
        tile = multiply(isa, weight_format(fpmath.matrices, DataType.f32, isa.geometry), False)
        meanwhile(lambda: linked([tile]))
    return parsed(files)


def fastest_engines(threads: int = 0, fpmath: FpMath = FpMath.strict) -> Engines:
    """`threads`, unless it is 0, lowers the process's limit."""
    if why_no_code():
        return ReferenceEngine
    return functools.partial(
        NativeEngine, isa=current_isa(), threads=threads or MAX_THREADS, fpmath=fpmath
    )
