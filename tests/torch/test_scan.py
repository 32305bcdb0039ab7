"""`pydnn.torch.scan` means the loop: for any state, and whatever changes between calls."""

# ruff: noqa: E402

import collections
import copy
from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.frameworks

import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import pydnn.torch
from pydnn.torch.scanning import recorder, tracing
from tests.support.torch_scans import assert_as_loop, compiled, drawn, loop, with_gradients

T, N, H = 4, 3, 5
Pair = collections.namedtuple("Pair", "h c")


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.drop = nn.Linear(2 * H, H), nn.LayerNorm(H), nn.Dropout(0)

    def step(self, h, x):
        h = torch.tanh(self.norm(self.linear(torch.cat([self.drop(x), h], -1))))
        return h, h

    def forward(self, xs):
        return compiled(self.step, xs.new_zeros(xs.shape[1:]), xs)[1]


def plain(model, xs):
    return loop(model.step, xs.new_zeros(xs.shape[1:]), xs)[1]


@pytest.mark.parametrize("reverse", [False, True])
def test_generated_code_at_many_sizes(reverse):
    model = Normed()
    for steps, rows in [(T, N), (1, 1), (7, H)]:
        h, xs = drawn(rows, H, dtype=torch.float32), drawn(rows, steps, H, dtype=torch.float32)
        results = []
        for how, dtype in (compiled, torch.float32), (loop, torch.float64):
            twin = copy.deepcopy(model).to(dtype)
            given = [h.to(dtype), xs.transpose(0, 1).to(dtype)]
            found = how(twin.step, *given, reverse=reverse)
            results.append(tree_leaves(with_gradients(found, [*given, *twin.parameters()])))
        # A gradient is a sum, whose rounding goes with its largest terms.
        for got, want in zip(*results, strict=True):
            assert (got - want).abs().max() <= 1e-5 * want.abs().max()


def test_nests():
    W = drawn(H, H)

    def step(state, x):
        pair, (m,) = state["pair"], state["rest"]
        h = torch.where(x["reset"], 0, pair.h) @ W + x["values"][0] * x["values"][1][:, None]
        return {"rest": [m + h], "pair": Pair(h.tanh(), pair.h)}, {"y": (h, m), "x": x["values"][0]}

    state = {"pair": Pair(drawn(N, H), drawn(N, H)), "rest": [drawn(N, H)]}
    xs = {"values": (drawn(T, N, H), torch.randint(3, (T, N))), "reset": torch.rand(T, N, 1) < 0.3}
    assert_as_loop(step, state, xs, [W])
    assert type(compiled(step, state, xs)[0]["pair"]) is Pair


@pytest.mark.parametrize("rows", [1, 3, H])
def test_use_tells_what_belongs_to_rows(rows):
    context, scale, W, b = drawn(rows, 6, H), drawn(rows, 1), drawn(H, H), drawn(H)
    limit, both = torch.randint(3, (rows,)), drawn(rows, H)

    def step(h, x):
        weights = (context @ h[:, :, None]).softmax(1)
        h = (weights * context).sum(1) * scale + x @ F.softplus(W) * b + both
        return torch.where((h.sum(-1) < limit)[:, None], h, -h).tanh(), (
            h @ both.T.detach().T[0],
            both,
        )

    assert_as_loop(step, drawn(rows, H), drawn(T, rows, H), [context, scale, W, b, both])


def test_one_tensor_as_rows_and_as_a_weight():
    W = drawn(H, H)
    assert_as_loop(lambda h, x: ((h @ W + W * x).tanh(), h), drawn(H, H), drawn(T, H, H), [W])


@pytest.mark.parametrize("channels", [2, H])
def test_without_a_batch(channels):
    W, U = drawn(H, channels), drawn(H, H)

    def step(h, x):
        h = torch.tanh(W @ x + U @ h)
        return h, h.sum()

    assert_as_loop(step, drawn(H), drawn(T, channels), [W, U])


def test_stacked_states_and_what_all_rows_share():
    def step(state, x):
        (h, clock), (x, rate, position) = state, x
        low = torch.tanh(h[0] * rate + x + position)
        return (torch.stack([low, h[1] * clock + low]), clock * 0.5 + rate), (h, clock)

    xs = drawn(T, N, H), drawn(T), drawn(T, H)
    assert_as_loop(step, (drawn(2, N, H), drawn()), xs)


def test_no_state_and_no_steps():
    assert_as_loop(lambda _, x: (None, x.tanh()), None, drawn(T, N, H))
    h, ys = compiled(Normed().step, start := torch.ones(N, H), torch.ones(0, N, H))
    assert h.equal(start) and ys.shape == (0, N, H)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("is_compiled", [True, False])
@pytest.mark.filterwarnings("ignore:pydnn.torch.scan")
def test_lengths(reverse, is_compiled):
    model, h, xs, lengths = Normed().double(), drawn(N, H), drawn(T, N, H), [2, 0, T]
    step = model.step if is_compiled else lambda h, x: model.step(h, x.cumsum(1))
    scan = compiled if is_compiled else pydnn.torch.scan
    rows = [
        loop(step, h[n, None], xs[:length, n, None], reverse)
        if length
        else (h[n, None], xs[:0, :1])
        for n, length in enumerate(lengths)
    ]
    ys = torch.cat([F.pad(y, (0, 0, 0, 0, 0, T - len(y))) for _, y in rows], 1)
    wanted = [h, xs, *model.parameters()]
    got = with_gradients(scan(step, h, xs, reverse=reverse, lengths=lengths), wanted)
    assert_close(got, with_gradients((torch.cat([last for last, _ in rows]), ys), wanted))


def test_it_is_never_stale():
    settings = {"W": drawn(H, H), "rate": 0.5, "branch": True, "function": torch.tanh}

    def step(h, x):
        h = settings["function"](h @ settings["W"] + settings["rate"] * x)
        return (h if settings["branch"] else -h), h / len(h)

    changes = [{}, {"rate": 0.25}, {"rate": 2}, {"branch": False}, {"W": drawn(H, H)}]
    for rows, change in enumerate([*changes, {"function": torch.sin}, {"rate": 0.5}], 1):
        settings |= change
        settings["W"].data.mul_(0.5)
        assert_as_loop(step, drawn(rows, H), drawn(T, rows, H), [settings["W"]])


def test_what_has_been_seen_is_not_worked_out_again(monkeypatch):
    def step(h, x):
        return (h.view(len(h), 1, H).tanh()[:, 0] * rate + x), None

    for rate in (0.1, 0.2):  # noqa: B007
        compiled(step, drawn(N, H), drawn(T, N, H))
    cells, real = tracing._cell.cache_info().misses, recorder.worked_out
    calls = []
    monkeypatch.setattr(recorder, "worked_out", lambda *a: calls.append(a[0]) or real(*a))
    for rate, steps, rows in [(0.3, T, N), (0.4, T + 1, N), (0.5, T, 11)]:  # noqa: B007
        assert_as_loop(step, drawn(rows, H), drawn(steps, rows, H))
    assert (tracing._cell.cache_info().misses, calls) == (cells, [torch.Tensor.view])


def test_dropout():
    drop, xs = nn.Dropout(0.25), torch.ones(50, 8, 10, dtype=torch.float64, requires_grad=True)

    def run():
        return compiled(lambda h, x: (h, (drop(x), drop(x))), xs[0], xs)[1]

    torch.manual_seed(1)
    ys, others = run()
    assert_close(ys.unique(), torch.tensor([0, 4 / 3], dtype=torch.float64))
    assert abs(ys.mean() - 1) < 0.04
    assert not (ys[0].equal(ys[1]) or ys.equal(others) or ys.equal(run()[0]))
    assert torch.autograd.grad(ys.sum(), xs)[0].equal(ys)
    torch.manual_seed(1)
    assert run()[0].equal(ys)
    drop.eval()
    assert run()[0].equal(xs)


def test_what_no_gradient_reaches_gets_none():
    used, cut = drawn(H), drawn(H)
    h, _ = compiled(lambda h, x: (h * used + (x * cut).detach(), None), drawn(N, H), drawn(T, N, H))
    h.sum().backward()
    assert used.grad is not None and cut.grad is None


def test_without_gradients():
    model, xs = Normed(), torch.randn(T, N, H)
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            ys = model(xs * 1)
        assert not ys.requires_grad
        assert_close(ys, plain(model, xs))


def test_backward_twice_and_after_other_calls():
    model, xs = Normed(), drawn(T, N, H, dtype=torch.float32)
    ys = model(xs).add_(1)
    model(2 * xs)
    for _ in range(2):
        got = torch.autograd.grad(ys[1:].sum(), xs, retain_graph=True)
        assert_close(got, torch.autograd.grad(plain(model, xs)[1:].sum(), xs))
    with torch.no_grad():
        model.linear.weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        ys.sum().backward()


def test_second_and_batched_derivatives():
    W = drawn(2, 2)

    def run(h, xs, W):
        def step(h, x):
            z = torch.cat([F.softplus(h @ W)[:, :1], x.sigmoid().amax(1, True)], 1)
            return torch.where(x > 0, z, z / h.norm(dim=1, keepdim=True)), h.flip(1) ** 2

        return compiled(step, h, xs, reverse=True, lengths=[2, 1])

    arguments = drawn(2, 2), drawn(2, 2, 2), W
    assert torch.autograd.gradcheck(run, arguments, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, arguments, fast_mode=True)


def test_under_transforms_and_compilers():
    model, xs = Normed(), torch.randn(2, T, N, H)
    assert_close(torch.vmap(model)(xs), torch.stack([plain(model, each) for each in xs]))

    def doubled(xs):
        return 2 * pydnn.torch.scan(model.step, xs[0], xs)[1]

    assert_close(torch.compile(doubled, backend="eager")(xs[0]), doubled(xs[0]))


def test_a_scan_inside_a_step():
    def step(h, x):
        return pydnn.torch.scan(lambda h, _: ((h + x).tanh(), None), h, torch.ones(2).double())[
            0
        ], h

    assert_as_loop(step, drawn(N, H), drawn(T, N, H))


def test_from_many_threads():
    model, batches = Normed(), [torch.randn(T + i, N, H) for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        got = [*pool.map(lambda xs: pydnn.torch.scan(model.step, xs[0], xs)[1], batches)]
    assert_close(got, [loop(model.step, xs[0], xs)[1] for xs in batches])


def test_distributed_data_parallel(tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        twin = copy.deepcopy(model := Normed())
        parallel = nn.parallel.DistributedDataParallel(model)
        for xs in torch.randn(3, T, N, H):
            parallel(xs).square().sum().backward()
            plain(twin, xs).square().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_close(
        *([p.grad for p in each.parameters()] for each in (model, twin)), atol=1e-4, rtol=1e-4
    )
