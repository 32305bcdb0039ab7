"""The scan primitive as a function of tensors, under autograd."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments
from pydnn.core.primitive import Primitive
from pydnn.core.prop import Prop
from pydnn.scan.cell import TracedCell
from pydnn.scan.desc import desc_of
from pydnn.scan.pd import ScanPrimitiveDesc, backward_pd, scan_fwd_pd
from pydnn.torch.context import has_memory, is_eager
from pydnn.torch.scanning.reach import is_steady, lengths_that_matter, reached, reached_along
from pydnn.torch.scanning.unrolled import unrolled
from pydnn.torch.threads import on_torch_threads
from pydnn.torch.workspaces import aligned, new_workspace


def run(
    cell: TracedCell,
    tensors: Sequence[Tensor],
    lengths: Tensor | None,
    paths: Sequence[TracedCell | None] = (),
) -> tuple[Tensor, ...]:
    """The cell's results, from the tensors of its parameters. If it is merged from `paths`, its
    last output tells which each step took."""
    T, N = tensors[0].shape[:2]
    wanted: tuple[str, ...] = ()
    named = dict(zip(cell.parameters, tensors, strict=True))
    if lengths is not None:
        lengths = lengths.to("cpu", torch.int32, copy=True)
    if torch.is_grad_enabled():
        taken = lengths_that_matter(cell, [T] if lengths is None else lengths.tolist())
        wanted, constant = _flow(
            cell, tuple([n for n, x in named.items() if x.requires_grad]), taken
        )
    sizes = tuple([named[name].shape[axis] for name, axis in cell.symbols.values()])
    pd, primitive = _forward(cell, T, N, sizes, wanted)
    if wanted:
        # Autograd would visit what the others were made of, which may be a graph that it has freed.
        given = [x.detach() if x.requires_grad and n not in wanted else x for n, x in named.items()]
        training = _Training(pd, primitive, lengths, taken, constant, paths)
        return _ScanFunction.apply(training, *given)  # type: ignore[no-untyped-call]
    results = _execute(primitive, _arguments(cell, tensors, lengths))
    if paths:
        _route(cell, results, paths)
    return tuple(results.values())


def _route(
    cell: TracedCell, results: dict[str, Tensor], paths: Sequence[TracedCell | None]
) -> list[TracedCell]:
    """The path of each step, from the last that was taken to the first."""
    numbers = results[cell.outputs[-1]][:, 0].int().tolist() if paths else []
    route = [path for n in numbers[:: 1 if cell.reverse else -1] if (path := paths[n])]
    if len(route) < len(numbers):
        raise InvalidArguments("the data takes a branch that cannot be compiled; use torch.where")
    return route


class _Training(NamedTuple):
    pd: ScanPrimitiveDesc
    primitive: Primitive
    lengths: Tensor | None
    taken: frozenset[int]
    """The numbers of steps that rows take, as far as they matter."""
    constant: tuple[str, ...]
    """The results that no tensor with a gradient affects."""
    paths: Sequence[TracedCell | None]


@functools.lru_cache(256)
def _flow(
    cell: TracedCell, trained: tuple[str, ...], taken: frozenset[int]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The parameters that may get a gradient, and the results that pass none on."""
    reach = {name: reached(cell, (name,), taken).intersection(trained) for name in cell.results}
    wanted = tuple(name for name in trained if any(name in each for each in reach.values()))
    return wanted, tuple(name for name, each in reach.items() if not each)


@functools.lru_cache(256)
def _forward(
    cell: TracedCell, T: int, N: int, sizes: tuple[int, ...], wanted: tuple[str, ...]
) -> tuple[ScanPrimitiveDesc, Primitive]:
    prop = Prop.forward_training if wanted else Prop.forward_inference
    pd = scan_fwd_pd(desc_of(run, cell, T, N, sizes), prop, wanted=wanted)
    return pd, pd.create()


@functools.lru_cache(256)
def _backward(fwd_pd: ScanPrimitiveDesc, seeded: tuple[str, ...]) -> Primitive:
    return backward_pd(fwd_pd, seeded, accumulates=False).create()


def _arguments(
    cell: TracedCell, tensors: Sequence[Tensor], lengths: Tensor | None
) -> dict[str, Array]:
    arrays = {name: x.numpy(force=True) for name, x in zip(cell.parameters, tensors, strict=True)}
    return arrays if lengths is None else arrays | {"lengths": lengths.numpy()}


def _execute(primitive: Primitive, arrays: dict[str, Array]) -> dict[str, Tensor]:
    results = on_torch_threads(functools.partial(primitive.execute, **arrays))
    return {name: torch.from_numpy(x) for name, x in results.items() if name != "workspace"}


class _ScanFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, training: _Training, *tensors: Tensor) -> tuple[Tensor, ...]:
        cell = training.pd.desc.cell
        workspace = new_workspace(training.pd.ws_size, cell.dtype)
        arrays = _arguments(cell, tensors, training.lengths) | {"workspace": workspace.numpy()}
        results = _execute(training.primitive, arrays)
        ctx.training, ctx.route = training, _route(cell, results, training.paths)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[results[name] for name in training.constant])
        ctx.save_for_backward(workspace, *tensors)
        return tuple(results.values())

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        (pd, _, lengths, taken, *_), (workspace, *tensors) = ctx.training, ctx.saved_tensors
        cell = pd.desc.cell
        given = {name: g for name, g in zip(cell.results, seeds, strict=True) if g is not None}
        seeded, diffs = tuple(given), None
        if not torch.is_grad_enabled() and is_eager() and all(map(has_memory, given.values())):
            arrays = _arguments(cell, tensors, lengths)
            arrays |= {f"diff_{name}": g.numpy(force=True) for name, g in given.items()}
            arrays["workspace"] = aligned(workspace, cell.dtype).numpy()
            diffs = _execute(_backward(pd, seeded), arrays)
        if diffs is None or not (is_steady(cell, seeded) or _are_numbers(diffs.values())):
            diffs = _by_operators(pd, tensors, lengths, given)
        found = reached_along(ctx.route, seeded) if ctx.route else reached(cell, seeded, taken)
        return None, *[diffs.get(f"diff_{x}") if x in found else None for x in cell.parameters]


def _are_numbers(tensors: Iterable[Tensor]) -> bool:
    return not any(x.sum().isnan() for x in tensors)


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
