"""Nests of tuples, lists and dicts. None is an empty nest."""

from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import torch

Path: TypeAlias = tuple[Hashable, ...]


def mapped(function: Callable[[Path, Any], Any], tree: Any, path: Path = ()) -> Any:
    """The same nest, with `function(path, leaf)` for each leaf."""
    if isinstance(tree, tuple | list):
        items = [mapped(function, each, (*path, index)) for index, each in enumerate(tree)]
        if type(tree) is torch.Size:  # under a tracer, it may hold tensors
            return tuple(items)
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, dict):
        copy = tree.copy()
        for key, each in tree.items():
            copy[key] = mapped(function, each, (*path, key))
        return copy
    return None if tree is None else function(path, tree)


def leaves(tree: Any) -> dict[Path, Any]:
    found: dict[Path, Any] = {}
    _collect(tree, (), found)
    return found


def _collect(tree: Any, path: Path, found: dict[Path, Any]) -> None:
    if isinstance(tree, tuple | list | dict):
        for key, each in tree.items() if isinstance(tree, dict) else enumerate(tree):
            _collect(each, (*path, key), found)
    elif tree is not None:
        found[path] = tree


def filled(tree: Any, values: dict[Path, Any]) -> Any:
    return mapped(lambda path, _: values[path], tree)


def spelled(name: str, path: Path) -> str:
    return name + "".join(f"[{key!r}]" for key in path)
