"""PyTorch's functions that are written in terms of its others, and are traced through."""

import contextlib
import functools
import itertools
import math
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pydnn.torch.scanning.draws import DRAWS

Composites = Mapping[object, Callable[..., Any]]


def _opened(function: Any) -> Callable[..., Any]:
    """Its own Python code, which a mode would otherwise never let run."""
    checks = (name for name in function.__globals__ if name.startswith("has_torch_function"))
    scope = function.__globals__ | dict.fromkeys(checks, lambda *_: False)
    return types.FunctionType(function.__code__, scope, None, function.__defaults__)


def _layers(cell: Callable[..., Any]) -> Callable[..., Any]:
    def layers(input: Tensor, hx: Any, weights: Any, *options: Any) -> tuple[Tensor, ...]:
        if isinstance(weights, Tensor) or not isinstance(options[0], bool):
            raise NotImplementedError  # a packed sequence
        has_biases, count, dropout, training, is_bidirectional, batch_first = options
        firsts = [
            *zip(*(h.unbind() for h in ([hx] if isinstance(hx, Tensor) else hx)), strict=True)
        ]
        frames = [*input.unbind(int(batch_first))]
        each, lasts = len(weights) // len(firsts), list[Sequence[Tensor]]()
        for layer in range(count):
            frames = [F.dropout(x, dropout, training) for x in frames] if layer else frames
            halves = []
            for order in (1, -1)[: 1 + is_bidirectional]:
                own, states = weights[len(lasts) * each :][:each], [firsts[len(lasts)]]
                for x in frames[::order]:
                    states.append(_advanced(cell, x, states[-1], own, 4 if has_biases else 2))
                halves.append([state[0] for state in states[1:]][::order])
                lasts.append(states[-1])
            frames = [torch.cat(parts, -1) for parts in zip(*halves, strict=True)]
        return torch.stack(frames, int(batch_first)), *map(torch.stack, zip(*lasts, strict=True))

    return layers


def _advanced(
    cell: Callable[..., Any], x: Tensor, state: Sequence[Tensor], weights: Any, count: int
) -> Sequence[Tensor]:
    """The cell takes `count` of the weights. One more is a projection, of which it knows
    nothing."""
    if len(state) == 1:
        return (cell(x, *state, *weights),)
    if len(weights) == count:
        return cell(x, state, *weights)
    (h, c), (W, U, *biases, projection) = state, weights
    h, U = (F.pad(each, (0, c.shape[-1] - each.shape[-1])) for each in (h, U))
    h, c = cell(x, (h, c), W, U, *biases)
    return F.linear(h, projection), c


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Tensor:
    """A query for which all keys are masked gives zeros."""
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is None:
        return F.dropout(scores.softmax(-1), dropout_p) @ value
    is_flags = attn_mask.dtype is torch.bool
    scores = scores.where(attn_mask, -math.inf) if is_flags else scores + attn_mask
    is_blind = (scores == -math.inf).all(-1, keepdim=True)
    shares = scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)
    return F.dropout(shares, dropout_p) @ value


def _batch_norm(
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if training and running_mean is not None:
        raise NotImplementedError
    shape, axes = (-1, *[1] * (input.dim() - 2)), (0, *range(2, input.dim()))
    mean = input.mean(axes) if training else running_mean
    factor = ((input.var(axes, correction=0) if training else running_var) + eps).rsqrt()
    y = (input - mean.view(shape)) * (factor if weight is None else factor * weight).view(shape)
    return y if bias is None else y + bias.view(shape)


def _taps(x: Tensor, rank: int, size: Any, stride: Any, padding: Any, rim: float) -> list[Tensor]:
    """For each place in a pool's window, what it meets."""
    sizes, strides, pads = (
        np.broadcast_to(n, rank).tolist() for n in (size, stride or size, padding)
    )
    x = F.pad(x, [n for n in pads[::-1] for _ in range(2)], value=rim) if any(pads) else x
    axes = zip(x.shape[-rank:], sizes, strides, strict=True)
    parts: list[Any] = [
        [slice(k, n - size + k + 1, by) for k in range(size)] for n, size, by in axes
    ]
    return [x[(..., *each)] for each in itertools.product(*parts)]


def _average_pool(rank: int) -> Callable[..., Tensor]:
    def pool(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        if ceil_mode or (np.any(padding) and not count_include_pad):
            raise NotImplementedError
        taps = _taps(input, rank, kernel_size, stride, padding, 0)
        return sum(taps[1:], taps[0]) / (divisor_override or len(taps))

    return pool


def _max_pool(rank: int) -> Callable[..., Tensor]:
    def pool(
        input: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, **options: Any
    ) -> Tensor:
        """The first of equal values has all of the gradient."""
        if np.any(np.not_equal(options.pop("dilation", 1), 1)) or any(options.values()):
            raise NotImplementedError
        taps = _taps(input, rank, kernel_size, stride, padding, -math.inf)
        return functools.reduce(lambda a, b: b.where((b > a) | b.isnan(), a), taps)

    return pool


def _cumprod(input: Tensor, dim: int) -> Tensor:
    """By doubling the reach, which divides by nothing and so has the right gradient at 0."""
    x, reach = input.movedim(dim, -1), 1
    while reach < x.shape[-1]:
        x, reach = x * F.pad(x[..., :-reach], (reach, 0), value=1), 2 * reach
    return x.movedim(-1, dim).to(input.dtype if input.is_floating_point() else torch.int64)


def _prod(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    if dim is None:
        return _prod(input.flatten(), 0)
    last = _cumprod(input, dim).narrow(dim, -1, 1)
    return (last if keepdim else last.squeeze(dim)).clone()


def _fake_quantized(input: Tensor, scale: Any, zero: Any, low: int, high: int) -> Tensor:
    """The gradient passes where nothing is clamped."""
    scale = torch.as_tensor(scale, dtype=torch.float32).detach()
    codes = (input.detach() * (1 / scale)).round() + zero
    y = (codes.clamp(low, high) - zero) * scale
    return y + (input - input.detach()).where((codes >= low) & (codes <= high), 0)


def _fake_quantized_by_channel(
    input: Tensor, scale: Any, zero: Any, axis: int, *bounds: int
) -> Any:
    shape = -1, *[1] * (input.dim() - 1 - axis)
    return _fake_quantized(input, scale.view(shape), zero.view(shape), *bounds)


def _nan_to_num(input: Tensor, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    if not input.is_floating_point():
        return input.clone()
    most = torch.finfo(input.dtype).max
    y = input.masked_fill(input == math.inf, most if posinf is None else posinf)
    y = y.masked_fill(input == -math.inf, -most if neginf is None else neginf)
    return y.masked_fill(input.isnan(), nan or 0.0)


def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    both = torch.broadcast_tensors(x1, x2)  # type: ignore[no-untyped-call]
    a, b = (F.normalize(x, dim=dim, eps=eps) for x in both)
    return (a * b).sum(dim)


def _repeat_interleave(input: Tensor, repeats: Any, dim: int | None = None) -> Tensor:
    if dim is None or not isinstance(repeats, int):
        raise NotImplementedError
    dim %= input.dim()
    return torch.stack([input] * repeats, dim + 1).flatten(dim, dim + 1)


def _loss(each: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def loss(input: Tensor, target: Tensor, reduction: str = "mean", **options: Any) -> Tensor:
        if any(option is not None for option in options.values()):
            raise NotImplementedError
        y = each(input, target)
        return y if reduction == "none" else getattr(y, reduction)()

    return loss


def _both(name: str, function: Callable[..., Any]) -> Composites:
    return dict.fromkeys([getattr(torch, name), getattr(Tensor, name)], function)


DRAWING: Composites = DRAWS | {F.gumbel_softmax: _opened(F.gumbel_softmax)}
"""These are traced through whatever their arguments are."""

SHARED: Composites = {
    **DRAWING,
    torch.rnn_tanh: _layers(torch.rnn_tanh_cell),
    torch.rnn_relu: _layers(torch.rnn_relu_cell),
    torch.gru: _layers(torch.gru_cell),
    torch.lstm: _layers(torch.lstm_cell),
    F.scaled_dot_product_attention: _attention,
    F.multi_head_attention_forward: _opened(F.multi_head_attention_forward),
    # This is how a distribution checks its arguments.
    getattr(torch, "_is_all_true", None): lambda flags: True,
}
"""A watched step goes through these too, since they may draw or branch."""

COMPOSITES: Composites = {
    **SHARED,
    **{each: _opened(each) for each in (F.softmin, F.tanhshrink)},
    F.batch_norm: _batch_norm,
    F.avg_pool1d: _average_pool(1),
    F.avg_pool2d: _average_pool(2),
    F.max_pool1d: _max_pool(1),
    F.max_pool2d: _max_pool(2),
    F.cosine_similarity: _cosine_similarity,
    F.mse_loss: _loss(lambda x, y: (x - y).square()),
    F.l1_loss: _loss(lambda x, y: (x - y).abs()),
    F.binary_cross_entropy_with_logits: _loss(lambda x, y: (1 - y) * x - F.logsigmoid(x)),
    torch.fake_quantize_per_tensor_affine: _fake_quantized,
    torch.fake_quantize_per_channel_affine: _fake_quantized_by_channel,
    **_both("cumprod", _cumprod),
    **_both("prod", _prod),
    **_both("nan_to_num", _nan_to_num),
    **_both("repeat_interleave", _repeat_interleave),
    **_both("trace", lambda input: input.diagonal().sum()),
    **_both("heaviside", lambda input, values: values.where(input == 0, (input > 0).to(input))),
}


def traced_through(
    mode: TorchFunctionMode, composite: Callable[..., Any], args: Any, options: Any
) -> Any:
    """Its result, or `NotImplemented` for a form of the call that it does not know."""
    with contextlib.suppress(NotImplementedError, TypeError), mode:
        return composite(*args, **options)
    return NotImplemented
