"""Random draws. Each is made for all steps at once, and becomes one more input of the step."""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pydnn.torch.scanning.overriding import overridable

_FILLERS = "uniform_ normal_ exponential_ cauchy_ log_normal_ geometric_ random_"


class Draw(NamedTuple):
    """What one step draws, at one place."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    filler: str
    """The method that fills a tensor."""
    arguments: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]
    generator: torch.Generator | None

    def made(self, leading: tuple[int, ...], generator: torch.Generator | None) -> Tensor:
        fill = getattr(
            torch.empty(leading + self.shape, dtype=self.dtype, device="cpu"), self.filler
        )
        return fill(*self.arguments, **dict(self.options), generator=generator)


class Noise(NamedTuple):
    """The draws of one call of `scan`, of which these steps are left.

    A call takes one seed from each generator that it uses. A draw depends only on that and on its
    own place, so it is the same whether steps are watched or compiled, and whichever comes first.
    """

    steps: int
    times: slice
    seeds: dict[torch.Generator | None, int]
    made: dict[tuple[int, Draw], Tensor]

    @classmethod
    def of(cls, steps: int) -> "Noise":
        return cls(steps, slice(0, steps), {}, {})

    def without_first(self, reverse: bool) -> "Noise":
        start, stop = self.times.start, self.times.stop
        return self._replace(times=slice(start, stop - 1) if reverse else slice(start + 1, stop))

    def sequence(self, index: int, draw: Draw) -> Tensor:
        """For a step's draw of this number."""
        if (index, draw) not in self.made:
            if (source := draw.generator) not in self.seeds:
                self.seeds[source] = int(torch.randint(2**32, (), generator=source, device="cpu"))
            seed = zlib.crc32(repr((self.seeds[source], index, draw[:-1])).encode())
            own = torch.Generator().manual_seed(seed)
            self.made[index, draw] = draw.made((self.steps,), own)
        return self.made[index, draw][self.times]


@overridable
def random_draw(draw: Draw, like: Tensor | None) -> Tensor:
    """`like` has the same shape, and may show where the rows are."""
    return draw.made((), draw.generator)


def _like(like: Tensor, filler: str, *args: Any, generator: Any = None, **options: Any) -> Tensor:
    dtype = options.pop("dtype", None) or like.dtype
    draw = Draw((*like.shape,), dtype, filler, args, (*options.items(),), generator)
    if dtype.is_complex or not like.is_cpu:
        raise NotImplementedError
    return random_draw(draw, like)


def _factory(filler: str, is_alike: bool) -> Callable[..., Tensor]:
    def draw(*args: Any, dtype: Any = None, generator: Any = None, **options: Any) -> Tensor:
        if options.get("requires_grad") or options.get("out") is not None:
            raise NotImplementedError
        like = args[0] if is_alike else torch.empty(*args, dtype=dtype, **options)
        return _like(like, filler, dtype=dtype, generator=generator)

    return draw


def _randint(*args: Any, dtype: Any = None, generator: Any = None, **options: Any) -> Tensor:
    *bounds, size = *args, *(options.pop(n) for n in ("low", "high", "size") if n in options)
    like = torch.empty(size, dtype=dtype or torch.int64, **options)
    return _like(like, "random_", *bounds, generator=generator)


def _filling(filler: str) -> Callable[..., Tensor]:
    return lambda x, *args, **options: x.copy_(_like(x, filler, *args, **options))


def _bernoulli(input: Tensor, p: Any = None, *, generator: Any = None) -> Tensor:
    """As in PyTorch, the gradient is zeros."""
    chance, dtype = (input, None) if p is None else (p, torch.get_default_dtype())
    outcome = (chance - _like(input, "uniform_", dtype=dtype, generator=generator)).ceil().abs()
    return outcome.to(input.dtype)


def _normal(mean: Any = 0.0, std: Any = 1.0, size: Any = None, **options: Any) -> Tensor:
    """As in PyTorch, the gradients are zeros."""
    if size is not None:
        return mean + std * _factory("normal_", False)(size, **options)
    y = mean + std * _factory("normal_", True)(mean + std, **options)
    return y.detach() + 0 * y.sign()


def _multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Any = None
) -> Tensor:
    """The first of some clocks to ring, whose rates are the weights."""
    if num_samples != 1:
        raise NotImplementedError
    waits = _like(input, "exponential_", generator=generator)
    return (input.detach() / waits).argmax(-1, keepdim=True)


def _has_channels(x: Tensor, shared_axes: int) -> bool:
    return not shared_axes or x.dim() == shared_axes + 2


def _dropping(shared_axes: int) -> Callable[..., Tensor]:
    """One draw serves a whole channel, if so many of the last axes share it."""

    def dropout(
        input: Tensor,
        p: float = 0.5,
        training: bool = True,
        inplace: bool = False,
        train: bool = True,
    ) -> Tensor:
        if not (0 <= p <= 1 and input.is_floating_point() and _has_channels(input, shared_axes)):
            raise NotImplementedError
        if p == 0 or not (training and train):
            return input
        like = input
        for axis in range(-shared_axes, 0):
            like = like.narrow(axis, 0, 1)
        factors = (_like(like, "uniform_") >= p).to(input.dtype) * (1 / (1 - p) if p < 1 else 0)
        return input.mul_(factors) if inplace else input * factors

    return dropout


DRAWS: dict[object, Callable[..., Tensor]] = {
    torch.rand: _factory("uniform_", False),
    torch.randn: _factory("normal_", False),
    torch.rand_like: _factory("uniform_", True),
    torch.randn_like: _factory("normal_", True),
    torch.randint: _randint,
    **{getattr(Tensor, name): _filling(name) for name in _FILLERS.split()},
    **dict.fromkeys([torch.bernoulli, Tensor.bernoulli], _bernoulli),
    Tensor.bernoulli_: lambda x, p=0.5, **options: x.copy_(_bernoulli(x, p, **options)),
    torch.normal: _normal,
    **dict.fromkeys([torch.multinomial, Tensor.multinomial], _multinomial),
    **dict.fromkeys([F.dropout, torch.dropout], _dropping(0)),
    F.dropout1d: _dropping(1),
    F.dropout2d: _dropping(2),
}
"""In terms of `random_draw`. Each raises `NotImplementedError` for a form that it does not know."""
