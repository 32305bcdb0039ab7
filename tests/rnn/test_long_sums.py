"""8-bit sums at the end of 32 bits, and float sums so long that they could drift."""

import numpy as np
import pytest

import pydnn
from pydnn.testing.data import generate
from pydnn.testing.oracle import Oracle
from pydnn.testing.report import Report
from tests.support.rnn import infer, small


@pytest.mark.parametrize(("dtype", "code"), [("u8", 255), ("s8", 127)])
@pytest.mark.parametrize(("SLC", "family"), [(65_789, "jit"), (70_000, "ref")])
def test_the_largest_8_bit_sums_do_not_wrap(dtype, code, SLC, family):
    desc = small("vanilla_rnn", T=1, MB=2, SLC=SLC, DIC=4, dtype=dtype, activation="logistic")
    attr = pydnn.Attr(data_scale=100, weights_scales=code / 100 * 128 * (SLC + 4) / 0.8)
    pd = pydnn.rnn_fwd_pd(desc, attr=attr)
    values = {"src_layer": code, "src_iter": code, "weights_layer": -128, "weights_iter": -128}
    inputs = {n: np.full(pd.md(n).dims, v, pd.md(n).dtype.numpy) for n, v in values.items()}
    assert pd.impl_name.startswith(family)
    assert (pd.create().execute(**inputs, bias=None)["dst_layer"] == 31).all()  # σ(−0.8)


@pytest.mark.parametrize("sizes", [{"SLC": 65_789}, {"DHC": 65_794, "with_projection": True}])
def test_the_jit_names_its_limit_for_8_bit_sums(sizes):
    with pytest.raises(pydnn.Unimplemented, match=r"at most 65793 channels.*got 65794"):
        pydnn.rnn_fwd_pd(small("lstm", dtype="u8", **sizes), impl="jit")


@pytest.mark.parametrize("MB", [1, 8])
def test_a_million_like_channels_do_not_drift(MB):
    desc = small("vanilla_rnn", T=1, MB=MB, SLC=1_000_000, activation="relu", with_bias=False)
    pd = pydnn.rnn_fwd_pd(desc, impl="jit")
    y = pd.create().execute(**{name: np.full(pd.md(name).dims, 0.1, "f") for name in pd.inputs})
    np.testing.assert_allclose(y["dst_layer"], 10_000.05, rtol=1e-4)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_a_deep_input_product_takes_each_channel_once(dtype):
    data = generate(desc := small(T=2, MB=3, SLC=8195, DIC=9, dtype=dtype))
    report = Report(Oracle(desc, data).check_outputs(infer(desc, data.inputs, "jit")))
    assert report, report
