"""PyTorch modules as people have them: with derived weights, quantized, subclassed or wrapped."""

import random
import warnings

import numpy as np
import pytest

import pydnn
from pydnn.layers import from_torch
from tests.support.models import assert_close, normal

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore")]
X = normal(np.random.default_rng(0), 7, 2, 4, scale=1)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


def output(torch, module):
    with torch.no_grad():
        return module.eval()(torch.from_numpy(X))[0].numpy()


def derive(module, how):
    from torch.nn import utils
    from torch.nn.utils import parametrizations, prune

    for name in "weight_hh_l0", "weight_ih_l1_reverse":
        if how.startswith("prune"):
            prune.l1_unstructured(module, name, 0.5)
        elif how.startswith("spectral"):
            (utils if how == "spectral" else parametrizations).spectral_norm(module, name)
        else:
            form, dim, *pruned = how.split()
            (utils if form == "old" else parametrizations).weight_norm(module, name, int(dim))
            if pruned:
                prune.l1_unstructured(module, f"{name}_v", 0.5)
    if how == "prune":
        prune.l1_unstructured(module, "bias_hh_l1", 0.5)
    for parameter in module.parameters():  # as a step of training would
        parameter.data *= 1 + parameter.new_empty(parameter.shape).uniform_()
    return module


@pytest.mark.parametrize("how", ["old 0", "old 1", "old -1", "new 0", "new -1", "prune"])
def test_weight_norm_and_pruning(torch, tmp_path, how):
    gru = derive(torch.nn.GRU(4, 3, 2, bidirectional=True), how)
    net = torch.nn.ModuleDict({"rnn": gru, "head": torch.nn.Linear(6, 1)})
    torch.save(net.state_dict(), tmp_path / "net.pt")
    sources = net, net.state_dict(), tmp_path / "net.pt"
    models = [from_torch(gru), *(from_torch(s, "rnn", batch_first=False) for s in sources)]
    for model in models:
        assert_close(model(X), output(torch, gru))


@pytest.mark.parametrize("how", ["spectral", "spectral new"])
def test_other_parametrizations_need_the_module_and_leave_it_alone(torch, how):
    gru = derive(torch.nn.GRU(4, 3, 2, bidirectional=True), how)
    before = {name: tensor.clone() for name, tensor in gru.state_dict().items()}
    model = from_torch(gru)
    assert gru.training and all(torch.equal(before[k], v) for k, v in gru.state_dict().items())
    assert_close(model(X), output(torch, gru))
    with pytest.raises(pydnn.Unimplemented, match=r"weight_hh_l0: .*pass the module"):
        from_torch(gru.state_dict())


@pytest.mark.parametrize("dtype", ["qint8", "float16"])
@pytest.mark.parametrize("name", ["GRU", "LSTM", "LSTMCell"])
def test_dynamically_quantized_modules(torch, tmp_path, name, dtype):
    nn, is_cell = torch.nn, name.endswith("Cell")
    module = nn.LSTMCell(4, 3) if is_cell else getattr(nn, name)(4, 3, 2, bidirectional=True)
    net = nn.ModuleDict({"rnn": module, "head": nn.Linear(3, 1)})
    quantized = torch.ao.quantization.quantize_dynamic(net, dtype=getattr(torch, dtype))
    rnn = quantized["rnn"]
    module.load_state_dict({k: w.dequantize() for k, w in rnn.get_weight().items()}, strict=False)
    for model in from_torch(rnn), from_torch(quantized, "rnn"):
        assert_close(model(X), from_torch(module)(X))
    torch.save(quantized.state_dict(), tmp_path / "net.pt")
    for source in quantized.state_dict(), tmp_path / "net.pt":
        with pytest.raises(pydnn.InvalidArguments, match=r"quantized.*pass"):
            from_torch(source, "rnn")


def test_a_forward_of_its_own_is_refused_unless_it_agrees(torch):
    def subclass(change):
        class Own(torch.nn.GRU):
            def forward(self, x, h=None):
                return change(x, *super().forward(x, h))

        return Own(4, 4)

    for change in (
        lambda x, y, h: (x + y, h),
        lambda x, y, h: (y, 2 * h),
        lambda x, y, h: y[-1],
        lambda x, y, h: 1 / 0,
    ):
        with pytest.raises(pydnn.Unimplemented, match=r"Own has a forward of its own.*state_dict"):
            from_torch(subclass(change))
    with pytest.warns(match="agreed on a probe"):
        model = from_torch(harmless := subclass(lambda x, y, h: (y, h)))
    assert_close(model(X), output(torch, harmless))


def test_a_cell_with_pytorchs_keys_and_other_equations(torch):
    class Leaky(torch.nn.GRUCell):
        def forward(self, x, h=None):
            return super().forward(x, None if h is None else h / 2)

    with pytest.raises(pydnn.Unimplemented, match="Leaky has a forward"):
        from_torch(Leaky(4, 3))


def test_hooks_and_wrappers_are_probed(torch):
    class Wrapper(torch.nn.Module):
        def __init__(self, function):
            super().__init__()
            self.rnn, self.function = torch.nn.GRU(4, 4), function

        def forward(self, x):
            return self.function(self.rnn, x)

    residual = Wrapper(lambda rnn, x: (x + rnn(x)[0],))
    with pytest.raises(pydnn.Unimplemented, match=r"Wrapper has a forward.*prefix='rnn'"):
        from_torch(residual)
    turned = Wrapper(lambda rnn, x: (rnn(x.transpose(0, 1))[0].transpose(0, 1),))
    with pytest.raises(pydnn.Unimplemented, match="output differs"):
        from_torch(turned)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert_close(from_torch(turned, batch_first=True)(X), output(torch, turned))
        assert_close(from_torch(residual, "rnn")(X), output(torch, residual.rnn))
    with pytest.warns(match="fails on a probe"):
        from_torch(Wrapper(None))
    residual.rnn.register_forward_pre_hook(lambda _, args: (args[0] * 2,))
    with pytest.raises(pydnn.Unimplemented, match="hooks"):
        from_torch(residual, "rnn")


def test_the_probe_leaves_no_trace(torch):
    class Noisy(torch.nn.GRU):
        def forward(self, x):
            self.calls.append(torch.rand(1) + np.random.rand() + random.random())
            self.weight_hh_l0.data *= 1.000001
            return super().forward(x)

    module = Noisy(4, 3, 2, dropout=0.5)
    module.calls, weights = [], module.weight_hh_l0.clone()

    def generators():
        return torch.get_rng_state().tolist(), str(np.random.get_state()), random.getstate()

    before = generators()
    model = from_torch(module, stateful=True)
    assert generators() == before and model.state is None
    assert module.training and not module.calls and torch.equal(module.weight_hh_l0, weights)


def test_weights_that_amplify_roundings_are_not_refused(torch):
    module = torch.nn.RNN(64, 64, 4)
    for parameter in module.parameters():
        parameter.data.normal_(0, 2)
    assert len(from_torch(module).cells) == 4
