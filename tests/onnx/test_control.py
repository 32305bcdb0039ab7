"""If, Loop, Scan, functions, and shapes that data decides, beside ONNX Runtime."""

import numpy as np
import pytest

import pydnn

pytestmark = pytest.mark.frameworks
support = pytest.importorskip("tests.support.onnx_models")
assert_agrees, normal, parsed = support.assert_agrees, support.normal, support.parsed
numpy_steps, Session = support.numpy_steps, support.InferenceSession
both = pytest.mark.parametrize("load", [Session, support.backend])


@both
def test_a_loop_stacks_its_scan_outputs(load):
    text = """(float[T,N,3] x, float[N,4] h0, int64 count) => (float[N,4] h, float[?,N,4] y) {
        h, y = Loop(count, yes, h0) <body = step (int64 t, bool go, float[N,4] old)
                                             => (bool again, float[N,4] new, float[2,4] out) {
            frame = Gather(x, t)
            a = MatMul(frame, W)
            b = Gemm(old, R, a)
            new = Tanh(b)
            out = Identity(new)
            again = Identity(go)
        }>
    }"""
    model = parsed(text, 13, yes=True, W=normal(3, 4), R=normal(4, 4, scale=0.5))
    feeds = {"x": normal(7, 2, 3), "h0": normal(2, 4)}
    session = assert_agrees(model, *(feeds | {"count": np.array(n)} for n in (7, 3, 0)), load=load)
    with pytest.raises(pydnn.InvalidArguments, match=r"Gather.*out of range"):
        session.run(None, feeds | {"count": np.array(8)})


@both
def test_a_loop_without_a_condition_runs_its_count(load):
    text = """(float[T,N,3] x, float[1,N,4] h0) => (float[1,N,4] h) {
        h = Loop(count, "", h0) <body = step (int64 t, bool go, float[1,N,4] old)
                                         => (bool again, float[1,N,4] new) {
            y, new = GRU<hidden_size=4>(x, W, R, B, "", old)
            again = Identity(go)
        }>
    }"""
    model = parsed(text, count=3, **support.recurrent_weights("GRU", 3, 4))
    assert_agrees(model, {"x": normal(2, 2, 3), "h0": normal(1, 2, 4)}, load=load)


@pytest.mark.parametrize("collects", [False, True])
def test_a_loop_ends_when_its_data_says_so(collects):
    text = f"""(float[3] x) => (float[3] last{", float[?,3] trail" * collects}) {{
        last{", trail" * collects} = Loop("", yes, x) <body = step (int64 t, bool go, float[3] old)
                => (bool again, float[3] new{", float[3] out" * collects}) {{
            new = Add(old, old)
            out = Neg(new)
            size = ReduceL1<keepdims=0>(new)
            again = Less(size, limit)
        }}>
    }}"""
    calls = [{"x": normal(3, scale=scale)} for scale in (1, 1e-3, 1e3)]
    session = assert_agrees(parsed(text, yes=True, limit=np.float32(100)), *calls)
    assert numpy_steps(session, calls[0]) == ["Loop"] * collects


@pytest.mark.parametrize(("step", "most"), [(1, 2**63 - 1), (2, 2**63 - 1), (1, 4)])
def test_a_while_loop_on_a_counter_is_one_native_program(step, most):
    """As TensorFlow writes a recurrent layer."""
    text = """(float[T,3] x) => (float[?,3] y) {
        shape = Shape(x)
        wide = Gather(shape, first)
        length = Cast<to=6>(wide)
        start = Less(zero, length)
        end, h, y = Loop(most, start, zero, h0) <body = turn (int64 i, bool go, int32 t, float[3] a)
                => (bool again, int32 next, float[3] b, float[3] out) {
            frame = Gather(x, t)
            sum = Add(frame, a)
            b = Tanh(sum)
            out = Identity(b)
            next = Add(t, step)
            is_inside = Less(next, length)
            again = And(go, is_inside)
        }>
    }"""
    model = parsed(text, first=0, zero=np.int32(0), step=np.int32(step), most=most, h0=normal(3))
    calls = [{"x": normal(T, 3)} for T in (7, 8, 3, 1)]
    assert not numpy_steps(assert_agrees(model, *calls), calls[0])


def test_a_loop_whose_state_grows():
    text = """(float[1,3] x, int64 count) => (float[?,3] y) {
        y = Loop(count, "", x) <body = step (int64 t, bool go, float[?,3] old)
                                        => (bool again, float[?,3] new) {
            mean = ReduceMean<axes=[0]>(old)
            next = Cos(mean)
            new = Concat<axis=0>(old, next)
            again = Identity(go)
        }>
    }"""
    assert_agrees(parsed(text), *({"x": normal(1, 3), "count": np.array(n)} for n in (5, 0)))


def test_loops_in_loops_read_each_others_values():
    text = """(float[3] x) => (float[3] y) {
        y = Loop(count, "", x) <body = outer (int64 i, bool go, float[3] a)
                                     => (bool go, float[3] b) {
            b = Loop(i, "", a) <body = inner (int64 j, bool on, float[3] c)
                                     => (bool on, float[3] d) {
                both = Mul(i, j)
                real = Cast<to=1>(both)
                sum = Sum(c, a, x, real)
                d = Sin(sum)
            }>
        }>
    }"""
    feeds = {"x": normal(3)}
    assert not numpy_steps(assert_agrees(parsed(text, count=4), feeds), feeds)


def test_a_scan_carries_state_against_time():
    text = """(float[N,T,3] x, float[N,4] h0) => (float[N,4] h, float[N,4,T] y) {
        h, y = Scan(h0, x) <num_scan_inputs=1, scan_input_directions=[1], scan_input_axes=[1],
                scan_output_directions=[1], scan_output_axes=[-1],
                body = step (float[N,4] old, float[N,3] frame) => (float[N,4] new, float[N,4] out) {
            a = MatMul(frame, W)
            b = Gemm(old, R, a)
            new = Tanh(b)
            out = Identity(new)
        }>
    }"""
    model = parsed(text, 11, W=normal(3, 4), R=normal(4, 4, scale=0.5))
    calls = [{"x": normal(2, T, 3), "h0": normal(2, 4)} for T in (7, 1, 9)]
    assert not numpy_steps(assert_agrees(model, *calls), calls[0])


def test_an_if_on_an_input_chooses_at_each_call():
    text = """(float[T,N,3] x, int64 rate) => (float[S,1,N,4] y) {
        is_narrow = Equal(rate, narrow)
        y = If(is_narrow) <then_branch = all () => (float[S,1,N,4] a) {
            a = GRU<hidden_size=4>(x, W, R, B)
        }, else_branch = half () => (float[S,1,N,4] b) {
            even = Slice(x, zero, end, zero, two)
            b = GRU<hidden_size=4>(even, W, R, B)
        }>
    }"""
    weights = support.recurrent_weights("GRU", 3, 4)
    model = parsed(text, narrow=8000, zero=[0], two=[2], end=[2**62], **weights)
    rates = (8000, 16000, 8000, 48000, -1)
    assert_agrees(model, *({"x": normal(7, 2, 3), "rate": np.array(rate)} for rate in rates))


@pytest.mark.parametrize("other", ["Neg(x)", "Concat<axis=0>(x, x)"])
def test_an_if_on_computed_data(other):
    text = f"""(float[N,3] x) => (float[?,3] z) {{
        total = ReduceSum<keepdims=0>(x)
        is_positive = Greater(total, zero)
        y = If(is_positive) <then_branch = one () => (float[?,3] a) {{ a = MatMul(x, W) }},
                             else_branch = two () => (float[?,3] b) {{ b = {other} }}>
        z = Tanh(y)
    }}"""
    calls = [{"x": sign * abs(normal(2, 3))} for sign in (1, -1)]
    session = assert_agrees(parsed(text, zero=np.float32(0), W=normal(3, 3)), *calls)
    assert not numpy_steps(session, calls[0])


def test_a_branch_that_is_not_taken_may_be_wrong():
    text = """(float[N] x, float limit) => (float[?] y) {
        is_set = Greater(limit, zero)
        y = If(is_set) <then_branch = one () => (float[?] a) { a = Reshape(x, five) },
                        else_branch = two () => (float[?] b) { b = Neg(x) }>
    }"""
    feeds = {"x": normal(3), "limit": np.array(-1, "f")}
    session = assert_agrees(parsed(text, zero=np.float32(0), five=[5]), feeds)
    with pytest.raises(pydnn.InvalidArguments, match="Reshape"):
        session.run(None, feeds | {"limit": np.array(1, "f")})


def test_a_shape_from_computed_data():
    text = """(float[T,3] x) => (float[?,3] y) {
        scores = MatMul(x, w)
        best = ArgMax(scores)
        head = Slice(x, zero, best, zero)
        weights = Transpose(W)
        y = MatMul(head, weights)
    }"""
    model = parsed(text, zero=[0], w=normal(3), W=normal(3, 3))
    assert_agrees(model, *({"x": normal(9, 3)} for _ in range(6)))


@pytest.mark.parametrize(("size", "k", "steps"), [(20, 5, []), (300, 3, []), (300, 20, ["TopK"])])
@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_keeps_ties_in_order(size, k, steps, largest):
    text = f"""(float[2,?] x) => (float[2,?] y, int64[2,?] places) {{
        coarse = Round(x)
        top, places = TopK<largest={largest}>(coarse, k)
        y = Neg(top)
    }}"""
    feeds = {"x": normal(2, size, scale=3)}
    assert numpy_steps(assert_agrees(parsed(text, k=[k]), feeds), feeds) == steps


def test_sequences_are_split_indexed_and_joined():
    text = """(float[T,6] x, int64 i) => (float[T,?] y, int64 count) {
        parts = SplitToSequence<axis=1>(x, four)
        chosen = SequenceAt(parts, i)
        one = SequenceConstruct(chosen)
        two = SequenceInsert(one, x, zero)
        y = ConcatFromSequence<axis=1>(two)
        rows = SplitToSequence(x)
        count = SequenceLength(rows)
    }"""
    calls = ({"x": normal(T, 6), "i": np.array(i)} for T, i in [(3, 0), (5, -1)])
    assert_agrees(parsed(text, four=4, zero=0), *calls)


def test_functions_call_functions_and_pass_attributes_on():
    functions = """
    <domain: "local", opset_import: ["": 17]>
    Leak <slope> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }
    <domain: "local", opset_import: ["": 17, "local": 1]>
    Twice <by: float = 0.3> (x) => (y) {
        z = local.Leak<slope: float = @by>(x)
        y = local.Leak(z)
    }"""
    text = """(float[9] x) => (float[9] y, float[9] z) {
        y = local.Twice<by=0.5>(x)
        z = local.Twice(x)
    }"""
    assert_agrees(parsed(text, functions=functions), {"x": normal(9)})
