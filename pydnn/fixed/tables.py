"""NNoM's tables of the activations. Entry k, for k from −128 to 127, lies at index k mod 256."""

import functools

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.fixed.formats import TABLE_BITS

ACTIVATIONS = "tanh", "sigmoid"


@functools.cache
def table(activation: str, bits: int) -> Array:
    """int64 values of an 8-bit or a 16-bit table. None is near a tie, so any libm gives these."""
    x = np.arange(256).astype(np.int8) / 2**TABLE_BITS
    y = np.tanh(x) if activation == "tanh" else 1 / (1 + np.exp(-x))
    one = 2 ** (bits - 1)
    entries = np.clip(np.rint(y * one), -one, one - 1).astype(np.int64)
    entries.flags.writeable = False
    return entries
