"""An `autograd.Function` in a step: its forward and its backward are both traced."""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

import pydnn.graph as G
from pydnn.frontends.tracing.aliasing import Holder
from pydnn.frontends.tracing.refusal import Refusal
from pydnn.frontends.tracing.values import Traced, aligned, detached
from pydnn.graph import Node
from pydnn.graph.graph import in_order
from pydnn.graph.node import common_shape, like
from pydnn.torch.scanning.standins import stand_in

_PROBES = 4


class FunctionContext:
    """What the user knows as `ctx`."""

    def __init__(self, args: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(map(_needs_gradient, args))
        self.saved_tensors: tuple[Any, ...] = ()
        self._without_gradient: tuple[Tensor, ...] = ()

    def has_gradient(self, result: object) -> bool:
        is_real = isinstance(result, Tensor) and (result.is_floating_point() or result.is_complex())
        return is_real and not any(result is each for each in self._without_gradient)

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self._without_gradient = tensors

    def mark_dirty(self, *_: Tensor) -> NoReturn:
        raise Refusal("an autograd.Function that writes into its argument must clone it first")

    def save_for_forward(self, *_: Any) -> None:
        """Forward mode runs the plain loop."""

    def set_materialize_grads(self, _: bool) -> None:
        """A missing gradient is always zeros."""


def applied(recorder: Any, function: Any, *args: Any) -> Any:
    """The function's results, on the stand-ins of a `Recorder`."""
    with recorder:
        returned, context = _forward(function, args)
    outputs = [*returned] if isinstance(returned, tuple) else [returned]
    places = [n for n, y in enumerate(outputs) if context.has_gradient(y)]
    with G.for_any_rows():
        values = [detached(recorder.value(outputs[n])) for n in places]
        if places and recorder.needs_gradients and torch.is_grad_enabled():
            results, seeds = _JoinedResults(values), [*map(_zeros_like, outputs)]
            for n, seed in zip(places, results.seeds, strict=True):
                seeds[n] = stand_in(recorder, Holder(seed))
            found = zip(args, _backward(recorder, function, context, seeds), strict=False)
            pairs = [(x, g) for x, g in found if g is not None and _needs_gradient(x)]
            values = results.passing([[*map(recorder.value, pair)] for pair in pairs])
    for n, value in zip(places, values, strict=True):
        outputs[n] = stand_in(recorder, Holder(value))
    return tuple(outputs) if isinstance(returned, tuple) else outputs[0]


def _needs_gradient(x: object) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def _zeros_like(y: object) -> Tensor | None:
    return torch.zeros(y.shape, dtype=y.dtype) if isinstance(y, Tensor) else None


def _backward(
    recorder: Any, function: Any, context: FunctionContext, seeds: Sequence[Any]
) -> tuple[Any, ...]:
    decisions, recorder.needs_gradients = len(recorder.decisions), False
    try:
        with recorder:
            gradients = function.backward(context, *seeds)
    finally:
        recorder.needs_gradients = True
    if len(recorder.decisions) > decisions:
        raise Refusal("a backward that branches on a value cannot be compiled; use torch.where")
    return gradients if isinstance(gradients, tuple) else (gradients,)


def _forward(function: Any, args: Sequence[Any]) -> tuple[Any, FunctionContext]:
    context = FunctionContext(args)
    with torch.no_grad():
        if function.setup_context is torch.autograd.Function.setup_context:
            return function.forward(context, *args), context
        function.setup_context(context, args, returned := function.forward(*args))
    return returned, context


class _JoinedResults:
    """A function's results as one value, since a backward may take their gradients together."""

    def __init__(self, values: Sequence[Traced]) -> None:
        self._values = [
            x if x.has_rows else x.on(G.broadcast(x.node, (G.ROWS, *x.shape))) for x in values
        ]
        first, *others = (x.node for x in self._values)
        flat = (G.reshape(x, (G.ROWS, x.size // G.ROWS)) for x in (first, *others))
        self._whole = G.detach(G.concat([*flat], 1)) if others else first
        self._seed = like(self._whole, "%seed")

    @property
    def seeds(self) -> list[Traced]:
        """What stands for their gradients."""
        return self._parts(self._seed)

    def passing(self, gradients: Sequence[Sequence[Traced]]) -> list[Traced]:
        """The results, from which each of these arguments gets that gradient."""
        pairs = tuple(tuple(aligned(pair)[0]) for pair in gradients)
        return self._parts(_passing(self._whole, self._seed, pairs))

    def _parts(self, whole: Node) -> list[Traced]:
        if len(self._values) == 1:
            return [self._values[0].on(whole)]
        parts = G.split(whole, [x.node.size // G.ROWS for x in self._values], 1)
        return [x.on(G.reshape(y, x.node.shape)) for x, y in zip(self._values, parts, strict=True)]


@functools.lru_cache(1024)
def _passing(value: Node, seed: Node, pairs: tuple[tuple[Node, ...], ...]) -> Node:
    known = {*in_order([value, *(x for x, _ in pairs)])}
    for x, gradient in pairs:
        shape = common_shape([x.shape, gradient.shape])
        gradient = G.broadcast(G.cast(gradient, x.dtype), shape)
        value = G.surrogate(value, G.broadcast(x, shape), seed, gradient, known)
        _require_zero_at_zero(value.attrs["rule"].resized({"rows": 2}))
    return value


def _require_zero_at_zero(rule: G.Graph) -> None:
    """Where the loop has no gradient and skips a backward, the compiled pass has zeros."""
    rng = np.random.default_rng(0)
    for _ in range(_PROBES):
        seed, *reads = (
            np.asarray(rng.uniform(-2, 2, [*map(int, x.shape)]) * (x.dtype.kind != "i"), x.dtype)
            for x in rule.inputs
        )
        if np.nan_to_num(G.evaluate(rule, [np.zeros_like(seed), *reads])[0]).any():
            raise Refusal(
                "this autograd.Function makes a gradient out of zeros; add that term to the loss"
            )
