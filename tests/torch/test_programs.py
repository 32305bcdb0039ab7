"""Each way that a call's program can go: weights in place or packed, any gradients, any order."""

import itertools
import os

import pytest

torch = pytest.importorskip("torch")

from torch.nn.utils.rnn import pack_sequence  # noqa: E402

import pydnn.torch  # noqa: E402
from pydnn.torch import equations, kernels  # noqa: E402
from tests.support.child import run_child  # noqa: E402
from tests.support.torch_layers import assert_agree, random_state, results, twins  # noqa: E402

pytestmark = pytest.mark.frameworks


@pytest.fixture(autouse=True)
def kernels_serve_and_fresh_memory_holds_nan(monkeypatch):
    for kind in ("GRU", "LSTM", "GRUCell", "LSTMCell"):
        theirs = getattr(torch.nn, kind)

        def forward(self, *args, original=theirs.forward, theirs=theirs):
            assert type(self) is theirs
            return original(self, *args)

        monkeypatch.setattr(theirs, "forward", forward)
    monkeypatch.setattr(equations, "compute", lambda *_: pytest.fail("not on kernels"))
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
@pytest.mark.parametrize(("C", "H"), [(32, 160), (21, 37)])
def test_short_and_long_calls(kind, C, H):
    ours, theirs = twins(kind, C, H)
    for T, N in (1, 1), (1, 7), (1, 33), (1, 150), (3, 2), (12, 1), (16, 20), (45, 1), (40, 9):
        args = torch.randn(T, N, C, requires_grad=True), random_state(ours, N)
        assert_agree(results(ours, *args), results(theirs, *args))


@pytest.mark.parametrize("kind", ["GRUCell", "LSTMCell"])
def test_a_cell_takes_a_slice_of_a_batch(kind):
    (ours, theirs), x = twins(kind, 32, 160), torch.randn(9, 2, 32, requires_grad=True)
    assert_agree(
        *(results(m, x, call=lambda x, m=m: m(x[:, 1], m(x[:, 0]))) for m in (ours, theirs))
    )


@pytest.mark.parametrize(
    "trained", ["x", "h", "weight_hh_l1", "bias_ih_l0_reverse", "weight_ih_l0 weight_hh_l1_reverse"]
)
def test_only_some_gradients(trained):
    ours, theirs = twins("GRU", 5, 19, 2, bidirectional=True, batch_first=True)
    x, h = torch.randn(3, 6, 5), random_state(ours, 3)
    named = [("x", x), ("h", h), *ours.named_parameters(), *theirs.named_parameters()]
    for name, tensor in named:
        tensor.requires_grad_(name in trained.split())
    got, want = (
        results(module, x, h, call=lambda *a, m=module: m(*a)[0]) for module in (ours, theirs)
    )
    assert_agree(got, want)


def test_the_gradient_of_y_may_come_in_either_order():
    ours, theirs = twins("LSTM", 5, 19, batch_first=True)
    x, grad = torch.randn(3, 6, 5, requires_grad=True), torch.randn(3, 6, 19)
    assert ours(x)[0].stride() == theirs(x)[0].stride()
    for dy in grad, grad.transpose(0, 1).contiguous().transpose(0, 1), torch._neg_view(grad):
        assert_agree(*(torch.autograd.grad(m(x)[0], x, dy) for m in (ours, theirs)))


def test_a_large_packed_batch():
    ours, theirs = twins("GRU", 5, 19, 2, bidirectional=True)
    x = pack_sequence([torch.randn(1 + n * n % 23, 5) for n in range(140)], enforce_sorted=False)
    x.data.requires_grad_()
    assert_agree(results(ours, x), results(theirs, x))
    got, want = (results(m, x, call=lambda x, m=m: m(x)[1]) for m in (ours, theirs))
    assert_agree(got, want)


def test_a_compiled_model_runs_packed_input_on_kernels():
    (ours, theirs), x = twins("GRU", 5, 19), pack_sequence([torch.randn(3, 5), torch.randn(2, 5)])
    compiled = torch.compile(lambda x: ours(x)[0].data.sin(), backend="eager")
    assert_agree(compiled(x), theirs(x)[0].data.sin())


def test_new_lengths_need_few_plans():
    module = pydnn.torch.GRU(5, 19)
    kernels.kernels_of.cache_clear()
    for T, N in itertools.product(range(17, 60), (5, 8)):
        module(torch.randn(T, N, 5))[0].sum().backward()
    assert len(kernels.kernels_of("lbr_gru", 5, 19, True, 0, 1, False, False).plans) <= 8


PEAK = """
import torch, pydnn.torch
from torch.nn.utils.rnn import pack_sequence

def growth(nn, train):
    train(nn, 100)
    open("/proc/self/clear_refs", "w").write("5")
    before = resident_megabytes()
    train(nn, 300)
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024 - before

def wide(nn, T):
    nn.GRU(2048, 32)(torch.ones(T, 32, 2048))[0].square().mean().backward()

def ragged(nn, T):
    x = pack_sequence([torch.ones(T, 32), *[torch.ones(2, 32)] * 255])
    nn.GRU(32, 128)(x)[0].data.square().mean().backward()

def many_lengths(nn, T):
    lstm = nn.LSTM(160, 160)
    for length in range(5, T // 4):
        lstm(torch.ones(length, 2, 160))[0].square().mean().backward()

for train in wide, ragged, many_lengths:
    ours, theirs = growth(pydnn.torch, train), growth(torch.nn, train)
    assert ours <= 1.25 * theirs + 16, (train, ours, theirs)
"""


@pytest.mark.skipif(not os.path.exists("/proc/self/clear_refs"), reason="needs Linux")
def test_training_takes_about_pytorchs_memory():
    run_child(PEAK, 32, OMP_NUM_THREADS="1")
