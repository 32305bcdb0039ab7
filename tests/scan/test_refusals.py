"""What cannot be compiled is refused with the descriptor, at the user's line, with a way out."""

import inspect
import math
import random

import numpy as np
import pytest
import scipy.special

import pydnn
from pydnn import InvalidArguments, MemoryDesc
from pydnn.frontends.tracing.generators import Draws
from tests.support.scans import desc_of

H = 4
GENERATOR, LEGACY, PYTHONS = np.random.default_rng(), np.random.RandomState(), random.Random()
PLAIN = np.zeros(H)


def refusal(step, **options):
    """As many rows as units, so that no mistake shows in the shapes."""
    with pytest.raises(InvalidArguments) as caught:
        desc_of(step, {"x": (H,)}, {"h": (H,)}, {"W": (H, H)}, MB=H, **options)
    return str(caught.value)


def line_of(function, offset=0):
    return f"{__file__}:{inspect.getsourcelines(function)[1] + offset}: "


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x, h, W: h if x[:, 0] > 0 else x, "np.where"),
        (lambda x, h, W: h if W.sum() > 0 else x, "np.where"),
        (lambda x, h, W: max(h, x), "np.maximum"),
        (lambda x, h, W: (h > 0) and (x > 0), "& |"),
        (lambda x, h, W: h * math.exp(W[0, 0]), "NumPy's functions"),
        (lambda x, h, W: np.sort(h, 1), "np.sort cannot be compiled"),
        (lambda x, h, W: np.arcsinh(h), "arcsinh cannot be compiled"),
        (lambda x, h, W: np.cbrt(h), "cbrt cannot be compiled"),
        (lambda x, h, W: np.add.reduce(h, 1), "add.reduce with axis= cannot be compiled"),
        (lambda x, h, W: np.exp(h, where=x > 0), "with where="),
        (lambda x, h, W: h.argsort(1), ".argsort cannot be compiled"),
        (lambda x, h, W: h.sum(1, initial=1), "np.sum with initial= cannot be compiled"),
        (lambda x, h, W: h[[1, 0]], "mix the rows"),
        (lambda x, h, W: h[:, x.argmax(1)], "mix the rows"),
        (lambda x, h, W: h[x > 0], "an index"),
        (lambda x, h, W: np.tanh(h * 1j), "complex numbers"),
        (lambda x, h, W: scipy.special.softmax(h, -1), "asarray"),
        (lambda x, h, W: np.asarray(h), "asarray"),
        (lambda x, h, W: np.array([h, x]), "asarray"),
        (lambda x, h, W: h - h.mean(0), "mix the rows"),
        (lambda x, h, W: h / h.sum(), "mix the rows"),
        (lambda x, h, W: h / np.linalg.norm(h), "mix the rows"),
        (lambda x, h, W: h + x.T, "mix the rows"),
        (lambda x, h, W: h + x.sum(1), "mix the rows"),
        (lambda x, h, W: h @ x.T, "mix the rows"),
        (lambda x, h, W: h.T @ x, "mix the rows"),
        (lambda x, h, W: W @ h, "mix the rows"),
        (lambda x, h, W: np.einsum("ni,mi->ni", h, x), "mix the rows"),
        (lambda x, h, W: h[0] + x, "mix the rows"),
        (lambda x, h, W: h[::-1], "mix the rows"),
        (lambda x, h, W: np.split(h, 2)[0], "mix the rows"),
        (lambda x, h, W: np.concatenate([h, x]), "mix the rows"),
        (lambda x, h, W: h.reshape(-1), "mix the rows"),
        (lambda x, h, W: h.reshape(-1, 2), "mix the rows"),
        (lambda x, h, W: sum(row for row in h), "mix the rows"),
        (lambda x, h, W: h * W, "rows={...}"),
        (lambda x, h, W: h * np.eye(H), "rows={...}"),
        (lambda x, h, W: h * np.arange(len(h))[:, None], "rows={...}"),
        (lambda x, h, W: h / h.shape[0], "only in shapes"),
        (lambda x, h, W: h * (1 / h.shape[0]), "only in shapes"),
        (lambda x, h, W: h / np.sqrt(h.shape[0]), "only in shapes"),
        (lambda x, h, W: h / len(h), "only in shapes"),
        (lambda x, h, W: h / h.size, "only in shapes"),
        (lambda x, h, W: h if h.shape[0] == 1 else x, "only in shapes"),
        (lambda x, h, W: h.sum(1), "changes its shape"),
        (lambda x, h, W: h[:, :1], "changes its shape"),
        (lambda x, h, W: h.T, "changes its shape"),
        (lambda x, h, W: h @ W[:2], "do not match"),
        (lambda x, h, W: h + x[:, :3], "do not broadcast"),
        (lambda x, h, W: np.add(h, x, out=h), "a = a + b"),
        (lambda x, h, W: np.add(h, x, out=PLAIN), "a = a + b"),
        (lambda x, h, W: h * random.random(), "among the inputs"),
        (lambda x, h, W: h * np.random.rand(H), "among the inputs"),
        (lambda x, h, W: h * (np.random.rand(*h.shape) > 0.5), "among the inputs"),
        (lambda x, h, W: h * GENERATOR.normal(size=H), "among the inputs"),
        (lambda x, h, W: h * LEGACY.rand(), "among the inputs"),
        (lambda x, h, W: h * (PYTHONS.random() > 2), "among the inputs"),
    ],
)
def test_the_line_and_the_advice(function, advice):
    message = refusal(lambda x, h, W: {"h": function(x, h, W)})
    assert message.startswith(line_of(function)) and advice in message


def test_a_generator_that_is_made_in_the_step():
    def step(x, h, W):
        return {"h": h * np.random.default_rng().random()}

    assert "among the inputs" in refusal(step)


def test_a_counter():
    calls = []

    def step(x, h, W):
        calls.append(0)
        return {"h": h * len(calls)}

    assert refusal(step).startswith(line_of(step, 2) + "the step computes something else")


def test_a_view_of_what_was_written():
    def step(x, h, W):
        z = h + x
        part = z[:, :2]
        z *= 2
        return {"h": z, "y": part + 1}

    assert refusal(step).startswith(line_of(step, 4) + "this value shares memory")


def test_a_refusal_cannot_be_swallowed():
    def step(x, h, W):
        try:
            return {"h": np.sort(h)}
        except Exception:
            return {"h": h}

    assert refusal(step).startswith(line_of(step, 2))


def test_an_endless_step_is_cut_short():
    def step(x, h, W):
        while True:
            h = h * x

    assert refusal(step).startswith(line_of(step, 2) + "the step has more than 2,000 operations")


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda x, h: {"h": h}, "must take x, h, W as keywords"),
        (lambda x, h, W: h, "must return a dict"),
        (lambda x, h, W: {"y": h}, "no next value for the state 'h'"),
        (lambda x, h, W: {"h": h, "y": W[0, :2]}, "the rows as its first axis"),
        (lambda x, h, W: {"h": h, "y": None}, "expected numbers"),
        (lambda x, h, W: {"h": h, "x": x}, "'x' would stand for two tensors"),
        (lambda x, h, W: {"h": h, "dst_h": x}, "'dst_h' would stand"),
        (lambda x, h, W: {"h": h, "diff_W": x}, "'diff_W' would stand"),
        (lambda x, h, W: {"h": h, "workspace": x}, "'workspace' would stand"),
    ],
)
def test_what_goes_in_and_out(step, cause):
    message = refusal(step)
    assert message.startswith(line_of(step)) and cause in message


def md(*dims, dtype="f32"):
    return MemoryDesc(dims, dtype)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"step": None}, "step: expected a function"),
        ({"inputs": [md(3, 2, 4)]}, "inputs: expected a dict"),
        ({"inputs": {}}, "inputs: expected at least one"),
        ({"inputs": {"x": md(3)}}, r"x: expected shape \(T, MB, ...\)"),
        ({"inputs": {"x": [1.0]}}, "x: expected a NumPy array"),
        ({"inputs": {"x": md(3, 2, 0)}}, "x: expected some channels"),
        ({"inputs": {"x": md(3, 2), "z": md(4, 2)}}, r"z: expected shape \(T=3, MB=2, ...\)"),
        ({"inputs": {"x": md(3, 2, dtype="f16")}}, "x: expected type f32 or bool or s32 or s64"),
        ({"states": {"h": md(5, 4)}}, r"h: expected shape \(MB=2, ...\), got \(5, 4\)"),
        ({"states": {"h": md(2, 4, dtype="f64")}}, "h: expected type f32 or .*, got f64"),
        ({"weights": {"x": md(4)}}, "'x' would stand for two tensors"),
        ({"weights": {"lengths": md(4)}}, "'lengths' would stand"),
        ({"rows": {"diff_dst_h": md(2)}}, "'diff_dst_h' would stand"),
        ({"rows": {1: md(2)}}, "rows: expected names as keys"),
        ({"reverse": "yes"}, "reverse: expected True or False"),
    ],
)
def test_bad_descriptions(change, message):
    good = {"inputs": {"x": md(3, 2, 4)}, "states": {"h": md(2, 4)}, "weights": {}}
    with pytest.raises(InvalidArguments, match=message):
        pydnn.ScanDesc(**{"step": lambda **t: {"h": t["h"]}} | good | change)


@pytest.mark.parametrize("kind", ["PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"])
def test_every_draw_is_seen_and_none_is_taken_back(kind):
    """Also the one that only uses up what an earlier draw has left."""
    makers = [
        lambda: np.random.Generator(getattr(np.random, kind)(0)),
        lambda: np.random.RandomState(getattr(np.random, kind)(0)),
        lambda: random.Random(0),
    ]
    draws = [lambda g: g.random(dtype="f"), lambda g: g.normal(), lambda g: g.gauss(0, 1)]
    for make, draw in zip(makers, draws, strict=True):
        generator, twin = make(), make()
        for _ in range(4):
            watched = Draws([generator])
            assert not watched.have_happened()
            assert draw(generator) == draw(twin)
            assert watched.have_happened()
