"""The entry to the lowering: a whole model as an `Image`."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from pydnn.codegen.machine import Machine
from pydnn.codegen.program import Command, Image, Planning, Timing, image_of
from pydnn.core.attr import FpMath
from pydnn.graph.graph import Graph
from pydnn.graph.node import Node
from pydnn.lower.graphs import arguments_for, stages, steps_of
from pydnn.lower.nests.context import Context
from pydnn.lower.nests.profiling import Stopwatch
from pydnn.lower.nests.steps import Opaque, ProgramStep
from pydnn.lower.pipeline import prepared_for


def planned(
    build: Callable[[], Graph],
    machine: Machine,
    example: Mapping[str, int],
    *,
    least: Mapping[str, int] | None = None,
    fpmath: FpMath = FpMath.strict,
    is_timed: bool = False,
    keeps_scans: bool = False,
    saves_bytes: bool = False,
) -> Image:
    """`build` gives the graph, under `guarding(example, least)`.

    The image takes the addresses of the outputs and then of the inputs, all dense. If it
    `is_timed`, it takes that of its counters last. It does not use the address of an output that
    updates an input.
    """

    saves_bytes = saves_bytes or machine.isa.target.is_standalone

    def commands(planning: Planning) -> list[Command]:
        graph = build()
        planning.outputs += arguments_for(graph.outputs, planning)
        planning.inputs += arguments_for(graph.inputs, planning)
        planning.outputs[:] = (
            planning.inputs[graph.inputs.index(y.inputs[0])] if graph.updated & {*y.inputs} else own
            for y, own in zip(graph.outputs, [*planning.outputs], strict=True)
        )
        stopwatch = Stopwatch(machine.isa, planning.argument()) if is_timed else None
        context = Context(planning, fpmath, keeps_scans, saves_bytes, stopwatch=stopwatch)
        ready = prepared_for(graph, context)
        parts = stages(steps_of(ready, planning.inputs, planning.outputs, context), context)
        planning.cycles = sum(part.cycles for part in parts)
        if stopwatch:
            planning.prologue.append(stopwatch.start())
            planning.timings += _timings(stopwatch.steps, ready)
        return [command for part in parts for command in part.commands]

    return image_of(commands, machine, example, least)


def _timings(steps: Iterable[ProgramStep], graph: Graph) -> Iterator[Timing]:
    counted = set[Node]()
    for step in steps:
        labels = tuple(dict.fromkeys(filter(None, map(graph.labels.get, step.nodes))))
        weights = {x.constant for x in step.reads if x.constant is not None} - counted
        counted |= weights
        size = sum(int(x.size) * x.dtype.itemsize for x in weights)
        is_native = not isinstance(step, Opaque) or step.is_native
        yield Timing(step.description, labels, is_native, 0.0, size)
