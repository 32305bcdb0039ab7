"""The steps that are no nests: scans, branches, loops, systems, and what NumPy takes."""

import functools
from collections.abc import Sequence

import numpy as np

from pydnn.codegen.program import Branch, Command, NumpyStep, Tensor
from pydnn.core.sizes import Size, symbol, symbols_in
from pydnn.graph.evaluation import evaluate_into
from pydnn.graph.graph import Graph
from pydnn.graph.node import Node, Type, parameter
from pydnn.lower import scan_steps
from pydnn.lower.loops import Lowering, bound, loop_commands, sweep_commands
from pydnn.lower.nests.buffers import Locate, View
from pydnn.lower.nests.context import Context
from pydnn.lower.nests.steps import Opaque
from pydnn.lower.pipeline import prepared_for
from pydnn.lower.systems import solve_commands


def opaque_step(
    context: Context,
    lowered: Lowering,
    node: Node,
    operands: Sequence[View],
    results: Sequence[View],
) -> Opaque:
    if scan_steps.is_native(node):
        return scan_steps.scan_step(context, node, operands, results)

    def tensors(locate: Locate, views: Sequence[View], types: Sequence[Type]) -> list[Tensor]:
        pairs = zip(views, types, strict=True)
        return [Tensor(locate(view), view.strides, *type) for view, type in pairs]

    def program(locate: Locate) -> Sequence[Command]:
        inputs = tensors(locate, operands, [x.type for x in node.inputs])
        outputs = tensors(locate, results, node.results or [node.type])
        return _CONTROL.get(node.op, _in_numpy)(node, inputs, outputs, context, lowered)

    reads, writes = (frozenset(view.buffer for view in views) for views in (operands, results))
    description = f"{node.op} {list((node.results or [node.type])[-1].shape)}"
    return Opaque(description, reads, writes, program, (node,), node.op in _CONTROL)


def _branch(
    node: Node,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    context: Context,
    lowered: Lowering,
) -> list[Command]:
    bodies = (bound(node.attrs[arm], node.inputs[1:]) for arm in ("then", "otherwise"))
    then, otherwise = (
        lowered(prepared_for(body, context), inputs[1:], outputs, context) for body in bodies
    )
    return [Branch(inputs[0].address, then, otherwise)]


def _in_numpy(
    node: Node,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    context: Context,
    lowered: Lowering,
) -> list[Command]:
    """The values of the symbols reach it as the lengths of tensors that take no memory."""
    names = sorted(_symbols(tuple(node.attrs.values())) - {"rows"})
    nothing = context.planning.constant(np.zeros(1, np.uint8))
    counters = [Tensor(nothing, (0,), (symbol(name),), np.dtype(np.uint8)) for name in names]

    label = context.labels.get(node) or node.op
    alone = node.on(*(parameter(str(n), *x.type) for n, x in enumerate(node.inputs)))
    return [
        NumpyStep(
            functools.partial(evaluate_into, alone, names), [*counters, *inputs, *outputs], label
        )
    ]


def _symbols(attribute: object) -> set[str]:
    match attribute:
        case Size():
            return symbols_in(attribute)
        case Graph():
            return _symbols(tuple(tuple(node.attrs.values()) for node in attribute.nodes))
        case tuple():
            return set[str]().union(*map(_symbols, attribute))
    return set()


_CONTROL = {
    "branch": _branch,
    "loop": loop_commands,
    "sweep": sweep_commands,
    "solve": solve_commands,
}
