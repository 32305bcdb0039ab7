"""Loops that count become scans, and mean the same."""

import numpy as np
import pytest

import pydnn
from tests.support.breadth import seeds

pytestmark = pytest.mark.frameworks
support = pytest.importorskip("tests.support.onnx_models")
normal, parsed = support.normal, support.parsed


def control_steps(session, feeds):
    words = (step.description.split()[0] for step in session.profile(feeds))
    assert support.numpy_steps(session, feeds) == []
    return [word for word in words if word in ("scan", "loop")]


def keras_loop(condition="Less (t_float, steps_float)", start=0, stride=1):
    """A masked cell as tf2onnx writes it: it passes weights on, and compares floats."""
    text = f"""(float[T, N, 5] x, bool[T, N, 1] mask, float[N, 7] h0)
        => (float[] ys, int32 t_end) {{
        shape = Shape <end = 1> (x)
        count = Squeeze (shape)
        steps = Cast <to = 6> (count)
        t_end, h_end, steps_end, W_end, ys = Loop ("", yes, start, h0, steps, W) <body = b
            (int64 i, bool go, int32 t, float[N, 7] h, int32 limit, float[5, 7] w)
            => (bool again, int32 t2, float[] h2, int32 limit, float[5, 7] w2, float[] y) {{
            frame = Gather (x, t)
            is_real = Gather (mask, t)
            a = MatMul (frame, w)
            b = MatMul (h, U)
            total = Sum (a, b, bias)
            new = Tanh (total)
            h2 = Where (is_real, new, h)
            y = Identity (h2)
            w2 = Identity (w)
            t2 = Add (t, stride)
            t_float = Cast <to = 1> (t2)
            steps_float = Cast <to = 1> (limit)
            again = {condition}
        }}>
    }}"""
    weights = {"W": normal(5, 7), "U": normal(7, 7, scale=0.3), "bias": normal(7)}
    numbers = {"start": np.int32(start), "stride": np.int32(stride), "half": np.float32(4.5)}
    return parsed(text, yes=True, three=np.float32(3), **numbers, **weights)


def keras_feeds(T, N):
    return {"x": normal(T, N, 5), "mask": normal(T, N, 1) > -1, "h0": normal(N, 7)}


@pytest.mark.parametrize(("start", "stride"), [(0, 1), (1, 2), (-2, 1)])
def test_a_keras_loop_is_a_scan_at_all_sizes(start, stride):
    calls = [keras_feeds(*sizes) for sizes in ((9, 1), (30, 1), (17, 7), (40, 3), (2, 5))]
    session = support.assert_agrees(keras_loop(start=start, stride=stride), *calls)
    assert [control_steps(session, feeds) for feeds in calls[:4]] == [["scan"]] * 4


def test_a_keras_loop_streams():
    causal, feeds = pytest.importorskip("tests.support.causal_models"), keras_feeds(12, 2)
    del (model := keras_loop()).graph.output[1]
    stream = support.InferenceSession(model).stream(along=(along := {"x": 0, "mask": 0}))
    got = causal.joined(stream, feeds, along, [1, 2, 7, 12], [0])
    support.assert_same(got, support.oracle(model).run(None, feeds))


def test_lengths_share_a_plan(plans):
    session = support.assert_agrees(keras_loop(), keras_feeds(20, 1), keras_feeds(90, 1))
    planned = len(plans)
    for T in range(20, 90, 7):
        assert len(session.run(None, keras_feeds(T, 1))[0]) == T
    assert len(plans) == planned


@pytest.mark.parametrize("condition", ["LessOrEqual (t_float, three)", "Less (t_float, half)"])
def test_a_bound_that_is_a_float(condition):
    support.assert_agrees(keras_loop(condition), keras_feeds(9, 2))


def test_a_bound_that_a_float_rounds_is_not_counted():
    text = """(float[1] x) => (float[] ys) {
        t_end, ys = Loop ("", yes, start) <body = b (int64 i, bool go, int64 t)
            => (bool again, int64 t2, float[1] y) {
            t2 = Add (t, one)
            a = Cast <to = 1> (t2)
            b = Cast <to = 1> (limit)
            again = Less (a, b)
            y = Neg (x)
        }>
    }"""
    model = parsed(text, yes=True, start=2**26, one=1, limit=2**26 + 16)
    feeds = {"x": normal(1)}
    assert len(support.oracle(model).run(None, feeds)[0]) < 16
    support.assert_agrees(model, feeds)


def test_an_index_out_of_range_is_still_an_error():
    session = support.InferenceSession(keras_loop(start=-10))
    with pytest.raises(pydnn.InvalidArguments, match=r"Gather.*out of range"):
        session.run(None, keras_feeds(9, 2))


_LINES = [
    "{y} = Tanh ({a})",
    "{y} = Add ({a}, {b})",
    "{y} = Mul ({a}, {b})",
    "{y} = Mul ({a}, bias)",
    "{y} = Sub (context, {a})",
    "{y} = Mul ({a}, gain)",
    "{y} = Add ({a}, clock)",
    "{y} = Mul ({a}, by_row)",
    "{y} = MatMul ({a}, W)",
    "{y} = Gemm <transB = 1> ({a}, W, bias)",
    "{y} = Softmax ({a})",
    "{y} = LayerNormalization <epsilon = 0.1> ({a}, bias)",
    "{t} = Less ({a}, {b}) {y} = Where ({t}, {a}, {b})",
    "{t} = ReduceMax <axes = [1]> ({a}) {y} = Sub ({b}, {t})",
    "{t} = Concat <axis = 1> ({a}, {b}) {y} = MatMul ({t}, wide)",
    "{t}, {t}u = Split <axis = 1> ({a}) {y} = Concat <axis = 1> ({t}u, {t})",
    "{t} = Reshape ({a}, folded) {t}u = Transpose <perm = [0, 2, 1]> ({t}) {y} = Flatten ({t}u)",
    "{t} = Unsqueeze ({a}, zero) {t}u = MatMul ({t}, W) {y} = Squeeze ({t}u, zero)",
    "{t} = Transpose ({a}) {t}u = MatMul (W, {t}) {y} = Transpose ({t}u)",
    "{t} = ReduceMean <axes = [0]> ({a}) {y} = Sub ({b}, {t})",
]
_ACROSS_ROWS = _LINES[-2:]


@pytest.mark.parametrize("seed", seeds(40))
def test_a_random_body(seed):
    rng = np.random.default_rng(seed)
    N, H = int(rng.choice([1, 1, 2, 6, 9])), int(rng.choice([6, 18, 40]))
    values, lines, chosen = ["h", "c", "frame"], [], rng.choice(_LINES, 6).tolist()
    for at, line in enumerate(chosen):
        a, b = values[-1] if rng.random() < 0.6 else rng.choice(values), rng.choice(values)
        lines.append(line.format(y=f"v{at}", t=f"t{at}", a=a, b=b))
        values.append(f"v{at}")
    c, y = rng.choice(values, 2)
    text = f"""(float[T, {N}, {H}] x, float[{H}, T] gains, float[T] times, float[{N}, {H}] context)
        => (float[] h_end, float[] c_end, float[] ys) {{
        h_end, c_end, ys = Scan (context, c0, x, gains, times) <num_scan_inputs = 3,
            scan_input_axes = [0, 1, 0], scan_input_directions = {rng.integers(2, size=3).tolist()},
            body = b (float[] h, float[] c, float[] frame, float[] gain, float[] clock)
            => (float[] h2, float[] c2, float[] y) {{
            {" ".join(lines)}
            mixed = Sum ({values[-1]}, frame, h)
            h2 = Tanh (mixed)
            c2 = Softsign ({c})
            y = Identity ({y})
        }}>
    }}"""
    stored = {"W": normal(H, H, scale=0.2), "wide": normal(2 * H, H, scale=0.2), "bias": normal(H)}
    stored |= {"c0": normal(N, H), "by_row": normal(N, 1), "folded": [N, 2, -1], "zero": [0]}
    calls = [
        {"x": normal(T, N, H), "gains": normal(H, T), "times": normal(T), "context": normal(N, H)}
        for T in (5, 8, 1)
    ]
    session = support.assert_agrees(parsed(text, **stored), *calls, tolerance=2e-4)
    if N == 1 or not set(chosen) & set(_ACROSS_ROWS):
        assert control_steps(session, calls[0]) == ["scan"]
