"""The scan primitive as a function of tensors, under autograd."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pydnn.core.dtypes import Array
from pydnn.core.primitive import Primitive
from pydnn.core.prop import Prop
from pydnn.scan.cell import Cell
from pydnn.scan.desc import desc_of
from pydnn.scan.pd import ScanPrimitiveDesc, scan_bwd_pd, scan_fwd_pd
from pydnn.torch.context import has_memory, is_eager
from pydnn.torch.scanning.tracing import Trace
from pydnn.torch.scanning.unrolled import unrolled
from pydnn.torch.threads import on_torch_threads
from pydnn.torch.workspaces import aligned, new_workspace


def run(trace: Trace, lengths: Tensor | None) -> tuple[Tensor, ...]:
    """The cell's results."""
    cell, tensors = trace.cell, trace.tensors
    wanted: tuple[str, ...] = ()
    if lengths is not None:
        lengths = lengths.to("cpu", torch.int32, copy=True)
    if torch.is_grad_enabled():
        named = zip(cell.parameters, tensors, strict=True)
        wanted = tuple([n for n, x in named if x.requires_grad and n in trace.differentiable])
    pd, primitive = _forward(cell, len(tensors[0]), trace.rows, wanted)
    if wanted:
        return _Scan.apply(pd, primitive, lengths, *tensors)  # type: ignore[no-untyped-call]
    return tuple(_execute(primitive, _arguments(cell, tensors, lengths)).values())


@functools.lru_cache(256)
def _forward(
    cell: Cell, T: int, N: int, wanted: tuple[str, ...]
) -> tuple[ScanPrimitiveDesc, Primitive]:
    prop = Prop.forward_training if wanted else Prop.forward_inference
    pd = scan_fwd_pd(desc_of(run, cell, T, N), prop, wanted=wanted)
    return pd, pd.create()


@functools.lru_cache(256)
def _backward(fwd_pd: ScanPrimitiveDesc) -> Primitive:
    return scan_bwd_pd(fwd_pd, diff_weights_overwrite=True).create()


def _arguments(cell: Cell, tensors: Sequence[Tensor], lengths: Tensor | None) -> dict[str, Array]:
    arrays = {name: x.numpy(force=True) for name, x in zip(cell.parameters, tensors, strict=True)}
    return arrays if lengths is None else arrays | {"lengths": lengths.numpy()}


def _execute(primitive: Primitive, arrays: dict[str, Array]) -> dict[str, Tensor]:
    results = on_torch_threads(functools.partial(primitive.execute, **arrays))
    return {name: torch.from_numpy(x) for name, x in results.items() if name != "workspace"}


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        pd: ScanPrimitiveDesc,
        primitive: Primitive,
        lengths: Tensor | None,
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        cell = pd.desc.cell
        workspace = new_workspace(pd.ws_size, cell.dtype)
        arrays = _arguments(cell, tensors, lengths) | {"workspace": workspace.numpy()}
        results = tuple(_execute(primitive, arrays).values())
        ctx.pd, ctx.lengths = pd, lengths
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(workspace, *tensors)
        return results

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        pd, (workspace, *tensors) = ctx.pd, ctx.saved_tensors
        cell = pd.desc.cell
        given = {name: g for name, g in zip(cell.results, seeds, strict=True) if g is not None}
        if torch.is_grad_enabled() or not is_eager() or not all(map(has_memory, given.values())):
            diffs = _by_operators(pd, tensors, ctx.lengths, given)
        else:
            arrays = _arguments(cell, tensors, ctx.lengths)
            arrays |= {f"diff_{name}": g.numpy(force=True) for name, g in given.items()}
            arrays["workspace"] = aligned(workspace, cell.dtype).numpy()
            diffs = _execute(_backward(pd), arrays)
        return None, None, None, *[diffs.get(f"diff_{name}") for name in cell.parameters]


def _by_operators(
    pd: ScanPrimitiveDesc,
    tensors: Sequence[Tensor],
    lengths: Tensor | None,
    seeds: dict[str, Tensor],
) -> dict[str, Any]:
    """Gradients that can be differentiated again, or batched."""
    cell, keeps_graph = pd.desc.cell, torch.is_grad_enabled()
    with torch.enable_grad():
        # Views of their own, since one tensor may be given twice, or be made from another.
        named = {name: x.view_as(x) for name, x in zip(cell.parameters, tensors, strict=True)}
        results = dict(zip(cell.results, unrolled(cell, [*named.values()], lengths), strict=True))
    if not (live := [name for name in seeds if results[name].requires_grad]):
        return {}
    diffs = torch.autograd.grad(
        [results[name] for name in live],
        [named[name] for name in pd.wanted],
        [seeds[name] for name in live],
        create_graph=keeps_graph,
        allow_unused=True,
    )
    return {f"diff_{name}": diff for name, diff in zip(pd.wanted, diffs, strict=True)}
