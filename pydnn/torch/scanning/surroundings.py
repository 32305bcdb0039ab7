"""The tensors that a step closes over, or makes from such tensors alone.

Work on those is left to PyTorch, autograd included, and is done once for all steps. That is right
unless it draws random numbers or writes into a tensor that outlives the step.
"""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

import pydnn.graph as G
from pydnn.core.sizes import Dim, Size, symbol
from pydnn.frontends.tracing.refusal import Refusal
from pydnn.graph import Node
from pydnn.graph.node import name_of
from pydnn.scan.cell import TracedCell
from pydnn.torch.context import has_memory
from pydnn.torch.scanning.standins import numpy_type
from pydnn.torch.scanning.trees import leaves

DRAW = (
    "the step draws random numbers in a way that cannot be compiled; use torch.rand, torch.randn "
    "or their relatives, or draw them for all steps and pass them in xs"
)
WRITE = (
    "the step writes into a tensor that is not its own temporary; write a = a + b in place of "
    "a += b, and keep what changes in the state"
)
_IN_PLACE = "add sub mul div truediv floordiv mod pow and or xor"
_WRITERS = {"__setitem__", "__set__", "backward", *(f"__i{name}__" for name in _IN_PLACE.split())}
_NORMS = "batch_norm", "instance_norm"


def require_plain(tensor: Tensor, what: str) -> None:
    if (
        not (tensor.is_cpu and tensor.layout is torch.strided and has_memory(tensor))
        or tensor.is_nested
    ):
        raise Refusal(f"{what} is not a dense, plain tensor on the CPU")


@functools.lru_cache(4096)
def _is_writer(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    return name in _WRITERS or (name.endswith("_") and not name.endswith("__"))


def target_of(function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """The tensor that a call writes into, if any."""
    is_norm = getattr(function, "__name__", "") in _NORMS and options.get("training", True)
    if _is_writer(function) or options.get("inplace") or is_norm:
        return args[1:3] if is_norm else args[0] if args else None
    return options.get("out")


class Source(NamedTuple):
    """What a parameter's name says."""

    number: int
    """Of the closed-over tensor."""
    part: str
    """It is "real" or "imag" if that is complex."""
    axis: int | None
    """Of its rows."""

    @classmethod
    def of(cls, name: str) -> "Source":
        head, _, axis = name[1:].partition(".")
        number, _, part = head.partition("_")
        return cls(int(number), part, int(axis) if axis else None)


FreeLengths: TypeAlias = Mapping[int, Mapping[int, str]]
"""By the number of a closed-over tensor, and then by its axis: a symbol to trace with."""


def free_lengths(cell: TracedCell) -> FreeLengths:
    """Nothing, if other tensors have symbols too, or the cell has constants among its weights."""
    step, free = cell.step, dict[int, dict[int, str]]()
    for x in step.graph.inputs:
        own = enumerate(size for size in x.shape if size != G.ROWS)
        symbols = {axis: repr(size) for axis, size in own if isinstance(size, Size)}
        if name_of(x).startswith("w"):
            number, _, rows = Source.of(name_of(x))
            free[number] = {a + (rows is not None and a >= rows): n for a, n in symbols.items()}
        elif symbols or x in step.weights:
            return {}
    return free


@functools.lru_cache(4096)
def _weight(
    index: int, shape: G.Shape, dtype: torch.dtype, real: np.dtype[Any]
) -> tuple[Node, ...]:
    """Its parts. Flags travel as floats, which the engine for recurrences takes."""
    if 0 in shape:
        raise Refusal(f"a closed-over {dtype}{list(shape)} tensor has no elements; leave it out")
    if dtype.is_complex:
        return tuple(G.parameter(f"w{index}_{part}", shape, real) for part in ("real", "imag"))
    if dtype.is_floating_point:
        return (G.parameter(f"w{index}", shape, real),)
    kind = numpy_type(dtype)
    return (G.cast(G.parameter(f"w{index}", shape, real if kind == G.BOOL else kind), kind),)


def as_rows(node: Node, axis: int) -> Node:
    """For a closed-over tensor whose axis meets the rows. Its parameter's name says which."""
    if node.op == "cast":
        return G.cast(as_rows(node.inputs[0], axis), node.dtype)
    if node.op != "parameter":
        raise Refusal(
            "a value made of closed-over tensors meets the rows; compute it before the scan"
        )
    rest = (size for each, size in enumerate(node.shape) if each != axis)
    return G.parameter(f"{node.attrs['name']}.{axis}", (G.ROWS, *rest), node.dtype)


class Temporaries:
    """The tensors that a step has made for itself, and may write into."""

    def __init__(self) -> None:
        self.read: list[object] = []
        """What has met the step's own values. A later write would change that too."""
        self._calls: list[tuple[object, object]] = []

    def check(self, function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        if options.get("generator") is not None:
            raise Refusal(DRAW)
        for target in leaves(target_of(function, args, options)).values():
            if not self._is_made(target) or _sharing(target, self.read):
                raise Refusal(WRITE)

    def note(self, result: object, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        self._calls.append((result, (args, options)))

    def is_alone(self, tensor: object) -> bool:
        """Whether it is one of them, and has no views. It may then take the step's own values."""
        results = [result for result, _ in self._calls]
        return self._is_made(tensor) and all(x is tensor for x in _sharing(tensor, results))

    def _is_made(self, tensor: object) -> bool:
        if not (isinstance(tensor, Tensor) and has_memory(tensor)):
            return False
        return tensor.untyped_storage().resizable() and any(
            _sharing(tensor, result) and not _sharing(tensor, given)
            for result, given in self._calls
        )


def _sharing(tensor: Any, tree: object) -> list[Tensor]:
    """The tensors that have the same memory."""
    storage, others = tensor.untyped_storage(), leaves(tree).values()
    plain = (x for x in others if isinstance(x, Tensor) and has_memory(x))
    return [x for x in plain if x.untyped_storage() is storage]


class Surroundings:
    def __init__(self, real: np.dtype[Any], free: FreeLengths) -> None:
        self.lengths: dict[str, int] = {}
        """The values of the `free` symbols that have been met."""
        self._free = free
        self.tensors: list[Any] = []
        """Those that have met the step's own values."""
        self._real, self.temporaries = real, Temporaries()
        self.temporaries.read = self.tensors
        self._keys: dict[int, tuple[tuple[Node, ...], Hashable]] = {}
        self._random_state: Tensor | None = None

    def capture(self, tensor: Tensor) -> tuple[tuple[Node, ...], Hashable]:
        """The nodes of its parts, as weights, and its type."""
        if (key := self._keys.get(id(tensor))) is None:
            require_plain(tensor, "a tensor that the step uses")
            shape, dtype = self._free_shape(tensor) if self._free else tensor.shape, tensor.dtype
            key = _weight(len(self.tensors), shape, dtype, self._real), dtype
            self._keys[id(tensor)] = key
            self.tensors.append(tensor)
        return key

    def _free_shape(self, tensor: Tensor) -> G.Shape:
        shape: list[Dim] = [*tensor.shape]
        for axis, name in self._free.get(len(self.tensors), {}).items():
            if not 1 < self.lengths.setdefault(name, tensor.shape[axis]) == shape[axis]:
                raise Refusal("a length that was free is 1, or differs from its twin")
            shape[axis] = symbol(name)
        return tuple(shape)

    def lifted(self, number: float, dtype: torch.dtype) -> Tensor:
        """A number as a weight, whose node tells `is_number` what it was."""
        (node,), _ = self.capture(tensor := torch.tensor(number, dtype=dtype))
        self._keys[id(tensor)] = (G.detach(node),), dtype
        return tensor

    def tensor_for(self, source: Source, dtype: torch.dtype) -> Tensor:
        tensor: Tensor = self.tensors[source.number]
        tensor = getattr(tensor, source.part) if source.part else tensor
        tensor = tensor if tensor.dtype is dtype else tensor.to(dtype)
        return tensor.movedim(source.axis, 0) if source.axis else tensor

    def compute(self, function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if function.__class__.__name__ == "method-wrapper" and not _is_writer(function):
            return function(*args)  # an attribute
        self.temporaries.check(function, args, options)
        if self._random_state is None:
            self._random_state = torch.get_rng_state()
        result = function(*args, **options)
        if not torch.equal(self._random_state, torch.get_rng_state()):
            raise Refusal(DRAW)
        self.temporaries.note(result, args, options)
        return result
