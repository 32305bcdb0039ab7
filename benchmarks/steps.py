"""Training through a step from each of several fields: `pydnn.torch.scan` beside the Python loop.

    python benchmarks/steps.py [NAME...]

The two take turns. A time is the median of both passes, and the loop gets the better of one thread
and all.
"""

import statistics
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor, nn

import pydnn.torch

ROUNDS, CALLS = 7, 5


class Workload(NamedTuple):
    step: Callable[[Any, Any], tuple[Any, Tensor]]
    state: Any
    xs: tuple[Tensor, ...]
    trained: Sequence[Tensor]


def trained(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return (0.3 * torch.randn(shape, dtype=dtype)).requires_grad_()


def parameters(*modules: nn.Module) -> list[Tensor]:
    return [*nn.ModuleList(modules).parameters()]


class Fire(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, excess: Tensor) -> Tensor:
        ctx.save_for_backward(excess)
        return (excess > 0).float()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient * F.relu(1 - ctx.saved_tensors[0].abs())


def spiking(T: int = 100, N: int = 32, H: int = 128) -> Workload:
    feedback = nn.Linear(H, H)

    def step(state: Any, x: Any) -> Any:
        potential = 0.9 * state[0] * (1 - state[1].detach()) + feedback(state[1]) + x[0]
        spikes = Fire.apply(potential - 1)  # type: ignore[no-untyped-call]
        return (potential, spikes), spikes

    return Workload(step, (torch.zeros(N, H),) * 2, (torch.rand(T, N, H),), parameters(feedback))


def reinforcement(T: int = 128, N: int = 8, H: int = 128) -> Workload:
    lstm = nn.LSTM(512, H)

    def step(state: Any, x: Any) -> Any:
        y, state = lstm(x[0][None], tuple(each * x[1] for each in state))
        return state, y

    xs = torch.randn(T, N, 512), (torch.rand(T, N, 1) > 0.1).float()
    return Workload(step, (torch.zeros(1, N, H),) * 2, xs, parameters(lstm))


def sampling(T: int = 50, N: int = 16, H: int = 200) -> Workload:
    cell, head = nn.GRUCell(40, H), nn.Linear(H, 64)

    def step(state: Any, x: Any) -> Any:
        mean, log_scale = head(h := cell(torch.cat([state[1], x[0]], 1), state[0])).split(32, 1)
        latent = torch.distributions.Normal(mean, log_scale.exp()).rsample()
        return (h, latent), latent

    state = torch.zeros(N, H), torch.zeros(N, 32)
    return Workload(step, state, (torch.randn(T, N, 8),), parameters(cell, head))


def decoding(T: int = 30, N: int = 16, H: int = 128) -> Workload:
    words, cell, head = nn.Embedding(200, H), nn.GRUCell(2 * H, H), nn.Linear(H, 200)
    encoded = trained(N, 40, H)

    def step(state: Any, x: Any) -> Any:
        shares = torch.einsum("nsh,nh->ns", encoded, state[0]).softmax(1)
        read = torch.einsum("ns,nsh->nh", shares, encoded)
        logits = head(h := cell(torch.cat([words(state[1]), read], 1), state[0]))
        return (h, logits.argmax(1)), logits

    state = torch.zeros(N, H), torch.zeros(N, dtype=torch.int64)
    return Workload(step, state, (torch.zeros(T),), [encoded, *parameters(words, cell, head)])


def video(T: int = 10, N: int = 4, H: int = 16) -> Workload:
    gates = nn.Conv2d(H + 1, 4 * H, 3, padding="same")

    def step(state: Any, x: Any) -> Any:
        new, *others = gates(torch.cat([state[0], x[0]], 1)).split(H, 1)
        admitted, kept, shown = map(torch.sigmoid, others)
        memory = admitted * new.tanh() + kept * state[1]
        return (h := shown * memory.tanh(), memory), h

    state = (torch.zeros(N, H, 16, 16),) * 2
    return Workload(step, state, (torch.randn(T, N, 1, 16, 16),), parameters(gates))


def traffic(T: int = 12, N: int = 16, H: int = 64) -> Workload:
    roads, gates = torch.rand(100, 100).softmax(1), nn.Linear(H + 1, 2 * H)

    def step(h: Any, x: Any) -> Any:
        new, kept = gates(roads @ torch.cat([h, x[0]], 2)).split(H, 2)
        return (torch.lerp(new.tanh(), h, kept.sigmoid()),) * 2

    return Workload(step, torch.zeros(N, 100, H), (torch.randn(T, N, 100, 1),), parameters(gates))


def matrix_memory(T: int = 128, N: int = 4, H: int = 64) -> Workload:
    def step(memory: Any, x: Any) -> Any:
        query, key, value = x
        memory = 0.95 * memory + key.unsqueeze(3) * value.unsqueeze(2)
        return memory, (query.unsqueeze(2) @ memory).squeeze(2)

    xs = tuple(trained(T, N, 4, H) for _ in range(3))
    return Workload(step, torch.zeros(N, 4, H, H), xs, xs)


def state_space(T: int = 200, N: int = 4, H: int = 64) -> Workload:
    poles, into, out = (trained(H, 32, dtype=torch.complex64) for _ in range(3))

    def step(modes: Any, x: Any) -> Any:
        modes = poles * modes + into * x[0][..., None]
        return modes, (out * modes).sum(2).real

    state = torch.zeros(N, H, 32, dtype=torch.complex64)
    return Workload(step, state, (torch.randn(T, N, H),), [poles, into, out])


def tracking(T: int = 200, N: int = 16, H: int = 6) -> Workload:
    motion, sensor = trained(H, H), trained(2, H)

    def step(state: Any, x: Any) -> Any:
        guess, spread = motion @ state[0], motion @ state[1] @ motion.T + torch.eye(H)
        gain = spread @ sensor.T @ (sensor @ spread @ sensor.T + torch.eye(2)).inverse()
        guess = guess + gain @ (x[0] - sensor @ guess)
        return (guess, (torch.eye(H) - gain @ sensor) @ spread), guess

    state = torch.zeros(N, H, 1), torch.eye(H).repeat(N, 1, 1)
    return Workload(step, state, (torch.randn(T, N, 2, 1),), [motion, sensor])


def hydrology(T: int = 365, N: int = 50, H: int = 16) -> Workload:
    shape, leak = (trained(H, dtype=torch.float64) for _ in range(2))

    def step(store: Any, x: Any) -> Any:
        spilled = x[0] * (store / 100).clamp(max=1) ** shape.exp() + leak.sigmoid() * store / 10
        return store + x[0] - spilled, spilled

    store, rain = torch.ones(N, H).double(), 8 * torch.rand(T, N, 1).double()
    return Workload(step, store, (rain,), [shape, leak])


WORKLOADS = [spiking, reinforcement, sampling, decoding, video, traffic]
WORKLOADS += [matrix_memory, state_space, tracking, hydrology]


def loop(step: Any, state: Any, xs: Sequence[Tensor]) -> tuple[Any, Tensor]:
    ys = []
    for x in zip(*xs, strict=True):
        state, y = step(state, x)
        ys.append(y)
    return state, torch.stack(ys)


def milliseconds(scan: Callable[..., Any], work: Workload, threads: int) -> float:
    torch.set_num_threads(threads)
    start = time.perf_counter()
    torch.autograd.grad(scan(*work[:3])[1].square().sum(), work.trained)
    return 1e3 * (time.perf_counter() - start)


def race(work: Workload, cores: int) -> tuple[float, float]:
    """pydnn's time, and its speed-up."""
    field = (pydnn.torch.scan, cores), (loop, 1), (loop, cores)
    rounds = [
        [
            statistics.median(milliseconds(scan, work, threads) for _ in range(CALLS))
            for scan, threads in field
        ]
        for _ in range(ROUNDS)
    ]
    ours, *theirs = map(statistics.median, zip(*rounds, strict=True))
    return ours, min(theirs) / ours


if __name__ == "__main__":
    warnings.filterwarnings("error", "pydnn.torch.scan")
    torch.manual_seed(0)
    chosen = [each for each in WORKLOADS if each.__name__ in sys.argv[1:]] or WORKLOADS
    cores = torch.get_num_threads()
    rows = [(each.__name__, *race(each(), cores)) for each in chosen]
    print(tabulate(rows, ["step", "pydnn, ms", "speed-up"], floatfmt=".1f"))
    print(f"geometric mean {statistics.geometric_mean(row[2] for row in rows):.1f}")
