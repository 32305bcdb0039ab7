"""What a descriptor accepts, and how it refuses the rest."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest

import pydnn
from pydnn import InvalidArguments, MemoryDesc, RnnDesc
from tests.support.rnn import small


def test_descriptors_are_values():
    desc = small("lstm", activations=["Sigmoid", ("leaky_relu", 0.1), "tanh"])
    same = small("lstm", activations=("logistic", ["LeakyRelu", 0.1], "Tanh"))
    assert len({desc, same, pickle.loads(pickle.dumps(desc)), small("lstm")}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        desc.cell = "gru"


def test_arrays_stand_for_their_descriptors():
    desc = small("gru")
    assert RnnDesc("gru", **{n: md.allocate() for n, md in desc.tensors.items()}) == desc


@pytest.mark.parametrize(
    ("cell", "options", "message"),
    [
        ("GRU", {}, "cell: .*did you mean 'gru'"),
        ("gru", {"direction": "both"}, "direction: .*left2right.*'both'"),
        ("gru", {"dtype": "s16"}, "dtype: .*'s16'"),
        ("gru", {"T": -1}, "T: .*-1"),
        ("gru", {"MB": 2.0}, "MB: expected an integer"),
        ("gru", {"DIC": 0}, "DIC: .*at least 1"),
        ("gru", {"L": True}, "L: expected an integer"),
        ("gru", {"L": 2, "SLC": 4}, "SLC: expected DIC = 5 when L > 1, got 4"),
        ("gru", {"T": 1, "SIC": 4}, "SIC: expected DIC = 5 for gru"),
        ("lstm", {"SIC": 4}, "SIC: expected DIC = 5 when T = 3"),
        ("lstm", {"T": 1, "SIC": 4, "with_lengths": True}, "SIC: .*with lengths"),
        ("lstm", {"DHC": 4}, "DHC: .*without a projection"),
        ("gru", {"with_peephole": True}, "weights_peephole: expected none"),
        ("gru", {"with_projection": True}, "weights_projection: expected none"),
        ("gru", {"with_bias": "no"}, "with_bias: expected True or False"),
        ("gru", {"input_forget": True}, "input_forget: expected only for lstm"),
        ("gru", {"activation": "relu"}, "activation: expected only for vanilla_rnn"),
        ("vanilla_rnn", {"activation": "gelu"}, "activation: .*'gelu'"),
        ("vanilla_rnn", {"activation": "relu", "alpha": np.nan}, "alpha: expected a finite"),
        ("gru", {"activations": ["tanh"]}, "activations: expected 2 for gru"),
        ("gru", {"activations": "tanh"}, "activations: expected a sequence"),
        ("gru", {"activations": ["tanh", "gelu"]}, "activations: .*'gelu'"),
        ("gru", {"activations": ["tanh", ("tanh", 2)]}, "at most 0 parameters for tanh"),
        ("gru", {"clip": 0}, "clip: expected a positive"),
        ("lstm", {"linear_scales": [1] * 4}, "linear_scales: expected 5 for lstm, got 4"),
        ("vanilla_rnn", {"linear_scales": [1], "activations": ["tanh"]}, "got both"),
    ],
)
def test_bad_sizes_and_options(cell, options, message):
    with pytest.raises(InvalidArguments, match=message):
        small(cell, **options)


@pytest.mark.parametrize(
    ("cell", "change", "message"),
    [
        ("gru", {"weights_iter": None}, "weights_iter: missing"),
        ("augru", {"attention": None}, "attention: missing"),
        ("lstm", {"src_iter_c": None}, "src_iter_c: missing"),
        ("gru", {"attention": MemoryDesc((3, 4, 1))}, "attention: expected none"),
        ("gru", {"biases": MemoryDesc((1,))}, "did you mean 'bias'"),
        ("gru", {"src_layer": MemoryDesc((3, 5))}, "src_layer: expected 3 axes"),
        ("gru", {"src_layer": [[[1.0]]]}, "src_layer: expected a NumPy array"),
        ("lbr_gru", {"bias": MemoryDesc((1, 1, 3, 5))}, r"bias: expected shape \(1, 1, 4, 5\)"),
        ("gru", {"bias": MemoryDesc((1, 1, 3, 5), "f64")}, "bias: expected type f32 .*got f64"),
        ("gru", {"lengths": np.zeros(4, np.int64)}, "lengths: .*int64"),
    ],
)
def test_bad_tensors(cell, change, message):
    with pytest.raises(InvalidArguments, match=message):
        RnnDesc(cell, **small(cell).tensors | change)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pydnn.rnn_fwd_pd("gru"), "desc: expected an RnnDesc"),
        (lambda: pydnn.rnn_fwd_pd(small(), "backward"), "prop: .*forward_training"),
        (lambda: pydnn.rnn_fwd_pd(small(), impl="gpu"), "impl: .*ref.*'gpu'"),
        (lambda: pydnn.rnn_fwd_pd(small(), attr={}), "attr: expected a pydnn.Attr"),
        (lambda: pydnn.rnn_bwd_pd(pydnn.rnn_fwd_pd(small())), "got forward_inference"),
        (lambda: pydnn.rnn_bwd_pd(small()), "fwd_pd: .*got RnnDesc"),
        (
            lambda: pydnn.rnn_fwd_pd(small(dtype="u8"), attr=pydnn.Attr(weights_scales=[1, 2])),
            "weights_scales: expected one scale or 15",
        ),
    ],
)
def test_bad_primitive_descriptors(call, message):
    with pytest.raises(InvalidArguments, match=message):
        call()


def test_8_bits_do_not_train():
    with pytest.raises(pydnn.Unimplemented, match="expected forward_inference for u8"):
        pydnn.rnn_fwd_pd(small(dtype="u8"), "forward_training")


@pytest.mark.parametrize(
    "name",
    [
        "unidirectional_left2right",
        "unidirectional_right2left",
        "bidirectional_concat",
        "bidirectional_sum",
    ],
)
def test_onednns_names_of_directions(name):
    assert small(direction=name) == small(direction=name.partition("_")[2])


@pytest.mark.parametrize("cell", ["lstm", "augru"])
def test_resized_is_the_descriptor_of_the_other_size(cell):
    sizes = {"SLC": 4, "DIC": 5, "with_lengths": True, "direction": "concat", "clip": 2}
    resized = RnnDesc.from_sizes(cell, T=3, MB=2, **sizes).resized(T=7).resized(MB=9)
    arrays = {name: np.zeros(md.dims, md.dtype.numpy) for name, md in resized.tensors.items()}
    built = RnnDesc(cell, direction="concat", clip=2, **arrays)
    assert resized.dst_layer.dims == (7, 9, 10) and resized.lengths.dims == (9,)
    assert {resized} == {built, pickle.loads(pickle.dumps(resized)), copy.deepcopy(resized)}
    assert resized != resized.resized(T=8) and repr(resized) == repr(built)


@pytest.mark.parametrize("T", [1, 3])
def test_resized_keeps_the_order_of_the_axes(T):
    tensors = RnnDesc.from_sizes("gru", T=T, MB=2, SLC=4, DIC=5).tensors
    desc = RnnDesc("gru", **tensors | {"dst_layer": MemoryDesc((T, 2, 5), "f32", "ntc")})
    pd = pydnn.rnn_fwd_pd(desc.resized(T=6, MB=7))
    assert pd.md("dst_layer") == MemoryDesc((6, 7, 5), "f32", "ntc")


def test_resized_checks_the_new_sizes():
    desc = RnnDesc.from_sizes("lstm", T=1, MB=2, SLC=4, SIC=3, DIC=5)
    for sizes, message in ({"T": 2}, "SIC: .* when T = 2"), ({"MB": -1}, "MB"), ({"T": 1.0}, "T"):
        with pytest.raises(pydnn.InvalidArguments, match=message):
            desc.resized(**sizes)
