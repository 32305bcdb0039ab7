"""The generated RNN: a scan for each layer and direction, all in one native program."""

import functools
from collections.abc import Iterable

from pydnn.codegen.machine import Isa
from pydnn.codegen.runtime.executor import JitImplementation, TensorPlans
from pydnn.core.dtypes import DataType
from pydnn.core.errors import Unimplemented
from pydnn.core.signature import Slot
from pydnn.lower.scans import PanelLayout
from pydnn.rnn.jit.doubles import DoubleGrid
from pydnn.rnn.jit.equations import layer_of
from pydnn.rnn.jit.grid import Grid
from pydnn.rnn.problem import RnnProblem
from pydnn.rnn.tensors import MATRICES


class JitRnn(JitImplementation[RnnProblem]):
    def __init__(self, problem: RnnProblem) -> None:
        sizes = problem.desc.sizes
        if problem.desc.dtype is DataType.f64 and sizes.SIC != sizes.DIC:
            raise Unimplemented(f"src_iter: expected {sizes.DIC} channels in f64, got {sizes.SIC}")
        problem.require_32_bit_sums()
        super().__init__(problem)

    def layout(self, name: str) -> PanelLayout | None:
        return _lowered(self.problem.symbolic, self.isa)[0][name]

    def slots(self) -> Iterable[Slot]:
        return self.problem.slots()

    def plans(self) -> tuple[TensorPlans, tuple[int, ...]]:
        return _lowered(self.problem.symbolic, self.isa)[1], self.problem.desc.sizes[:2]


@functools.lru_cache(128)
def _lowered(problem: RnnProblem, isa: Isa) -> tuple[dict[str, PanelLayout | None], TensorPlans]:
    """For all T and MB."""
    if problem.desc.dtype is DataType.f64:
        double = functools.partial(DoubleGrid, problem)
        plans = TensorPlans(problem.slots(), lambda p: double(p).commands(), isa, ("T", "N"))
        return dict.fromkeys(MATRICES), plans
    layer, layouts = layer_of(problem, isa.geometry), {}
    for name in MATRICES:
        if md := getattr(problem.desc, name):
            form = md.dtype, isa, problem.owner(name), md.dims[:2]
            layouts[name] = PanelLayout.of(layer.schedule, layer.parameters[name], *form)
    grid = functools.partial(Grid, problem, layer, layouts)
    return layouts, TensorPlans(problem.slots(), lambda p: grid(p).commands(), isa, ("T", "N"))
