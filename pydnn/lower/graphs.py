"""A graph as the commands of a program: passes, selection, fusion, the arena, and then the
calls."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from pydnn.codegen.abi import Address
from pydnn.codegen.program import (
    BRIEF_CYCLES,
    Command,
    Planning,
    Repeat,
    Tensor,
    parallel,
    useful_threads,
)
from pydnn.core.arithmetic import Interval, ceil_div, divide
from pydnn.core.memory import dense_strides
from pydnn.core.sizes import Dim, example, prefer
from pydnn.core.verbose import dump
from pydnn.graph.graph import Graph
from pydnn.graph.node import Node
from pydnn.lower import scan_steps
from pydnn.lower.control import opaque_step
from pydnn.lower.nests.arena import allocated
from pydnn.lower.nests.buffers import Locate, View, resident
from pydnn.lower.nests.chains import chained
from pydnn.lower.nests.context import Context
from pydnn.lower.nests.fusion import fused
from pydnn.lower.nests.listing import listing
from pydnn.lower.nests.nest_calls import nest_cycles, nest_tasks, stepped_nest_call
from pydnn.lower.nests.product_calls import product_cycles, product_tasks, stepped_product_calls
from pydnn.lower.nests.selection import selected
from pydnn.lower.nests.steps import Chain, Group, Nest, Opaque, ProgramStep
from pydnn.lower.pipeline import prepared_for

_REACH = 16  # A plan is tuned for calls with up to so many times more work, or less


class LoweredStep(NamedTuple):
    """A step, with its part of the program."""

    step: ProgramStep
    commands: Sequence[Command]
    cycles: Dim


def arguments_for(nodes: Sequence[Node], planning: Planning) -> list[Tensor]:
    """Dense tensors, whose addresses each call passes in this order."""
    return [
        Tensor(planning.argument(), dense_strides(x.shape, x.dtype.itemsize), *x.type)
        for x in nodes
    ]


def steps_of(
    graph: Graph, inputs: Sequence[Tensor], outputs: Sequence[Tensor], context: Context
) -> list[ProgramStep]:
    """The steps of a graph that has been `prepared`."""
    given = {tensor: View.of(tensor) for tensor in (*inputs, *outputs)}
    sources, results = ([given[tensor] for tensor in tensors] for tensors in (inputs, outputs))
    steps = fused(
        selected(graph, sources, results, functools.partial(opaque_step, context, _commands)),
        context.isa,
    )
    steps = chained(scan_steps.paired(steps, context), context.planning.machine)
    dump("the nests", functools.partial(listing, steps))
    return steps


def stages(steps: Sequence[ProgramStep], context: Context) -> list[LoweredStep]:
    planning = context.planning
    addresses = allocated(steps, planning)
    constants = {buffer.constant for step in steps for buffer in step.reads}
    weights = sum(x.size * x.dtype.itemsize for x in constants if x is not None)
    context = dataclasses.replace(
        context, outgrows_cache=weights > context.caches.l2_bytes * 3 // 4
    )

    def locate(view: View) -> Address:
        buffer = view.buffer
        if buffer.constant is not None:
            return planning.resident(resident(buffer.constant)).plus(view.offset)
        return (buffer.address or addresses[buffer]).plus(view.offset)

    def timed(stage: LoweredStep) -> LoweredStep:
        last = stage.step.nests[-1] if isinstance(stage.step, Chain) else stage.step
        return stage._replace(commands=[*stage.commands, *context.timing(last)])

    parts = [timed(_stage(step, context, locate)) for step in steps]
    _prefer_sizes_near_example(sum(part.cycles for part in parts))
    return parts


def _prefer_sizes_near_example(cycles: Dim) -> None:
    """Threads and blocks were chosen for the example. A guard for each choice would cut the sizes
    into many classes, so these two stand for all."""
    usual = example(cycles)
    prefer(cycles, least=usual // _REACH, most=max(usual * _REACH, BRIEF_CYCLES))


def _stage(step: ProgramStep, context: Context, locate: Locate) -> LoweredStep:
    if isinstance(step, Opaque):
        return LoweredStep(step, step.program(locate), step.cycles)
    nests = step.nests if isinstance(step, Group) else [step]
    cycles = sum((product_cycles if x.is_product else nest_cycles)(x, context) for x in nests)
    if isinstance(step, Nest) and step.is_product:
        return LoweredStep(step, parallel(product_tasks(step, context, locate)), cycles)
    threads = useful_threads(example(cycles), context.planning.threads)
    if isinstance(step, Chain):
        first, *rest = divide(step.rows, threads, step.grain)
        untimed = dataclasses.replace(context, stopwatch=None)
        tasks = [_blocks(step, cut, untimed, locate) for cut in rest]
        return LoweredStep(step, parallel([_blocks(step, first, context, locate), *tasks]), cycles)
    return LoweredStep(step, parallel(nest_tasks(nests, threads, context, locate)), cycles)


def _blocks(chain: Chain, rows: Interval, context: Context, locate: Locate) -> list[Command]:
    body: list[Command] = []
    for nest, axis in zip(chain.nests, chain.axes, strict=True):
        *before, (kernel, arguments, _) = (
            stepped_product_calls(nest, axis, rows, context, locate, bool(nest.writes - chain.own))
            if nest.is_product
            else [stepped_nest_call(nest, axis, rows, context, locate)]
        )
        pitches = tuple(0 if v.buffer in chain.own else v.strides[axis] for v in nest.views)
        body += *before, kernel(arguments, block=chain.block, pitches=pitches)
        body += context.timing(nest)
    return [Repeat(body, ceil_div(rows.size, chain.block), chain.block, from_zero=True)]


def lowered(
    graph: Graph, inputs: Sequence[Tensor], outputs: Sequence[Tensor], context: Context
) -> list[Command]:
    """The commands that compute a graph's outputs. Strides are free, and no output overlaps an
    input but one that it is an elementwise function of."""
    return _commands(prepared_for(graph, context), inputs, outputs, context)


def _commands(
    graph: Graph, inputs: Sequence[Tensor], outputs: Sequence[Tensor], context: Context
) -> list[Command]:
    steps = steps_of(graph, inputs, outputs, context)
    return [node for stage in stages(steps, context) for node in stage.commands]
