"""bf16, f16 and 8 bits."""

import itertools

import numpy as np
import pytest

import pydnn
from pydnn import Attr, MemoryDesc, RnnDesc, reorder
from pydnn.core.dtypes import DataType
from pydnn.testing.data import fitting_attr, generate
from pydnn.testing.rnn import check_implementation
from tests.support.rnn import (
    assert_close,
    assert_correct,
    assert_same,
    each_cell,
    each_impl,
    infer,
    small,
    train,
)

pytestmark = each_impl

LSTM_EXTRAS = {"with_peephole": True, "with_projection": True, "DHC": 9}


def retyped(desc, **dtypes):
    changed = {name: MemoryDesc(desc.tensors[name].dims, dtype) for name, dtype in dtypes.items()}
    return RnnDesc(desc.cell, direction=desc.direction, **desc.tensors | changed)


@each_cell
@pytest.mark.parametrize("dtype", ["bf16", "f16", "u8", "s8"])
@pytest.mark.parametrize(
    "options",
    [{"L": 8, "direction": "concat"}, {"direction": "sum", "with_lengths": True, "SLC": 7}],
    ids=["deep", "ragged"],
)
def test_every_cell(cell, dtype, options, impl):
    assert_correct(small(cell, dtype=dtype, **{"SLC": 19, "DIC": 19} | options), impl)


@pytest.mark.parametrize("dtype", ["bf16", "f16", "u8"])
@pytest.mark.parametrize(
    ("cell", "options"),
    [
        ("vanilla_rnn", {"activation": "relu"}),
        ("gru", {"activations": ["hard_sigmoid", "leaky_relu"], "clip": 0.7}),
        ("lstm", LSTM_EXTRAS | {"with_src_iter": False}),
    ],
)
def test_options(cell, options, dtype, impl):
    assert_correct(small(cell, dtype=dtype, L=4, MB=12, SLC=16, DIC=16, **options), impl)


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_narrow_bias_and_c(dtype, impl):
    desc = small("lstm", dtype=dtype, L=2, **LSTM_EXTRAS)
    assert_correct(retyped(desc, **dict.fromkeys(desc.tensors, dtype)), impl)


@pytest.mark.parametrize("dtype", ["u8", "s8"])
@pytest.mark.parametrize("wide", [*itertools.product([False, True], repeat=2)], ids=str)
def test_8_bit_configurations_with_scales_per_channel(dtype, wide, impl):
    state, layer = ("f32" if is_wide else dtype for is_wide in wide)
    desc = small("lstm", dtype=dtype, L=2, direction="sum", **LSTM_EXTRAS)
    desc = retyped(desc, src_iter=state, dst_iter=state, dst_layer=layer)
    report = check_implementation(desc, generate(desc, 0, fitting_attr(desc, True, True)), impl)
    assert report, report


@each_cell
@pytest.mark.parametrize(("dtype", "share"), [("bf16", 0.03), ("f16", 0.004), ("u8", 0.04)])
def test_close_to_f32_on_the_same_values(cell, dtype, share, impl):
    options = {"L": 2, **(LSTM_EXTRAS if cell == "lstm" else {})}
    desc, wide = small(cell, dtype=dtype, **options), small(cell, **options)
    attr = fitting_attr(desc, True, True)
    narrow = generate(desc, 0, attr).inputs
    got = infer(desc, narrow, impl, attr)["dst_layer"]
    want = infer(wide, generate(wide).inputs, "ref")["dst_layer"]
    assert got.dtype == desc.dtype.numpy
    assert np.abs(reorder(got, wide.dst_layer, attr) - want).max() <= share


@pytest.mark.parametrize("dtype", ["bf16", "f16", "u8"])
def test_the_state_is_rounded_after_each_step(dtype, impl):
    desc = small("lbr_gru", T=6, dtype=dtype)
    inputs, _, attr = generate(desc)
    whole, state = infer(desc, inputs, impl, attr), inputs["src_iter"]
    for x in inputs["src_layer"]:
        step = inputs | {"src_layer": x[None], "src_iter": state}
        state = infer(small("lbr_gru", T=1, dtype=dtype), step, impl, attr)["dst_iter"]
    assert_same(whole, {"dst_iter": state})


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_a_narrow_workspace_serves_the_reference(dtype, impl):
    desc = small("gru", dtype=dtype, L=2)
    inputs, diff_dst, _ = generate(desc)
    got = train(desc, inputs, diff_dst, impl)
    assert got["diff_weights_iter"].dtype == np.float32
    assert_close(got, train(desc, inputs, diff_dst, impl, "ref"), 2**-8)


def test_direction_sum_counts_the_shift_once_and_padding_is_the_code_of_zero(impl):
    concat, summed = (
        small(dtype="u8", direction=direction, with_lengths=True) for direction in ("concat", "sum")
    )
    inputs, _, attr = generate(concat)
    inputs["lengths"][:] = [3, 3, 0, 2]
    a, b = np.split(infer(concat, inputs, impl, attr)["dst_layer"].astype(int), 2, -1)
    got = infer(summed, inputs, impl, attr)["dst_layer"]
    assert (got == np.clip(a + b - attr.data_shift, 0, 255)).all()
    assert (got[:, 2] == attr.data_shift).all() and (got[2, 3] == attr.data_shift).all()


def test_an_f32_state_is_quantized_first_and_f32_outputs_are_dequantized(impl):
    codes = small(dtype="u8")
    reals = retyped(codes, src_iter="f32", dst_iter="f32", dst_layer="f32")
    inputs, _, attr = generate(reals)
    quantized = inputs | {"src_iter": reorder(inputs["src_iter"], codes.src_iter, attr)}
    want = {
        n: reorder(x, reals.tensors[n], attr)
        for n, x in infer(codes, quantized, impl, attr).items()
    }
    assert_close(infer(reals, inputs, impl, attr), want, 1e-6)


@pytest.mark.parametrize(("dtype", "code"), [("u8", 255), ("s8", -128)])
def test_8_bit_products_do_not_saturate(dtype, code, impl):
    desc = small(
        "vanilla_rnn",
        dtype=dtype,
        SLC=64,
        linear_scales=[1],
        T=1,
        with_src_iter=False,
        with_bias=False,
    )
    inputs = {name: np.full_like(x, 127) for name, x in generate(desc).inputs.items()}
    inputs["src_layer"][...] = code
    attr = Attr(weights_scales=127 * 64 * abs(code) / 100)
    assert (infer(desc, inputs, impl, attr)["dst_layer"] == np.sign(code) * 100).all()


@pytest.mark.parametrize("fpmath", ["bf16", "f16"])
def test_fpmath_rounds_the_matrices_and_nothing_else(impl, fpmath):
    desc, attr = small(), Attr(fpmath=fpmath)
    report = check_implementation(desc, data := generate(desc, 0, attr), impl)
    assert report, report
    narrow = DataType(fpmath).numpy
    matrices = {name: data.inputs[name] for name in ("weights_layer", "weights_iter")}
    rounded = {name: matrix.astype(narrow).astype("f") for name, matrix in matrices.items()}
    got, want, exact = (
        infer(desc, data.inputs | weights, impl, its_attr)["dst_layer"]
        for weights, its_attr in ((matrices, attr), (rounded, None), (matrices, None))
    )
    assert np.abs(got - want).max() < 1e-6 < 1e-5 < np.abs(got - exact).max()
    packed = pydnn.reorder(
        matrices["weights_iter"], pydnn.rnn_fwd_pd(desc, attr=attr, impl=impl).md("weights_iter")
    )
    inputs = data.inputs | {"weights_iter": packed}
    assert np.array_equal(infer(desc, inputs, impl, None)["dst_layer"], exact)
