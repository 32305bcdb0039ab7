"""Scans inside a model, handed to the engine for recurrences. The two directions of a layer go to
it together, so that each may get a thread."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pydnn.codegen.gemm import Int8AsF32, SignedDotInt8, weight_format, word_format
from pydnn.codegen.program import Command, Tensor, at_step_zero
from pydnn.core.dtypes import DataType
from pydnn.core.sizes import Dim, symbol, symbols_in
from pydnn.graph.graph import Graph, base_of, replaced
from pydnn.graph.node import F32, Node, name_of, parameter
from pydnn.graph.operators.control import Step
from pydnn.lower import scans
from pydnn.lower.nests import steps
from pydnn.lower.nests.buffers import Locate, View
from pydnn.lower.nests.context import Context
from pydnn.lower.nests.steps import Opaque
from pydnn.lower.scans import Numerics, Recurrence, Scan, Scans, Schedule, serial_cycles

_KINDS = ("leaf", "elementwise", "view", "reduce", "product")


class _ScanOperands(NamedTuple):
    node: Node
    operands: Sequence[View]
    results: Sequence[View]

    @property
    def lengths(self) -> View | None:
        return self.operands[-1] if len(self.operands) > sum(self.node.attrs["counts"]) else None

    @property
    def kind(self) -> tuple[object, ...]:
        """Equal for runs that can go side by side."""
        return self.node.attrs["body"], self.node.results, self.lengths


@dataclass(frozen=True, eq=False)
class _ScanStep(Opaque):
    runs: tuple[_ScanOperands, ...] = ()


def is_native(node: Node) -> bool:
    is_scan = node.op == "scan" and all(type.dtype == F32 for type in node.results)
    return is_scan and all(x.kind in _KINDS or x.op == "concat" for x in node.attrs["body"].nodes)


def scan_step(
    context: Context, node: Node, operands: Sequence[View], results: Sequence[View]
) -> Opaque:
    return _step(context, (_ScanOperands(node, operands, results),))


def paired(all_steps: Sequence[steps.ProgramStep], context: Context) -> list[steps.ProgramStep]:
    """A scan waits for the next one that is like it, if nothing until then needs it to have run."""
    done = list[steps.ProgramStep]()
    for step in all_steps:
        for index in reversed(range(len(done))) if isinstance(step, _ScanStep) else ():
            assert isinstance(step, _ScanStep)
            if isinstance(first := done[index], _ScanStep):
                is_alike = [run.kind for run in first.runs] == [run.kind for run in step.runs]
                later = (*done[index + 1 :], step)
                if is_alike and not any(_depends(other, first) for other in later):
                    step = _step(context, done.pop(index).runs + step.runs)  # type: ignore[union-attr]
                break
        done.append(step)
    return done


def _depends(later: steps.ProgramStep, earlier: steps.ProgramStep) -> bool:
    return bool(later.reads & earlier.writes or later.writes & earlier.reads)


def _step(context: Context, runs: tuple[_ScanOperands, ...]) -> _ScanStep:
    node = runs[0].node
    step, numerics = _with_numerics(_of_known_sizes(node), context)
    count = node.attrs["steps"]
    rows = node.inputs[0].shape[node.attrs["counts"][0] > 0]
    results = [f"result {index}" for index in range(len(node.results))]
    states = len(step.states)
    schedule = scans.schedule(Recurrence.of(step, results[states:], results[:states]), numerics)
    names = [*(x.attrs["name"] for x in step.graph.inputs), *results]
    return _ScanStep(
        " and ".join(f"scan {list(run.node.results[-1].shape)}" for run in runs),
        frozenset(view.buffer for run in runs for view in run.operands),
        frozenset(view.buffer for run in runs for view in run.results),
        functools.partial(_program, context, runs, schedule, names, (count, rows)),
        tuple(run.node for run in runs),
        cycles=serial_cycles(schedule, context.planning.machine, count, rows) * len(runs),
        runs=runs,
    )


def _with_numerics(step: Step, context: Context) -> tuple[Step, Numerics]:
    """The engine sees 8-bit weights as the numbers that they hold. If all that they multiply has
    been rounded, so that it fits their format, the products are of integers."""
    geometry, products = context.isa.geometry, [x for x in step.graph.nodes if x.op == "matmul"]
    widened = {base_of(x.inputs[1]) for x in products}
    codes = {
        x: parameter(name_of(x.inputs[0]), x.shape)
        for x in sorted(widened, key=lambda x: x.digest)
        if x.op == "cast" and x.inputs[0] in step.weights and x.inputs[0].dtype == np.int8
    }
    if codes and len(codes) == len(widened) and all(x.inputs[0].op == "rint" for x in products):
        numerics = Numerics(SignedDotInt8() if geometry.has_signed_dot else word_format(geometry))
    else:
        usual = weight_format(context.fpmath.matrices, DataType.f32, geometry)
        numerics = Numerics(usual, tuple((name_of(x), Int8AsF32()) for x in codes.values()))
    body = Graph(step.graph.inputs, tuple(replaced(step.graph.outputs, codes)))
    return Step.of(body, step.counts), numerics


def _of_known_sizes(node: Node) -> Step:
    """A plan is tied to the widths inside a step."""
    body: Graph = node.attrs["body"]
    names = {name for x in body.inputs for size in x.shape for name in symbols_in(size)} - {"rows"}
    body = body.resized({name: int(symbol(name)) for name in names}) if names else body
    return Step.of(body, node.attrs["counts"])


def _program(
    context: Context,
    runs: Sequence[_ScanOperands],
    schedule: Schedule,
    names: Sequence[str],
    sizes: tuple[Dim, Dim],
    locate: Locate,
) -> list[Command]:
    def scan(run: _ScanOperands) -> Scan:
        node, count = run.node, sum(run.node.attrs["counts"])
        views = (*run.operands[:count], *run.results)
        types = (*(x.type for x in node.inputs[:count]), *node.results)
        weights = range(count - node.attrs["counts"][3], count)
        # A constant is not located, lest the image hold it both plain and packed.
        tensors: dict[str, Tensor | Node] = {
            name: node.inputs[n]
            if n in weights and node.inputs[n].op == "constant"
            else Tensor(locate(view), view.strides, *type)
            for n, (name, view, type) in enumerate(zip(names, views, types, strict=True))
        }
        return Scan(schedule, tensors, node.attrs["reverse"])

    lengths = None
    if view := runs[0].lengths:  # they have been checked, so their low halves tell all
        lengths = Tensor(locate(view), view.strides, sizes[1:], np.dtype(np.int32))
    lowering = Scans(context.planning, *sizes, lengths)
    return [at_step_zero(lowering.commands(*([scan(run)] for run in runs)))]
