"""Small random cells, layers and ONNX nodes."""

import numpy as np

from pydnn.layers import Cell

GATES = {"vanilla_rnn": 1, "gru": 3, "lbr_gru": 3, "augru": 3, "lbr_augru": 3, "lstm": 4}
ONNX_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
ONNX_INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")


def normal(rng, *shape, scale=0.5):
    return (rng.standard_normal(shape) * scale).astype(np.float32)


def random_cell(rng, kind, C, H, P=None, **options):
    G = GATES[kind]
    if P:
        options["weights_projection"] = normal(rng, H, P)
    bias = normal(rng, G + kind.startswith("lbr"), H)
    return Cell(kind, normal(rng, C, G, H), normal(rng, P or H, G, H), bias, **options)


def random_state(rng, model, N):
    return tuple(normal(rng, *part.shape).astype(part.dtype) for part in model.initial_state(N))


def assert_close(got, want, tolerance=1e-5):
    """Arrays, or tuples of them. Unlike NumPy's check, it never broadcasts or accepts NaN."""
    if isinstance(want, tuple | list):
        for a, b in zip(got, want, strict=True):
            assert_close(a, b, tolerance)
        return
    assert np.shape(got) == np.shape(want)
    np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, equal_nan=False)


def onnx_inputs(rng, op, T, N, C, H, D=1):
    """All of a node's inputs but sequence_lens and P, in layout 0."""
    G = ONNX_GATES[op]
    inputs = {
        "X": normal(rng, T, N, C, scale=1), "W": normal(rng, D, G * H, C),
        "R": normal(rng, D, G * H, H), "B": normal(rng, D, 2 * G * H),
        "initial_h": normal(rng, D, N, H),
    }  # fmt: skip
    return inputs | ({"initial_c": normal(rng, D, N, H)} if op == "LSTM" else {})


def onnx_model(op, inputs, stored="WRBP", **attributes):
    """A graph of one node, and its feeds: the inputs that are not `stored` in it."""
    from onnx import helper, numpy_helper

    names = [name if name in inputs else "" for name in ONNX_INPUTS[: 8 if op == "LSTM" else 6]]
    outputs = ["Y", "Y_h", "Y_c"][: 2 + (op == "LSTM")]
    node = helper.make_node(op, names, outputs, hidden_size=inputs["R"].shape[-1], **attributes)
    feeds = {name: inputs[name] for name in names if name and name not in list(stored)}
    types = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in inputs.items()}
    graph = helper.make_graph(
        [node],
        "one node",
        [helper.make_tensor_value_info(name, types[name], a.shape) for name, a in feeds.items()],
        [helper.make_tensor_value_info(name, types["X"], None) for name in outputs],
        [numpy_helper.from_array(a, name) for name, a in inputs.items() if name not in feeds],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)], ir_version=10)
    return model, feeds


def run_onnxruntime(model, feeds):
    import pytest

    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def fitted_to(x, cell, gain=1):
    """The cell as training would leave it: it undoes each channel's mean and spread."""
    flat = x.reshape(-1, x.shape[-1]).astype(float)
    weights = {name: w * gain for name, w in cell.weights.items()}
    W = weights["weights_layer"] / (2 * flat.std(0)[:, None, None])
    weights["bias"][: W.shape[1]] -= np.tensordot(flat.mean(0), W, 1)
    return Cell(cell.kind, **weights | {"weights_layer": W}, dtype="f32")
