"""Any valid descriptor, in any layout."""

import numpy as np
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import pydnn
from pydnn import MemoryDesc, RnnDesc
from pydnn.rnn.activations import PARAMETERS
from pydnn.testing.data import generate
from pydnn.testing.rnn import check_implementation
from tests.support.breadth import examples
from tests.support.rnn import CELLS, DIRECTIONS, train

CHANNELS = st.sampled_from([1, 2, 7, 8, 15, 16, 17, 33, 65])
SELDOM = st.sampled_from([False, False, False, True])


@st.composite
def layouts(draw, md):
    """Any order of the axes, with gaps between rows."""
    if not draw(SELDOM):
        return md
    strides, step = [0] * len(md.dims), draw(st.integers(1, 2))
    for axis in draw(st.permutations(range(len(md.dims)))):
        strides[axis] = step
        step = step * max(md.dims[axis], 1) + draw(st.integers(0, 3))
    return MemoryDesc(md.dims, md.dtype, strides=strides)


@st.composite
def descriptors(draw, dtypes):
    cell, L, DIC = draw(st.sampled_from(CELLS)), draw(st.integers(1, 3)), draw(CHANNELS)
    sizes = {
        "T": draw(st.sampled_from([2, 1, 3, 6, 0])),
        "MB": draw(st.sampled_from([3, 1, 2, 8, 13, 0])),
        "L": L,
        "DIC": DIC,
        "SLC": DIC if L > 1 else draw(CHANNELS),
        "dtype": draw(st.sampled_from(dtypes)),
        "with_lengths": draw(SELDOM),
        **{f"with_{name}": not draw(SELDOM) for name in ("bias", "src_iter", "dst_iter")},
    }
    options = {
        "direction": draw(st.sampled_from(DIRECTIONS)),
        "clip": 0.7 if draw(SELDOM) else None,
    }
    if cell == "lstm":
        sizes["with_peephole"], options["input_forget"] = draw(st.booleans()), draw(SELDOM)
        if draw(st.booleans()):
            sizes |= {"with_projection": True, "DHC": draw(CHANNELS)}
    if sizes["T"] == 1 and not cell.endswith("gru") and not sizes["with_lengths"]:
        sizes["SIC"] = draw(CHANNELS)
    if draw(SELDOM):
        roles = {"vanilla_rnn": 1, "lstm": 3}.get(cell, 2)
        options["activations"] = [draw(st.sampled_from(list(PARAMETERS))) for _ in range(roles)]
    tensors = RnnDesc.from_sizes(cell, **sizes, **options).tensors
    return RnnDesc(cell, **options, **{name: draw(layouts(md)) for name, md in tensors.items()})


@settings(max_examples=examples(40))
@given(descriptors(["f32"]), st.integers(0, 1000))
def test_jit_equals_ref(desc, seed):
    inputs, diff_dst, _ = generate(desc, seed)
    got, want = (train(desc, inputs, diff_dst, impl) for impl in ("jit", "ref"))
    for name, values in want.items():
        assert got[name].strides == values.strides
        atol = 1e-5 * np.abs(values).max(initial=1)
        np.testing.assert_allclose(got[name], values, 0, atol, False, name)


@settings(max_examples=examples(25))
@given(descriptors(["f64"]), st.integers(0, 1000))
def test_the_jit_in_f64_equals_ref_and_leaves_its_workspace(desc, seed):
    assume(desc.sizes.SIC == desc.sizes.DIC)
    inputs, diff_dst, _ = generate(desc, seed)
    got, want = (train(desc, inputs, diff_dst, impl) for impl in ("jit", "ref"))
    fwd_pd = pydnn.rnn_fwd_pd(desc, "forward_training", impl="jit")
    dst, backward = fwd_pd.create().execute(**inputs), pydnn.rnn_bwd_pd(fwd_pd, impl="ref")
    for name, values in [
        *got.items(),
        *backward.create().execute(**inputs, **dst, **diff_dst).items(),
    ]:
        np.testing.assert_allclose(values, want[name], 1e-10, 1e-11, False, name)


@settings(max_examples=examples(30))
@given(descriptors(["bf16", "f16", "u8", "s8"]), st.integers(0, 1000))
def test_the_narrow_jit_agrees_with_the_oracle(desc, seed):
    report = check_implementation(desc, generate(desc, seed), "jit", seed)
    assert report, report


@settings(max_examples=examples(60))
@given(descriptors(["f32", "f64", "bf16", "f16", "u8", "s8"]), st.integers(0, 1000))
def test_ref_agrees_with_the_oracle(desc, seed):
    report = check_implementation(desc, generate(desc, seed), "ref", seed)
    assert report, report
