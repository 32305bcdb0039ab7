"""`run_streams`, and the caller's buffers."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pydnn
from pydnn.onnx.streams.kinds import FedBack
from tests.support.breadth import seeds

pytestmark = pytest.mark.frameworks
support = pytest.importorskip("tests.support.onnx_models")
exports = pytest.importorskip("tests.support.exports")
causal = pytest.importorskip("tests.support.causal_models")
published = pytest.importorskip("tests.support.published")
normal, parsed, Session = support.normal, support.parsed, support.InferenceSession
assert_same = support.assert_same


@pytest.fixture(scope="module")
def session():
    """It can fail, on a speaker from 5 on."""
    return Session(exports.streaming_model())


def callers(session, count):
    return [session.stream(exports.FEEDBACK, exports.first_state(1)) for _ in range(count)]


def rows(count):
    return {"x": normal(count, 1, 40), "speaker": np.arange(count)[:, None] % 5}


def singly(streams, feed):
    each = [x.run(None, {k: v[n, ...] for k, v in feed.items()}) for n, x in enumerate(streams)]
    return [*map(np.stack, zip(*each, strict=True))]


def assert_same_states(streams, others, tolerance=1e-4):
    for ours, theirs in zip(streams, others, strict=True):
        assert_same([*ours.state.values()], [theirs.state[x] for x in ours.state], tolerance)


def come_and_go(session, new, draw, frames):
    """Each stream has a twin that runs alone."""
    rng, pairs = np.random.default_rng(0), []
    for _ in range(frames):
        pairs = [pair for pair in pairs if rng.random() > 0.02]
        pairs += [(new(), new()) for _ in range(rng.poisson(0.8) + (not pairs))]
        ready = rng.permutation(len(pairs))[: 1 + rng.integers(len(pairs))]
        streams, twins = zip(*(pairs[n] for n in ready), strict=True)
        feed = draw(len(ready))
        got = (
            singly(streams, feed)
            if rng.random() < 0.1
            else session.run_streams([*streams], None, feed)
        )
        assert_same(got, singly(twins, feed), 1e-4)
    assert_same_states(*zip(*pairs, strict=True))


def test_streams_come_and_go(session):
    come_and_go(session, lambda: callers(session, 1)[0], rows, 2000)


@pytest.mark.parametrize("channels", [2, 64])
def test_streams_with_long_histories_come_and_go(channels):
    """The narrow model runs each in place, and the wide one shares its weights."""
    text = """(float[1, 2, T] x) => (float[] y) {
        a = Conv <pads = [40, 0], dilations = [20]> (x, w)
        b = Conv (a, up)
        y = Conv <pads = [1, 0]> (b, down)
    }"""
    shapes = {"w": (channels, 2, 3), "up": (channels, channels, 1), "down": (2, channels, 2)}
    session = Session(parsed(text, **{k: normal(*n, scale=0.2) for k, n in shapes.items()}))
    come_and_go(
        session, lambda: session.stream(along={"x": 2}), lambda n: {"x": normal(n, 1, 2, 1)}, 400
    )


@pytest.mark.parametrize("seed", seeds(8))
def test_streams_of_a_random_offline_model(seed):
    drawn = causal.CausalModel(3000 + seed)
    session, each = Session(drawn.model()), [drawn.feeds(252) for _ in range(7)]
    feeds = {name: np.stack([own[name] for own in each]) for name in each[0]}
    streams = [session.stream(along={"x": 2}) for _ in each]
    chunks = causal.chunks(feeds, {"x": 3}, [0, 5, *range(12, 253, 12)])
    parts = [session.run_streams(streams, None, chunk) for chunk in chunks]
    for n, (stream, own) in enumerate(zip(streams, each, strict=True)):
        outputs = zip(*([y[n] for y in part] for part in parts), stream.flush(), strict=True)
        want = support.oracle(drawn.model()).run(None, own)
        assert_same([np.concatenate(y, 2) for y in outputs], want, 2e-4)


@pytest.mark.parametrize("fpmath", [None, "int8"])
@pytest.mark.parametrize("name", ["silero", "dtln_2", "gtcrn"])
def test_a_published_model(name, fpmath, denoisers):
    model, session = (
        published.STREAMING[name],
        Session(published.path_of(name, denoisers), fpmath=fpmath),
    )
    first = {x: np.zeros(shape, "f") for x, shape in model.states.values()}
    streams, twins = ([session.stream("auto", first) for _ in range(37)] for _ in range(2))
    frames = model.frames(42)
    for t in range(5):
        feed = {key: np.stack([frame[key] for frame in frames[t : t + 37]]) for key in frames[0]}
        assert_same(
            session.run_streams(streams, None, feed), singly(twins, feed), 2e-3 if fpmath else 1e-4
        )


def test_a_new_number_plans_nothing_and_stays_native(plans, monkeypatch):
    session = Session(exports.streaming_model())
    session.run_streams(callers(session, 1), None, rows(1))
    plans.clear()
    monkeypatch.delattr(FedBack, "advance")
    for count in (*range(1, 70), 1000):
        assert session.run_streams(callers(session, count), ["y"], rows(count))[0].shape == (
            count,
            1,
            33,
        )
    assert plans == []


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_streams_never_mix(session, poison):
    streams, twins, feed = callers(session, 23), callers(session, 23), rows(23)
    want = session.run_streams(twins, None, feed)
    feed["x"][[3, 22], 0, 7] = poison
    for ours, theirs in zip(session.run_streams(streams, None, feed), want, strict=True):
        assert np.array_equal(np.delete(ours, [3, 22], 0), np.delete(theirs, [3, 22], 0))
    assert np.isnan(streams[3].state["h"]).all() and np.isfinite(streams[4].state["h"]).all()


@pytest.mark.parametrize("count", [1, 40])
def test_a_call_that_fails_names_its_stream_and_changes_none(session, count):
    streams, twins, feed = callers(session, count), callers(session, count), rows(count)
    for each in streams, twins, streams, twins:
        session.run_streams(each, None, feed)
    feed["speaker"][count // 2] = 5
    with pytest.raises(pydnn.InvalidArguments, match=f"stream {count // 2}: .*out of range"):
        session.run_streams(streams, None, feed)
    assert_same_states(streams, twins, 0)


BRANCHING = """(float[1, 3] x, bool mode, float[1, 3] h) => (float[] y, float[1, 3] next) {
    next = Add (x, h)
    CONDITION
    y = If (chosen) <then_branch = a () => (float[] one) { one = MatMul (next, w) },
                     else_branch = b () => (float[] other) { other = OTHER }>
}"""


@pytest.mark.parametrize(
    ("condition", "other"),
    [
        ("chosen = Identity (mode)", "Tanh (next)"),
        ("sum = ReduceSum <keepdims = 0> (x) chosen = Greater (sum, zero)", "Tanh (next)"),
        ("found = NonZero (x) n = Size (found) chosen = Cast <to = 9> (n)", "Neg (next)"),
    ],
)
def test_streams_may_go_different_ways(condition, other):
    text = BRANCHING.replace("CONDITION", condition).replace("OTHER", other)
    session = Session(parsed(text, w=normal(3, 3), zero=np.float32(0)))
    streams, twins = ([session.stream({"next": "h"}) for _ in range(21)] for _ in range(2))
    for modes in np.ones(21, bool), normal(21) > 0, np.zeros(21, bool):
        feed = {"x": normal(21, 1, 3), "mode": modes}
        assert_same(session.run_streams(streams, None, feed), singly(twins, feed))


def test_outputs_of_different_shapes_are_an_error():
    session = Session(
        parsed("(float[1, 1, T] x) => (float[] y) { y = Conv (x, w) }", w=normal(1, 1, 3))
    )
    old, new = session.stream(along={"x": 2}), session.stream(along={"x": 2})
    old.run(None, {"x": normal(1, 1, 4)})
    with pytest.raises(
        pydnn.InvalidArguments, match=r"stream 1 would have the shapes \[\[1, 1, 2\]\]"
    ):
        session.run_streams([old, new], None, {"x": normal(2, 1, 1, 4)})
    assert (old.state["pulses"], new.state) == (4, {})


def test_wrong_arguments_are_named(session):
    (a, b), feed = callers(session, 2), rows(2)
    session.run_streams([a, b], None, feed)
    state, foreign = a.state, callers(Session(exports.streaming_model()), 1)
    for streams, names, given, cause in [
        ([a, a], None, feed, "stream 1 is stream 0 again"),
        ([a, *foreign], None, feed, "stream 1 is of another model"),
        (foreign, None, rows(1), "stream 0 is of another model"),
        ([a, session.stream()], None, feed, "another `feedback`"),
        ([a, None], None, feed, "got NoneType"),
        ([], None, rows(0), "one stream or more"),
        (a, None, feed, "streams: expected a sequence"),
        ([a], None, feed, "x: expected a row for each of 1 streams"),
        ([a, b], None, [feed], "inputs: expected a dict"),
        ([a, b], None, {"x": feed["x"]}, "missing speaker"),
        ([a, b], None, feed | {"z": feed["x"]}, "inputs: expected one of"),
        ([a, b], None, feed | {"x": normal(2, 1, 39)}, "x: expected float32"),
        ([a, b], None, feed | {"h": normal(2, 1, 1, 20)}, "h: the stream feeds it back"),
        ([a, b], ["z"], feed, "output_names: expected one of"),
        ([a, b], ["h_out"], feed, "read it from `state`"),
    ]:
        with pytest.raises(pydnn.InvalidArguments, match=cause):
            session.run_streams(streams, names, given)
    assert_same([*a.state.values()], [*state.values()], 0)


def test_threads_serve_their_own_streams_at_once(session):
    feed = rows(19)
    feed["x"] = np.asfortranarray(feed["x"])

    def serve(_):
        streams = callers(session, 19)
        return [session.run_streams(streams, None, feed) for _ in range(50)][-1]

    with ThreadPoolExecutor(4) as pool:
        for got in pool.map(serve, range(4)):
            assert_same(got, serve(None), 0)


WIDE = """(float[50000] x, float[50000] h) => (float[50000] y, float[50000] next) {
    y = Neg (h)
    next = Add (x, h)
}"""


@pytest.mark.parametrize("count", [None, 1, 5])
def test_the_caller_s_buffers(count):
    session, lead = Session(parsed(WIDE)), (count,) if count else ()
    streams, x = [session.stream("auto") for _ in range(count or 1)], np.ones((*lead, 50000), "f")

    def run(out):
        if count:
            return session.run_streams(streams, None, {"x": x}, out=out)
        return streams[0].run(None, {"x": x}, out=out)

    roomy = np.zeros([n + 1 for n in x.shape], "f")
    for t, buffer in enumerate([np.empty_like(x), roomy, np.empty_like(x, order="F")] * 2):
        (y,) = run([buffer])
        assert y.shape == x.shape and np.shares_memory(y, buffer) and (y == -t).all()
    assert not roomy[-1].any()
    frozen = np.broadcast_to(np.float32(0), x.shape)
    for wrong in [x[..., 1:].copy()], [np.float64(x)], [frozen], [x[None]], [x, x], x, [None]:
        with pytest.raises(pydnn.InvalidArguments, match="out"):
            run(wrong)
    out = [np.empty_like(x)]
    tracemalloc.start()
    try:
        assert run(out)[0].flat[0] == -6 and tracemalloc.get_traced_memory()[1] < 20_000
    finally:
        tracemalloc.stop()
    assert (run([x])[0] == -7).all() and (streams[0].state["h"] == 8).all()
