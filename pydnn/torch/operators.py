"""One layer as PyTorch operators, for `torch.compile` and `torch.export`.

Exported programs name `pydnn::rnn_forward`. It is a composite, so that whoever decomposes it gets
what they can use: ONNX's exporter PyTorch's own operators, and a compiler the two opaque ones.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pydnn.torch import context, equations, kernels, recurrence
from pydnn.torch.stack import Stack

_LIBRARY = torch.library.Library("pydnn", "FRAGMENT")  # type: ignore[no-untyped-call]
_LIBRARY.define(  # type: ignore[no-untyped-call]
    "rnn_forward(str mode, Tensor? lengths, Tensor[] tensors, bool training) -> Tensor[]"
)


def run_layer(stack: Stack, lengths: Tensor | None, tensors: Sequence[Tensor]) -> list[Tensor]:
    results: list[Tensor] = torch.ops.pydnn.rnn_forward(stack.mode, lengths, tensors, False)
    return results


@torch.library.impl(_LIBRARY, "rnn_forward", "CompositeImplicitAutograd")
def _layer(
    mode: str, lengths: Tensor | None, tensors: Sequence[Tensor], training: bool
) -> list[Tensor]:
    """`training` only adds an empty result, where older programs expect one that they ignore."""
    stack = Stack.of_layer(mode, tensors)
    results: Sequence[Tensor]
    if context.hides_operators() or not all(map(context.is_supported, tensors)):
        results = equations.compute(stack, lengths, tensors)
    elif context.is_eager() and all(map(context.has_memory, tensors)):
        results = recurrence.run(stack, lengths, tensors)
    else:
        saves = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        results = _forward(mode, lengths, tensors, saves)[: 1 + len(stack.state_widths)]
    return [*results, tensors[0].new_empty(0)] if training else list(results)


@torch.library.custom_op("pydnn::rnn_forward_kernels", mutates_args=(), device_types="cpu")
def _forward(
    mode: str, lengths: Tensor | None, tensors: Sequence[Tensor], training: bool
) -> list[Tensor]:
    """y, the final states, and when training the workspace."""
    return kernels.forward(mode, lengths, tensors, training)


_forward.register_fake(kernels.forward_shapes)


@torch.library.custom_op("pydnn::rnn_backward_kernels", mutates_args=(), device_types="cpu")
def _backward(
    mode: str,
    lengths: Tensor | None,
    tensors: Sequence[Tensor],
    workspace: Tensor,
    grads: Sequence[Tensor],
    wanted: Sequence[bool],
) -> list[Tensor]:
    """The wanted gradients, from those of y and the final states."""
    results = kernels.backward(mode, lengths, tensors, workspace, grads)
    return [result for result, is_wanted in zip(results, wanted, strict=True) if is_wanted]


@_backward.register_fake
def _backward_shapes(
    mode: str,
    lengths: Tensor | None,
    tensors: Sequence[Tensor],
    workspace: Tensor,
    grads: Sequence[Tensor],
    wanted: Sequence[bool],
) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, is_wanted in zip(tensors, wanted, strict=True) if is_wanted]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.mode, lengths, tensors, _ = inputs
    ctx.wanted = [tensor.requires_grad for tensor in tensors]
    ctx.mark_non_differentiable(output[-1])
    ctx.save_for_backward(lengths, output[-1], *tensors)


def _gradients(ctx: Any, grads: list[Tensor]) -> tuple[None, None, list[Tensor | None], None]:
    lengths, workspace, *tensors = ctx.saved_tensors
    if torch.is_grad_enabled():
        stack = Stack.of_layer(ctx.mode, tensors)
        results = equations.differentiate(stack, lengths, tensors, grads[:-1], ctx.wanted)
        return None, None, results, None
    given = iter(_backward(ctx.mode, lengths, tensors, workspace, grads[:-1], ctx.wanted))
    return None, None, [next(given) if is_wanted else None for is_wanted in ctx.wanted], None


_forward.register_autograd(_gradients, setup_context=_save)
