"""Moving an existing model to the modules of this package, and back."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from pydnn.core.errors import InvalidArguments
from pydnn.torch.cells import GRUCell, LSTMCell, RNNCell
from pydnn.torch.modules import GRU, LSTM, RNN

Model = TypeVar("Model", bound=nn.Module)

_OURS: dict[type, type] = {
    nn.GRU: GRU,
    nn.LSTM: LSTM,
    nn.RNN: RNN,
    nn.GRUCell: GRUCell,
    nn.LSTMCell: LSTMCell,
    nn.RNNCell: RNNCell,
}
_THEIRS = {ours: theirs for theirs, ours in _OURS.items()}


def convert(model: Model) -> Model:
    """Make each `torch.nn` GRU, LSTM, RNN and cell in `model` one of ours, in place, and return it.

    Only a layer's class changes. Its parameters, hooks and mode stay, so an optimizer made earlier
    still works. A subclass keeps its own code, and its parent's `forward` becomes ours. One that
    never calls that is left alone, with a warning.
    """
    layers = _instances(model, tuple(_OURS))
    if not layers:
        warnings.warn(
            f"nothing to convert: {type(model).__name__} holds no GRU, LSTM, RNN, GRUCell, "
            "LSTMCell or RNNCell of torch.nn. For a cell of your own, see pydnn.torch.scan",
            stacklevel=2,
        )
    for name, module in layers.items():
        if not isinstance(module, tuple(_THEIRS)) and not _change_class(module, _converted):
            warnings.warn(
                f"{name}: not converted, since the forward of {type(module).__name__} does not "
                "call super().forward",
                stacklevel=2,
            )
    return model


def revert(model: Model) -> Model:
    """Undo `convert`, in place, for tools that match on a layer's exact class. Returns `model`.

    `AUGRU` has no counterpart, and stays. So does a subclass of one of ours, with a warning.
    """
    for name, module in _instances(model, tuple(_THEIRS)).items():
        if not _change_class(module, _reverted):
            warnings.warn(
                f"{name}: not reverted, since {type(module).__name__} is a subclass", stacklevel=2
            )
    return model


def _instances(model: nn.Module, classes: tuple[type, ...]) -> dict[str, nn.Module]:
    if not isinstance(model, nn.Module):
        raise InvalidArguments(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    modules: dict[str, nn.Module] = dict(model.named_modules())
    return {name or "model": m for name, m in modules.items() if issubclass(type(m), classes)}


def _change_class(module: nn.Module, change: Callable[[type], type | None]) -> bool:
    current: type = type(module)
    # PyTorch keeps parametrizations as properties of a subclass that it makes for them.
    is_parametrized = parametrize.is_parametrized(module)
    if (new := change(current.__bases__[0] if is_parametrized else current)) is None:
        return False
    module.__class__ = (
        type(current.__name__, (new,), dict(vars(current))) if is_parametrized else new
    )
    return True


@functools.cache
def _converted(original: type) -> type | None:
    """Our class comes between a subclass and its parent, where `super().forward` finds it."""
    if original in _OURS:
        return _OURS[original]
    theirs = next(base for base in original.__mro__ if base in _OURS)
    below = original.__mro__[: original.__mro__.index(theirs)]
    forwards = [inspect.unwrap(vars(base)["forward"]) for base in below if "forward" in vars(base)]
    if not all("__class__" in each.__code__.co_freevars for each in forwards):
        return None

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        """A pickle cannot find this class by its name."""
        return new_converted, (original,), self.__getstate__()  # type: ignore[no-untyped-call]

    members = {"__reduce_ex__": reduce, "__module__": original.__module__, "_original": original}
    return type(original.__name__, (original, _OURS[theirs]), members)


def _reverted(converted: type) -> type | None:
    return _THEIRS.get(converted) or vars(converted).get("_original")


def new_converted(original: type) -> object:
    """Pickles of converted subclasses name this function."""
    return object.__new__(_converted(original) or original)
