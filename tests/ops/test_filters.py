"""Folding a batch norm, and quantizing a filter, on values worked out by hand."""

import numpy as np
import pytest

import pydnn
from tests.support.operators import run


def test_folding():
    *statistics, own = np.float64([[6], [1], [5], [3], [7]])
    scale, bias = pydnn.fold_batch_norm(*statistics, epsilon=1, bias=own)
    assert (scale.tolist(), bias.tolist()) == ([3], [7])
    assert scale.dtype == bias.dtype == np.float32


def test_ties_round_away_from_zero_under_one_scale():
    codes, attr = pydnn.quantize_filter(np.float32([[-254, 1, -1, 5], [0.999, 253, 0, -5]]))
    assert codes.dtype == np.int8
    assert codes.tolist() == [[-127, 1, -1, 3], [0, 127, 0, -3]]
    assert attr.weights_scales == (0.5,)


@pytest.mark.parametrize("impl", ["jit", "ref"])
def test_a_filter_of_zeros_gives_the_bias(impl):
    codes, attr = pydnn.quantize_filter(np.zeros((2, 3), "f"))
    x, bias = np.ones((1, 3), "f"), np.float32([4, 5])
    desc = pydnn.InnerProductDesc(x, codes, with_bias=True)
    assert run(desc, attr, impl, src=x, weights=codes, bias=bias).tolist() == [[4, 5]]


@pytest.mark.parametrize("impl", ["jit", "ref"])
@pytest.mark.parametrize("declared", [False, True])
def test_none_leaves_a_fused_tensor_out(declared, impl):
    x, weights = np.float32([[1, 2, 3]]), np.float32([[1, 0, 1], [0, -2, 0]])
    flags = dict.fromkeys(["with_scale", "with_bias", "with_residual"], declared)
    pd = pydnn.inner_product_pd(pydnn.InnerProductDesc(x, weights, **flags), impl=impl)
    y = pd.create().execute(src=x, weights=weights, scale=None, bias=None, residual=None)["dst"]
    assert y.tolist() == [[4, -4]]
