"""Moving an existing model to the modules of this package, and back."""

import warnings
from collections.abc import Mapping
from typing import TypeVar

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
    still works. A subclass may compute something else: it is left alone, with a warning.
    """
    layers = _instances(model, tuple(_OURS))
    if not layers:
        warnings.warn(
            f"nothing to convert: {type(model).__name__} holds no GRU, LSTM, RNN, GRUCell, "
            "LSTMCell or RNNCell of torch.nn. For a cell of your own, see pydnn.torch.scan",
            stacklevel=2,
        )
    for name, module in layers.items():
        if not isinstance(module, tuple(_THEIRS)) and not _change_class(module, _OURS):
            warnings.warn(
                f"{name}: not converted, since {type(module).__name__} is a subclass; "
                f"derive it from pydnn.torch's class instead of torch.nn's",
                stacklevel=2,
            )
    return model


def revert(model: Model) -> Model:
    """Undo `convert`, in place, for tools that match on a layer's exact class. Returns `model`.

    `AUGRU` has no counterpart, and stays. So does a subclass of one of ours, with a warning.
    """
    for name, module in _instances(model, tuple(_THEIRS)).items():
        if not _change_class(module, _THEIRS):
            warnings.warn(
                f"{name}: not reverted, since {type(module).__name__} is a subclass", stacklevel=2
            )
    return model


def _instances(model: nn.Module, classes: tuple[type, ...]) -> dict[str, nn.Module]:
    if not isinstance(model, nn.Module):
        raise InvalidArguments(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    modules: dict[str, nn.Module] = dict(model.named_modules())
    return {name or "model": m for name, m in modules.items() if issubclass(type(m), classes)}


def _change_class(module: nn.Module, replacements: Mapping[type, type]) -> bool:
    current: type = type(module)
    # PyTorch keeps parametrizations as properties of a subclass that it makes for them.
    is_parametrized = parametrize.is_parametrized(module)
    if (new := replacements.get(current.__bases__[0] if is_parametrized else current)) is None:
        return False
    module.__class__ = (
        type(current.__name__, (new,), dict(vars(current))) if is_parametrized else new
    )
    return True
