"""Random draws in a compiled step."""

# ruff: noqa: E402

import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.frameworks

import torch.nn.functional as F
from torch import nn
from torch.distributions import Bernoulli, Categorical, Normal, OneHotCategorical
from torch.testing import assert_close

from tests.support.torch_scans import compiled, drawn, loop, with_gradients

T, N, H = 100, 50, 4
CHANCES = torch.tensor([0.1, 0.2, 0.3, 0.4])

# From zeros [N, H]: a draw, and its mean and variance.
DRAWS = {
    "rand": (lambda z: torch.rand(N, H), 0.5, 1 / 12),
    "randn": (lambda z: torch.randn(z.shape), 0, 1),
    "rand_like": (torch.rand_like, 0.5, 1 / 12),
    "randn_like": (torch.randn_like, 0, 1),
    "randint": (lambda z: torch.randint(2, 5, (N, H)), 3, 2 / 3),
    "uniform_": (lambda z: z.new_empty(N, H).uniform_(-1, 3), 1, 4 / 3),
    "exponential_": (lambda z: torch.empty_like(z).exponential_(2), 0.5, 0.25),
    "normal": (lambda z: torch.normal(z + 1, 2), 1, 4),
    "bernoulli": (lambda z: torch.bernoulli(z + 0.3), 0.3, 0.21),
    "bernoulli_": (lambda z: torch.empty(N, H).bernoulli_(0.3), 0.3, 0.21),
    "multinomial": (lambda z: torch.multinomial(z + 5 * CHANCES, 1), 2, 1),
    "gumbel_softmax": (lambda z: F.gumbel_softmax(z + CHANCES.log(), hard=True).argmax(1), 2, 1),
    "dropout": (lambda z: F.dropout(torch.ones(N, H), 0.2), 1, 0.25),
    "dropout1d": (lambda z: F.dropout1d(z[..., None].expand(N, H, 3) + 1, 0.5).mean(2), 1, 1),
    "Normal.sample": (lambda z: Normal(z - 1, 0.5).sample(), -1, 0.25),
    "Normal.rsample": (lambda z: Normal(z - 1, 0.5).rsample(), -1, 0.25),
    "Bernoulli": (lambda z: Bernoulli(logits=z).sample(), 0.5, 0.25),
    "Categorical": (lambda z: Categorical(z + CHANCES).sample(), 2, 1),
    "OneHot": (lambda z: OneHotCategorical(logits=z.view(N, 2, 2)).sample()[..., 0], 0.5, 0.25),
}


def drawing(draw):
    return lambda h, x: (h, draw(x).float())


def correlation(a, b):
    return torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1].abs()


@pytest.mark.parametrize("gradients", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("name", DRAWS)
def test_moments_independence_and_seeds(name, gradients):
    (draw, mean, variance), results, threads = DRAWS[name], [], torch.get_num_threads()
    step = drawing(draw)
    try:
        for seed, count in (0, 1), (0, 2), (1, 2):
            torch.manual_seed(seed), torch.set_num_threads(count)
            with gradients():
                results.append(compiled(step, torch.zeros(N, H), torch.zeros(T, N, H))[1])
    finally:
        torch.set_num_threads(threads)
    ys, again, other = results
    error = 4.5 / ys.numel() ** 0.5
    assert torch.equal(ys, again)
    assert (
        abs(ys.mean() - mean) < error * variance**0.5 and abs(ys.var() / variance - 1) < 3 * error
    )
    for a, b in (ys, other), (ys[1:], ys[:-1]), (ys[:, 1:], ys[:, :-1]):
        assert correlation(a, b) < error


def test_two_draws_and_two_calls_differ():
    torch.manual_seed(0)
    step, xs = lambda h, x: (h, [torch.randn_like(x) for _ in range(2)]), torch.zeros(T, N, H)
    (a, b), (c, _) = (compiled(step, None, xs)[1] for _ in range(2))
    assert correlation(a, b) < 0.03 and correlation(a, c) < 0.03


def test_a_draw_without_rows_is_shared_by_them_and_may_choose_a_branch():
    torch.manual_seed(0)

    def step(h, x):
        return h, (x + torch.randn(H) if torch.rand(()) < 0.75 else x)

    ys = compiled(step, torch.zeros(N, H), torch.zeros(T, N, H))[1]
    assert (ys == ys[:, :1]).all() and 60 < ys[:, 0, 0].count_nonzero() < 90


def test_a_generator_of_the_user_s_and_a_first_step_of_its_own():
    generator, results, state = torch.Generator(), [], torch.get_rng_state()

    def step(h, x):
        return (h + torch.randn(N, H, generator=generator),) * 2

    for _ in range(3):
        generator.manual_seed(5)
        results.append(compiled(step, torch.zeros(()), torch.zeros(5, N))[1])
    assert_close(results[1:], results[:2])
    assert torch.equal(state, torch.get_rng_state()) and results[0].diff(dim=0).std() > 0.9


def test_gradients_are_those_with_the_noise_held_fixed():
    torch.manual_seed(0)
    linear, h, xs = nn.Linear(H, 2 * H).double(), drawn(3, H), drawn(5, 3, H)

    def normal(h, x):
        mean, spread = linear(h + x).chunk(2, 1)
        return Normal(mean.tanh(), F.softplus(spread))

    def step(h, x):
        z = (each := normal(h, x)).rsample()
        return z, (z, ((z - each.loc) / each.scale).detach())

    def fixed(h, x):
        return ((each := normal(h, x[0])).loc + each.scale * x[1],) * 2

    for _ in range(2):
        zs, noise = compiled(step, h, xs)[1]
        got, want = zs, loop(fixed, h, (xs, noise))[1]
        assert_close(*(with_gradients(y, [h, xs, linear.weight]) for y in (got, want)))
