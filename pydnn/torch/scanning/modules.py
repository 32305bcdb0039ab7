"""The modules that a step calls: their hooks, and what they held before it ran."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules import module as torch_module

from pydnn.frontends.tracing.refusal import Refusal

_current, _NOTHING = threading.local(), object()
_OF_EVERY_MODULE = vars(nn.Module()).keys() - {"_buffers"}


class Attribute(NamedTuple):
    """A place in which a module keeps something."""

    module: weakref.ref[nn.Module]
    table: str | None
    """The name of a dict among the module's attributes, such as that of its buffers."""
    name: str

    @property
    def holder(self) -> dict[str, Any]:
        own = vars(module) if (module := self.module()) is not None else {}
        return own if self.table is None else own.get(self.table, {})


class Snapshot:
    """The attributes of some modules, each as it was when it was first added."""

    def __init__(self, modules: Iterable[nn.Module] = ()) -> None:
        self._copies: dict[int, tuple[nn.Module, dict[str | None, dict[str, Any]]]] = {}
        for module in modules:
            self.add(module)

    def add(self, module: nn.Module) -> None:
        if id(module) not in self._copies:
            own = vars(module)
            names = (name for name in own.keys() - _OF_EVERY_MODULE if type(own[name]) is dict)
            tables: dict[str | None, Any] = {None: own.copy()}
            tables |= {name: own[name].copy() for name in names}
            self._copies[id(module)] = module, tables

    @property
    def modules(self) -> list[nn.Module]:
        return [module for module, _ in self._copies.values()]

    def changes(self) -> Iterator[tuple[Attribute, Any]]:
        """Each with what it held."""
        for module, tables in self._copies.values():
            for table, copy in tables.items():
                now = Attribute(weakref.ref(module), table, "").holder
                for name in [*(now | copy)]:
                    if now.get(name, _NOTHING) is not (old := copy.get(name, _NOTHING)):
                        yield Attribute(weakref.ref(module), table, name), old

    def restore(self) -> None:
        for attribute, old in self.changes():
            if old is _NOTHING:
                del attribute.holder[attribute.name]
            else:
                attribute.holder[attribute.name] = old


class Observer:
    """Within it, each module that this thread calls joins the snapshot. One that has hooks is
    refused."""

    def __init__(self, snapshot: Snapshot, refuse: Callable[[Refusal], None]) -> None:
        self.snapshot, self.refuse = snapshot, refuse

    def __enter__(self) -> None:
        torch_module._global_forward_pre_hooks[-id(self)] = _observe
        vars(_current).setdefault("observers", []).append(self)

    def __exit__(self, *_: object) -> None:
        del _current.observers[-1], torch_module._global_forward_pre_hooks[-id(self)]


def _observe(module: nn.Module, _: object) -> None:
    """A hook for all modules, which runs before a module's own."""
    for observer in getattr(_current, "observers", ()):
        observer.snapshot.add(module)
        if _has_hooks(module):
            cause = f"a {type(module).__name__} in the step has hooks, which would run only once"
            observer.refuse(Refusal(f"{cause}; remove them to have it compiled"))


def _has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_backward_pre_hooks
        or torch_module._global_backward_hooks
        or {*torch_module._global_forward_pre_hooks.values()} != {_observe}
    )
