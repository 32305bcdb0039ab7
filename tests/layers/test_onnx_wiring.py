"""`from_onnx` equals the graph around the recurrent nodes, or says what it cannot be."""

import tracemalloc

import numpy as np
import pytest

import pydnn
from pydnn.layers import from_onnx, read_weights
from tests.support.models import assert_close, normal, onnx_inputs, run_onnxruntime

pytestmark = pytest.mark.frameworks
RNG = np.random.default_rng(0)
WEIGHTS = {
    role + suffix: onnx_inputs(RNG, "GRU", 1, 1, C, 4, D)[role]
    for suffix, C, D in (("", 4, 1), ("2", 4, 2), ("8", 8, 1))
    for role in "WRB"
}
NUMBERS = {"zero": [0], "one": [1], "two": [2], "last": [-1], "end": [2**31 - 1], "ten": [10]}
NUMBERS |= {"least": [-(2**63)], "thousand": [1000], "flat": [0, 0, -1], "first": 0, "final": -1}
GRU = "GRU<hidden_size=4>"
BOTH = 'GRU<hidden_size=4, direction="bidirectional">'
STEPS = f"all, h = {GRU}(x, W, R, B)\n y = Squeeze(all, one)\n"
X = normal(RNG, 13, 3, 4, scale=1)


@pytest.fixture
def graph():
    """From ONNX's text syntax. Nodes are named after their first outputs."""
    onnx = pytest.importorskip("onnx")

    def graph(text, inputs="float[T,N,4] x", outputs=("out",), **constants):
        header = '<ir_version: 9, opset_import: ["": 17, "own": 1]>'
        model = onnx.parser.parse_model(
            f"{header} g ({inputs}) => ({','.join(outputs)}) {{{text}}}"
        )
        for node in model.graph.node:
            node.name = node.output[0]
        for name, value in (WEIGHTS | NUMBERS | constants).items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
        return model

    return graph


def assert_equal_to_graph(model, x=X, tolerance=1e-5):
    want = run_onnxruntime(model, {"x": x})[0]
    assert_close(from_onnx(model)(x).squeeze(), want.squeeze(), tolerance)


EQUAL = {
    "a slice to the end": STEPS + "out = Slice(y, zero, end, zero)",
    "two flips": STEPS + "a = Slice(y,last,least,zero,last)\n out = Slice(a,last,least,zero,last)",
    "the final h": STEPS + "out = Squeeze(h, zero)",
    "the last step": STEPS + "out = Gather(y, final)",
    "the last h of a stack": STEPS
    + f"top, g = {GRU}(y, W, R)\n both = Concat<axis=0>(h, g)\n out = Gather(both, final)",
    "a squeeze without axes": f"all = {GRU}(x, W, R, B)\n out = Squeeze(all)",
    "the batch first": f"t = Transpose<perm=[1,0,2]>(x)\n all = {GRU}(t, W, R, B)\n"
    "y = Squeeze(all, one)\n out = Transpose<perm=[1,0,2]>(y)",
    "directions split and joined": f"all = {BOTH}(x, W2, R2, B2)\n a, b = Split<axis=1>(all)\n"
    f"c = Concat<axis=3>(a, b)\n y = Squeeze(c, one)\n out = {GRU}(y, W8, R8, B8)",
    "lengths that are all T": "T = Shape<end=1>(x)\n N = Shape<start=1, end=2>(x)\n"
    f"wide = Expand(T, N)\n lens = Cast<to=6>(wide)\n out = {GRU}(x, W, R, B, lens)",
    "computed weights": f"V = Add(W, R)\n out = {GRU}(x, V, R, B)",
}


@pytest.mark.parametrize("name", EQUAL)
def test_graphs_that_are_a_layer(graph, name):
    model = graph(EQUAL[name])
    assert_equal_to_graph(model)
    nodes = list(model.graph.node)[::-1]
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    assert_equal_to_graph(model, X[:2, :1])


REFUSED = {
    "the first steps": (STEPS + "out = Slice(y, zero, ten, zero)", "Slice"),
    "the first of very many steps": (STEPS + "out = Slice(y, zero, thousand, zero)", "Slice"),
    "the first rows": (STEPS + "out = Slice(y, zero, thousand, one)", "Slice"),
    "the first step": (STEPS + "out = Gather(y, first)", "Gather"),
    "a slice between": (STEPS + f"z = Slice(y,zero,ten,zero)\n out = {GRU}(z,W,R)", "stack.*Slice"),
    "a slice before": (f"z = Slice(x, zero, ten, zero)\n out = {GRU}(z, W, R)", "input.*Slice"),
    "one transpose": (STEPS + "out = Transpose<perm=[1,0,2]>(y)", "layout.*Transpose"),
    "a lower layer's h": (STEPS + f"top = {GRU}(y, W, R)\n out = Identity(h)", "final states"),
    "directions exchanged": (
        f"all = {BOTH}(x, W2, R2)\n a, b = Split<axis=1>(all)\n out = Concat<axis=3>(b, a)",
        "rearrange",
    ),
    "no transpose before the reshape": (
        f"all = {BOTH}(x, W2, R2)\n s = Shape<end=2>(x)\n t = Concat<axis=0>(s, last)\n"
        "out = Reshape(all, t)",
        "Reshape",
    ),
    "a rounding": (STEPS + "z = Cast<to=10>(y)\n out = Cast<to=1>(z)", "Cast"),
    "a state from x": (f'z = Slice(x,zero,one,zero)\n out = {GRU}(x,W,R,B,"",z)', "initial_h"),
    "another way for one length": (
        STEPS + "T = Shape<end=1>(x)\n is = Equal(T, thousand)\n out = If(is) <"
        "then_branch = a () => (p) {p = Neg(y)}, else_branch = b () => (q) {q = Identity(y)}>",
        "If",
    ),
    "an unknown operator": (STEPS + "out = own.Scale(y)", "own.Scale"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_graphs_that_are_none(graph, name):
    text, cause = REFUSED[name]
    with pytest.raises(pydnn.InvalidArguments, match=f"{cause}.*prefix=.*InferenceSession"):
        from_onnx(graph(text))


def test_rows_of_one_step_are_not_taken_for_a_sequence(graph):
    text = f"z = Unsqueeze(x, zero)\n out = {GRU}(z, W, R, B)"
    with pytest.raises(pydnn.InvalidArguments, match="its input"):
        from_onnx(graph(text, "float[N,4] x"))
    assert_equal_to_graph(graph(text.replace("zero", "one"), "float[T,4] x"), X[:, 0])


def test_a_graph_for_one_frame_may_show_only_its_state(graph):
    model = graph(f"all, out = {GRU}(x, W, R, B)", "float[1,N,4] x")
    assert_close(from_onnx(model)(X[:1]), run_onnxruntime(model, {"x": X[:1]})[0])


def test_a_prefix_passes_over_what_cannot_be_read(graph):
    start = (
        "z, v = own.Scale(x)\n N = Shape<start=1, end=2>(v)\n s = Concat<axis=0>(one, N, four)\n"
    )
    stack = f'a1 = {GRU}(z, W, R, B, "", h0)\n y = Squeeze(a1, one)\n a2 = {GRU}(y, W, R)\n'
    text = start + "h0 = Expand(row, s)\n" + stack + "out = own.Scale(a2)"
    plain = from_onnx(graph(STEPS + f"out = {GRU}(y, W, R)"))
    assert_close(from_onnx(graph(text, four=[4], row=np.zeros(4, "f")), "a")(X), plain(X), 0)
    with pytest.raises(pydnn.InvalidArguments, match=r"own\.Scale"):
        from_onnx(graph(text, four=[4], row=np.ones(4, "f")), "a")


def test_a_prefix_that_names_a_node_and_starts_the_next(graph):
    text = f"rnn = {GRU}(x, W, R)\n y = Squeeze(rnn, one)\n rnn_1 = {GRU}(y, W, R)\n"
    model = graph(text + "out = Tanh(rnn_1)")
    with pytest.raises(pydnn.InvalidArguments, match=r"ambiguous.*'rnn\*'.*'rnn#0'"):
        from_onnx(model, "rnn")
    with pytest.raises(pydnn.InvalidArguments, match=r"Tanh.*prefix='rnn\*'"):
        from_onnx(model)
    assert [len(from_onnx(model, p).cells) for p in ("rnn*", "rnn#0", "rnn_1")] == [2, 1, 1]
    apart = graph(text.replace("(y,", "(x,") + "out = Add(rnn, rnn_1)")
    assert len(from_onnx(apart, "rnn").cells) == 1


def test_f16_between_casts(graph):
    text = f"z = Cast<to=10>(x)\n y = {GRU}(z, W, R, B)\n out = Cast<to=1>(y)"
    model = graph(text, **{name: np.float16(WEIGHTS[name]) for name in "WRB"})
    assert_equal_to_graph(model, tolerance=5e-3)
    assert from_onnx(model).cells[0].dtype == "f16"


def test_the_domain_spelt_out_and_a_sparse_initializer(graph, tmp_path):
    from onnx import helper, numpy_helper

    model = graph(f"out = ai.onnx.{GRU}(x, W, sparse, B)")
    model.opset_import[0].domain = "ai.onnx"
    R = np.where(WEIGHTS["R"] > 0, WEIGHTS["R"], 0)
    parts = numpy_helper.from_array(R[R > 0], "sparse"), numpy_helper.from_array(np.argwhere(R))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, R.shape))
    assert_close(from_onnx(model)(X), from_onnx(graph(f"out = {GRU}(x, W, R, B)", R=R))(X), 0)
    (tmp_path / "net.onnx").write_bytes(model.SerializeToString())
    assert_close(read_weights(tmp_path / "net.onnx")["sparse"], R, 0)


def test_a_node_inside_a_function(graph):
    import onnx

    model = graph("out = own.Recurrent(x, W, R, B)")
    header = '<domain: "own", opset_import: ["": 17]>'
    text = f"{header} Recurrent (x, W, R, B) => (y) {{ y = {GRU}(x, W, R, B) }}"
    model.functions.append(onnx.parser.parse_function(text))
    assert_equal_to_graph(model)


def test_a_state_that_does_not_fit(graph):
    with pytest.raises(pydnn.InvalidArguments, match="initial_h: expected 1 directions of 4"):
        from_onnx(graph(f'out = {GRU}(x, W, R, B, "", h0)', h0=np.zeros((1, 3, 2), "f")))


def test_the_cost_follows_neither_shapes_nor_paths(graph):
    from onnx import helper, numpy_helper

    text = f'h0 = Expand(row, rows)\n all = {GRU}(x, W, R, B, "", h0)\n v0 = Squeeze(all, one)\n'
    for n in range(60):
        text += f"a{n}, b{n} = Split<axis=2>(v{n})\n v{n + 1} = Concat<axis=2>(a{n}, b{n})\n"
    shapes = {"row": X[0, 0], "rows": [1, 10**6, 4]}
    model = graph(text + f"out = {GRU}(v60, W, R)", f"float[100000,{10**6},4] x", **shapes)
    parts = numpy_helper.from_array(X[0, 0], "unused"), numpy_helper.from_array(np.arange(4))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [10**6, 10**6]))
    from_onnx(graph(EQUAL["the final h"]))  # imports the modules
    tracemalloc.start()
    layer, peak = from_onnx(model), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(layer.cells) == 2 and peak < 4e6
    assert_close(layer.initial_state(1)[0][0], X[0, 0], 0)
    huge = graph(f"V = Expand(W, rows)\n out = {GRU}(x, V, R)", rows=[10**9, 12, 4])
    with pytest.raises(pydnn.InvalidArguments, match="W: declares"):
        from_onnx(huge)
