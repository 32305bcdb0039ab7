"""Which of PyTorch's functions a step may call on its own values, and what each means."""

import enum
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pydnn.frontends.tracing import indexing, values
from pydnn.torch.scanning.layers import LAYERS
from pydnn.torch.scanning.moves import COPIES, VIEWS
from pydnn.torch.scanning.spellings import ARITHMETIC, COMPUTING, Table


class Effect(enum.Enum):
    """On the memory of the first argument."""

    none = enum.auto()
    view = enum.auto()
    same = enum.auto()
    """The result is that very tensor."""
    write = enum.auto()
    rebind = enum.auto()
    """That tensor becomes a view of what it was, as by `squeeze_`."""


_IN_PLACE = {Effect.none: Effect.write, Effect.view: Effect.rebind}


class Meaning(NamedTuple):
    function: Callable[..., Any]
    effect: Effect
    takes_scalars: bool
    """Whether a scalar tensor may stand for a number."""


def _spellings(name: str) -> Iterator[object]:
    if name == "linalg.norm":
        yield torch.linalg.norm
        return
    for owner in (torch, Tensor, F, torch.special, torch.linalg)[: 4 if name == "norm" else 5]:
        if callable(found := getattr(owner, name, None)):
            yield found
        elif owner is Tensor and found is not None:
            yield found.__get__


def _entries(table: Table, effect: Effect) -> Iterator[tuple[object, Meaning]]:
    for names, function in table.items():
        meaning = Meaning(function, effect, names in ARITHMETIC)
        for name in names.split():
            yield from ((each, meaning) for each in _spellings(name))
            writing = meaning._replace(effect=_IN_PLACE[effect])
            yield from ((each, writing) for each in _spellings(f"{name}_"))


MEANINGS: dict[object, Meaning] = {
    **dict(_entries(COMPUTING | COPIES | LAYERS, Effect.none)),
    **dict(_entries(VIEWS, Effect.view)),
    Tensor.__setitem__: Meaning(indexing.assigned, Effect.write, False),
    Tensor.where: Meaning(
        lambda x, condition, other: values.where(condition, x, other), Effect.none, True
    ),
}
MEANINGS |= {
    getattr(Tensor, f"__i{name}__"): MEANINGS[getattr(Tensor, f"__{name}__")]._replace(
        effect=Effect.write
    )
    for name in ("pow", "mod", "floordiv", "and", "or", "xor")
}
