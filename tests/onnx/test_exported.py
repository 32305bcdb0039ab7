"""Models as PyTorch exports them, and as ONNX Runtime's tools rewrite them."""

import io

import numpy as np
import pytest

import pydnn

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore")]
onnx, torch = pytest.importorskip("onnx"), pytest.importorskip("torch")
support = pytest.importorskip("tests.support.onnx_models")
assert_agrees, normal, nn = support.assert_agrees, support.normal, torch.nn


class Net(nn.Module):
    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x, other=None):
        return self.function(self, x) if other is None else self.function(self, x, other)


def exported(module, feeds, free=(), **options):
    """By the TorchScript exporter. `free` has each input's free axes."""
    file, inputs = io.BytesIO(), tuple(map(torch.tensor, feeds.values()))
    axes = {name: {axis: f"{name}{axis}" for axis in free[name]} for name in free}
    options |= {"input_names": list(feeds), "dynamic_axes": axes}
    torch.onnx.export(module.eval(), inputs, file, dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


def operators(path):
    return {node.op_type for node in onnx.load(path).graph.node}


def test_packed_sequences_in_any_order():
    def forward(m, x, lengths):
        y, (h, _) = m.lstm(nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
        return nn.utils.rnn.pad_packed_sequence(y)[0], h

    feeds = {"x": normal(7, 3, 3), "lengths": np.array([4, 7, 2])}
    model = exported(Net(forward, lstm=nn.LSTM(3, 4)), feeds, {"x": [0, 1], "lengths": [0]})
    assert_agrees(model, feeds, {"x": normal(5, 3, 3), "lengths": np.array([5, 1, 3])})


def test_the_last_step_of_any_length():
    def forward(m, x):
        y = m.lstm(x)[0]
        return m.head(y[:, -1]), y[:, -1:]

    net = Net(forward, lstm=nn.LSTM(3, 4, batch_first=True), head=nn.Linear(4, 2))
    model = exported(net, {"x": normal(1, 7, 3)}, {"x": [0, 1]})
    assert_agrees(model, *({"x": normal(N, T, 3)} for N, T in [(2, 7), (1, 1), (2, 9)]))


@pytest.mark.parametrize("is_dynamo", [False, True])
def test_one_session_takes_any_length_and_batch(is_dynamo):
    gru, x = nn.GRU(3, 4, 2, batch_first=True), normal(2, 7, 3)
    net = Net(lambda m, x: m.head(m.gru(x)[0]).softmax(-1), gru=gru, head=nn.Linear(4, 2))
    if is_dynamo:
        torch.ops.aten.gru.input._dispatch_cache.clear()  # or an earlier export fixes T
        shapes = (dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC),)
        options = {"input_names": ["x"], "dynamic_shapes": shapes, "dynamo": True}
        model = torch.onnx.export(net.eval(), (torch.tensor(x),), **options).model_proto
    else:
        model = exported(net, {"x": x}, {"x": [0, 1]})
    assert_agrees(model, *({"x": normal(N, T, 3)} for N, T in [(2, 7), (1, 1), (5, 40), (2, 7)]))


def test_a_token_out_of_range_is_an_error_and_the_session_lives_on():
    net = Net(lambda m, x: m.gru(m.table(x))[0], table=nn.Embedding(10, 3), gru=nn.GRU(3, 4))
    good = {"x": np.array([[0], [9]])}
    model = exported(net, good, {"x": [0, 1]})
    session = assert_agrees(model, good)
    for token in (10, -11, 2**40, -(2**63)):
        with pytest.raises(pydnn.InvalidArguments, match="/table/Gather: an index is out of range"):
            session.run(None, {"x": np.array([[1], [token]])})
    support.assert_same(session.run(None, good), support.oracle(model).run(None, good))


class Unrolled(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(3, 4), nn.Linear(4, 4)

    def forward(self, x):
        h, outputs = torch.zeros(x.size(1), 4), []
        for t in range(x.size(0)):
            h = torch.tanh(self.left(x[t]) + self.right(h))
            outputs.append(h)
        return torch.stack(outputs), h


def test_a_scripted_loop_is_one_native_program():
    feeds = {"x": normal(7, 2, 3)}
    model = exported(torch.jit.script(Unrolled()), feeds, {"x": [0, 1]})
    assert "ConcatFromSequence" in {node.op_type for node in model.graph.node}
    session = assert_agrees(model, feeds, {"x": normal(12, 2, 3)})
    assert not support.numpy_steps(session, feeds)


def test_a_dynamically_quantized_lstm_and_head(tmp_path):
    """The weights have 7 bits, so that the oracle's sums saturate on no CPU."""
    from onnxruntime.quantization import quantize_dynamic

    net = Net(lambda m, x: m.head(m.lstm(x)[0]), lstm=nn.LSTM(8, 8), head=nn.Linear(8, 3))
    feeds, path = {"x": normal(7, 2, 8)}, str(tmp_path / "model.onnx")
    quantize_dynamic(exported(net, feeds), path, reduce_range=True)
    assert {"DynamicQuantizeLSTM", "DynamicQuantizeLinear", "MatMulInteger"} <= operators(path)
    assert_agrees(path, feeds, tolerance=0.01)


def test_a_file_saved_after_onnx_runtimes_optimizations(tmp_path):
    def forward(m, x):
        y = m.gru(m.conv(x).relu().transpose(1, 2))[0]
        return m.head(y[:, -1]).relu(), y @ y.transpose(1, 2) / 2

    gru, feeds = nn.GRU(4, 4, batch_first=True), {"x": normal(2, 3, 9)}
    net = Net(forward, conv=nn.Conv1d(3, 4, 3), gru=gru, head=nn.Linear(4, 6))
    runtime, path = support.onnxruntime, str(tmp_path / "model.onnx")
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = path
    runtime.InferenceSession(exported(net, feeds).SerializeToString(), options)
    assert {"FusedConv", "FusedGemm", "FusedMatMul"} <= operators(path)
    assert_agrees(path, feeds)
