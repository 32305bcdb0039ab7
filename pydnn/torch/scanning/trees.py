"""Nests of tuples, lists and dicts. None is an empty nest."""

from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import torch

Path: TypeAlias = tuple[Hashable, ...]


_NESTS = tuple, list, dict


def mapped(function: Callable[[Path, Any], Any], tree: Any, path: Path = ()) -> Any:
    """The same nest, with `function(path, leaf)` for each leaf."""
    if not isinstance(tree, _NESTS):
        return None if tree is None else function(path, tree)
    if isinstance(tree, dict):
        copy = tree.copy()
        for key, each in tree.items():
            copy[key] = mapped(function, each, (*path, key))
        return copy
    items = [mapped(function, each, (*path, index)) for index, each in enumerate(tree)]
    if (kind := type(tree)) in (tuple, torch.Size):  # under a tracer, a size may hold tensors
        return tuple(items)
    return kind(*items) if hasattr(tree, "_fields") else kind(items)


def leaves(tree: Any) -> dict[Path, Any]:
    if not isinstance(tree, _NESTS):
        return {} if tree is None else {(): tree}
    found: dict[Path, Any] = {}
    _collect(tree, (), found)
    return found


def _collect(tree: Any, path: Path, found: dict[Path, Any]) -> None:
    for key, each in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if isinstance(each, _NESTS):
            _collect(each, (*path, key), found)
        elif each is not None:
            found[*path, key] = each


def filled(tree: Any, values: dict[Path, Any]) -> Any:
    return mapped(lambda path, _: values[path], tree)


def spelled(name: str, path: Path) -> str:
    return name + "".join(f"[{key!r}]" for key in path)
