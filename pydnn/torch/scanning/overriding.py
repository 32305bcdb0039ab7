"""Calls that PyTorch does not show to a function mode, made visible to it."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function

_BASE: Any = torch.autograd.Function.__base__
_lock, _users = threading.Lock(), list[object]()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def overridable(function: Callable[..., Any]) -> Callable[..., Any]:
    """A mode takes it for one of PyTorch's own functions."""

    @functools.wraps(function)
    def dispatched(*args: Any) -> Any:
        if has_torch_function(args):
            return handle_torch_function(dispatched, args, *args)
        return function(*args)

    return dispatched


@overridable
def apply(function: Any, *args: Any) -> Any:
    """What an `autograd.Function` does when it is applied."""
    return super(_BASE, function).apply(*args)


_APPLY: Any = classmethod(apply)


class FunctionsAsCalls:
    """Within it, each `autograd.Function` goes through `apply`. That changes nothing for other
    threads. Programs keep `Spike.apply` in variables, so it steps in where that calls its base."""

    def __enter__(self) -> None:
        with _lock:
            _users.append(self)
            if len(_users) == 1:
                _BASE.apply = _APPLY

    def __exit__(self, *_: object) -> None:
        with _lock:
            _users.pop()
            if not _users:
                del _BASE.apply
