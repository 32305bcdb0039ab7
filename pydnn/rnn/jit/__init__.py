"""The generated RNN. A call is one native program, from packing to the last state.

partition           how threads share a problem: pure arithmetic
weights             packed layouts
rows                where each row of each step lies, in dense and in ragged batches
activations, stage  a stage of a step: the GEMM tile, with gate math as its epilogue
forward_cells, backward_cells    that gate math
crew                scratch and copies for one set of rows
hoisting            x·W, ahead of the steps
solo                many steps of one row in one kernel
forward, backward   the programs
"""

from collections.abc import Iterable, Sequence

from pydnn.codegen.runtime import JitImplementation, Node, Planning
from pydnn.core.dtypes import DataType
from pydnn.core.errors import Unimplemented
from pydnn.core.signature import Slot
from pydnn.rnn.jit.backward import BackwardPass
from pydnn.rnn.jit.forward import ForwardPass
from pydnn.rnn.jit.weights import WeightsLayout
from pydnn.rnn.kinds import Prop
from pydnn.rnn.problem import RnnProblem


class JitRnn(JitImplementation[RnnProblem]):
    def __init__(self, problem: RnnProblem) -> None:
        if problem.desc.dtype is DataType.f64:
            raise Unimplemented("src_layer: expected a type of at most 32 bits, got f64")
        problem.require_32_bit_sums()
        super().__init__(problem)

    def layout(self, name: str) -> WeightsLayout:
        return WeightsLayout.of(self.problem, name, self.isa.geometry)

    def slots(self) -> Iterable[Slot]:
        return self.problem.slots()

    def program(self, planning: Planning) -> Sequence[Node]:
        kind = BackwardPass if self.problem.prop is Prop.backward else ForwardPass
        return kind(self.problem, self.isa, planning).program()
