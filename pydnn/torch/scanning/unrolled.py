"""A cell in PyTorch's own operators, whose derivatives PyTorch has to any order.

The step itself would not do: what it closes over may have changed since the forward pass.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import pydnn.graph as G
from pydnn.graph.operators.control import grouped
from pydnn.graph.operators.surrogates import SURROGATES
from pydnn.scan.cell import TracedCell
from pydnn.torch.scanning.draws import Noise
from pydnn.torch.scanning.loop import Request, plain_loop
from pydnn.torch.scanning.rows import RowFinder
from pydnn.torch.scanning.trees import leaves

_NAMES = {
    "logistic": "sigmoid",
    "equal": "eq",
    "power": "pow",
    "rint": "round",
    "remainder": "fmod",
}
_NAMES |= {name: f"bitwise_{name}" for name in ("and", "or", "xor", "not")}


def _root(x: Tensor) -> Tensor:
    return torch.where(x == 0, 0, torch.where(x == 0, 1, x).sqrt())


def _slice(x: Tensor, axis: int, start: int, count: int, step: int) -> Tensor:
    return x.index_select(axis, start + step * torch.arange(count))


def _padded(x: Tensor, widths: Sequence[tuple[int, int]], value: float = 0) -> Tensor:
    return F.pad(x, [n for pair in widths[::-1] for n in pair], value=value)


def _conv(x: Tensor, w: Tensor, strides: Any, dilations: Any, pads: Any, groups: int) -> Tensor:
    zeros = [0] * len(strides)
    return torch.convolution(
        _padded(x, pads), w, None, strides, zeros, dilations, False, zeros, groups
    )


def _conv_transpose(
    x: Tensor, w: Tensor, strides: Any, dilations: Any, pads: Any, groups: int
) -> Tensor:
    zeros = [0] * len(strides)
    y = torch.convolution(x, w, None, strides, zeros, dilations, True, zeros, groups)
    return _padded(y, [(-before, -after) for before, after in pads])


def _gather(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    taken = x.index_select(axis, indices.flatten().clamp(0, x.shape[axis] - 1))
    return taken.reshape(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])


class _Surrogate(torch.autograd.Function):
    """A chain of surrogates, which all have one value. Their rules may read that value."""

    @staticmethod
    def forward(ctx: Any, chain: Sequence[G.Node], *tensors: Tensor) -> Tensor:
        ctx.chain = chain
        ctx.save_for_backward(result := tensors[0].clone(), *tensors[1:])
        return result

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> tuple[Tensor | None, ...]:
        result, *rest = ctx.saved_tensors
        value, gradients = ctx.chain[-1].inputs[0], list[Tensor | None]()
        counts = [len(node.inputs) - 1 for node in ctx.chain]
        for node, (_, *reads) in zip(ctx.chain, grouped(rest, counts), strict=False):
            pairs = zip(node.inputs[2:], reads, strict=True)
            given = [
                result if _bare(x) is _bare(value) and x.op == "detach" else each
                for x, each in pairs
            ]
            (gradient,) = _evaluate(node.attrs["rule"], [seed, *given])
            gradients += (
                gradient.expand(seed.shape) if node.op == "surrogate" else gradient,
                *[None] * len(reads),
            )
        return None, None, *gradients


def _bare(x: G.Node) -> G.Node:
    while x.op == "detach":
        x = x.inputs[0]
    return x


_OPERATORS: dict[str, Callable[..., Tensor]] = {
    "constant": lambda value: torch.tensor(value.array),
    "iota": lambda count: torch.arange(count),
    "size": lambda size: torch.tensor(size),
    "checked": lambda is_valid, x, message: x,
    "quotient": lambda a, b: a.div(b.where(b != 0, 1), rounding_mode="trunc"),
    "cumsum": lambda x, axis: x.cumsum(axis),
    "gather": _gather,
    "scatter": lambda x, indices, updates, combine: x.index_put(
        (indices.clamp(0, len(x) - 1),), updates, bool(combine)
    ),
    "pad": _padded,
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "solve": lambda a, b: torch.linalg.inv(a) @ b,
    "root": _root,
    "softplus": lambda x: -F.logsigmoid(-x),
    "cast": lambda x, dtype: x.to(getattr(torch, dtype.name)),
    "broadcast": lambda x, shape: x.expand(shape),
    "transpose": lambda x, axes: x.permute(axes),
    "slice": _slice,
    "concat": lambda *parts, axis: torch.cat(parts, axis),
    "sum": lambda x, axes: x.sum(axes, keepdim=True, dtype=x.dtype),
    "max": lambda x, axes: x.amax(axes, keepdim=True),
    "min": lambda x, axes: x.amin(axes, keepdim=True),
}


def unrolled(
    cell: TracedCell, tensors: Sequence[Tensor], lengths: Tensor | None
) -> tuple[Tensor, ...]:
    """From the tensors of the cell's parameters, those of its results."""
    inputs, states, fixed = grouped(tensors, cell.step.counts[:2])
    named = dict(zip(cell.parameters, tensors, strict=True))
    sizes = {symbol: named[name].shape[axis] for symbol, (name, axis) in cell.symbols.items()}
    graph = cell.step.graph.resized(sizes | {"rows": inputs[0].shape[1]})

    def step(state: Sequence[Tensor], x: Sequence[Tensor]) -> Any:
        return grouped(_evaluate(graph, (*x, *state, *fixed)), [len(state)])

    rows = RowFinder(dict.fromkeys(leaves((states, cell.outputs)), 0), leaves((states, inputs)))
    request = Request(step, states, inputs, cell.reverse, lengths, Noise.of(len(inputs[0])))
    finals, outputs = plain_loop(request, rows)
    return *outputs, *finals


def _evaluate(graph: G.Graph, tensors: Sequence[Tensor]) -> list[Tensor]:
    values = dict(zip(graph.inputs, tensors, strict=True))
    for node in graph.nodes:
        if node.op in SURROGATES:
            chain = [node]
            while chain[-1].inputs[0].op in SURROGATES:
                chain.append(chain[-1].inputs[0])
            given = chain[-1].inputs[0], *(x for each in chain for x in each.inputs[1:])
            values[node] = _Surrogate.apply(chain, *map(values.get, given))  # type: ignore[no-untyped-call]
        elif node not in values:
            function = _OPERATORS.get(node.op) or getattr(torch, _NAMES.get(node.op, node.op))
            values[node] = function(*(values[x] for x in node.inputs), **node.attrs)
    return [values[y] for y in graph.outputs]
