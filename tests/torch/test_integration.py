"""The modules inside the rest of PyTorch: autograd, compilers, copies and changing weights."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch")

from torch.nn.utils import parametrizations, parametrize, prune  # noqa: E402
from torch.nn.utils.rnn import pack_sequence  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import pydnn  # noqa: E402
from pydnn.torch import AUGRU, GRU, LSTM, RNN, convert, kernels, workspaces  # noqa: E402
from tests.support.torch_layers import assert_agree, results, twins  # noqa: E402

pytestmark = pytest.mark.frameworks

KINDS = pytest.mark.parametrize("kind", ["GRU", "LSTM"])


def sequences(T=5, N=3):
    return torch.randn(T, N, 4, requires_grad=True)


def optimizer_step(module):
    module(torch.ones(2, 1, 4))[0].sum().backward()
    torch.optim.SGD(module.parameters(), lr=0.1).step()


CHANGES = {
    "optimizer": optimizer_step,
    "data_in_place": lambda m: m.weight_hh_l0.data.mul_(2),
    "numpy": lambda m: m.weight_ih_l0.detach().numpy().fill(0.1),
    "data_replaced": lambda m: setattr(m.weight_hh_l0, "data", m.weight_hh_l0.data * 2),
    "parameter_replaced": lambda m: setattr(m, "bias_hh_l0", torch.nn.Parameter(m.bias_hh_l0 + 1)),
    "assigned": lambda m: m.load_state_dict(
        {name: -value for name, value in m.state_dict().items()}, assign=True
    ),
    "pruned": lambda m: prune.l1_unstructured(m, "weight_hh_l0", 0.5),
    "parametrized": lambda m: parametrize.register_parametrization(
        m, "weight_hh_l0", torch.nn.Tanhshrink()
    ),
}


@KINDS
@pytest.mark.parametrize("change", CHANGES)
def test_weights_never_go_stale(kind, change):
    (ours, theirs), x = twins(kind, 4, 6), sequences()
    with torch.no_grad():
        before = ours(x)[0]
    results(ours, x)
    for module in (ours, theirs):
        CHANGES[change](module)
    assert_agree(results(ours, x), results(theirs, x))
    with torch.no_grad():
        assert_agree(ours(x), theirs(x))
        assert not torch.allclose(ours(x)[0], before)


@KINDS
def test_functional_gradients(kind):
    (ours, theirs), x = twins(kind, 4, 6), sequences()
    weights = {name: 2 * value for name, value in ours.state_dict().items()}
    got = torch.func.grad(lambda w: torch.func.functional_call(ours, w, x)[0].sum())(weights)
    theirs.load_state_dict(weights)
    assert_agree(list(got.values()), torch.autograd.grad(theirs(x)[0].sum(), theirs.parameters()))


@KINDS
def test_a_retained_graph_survives_other_passes(kind):
    (ours, theirs), x = twins(kind, 4, 6), sequences()
    want, loss = torch.autograd.grad(theirs(x)[0].sum(), x), ours(x)[0].sum()
    for _ in range(3):
        ours(sequences())[0].sum().backward()
        assert_agree(torch.autograd.grad(loss, x, retain_graph=True), want)


@pytest.fixture
def small_workspaces_are_recycled(monkeypatch):
    monkeypatch.setattr(kernels, "_LEAST_RECYCLED", 0)


@pytest.mark.usefixtures("small_workspaces_are_recycled")
def test_a_workspace_is_reused_only_after_its_graph_lets_go():
    module, x = GRU(4, 6), sequences()
    workspaces._free.clear()

    def address(y):
        return y.grad_fn.saved_tensors[0].data_ptr()

    first, second = module(x)[0], module(x)[0]
    assert address(second) != address(first)
    assert not workspaces._free
    freed = address(first)
    first.sum().backward()
    assert len(workspaces._free) == 1
    assert address(module(x[:4])[0]) == freed


@pytest.mark.parametrize(
    ("kind", "options"), [("GRU", {}), ("RNN", {}), ("LSTM", {}), ("LSTM", {"proj_size": 9})]
)
@pytest.mark.usefixtures("small_workspaces_are_recycled")
def test_what_a_reused_workspace_held_has_no_effect(kind, options):
    ours, theirs = twins(kind, 4, 21, bidirectional=True, **options)
    ragged = pack_sequence([torch.randn(T, 4) for T in range(11, 0, -1)])
    for x in (sequences(11, 11), ragged):
        results(ours, x)
        assert workspaces._free
        for buffer in workspaces._free.values():
            buffer.fill(255)  # NaN
        assert_agree(results(ours, x), results(theirs, x))


@pytest.mark.usefixtures("small_workspaces_are_recycled")
def test_growing_sequences_leave_one_workspace():
    module = GRU(4, 64)
    workspaces._free.clear()
    for T in (1, 30, 100, 300):
        module(sequences(T))
    assert len(workspaces._free) == 1


@KINDS
def test_one_step_at_a_time_has_the_gradients_of_the_whole(kind):
    (ours, theirs), x = twins(kind, 4, 6), sequences()

    def stepwise(x):
        state, steps = None, []
        for frame in x.split(1):
            y, state = ours(frame, state)
            steps.append(y)
        return torch.cat(steps), state

    assert_agree(results(ours, x, call=stepwise), results(theirs, x))


@pytest.mark.parametrize("pick", [lambda y, s: y, lambda y, s: s[0], lambda y, s: s[1]])
def test_unused_outputs_and_frozen_weights(pick):
    (ours, theirs), x = twins("LSTM", 4, 6), sequences()
    for module in (ours, theirs):
        module.weight_ih_l0.requires_grad_(False)
    assert_agree(*(results(m, x, call=lambda x, m=m: pick(*m(x))) for m in (ours, theirs)))


def test_outputs_may_be_changed_in_place():
    (ours, theirs), x = twins("GRU", 4, 6), sequences()
    got = results(ours, x, call=lambda x: [output.relu_() for output in ours(x)])
    assert_agree(got, results(theirs, x, call=lambda x: [output.relu() for output in theirs(x)]))


def test_weights_changed_before_backward_are_refused():
    module = LSTM(4, 6)
    loss = module(sequences())[0].sum()
    with torch.no_grad():
        module.weight_hh_l0.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_checkpoints_and_hooks_that_move_saved_tensors():
    (ours, theirs), x = twins("GRU", 4, 6, 2), sequences()
    want = results(theirs, x)
    assert_agree(results(ours, x, call=lambda x: checkpoint(ours, x, use_reentrant=False)), want)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        assert_agree(results(ours, x), want)


def test_threads_share_a_module():
    ours, theirs = twins("LSTM", 4, 6)
    inputs = [sequences(T) for T in (3, 5, 5, 9) * 8]
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda x: torch.autograd.grad(ours(x)[0].sum(), x), inputs))
    assert_agree(got, [torch.autograd.grad(theirs(x)[0].sum(), x) for x in inputs])


def through_torch_save(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("kind", [GRU, LSTM, RNN, AUGRU])
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save]
)
def test_copies_are_equal_and_independent(kind, duplicate):
    module = kind(4, 6, 2)
    args = (sequences(), torch.rand(5, 3))[: 1 + (kind is AUGRU)]
    want = results(module, *args)
    twin = duplicate(module)
    module.weight_hh_l0.data.zero_()
    assert type(twin) is kind
    assert_agree(results(twin, *args), want)


class Tagger(torch.nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn, self.head = rnn, torch.nn.Linear(rnn.hidden_size * (1 + rnn.bidirectional), 2)

    def forward(self, x):
        y, state = self.rnn(x.sin())
        return self.head(y), state


@pytest.fixture
def compiler():
    torch.compiler.reset()
    yield torch.compile
    torch.compiler.reset()


def test_compile_with_its_defaults(compiler):
    model, x = Tagger(GRU(4, 6)), sequences()
    assert_agree(results(model, x, call=compiler(model)), results(model, x))


@KINDS
def test_compile_to_one_graph_for_any_length(compiler, kind):
    model = Tagger(twins(kind, 4, 6, 2, bidirectional=True, batch_first=True)[0])
    compiled = compiler(model, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(allow_rnn=True):
        for stance, x in (("default", sequences(5, 3)), ("fail_on_recompile", sequences(9, 7))):
            with torch.compiler.set_stance(stance):
                assert_agree(results(model, x, call=compiled), results(model, x))
        with torch.no_grad():
            assert_agree(compiled(x), model(x))


def test_compile_augru_and_packed_input(compiler):
    module, args = AUGRU(4, 6), (sequences(), torch.rand(5, 3, requires_grad=True))
    compiled = compiler(module, backend="aot_eager", fullgraph=True)
    assert_agree(results(module, *args, call=compiled), results(module, *args))
    module, x = LSTM(4, 6), pack_sequence([torch.randn(T, 4) for T in (2, 5)], enforce_sorted=False)
    assert_agree(results(module, x, call=compiler(module, backend="aot_eager")), results(module, x))


def test_export():
    model, x = Tagger(LSTM(4, 6)), torch.randn(5, 3, 4)
    assert_agree(torch.export.export(model, (x,)).module()(x), model(x))


def test_convert_keeps_parameters_hooks_and_sharing():
    gru, calls = torch.nn.GRU(4, 6).eval(), []
    gru.register_forward_hook(lambda module, *_: calls.append(type(module)))
    others = [torch.nn.LSTM(4, 6), torch.nn.RNN(4, 6, nonlinearity="relu")]
    model, x = torch.nn.ModuleList([Tagger(gru), gru, *others]), sequences()
    parameters, want = list(model.parameters()), [results(part, x) for part in model]
    assert convert(convert(model)) is model
    assert [type(part) for part in (model[0].rnn, *model[1:])] == [GRU, GRU, LSTM, RNN]
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert not gru.training
    assert_agree([results(part, x) for part in model], want)
    assert calls == [torch.nn.GRU, torch.nn.GRU, GRU, GRU]


def test_convert_a_parametrized_layer():
    module, x = parametrizations.weight_norm(torch.nn.GRU(4, 6), "weight_hh_l0"), sequences()
    want = results(module, x)
    assert isinstance(convert(module), GRU)
    assert_agree(results(module, x), want)
    assert type(parametrize.remove_parametrizations(module, "weight_hh_l0")) is GRU


def test_convert_names_what_it_leaves():
    class Custom(torch.nn.GRU):
        def forward(self, x):
            return torch.nn.GRU.forward(self, x)

    with pytest.warns(UserWarning, match="rnn: not converted, since the forward of Custom"):
        assert type(convert(Tagger(Custom(4, 6))).rnn) is Custom
    with pytest.raises(pydnn.InvalidArguments, match=r"model: expected a torch\.nn\.Module"):
        convert({})


class Scaled(torch.nn.LSTM):
    def forward(self, x, scale=2):
        return scale * super().forward(x)[0]


def test_a_subclass_keeps_its_behaviour_its_pickles_and_its_way_back(monkeypatch):
    layer, x, calls = Scaled(4, 6), torch.randn(5, 3, 4), []
    want, forward = layer(x, 3), pydnn.torch.LSTM.forward
    monkeypatch.setattr(pydnn.torch.LSTM, "forward", lambda *a: calls.append(1) or forward(*a))
    convert(layer)
    for each in layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert isinstance(each, Scaled) and repr(each) == "Scaled(4, 6)"
        torch.testing.assert_close(each(x, 3), want)
    assert len(calls) == 3 and type(pydnn.torch.revert(layer)) is Scaled
