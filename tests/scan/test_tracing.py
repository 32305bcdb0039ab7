"""Each of NumPy's spellings means, once traced, what it means in a loop."""

# ruff: noqa: E501

import numpy as np
import pytest
import scipy.special as sp  # noqa: F401  # for the expressions

import pydnn
import pydnn.graph as G
from pydnn.lower.scans import takes
from pydnn.testing import check_scan
from pydnn.testing.scan_data import draw, draw_seeds
from tests.support.scans import both_passes, desc_of

H = 4
TABLE = np.arange(H) / 3

# Of x and h [rows, 4], M [rows, 2, 4], n [rows] of integers, W [4, 4], b [4] and R [2, 2, 2].
EXPRESSIONS = """
h + x - h * x / (2 + x * x) + 1 - (3 - h) + 2 / (h * h + 1) + (-h) + (+x) + TABLE * h + np.float64(0.1) * x
h**2 + h**3 + h**-0.5 + 2**x + h**x + np.abs(x) ** 1.5 + np.power(h, b)
(h > x) * h + (h <= 0.5) * x + (h >= b) + (0 < x).astype(float) + (h == x) + (h != x)
np.where((h > 0.5) & (x < 0) | ~(h > x), h, x) + np.where(x > 0, 1, 0.5) + np.where(np.logical_xor(x > 0, b > 0), b, h)
np.exp(x) + np.expm1(x) + np.log(h) + np.log1p(h) + np.tanh(x) + np.sinh(x) + np.cosh(x) + np.sin(x) + np.cos(x)
np.sqrt(h) + np.square(x) + np.reciprocal(h) + abs(x) + np.sign(x) * h + sp.expit(x) + sp.log_expit(x) + sp.erf(x)
np.maximum(h, x) + np.minimum(x, 0) + np.clip(x, -0.5, b + 1) + x.clip(min=0) + np.logaddexp(h, x) + np.logaddexp(0, x)
x.sum(-1) + np.mean(h, 1) + x.var(1) + np.std(h, axis=-1, ddof=1) + x.max(1) + np.min(h, 1) + np.linalg.norm(x, axis=1)
M.sum((1, 2))[:, None] + M.mean(1) + M.max(-2) + np.linalg.norm(M, axis=(1, 2), keepdims=True)[:, 0] + (x > 0).sum(1, keepdims=True)
h @ W + x @ W.T + (W @ h.T).T + np.dot(h, W) + h.dot(W @ W) + np.matmul(x, b)[:, None] + W @ b
np.einsum("nhi,hij->nhj", h.reshape(-1, 2, 2), R) + np.einsum("ni,nj->nij", h[:, :2], x[:, 2:])
(h.reshape(len(h), 2, 2).swapaxes(0, 1) @ R).transpose(1, 0, 2) + (h.reshape(-1, 2, 1, 2) @ R)[:, :, 0]
(M @ x[..., None])[..., 0] + np.einsum("nij,nj->ni", M, h) + np.einsum("...ij,...j", M @ W, x) + (M @ M.mT).sum(1)
np.concatenate([x, h], -1) @ np.concatenate([W, W.T]) + np.stack([h, x], 1).sum(1) + np.stack([h, x])[1]
np.concatenate(np.split(h, [1, 3], 1)[::-1], 1) + np.hstack(np.array_split(x, 3, axis=1)[::-1]) + h[:, ::-1]
np.concatenate([h[:, 1:], np.ones((h.shape[0], 1))], 1) + np.concatenate([x[..., ::2], M[:, -1, 1::2]], axis=1)
np.moveaxis(M, 0, 2).T.reshape(x.shape[0], -1) + np.expand_dims(M, -1).squeeze(-1).reshape(-1, 8)
np.broadcast_to(b, h.shape) * np.ones_like(x) + np.zeros_like(h) + np.full_like(x, 2) * h.ndim + np.zeros(h.shape, h.dtype)
np.broadcast_to(h[:, None], M.shape) * np.logaddexp(b, 0) + np.outer(b[:2], b) / np.linalg.norm(W)
(n[:, None] + 1) * x + (n > 1)[:, None] * h + (n * n).astype(np.float32)[:, None] + (n[:, None] == np.arange(H))
sum(np.tanh(h @ W * k) for k in range(3))
np.floor(3 * x) * h + np.ceil(3 * x) + np.trunc(3 * x) + np.round(x, 1) + x.round() + x % 0.3 + h // 0.3 + (n % 3 + n // 2)[:, None]
np.tan(x) + np.arctan(x) + np.arctan2(x, h - 0.5) + np.arcsin(x / 2) + np.arccos(x / 2) + np.arctanh(x / 2) + np.hypot(x, h)
np.log2(h) + np.log10(h) + np.exp2(x) + sp.logit(sp.expit(x)) + np.isinf(x) + np.isfinite(x) + (x > 0).any(1, keepdims=True) + np.all(M > 0.3, 1)
np.cumsum(x, 1) + h.argmax(1)[:, None] + np.argmin(M, 1) + np.roll(h, 1, 1) + np.roll(M, (1, -1), (1, 2))[:, 0]
np.pad(x, [(0, 0), (1, 2)], constant_values=2) + np.pad(h, [(0, 0), (3, 0)], "reflect") + np.pad(h, [(0, 0), (2, 1)], "wrap")
x @ (np.diag(b) + np.tril(W) + np.triu(W, 1) + np.diag(W, 1).sum()) + M.diagonal(1, 1, 2).sum(1, keepdims=True)
W[n] + h[:, [3, 0, 0, -1]] + np.take(b, n)[:, None] + h[np.arange(len(h)), n][:, None] + M[:, 1, [0, 1, 1, 2]]
np.take_along_axis(M, x.argmax(1)[:, None, None], 2)[..., 0] + R[n % 2, :, 0] + M[:, [0, 1], [1, 2]]
np.linalg.solve(M @ M.mT + np.eye(2), M).sum(1) + x @ np.linalg.inv(W + 3 * np.eye(H)) + np.linalg.solve(M @ M.mT + np.eye(2), b[:2]).sum(1, keepdims=True)
np.abs((x + 1j * h) @ (W - 2j)) + np.angle(h + x * 1j) + (np.exp(1j * x) / (h + 1j)).conj().imag + np.einsum("ni,ij,nj->n", x, W, h)[:, None]
x > h
np.broadcast_to(b, h.shape)
x
"""


def desc_with(step, **options):
    inputs, weights = {"x": (H,), "n": ("s64",)}, {"W": (H, H), "b": (H,), "R": (2, 2, 2)}
    return desc_of(step, inputs, {"h": (H,), "M": (2, H)}, weights, dtype="f64", **options)


def step_of(expression):
    return lambda **t: {"h": t["h"], "M": t["M"], "y": eval(expression, globals() | t)}


@pytest.mark.parametrize("expression", EXPRESSIONS.strip().splitlines())
def test_expression(expression):
    desc = desc_with(step_of(expression), T=1, MB=3)
    assert check_scan(desc)
    # The normal form that the engine relies on.
    for node in desc.cell.step.graph.nodes:
        assert G.ROWS not in node.shape[1:]
        if node.kind == "product" and takes(desc.cell.step):
            assert node.shape[0] == G.ROWS and node.ndim == 2 and G.ROWS not in node.inputs[1].shape


@pytest.mark.parametrize("MB", [1, 2, H])
def test_rows_are_not_told_by_their_number(MB):
    desc = desc_with(step_of("(h @ W * b).reshape(len(h), 2, 2) @ R[0] + W[:2, :2]"), MB=MB)
    assert check_scan(desc) and check_scan(desc.resized(MB=5))


def test_the_descriptors_number_of_rows_in_a_shape():
    desc = desc_with(step_of("h.reshape(3, 2, 2).sum(1) + np.ones((3, 2))"), MB=3)
    arguments = draw(larger := desc.resized(MB=5, T=1))
    y = pydnn.scan_fwd_pd(larger).create().execute(**arguments)["y"]
    np.testing.assert_allclose(y[0], arguments["h"].reshape(5, 2, 2).sum(1) + 1)


def test_writes_into_temporaries():
    def step(x, h, M, **_):
        z = h * x
        a, c = np.split(z + 1, 2, 1)
        z += x
        z[:, :2] = a
        z[:, 3] -= x[:, 0]
        c *= 2
        out = np.zeros_like(h)
        out[:, 1:3] = a * c
        return {"h": np.tanh(z, out=z), "M": M, "y": out}

    assert check_scan(desc_with(step))


def test_closed_over_values_are_frozen_and_take_the_type_of_the_rest():
    scale = np.ones(2)
    desc = desc_of(lambda x, h: {"h": h + x * scale * np.float64(2)}, {"x": (2,)}, {"h": (2,)}, {})
    scale[:] = 5
    assert {node.dtype for node in desc.cell.step.graph.nodes} == {np.dtype("f")}
    results = pydnn.scan_fwd_pd(desc, impl="ref").create().execute(x=np.ones((3, 2, 2), "f"))
    assert (results["dst_h"] == 6).all()


@pytest.mark.parametrize(
    ("expression", "slope"),
    [
        ("np.maximum(x, 0)", 0.5),
        ("np.minimum(0, x)", 0.5),
        ("np.clip(x, 0, 1)", 1),
        ("abs(x)", 0),
        ("x.max(1)", 1 / H),
        ("x.std(1)", 0),
        ("np.linalg.norm(x, axis=1)", 0),
        ("np.logaddexp(x, 0 * h)", 0.5),
    ],
)
def test_slopes_at_kinks_are_those_of_pytorch(expression, slope):
    desc = desc_with(step_of(expression))
    arguments = draw(desc) | {"x": np.zeros((3, 2, H))}
    seeds = {"diff_y": np.ones_like(draw_seeds(desc)["diff_y"])}
    assert (both_passes(desc, arguments, seeds)["diff_x"] == slope).all()
