"""Gradients of a scan: nothing from padding or from unused results, and `None` as in the loop."""

# ruff: noqa: E402

import math

import pytest

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore:pydnn.torch.scan")]

import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

from pydnn.torch import scan
from tests.support.torch_scans import compiled, drawn, loop, with_gradients

T, N, H = 5, 3, 4
TYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def assert_same_gradients(step, state, xs, wanted, loss):
    got, want = (
        torch.autograd.grad(loss(*how(step, state, xs)), wanted, allow_unused=True)
        for how in (compiled, loop)
    )
    assert_close(got, want, rtol=1e-4, atol=1e-5)


@TYPES
def test_unused_results_add_no_nan_and_no_zeros(dtype):
    w, head, seen = drawn(H, dtype=dtype), drawn(H, dtype=dtype), torch.randn(T, N, H, dtype=dtype)
    seen[2, 1] = math.nan

    def step(state, x):
        h = torch.tanh(state[0] * w + x[0])
        error = (h * head - x[1]) ** 2
        return (h, state[1] + error), (h, error)

    state, xs = (drawn(N, H, dtype=dtype), drawn(N, H, dtype=dtype)), drawn(T, N, H, dtype=dtype)
    for loss in (lambda last, ys: ys[0].sum(), lambda last, ys: last[0].sum()):
        assert_same_gradients(step, state, (xs, seen), [w, head, *state, xs], loss)


@TYPES
@pytest.mark.parametrize("steps", [1, 2, T])
def test_a_last_state_that_nothing_reads(dtype, steps):
    w, xs = drawn(H, dtype=dtype), torch.randn(steps, N, H, dtype=dtype)
    xs[-1] = math.nan
    step = lambda h, x: (torch.tanh(h + w * x), 2 * h)  # noqa: E731
    h = drawn(N, H, dtype=dtype)
    assert_same_gradients(step, h, xs, [w, h], lambda last, ys: ys.sum())


@pytest.mark.parametrize("steps", [1, 2, 9, 10])
def test_states_that_take_turns(steps):
    state, xs = (drawn(N, H), drawn(N, H)), drawn(steps, N, H)
    got, want = (
        torch.autograd.grad(last[0].sum(), state, materialize_grads=True)
        for last, _ in (
            how(lambda s, x: ((s[1] * x, s[0]), None), state, xs) for how in (scan, loop)
        )
    )
    assert_close(got, want)


def test_a_result_that_no_gradient_reaches_requires_none():
    step = lambda h, x: (h + x, (x.exp(), h, h.detach(), h.sign()))  # noqa: E731
    ys = compiled(step, drawn(N, H), torch.ones(T, N, H, dtype=torch.float64))[1]
    assert [y.requires_grad for y in ys] == [False, True, False, True]


def test_what_no_grad_only_passes_on_keeps_its_gradient():
    def step(h, x):
        with torch.no_grad():
            x = x.to(h.dtype).contiguous().cpu()
            gate, view = x.sigmoid(), x.view(N, H)
        return h + gate * x + view, None

    xs = drawn(T, N, H)
    assert_same_gradients(step, drawn(N, H), xs, [xs], lambda last, _: last.sum())


def row_by_row(step, state, xs, lengths, reverse, state_axes, output_axis):
    """What `lengths` means."""
    lasts, ys = [], []
    for row, length in enumerate(lengths):
        own = tree_map(lambda h, axis, row=row: h.narrow(axis, row, 1), state, state_axes)
        last, y = loop(step, own, xs[: max(length, 1), row, None].nan_to_num(1), reverse)
        lasts.append(last if length else own)
        ys.append(torch.cat([y[:length], y.new_zeros(len(xs) - length, *y.shape[1:])]))
    joined = tree_map(lambda axis, *each: torch.cat(each, axis), state_axes, *lasts)
    return joined, torch.cat(ys, output_axis + 1)


def stacked(f, cell):
    """[layers, rows, units], where the second layer hears of x a step late."""
    return lambda h, x: (new := torch.stack([cell(f(x), h[0]), cell(h[0], h[1])]), new)


def by_columns(f, cell):
    return lambda h, x: (new := cell(f(x), h.T).T, new)


def two_orders(f, cell):
    def step(state, x):
        h = cell(f(x), state[0])
        return (h, state[1] + state[0].T), torch.stack([h, -h])

    return step


def counting_down(f, cell):
    """A step more than a row has would divide by zero."""

    def step(state, x):
        h, left = state
        return (cell(f(x) / left, h), left - 1), h

    return step


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("lengths", [[4, 1], [0, 3]])
@pytest.mark.parametrize("function", [torch.log, lambda x: F.dropout(x.log().sort()[0], 1e-30)])
@pytest.mark.parametrize(
    ("make", "shapes", "state_axes", "output_axis"),
    [
        (stacked, (2, 2, 2), 1, 1),
        (by_columns, (2, 2), 1, 1),
        (two_orders, [(2, 2), (2, 2)], [0, 1], 1),
        (counting_down, [(2, 2), (2, 1)], [0, 0], 0),
    ],
)
def test_lengths_when_every_axis_has_the_size_of_the_batch(
    make, shapes, state_axes, output_axis, function, lengths, reverse
):
    cell, xs = nn.GRUCell(2, 2).double(), torch.rand(T, 2, 2, dtype=torch.float64) + 0.5
    state = tuple(drawn(*s) for s in shapes) if isinstance(shapes, list) else drawn(*shapes)
    state_axes = tuple(state_axes) if isinstance(state_axes, list) else state_axes
    if make is counting_down:
        state = state[0], torch.tensor(lengths).clamp(min=1).double()[:, None].requires_grad_()
    for row, (length, padding) in enumerate(zip(lengths, (math.nan, 0), strict=True)):
        xs[length:, row] = padding
    step = make(function, cell)
    wanted = [xs.requires_grad_(), *tree_leaves(state), *cell.parameters()]
    want = row_by_row(step, state, xs, lengths, reverse, state_axes, output_axis)
    how = compiled if function is torch.log else scan
    got = how(step, state, xs, reverse=reverse, lengths=lengths)
    assert_close(with_gradients(got, wanted), with_gradients(want, wanted))


def test_lengths_under_a_transform_and_an_export():
    cell, lengths = nn.GRUCell(2, 2), torch.tensor([4, 1])
    step, h, xs = stacked(torch.tanh, cell), torch.randn(2, 2, 2), torch.randn(T, 2, 2)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = cell

        def forward(self, h, xs):
            return scan(step, h, xs, lengths=lengths)[0]

    want = row_by_row(step, h, xs, lengths.tolist(), False, 1, 1)[0]
    assert_close(torch.vmap(Model())(h[None], xs[None])[0], want)
    assert_close(torch.export.export(Model(), (h, xs)).module()(h, xs), want)


@pytest.mark.parametrize("reverse", [False, True])
def test_an_input_that_only_has_the_size_of_the_batch(reverse):
    xs, positions, lengths = drawn(T, H, H), drawn(T, H), [5, 1, 0, 3]
    step = lambda h, x: (h + x[0] * x[1], None)  # noqa: E731
    last, _ = scan(step, xs[0] * 0, (xs, positions), reverse=reverse, lengths=lengths)
    assert_close(
        last, torch.stack([(xs[:n, i] * positions[:n]).sum(0) for i, n in enumerate(lengths)])
    )


def test_padding_stays_out_of_a_gradient_penalty():
    w, xs, lengths = drawn(H), torch.rand(T, 2, H, dtype=torch.float64) + 0.5, [T, 2]
    xs[2:, 1] = 0
    step = lambda h, x: (torch.tanh(h + w * x.log()), h)  # noqa: E731

    def penalty(last, _):
        (slope,) = torch.autograd.grad(last.sum(), w, create_graph=True)
        return slope, torch.autograd.grad(slope.square().sum(), w)

    h = torch.zeros(2, H, dtype=torch.float64)
    want = row_by_row(step, h, xs, lengths, False, 0, 0)
    assert_close(penalty(*compiled(step, h, xs, lengths=lengths)), penalty(*want))


@TYPES
def test_a_row_without_steps_passes_its_gradient_on(dtype):
    h, xs = drawn(2, 1, dtype=dtype), drawn(T, 2, 1, dtype=dtype)
    compiled(lambda h, x: (x.tanh(), x), h, xs, lengths=[3, 0])[0].sum().backward()
    assert h.grad.tolist() == [[0], [1]]
