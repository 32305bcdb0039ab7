import numpy as np
import pytest

import pydnn
from pydnn.layers import from_onnx, read_weights
from tests.support.models import assert_close, normal, onnx_inputs, onnx_model, run_onnxruntime

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore")]
X = normal(np.random.default_rng(0), 5, 2, 3, scale=1)


@pytest.fixture
def onnx():
    return pytest.importorskip("onnx")


@pytest.fixture
def torch(onnx):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


@pytest.fixture
def export(torch, tmp_path):
    """Exports `forward(x)`, a function of these modules, and returns the file and the output."""

    def export(forward, x=X, options=None, **modules):
        class Model(torch.nn.ModuleDict):
            def forward(self, x):
                return forward(x)

        x, path = torch.from_numpy(x), tmp_path / "model.onnx"
        model = Model(modules).eval()
        torch.onnx.export(
            model, (x,), path, input_names=["x"], **{"dynamo": False} | (options or {})
        )
        return path, forward(x).detach().numpy()

    return export


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("op", ["RNN", "GRU", "LSTM"])
def test_nodes(onnx, op, direction):
    rng, D = np.random.default_rng(0), 1 + (direction == "bidirectional")
    inputs = onnx_inputs(rng, op, 5, 3, 2, 4, D) | {"sequence_lens": np.int32([5, 1, 3])}
    proto, feeds = onnx_model(
        op, inputs | {"P": normal(rng, D, 12)} if op == "LSTM" else inputs, direction=direction
    )
    Y, *final = run_onnxruntime(proto, feeds)
    start = [inputs[name] for name in ("initial_h", "initial_c") if name in inputs]
    start, final = (tuple(part[d] for d in range(D) for part in parts) for parts in (start, final))
    model = from_onnx(proto)
    got = model.run(inputs["X"], start, inputs["sequence_lens"])
    assert_close(got, (Y.swapaxes(1, 2).reshape(5, 3, -1), final))
    with pytest.raises(pydnn.InvalidArguments, match="mask: missing"):
        model(inputs["X"])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_constant_folding": False, "opset_version": 11},
        {"dynamic_axes": {"x": {0: "a", 1: "b"}}},
    ],
)
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("GRU", {"num_layers": 2, "batch_first": True}),
        ("LSTM", {"num_layers": 3, "bidirectional": True}),
        ("RNN", {"nonlinearity": "relu", "bias": False}),
    ],
)
def test_pytorch_exports_come_back_whole(torch, export, name, shape, options):
    rnn = getattr(torch.nn, name)(3, 4, **shape)
    path, want = export(lambda x: rnn(x)[0], options=options, rnn=rnn)
    assert_close(from_onnx(path)(X), want)


@pytest.mark.parametrize("batch_first", [False, True])
def test_the_layout_of_a_one_frame_export(torch, export, batch_first):
    rnn = torch.nn.GRU(3, 4, batch_first=batch_first)
    path, _ = export(lambda x: rnn(x)[0], X[:1, :1], rnn=rnn)
    assert from_onnx(path).batch_first is batch_first


def test_a_learned_initial_state_is_kept(torch, export):
    rnn, h = torch.nn.GRU(3, 4, 2), torch.randn(2, 1, 4)
    options = {"dynamic_axes": {"x": {1: "N"}}}
    path, want = export(lambda x: rnn(x, h.expand(2, x.shape[1], 4))[0], X, options, rnn=rnn)
    assert_close(from_onnx(path)(X), want)
    path, _ = export(lambda x: rnn(x, torch.cat([h, -h], 1))[0], rnn=rnn)
    with pytest.raises(pydnn.Unimplemented, match="initial_h: expected the same start"):
        from_onnx(path)


def test_choosing_a_part(torch, export):
    a, b, head = torch.nn.GRU(3, 3, 2), torch.nn.LSTM(3, 4), torch.nn.Linear(3, 3)
    path, _ = export(lambda x: b(head(a(x)[0]))[0], a=a, b=b, head=head)
    for prefix, module in ("/a/", a), ("/b/LSTM", b):
        assert_close(from_onnx(path, prefix)(X), module(torch.from_numpy(X))[0].detach().numpy())
    for prefix, problem in ("", "MatMul"), ("/", "one stack"), ("/c", "no recurrent node"):
        with pytest.raises(pydnn.InvalidArguments, match=rf"{problem}.*'/b/LSTM'.*prefix="):
            from_onnx(path, prefix)
    assert_close(read_weights(path)["head.bias"], head.bias.detach().numpy(), 0)


def test_wiring_other_than_a_stack_needs_a_prefix(torch, export):
    a, b = torch.nn.GRU(3, 3), torch.nn.GRU(3, 3)
    for forward in (
        lambda x: b(a(x)[0].flip(0))[0],
        lambda x: b(a(x)[0].transpose(0, 1))[0],
        lambda x: b(*a(x))[0],
        lambda x: b(x, a(x)[1])[0],
        lambda x: a(x.flip(0))[0],
        lambda x: a(x)[0].flip(0),
    ):
        with pytest.raises(pydnn.InvalidArguments, match="prefix="):
            from_onnx(export(forward, a=a, b=b)[0])


def test_a_node_inside_a_branch(onnx):
    inputs = onnx_inputs(np.random.default_rng(0), "GRU", 5, 2, 3, 4)
    plain, _ = onnx_model("GRU", inputs)
    model, helper = onnx.ModelProto.FromString(plain.SerializeToString()), onnx.helper
    body = helper.make_graph(model.graph.node, "body", [], model.graph.output)
    model.graph.node[0].CopyFrom(
        helper.make_node("If", ["c"], ["y", "h"], then_branch=body, else_branch=body)
    )
    assert_close(from_onnx(model, "GRU#1")(X), from_onnx(plain)(X), 0)


def test_what_cannot_be_imported_is_named(onnx, tmp_path):
    inputs = onnx_inputs(np.random.default_rng(0), "GRU", 5, 2, 3, 4)
    for changes, options, message in (
        ({}, {"stored": "RB"}, "W: expected a constant"),
        ({}, {"colour": 1}, "unknown attributes colour"),
        ({}, {"direction": "sideways"}, "direction"),
        ({}, {"direction": "bidirectional"}, r"R: expected shape \(2, "),
        ({}, {"activations": ["Sigmoid", "Gelu"]}, "Gelu"),
        ({}, {"activations": ["Sigmoid"]}, "expected 2 activations"),
        ({"B": inputs["B"][:, :12]}, {}, r"B: expected shape \(1, 24\)"),
    ):
        with pytest.raises(pydnn.Error, match=message):
            from_onnx(onnx_model("GRU", inputs | changes, **options)[0])
    model, _ = onnx_model("GRU", inputs)
    data = model.SerializeToString()
    for size in range(1, len(data), 37):
        (tmp_path / "cut.onnx").write_bytes(data[:size])
        with pytest.raises(pydnn.InvalidArguments, match="cut short"):
            from_onnx(tmp_path / "cut.onnx")
    model.graph.node[0].op_type = "Sum"
    with pytest.raises(pydnn.InvalidArguments, match="no RNN, GRU or LSTM node, only Sum"):
        from_onnx(model)
