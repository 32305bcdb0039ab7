"""One step on real tensors, and a record of the calls that it makes."""

import re
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pydnn.core.errors import InvalidArguments
from pydnn.torch.scanning.handouts import Handouts
from pydnn.torch.scanning.overriding import FunctionsAsCalls
from pydnn.torch.scanning.trees import filled, leaves, mapped

Step: TypeAlias = Callable[[Any, Any], tuple[Any, Any]]

_OF_THE_FORM = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "names"),
    *("dtype", "is_floating_point", "is_complex", "element_size", "result_type", "requires_grad"),
    *("device", "get_device", "layout", "is_contiguous", "__repr__", "__format__"),
    *("is_cpu", "is_cuda", "is_mps", "is_meta", "is_nested", "is_sparse", "is_quantized"),
    *("new_zeros", "new_ones", "new_full", "new_empty", "new_tensor"),
}
_OF_THE_SHAPE = {"squeeze_", "unsqueeze_", "transpose_", "swapaxes_", "swapdims_", "t_"}
_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "matmul": "@", "and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>",
    "getitem": "indexing", "setitem": "assignment by index",
}  # fmt: skip


def checked_pair(returned: object) -> tuple[Any, Any]:
    if isinstance(returned, (tuple, list)) and len(returned) == 2:
        return returned[0], returned[1]
    got = f"{len(returned)} values" if isinstance(returned, tuple) else type(returned).__name__
    raise InvalidArguments(f"step: expected it to return (state, outputs), got {got}")


def name_of_call(function: Any) -> str:
    """Of a function, a method or an attribute."""
    name: str = getattr(function, "__name__", repr(function))
    return function.__self__.__name__ if name in ("__get__", "__set__") else name


def spelling_of(function: Any) -> str:
    """The same, as users write it."""
    name = name_of_call(function)
    if found := re.fullmatch(f"__[ri]?({'|'.join(_OPERATORS)})__", name):
        return _OPERATORS[found[1]]
    return re.sub("^(linalg|special|fft)_", r"\1.", name)


def reads_only_forms(function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> bool:
    """Whether it reads no element of its first tensor, but its shape, type or device."""
    name = name_of_call(function)
    if name.startswith("new_") and any(map(_is_tensor, leaves((args[1:], options)).values())):
        return False
    return name in _OF_THE_FORM or (name == "type" and len(args) + len(options) == 1)


@dataclass(frozen=True, slots=True)
class TapeSlot:
    """The number of a tensor on a tape."""

    index: int


class TorchCall(NamedTuple):
    function: Any
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    """With slots for tensors."""
    results: tuple[TapeSlot, ...]
    has_gradients: bool
    is_varying: bool
    """Whether it reads what depends on the state or the input."""

    def __call__(self, tensors: list[Any]) -> None:
        """Make the call again, on the tensors of another run."""
        args, options = with_tensors(self.arguments, tensors)
        found = [x for x in leaves(self.function(*args, **options)).values() if _is_tensor(x)]
        for slot, tensor in zip(self.results, found, strict=True):
            tensors[slot.index] = tensor

    @property
    def key(self) -> Hashable:
        """Equal for calls that do the same."""
        exact = mapped(lambda _, x: x.tobytes() if type(x) is np.ndarray else x, self.arguments)
        return self.function, repr(exact), self.has_gradients


def with_tensors(tree: Any, tensors: Sequence[Any]) -> Any:
    return mapped(lambda _, x: tensors[x.index] if type(x) is TapeSlot else x, tree)


def _is_tensor(x: object) -> bool:
    return isinstance(x, Tensor)


class Tape(TorchFunctionMode):
    """The step is handed *aliases* of its varying tensors, and the calls are made on the tensors
    themselves. Autograd then holds no alias, so one that outlives the step was kept by the step."""

    def __init__(self) -> None:
        self.calls: list[TorchCall] = []
        self.tensors: list[Tensor] = []
        """By slot."""
        self.closed_over: list[TapeSlot] = []
        self.given: tuple[Any, Any] = None, None
        self.returned: tuple[Any, Any] = None, None
        """These two are nests of slots."""
        self.kept: dict[int, TapeSlot] = {}
        """The varying tensors that have outlived the step, by the ids of their aliases."""
        self._slots: dict[int, TapeSlot] = {}
        self._aliases: dict[TapeSlot, Tensor] = {}

    def record(self, step: Step, state: Any, x: Any) -> None:
        # Slots must not depend on the order in which a step has filled a dict.
        given = sorted(leaves((state, x)).items(), key=lambda pair: repr(pair[0]))
        aliases = filled((state, x), {p: self._alias(y) if _is_tensor(y) else y for p, y in given})
        self.given, handouts = mapped(self._slot, aliases), Handouts()
        with self, FunctionsAsCalls():
            returned = step(*aliases)
        self.returned = mapped(self._slot, checked_pair(returned))
        handouts += map(weakref.ref, self._aliases.values())
        del aliases, returned
        self.release()
        self.kept = {id(alias): self._slots[id(alias)] for alias in handouts.survivors()}

    def release(self) -> None:
        """Drop all references to aliases."""
        self._aliases.clear()

    @property
    def results(self) -> tuple[Any, Any]:
        """The next state, and the outputs."""
        return with_tensors(self.returned, self.tensors)

    def compute(self, function: Any, args: Any, options: Any, is_varying: bool) -> Any:
        return function(*args, **options)

    def met(self, slot: TapeSlot) -> None:
        """The step uses a closed-over tensor for the first time."""
        self.closed_over.append(slot)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(func, args, kwargs or {})

    def call(self, func: Any, args: Any, options: Any, is_varying: bool = False) -> Any:
        arguments = mapped(self._slot, (args, options))
        slots = [x for x in leaves(arguments).values() if type(x) is TapeSlot]
        if any(x in self._aliases for x in slots):
            is_varying = not reads_only_forms(func, args, options)
        real_args, real_options = with_tensors(arguments, self.tensors)
        result = self.compute(func, real_args, real_options, is_varying)
        if is_varying and name_of_call(func) in _OF_THE_SHAPE and slots[0] in self._aliases:
            func(*args, **options)  # the alias has a shape of its own

        def handed(_: object, x: Any) -> Any:
            if not _is_tensor(x):
                return x
            for slot in slots:
                if x is self.tensors[slot.index] or x is self._aliases.get(slot):
                    return self._aliases.get(slot, x)
            if is_varying:
                return self._alias(x)
            if id(x) not in self._slots:
                self._add(x, x)
            return x

        if any(map(_is_tensor, leaves(result).values())):
            result = mapped(handed, result)
        results = tuple(self._slots[id(x)] for x in leaves(result).values() if _is_tensor(x))
        self.calls.append(TorchCall(func, arguments, results, torch.is_grad_enabled(), is_varying))
        return result

    def _slot(self, _: object, x: Any) -> Any:
        if not _is_tensor(x):
            return x.copy() if type(x) is np.ndarray else x
        if id(x) not in self._slots:
            self.met(self._add(x, x))
        return self._slots[id(x)]

    def _add(self, tensor: Tensor, handle: Tensor) -> TapeSlot:
        slot = self._slots[id(handle)] = TapeSlot(len(self.tensors))
        self.tensors.append(tensor)
        return slot

    def _alias(self, tensor: Tensor) -> Tensor:
        has_views = tensor.layout is torch.strided and not tensor.is_nested
        with torch.enable_grad():
            alias = tensor.view_as(tensor) if has_views else tensor
        self._aliases[self._add(tensor, alias)] = alias
        return alias
