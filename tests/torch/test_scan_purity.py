"""A step that keeps or changes something outside its state still means the loop."""

# ruff: noqa: E402

import collections
import copy
import gc
import io
import itertools
import random
import threading
import time

import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore:pydnn.torch.scan")]

from torch import nn
from torch.testing import assert_close

from pydnn import InvalidArguments
from pydnn.torch import scan
from pydnn.torch.scanning import watching
from tests.support.torch_scans import assert_as_loop, compiled, drawn, loop, with_gradients

T, N, H = 5, 3, 4


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, g):
        return 0.5 * g


class Neuron(nn.Module):
    def __init__(self, fire=torch.tanh, is_buffer=False):
        super().__init__()
        self.fire, self.remembers = fire, True
        (self.register_buffer if is_buffer else self.__setattr__)("v", torch.zeros(H))

    def forward(self, x):
        v = 0.9 * self.v + x
        if self.remembers:
            self.v = v
        return self.fire(v)


def nested(module):
    for _ in range(8):
        module = nn.Sequential(module)
    return lambda h, x: (h + module(x), h)


def delayed():
    line = collections.deque([0.0, 0.0], 2)

    def step(h, x):
        old = line[0]
        line.append(x)
        return h + old, h

    return step


def counted_in_a_class():
    class Clock:
        now = 0

    def step(h, x):
        Clock.now += 1
        return (h + x if Clock.now % 4 else h - x), h

    return step


def cycled(items, function=lambda x: x):
    values = itertools.cycle(items)
    return lambda h, x: (h + next(values) * function(x), h)


def through_numpy():
    array = np.zeros(H)
    shared = torch.from_numpy(array)

    def step(h, x):
        array[:] += 1
        return h + shared * x, h

    return step


def by_a_counted_index():
    weights, times = torch.arange(40.0), itertools.count()
    return lambda h, x: (h + weights[next(times)] * x, h)


IMPURE = {
    "deque": delayed,
    "class": counted_in_a_class,
    "numbers": lambda: cycled([1.0, 1.0, 1.0, -1.0]),
    "tensors": lambda: cycled([torch.ones(H), -torch.ones(H)]),
    "uncompiled": lambda: cycled([1.0, -1.0], lambda x: x.sort().values),
    "numpy": through_numpy,
    "index": by_a_counted_index,
}


@pytest.mark.parametrize("name", IMPURE)
def test_an_impure_step_runs_as_the_loop_call_after_call(name):
    ours, theirs, h, xs = IMPURE[name](), IMPURE[name](), drawn(N, H), drawn(T, N, H)
    with pytest.warns(RuntimeWarning, match="plain loop"):
        got = [scan(ours, h, xs) for _ in range(3)]
    want = [loop(theirs, h, xs) for _ in range(3)]
    assert_close(with_gradients(got, [h, xs]), with_gradients(want, [h, xs]))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("options", [{}, {"is_buffer": True}, {"fire": Spike.apply}])
def test_what_a_module_stores_is_carried(options, reverse):
    ours, theirs, h, xs = Neuron(**options), Neuron(**options), drawn(N, H), drawn(T, N, H)
    results = []
    for how, neuron in (compiled, ours), (loop, theirs):
        step = nested(neuron)
        calls = [(how(step, h, xs, reverse=reverse), neuron.v) for _ in range(3)]
        results.append(with_gradients(calls, [h, xs]))
    assert_close(*results)
    assert type(ours.v) is torch.Tensor


def test_equal_parameters_are_told_apart():
    weights = [torch.ones(H, dtype=torch.float64, requires_grad=True) for _ in range(T)]
    assert_as_loop(cycled(weights), drawn(N, H), drawn(T, N, H), weights, scan)


def test_what_a_step_collects_is_what_the_loop_would():
    kept, xs = [], drawn(T, N, H)
    for _ in range(2):
        scan(lambda h, x: (h + x, kept.append(h)), torch.zeros(N, H), xs)
    assert len(kept) == 2 * T and type(kept[0]) is torch.Tensor
    assert_close(kept[-1], xs[:-1].sum(0))


@pytest.mark.parametrize("is_buffer", [False, True])
def test_a_module_that_starts_to_remember(is_buffer):
    neuron, h, xs = Neuron(is_buffer=is_buffer), torch.zeros(N, H), torch.randn(T, N, H)
    step, neuron.remembers = nested(neuron), False
    compiled(step, h, xs)
    neuron.remembers = True
    twin = copy.deepcopy(neuron)
    assert_close(scan(step, h, xs), loop(nested(twin), h, xs))
    assert_close(neuron.v, twin.v)
    torch.save(neuron.state_dict(), io.BytesIO())


def test_a_step_that_turns_impure_is_an_error_and_leaves_its_modules_alone():
    module, h, xs = nn.Identity(), drawn(N, H), drawn(T, N, H)
    module.rate, module.growth, kept = 1.0, 1.0, []

    def step(h, x):
        module.rate *= module.growth
        if module.rate < 0:
            kept.append(h)
        return h + module.rate * module(x), None

    compiled(step, h, xs)
    module.growth = 2.0
    with pytest.raises(InvalidArguments, match="something else from one time step to the next"):
        scan(step, h, xs)
    assert module.rate == 1.0
    module.growth = 1.0
    compiled(step, h, xs)
    module.rate = -1.0
    with pytest.raises(InvalidArguments, match="keeps one of its values"):
        scan(step, h, xs)
    with pytest.raises(InvalidArguments, match="left over"):
        kept[0].exp()


def imported_draw():
    from numpy.random import rand

    return rand()


@pytest.mark.parametrize(
    "draw", [random.random, lambda: random.random(), lambda: np.random.rand(), imported_draw]
)
def test_a_step_that_starts_to_draw(draw):
    settings, xs = {"chance": 1}, torch.ones(80, N, H, dtype=torch.float64)

    def step(h, x):
        is_taught = settings["chance"] == 1 or draw() < settings["chance"]
        return (h + x if is_taught else h), None

    compiled(step, xs[0], xs)
    settings["chance"] = 0.9
    random.seed(0), np.random.seed(0)
    assert all(60 < scan(step, xs[0] * 0, xs)[0][0, 0] < 80 for _ in range(3))


def test_a_much_longer_call_is_watched_again():
    step, h, xs = cycled([1.0] * 5 + [-1.0] * 5), drawn(N, H), drawn(8, N, H)
    compiled(step, h, xs[:2])
    assert_close(scan(step, h, xs)[0], h + xs[:3].sum(0) - xs[3:8].sum(0))


def test_a_pure_step_is_watched_once(monkeypatch):
    tapes, record = [], watching.CheckedTape.record
    monkeypatch.setattr(watching.CheckedTape, "record", lambda *a: tapes.append(0) or record(*a))
    cell = nn.GRUCell(H, H).double()
    for _ in range(3):
        context = drawn(N, H)

        def step(h, x, context=context):
            def cycle():
                return cycle, x

            return cell(x + context + x.new_ones(len(x), 1), h), h[:, :2].detach()

        assert_as_loop(step, drawn(N, H), drawn(T, N, H), [context])
    assert len(tapes) == T


@pytest.mark.parametrize("generation", [0, 1, 2])
def test_a_collection_during_the_step_does_not_make_its_garbage_count_as_kept(generation):
    def step(h, x):
        def cycle():
            return cycle, x

        gc.collect(generation)
        return (h + x if x.sum() > 0 else h - x), None

    for _ in range(2):
        assert_as_loop(step, drawn(N, H), drawn(2, N, H))


def test_other_threads_keep_their_random_numbers():
    numbers, is_done = [], threading.Event()

    def load():
        while not is_done.wait(1e-4):
            numbers.extend(
                (random.random(), np.random.random(), torch.rand((), dtype=float).item())
            )

    def step(h, x):
        time.sleep(0.002)
        return h + x * torch.ones(H), None

    (thread := threading.Thread(target=load)).start()
    try:
        for _ in range(5):
            assert_as_loop(step, drawn(N, H), drawn(T, N, H), scan=scan)
    finally:
        is_done.set()
        thread.join()
    assert len(set(numbers)) == len(numbers) > 0


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z, function):
        return function(z)

    @staticmethod
    def backward(ctx, g):
        return g.clamp(-0.1, 0.1), None


@pytest.mark.parametrize(
    "function",
    [torch.enable_grad()(torch.tanh), lambda z: z, lambda z: torch.ones(z.shape, dtype=z.dtype)],
)
def test_a_function_keeps_its_backward(function):
    w = drawn(H)
    for _ in range(2):
        step = lambda h, x: (Clipped.apply(h * w + x, function), h)  # noqa: E731
        assert_as_loop(step, drawn(N, H), drawn(T, N, H), [w], scan)


def test_a_function_of_weights_alone_is_compiled():
    w = drawn(H)
    for _ in range(2):
        step = lambda h, x: (h * Spike.apply(w) + x, h)  # noqa: E731
        assert_as_loop(step, drawn(N, H), drawn(T, N, H), [w])


def test_autocast_inside_a_step_does_not_depend_on_earlier_calls():
    linear, h, xs = nn.Linear(H, H), torch.zeros(N, H), torch.randn(T, N, H)

    def step(h, x):
        with torch.autocast("cpu", enabled=is_narrow):
            return linear(h + x).float(), None

    for is_narrow in (False, True, False):  # noqa: B007
        assert_close(scan(step, h, xs), loop(step, h, xs))


@pytest.mark.parametrize("source", [torch.zeros_like, lambda h: h[:, :1].expand(-1, H).clone()])
def test_a_write_through_a_view_is_not_lost(source):
    def step(h, x):
        new = source(h)
        new[:, :2].add_(x[:, :2])
        new[:, 2:] = h[:, :2]
        return new, None

    def augmented(h, x):
        new = source(h)
        new[:, :2] += x[:, :2]
        return new, None

    assert_as_loop(step, drawn(N, H), drawn(T, N, H), scan=scan)
    assert_as_loop(augmented, drawn(N, H), drawn(T, N, H))


def test_a_copy_that_is_overwritten_and_then_written_through_a_view():
    def step(h, x):
        z = x[:, :2].clone()
        z[:] = x[:, 2:]
        z[:, :1].mul_(2)
        return h, z

    assert_as_loop(step, drawn(N, H), drawn(T, N, H), scan=scan)


def test_a_closed_over_tensor_on_the_left_is_no_cause_to_watch_again(monkeypatch):
    w, h, xs = drawn(H), drawn(N, H), drawn(T, N, H)

    def step(h, x):
        y = w * h + (w + x) + (w - x) * (w == x) + w / (2 + x * x) * (w < h) + w.abs() ** x
        return y.tanh(), w @ y.T

    compiled(step, h, xs)
    monkeypatch.setattr(watching.CheckedTape, "record", None)
    assert_as_loop(step, h, xs, [w])
