"""The primitive descriptors' queries, and the workspace."""

import numpy as np
import pytest

import pydnn
from pydnn.testing.data import generate
from tests.support.rnn import assert_same, each_cell, each_impl, primitives, small

REGIONS = ("gates", "states", "diff_states", "grid_comp", "cell_comp")


def descriptors(desc, impl="ref"):
    """For inference, training and backward."""
    training = pydnn.rnn_fwd_pd(desc, "forward_training", impl=impl)
    return pydnn.rnn_fwd_pd(desc, impl=impl), training, pydnn.rnn_bwd_pd(training, impl=impl)


@each_impl
def test_sizes_and_kinds(impl):
    desc = small(
        "lstm", T=1, MB=3, SLC=5, SIC=6, DHC=7, DIC=8, direction="concat", with_projection=True
    )
    props = ("forward_inference", "forward_training", "backward")
    for pd, prop in zip(descriptors(desc, impl), props, strict=True):
        assert (pd.T, pd.MB, pd.L, pd.D, pd.G, pd.S) == (1, 3, 1, 2, 4, 2)
        assert (pd.SLC, pd.SIC, pd.DHC, pd.DIC, pd.DLC) == (5, 6, 7, 8, 16)
        assert (pd.cell_kind, pd.direction, pd.activation_kind) == ("lstm", "concat", "tanh")
        assert (pd.prop, pd.desc, pd.is_training) == (prop, desc, prop != "forward_inference")
        assert pd.with_bias and pd.with_src_iter and pd.with_dst_iter and not pd.is_lbr
        assert pd.impl_name.partition(":")[0] == impl
        assert pd.md("weights_projection").dims == (1, 2, 7, 8)


@each_cell
def test_gates_and_states(cell):
    pd = pydnn.rnn_fwd_pd(small(cell, direction="sum"))
    G, S = {"vanilla_rnn": (1, 1), "lstm": (4, 2)}.get(cell, (3, 1))
    assert (pd.G, pd.S, pd.D, pd.DLC, pd.is_lbr) == (G, S, 2, 5, "lbr" in cell)
    assert pd.md("bias").dims == (1, 2, G + pd.is_lbr, 5)


def test_f32_runs_on_the_jit_by_default():
    assert pydnn.rnn_fwd_pd(small()).impl_name.startswith("jit:")


def test_inputs_and_outputs():
    inference, training, backward = descriptors(small("gru"))
    given = ("src_layer", "src_iter", "weights_layer", "weights_iter", "bias")
    dst = ("dst_layer", "dst_iter")
    assert (inference.inputs, inference.outputs, inference.ws_idx) == (given, dst, None)
    assert (training.inputs, training.outputs) == (given, (*dst, "workspace"))
    assert (training.n_inputs, training.n_outputs, training.ws_idx) == (5, 3, 2)
    assert backward.inputs == (*given, *dst, "diff_dst_layer", "diff_dst_iter", "workspace")
    assert backward.outputs == tuple(f"diff_{name}" for name in given)
    assert (backward.n_inputs, backward.n_outputs, backward.ws_idx) == (10, 5, 9)


def test_absent_tensors():
    desc = small("lstm", with_bias=False, with_src_iter=False, with_dst_iter=False)
    pd = pydnn.rnn_fwd_pd(desc)
    assert not (pd.with_bias or pd.with_src_iter or pd.with_dst_iter)
    assert (pd.inputs, pd.outputs) == (
        ("src_layer", "weights_layer", "weights_iter"),
        ("dst_layer",),
    )
    with pytest.raises(pydnn.InvalidArguments, match="bias"):
        pd.md("bias")


def test_lengths_have_no_gradient():
    *_, backward = descriptors(small("augru", with_lengths=True))
    assert "lengths" in backward.inputs and "diff_attention" in backward.outputs
    assert "diff_lengths" not in backward.outputs


def test_a_primitive_descriptor_prints_as_a_table():
    lines = str(pydnn.rnn_fwd_pd(small("gru"), impl="ref")).splitlines()
    assert lines[0].startswith("ref") and "l1t3mb4" in lines[0]
    assert lines[3].split() == ["src_layer", "in", "(3,", "4,", "5)", "f32", "plain"]


def test_workspace_layout():
    desc = small("lbr_gru", T=10, MB=8, SLC=40, DIC=30, direction="concat")
    inference, training, backward = descriptors(desc)
    regions = [getattr(training.ws_layout, name) for name in REGIONS]
    assert [(r.offset, r.size, r.shape) for r in regions] == [
        (0, 14400, (1, 2, 10, 8, 3, 30)),
        (16384, 14080, (2, 2, 11, 1, 8, 40)),
        (32768, 28160, (2, 2, 11, 2, 8, 40)),
        (61440, 4800, (1, 2, 10, 8, 30)),
        (69632, 720, (8, 3, 30)),
    ]
    assert backward.ws_layout == training.ws_layout
    assert (training.ws_size, training.ws_per_cell, training.scratchpad_size) == (66240, 240, 720)
    assert (inference.ws_size, inference.ws_per_cell) == (61440, 0)
    assert inference.scratchpad_size == 61440 + 720


def test_only_linear_before_reset_cells_have_the_last_two_regions():
    _, pd, _ = descriptors(small("gru"))
    assert pd.ws_layout.grid_comp.size == pd.ws_layout.cell_comp.size == pd.ws_per_cell == 0
    assert pd.ws_size == 3 * 4096


def test_the_scratchpad_of_jit_inference_does_not_grow_with_time():
    long, longer = (pydnn.rnn_fwd_pd(small(T=T), impl="jit") for T in (10**5, 10**6))
    assert long.scratchpad_size == longer.scratchpad_size


@pytest.mark.parametrize(("dtype", "real"), [("f32", "f4"), ("bf16", "f4"), ("f64", "f8")])
def test_the_workspace_is_flat_and_starts_on_a_page(dtype, real):
    pd = pydnn.rnn_fwd_pd(small(dtype=dtype), "forward_training")
    workspace = pd.create().execute(**generate(pd.desc).inputs)["workspace"]
    assert (workspace.shape, workspace.dtype) == ((pd.ws_size,), real)
    assert workspace.ctypes.data % 4096 == 0
    with pytest.raises(pydnn.InvalidArguments, match="did you mean 'states'"):
        pd.ws_layout.view(workspace, "state")


@each_impl
@pytest.mark.parametrize("clip", [None, 0.5])
def test_what_the_workspace_holds(clip, impl):
    desc = small("lbr_augru", SLC=7, direction="right2left", clip=clip)
    given = generate(desc).inputs
    pd = pydnn.rnn_fwd_pd(desc, "forward_training", impl=impl)
    out = pd.create().execute(**given)
    gates, states, grid = (
        pd.ws_layout.view(out["workspace"], name) for name in ("gates", "states", "grid_comp")
    )
    h = states[1, 0, :, 0, :, :5]
    assert (h[0] == given["src_iter"]).all() and (h[1:] == out["dst_layer"][::-1]).all()
    W, U, b = (given[name][0, 0] for name in ("weights_layer", "weights_iter", "bias"))
    z_u = given["src_layer"][::-1] @ W[:, 0] + h[:-1] @ U[:, 0] + b[0]
    np.testing.assert_allclose(
        gates[0, 0, :, :, 0], z_u if clip else 1 / (1 + np.exp(-z_u)), 0, 2e-6
    )
    np.testing.assert_allclose(grid[0, 0], h[:-1] @ U[:, 2] + b[3], 0, 2e-6)


@each_impl
@each_cell
def test_backward_can_run_twice(cell, impl):
    desc = small(cell, L=2)
    inputs, diff_dst, _ = generate(desc)
    forward, backward = primitives(desc, impl)
    dst = forward.execute(**inputs)
    before, layout = dst["workspace"].copy(), descriptors(desc)[1].ws_layout
    first = backward.execute(**inputs, **dst, **diff_dst)
    for name in ("gates", "states", "grid_comp"):
        np.testing.assert_array_equal(
            layout.view(dst["workspace"], name), layout.view(before, name)
        )
    assert_same(backward.execute(**inputs, **dst, **diff_dst), first)
