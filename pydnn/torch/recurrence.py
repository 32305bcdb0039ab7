"""A stack's kernels as a function that autograd knows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pydnn.torch import context, equations, kernels
from pydnn.torch.stack import Stack


def run(stack: Stack, lengths: Tensor | None, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The results, with gradients if any tensor wants them."""
    if "update" in stack.mode:
        return equations.compute(stack, lengths, tensors)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _Recurrence.apply(stack, lengths, *tensors)  # type: ignore[no-untyped-call]
    return kernels.forward(stack.mode, lengths, tensors, False)


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, stack: Stack, lengths: Tensor | None, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        *results, workspace = kernels.forward(stack.mode, lengths, tensors, True)
        ctx.stack = stack
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(lengths, workspace, *tensors)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        lengths, workspace, *tensors = ctx.saved_tensors
        results: Sequence[Tensor | None]
        if (
            torch.is_grad_enabled()
            or not context.is_eager()
            or not all(grad is None or context.has_memory(grad) for grad in grads)
        ):
            wanted = ctx.needs_input_grad[2:]
            results = equations.differentiate(ctx.stack, lengths, tensors, grads, wanted)
        else:
            results = kernels.backward(ctx.stack.mode, lengths, tensors, workspace, grads)
        return None, None, *results
