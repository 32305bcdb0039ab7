"""Each operator against PyTorch in float64, in both implementations, types and layouts."""

import numpy as np
import pytest

import pydnn
from tests.support.operators import assert_close, inputs_of, md, pd_of, placed, run

pytestmark = pytest.mark.frameworks


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def F(torch):
    return torch.nn.functional


@pytest.fixture(params=["f32", "f16"])
def dtype(request):
    return request.param


@pytest.fixture
def check(torch):
    """`expected` takes the inputs by name, as float64 tensors."""

    def checking(desc, expected, attr=None, **given):
        inputs = inputs_of(pd_of(desc, attr)) | given
        want = expected(**{name: torch.tensor(x.astype("d")) for name, x in inputs.items()})
        want = want.numpy().astype(desc.dst.dtype.numpy)
        for impl, place in ("jit", "first"), ("jit", "last"), ("ref", "last"):
            args = {name: placed(array, place)[0] for name, array in inputs.items()}
            dst = placed(np.full_like(want, np.nan), place)[0]
            assert_close(run(desc, attr, impl, **args, dst=dst), want)

    return checking


@pytest.mark.parametrize(
    ("src", "weights", "strides", "padding", "dilations", "groups"),
    [
        ((2, 13, 50), (20, 13, 5), 2, 2, 3, 1),
        ((3, 19, 31), (19, 1, 7), 1, 3, 1, 19),
        ((1, 3, 19, 23), (21, 3, 7, 7), 2, 3, 1, 1),
        ((2, 19, 7, 5), (37, 19, 1, 1), 1, 0, 1, 1),
        ((2, 15, 11, 14), (18, 5, 3, 2), (2, 1), (1, 2), (1, 3), 3),
        ((2, 37, 13, 10), (37, 1, 2, 3), (1, 2), (0, 1), (2, 1), 37),
        ((1, 6, 8, 9), (12, 1, 3, 3), 1, 1, 1, 6),
    ],
)
def test_convolution(check, F, dtype, src, weights, strides, padding, dilations, groups):
    window = {"strides": strides, "padding": padding, "dilations": dilations}
    tensors = md(*src, dtype=dtype), md(*weights, dtype=dtype)
    conv = F.conv1d if len(src) == 3 else F.conv2d
    check(
        pydnn.ConvDesc(*tensors, groups=groups, with_bias=True, **window),
        lambda src, weights, bias: conv(src, weights, bias, *window.values(), groups),
    )


def test_convolution_with_padding_on_one_side(check, F):
    desc = pydnn.ConvDesc(md(2, 5, 20), md(9, 5, 3), padding=[(4, 0)], dilations=2)
    check(desc, lambda src, weights: F.conv1d(F.pad(src, (4, 0)), weights, dilation=2))


@pytest.mark.parametrize("groups", [1, 18])
def test_convolution_batch_norm_residual_and_relu_in_one(check, torch, F, dtype, groups):
    gamma, beta, mean, own, variance = np.random.default_rng(1).uniform(0.2, 2, (5, 18))
    scale, bias = pydnn.fold_batch_norm(gamma, beta, mean, variance, epsilon=0.1, bias=own)

    def expected(src, weights, residual, **folded):
        y = F.conv2d(src, weights, torch.tensor(own), padding=1, groups=groups)
        y = F.batch_norm(y, *map(torch.tensor, (mean, variance, gamma, beta)), eps=0.1)
        return F.relu(y + residual)

    tensors = md(2, 18, 6, 7, dtype=dtype), md(18, 18 // groups, 3, 3)
    fused = dict.fromkeys(["with_scale", "with_bias", "with_residual", "relu"], True)
    desc = pydnn.ConvDesc(*tensors, padding=1, groups=groups, **fused)
    check(desc, expected, scale=scale, bias=bias)


@pytest.mark.parametrize(
    ("src", "weights"),
    [((1, 70), (131, 70)), ((9, 11, 3, 5), (19, 165)), ((2, 4, 7), (5, 4, 7))],
)
def test_inner_product_flattens_channel_first(check, F, dtype, src, weights):
    check(
        pydnn.InnerProductDesc(md(*src, dtype=dtype), md(*weights, dtype=dtype), with_bias=True),
        lambda src, weights, bias: F.linear(src.flatten(1), weights.flatten(1), bias),
    )


@pytest.mark.parametrize("kind", [pydnn.ConvDesc, pydnn.InnerProductDesc])
def test_int8_filters(check, torch, F, dtype, kind):
    trained = np.random.default_rng(1).normal(size=(21, 7, 3, 3)).astype("f")
    codes, attr = pydnn.quantize_filter(trained)
    step = float(abs(trained).max()) / 127
    rounded = torch.fake_quantize_per_tensor_affine(torch.tensor(trained), step, 0, -127, 127)
    desc = kind(md(2, 7, 3, 3, dtype=dtype), codes, with_bias=True)

    def expected(src, weights, bias):
        return F.conv2d(src, rounded.double(), bias).reshape(desc.dst.dims)

    check(desc, expected, attr, weights=codes)


POOLS = [
    ((2, 5, 40), 3, 2, 1),
    ((1, 37, 12, 12), 3, 2, 1),
    ((2, 19, 11, 14), (2, 5), (3, 2), (1, 2)),
    ((2, 3, 7, 9), 2, None, 0),
]


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize(("src", "kernel", "strides", "padding"), POOLS)
def test_pooling(check, F, dtype, src, kernel, strides, padding, ceil_mode):
    window, rank = {"kernel": kernel, "strides": strides, "padding": padding}, len(src) - 2

    def both(kind, ours, theirs):
        pool, x = getattr(F, f"{kind}_pool{rank}d"), md(*src, dtype=dtype)
        desc = pydnn.PoolDesc(kind, x, **window, ceil_mode=ceil_mode, **ours)
        check(desc, lambda src: pool(src, *window.values(), ceil_mode=ceil_mode, **theirs))

    both("max", {}, {})
    both("max", {"dilations": 2}, {"dilation": 2})
    both("avg", {}, {})
    both("avg", {"count_padding": False}, {"count_include_pad": False})


def test_global_pooling(check, F, dtype):
    src = md(2, 37, 9, 7, dtype=dtype)
    check(pydnn.PoolDesc("avg", src), lambda src: F.adaptive_avg_pool2d(src, 1))
    check(pydnn.PoolDesc("max", src), lambda src: F.adaptive_max_pool2d(src, 1))


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("dims", [(3, 19), (2, 19, 33), (2, 19, 5, 7)])
def test_batch_norm_and_add(check, F, dtype, dims, relu):
    src, last = md(*dims, dtype=dtype), F.relu if relu else lambda y: y

    def normalized(src, scale, shift, mean, variance):
        return last(F.batch_norm(src, mean, variance, scale, shift, eps=0.01))

    check(pydnn.BatchNormDesc(src, epsilon=0.01, relu=relu), normalized)
    check(pydnn.AddDesc(src, src, relu=relu), lambda src_0, src_1: last(src_0 + src_1))


def test_relu(check, F, dtype):
    check(pydnn.ReluDesc(md(2, 19, 5, 7, dtype=dtype)), lambda src: F.relu(src))


@pytest.mark.parametrize("axis", [0, 1, 2, -1])
def test_operators_along_an_axis(check, torch, F, dtype, axis):
    dims = [2, 19, 5, 37]
    src = md(*dims, dtype=dtype)
    check(pydnn.SoftmaxDesc(src, axis=axis), lambda src: F.softmax(src, axis))
    check(pydnn.L2NormDesc(src, axis=axis), lambda src: F.normalize(src, dim=axis))
    dims[axis] = 3
    desc = pydnn.ConcatDesc([src, md(*dims, dtype=dtype), src], axis=axis)
    check(desc, lambda **sources: torch.cat(list(sources.values()), axis))


def test_default_axes_and_epsilon(check, F):
    src = md(2, 19, 5)
    check(pydnn.SoftmaxDesc(src), lambda src: F.softmax(src, 2))
    desc = pydnn.L2NormDesc(src, epsilon=0.5)
    check(desc, lambda src: src * (0.5 + src.square().sum(1, keepdim=True)).rsqrt())


def test_values_that_are_not_finite(check, F):
    x = np.random.default_rng(0).normal(size=(4, 3, 20)).astype("f")
    x[0, 0, 3], x[1, 1, 19], x[2, 2, 0], x[3] = np.nan, np.inf, -np.inf, 1e4 * x[3]
    check(pydnn.ReluDesc(x), lambda src: F.relu(src), src=x)
    check(pydnn.SoftmaxDesc(x), lambda src: F.softmax(src, -1), src=x)
    check(pydnn.PoolDesc("max", x, kernel=2), lambda src: F.max_pool1d(src, 2), src=x)


def test_conversions_round_as_pytorch_does(torch):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(2, 19, 5, 7)) * 10.0 ** rng.integers(-9, 6, (2, 19, 5, 7))).astype("f")
    want = torch.tensor(x).to(torch.float16, memory_format=torch.channels_last)
    there = pydnn.ReorderDesc(x, pydnn.MemoryDesc(x.shape, "f16", "acdb"))
    half = run(there, src=x)
    assert half.strides == want.numpy().strides
    np.testing.assert_array_equal(half, want.numpy(), strict=True)
    back = run(pydnn.ReorderDesc(half, x), src=half)
    assert back.flags.c_contiguous
    np.testing.assert_array_equal(back, want.float().numpy(), strict=True)
