"""Against automatic differentiation in float64, and against oneDNN's own 8-bit results."""

import numpy as np
import pytest

import pydnn
from tests.support.rnn import assert_close, each_impl, golden, golden_files, infer, train


def float_problem(name, dtype=np.float32):
    options, given, want = golden("rnn", name)
    given = {key: array.astype(dtype) for key, array in given.items()}
    diff_dst = {key: given.pop(key) for key in list(given) if key.startswith("diff_")}
    dst = {key.removeprefix("diff_"): diff for key, diff in diff_dst.items()}
    return pydnn.RnnDesc(**options, **given, **dst), given, diff_dst, want


def test_no_golden_file_is_missing():
    assert (len(golden_files("rnn")), len(golden_files("rnn_int8"))) == (23, 4)


@pytest.mark.parametrize("forward", ["ref", "jit"])
@pytest.mark.parametrize("backward", ["ref", "jit"])
@pytest.mark.parametrize("name", golden_files("rnn"))
def test_training(name, forward, backward):
    desc, inputs, diff_dst, want = float_problem(name)
    got = train(desc, inputs, diff_dst, forward, backward)
    assert got.keys() == want.keys()
    assert_close(got, want)


@each_impl
@pytest.mark.parametrize("name", golden_files("rnn"))
def test_inference(name, impl):
    desc, inputs, _, want = float_problem(name)
    dst = {key: array for key, array in want.items() if key.startswith("dst")}
    assert_close(infer(desc, inputs, impl), dst)


@pytest.mark.parametrize("name", golden_files("rnn"))
def test_f64(name):
    desc, inputs, diff_dst, want = float_problem(name, np.float64)
    assert_close(train(desc, inputs, diff_dst, None), want, 1e-13)


@each_impl
@pytest.mark.parametrize("name", golden_files("rnn_int8"))
def test_8_bits(name, impl):
    options, given, want = golden("rnn_int8", name)
    attr = pydnn.Attr(**{k: given.pop(k) for k in ("data_scale", "data_shift", "weights_scales")})
    for key in ("weights_layer", "weights_iter"):
        given[key] = pydnn.reorder(given[key], pydnn.MemoryDesc(given[key].shape, "s8"), attr)
    got = infer(pydnn.RnnDesc(**options, **given, **want), given, impl, attr)
    steps = 0 if impl == "ref" else 1
    for key, values in want.items():
        bound = steps if values.dtype == np.uint8 else 1e-6 + steps / attr.data_scale
        assert got[key].dtype == values.dtype
        assert np.abs(got[key].astype(float) - values).max() <= bound, key
