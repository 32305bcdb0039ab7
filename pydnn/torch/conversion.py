"""Moving an existing model to the modules of this package."""

import warnings
from typing import TypeVar

from torch import nn
from torch.nn.utils import parametrize

from pydnn.core.errors import InvalidArguments
from pydnn.torch.modules import GRU, LSTM, RNN

Model = TypeVar("Model", bound=nn.Module)

_REPLACEMENTS: dict[type, type] = {nn.GRU: GRU, nn.LSTM: LSTM, nn.RNN: RNN}


def convert(model: Model) -> Model:
    """Make each `torch.nn` GRU, LSTM and RNN in `model` one of ours, in place, and return it.

    Only a layer's class changes. Its parameters, hooks and mode stay, so an optimizer made earlier
    still works. A subclass may compute something else: it is left alone, with a warning.
    """
    if not isinstance(model, nn.Module):
        raise InvalidArguments(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    for name, module in model.named_modules():
        if not isinstance(module, nn.GRU | nn.LSTM | nn.RNN) or isinstance(
            module, GRU | LSTM | RNN
        ):
            continue
        current: type = type(module)
        # PyTorch keeps parametrizations as properties of a subclass that it makes for them.
        is_parametrized = parametrize.is_parametrized(module)
        ours = _REPLACEMENTS.get(current.__bases__[0] if is_parametrized else current)
        if ours is None:
            warnings.warn(
                f"{name or 'model'}: not converted, since {current.__name__} is a subclass; "
                f"derive it from pydnn.torch's class instead of torch.nn's",
                stacklevel=2,
            )
        elif is_parametrized:
            module.__class__ = type(current.__name__, (ours,), dict(vars(current)))
        else:
            module.__class__ = ours
    return model
