"""The tape of a watched step: what tells whether two steps did the same, and what a replay cannot
show."""

import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from pydnn.frontends.tracing.refusal import Refusal, current_place
from pydnn.torch.context import has_memory
from pydnn.torch.scanning.composites import DRAWING, SHARED, traced_through
from pydnn.torch.scanning.draws import Noise, random_draw
from pydnn.torch.scanning.overriding import apply
from pydnn.torch.scanning.recorder import AUTOCAST
from pydnn.torch.scanning.surroundings import DRAW, Temporaries, target_of
from pydnn.torch.scanning.tape import Step, Tape, TapeSlot, TorchCall
from pydnn.torch.scanning.trees import leaves


class CheckedTape(Tape):
    def __init__(self, noise: Noise, time: int) -> None:
        super().__init__()
        self.refusal: Refusal | None = None
        """The first."""
        self.places: list[str | None] = []
        """The user's line for each call."""
        self.choices: tuple[bool, ...] = ()
        """Where it has branched on its values, which way."""
        self._noise, self._time, self.drawn = noise, time, 0
        self._temporaries, self._copies = Temporaries(), dict[TapeSlot, Tensor]()
        self._inner_keys: dict[int, Hashable] = {}
        self._adopted: list[TapeSlot] = []

    def record(self, step: Step, state: Any, x: Any) -> None:
        super().record(step, state, x)
        self._keys = [(call.key, self._inner_keys.get(n)) for n, call in enumerate(self.calls)]
        self._forks = [n for n, call in enumerate(self.calls) if _is_branch(call)]

    def release(self) -> None:
        """A tensor that the step has kept must have the gradient of what was written into it."""
        handles = {slot: weakref.ref(self._aliases[slot]) for slot in self._adopted}
        self._temporaries = Temporaries()
        super().release()
        for slot, handle in handles.items():
            if (kept := handle()) is not None and self.tensors[slot.index].requires_grad:
                kept.data = kept.detach().clone()
                kept.copy_(self.tensors[slot.index])

    def behind(self, x: Any) -> Any:
        """The tensor for an alias that the step has kept."""
        return self.tensors[self.kept[id(x)].index] if id(x) in self.kept else x

    def note(self, refusal: Refusal) -> None:
        self.refusal = self.refusal or Refusal(refusal.cause, current_place())

    def met(self, slot: TapeSlot) -> None:
        super().met(slot)
        tensor = self.tensors[slot.index]
        if _is_dense(tensor) and not tensor.untyped_storage().resizable():
            self._copies[slot] = tensor.detach().clone()  # NumPy may write it unseen

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        is_varying = any(map(self._is_alias, leaves((args, options)).values()))
        if (composite := (SHARED if is_varying else DRAWING).get(func)) and not self.refusal:
            result = traced_through(self, composite, args, options)
            if result is not NotImplemented:
                return result
        target = target_of(func, args, options) if is_varying else None
        if target is not None and not self._is_alias(target) and self._temporaries.is_alone(target):
            self._adopt(target)
        return self.call(func, args, options, func is random_draw)

    def compute(self, function: Any, args: Any, options: Any, is_varying: bool) -> Any:
        try:
            if is_varying:
                self._temporaries.read += leaves((args, options)).values()
                if torch.is_autocast_enabled("cpu"):
                    raise Refusal(AUTOCAST)
            elif not self.refusal:
                self._temporaries.check(function, args, options)
        except Refusal as refusal:
            self.note(refusal)
        if function is random_draw:
            result = self._noise.sequence(self.drawn, args[0])[self._time].clone()
            self.drawn += 1
        else:
            is_opaque = (function is apply or not is_varying) and not self.refusal
            state = torch.get_rng_state() if is_opaque else None
            result = self._applied(*args) if function is apply else function(*args, **options)
            if state is not None and not torch.equal(state, torch.get_rng_state()):
                self.note(Refusal(DRAW))
        if not is_varying:
            self._temporaries.note(result, args, options)
        elif function is Tensor.__bool__:
            self.choices += (bool(result),)
        self.places.append(current_place())
        return result

    def repeats(self, first: "CheckedTape") -> bool:
        if (self._keys, repr(self.returned)) != (first._keys, repr(first.returned)):
            return False
        return all(map(_is_same, first._closed_over_values(), self._closed_over_values()))

    def forks_from(self, other: "CheckedTape") -> bool:
        """Whether both do the same until the data parts them."""
        pairs = zip(self._forks, self.choices, other.choices, strict=False)
        end = next((place + 1 for place, own, others in pairs if own != others), None)
        return self._keys[:end] == other._keys[:end]

    def departure(self, first: "CheckedTape") -> str | None:
        """The place of the first call that differs."""
        calls = zip(self._keys, first._keys, self.places, strict=False)
        return next((place for key, other, place in calls if key != other), None)

    def origin(self, slot: TapeSlot) -> str | None:
        made = zip(self.calls, self.places, strict=True)
        return next((place for call, place in made if slot in call.results), None)

    def _is_alias(self, x: object) -> bool:
        return self._slots.get(id(x)) in self._aliases

    def _adopt(self, tensor: Tensor) -> None:
        """A tensor of the step's own is about to take varying values. It becomes the alias of a
        copy, and a replay finds its old elements in another."""
        old, working = self._slots[id(tensor)], tensor.clone()
        self.tensors[old.index], tensor.data = tensor.clone(), working.detach()
        self._aliases[new := self._add(working, tensor)] = tensor
        self._adopted.append(new)
        self.calls.append(TorchCall(Tensor.clone, ((old,), {}), (new,), True, True))
        self.places.append(current_place())

    def _applied(self, function: Any, *args: Any) -> Any:
        """An `autograd.Function` is one call, whose own calls must repeat as well."""
        with (inner := Tape()):
            result = apply.__wrapped__(function, *args)  # type: ignore[attr-defined]
        self._inner_keys[len(self.calls)] = tuple(call.key for call in inner.calls)
        met = (inner.tensors[slot.index] for slot in inner.closed_over)
        for tensor in (x for x in met if not any(x is each for each in args)):
            if self._is_alias(tensor):
                self.note(Refusal("an autograd.Function must get the step's values as arguments"))
            self._slot(None, tensor)
        return result

    def _closed_over_values(self) -> list[tuple[Tensor, Tensor]]:
        tensors = ((slot, self.tensors[slot.index]) for slot in self.closed_over)
        return [(tensor, self._copies.get(slot, tensor)) for slot, tensor in tensors]


def _is_branch(call: TorchCall) -> bool:
    return call.is_varying and call.function is Tensor.__bool__


def _is_dense(tensor: Tensor) -> bool:
    return has_memory(tensor) and tensor.layout is torch.strided and not tensor.is_nested


def _is_same(first: tuple[Tensor, Tensor], later: tuple[Tensor, Tensor]) -> bool:
    """For closed-over tensors, each with the value that it had when a step used it."""
    (a, a_then), (b, b_then) = first, later
    if a_then is b_then:
        return True
    if a is not b and (a.requires_grad or b.requires_grad):
        return False
    is_alike = _is_dense(b) and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
    return is_alike and torch.allclose(a_then, b_then, 0, 0, equal_nan=True)
