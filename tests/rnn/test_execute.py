"""`execute` and `bind`: arrays as they come, outputs in place, and what is refused."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pydnn
from pydnn import InvalidArguments
from pydnn.testing.data import generate
from tests.support.rnn import (
    WEIGHTS,
    assert_close,
    assert_same,
    each_cell,
    each_impl,
    infer,
    primitives,
    small,
    train,
)

pytestmark = each_impl


def full_lstm(**options):
    return small(
        "lstm", L=2, direction="concat", with_peephole=True, with_projection=True, DHC=6, **options
    )


def filled(view, array):
    view[...] = array
    return view


def odd_strides(array):
    """A field of packed records: the strides are no multiple of the element's size."""
    return filled(np.zeros(array.shape, [("pad", "u1"), ("x", array.dtype)])["x"], array)


def unaligned(array):
    raw = np.zeros(array.nbytes + 1, np.uint8)
    return filled(np.ndarray(array.shape, array.dtype, raw, 1), array)


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


class DLPackTensor:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


WRITABLE_FORMS = {
    "negative": lambda x: np.flip(np.flip(x).copy()),
    "fortran": lambda x: x.copy("F"),
    "every_third": lambda x: np.repeat(x, 3, -1)[..., ::3],
    "odd": odd_strides,
    "unaligned": unaligned,
}
FORMS = WRITABLE_FORMS | {"read_only": read_only, "dlpack": DLPackTensor}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("desc", [full_lstm(), small("augru", with_lengths=True)], ids=["a", "b"])
def test_forms_of_inputs(desc, form, impl):
    inputs, diff_dst, _ = generate(desc)
    changed = ({name: FORMS[form](x) for name, x in part.items()} for part in (inputs, diff_dst))
    assert_close(train(desc, *changed, impl), train(desc, inputs, diff_dst, impl), 1e-6)


@pytest.mark.parametrize("form", WRITABLE_FORMS)
@pytest.mark.parametrize("desc", [full_lstm(), small("augru", with_lengths=True)], ids=["a", "b"])
def test_forms_of_outputs(desc, form, impl):
    inputs, diff_dst, _ = generate(desc)
    want = train(desc, inputs, diff_dst, impl)
    got = {name: WRITABLE_FORMS[form](np.full_like(x, np.nan)) for name, x in want.items()}
    forward, backward = primitives(desc, impl, overwrite=True)
    dst = forward.execute(**inputs, **{n: x for n, x in got.items() if n.startswith("dst")})
    backward.execute(**inputs | diff_dst | dst | got)
    assert dst["dst_layer"] is got["dst_layer"]
    assert_close(got, want, 1e-6)


def test_zero_strides(impl):
    desc = full_lstm()
    inputs, diff_dst, _ = generate(desc)
    for axis in (0, -2, -1):
        views = [
            {name: np.broadcast_to(x.take([0], axis), x.shape) for name, x in part.items()}
            for part in (inputs, diff_dst)
        ]
        copies = [{name: x.copy() for name, x in part.items()} for part in views]
        assert_close(train(desc, *views, impl), train(desc, *copies, impl), 1e-6)


def test_memory_mapped_files(impl, tmp_path):
    desc = small()
    inputs = generate(desc).inputs
    for name, array in inputs.items():
        np.save(tmp_path / name, array)
    mapped = {name: np.load(tmp_path / f"{name}.npy", mmap_mode="r") for name in inputs}
    dst = np.memmap(tmp_path / "dst", np.float32, "w+", shape=desc.dst_layer.dims)
    infer(desc, mapped | {"dst_layer": dst}, impl)
    assert_same({"dst_layer": dst}, {"dst_layer": infer(desc, inputs, impl)["dst_layer"]})


def test_steps_more_than_2_to_the_31_elements_apart(impl, tmp_path):
    desc = small(T=2)
    inputs = generate(desc).inputs
    want = infer(desc, inputs, impl)
    sparse = np.memmap(tmp_path / "sparse", np.float32, "w+", shape=(2, 2**31 + 64))
    x, y = (sparse[:, start : start + 20].reshape(2, 4, 5) for start in (0, 32))
    assert x.strides[0] > 2**33
    infer(desc, inputs | {"src_layer": filled(x, inputs["src_layer"]), "dst_layer": y}, impl)
    assert_close({"dst_layer": y}, {"dst_layer": want["dst_layer"]}, 1e-6)


def test_fresh_outputs_have_the_descriptors_layout(impl):
    tensors = small().tensors | {"dst_layer": pydnn.MemoryDesc((3, 4, 5), "f32", "ntc")}
    inputs = generate(small()).inputs
    got = infer(pydnn.RnnDesc("gru", **tensors), inputs, impl)
    assert got["dst_layer"].strides == (20, 60, 4)
    assert_close(got, infer(small(), inputs, impl), 1e-6)


@each_cell
@pytest.mark.parametrize("T", [1, 2])
@pytest.mark.parametrize("MB", [1, 5])
def test_a_bound_call_streams_with_its_state_in_place(cell, T, MB, impl):
    sizes = {"MB": MB, "L": 2, "SLC": 70, "DIC": 70}
    whole = small(cell, T=3 * T, **sizes)
    inputs = generate(whole).inputs
    want = infer(whole, inputs, impl)
    chunks = {name: inputs[name][:T].copy() for name in inputs.keys() & {"src_layer", "attention"}}
    states = {n.replace("src", "dst"): x for n, x in inputs.items() if n.startswith("src_iter")}
    primitive = pydnn.rnn_fwd_pd(small(cell, T=T, **sizes), impl=impl).create()
    run, outputs = primitive.bind(**inputs | chunks | states), []
    for start in range(0, 3 * T, T):
        for name, chunk in chunks.items():
            chunk[...] = inputs[name][start : start + T]
        outputs.append(run()["dst_layer"].copy())
    assert_close(states | {"dst_layer": np.concatenate(outputs)}, want)


def test_training_with_the_state_in_place(impl):
    desc = full_lstm()
    inputs, diff_dst, _ = generate(desc)
    want = train(desc, inputs, diff_dst, impl)
    forward, backward = primitives(desc, impl)
    dst = forward.execute(**inputs, dst_iter=inputs["src_iter"], dst_iter_c=inputs["src_iter_c"])
    assert_close(dst | backward.execute(**inputs, **dst, **diff_dst), want)


def test_a_bound_call_rereads_its_weights_and_keeps_its_arrays_alive(impl):
    desc = small()
    inputs = generate(desc).inputs
    run = pydnn.rnn_fwd_pd(desc, impl=impl).create().bind(**inputs)
    first = run()["dst_layer"]
    inputs["weights_iter"] *= -1
    want = infer(desc, inputs, impl)
    del inputs
    gc.collect()
    assert run()["dst_layer"] is first
    assert_same(run(), want)


@pytest.mark.parametrize("overwrite", [False, True])
def test_only_weight_gradients_that_are_passed_in_accumulate(overwrite, impl):
    desc = full_lstm()
    inputs, diff_dst, _ = generate(desc)
    forward, backward = primitives(desc, impl, overwrite=overwrite)
    tensors = inputs | diff_dst | forward.execute(**inputs)
    once = backward.execute(**tensors)
    run = backward.bind(**tensors, **{name: np.ones_like(x) for name, x in once.items()})
    run()
    sums = {} if overwrite else {f"diff_{n}": 1 + 2 * once[f"diff_{n}"] for n in WEIGHTS}
    assert_close(run(), once | sums)
    fresh = backward.bind(**tensors)
    fresh()
    assert_same(fresh(), once)


@pytest.mark.parametrize("given", ["diff_dst_layer", "diff_dst_iter_c"])
def test_omitted_gradients_are_zeros(given, impl):
    desc = full_lstm()
    inputs, diff_dst, _ = generate(desc)
    only = {given: diff_dst[given]}
    want = train(desc, inputs, {n: np.zeros_like(x) for n, x in diff_dst.items()} | only, impl)
    assert_same(train(desc, inputs, only, impl), want)
    assert_same(train(desc, inputs, dict.fromkeys(diff_dst) | only, impl), want)


@pytest.mark.parametrize("dtype", ["f32", "u8"])
def test_none_is_as_if_the_descriptor_lacked_the_tensor(dtype, impl):
    bare = small("lstm", dtype=dtype, with_src_iter=False, with_bias=False)
    full = small("lstm", dtype=dtype, with_peephole=True, with_lengths=True)
    inputs, _, attr = generate(bare)
    omitted = dict.fromkeys(full.tensors.keys() - inputs.keys() | {"attention", "workspace"})
    want = infer(bare, inputs, impl, attr)
    for desc in bare, full:
        assert_close(infer(desc, inputs | omitted, impl, attr), want, 1e-6)


def test_a_declared_bias_cannot_be_forgotten(impl):
    with pytest.raises(InvalidArguments, match="bias: missing"):
        infer(small(), generate(small(with_bias=False)).inputs, impl)


@pytest.mark.parametrize("desc", [full_lstm(), small("lbr_gru", DIC=40)], ids=["a", "b"])
def test_a_workspace_serves_at_any_address(desc, impl):
    inputs, diff_dst, _ = generate(desc)
    want = train(desc, inputs, diff_dst, impl)
    forward, backward = primitives(desc, impl)
    dst = forward.execute(**inputs)
    own = dst.pop("workspace")
    assert own.ctypes.data % 4096 == 0
    refilled = forward.execute(**inputs, workspace=unaligned(np.zeros_like(own)))["workspace"]
    for copy in own.copy(), pickle.loads(pickle.dumps(own)), read_only(own), refilled:
        assert_close(
            dst | backward.execute(**inputs, **dst, **diff_dst, workspace=copy), want, 1e-6
        )


def test_packed_weights_serve_other_sizes_and_the_backward_pass(impl):
    desc = full_lstm()
    inputs, diff_dst, _ = generate(desc)
    pd = pydnn.rnn_fwd_pd(full_lstm(T=50, MB=1), impl=impl)
    packed = {name: pydnn.reorder(inputs[name], pd.md(name)) for name in WEIGHTS}
    unpacked = {name: pydnn.reorder(packed[name], desc.tensors[name]) for name in packed}
    assert_same(unpacked, {name: inputs[name] for name in packed})
    want = train(desc, inputs, diff_dst, impl)
    assert_close(train(desc, inputs | packed, diff_dst, impl), want, 1e-6)
    assert_close(train(desc, inputs | packed, diff_dst, "ref"), want)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (small("lbr_gru"), "weights packed for gru weights_iter"),
        (small(DIC=6), "shape"),
        (small(dtype="bf16"), "type f32"),
    ],
    ids=["cell", "channels", "type"],
)
def test_weights_that_the_jit_packed_for_another_problem_are_refused(other, message, impl):
    md = pydnn.rnn_fwd_pd(other, impl="jit").md("weights_iter")
    packed = pydnn.reorder(generate(other).inputs["weights_iter"], md)
    with pytest.raises(InvalidArguments, match=f"weights_iter: expected {message}"):
        infer(small(), generate(small()).inputs | {"weights_iter": packed}, impl)


def test_one_primitive_serves_many_threads(impl):
    desc = small("lstm", T=8, DIC=40)
    primitive = pydnn.rnn_fwd_pd(desc, impl=impl).create()
    batches = [generate(desc, seed).inputs for seed in range(8)] * 8
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda inputs: primitive.execute(**inputs), batches))
    for inputs, got in zip(batches, results, strict=True):
        assert_close(got, primitive.execute(**inputs), 1e-6)


def self_overlapping(x):
    return np.lib.stride_tricks.as_strided(x, strides=(0, *x.strides[1:]))


REFUSALS = {
    "src_layer: missing": lambda t: {"src_layer": None},
    "did you mean 'weights_iter'": lambda t: {"weight_iter": t["weights_iter"]},
    "did you mean 'src_iter'": lambda t: {"src_itr": None},
    "tensor name: .*'workspace'": lambda t: {"workspace": np.zeros(1, np.float32)},
    r"bias: expected shape \(1, 1, 3, 5\), got \(3, 5\)": lambda t: {"bias": t["bias"][0, 0]},
    "src_layer: expected type f32.*float64": lambda t: {"src_layer": t["src_layer"].astype(float)},
    "bias: .*another byte order": lambda t: {"bias": t["bias"].astype(">f4")},
    "bias: expected a NumPy array.*list": lambda t: {"bias": t["bias"].tolist()},
    "bias: .*masked": lambda t: {"bias": np.ma.array(t["bias"])},
    "dst_iter: expected a writable": lambda t: {"dst_iter": read_only(t["src_iter"])},
    "dst_layer: .*do not overlap": lambda t: {"dst_layer": self_overlapping(t["dst_layer"])},
    "dst_layer: .*overlap with src_layer": lambda t: {"src_layer": t["dst_layer"]},
    "dst_layer: .*overlap with dst_iter": lambda t: {"dst_iter": t["dst_layer"][None, :1]},
    "dst_iter: .*partial overlap": lambda t: {"dst_iter": t["src_iter"][:, :, ::-1]},
    "lengths: .*0 to 3, got 4 at 1": lambda t: {"lengths": np.array([0, 4, 1, 1], np.int32)},
    "lengths: .*got -1 at 3": lambda t: {"lengths": np.array([0, 3, 1, -1], np.int32)},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_arguments_are_refused_before_anything_is_written(message, impl):
    desc = small(with_lengths=True)
    tensors = generate(desc).inputs | {"dst_layer": np.full((3, 4, 5), 7, np.float32)}
    primitive = pydnn.rnn_fwd_pd(desc, impl=impl).create()
    for call in (primitive.execute, primitive.bind):
        with pytest.raises(InvalidArguments, match=message):
            call(**tensors | REFUSALS[message](tensors))
    assert (tensors["dst_layer"] == 7).all()


def test_lengths_are_checked_again_on_each_bound_call(impl):
    desc = small(with_lengths=True)
    inputs = generate(desc).inputs
    run = pydnn.rnn_fwd_pd(desc, impl=impl).create().bind(**inputs)
    inputs["lengths"][0] = 2**30
    with pytest.raises(InvalidArguments, match="lengths"):
        run()
    inputs["lengths"][:] = [3, 0, 1, 2]
    assert_same(run(), infer(desc, inputs, impl))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda ws: ws[:-1], "a flat array of"),
        (lambda ws: ws[None], "a flat array of"),
        (lambda ws: ws[::-1], "a contiguous array"),
    ],
)
def test_a_bad_workspace_is_refused_before_gradients_are_cleared(spoil, message, impl):
    desc = small()
    inputs, diff_dst, _ = generate(desc)
    forward, backward = primitives(desc, impl, overwrite=True)
    dst, diff_bias = forward.execute(**inputs), np.ones_like(inputs["bias"])
    dst["workspace"] = spoil(dst["workspace"])
    with pytest.raises(InvalidArguments, match=f"workspace: expected {message}"):
        backward.execute(**inputs, **dst, **diff_dst, diff_bias=diff_bias)
    with pytest.raises(InvalidArguments, match=f"workspace: expected {message}"):
        forward.execute(**inputs, **dst)
    assert (diff_bias == 1).all()
