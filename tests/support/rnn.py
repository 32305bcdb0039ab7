"""Short ways to describe, fill and run an RNN problem."""

import json
from pathlib import Path

import numpy as np
import pytest

import pydnn
from pydnn.testing.data import generate
from pydnn.testing.rnn import check_implementation

DATA = Path(__file__).parent.parent / "data"
CELLS = ("vanilla_rnn", "lstm", "gru", "lbr_gru", "augru", "lbr_augru")
DIRECTIONS = ("left2right", "right2left", "concat", "sum")
WEIGHTS = ("weights_layer", "weights_iter", "weights_peephole", "weights_projection", "bias")

each_impl = pytest.mark.parametrize("impl", ["ref", "jit"])
each_cell = pytest.mark.parametrize("cell", CELLS)


def small(cell="gru", **options):
    sizes = {"T": 3, "MB": 4, "SLC": 5, "DIC": 5}
    return pydnn.RnnDesc.from_sizes(cell, **sizes | options)


def infer(desc, inputs, impl, attr=None):
    return pydnn.rnn_fwd_pd(desc, attr=attr, impl=impl).create().execute(**inputs)


def primitives(desc, impl, backward_impl=None, overwrite=False):
    fwd_pd = pydnn.rnn_fwd_pd(desc, "forward_training", impl=impl)
    return fwd_pd.create(), pydnn.rnn_bwd_pd(fwd_pd, overwrite, backward_impl or impl).create()


def train(desc, inputs, diff_dst, impl, backward_impl=None):
    """The dst tensors and the gradients."""
    forward, backward = primitives(desc, impl, backward_impl)
    dst = forward.execute(**inputs)
    gradients = backward.execute(**inputs, **dst, **diff_dst)
    del dst["workspace"]
    return dst | gradients


def as_users_kernels(desc, impl="ref"):
    """A forward and a backward function without a workspace."""
    forward, backward = primitives(desc, impl)

    def users_backward(**tensors):
        inputs = {n: x for n, x in tensors.items() if not n.startswith(("dst", "diff"))}
        return backward.execute(**tensors, workspace=forward.execute(**inputs)["workspace"])

    return forward.execute, users_backward


def assert_correct(desc, impl, full=False):
    report = check_implementation(desc, generate(desc), impl, full=full)
    assert report, report


def assert_close(got, want, share=1e-5):
    """Each tensor of `want`, within a share of its largest value."""
    for name, values in want.items():
        values = values.astype(np.float64)
        atol = share * np.abs(values).max(initial=0)
        assert got[name].shape == values.shape, name
        np.testing.assert_allclose(got[name].astype(np.float64), values, 0, atol, False, name)


def assert_same(got, want):
    for name, values in want.items():
        assert got[name].dtype == values.dtype, name
        np.testing.assert_array_equal(got[name].astype(float), values.astype(float), name)


def golden_files(folder):
    return sorted(path.stem for path in (DATA / folder).glob("*.npz"))


def golden(folder, name):
    """A file's descriptor options, its given tensors, and the wanted ones."""
    with np.load(DATA / folder / f"{name}.npz") as file:
        given = dict(file)
    options = json.loads(str(given.pop("options")))
    want = {key[5:]: given.pop(key) for key in list(given) if key.startswith("want_")}
    return options, given, want
