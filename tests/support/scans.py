"""Small cells, and both passes of one."""

import numpy as np
from scipy.special import expit

import pydnn
from pydnn import MemoryDesc


def desc_of(step, inputs, states, weights, rows=None, T=3, MB=2, dtype="f32", **options):
    """From the shapes of one row. A shape that starts with a type's name has that type."""

    def described(shapes, *leading):
        typed = {n: s if s and isinstance(s[0], str) else (dtype, *s) for n, s in shapes.items()}
        return {
            name: MemoryDesc((*leading, *shape), kind) for name, (kind, *shape) in typed.items()
        }

    return pydnn.ScanDesc(
        step,
        inputs=described(inputs, T, MB),
        states=described(states, MB),
        rows=described(rows or {}, MB),
        weights=described(weights),
        **options,
    )


def normed(x, reset, h, context, W, U, gain):
    z = np.concatenate([x, context], -1) @ W + np.where(reset, 0, h) @ U
    z = (z - z.mean(-1, keepdims=True)) / np.sqrt(z.var(-1, keepdims=True) + 1e-5)
    u, o = np.split(z * gain, 2, axis=-1)
    h = expit(u) * h + (1 - expit(u)) * np.tanh(o)
    return {"h": h, "y": h, "score": o.sum(-1)}


def normed_desc(H=19, **options):
    """One tensor of each kind, and a reduction inside the step."""
    weights = {"W": (7, 2 * H), "U": (H, 2 * H), "gain": (2 * H,)}
    inputs = {"x": (5,), "reset": ("bool", 1)}
    return desc_of(normed, inputs, {"h": (H,)}, weights, {"context": (2,)}, **options)


def both_passes(desc, arguments, seeds, impl=None, **options):
    """Results and gradients."""
    fwd_pd = pydnn.scan_fwd_pd(desc, "forward_training", impl=impl, **options)
    results = fwd_pd.create().execute(**arguments)
    gradients = pydnn.scan_bwd_pd(fwd_pd).create().execute(**arguments, **results, **seeds)
    del results["workspace"]
    return results | gradients


def assert_close(got, want, bound=2e-5):
    for name, array in want.items():
        scale = np.abs(array).max(initial=1)
        np.testing.assert_allclose(got[name], array, 0, bound * scale, False, err_msg=name)
