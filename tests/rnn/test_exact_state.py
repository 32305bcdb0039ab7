"""`Attr(exact_state=True)`: 8-bit products, with h carried on in f32."""

import dataclasses

import numpy as np
import pytest

import pydnn
from pydnn.core.dtypes import DataType
from pydnn.testing.data import fitting_attr, generate


def with_real_states(desc):
    names = ("src_iter", "dst_iter", "dst_layer")
    real = {name: desc.tensors[name].replace(dtype=DataType.f32) for name in names}
    return pydnn.RnnDesc(desc.cell, direction=desc.direction, **desc.tensors | real)


@pytest.mark.parametrize("cell", ["gru", "lbr_gru", "lstm"])
@pytest.mark.parametrize("has_real_states", [False, True])
def test_the_kernels_agree_with_the_reference(cell, has_real_states):
    desc = pydnn.RnnDesc.from_sizes(cell, T=3, MB=4, SLC=9, DIC=9, L=2, direction="sum", dtype="u8")
    desc = with_real_states(desc) if has_real_states else desc
    attr = dataclasses.replace(fitting_attr(desc), exact_state=True)
    inputs = generate(desc, 0, attr).inputs
    got, want = (
        pydnn.rnn_fwd_pd(desc, attr=attr, impl=impl).create().execute(**inputs)
        for impl in ("jit", "ref")
    )
    for name in want:  # a tie may round either way, and disturbs what follows in its row
        assert np.isclose(got[name], want[name], rtol=0, atol=1e-5).mean() > 0.7, name


@pytest.mark.parametrize("impl", ["jit", "ref"])
@pytest.mark.parametrize(("exact_state", "want"), [(False, 0), (True, 1 - 0.999**100)])
def test_steps_of_less_than_half_a_code_add_up(impl, exact_state, want):
    desc = pydnn.RnnDesc.from_sizes("gru", T=100, MB=1, SLC=1, DIC=1, dtype="u8")
    attr = pydnn.Attr(data_scale=100, exact_state=exact_state)
    pd = pydnn.rnn_fwd_pd(with_real_states(desc), attr=attr, impl=impl)
    args = {
        name: np.zeros(pd.desc.tensors[name].dims, pd.md(name).dtype.numpy) for name in pd.inputs
    }
    args["bias"][0, 0, :, 0] = np.log(999), 0, 20  # u = 0.999, and the candidate is 1
    assert pd.create().execute(**args)["dst_iter"].item() == pytest.approx(want, abs=1e-4)
