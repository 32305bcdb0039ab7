"""Weights that a state dict holds in pieces: under weight norm, in both its forms, or pruned."""

import functools
import re

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments, Unimplemented
from pydnn.layers.importers.common import listed, shaped
from pydnn.layers.importers.files import Stored

_PIECE = re.compile(
    r"(?P<part>.*?)(?P<new>parametrizations\.)?"
    r"(?P<name>(weight|bias)_(ih|hh|hr)(_l\d+(_reverse)?)?)"
    r"(?P<piece>(?(new)\..+|(_(orig|mask|g|v|u))+))",
    re.DOTALL,
)
_NORM_PIECES = (("_g", "_v"), (".original0", ".original1"))


def weight_behind(key: str) -> str | None:
    """The key of the weight that this tensor is a piece of, if it is one."""
    return (match := _PIECE.fullmatch(key)) and match["part"] + match["name"]


def with_derived_weights(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """`tensors`, with each weight in the place of its pieces."""
    result: dict[str, Stored] = {}
    pieces: dict[str, dict[str, Stored]] = {}
    for key, read in tensors.items():
        match = _PIECE.fullmatch(key)
        if match and (weight := match["part"] + match["name"]) not in tensors:
            pieces.setdefault(weight, {})[match["piece"]] = read
        else:
            result[key] = read
    return result | {key: functools.partial(_assembled, key, p) for key, p in pieces.items()}


def _assembled(key: str, pieces: dict[str, Stored]) -> Array:
    arrays = {piece: read() for piece, read in pieces.items()}
    for stem in [piece.removesuffix("_mask") for piece in arrays if piece.endswith("_mask")]:
        if (whole := arrays.pop(f"{stem}_orig", None)) is not None:
            mask = arrays.pop(f"{stem}_mask").astype(whole.dtype)
            arrays[stem] = whole * shaped(f"{key}{stem}_mask", mask, *whole.shape)
    if arrays.keys() == {""}:
        return arrays[""]
    for length, direction in _NORM_PIECES:
        if arrays.keys() == {length, direction}:
            return _normalized(key, arrays[length], arrays[direction])
    raise Unimplemented(
        f"{key}: expected the pieces of weight norm or of pruning, got {listed(pieces)}. "
        "If it has another parametrization, pass the module and not its state dict."
    )


def _normalized(key: str, g: Array, v: Array) -> Array:
    """g·v / |v|. The norm spans the axes that g lacks."""
    shape = g.shape or (1,) * v.ndim
    kept = [axis for axis, size in enumerate(shape) if size != 1]
    if len(shape) != v.ndim or len(kept) > 1 or any(shape[a] != v.shape[a] for a in kept):
        raise InvalidArguments(
            f"{key}: expected weight norm's lengths for shape {v.shape}, got shape {g.shape}. "
            "If it has another parametrization, pass the module and not its state dict."
        )
    wide, axes = v.astype(np.float64), tuple(set(range(v.ndim)) - set(kept))
    norm = np.sqrt(np.sum(wide**2, axes, keepdims=True))
    return (g.astype(np.float64) * wide / norm).astype(v.dtype)
