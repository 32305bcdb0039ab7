"""What a call means, worked out anew. It is first tried on real tensors, whose shapes and types
must agree with those that it is given."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pydnn.core.sizes import Size
from pydnn.frontends.tracing import indexing
from pydnn.frontends.tracing.refusal import ADVICE, Refusal, meant
from pydnn.frontends.tracing.values import Traced, converted, stored_as
from pydnn.torch.scanning.standins import TYPES, Sizes, StandIn, numpy_type, sizes_of
from pydnn.torch.scanning.surroundings import DRAW, WRITE
from pydnn.torch.scanning.table import Effect, Meaning
from pydnn.torch.scanning.tape import name_of_call, spelling_of
from pydnn.torch.scanning.trees import mapped

NUMBER = "a value of the step cannot become a Python number or an array; keep it a tensor"
_CAUSES = {
    **dict.fromkeys(["item", "tolist", "numpy", "__array__"], NUMBER),
    **dict.fromkeys(["__float__", "__int__", "__index__"], NUMBER),
    **dict.fromkeys(["poisson", "multinomial", "rrelu", "_standard_gamma"], DRAW),
    "batch_norm": "batch_norm in training writes its running statistics; use layer_norm",
}
_ALIASES = {"axis": "dim", "keepdims": "keepdim"}
_OF_THE_MEMORY = {"inplace", "device", "layout", "memory_format", "pin_memory", "requires_grad"}
"""Options that change no value. The real result shows whether they can be honoured."""


class Outcome(NamedTuple):
    values: list[Traced]
    container: type | None
    """Of several results."""
    effect: Effect
    guards: Sequence[Size] = ()
    """On free lengths. It holds where none of these is negative."""


def unknown(function: Any) -> Refusal:
    cause = _CAUSES.get(name_of_call(function))
    return Refusal(cause or f"{spelling_of(function)} cannot be compiled here; {ADVICE}")


def on_examples(function: Any, args: Any, options: Any) -> tuple[Any, Any]:
    """Its result, and its first argument. Zeros are valid indices, and other numbers divisors."""

    def tried(make: Callable[..., Tensor]) -> tuple[Any, Any]:
        given, named = mapped(
            lambda _, x: make(x.shape, dtype=x.dtype) if type(x) is StandIn else x, (args, options)
        )
        with torch.no_grad():
            return function(*given, **named), given[0] if given else None

    try:
        return tried(torch.zeros)
    except RuntimeError:
        return tried(_irregular)


def _irregular(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return (1 + torch.rand(shape, generator=torch.Generator())).to(dtype)


def worked_out(
    function: Any,
    meaning: Meaning,
    given: tuple[tuple[Any, ...], dict[str, Any]],
    value_of: Callable[[Tensor], Traced],
    sizes: Sizes,
) -> Outcome:
    def operand(_: object, x: Any) -> Any:
        return (
            value_of(x) if isinstance(x, Tensor) else x.item() if isinstance(x, np.generic) else x
        )

    (args, options), effect, spelling = given, meaning.effect, spelling_of(function)
    if options.get("out") is not None:
        raise Refusal(WRITE)
    if options.get("requires_grad"):
        raise Refusal(f"{spelling} makes a new leaf at each step; leave requires_grad= out")
    named = {_ALIASES.get(n, n): x for n, x in options.items() if n not in _OF_THE_MEMORY}
    operands, named = mapped(operand, ([*args], named))
    if "dtype" in named and not _takes_type(meaning) and (dtype := named.pop("dtype")):
        operands[0] = converted(operands[0], numpy_type(dtype))
    if function is Tensor.__getitem__ and indexing.has_picks(operands[1]):
        effect = Effect.none
    try:
        real, first = on_examples(function, args, options)
        if effect is Effect.view and real is first:
            return Outcome([], None, Effect.same)
        result = meant(spelling, meaning.function, operands, named)
    except Refusal:
        raise
    except (RuntimeError, TypeError, ValueError, IndexError, ArithmeticError):
        raise Refusal(f"{spelling} with these arguments cannot be compiled; {ADVICE}") from None
    real = first if effect is Effect.write else real
    container = None if isinstance(real, Tensor) else type(real)
    pairs = zip(result, real, strict=True) if container else [(result, real)]
    return Outcome([_like(*pair, spelling, sizes) for pair in pairs], container, effect)


def _takes_type(meaning: Meaning) -> bool:
    """Otherwise `dtype=` converts the first argument."""
    parameters = inspect.signature(meaning.function).parameters
    return meaning.effect is Effect.view or "dtype" in parameters


def _like(value: Traced, real: Tensor, spelling: str, sizes: Sizes) -> Traced:
    if TYPES[value.dtype] is not real.dtype:
        value = stored_as(value, numpy_type(real.dtype))
    found = sizes_of(value.parts[0].node, value.axis, sizes), TYPES[value.dtype]
    if found != (real.shape, real.dtype) or not real.is_cpu:
        raise Refusal(
            f"{spelling} gives a {real.dtype}{list(real.shape)} tensor on {real.device}, which "
            f"cannot be compiled; keep all floats {value.batch.real}"
        )
    return value
