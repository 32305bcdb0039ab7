"""Between built-in cells and the RNN primitive: weights packed once, for calls of any size."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pydnn.core.attr import Attr
from pydnn.core.dtypes import Array, DataType
from pydnn.core.errors import InvalidArguments
from pydnn.core.memory import MemoryDesc
from pydnn.core.primitive import AnySize, Primitive
from pydnn.core.reorder import quantize, reorder
from pydnn.layers.protocol import BoundStep, State
from pydnn.rnn.desc import FUNCTION_OPTIONS, RnnDesc
from pydnn.rnn.kinds import Direction
from pydnn.rnn.pd import rnn_fwd_pd
from pydnn.rnn.tensors import MATRICES, shapes

Creator = Callable[[int, int], Primitive]
"""From T and N."""


class CellRunner:
    """Runs one cell, or two with the same descriptor as the two directions of a layer.

    Callers see real numbers whatever the precision: states are f32 unless the cell is f64.
    """

    def __init__(self, desc: RnnDesc, attr: Attr, weights: Sequence[Mapping[str, Array]]) -> None:
        self._data, self._real, self._attr = desc.dtype, desc.real_dtype.numpy, attr
        self._directions, self._states = len(weights), ("iter", "iter_c")[: desc.cell.states]
        self._is_narrow_float = self._data in (DataType.bf16, DataType.f16)
        directions = Direction.left2right, Direction.right2left
        if self._directions == 2:
            directions = Direction.concat, Direction.concat
        self._primitives = {
            (reverse, with_lengths): AnySize(self._creator(desc, directions[reverse], with_lengths))
            for reverse, with_lengths in itertools.product((False, True), repeat=2)
        }
        self._weights: dict[str, Any] = {}
        if not weights[0]:
            return
        pd = rnn_fwd_pd(wired(desc, directions[0], with_lengths=False), attr=attr)
        for name in weights[0]:
            plain = np.stack([cell[name] for cell in weights])[None]
            self._weights[name] = reorder(plain, pd.md(name), attr) if name in MATRICES else plain

    def run(
        self, x: Array, state: State, lengths: Array | None, reverse: bool, **attention: Array
    ) -> tuple[Array, State]:
        args = self._weights | {"src_layer": self._encode("x", x)}
        for name, values in attention.items():
            args[name] = self._encode(name, values)
        if lengths is not None:
            args["lengths"] = lengths
        count, is_single = len(self._states), self._directions == 1
        for index, name in enumerate(("src_iter", "src_iter_c")[:count]):
            args[name] = state[index][None, None] if is_single else np.array([state[index::count]])
        if self._is_narrow_float:
            args["src_iter"] = self._encode("state", args["src_iter"])
        primitive = self._primitives[reverse, lengths is not None].at(x.shape[:2])
        y, *final = primitive.execute(**args).values()
        if self._is_narrow_float:
            final[0] = final[0].astype(self._real)
        state = tuple([part[0, d] for d in range(self._directions) for part in final])
        return y.astype(x.dtype, copy=False), state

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
        primitive = self._primitives[False, False].at(x.shape[:2])
        run = primitive.bind(**args, **self._weights)
        if self._data.numpy == self._real:
            return run, args["dst_layer"]

        def convert_and_run() -> None:
            args["src_layer"][...], args["src_iter"][...] = self._encode("x", x), h
            run()
            y[...], h[...] = args["dst_layer"], args["dst_iter"]

        return convert_and_run, y

    def _creator(self, desc: RnnDesc, direction: Direction, with_lengths: bool) -> Creator:
        return functools.partial(_create, desc, self._attr, direction, with_lengths)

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


def _create(
    desc: RnnDesc, attr: Attr, direction: Direction, with_lengths: bool, T: int, N: int
) -> Primitive:
    return rnn_fwd_pd(wired(desc, direction, with_lengths).resized(T=T, MB=N), attr=attr).create()


@functools.lru_cache(64)
def wired(desc: RnnDesc, direction: Direction, with_lengths: bool) -> RnnDesc:
    """A cell's descriptor as a layer uses it."""
    types = {name: md.dtype for name, md in desc.tensors.items()}
    if not desc.dtype.is_float:
        types |= dict.fromkeys(("src_iter", "dst_iter", "dst_layer"), DataType.f32)
    if with_lengths:
        types["lengths"] = DataType.s32
    dims = shapes(desc.cell, direction, desc.sizes)
    arguments: dict[str, Any] = {name: getattr(desc, name) for name in FUNCTION_OPTIONS}
    arguments |= {name: MemoryDesc(dims[name], dtype) for name, dtype in types.items()}
    return RnnDesc(desc.cell, direction=direction, **arguments)
