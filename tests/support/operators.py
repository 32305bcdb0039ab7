"""Inputs in every kind of memory, and the comparison of the operators' two implementations."""

import numpy as np

from pydnn import MemoryDesc, ops, reorder
from tests.support.guarded import Fenced, guarded

PDS = {
    ops.AddDesc: ops.add_pd,
    ops.BatchNormDesc: ops.batch_norm_pd,
    ops.ConcatDesc: ops.concat_pd,
    ops.ConvDesc: ops.conv_pd,
    ops.InnerProductDesc: ops.inner_product_pd,
    ops.L2NormDesc: ops.l2_norm_pd,
    ops.PoolDesc: ops.pool_pd,
    ops.ReluDesc: ops.relu_pd,
    ops.ReorderDesc: ops.reorder_pd,
    ops.SoftmaxDesc: ops.softmax_pd,
}
# "last" and "first" say where the channels are. All but the gapped ones touch an unreadable page.
PLACES = ["last", "first", "last_at_start", "last_gaps", "first_gaps", "reversed", "strided", "odd"]


def pd_of(desc, attr=None, impl=None):
    return PDS[type(desc)](desc, attr, impl)


def run(desc, attr=None, impl=None, **args):
    return pd_of(desc, attr, impl).create().execute(**args)["dst"]


def md(*dims, dtype="f32"):
    return MemoryDesc(dims, dtype)


def inputs_of(pd, seed=0):
    rng, arrays = np.random.default_rng(seed), {}
    for name in pd.inputs:
        dims, dtype = pd.md(name).dims, pd.md(name).dtype
        values = rng.integers(-127, 128, dims) if dtype == "s8" else rng.normal(size=dims)
        arrays[name] = (abs(values) + 0.1 if name == "variance" else values).astype(dtype.numpy)
    return arrays


def placed(array, place):
    """The same values in other memory, and a check that its surroundings are untouched."""
    is_last = place.startswith("last") and array.ndim > 2
    source, is_intact = np.moveaxis(array, 1, -1) if is_last else array, lambda: True
    if place.endswith("gaps"):
        fenced = Fenced(source.shape, source.dtype)
        copy, is_intact = fenced.array, fenced.is_intact
    elif place == "reversed":
        copy = np.flip(guarded(source))
    elif place == "strided":
        copy = guarded(np.stack([source, source], -1))[..., 1]
    elif place == "odd":
        memory = guarded(np.zeros(source.nbytes + 1, np.uint8), at_start=True)
        copy = np.ndarray(source.shape, source.dtype, memory, 1)
    else:
        copy = guarded(source, at_start=place.endswith("start"))
    copy[...] = source
    return np.moveaxis(copy, -1, 1) if is_last else copy, is_intact


def assert_close(got, want):
    """Sums in f32 err relative to the tensor's scale; f16 adds one unit in the last place."""
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    scale = np.abs(want[np.isfinite(want)].astype(np.float64)).max(initial=1.0)
    rtol = 2.0**-10 if want.dtype == np.float16 else 0
    np.testing.assert_allclose(got.astype(np.float64), want, rtol=rtol, atol=4e-6 * scale)


def assert_jit_equals_ref(desc, attr=None, place="last", packs=True, inputs=None):
    """`place` is one of `PLACES`, or a function that gives one for each tensor's name."""
    jit, where = pd_of(desc, attr, "jit"), place if callable(place) else lambda name: place
    inputs = inputs or inputs_of(jit)
    want = run(desc, attr, "ref", **inputs)
    args = {name: placed(array, where(name))[0] for name, array in inputs.items()}
    if packs and "weights" in args:
        args["weights"] = reorder(args["weights"], jit.md("weights"))
        np.testing.assert_array_equal(args["weights"].unpack(), inputs["weights"])
    dst, is_intact = placed(np.full_like(want, 777), where("dst"))
    call = jit.create().bind(**args, dst=dst)
    for _ in range(2):  # the second call finds what the first left in the scratchpad
        assert_close(call()["dst"], want)
    assert is_intact()
