"""Cells as their users would write them, each with the shapes of its tensors."""

import numpy as np
from scipy.special import expit, log_expit

from tests.support.scans import desc_of

C, H, HEADS, D, S = 7, 18, 3, 6, 5


def softplus(x):
    return np.logaddexp(x, 0)


def gru(x, h, W, U, b, c):
    (r, u, o), (p, q, s) = np.split(x @ W.T + b, 3, -1), np.split(h @ U.T + c, 3, -1)
    u = expit(u + q)
    h = u * h + (1 - u) * np.tanh(o + expit(r + p) * s)
    return {"h": h, "y": h}


def projected_lstm(x, h, c, W, peep, P, head):
    z = (np.concatenate([x, h], -1) @ W).reshape(-1, 4, H)
    c = expit(z[:, 1] + peep[1] * c) * c + expit(z[:, 0] + peep[0] * c) * np.tanh(z[:, 2])
    h = (expit(z[:, 3] + peep[2] * c) * np.tanh(c)) @ P
    logits = h @ head
    return {"h": h, "c": c, "y": logits - np.log(np.exp(logits).sum(-1, keepdims=True))}


def slstm(x, h, c, n, m, W, R):
    """With a recurrent matrix for each head."""
    by_head = np.einsum("nhi,hij->nhj", h.reshape(-1, HEADS, D), R)
    i, f, g, o = np.split((x @ W).reshape(-1, HEADS, 4 * D) + by_head, 4, -1)
    peak = np.maximum(log_expit(f) + m, i)
    i, f = np.exp(i - peak), np.exp(log_expit(f) + m - peak)
    c, n = f * c + i * np.tanh(g), f * n + i
    h = (expit(o) * c / n).reshape(h.shape)
    return {"h": h, "c": c, "n": n, "m": peak, "y": h}


def mlstm(x, M, n, m, W, gates):
    q, k, v = (part.reshape(-1, HEADS, D) for part in np.split(x @ W, 3, -1))
    i, f = np.split(x @ gates, 2, -1)
    peak = np.maximum(log_expit(f) + m, i)
    i, f = np.exp(i - peak)[..., None], np.exp(log_expit(f) + m - peak)[..., None]
    M, n = f[..., None] * M + (i * v)[..., None] * k[:, :, None], f * n + i * k
    scale = np.maximum(abs((n * q).sum(-1)), np.exp(-peak))
    y = np.einsum("nhij,nhj->nhi", M, q) / scale[..., None]
    return {"M": M, "n": n, "m": peak, "y": y.reshape(len(x), -1)}


def delta_rule(x, M, W, rate):
    q, k, v = np.split(x @ W, 3, -1)
    k = k / np.linalg.norm(k, axis=-1, keepdims=True)
    error = v - (M @ k[..., None])[..., 0]
    M = M + expit(x @ rate)[:, None, None] * np.einsum("ni,nj->nij", error, k)
    return {"M": M, "y": np.einsum("nij,nj->ni", M, q)}


def lru(x, re, im, B, out, nu, theta):
    size = np.exp(-np.exp(nu))
    a, b, gain = size * np.cos(theta), size * np.sin(theta), np.sqrt(1 - size**2)
    re, im = a * re - b * im + x @ (B[0] * gain), b * re + a * im + gain * (x @ B[1])
    return {"re": re, "im": im, "y": re @ out[0] - im @ out[1] + x}


def rwkv(x, last, a, b, mix, W, decay, bonus):
    k, v, r = ((x * mix[i] + last * (1 - mix[i])) @ W[i] for i in range(3))
    now, kept = np.exp(bonus + k), np.exp(-np.exp(decay))
    y = expit(r) * (a + now * v) / (b + now)
    return {"last": x, "a": kept * a + np.exp(k) * v, "b": kept * b + np.exp(k), "y": y}


def mamba(x, window, h, taps, W, A, skip):
    window = np.concatenate([window[:, 1:], x[:, None]], 1)
    u = (window * taps).sum(1)
    u = u * expit(u)
    rate, B, read = np.split(u @ W, [C, C + S], -1)
    rate = softplus(rate)[..., None]
    h = np.exp(-rate * np.exp(A)) * h + rate * B[:, None] * u[..., None]
    return {"window": window, "h": h, "y": (h * read[:, None]).sum(-1) + skip * u}


def attending(x, h, context, is_real, Q, K, v, W):
    """Bahdanau's decoder, over a context with padding."""
    scores = np.where(is_real, np.tanh(context @ K + (h @ Q)[:, None]) @ v, -9)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    read = np.einsum("ns,nsc->nc", weights, context)
    return {"h": np.tanh(np.concatenate([x, read, h], -1) @ W), "weights": weights}


def stacked(x, h, W, U):
    """Two layers in one state, with an output that no weight touches."""
    low = np.tanh(x @ W + h[:, 0] @ U[0])
    high = np.tanh(low @ U[1] + h[:, 1] @ U[2])
    return {"h": np.stack([low, high], 1), "y": high, "before": h, "x2": x}


def ring(x, h, W):
    """A delay line, whose columns all move by one."""
    return {"h": np.concatenate([np.tanh(x @ W + h.mean(-1, keepdims=True)), h[:, :-1]], -1)}


def swapping(x, a, b, spare, gain, unused):
    """Scalars for states, which change places."""
    return {"a": b, "b": a * gain + x, "spare": np.ones_like(spare), "y": a > b}


def stateless(x, W):
    return {"y": np.tanh(x @ W) @ W.T, "constant": np.broadcast_to(W[0], (x.shape[0], H))}


def by_row(x, h, A, scale):
    """Each row has a matrix of its own, and the state is read across its columns."""
    h = np.tanh(h.swapaxes(1, 2) @ A + x[:, None, :S] * scale[:, None, None])
    return {"h": h, "y": h.max(1), "trace": h[:, 0, 0]}


def interleaved(x, h, W, V):
    """Gates that take turns in their weight's columns, and a weight that needs a copy."""
    h = expit(h @ W[:, ::2]) * np.tanh(h @ W[::-1, 1::2] + x @ V.T.reshape(C, H))
    return {"h": h * W[:, 0]}


X = {"x": (C,)}
BY_HEAD = (HEADS, D)
CELLS = {
    gru: (X, {"h": (H,)}, {"W": (3 * H, C), "U": (3 * H, H), "b": (3 * H,), "c": (3 * H,)}),
    projected_lstm: (
        X,
        {"h": (S,), "c": (H,)},
        {"W": (C + S, 4 * H), "peep": (3, H), "P": (H, S), "head": (S, H)},
    ),
    slstm: (
        X,
        {"h": (H,), "c": BY_HEAD, "n": BY_HEAD, "m": BY_HEAD},
        {"W": (C, 4 * H), "R": (HEADS, D, 4 * D)},
    ),
    mlstm: (
        X,
        {"M": (HEADS, D, D), "n": BY_HEAD, "m": (HEADS,)},
        {"W": (C, 3 * H), "gates": (C, 2 * HEADS)},
    ),
    delta_rule: (X, {"M": (H, H)}, {"W": (C, 3 * H), "rate": (C,)}),
    lru: (
        X,
        {"re": (H,), "im": (H,)},
        {"B": (2, C, H), "out": (2, H, C), "nu": (H,), "theta": (H,)},
    ),
    rwkv: (
        X,
        {"last": (C,), "a": (H,), "b": (H,)},
        {"mix": (3, C), "W": (3, C, H), "decay": (H,), "bonus": (H,)},
    ),
    mamba: (
        X,
        {"window": (4, C), "h": (C, S)},
        {"taps": (4, C), "W": (C, C + 2 * S), "A": (C, S), "skip": (C,)},
    ),
    attending: (
        X,
        {"h": (H,)},
        {"Q": (H, H), "K": (D, H), "v": (H,), "W": (C + D + H, H)},
        {"context": (S, D), "is_real": ("bool", S)},
    ),
    stacked: (X, {"h": (2, H)}, {"W": (C, H), "U": (3, H, H)}),
    ring: (X, {"h": (70,)}, {"W": (C, 1)}),
    swapping: ({"x": ()}, {"a": (), "b": (), "spare": (2,)}, {"gain": (), "unused": (3,)}),
    interleaved: (X, {"h": (H,)}, {"W": (H, 2 * H), "V": (C, H)}),
    stateless: (X, {}, {"W": (C, H)}),
    by_row: (X, {"h": (S, S)}, {}, {"A": (S, S), "scale": ()}),
}
NAMES = {step.__name__: step for step in CELLS}


def zoo_desc(name, **options):
    return desc_of(NAMES[name], *CELLS[NAMES[name]], **options)
