"""Fourier transforms, as matrix products. The last axis holds a real part, or both parts."""

import math

import numpy as np

import pydnn.graph as G
from pydnn.core.dtypes import Array
from pydnn.core.errors import Unimplemented
from pydnn.core.sizes import equal
from pydnn.frontends.onnx.known import Numbers, dim
from pydnn.frontends.onnx.operators.products import matmul
from pydnn.frontends.onnx.table import axis_of, expect, operator
from pydnn.graph import Node
from pydnn.graph.operators.views import moved

_MOST_DIRECT = 128
"""Up to this length, one product with the whole basis is as fast as two with its factors'."""
_MOST_DIRECT_PRIME = 1024
_MOST_WIDE = 32
"""Frames up to this length are transformed in f64. In f32 both parts of a quiet bin can cancel to
exactly 0, and a vocoder that takes the phase as atan(imaginary / real) then gives only NaN."""
_LONGEST = 1 << 22


def _roots(rows: int, columns: int, n: int) -> Array:
    return np.exp(-2j * np.pi / n * (np.outer(np.arange(rows), np.arange(columns)) % n))


def _times(x: Node, factors: Array) -> Node:
    """x, with both parts, times complex constants."""
    real, imaginary = G.split(x, [1, 1], x.ndim - 1)
    by_real, by_imaginary = (np.stack([z.real, z.imag], -1) for z in (factors, 1j * factors))
    return real * G.constant(by_real, x.dtype) + imaginary * G.constant(by_imaginary, x.dtype)


def _along_last(x: Node, size: int) -> Node:
    """Cut, or filled with zeros, along the axis before the parts."""
    length, axis = x.shape[-2], x.ndim - 2
    if length >= size:
        return G.narrow(x, axis, 0, size)
    return G.pad(x, [(0, size - length if a == axis else 0) for a in range(x.ndim)])


def _complex(x: Node) -> Node:
    return G.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, 2 - x.shape[-1])])


def transform(x: Node, bins: int) -> Node:
    """The first bins of the transform of […, n, parts]."""
    batch, n, parts = x.shape[:-2], int(x.shape[-2]), int(x.shape[-1])
    a = next(a for a in range(math.isqrt(n), 0, -1) if n % a == 0)
    if n <= _MOST_DIRECT or (a == 1 and n <= _MOST_DIRECT_PRIME):
        roots = _roots(n, bins, n)[:, None] * np.array([1, 1j])[:parts, None]
        basis = np.stack([roots.real, roots.imag], -1).reshape(n * parts, 2 * bins)
        if x.dtype == np.float64 and n <= _MOST_WIDE:  # Such a product would run in NumPy.
            y = G.reduce(
                "sum", G.reshape(x, (*batch, n * parts, 1)) * G.constant(basis), [len(batch)]
            )
        else:
            y = matmul(G.reshape(x, (*batch, n * parts)), G.constant(basis, x.dtype))
        return G.reshape(y, (*batch, bins, 2))
    if a == 1:  # Bluestein: a convolution with a chirp, at a length that has factors
        size = 1 << (2 * n).bit_length()
        chirp = np.exp(-1j * np.pi / n * (np.arange(n) ** 2 % (2 * n)))
        kernel = np.concatenate([chirp, np.zeros(size - 2 * n + 1), chirp[:0:-1]]).conj()
        spectrum = transform(_along_last(_times(_complex(x), chirp), size), size)
        return _times(_inverse(_times(spectrum, np.fft.fft(kernel)), bins), chirp[:bins])
    # Cooley and Tukey: transforms of length a, a turn of each result, and transforms of length b.
    b = n // a
    first = transform(moved(G.reshape(x, (*batch, a, b, parts)), -3, -2), a)
    second = transform(moved(_times(first, _roots(b, a, n)), -3, -2), rows := -(-bins // a))
    return _along_last(G.reshape(moved(second, -3, -2), (*batch, rows * a, 2)), bins)


def _inverse(x: Node, count: int) -> Node:
    signs = G.constant([1, -1], x.dtype)
    return transform(_complex(x) * signs, count) * (signs / int(x.shape[-2]))


def _length(n: int, x: Node) -> int:
    expect(x.dtype.kind == "f" and x.shape[-1] in (1, 2), f"expected a signal, got {x.type}")
    expect(n > 0, f"the transform's length is {n}")
    if n > _LONGEST:
        raise Unimplemented(f"a Fourier transform of length {n}")
    return n


def _with_parts(x: Node) -> Node:
    return G.reshape(x, (*x.shape[:-1], int(x.shape[-1])))


@operator("DFT")
def dft(
    x: Node, length: Node | None = None, axis: Numbers = -2, *, inverse: int, onesided: int
) -> Node:
    along = axis_of(x, int(dim(axis)))
    expect(along < x.ndim - 1, "the last axis holds the parts")
    x = _with_parts(moved(x, along, -2))
    is_real_result = inverse and onesided
    usual = 2 * (x.shape[-2] - 1) if is_real_result else x.shape[-2]
    n = _length(int(usual if length is None else dim(length)), x)
    if is_real_result:
        # The bins that are left out mirror the others, whose real parts so count twice.
        counts = np.where(2 * np.arange(n // 2 + 1) % n, 2, 1)[:, None]
        half = _along_last(x, n // 2 + 1) * G.constant(counts, x.dtype)
        y = G.narrow(_inverse(_along_last(half, n), n), x.ndim - 1, 0, 1)
    elif inverse:
        y = _inverse(_along_last(x, n), n)
    else:
        y = transform(_along_last(x, n), n // 2 + 1 if onesided else n)
    return moved(y, -2, along)


@operator("STFT")
def stft(
    x: Node, step: Node, window: Node | None = None, length: Node | None = None, *, onesided: int
) -> Node:
    x = G.reshape(x, (*x.shape, 1)) if x.ndim == 2 else _with_parts(x)
    expect(x.ndim == 3, f"expected [batch, samples, parts], got {x.type}")
    usual = x.shape[1] if window is None else window.size
    n = _length(int(usual if length is None else dim(length)), x)
    wide = G.cast(x, np.float64) if n <= _MOST_WIDE else x
    frames = G.transposed(G.windows(wide, 1, n, int(dim(step))))
    if window is not None:
        expect(equal(window.size, n), f"the window {window.type} does not fit frames of {n}")
        frames = frames * G.cast(G.reshape(window, (n, 1)), wide.dtype)
    return G.cast(transform(frames, n // 2 + 1 if onesided else n), x.dtype)
