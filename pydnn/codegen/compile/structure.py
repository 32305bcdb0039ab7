"""A digest of what specializes a kernel. It is the same in every process, and tells apart even
values that `==` does not: 1 and 1.0, 0.0 and -0.0, or records of two classes."""

import dataclasses
import enum
import functools
import hashlib
import types
from typing import Any

import numpy as np

_ATOMS = {type(None), type(...), bool, int, float, complex, str, bytes, range, slice}
_LONGEST = 1000  # characters: a longer text gives way to its hash


def structure(value: object) -> str:
    """Tuples, frozen sets, dataclasses and functions count by their parts. An object with a
    `digest` counts by that, and any other by its repr, which must say all that matters."""
    # Each value is held while its id is a key. Parts that a graph shares are visited once.
    known: dict[int, tuple[object, str]] = {}

    def visit(value: Any) -> str:
        if (kind := type(value)) in _ATOMS:
            return repr(value)
        if seen := known.get(place := id(value)):
            return seen[1]
        known[place] = value, "itself"
        parts = value if isinstance(value, tuple) else _parts(value)
        texts = sorted(map(visit, value)) if parts is None else map(visit, parts)
        text = f"{_name(kind)}({','.join(texts)})"
        known[place] = value, (text := text if len(text) < _LONGEST else _hashed(text))
        return text

    return _hashed(visit(value))


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _parts(value: Any) -> tuple[Any, ...] | None:
    """None for a set, whose order means nothing."""
    if isinstance(value, type):
        return (_name(value),)
    if isinstance(digest := getattr(value, "digest", None), str | bytes | int):
        return (digest,)
    match value:
        case enum.Enum():
            return (value.name,)
        case frozenset():
            return None
        case types.FunctionType():
            cells = tuple(cell.cell_contents for cell in value.__closure__ or ())
            defaults = value.__defaults__, tuple((value.__kwdefaults__ or {}).items())
            return value.__module__, value.__qualname__, value.__code__, cells, defaults
        case types.CodeType():
            return value.co_code, value.co_consts, value.co_names
        case types.MethodType():
            return value.__func__, value.__self__
        case functools.partial():
            return value.func, value.args, tuple(value.keywords.items())
        case np.ndarray():
            return value.dtype, value.shape, value.tobytes()
    if dataclasses.is_dataclass(value):
        return tuple(getattr(value, field.name) for field in dataclasses.fields(value))
    if " at 0x" in (text := repr(value)):
        raise TypeError(f"{text} cannot specialize a kernel: it has no digest, and no stable repr")
    return (text,)
