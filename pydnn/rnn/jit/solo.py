"""Whole chunks of steps in one kernel, for one row on one thread.

A small cell's step is a few hundred instructions of arithmetic. Finding its arguments, rows and
blocks, as `stage.sweep` does at every step, would be as many again.
"""

from collections.abc import Sequence

from pydnn.codegen.compile import Call, Kernel, kernel
from pydnn.codegen.dsl import I8, Arguments, Pointer, constant, loop, minimum, spans
from pydnn.codegen.gemm import Tiles, gate_columns, prefetch_run
from pydnn.codegen.isa import Isa
from pydnn.rnn.jit.forward_cells import ForwardSite, ForwardSpec, stages
from pydnn.rnn.jit.partition import MAX_SOLO_UNITS
from pydnn.rnn.jit.rows import Step

_MAX_GATES = 4


@kernel
def solo_steps(args: Arguments, isa: Isa, spec: ForwardSpec) -> None:
    lanes = isa.lanes
    sums = Pointer.on_stack(spec.sum_type, MAX_SOLO_UNITS * _MAX_GATES + lanes)
    scopes = [(stage, args.scope("stages").scope(n)) for n, stage in enumerate(stages(spec.cell))]
    products = [Tiles(own, isa, 0) for _, own in scopes]
    for tiles in products:
        tiles.place_row(0, 0)
    stop = minimum(args.step + args.integer("span"), args.integer("steps"))

    with loop(args.step, stop, is_outer=True) as k:
        for (stage, own), tiles in zip(scopes, products, strict=True):
            step, gates, (_, units) = Step(own, False, k), stage.gates, own.integers("units", 2)
            prefetch_run(step.origin("foreign").view(I8), own.integer("foreign_size"))
            vectors = (units * gates + lanes - 1) // lanes
            tiles.multiply(step.origin(stage.operand), 1, tiles.weights, vectors, sums)
            for span in spans(0, units, lanes, widest=2, is_outer=True):
                here = sums + span.at * gates
                totals = [gate_columns(here, span, gate, gates, lanes) for gate in range(gates)]
                stage.equations(ForwardSite(spec, isa, step.row(constant(0)), span, totals))


def solo_call(code: Kernel, stage_calls: Sequence[Call], span: int, steps: int) -> Call:
    """Do what these calls of `forward_stage` would, for `span` steps."""
    return code(stages=tuple(call.arguments for call in stage_calls), span=span, steps=steps)
