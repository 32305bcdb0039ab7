import pickle

import numpy as np
import pytest

import pydnn
from pydnn import Attr, InvalidArguments, MemoryDesc, reorder
from pydnn.testing.data import generate
from tests.support.rnn import infer, small

pytestmark = pytest.mark.filterwarnings("error")


def converted(values, dtype, attr=None, source=np.float32):
    return reorder(np.array(values, source), MemoryDesc([len(values)], dtype), attr).tolist()


@pytest.mark.parametrize("tag", ["tnc", "ntc"])
def test_the_result_is_a_copy_in_the_layout(tag):
    x, md = np.arange(24, dtype=np.float32).reshape(2, 3, 4), MemoryDesc((2, 3, 4), "f32", tag)
    y = reorder(x, md)
    assert (y == x).all() and MemoryDesc.of("y", y) == md and not np.shares_memory(x, y)


def test_narrow_floats_round_to_even():
    assert converted([1 + 2**-8, 1 + 3 * 2**-8], "bf16") == [1, 1 + 2**-6]
    assert converted([1 + 2**-11, 1e6], "f16") == [1, np.inf]


def test_quantizing_rounds_to_even_and_saturates():
    attr = Attr(data_scale=2, data_shift=10)
    values = [0.25, 0.75, -100, 3e38, np.inf, np.nan]
    assert converted(values, "u8", attr) == [10, 12, 0, 255, 255, 10]
    assert converted(values, "s8", attr) == [10, 12, -128, 127, 127, 10]
    assert converted([0, 10, 255], "f32", attr, np.uint8) == [-5, 0, 122.5]


def test_integers_saturate():
    assert converted([-300, 5, 300], "s8", source=np.int32) == [-128, 5, 127]


def test_weights_have_a_scale_for_each_gate_and_unit_and_no_shift():
    attr = Attr(data_shift=50, weights_scales=[[1, 2], [3, 4], [5, 6]])
    ones = np.ones((1, 1, 2, 3, 2), np.float32)
    codes = reorder(ones, MemoryDesc(ones.shape, "s8"), attr)
    assert (codes == [[1, 2], [3, 4], [5, 6]]).all()
    assert (reorder(codes, MemoryDesc(ones.shape), attr) == ones).all()


@pytest.mark.parametrize("impl", ["ref", "jit"])
def test_a_projection_has_scales_of_its_own(impl):
    attr = Attr(weights_scales=9, weights_projection_scales=[1, 2, 3, 4, 5])
    desc = small("lstm", dtype="u8", with_projection=True)
    md = pydnn.rnn_fwd_pd(desc, attr=attr, impl=impl).md("weights_projection")
    codes = reorder(reorder(np.ones(md.dims, np.float32), md, attr), desc.weights_projection)
    assert (codes == [1, 2, 3, 4, 5]).all()


def test_weights_packed_for_the_jit_are_a_copy_that_survives_pickling():
    weights = generate(small()).inputs["weights_iter"]
    want, md = weights.copy(), pydnn.rnn_fwd_pd(small(), impl="jit").md("weights_iter")
    packed = reorder(weights, md)
    weights[...] = 0
    assert packed.md == md and not isinstance(packed, np.ndarray)
    assert (reorder(pickle.loads(pickle.dumps(packed)), MemoryDesc(md.dims)) == want).all()


def test_the_jit_refuses_weights_quantized_with_other_scales():
    desc = small(dtype="u8")
    inputs, _, attr = generate(desc)
    md = pydnn.rnn_fwd_pd(desc, attr=attr, impl="jit").md("weights_iter")
    inputs["weights_iter"] = reorder(np.ones(md.dims, np.float32), md, Attr(weights_scales=3))
    with pytest.raises(InvalidArguments, match="other scales"):
        infer(desc, inputs, "jit", attr)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros(3), MemoryDesc((4,))), r"array: expected shape \(4,\), got \(3,\)"),
        (([0.0], MemoryDesc((1,))), "array: expected a NumPy array"),
        ((np.zeros(1, complex), MemoryDesc((1,))), "complex128"),
        ((np.zeros(1), (1,)), "md: expected a MemoryDesc"),
        ((np.zeros(1), MemoryDesc((1,)), 2.0), "attr: expected a pydnn.Attr"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(InvalidArguments, match=message):
        reorder(*arguments)


def test_attrs_are_values():
    assert len({Attr(weights_scales=np.array([[1, 2]])), Attr(weights_scales=[1.0, 2.0])}) == 1
    assert Attr(data_scale=0.1).data_scale == np.float32(0.1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("data_scale", 0),
        ("data_scale", 1e-60),
        ("data_scale", "2"),
        ("data_shift", np.inf),
        ("weights_scales", []),
        ("weights_scales", [1, -1]),
        ("weights_projection_scales", np.nan),
        ("fpmath", "fast"),
    ],
)
def test_bad_attrs(name, value):
    with pytest.raises(InvalidArguments, match=f"{name}: expected"):
        Attr(**{name: value})
