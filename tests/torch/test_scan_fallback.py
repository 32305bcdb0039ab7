"""What `pydnn.torch.scan` cannot compile runs as the loop."""

# ruff: noqa: E402

import inspect
import random
import warnings

import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.frameworks

import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import pydnn.torch
from pydnn import InvalidArguments
from tests.support.torch_scans import assert_as_loop, compiled, drawn, loop

T, N, H = 5, 4, 4
W = torch.eye(H, dtype=torch.float64)


class Regulariser(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, g):
        return g + 1


def swallowing(h):
    try:
        return h.sort(1).values
    except Exception:
        return h


def line_of(function, offset=0):
    return f"{__file__}:{inspect.getsourcelines(function)[1] + offset}: "


def warned(cause, place):
    def scan(*args, **options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results = pydnn.torch.scan(*args, **options)
        [warning] = caught
        assert cause in str(warning.message) and place in str(warning.message)
        assert warning.filename == __file__
        return results

    return scan


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda h, x: (h + x.sort(1).values, h), "sort cannot be compiled"),
        (lambda h, x: (h + torch.fft.fft(x).real, h), "fft.fft cannot be compiled"),
        (lambda h, x: (h + ((x > 0).int() << 1), h), "<< cannot be compiled"),
        (lambda h, x: (h + x[x > 0].sum(), h), "a mask as an index"),
        (lambda h, x: (h + (x * 1j).tanh().imag, h), "complex numbers"),
        (lambda h, x: (h + x.diag_embed(dim1=0, dim2=1).sum(0), h), "diag_embed with dim1=, dim2="),
        (lambda h, x: (h + F.one_hot(x.argmax(1)).sum(), h), "num_classes="),
        (lambda h, x: (h + x.to(torch.half), h), "float16"),
        (lambda h, x: (h * x.tolist()[0][0], h), "Python number"),
        (lambda h, x: (h + Regulariser.apply(x), h), "a gradient out of zeros"),
        (lambda h, x: (torch.cat([h, x], 1)[:, 1:], x), "state changes"),
        (lambda h, x: (W.clone()[:].add_(h) + x, h), "writes into a tensor"),
    ],
)
def test_it_warns_once_with_the_cause_and_its_line(step, cause):
    h, xs = drawn(N, H), drawn(T, N, H)
    assert_as_loop(step, h, xs, scan=warned(cause, line_of(step)))
    assert_as_loop(step, h, xs)


def test_a_step_that_catches_the_refusal():
    scan = warned("sort", line_of(swallowing, 2))
    assert_as_loop(lambda h, x: (swallowing(h) + x, h), drawn(N, H), drawn(T, N, H), scan=scan)


def test_one_row_is_not_squeezed_away_in_silence():
    def step(h, x):
        return h + x, h.sum(1, keepdim=True).squeeze()

    assert_as_loop(step, drawn(N, H), drawn(T, N, H))
    assert_as_loop(step, drawn(1, H), drawn(T, 1, H))


@pytest.mark.parametrize(
    "write",
    [
        lambda count, h: count.add_(1),
        lambda count, h: count.data[:].add_(1),
        lambda count, h: count.__iadd__(h[0, 0] * 0 + 1),
        lambda count, h: count.__setitem__(0, count[0] + 1),
        lambda count, h: torch.add(count, 1, out=count),
    ],
)
def test_a_write_into_a_closed_over_tensor_happens_once_a_step(write):
    count = torch.zeros(1)

    def step(h, x):
        write(count, h)
        return h + count, None

    h, _ = warned("", line_of(write))(step, torch.zeros(N, H), torch.zeros(T, N, H))
    assert (count.item(), h[0, 0].item()) == (5, 15)


def test_hooks_run_once_a_step():
    linear, calls = nn.Linear(H, H), []

    def step(h, x):
        return linear(h + x), None

    with linear.register_forward_pre_hook(lambda *_: calls.append(1)):
        warned("Linear in the step has hooks", line_of(step, 1))(
            step, torch.ones(N, H), torch.ones(T, N, H)
        )
    compiled(step, torch.ones(N, H), torch.ones(T, N, H))
    assert len(calls) == T


RNG = np.random.default_rng()


@pytest.mark.parametrize(
    "step",
    [
        lambda h, x: (h + random.random(), h),
        lambda h, x: (h + np.random.rand(), h),
        lambda h, x: (h + np.random.randn() + random.gauss(0, 1), h),
        lambda h, x: (h + RNG.random(), h),
        lambda h, x: (h + x if random.random() < 2 else h, h),
        lambda h, x: (h + x if RNG.random() < 2 else h, h),
        lambda h, x: (h + torch.poisson(torch.ones(H)), h),
        lambda h, x: (h + torch.poisson(x), h),
    ],
)
def test_draws_are_those_of_the_loop(step):
    results = []
    for scan in warned("draws random numbers", line_of(step)), loop:
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        RNG.bit_generator.state = np.random.PCG64(0).state
        results.append(scan(step, torch.ones(N, H), torch.ones(T, N, H)))
    assert_close(*results)


def test_a_wrong_step_gets_the_error_of_the_loop():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        compiled(lambda h, x: (h @ W[:2], h), W, W[None])
    with pytest.raises(ZeroDivisionError):
        compiled(lambda h, x: 1 / 0, W, W[None])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"step": 3}, "step: expected a function"),
        ({"step": lambda h, x: h}, r"step: expected it to return \(state, outputs\)"),
        ({"xs": ()}, "xs: expected at least one tensor"),
        ({"xs": (torch.ones(T, N), np.ones(T))}, r"xs\[1\]: expected a tensor"),
        ({"xs": {"a": torch.ones(T, N), "b": torch.ones(9, N)}}, r"xs\['b'\]: expected 5 steps"),
        ({"reverse": "yes"}, "reverse: expected True or False"),
        ({"lengths": [1, 2]}, r"lengths: expected shape \(4,\)"),
        ({"lengths": [1, 2, 3, 6]}, "lengths: expected values from 0 to 5, got 6"),
        ({"lengths": [1.0] * N}, "lengths: expected integers"),
        ({"lengths": "long"}, "lengths: expected integers"),
    ],
)
def test_bad_arguments(change, message):
    good = {"step": lambda h, x: (h, x), "state": torch.ones(N, H), "xs": torch.ones(T, N, H)}
    with pytest.raises(InvalidArguments, match=message):
        compiled(**good | change)
