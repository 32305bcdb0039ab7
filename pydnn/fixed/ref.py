"""The reference: NNoM's equations in int64 NumPy. It shares no cell code with the kernel."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.core.primitive import Executor, Implementation
from pydnn.core.signature import Tensors
from pydnn.fixed.problem import Run
from pydnn.fixed.tables import table

_Step: TypeAlias = Callable[..., tuple[Array, ...]]


class RefFixed(Implementation[Run], Executor):
    family = "ref"

    def create(self) -> Executor:
        cell = self.problem.parameters
        self._w, self._u, self._b = (a.T.astype(np.int64) for a in (cell.w, cell.u, cell.b))
        self._formats = cell.formats
        return self

    def run(self, tensors: Tensors) -> None:
        problem, kind = self.problem, self.problem.parameters.kind
        steps: dict[str, _Step] = {"simple": self._simple, "gru": self._gru, "lstm": self._lstm}
        state = [tensors[name].astype(np.int64) for name in kind.states]
        T, N, _ = tensors["x"].shape
        lengths = tensors.get("lengths", np.full(N, T))[:, None]
        for t in range(T)[:: -1 if problem.reverse else 1]:
            y, *new = steps[kind](tensors["x"][t].astype(np.int64), *state)
            is_live = t < lengths
            tensors["y"][t] = y * is_live
            state = [np.where(is_live, a, b) for a, b in zip(new, state, strict=True)]
        for name, values in zip(kind.states, state, strict=True):
            tensors[name][...] = values

    def _simple(self, x: Array, h: Array) -> tuple[Array, ...]:
        d, j = self._formats, np.arange(len(self._b))
        L = len(j) // 4 * 4
        b = self._b[np.where(j < L, j, j - L)]  # quirk A
        p = _s8(_round(x @ self._w + (b << d.sb), d.si))
        q = _s8(_round(h @ self._u, d.sh))
        h = activate8(self.problem.parameters.activation, _s8(p + q), d.dz)
        return h, h

    def _gru(self, x: Array, h: Array) -> tuple[Array, ...]:
        d = self._formats
        b, b2 = np.split(self._b << (d.sb + 8), 2)  # quirk B: b2 takes the input product's shift
        pz, pr, pn = np.hsplit(_s16(_round((256 * x) @ self._w + b, d.si)), 3)
        qz, qr, qn = np.hsplit(_s16(_round(h @ self._u + b2, d.sh)), 3)
        z = activate16("sigmoid", _s16(pz + qz), d.dz)
        r = activate16("sigmoid", _s16(pr + qr), d.dz)
        n = activate16("tanh", _s16(pn + _times(r, qn, 15)), d.dz)
        h = _s16(_times(z, h, 15) + _times(32767 - z, n, 15))
        return h >> 8, h

    def _lstm(self, x: Array, h: Array, c: Array) -> tuple[Array, ...]:
        d = self._formats
        assert d.dc is not None
        p = _s16(_round((256 * x) @ self._w + (self._b << (d.sb + 8)), d.si))
        zi, zf, zg, zo = np.hsplit(_s16(p + _s16(_round(h @ self._u, d.sh))), 4)
        i, f, o = (activate16("sigmoid", z, d.dz) for z in (zi, zf, zo))
        c = _s16(_times(i, activate16("tanh", zg, d.dz), 22 - d.dc) + _times(f, c, 15))
        h = _times(o, activate16("tanh", c, d.dc), 15)
        return h >> 8, h, c


def activate8(activation: str, v: Array, d: int) -> Array:
    if d >= 4:
        return table(activation, 8)[v >> (d - 4)]
    return np.where(v > 0, 127, np.where(v < 0, -128 if activation == "tanh" else 0, 0))


def activate16(activation: str, v: Array, d: int) -> Array:
    entries, s = table(activation, 16), d + 4
    k, m = v >> s, v % 2**s
    # Quirk C: below 4 fraction bits, k leaves the table and wraps around.
    between = ((2**s - m) * entries[k % 256] + m * entries[(k + 1) % 256]) >> s
    return np.where(k == 127, entries[127], between)


def _round(v: Array, s: int) -> Array:
    return (v + 2**s // 2) >> s


def _times(a: Array, b: Array, s: int) -> Array:
    return _s16(_round(a * b, s))


def _s8(v: Array) -> Array:
    return np.minimum(np.maximum(v, -128), 127)


def _s16(v: Array) -> Array:
    return np.minimum(np.maximum(v, -32768), 32767)
