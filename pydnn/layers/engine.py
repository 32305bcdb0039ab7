"""Between built-in cells and the RNN primitive: weights packed once, and a few primitives."""

import functools
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from pydnn.core.arithmetic import round_up
from pydnn.core.attr import Attr
from pydnn.core.dtypes import Array, DataType
from pydnn.core.errors import InvalidArguments
from pydnn.core.memory import MemoryDesc
from pydnn.core.primitive import Primitive
from pydnn.core.reorder import quantize, reorder
from pydnn.layers.protocol import BoundStep, State
from pydnn.rnn.desc import RnnDesc
from pydnn.rnn.kinds import Direction
from pydnn.rnn.pd import rnn_fwd_pd
from pydnn.rnn.tensors import MATRICES, shapes

CACHED_PRIMITIVES = 96

# Planning a call of a new shape takes a millisecond or two, which is more than most sequences do.
# So one runs on primitives of a few lengths, unless it is short, or heavy enough to repay it.
_SHORT = 32
_HEAVY_PRODUCTS = 2 * 10**9


class Engine:
    """Runs one cell, or two with the same descriptor as the two directions of a layer.

    Callers see real numbers whatever the precision: states are f32 unless the cell is f64.
    """

    def __init__(self, desc: RnnDesc, attr: Attr, weights: Sequence[Mapping[str, Array]]) -> None:
        self._data, self._real, self._attr = desc.dtype, desc.real_dtype.numpy, attr
        self._directions, self._states = len(weights), ("iter", "iter_c")[: desc.cell.states]
        self._is_narrow_float = self._data in (DataType.bf16, DataType.f16)
        self._primitive = functools.lru_cache(CACHED_PRIMITIVES)(
            functools.partial(_create, desc, attr)
        )
        pd = rnn_fwd_pd(_resized(desc, 1, 1, self._direction(False), False), attr=attr)
        self._weights: dict[str, Any] = {}
        self._products = sum(array.size for cell in weights for array in cell.values())
        for name in weights[0]:
            plain = np.stack([cell[name] for cell in weights])[None]
            self._weights[name] = reorder(plain, pd.md(name), attr) if name in MATRICES else plain

    def run(
        self, x: Array, state: State, lengths: Array | None, reverse: bool, **attention: Array
    ) -> tuple[Array, State]:
        T, N, _ = x.shape
        if T <= _SHORT or T * N * self._products >= _HEAVY_PRODUCTS:
            return self._execute(x, state, lengths, reverse, attention)
        if lengths is None and self._directions == 1:
            outputs, order = [], -1 if reverse else 1
            for piece in _pieces(T)[::order]:
                extra = {name: array[piece] for name, array in attention.items()}
                y, state = self._execute(x[piece], state, None, reverse, extra)
                outputs.append(y)
            return np.concatenate(outputs[::order]), state
        if lengths is None:
            lengths = np.full(N, T, np.int32)
        extra = {name: _padded(array) for name, array in attention.items()}
        y, state = self._execute(_padded(x), state, lengths, reverse, extra)
        return y[:T], state

    def _execute(
        self,
        x: Array,
        state: State,
        lengths: Array | None,
        reverse: bool,
        attention: dict[str, Array],
    ) -> tuple[Array, State]:
        T, N, _ = x.shape
        args = {name: self._encode(name, a) for name, a in attention.items()}
        args["src_layer"] = self._encode("x", x)
        for index, name in enumerate(self._states):
            parts = state[index :: len(self._states)]
            args[f"src_{name}"] = (parts[0][None] if len(parts) == 1 else np.stack(parts))[None]
        if self._is_narrow_float:
            args["src_iter"] = self._encode("state", args["src_iter"])
        primitive = self._primitive(T, N, self._direction(reverse), lengths is not None)
        if lengths is not None:
            args["lengths"] = lengths
        out = primitive.execute(**args, **self._weights)
        final = [out[f"dst_{name}"][0].astype(self._real, copy=False) for name in self._states]
        y = out["dst_layer"].astype(x.dtype, copy=False)
        return y, tuple([part[d] for d in range(self._directions) for part in final])

    def bind_step(self, x: Array, state: State) -> BoundStep:
        """See `AnyCell`. For one direction only."""
        h = state[0][None, None]
        args = {"src_layer": self._encode("x", x)}
        for name, part in zip(self._states, state, strict=True):
            args[f"src_{name}"] = args[f"dst_{name}"] = part[None, None]
        if self._is_narrow_float:
            args["src_iter"] = args["dst_iter"] = self._encode("state", h)
        y = np.empty(h.shape[1:], x.dtype)
        args["dst_layer"] = np.empty(y.shape, args["dst_iter"].dtype)
        primitive = self._primitive(1, x.shape[1], Direction.left2right, False)
        run = primitive.bind(**args, **self._weights)
        if self._data.numpy == self._real:
            return run, args["dst_layer"]

        def convert_and_run() -> None:
            args["src_layer"][...], args["src_iter"][...] = self._encode("x", x), h
            run()
            y[...], h[...] = args["dst_layer"], args["dst_iter"]

        return convert_and_run, y

    def _direction(self, reverse: bool) -> Direction:
        if self._directions == 2:
            return Direction.concat
        return Direction.right2left if reverse else Direction.left2right

    def _encode(self, name: str, values: Array) -> Array:
        """Real numbers in the type that the primitive reads."""
        data = self._data
        if data.is_float and values.dtype == data.numpy:
            return values
        if values.dtype != self._real:
            also = f" or {data.numpy}" if self._is_narrow_float else ""
            raise InvalidArguments(f"{name}: expected type {self._real}{also}, got {values.dtype}")
        if data.is_float:
            with np.errstate(over="ignore"):  # too large for f16 is infinity
                return values.astype(data.numpy)
        return values if name == "attention" else quantize(values, data, self._attr)


def _pieces(T: int) -> list[slice]:
    """One for each digit of T in base `_SHORT` that is not zero."""
    cuts, unit = {0}, 1
    while unit <= T:
        cuts.add(T - T % unit)
        unit *= _SHORT
    return [slice(start, stop) for start, stop in pairwise(sorted(cuts))]


def _padded(sequence: Array) -> Array:
    """Up to a quarter longer. Steps past a row's length cost next to nothing."""
    T = round_up(len(sequence), 1 << len(sequence).bit_length() - 3)
    padded = np.zeros((T, *sequence.shape[1:]), sequence.dtype)
    padded[: len(sequence)] = sequence
    return padded


def _create(
    desc: RnnDesc, attr: Attr, T: int, N: int, direction: Direction, with_lengths: bool
) -> Primitive:
    return rnn_fwd_pd(_resized(desc, T, N, direction, with_lengths), attr=attr).create()


def _resized(desc: RnnDesc, T: int, N: int, direction: Direction, with_lengths: bool) -> RnnDesc:
    types = {name: md.dtype for name, md in desc.tensors.items()}
    if not desc.dtype.is_float:
        types |= dict.fromkeys(("src_iter", "dst_iter", "dst_layer"), DataType.f32)
    if with_lengths:
        types["lengths"] = DataType.s32
    dims = shapes(desc.cell, direction, desc.sizes._replace(T=T, MB=N))
    tensors: dict[str, Any] = {name: MemoryDesc(dims[name], dtype) for name, dtype in types.items()}
    return RnnDesc(
        desc.cell, direction=direction, activation=desc.activation, alpha=desc.alpha,
        activations=desc.activations, clip=desc.clip, input_forget=desc.input_forget, **tensors,
    )  # fmt: skip
