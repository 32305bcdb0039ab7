"""What worked before `convert` works after it: exporters, tracers, transforms and other devices."""

import copy
import io
import os

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.nn.utils.rnn import PackedSequence, pack_sequence  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import pydnn.torch  # noqa: E402
from tests.support.torch_layers import assert_agree, random_state, results, twins  # noqa: E402

pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"),
    pytest.mark.filterwarnings("ignore:LSTM with projections"),
]

LAYERS = pytest.mark.parametrize("kind", ["GRU", "LSTM", "RNN"])
ALL = pytest.mark.parametrize("kind", ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell"])


class Net(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x):
        return self.rnn(x)[0].sin()


class Unrolled(Net):
    def forward(self, x):
        return self.rnn(x[1], self.rnn(x[0]))[0].sin()


def both(kind, **options):
    """A model that is converted, the same as it was, and an input."""
    torch.manual_seed(0)
    theirs = (Unrolled if "Cell" in kind else Net)(getattr(nn, kind)(5, 8, **options))
    ours = pydnn.torch.convert(copy.deepcopy(theirs))
    assert type(ours.rnn) is getattr(pydnn.torch, kind)
    return ours, theirs, torch.randn(4, 2, 5)


def reloaded(script):
    torch.jit.save(script, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("kind", "way"), [("GRU", "trace"), ("LSTM", "trace"), ("GRU", "dynamo"), ("LSTM", "program")]
)
def test_export_to_onnx(kind, way, tmp_path):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    onnxruntime = pytest.importorskip("onnxruntime")
    (ours, theirs, x), path = both(kind, bidirectional=True), str(tmp_path / "net.onnx")
    example = (torch.randn_like(x),)
    model = torch.export.export(ours.eval(), example) if way == "program" else ours.eval()
    torch.onnx.export(model, example, path, input_names=["x"], dynamo=way != "trace")
    (y,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert_agree(torch.from_numpy(y), theirs(x))


@ALL
def test_torchscript_and_fx(kind):
    ours, theirs, x = both(kind)
    for made in torch.jit.trace(ours, torch.randn_like(x)), torch.jit.script(ours):
        assert_agree(results(made, x), results(theirs, x))
        assert_agree(reloaded(made)(x), theirs(x))
    assert type(ours.rnn) is getattr(pydnn.torch, kind)
    assert_agree(torch.fx.symbolic_trace(ours)(x), theirs(x))


class EveryForm(Net):
    def forward(self, x, packed: PackedSequence):
        y, state = self.rnn(x)
        z, last = self.rnn(packed, state)
        single = self.rnn(x[0], self.rnn(x[1])[1])
        return y, z.data, last, single, self.rnn(x, state), self.rnn(packed)[1]


@pytest.mark.parametrize(
    ("kind", "options"),
    [("GRU", {}), ("LSTM", {"proj_size": 3}), ("RNN", {"nonlinearity": "relu"})],
)
def test_a_script_takes_every_form_of_input(kind, options):
    options |= {"num_layers": 2, "batch_first": True, "bidirectional": True, "dropout": 0.2}
    ours, theirs = map(EveryForm, twins(kind, 5, 8, **options))
    x = torch.randn(3, 4, 5)
    packed = pack_sequence([x[0, :2], x[1], x[2, :3]], enforce_sorted=False)
    assert_agree(results(torch.jit.script(ours), x, packed), results(theirs, x, packed))


@ALL
def test_a_gradient_penalty(kind):
    def gradients(model):
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad((slope.norm(dim=2) - 1).square().mean(), [*model.parameters()])

    ours, theirs, x = both(kind)
    x.requires_grad_()
    assert_agree(gradients(ours), gradients(theirs), 1e-4)


@pytest.mark.parametrize("kind", ["LSTM", "AUGRU"])
def test_second_derivatives_of_a_packed_stack(kind):
    torch.manual_seed(0)
    module = getattr(pydnn.torch, kind)(2, 3, 2, bidirectional=True, dtype=torch.float64)
    data, sizes = torch.rand(5, 2, dtype=torch.float64, requires_grad=True), torch.tensor([2, 2, 1])

    def call(data):
        inputs = [PackedSequence(data, sizes), PackedSequence(data[:, 0], sizes)]
        return module(*inputs[: 1 + (kind == "AUGRU")])[0].data

    plain, recorded = (
        torch.autograd.grad(call(data).sin().sum(), data, create_graph=records)
        for records in (False, True)
    )
    assert_agree(recorded, plain, 1e-12)
    assert torch.autograd.gradgradcheck(call, data, fast_mode=True)


@pytest.mark.parametrize("kind", ["LSTM", "LSTMCell"])
def test_a_recorded_gradient_without_a_batch_axis(kind):
    x = torch.randn(5 if "Cell" in kind else (3, 5), requires_grad=True)
    got, want = (
        torch.autograd.grad(module(x)[0].sin().sum(), x, create_graph=True)
        for module in twins(kind, 5, 8)
    )
    assert_agree(got, want)


def test_a_tensor_that_is_given_twice_counts_once_in_a_recorded_gradient():
    (ours, theirs), x = twins("LSTM", 4, 4), torch.randn(1, 2, 4, requires_grad=True)
    got, want = (
        torch.autograd.grad(module(x, (x, x.sin()))[0].sum(), x, create_graph=True)
        for module in (ours, theirs)
    )
    assert_agree(got, want)


@pytest.mark.parametrize("kind", ["GRU", "RNN", "GRUCell"])
def test_jacobians(kind):
    ours, theirs, x = both(kind)
    want = torch.func.jacrev(theirs)(x)
    assert_agree(torch.func.jacrev(ours)(x), want)
    assert_agree(torch.func.jacfwd(ours)(x), want)
    assert_agree(torch.autograd.functional.jacobian(ours, x, vectorize=True), want)


def test_gradients_of_each_sample():
    def gradients(gru):
        def loss(parameters, x, h):
            return torch.func.functional_call(gru, parameters, (x, h))[0].square().sum()

        each = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0, 0))
        return list(each(dict(gru.named_parameters()), x, h).values())

    (ours, theirs), x, h = twins("GRU", 5, 8), torch.randn(4, 6, 2, 5), torch.randn(4, 1, 2, 8)
    assert_agree(gradients(ours), gradients(theirs))


@pytest.mark.parametrize("kind", ["GRU", "LSTMCell"])
def test_forward_mode(kind):
    ours, theirs, x = both(kind)
    with forward_ad.dual_level(), torch.no_grad():
        dual = forward_ad.make_dual(x, torch.randn_like(x))
        assert_agree(*(forward_ad.unpack_dual(model(dual)).tangent for model in (ours, theirs)))


@pytest.mark.parametrize("kind", ["GRU", "GRUCell"])
def test_the_flop_counter_counts_the_same(kind):
    *models, x = both(kind)
    counts = []
    for model in models:
        with FlopCounterMode(display=False) as counter:
            model(x).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@ALL
def test_the_meta_device_gives_shapes(kind):
    ours, theirs, x = both(kind)
    y = ours.to("meta")(x.to("meta"))
    assert y.is_meta
    assert y.shape == theirs(x).shape


def test_augru_on_another_device():
    module, x = pydnn.torch.AUGRU(5, 8, 2, device="meta"), torch.empty(4, 3, 5, device="meta")
    y, h = module(x, x[..., 0])
    assert (y.shape, h.shape, y.is_meta) == ((4, 3, 8), (2, 3, 8), True)


def test_types_and_tensors_without_kernels():
    class Tagged(torch.Tensor):
        pass

    ours, theirs = twins("RNN", 5, 8, dtype=torch.complex64)
    x = torch.randn(4, 2, 5, dtype=torch.complex64)
    torch.testing.assert_close(ours(x), theirs(x))
    ours, theirs, x = both("GRU")
    y = ours(x.as_subclass(Tagged))
    assert type(y) is Tagged
    assert_agree(y.as_subclass(torch.Tensor), theirs(x))


@LAYERS
def test_an_exported_program_trains(kind):
    ours, theirs = twins(kind, 5, 8, 2)
    args = torch.randn(4, 2, 5), random_state(ours, 2)
    program = torch.export.export(ours, args).module()
    assert_agree(results(program, *args), results(theirs, *args))


@pytest.mark.parametrize("kind", ["GRUCell", "LSTMCell"])
def test_cells_compile_and_export(kind):
    ours, theirs, x = both(kind)
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    assert_agree(results(ours, x, call=compiled), results(theirs, x))
    assert_agree(torch.export.export(ours, (x,)).module()(x), theirs(x))


def test_revert_undoes_convert_in_place():
    ours, theirs, x = both("GRU")
    rnn, parameters = ours.rnn, [*ours.parameters()]
    assert pydnn.torch.revert(ours) is ours
    assert ours.rnn is rnn
    assert type(rnn) is nn.GRU
    assert all(a is b for a, b in zip(ours.parameters(), parameters, strict=True))
    assert_agree(ours(x), theirs(x), 0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["LSTM", "GRUCell"])
def test_a_reverted_model_can_be_quantized(kind):
    ours, theirs, x = both(kind)
    ours, theirs = map(torch.ao.quantization.quantize_dynamic, (pydnn.torch.revert(ours), theirs))
    assert type(ours.rnn) is getattr(torch.ao.nn.quantized.dynamic, kind)
    assert_agree(ours(x), theirs(x), 0)


def test_revert_keeps_parametrizations_and_names_what_it_leaves():
    class Custom(pydnn.torch.GRU):
        pass

    normed = nn.utils.parametrizations.weight_norm(pydnn.torch.GRUCell(4, 6), "weight_hh")
    model = nn.ModuleDict({"a": normed, "b": Custom(4, 6), "c": pydnn.torch.AUGRU(4, 6)})
    with pytest.warns(UserWarning, match="b: not reverted, since Custom is a subclass"):
        pydnn.torch.revert(model)
    assert type(nn.utils.parametrize.remove_parametrizations(normed, "weight_hh")) is nn.GRUCell
    assert type(model["c"]) is pydnn.torch.AUGRU


def test_convert_warns_when_there_is_nothing_to_convert():
    with pytest.warns(UserWarning, match="nothing to convert: Sequential holds no GRU"):
        pydnn.torch.convert(nn.Sequential(nn.Linear(5, 8), nn.ReLU()))
