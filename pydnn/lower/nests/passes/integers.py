"""The operands of products in s32 that are narrow integers at heart, as the tile takes them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import pydnn.graph as G
from pydnn.codegen.gemm import WeightFormat, byte_format, word_format
from pydnn.codegen.machine import Geometry
from pydnn.graph import Node
from pydnn.graph.graph import base_of
from pydnn.graph.node import S32

_BYTES = np.dtype(np.int8), np.dtype(np.uint8)


def _is_moved(x: Node) -> bool:
    return x.kind == "view" or (x.op == "pad" and x.attrs["value"] == 0)


def _unmoved(x: Node) -> Node:
    while _is_moved(x):
        x = x.inputs[0]
    return x


def _moved_like(x: Node, new: Node) -> Node:
    """With `new` below all views and paddings of x."""
    return x.on(_moved_like(x.inputs[0], new)) if _is_moved(x) else new


def is_coded(w: Node) -> bool:
    """Whether these weights are constants in s8, widened."""
    if (w := _unmoved(w)).op == "concat":
        return all(x.number == 0 or is_coded(x) for x in w.inputs)
    return w.op == "cast" and w.inputs[0].op == "constant" and w.inputs[0].dtype == np.int8


class _Centred(NamedTuple):
    codes: Node
    zero: Node | None
    """In their shape, and of any type."""


def _centred(x: Node) -> _Centred | None:
    """For narrow integers that have been widened, and perhaps lost a zero point."""
    if x.op == "cast" and x.inputs[0].dtype in (*_BYTES, np.int16):
        return _Centred(x.inputs[0], None)
    if x.op == "subtract" and (found := _centred(x.inputs[0])) and found.zero is None:
        zero, limits = _unmoved(x.inputs[1]), np.iinfo(found.codes.dtype)
        if zero.op == "constant":
            array = zero.attrs["value"].array
            is_code = np.array_equal(array, np.clip(np.rint(array), limits.min, limits.max))
        else:
            is_code = zero.op == "cast" and zero.inputs[0].dtype == found.codes.dtype
        return _Centred(found.codes, x.inputs[1]) if is_code and limits.bits == 8 else None
    return None


def centred_codes(x: Node) -> tuple[Node, Node | None] | None:
    """If x is made of 8-bit codes: those less their zero point in s32, and their one scale."""
    core, scale = _unmoved(x), None
    if core.op == "multiply" and (factor := base_of(core.inputs[1])).size == 1:
        core, scale = core.inputs[0], G.reshape(factor, ())
    if (found := _centred(_unmoved(core))) is None or found.codes.dtype not in _BYTES:
        return None
    whole = G.cast(found.codes, S32)
    if (zero := found.zero) is not None:
        below = _unmoved(zero)
        whole -= _moved_like(zero, G.cast(below.inputs[0] if below.op == "cast" else below, S32))
    return _moved_like(x, _moved_like(core, whole)), scale


class IntegerOperand(NamedTuple):
    format: WeightFormat
    narrowed: Callable[[Node], Node]
    """From the product's left operand, after any views and paddings, to what the tile reads."""
    shift: Node | None = None
    """What that has added to each element."""


def integer_operand(a: Node, geometry: Geometry) -> IntegerOperand | None:
    """Bytes, if they have a dot product and one zero point, and else 16 bits."""
    if (found := _centred(core := _unmoved(a))) is None:
        return None
    codes, zero = found

    def pushed(new: Node) -> Callable[[Node], Node]:
        return lambda x: _moved_like(x, new)

    words = G.cast(core, np.int16) if zero is not None else G.cast(codes, np.int16)
    has_one_zero = zero is None or _unmoved(zero).size == 1
    if codes.dtype not in _BYTES or not geometry.has_int8_dot or not has_one_zero:
        return IntegerOperand(word_format(geometry), pushed(words))
    format = byte_format(geometry)
    dtype = np.dtype(np.int8 if geometry.has_signed_dot else np.uint8)
    if zero is None and codes.dtype == dtype:
        return IntegerOperand(format, pushed(codes))
    shift = G.constant(np.iinfo(dtype).min - np.iinfo(codes.dtype).min, S32)
    shift = shift if zero is None else G.reshape(_unmoved(zero), ()) + shift

    def narrowed(x: Node) -> Node:
        """Padding must become the zero point."""
        if base_of(x) is core:
            return _moved_like(x, codes if codes.dtype == dtype else G.cast(core + shift, dtype))
        return G.cast(G.cast(_moved_like(x, words), S32) + shift, dtype)

    return IntegerOperand(format, narrowed, shift)
