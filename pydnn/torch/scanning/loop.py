"""The plain loop: what a scan means, and what runs if its step cannot be compiled."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from pydnn.core.errors import InvalidArguments
from pydnn.torch.scanning.trees import filled, leaves, mapped

Step: TypeAlias = Callable[[Any, Any], tuple[Any, Any]]


def checked_pair(returned: object) -> tuple[Any, Any]:
    if isinstance(returned, tuple | list) and len(returned) == 2:
        return returned[0], returned[1]
    got = f"{len(returned)} values" if isinstance(returned, tuple) else type(returned).__name__
    raise InvalidArguments(f"step: expected it to return (state, outputs), got {got}")


def plain_loop(
    step: Step, state: Any, xs: Any, reverse: bool, lengths: Tensor | None
) -> tuple[Any, Any]:
    sequences = {path: x.unbind() for path, x in leaves(xs).items()}
    T = len(next(iter(sequences.values())))
    if T == 0:
        _, y = checked_pair(step(state, mapped(lambda _, x: x.new_zeros(x.shape[1:]), xs)))
        return state, mapped(lambda _, x: x[None][:0], y)
    collected = {}
    for t in range(T)[:: -1 if reverse else 1]:
        new, y = checked_pair(step(state, filled(xs, {p: x[t] for p, x in sequences.items()})))
        if lengths is not None:
            running, old = t < lengths, leaves(state)
            new = filled(new, {p: _where(running, x, old[p]) for p, x in leaves(new).items()})
            y = filled(y, {p: _where(running, x, x.new_zeros(())) for p, x in leaves(y).items()})
        state, collected[t] = new, leaves(y)
    return state, mapped(
        lambda p, _: torch.stack([torch.as_tensor(collected[t][p]) for t in range(T)]), y
    )


def _where(running: Tensor, new: Tensor, old: Tensor) -> Tensor:
    if len(running) not in new.shape:
        raise InvalidArguments(
            f"lengths: expected each state and output to have {len(running)} rows, "
            f"got one of shape {tuple(new.shape)}"
        )
    after = new.ndim - 1 - new.shape.index(len(running))
    return torch.where(running.to(new.device).reshape(-1, *[1] * after), new, old)
