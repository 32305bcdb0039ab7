"""The stand-in for a tensor. It has no data, and tells its recorder what is done to it."""

import functools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pydnn.core.sizes import substitute
from pydnn.frontends.tracing.aliasing import Holder
from pydnn.frontends.tracing.refusal import Refusal
from pydnn.graph import ROWS, Node
from pydnn.torch.scanning.handouts import Handouts

Sizes: TypeAlias = tuple[tuple[str, int], ...]
"""The values of "rows", and of any other symbols."""

LEFT_OVER = "this tensor is left over from tracing a step; put it in the state or the outputs"

# Code that PyTorch does not let us see, such as TorchScript, then fails or gives a meta tensor.
_NOTHING = torch.empty((), device="meta")
TYPES = {
    np.dtype(name): getattr(torch, name)
    for name in ("float32", "float64", "complex64", "complex128", "bool", "int32", "int64")
}
_CPU = torch.device("cpu")


def numpy_type(dtype: torch.dtype) -> np.dtype[Any]:
    if dtype not in TYPES.values():
        raise Refusal(f"{dtype} values cannot be compiled; use float32, bool, int32 or int64")
    return np.dtype(str(dtype).removeprefix("torch."))


class Listener(Protocol):
    needs_gradients: bool
    stand_ins: Handouts

    @property
    def sizes(self) -> Sizes: ...

    def record(self, function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any: ...


def _shortcut(function: Callable[..., Any]) -> Any:
    """Arithmetic is most of a step, and PyTorch's dispatch would double its cost."""

    def method(self: "StandIn", other: object) -> Any:
        if type(other) in (StandIn, float, int):
            return self.recorder.record(function, (self, other), {})
        return function(self, other)

    return method


def _reflected(function: Callable[..., Any]) -> Any:
    """Python asks a subclass first. The operands must stay in the order that a tape shows."""
    swapped = _shortcut(function)
    return lambda self, other: (
        function(other, self) if isinstance(other, Tensor) else swapped(self, other)
    )


@functools.lru_cache(1024)
def sizes_of(node: Node, axis: int | None, sizes: Sizes) -> torch.Size:
    own = [size for size in node.shape if size != ROWS]
    shape = own if axis is None else [*own[:axis], ROWS, *own[axis:]]
    return torch.Size([int(substitute(size, dict(sizes))) for size in shape])


class StandIn(Tensor):
    __slots__ = ("recorder", "variable")

    recorder: Listener
    variable: Holder

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        """While a step is traced, its recorder comes first."""
        raise Refusal(LEFT_OVER)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"<traced {self.dtype}{list(self.shape)}>"

    def __format__(self, _: str) -> str:
        return repr(self)

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        value = self.variable.value
        return sizes_of(value.parts[0].node, value.axis, self.recorder.sizes)

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return TYPES[self.variable.value.dtype]

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    def is_floating_point(self) -> bool:
        return self.variable.value.dtype.kind == "f"

    @property
    def requires_grad(self) -> bool:  # type: ignore[override]
        """It may do so at some step."""
        return self.recorder.needs_gradients and self.variable.value.dtype.kind in "fc"

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.unbind())

    ndim = property(dim)
    device, layout = _CPU, torch.strided
    is_cpu, is_cuda, is_meta, is_nested, is_sparse = True, False, False, False, False
    __add__, __radd__ = _shortcut(Tensor.add), _reflected(Tensor.add)
    __mul__, __rmul__ = _shortcut(Tensor.mul), _reflected(Tensor.mul)
    __sub__, __rsub__ = _shortcut(Tensor.sub), _shortcut(Tensor.__rsub__)
    __truediv__ = _shortcut(Tensor.div)


def stand_in(recorder: Listener, variable: Holder) -> StandIn:
    made: StandIn = Tensor._make_subclass(StandIn, _NOTHING)
    made.recorder, made.variable = recorder, variable
    recorder.stand_ins.append(weakref.ref(made))
    return made
