"""`pydnn.torch.scan` beside the loop that it stands for."""

import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

import pydnn.torch


def loop(step, state, xs, reverse=False):
    ys = []
    for t in range(len(tree_leaves(xs)[0]))[:: -1 if reverse else 1]:
        state, y = step(state, tree_map(lambda x, t=t: x[t], xs))
        ys.append(y)
    ys = ys[:: -1 if reverse else 1]
    return state, None if y is None else tree_map(lambda *each: torch.stack(each), *ys)


def compiled(*args, **options):
    """The warning about the plain loop is an error."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return pydnn.torch.scan(*args, **options)


def with_gradients(results, wanted, keeps_graph=False):
    tensors = [x for x in tree_leaves(results) if x is not None]
    generator = torch.Generator().manual_seed(0)
    loss = sum((x * torch.randn(x.shape, generator=generator)).sum() for x in tensors)
    return tensors, torch.autograd.grad(
        loss, wanted, None, keeps_graph, allow_unused=True, materialize_grads=True
    )


def assert_as_loop(step, state, xs, closed=(), scan=compiled, **options):
    """Results, and the gradients of all that wants one."""
    wanted = [x for x in tree_leaves((state, xs, [*closed])) if getattr(x, "requires_grad", False)]
    got = with_gradients(scan(step, state, xs, **options), wanted)
    want = with_gradients(loop(step, state, xs, **options), wanted)
    bound = 1e-10 if wanted[0].dtype is torch.float64 else 3e-5
    torch.testing.assert_close(got, want, atol=bound, rtol=bound)


def drawn(*shape, dtype=torch.float64):
    """By default f64, which shows any difference from the loop."""
    return torch.randn(shape, dtype=dtype, requires_grad=True)
