"""Which steps of which rows count. Turns a mask into the lengths that cells understand."""

from typing import Any

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments
from pydnn.layers.protocol import AnyCell, State, has_attention, run_cell


class Steps:
    """The valid steps of a [T, N] batch, and the attention that goes with them.

    `gather` moves each row's valid steps to its front, and `scatter` puts them back.
    """

    def __init__(
        self,
        lengths: Array | None = None,
        mask: Array | None = None,
        attention: Array | None = None,
    ) -> None:
        self._order: tuple[Array, Array] | None = None
        if mask is not None:
            lengths = mask.sum(axis=0, dtype=np.int32)
            if (mask[1:] > mask[:-1]).any():
                self._order = np.argsort(~mask, axis=0, kind="stable"), np.arange(mask.shape[1])
        self.lengths, self._mask = lengths, mask
        self._attention = attention
        self.extra = {} if attention is None else {"attention": self.gather(attention)}

    def unmasked(self) -> "Steps":
        return Steps(attention=self._attention)

    def run(self, cell: AnyCell, x: Array, state: State, reverse: bool) -> tuple[Array, State]:
        """From gathered inputs to gathered outputs."""
        extra = self.extra if has_attention(cell) else {}
        return run_cell(cell, x, state, self.lengths, reverse, **extra)

    def gather(self, x: Array) -> Array:
        return x if self._order is None else x[self._order]

    def scatter(self, y: Array) -> Array:
        if self._order is None:
            return y
        result = np.empty_like(y)
        result[self._order] = y
        return result

    def valid(self, x: Array) -> Array:
        """From [T, N, C], the [steps, C] that are no padding."""
        if self.lengths is None:
            return x.reshape(-1, x.shape[2])
        return self.gather(x)[np.arange(len(x))[:, None] < self.lengths]

    def last(self, y: Array, reverse: bool, otherwise: Array | None = None) -> Array:
        """From gathered outputs, each row's last in processing order; 0 or `otherwise` if none."""
        T, N, units = y.shape
        if T and self.lengths is None:
            return y[0 if reverse else -1].copy()
        result = np.zeros((N, units), y.dtype) if otherwise is None else otherwise.astype(y.dtype)
        if self.lengths is not None:
            rows = np.flatnonzero(self.lengths)
            result[rows] = y[0 if reverse else self.lengths[rows] - 1, rows]
        return result

    def repeat(self, y: Array, reverse: bool, first: Array) -> Array:
        """Fill the gaps of scattered outputs with the output before them, or else with `first`."""
        if self.lengths is None:
            return y
        T, N, _ = y.shape
        time, order = np.arange(T)[:, None], slice(None, None, -1 if reverse else 1)
        mask = time < self.lengths if self._mask is None else self._mask
        source = np.maximum.accumulate(np.where(mask[order], time + 1, 0), axis=0)
        return np.concatenate([first[None].astype(y.dtype), y[order]])[source[order], np.arange(N)]


def checked_lengths(name: str, given: Any, T: int, N: int) -> Array:
    lengths = np.atleast_1d(as_values(name, given))
    if lengths.shape != (N,) or (N and lengths.dtype.kind not in "iu"):
        raise InvalidArguments(
            f"{name}: expected {N} integers, got {lengths.dtype} of shape {lengths.shape}"
        )
    if (wrong := np.flatnonzero((lengths < 0) | (lengths > T))).size:
        raise InvalidArguments(
            f"{name}: expected values from 0 to {T}, got {lengths[wrong[0]]} at {wrong[0]}"
        )
    return lengths.astype(np.int32)


def checked_mask(given: Any, shape: tuple[int, ...]) -> Array:
    mask = as_values("mask", given)
    if mask.shape != shape or (mask.size and mask.dtype != bool):
        raise InvalidArguments(
            f"mask: expected booleans of shape {shape}, got {mask.dtype} of shape {mask.shape}"
        )
    return mask.astype(bool, copy=False)


def as_values(name: str, given: Any) -> Array:
    """An array from an argument that may well be a list."""
    try:
        return np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArguments(f"{name}: expected an array; {error}") from error
