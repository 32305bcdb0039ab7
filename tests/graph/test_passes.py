"""Each pass on a small graph: the operators before and after, and that the meaning stays."""

import numpy as np
import pytest

import pydnn.graph as G
from pydnn.codegen.machine import GENERIC
from pydnn.graph.passes.affine import fold_scales
from pydnn.graph.passes.constants import fold_constants
from pydnn.graph.passes.cropping import crop_convolutions
from pydnn.graph.passes.indexing import indices_as_views
from pydnn.graph.passes.merging import merge_products
from pydnn.graph.passes.mirrors import fold_mirrored_filters
from pydnn.graph.passes.pools import fit_convolutions_to_pools
from pydnn.graph.passes.slices import crop_products, join_pads, sink_slices
from pydnn.graph.passes.unrolling import inline_single_steps
from pydnn.graph.passes.winograd import winograd_convolutions
from pydnn.lower.nests.passes.products import products_on_panels
from pydnn.lower.nests.passes.storage import narrow_exact_weights
from tests.support.graphs import assert_same, graph_of, random_inputs, weights


def work(graph):
    return " ".join(x.op for x in graph.nodes if x.kind not in ("leaf", "view"))


def check(change, graph, before, after):
    """Constants are folded around the pass."""
    changed = fold_constants(change(graph := fold_constants(graph)))
    assert (work(graph), work(changed)) == (before, after)
    arrays = random_inputs(graph)
    assert_same(G.evaluate(changed, arrays), G.evaluate(graph, arrays))
    return changed


def conv(x, w, stride=1, pads=(0, 0), groups=1, transposed=False):
    return G.conv(x, w, [stride], [1], [pads], groups, transposed)


def shapes_of(op, graph):
    return [x.shape for x in graph.nodes if x.op == op]


def test_constants_fold_and_broadcasts_stay_small():
    graph = graph_of(lambda x: x * G.exp(G.broadcast(weights(3), (1000, 3)) + 1), (1000, 3))
    folded, arrays = fold_constants(graph), random_inputs(graph)
    assert (work(graph), work(folded)) == ("add exp multiply", "multiply")
    assert shapes_of("constant", folded) == [(1, 3)]
    assert_same(G.evaluate(folded, arrays), G.evaluate(graph, arrays))


def test_folding_makes_nothing_huge_and_leaves_errors_to_the_run():
    huge = weights(100_000, 1) * weights(1, 100_000)
    wrong = G.valid_indices(G.constant([7]), 3, "index")
    assert work(fold_constants(G.Graph((), (huge, wrong)))) == "multiply checked"


def test_one_step_needs_no_scan():
    x, h = (G.parameter(name, (G.ROWS, 4)) for name in "xh")
    w = G.parameter("w", (4, 4))
    step = G.Step((x,), (h,), (), (w,), (new := G.tanh(x + h @ w),), (new,))

    def scanned(count):
        return graph_of(lambda *x: G.scan(step, x, count), (count, 3, 4), (3, 4), (4, 4))

    check(inline_single_steps, scanned(1), "scan item item", "matmul add tanh")
    check(inline_single_steps, scanned(2), "scan item item", "scan item item")


@pytest.mark.parametrize(
    ("indices", "after"),
    [
        (4, ""),
        ([8, 5, 2], ""),
        ([[0, 2, 4], [3, 5, 7]], ""),
        ([2, 1, 0, 1, 2, 3], "concat"),
        ([3, 3, 3, 3, 3], "gather"),
        ([0, 9], "gather"),
    ],
)
def test_regular_gathers_are_views(indices, after):
    graph = graph_of(lambda x: G.gather(x, G.constant(indices), 1), (2, 9, 3))
    check(indices_as_views, graph, "gather", after)


@pytest.mark.parametrize(
    ("indices", "after"), [([6, 7, 11, 12], "concat concat"), ([6, 7, 12, 11], "scatter")]
)
def test_a_scatter_into_a_box_is_a_concatenation(indices, after):
    def updated(x, y):
        return G.scatter(G.reshape(x, (20, 3)), G.constant(indices), y)

    check(indices_as_views, graph_of(updated, (4, 5, 3), (4, 3)), "scatter", after)


@pytest.mark.parametrize(
    ("taken", "after"), [((0, 3), ""), ((5, 2), "exp"), ((1, 3, 2), "exp concat")]
)
def test_slices_are_taken_of_the_parts(taken, after):
    def function(x, y):
        joined = G.transposed(G.concat([x, G.exp(y)], 1))
        return G.narrow(G.reshape(joined, (1, 7, 2)), 1, *taken)

    check(sink_slices, graph_of(function, (2, 4), (2, 3)), "exp concat", after)


def test_a_convolution_is_cropped_to_its_slices():
    def function(x):
        y = conv(x, weights(4, 2, 3), 2, (1, 1))
        return G.narrow(G.narrow(y, 1, 0, 2), 2, 2, 3), G.narrow(y, 2, 3, 3)

    graph = graph_of(function, (1, 2, 20))
    cropped = check(lambda g: sink_slices(crop_convolutions(g)), graph, "conv", "conv")
    assert shapes_of("conv", graph) + shapes_of("conv", cropped) == [(1, 4, 10), (1, 4, 4)]


@pytest.mark.parametrize(
    "product",
    [
        lambda x: conv(x, weights(6, 2, 3), groups=2),
        lambda x: conv(x, weights(4, 3, 2), 2, groups=2, transposed=True),
    ],
)
def test_a_batch_norm_goes_into_the_weights(product):
    def function(x):
        bias, mean, scale, shift = (weights(6, 1, seed=n) for n in range(4))
        return scale * (product(x) + bias - mean) + shift

    graph = graph_of(function, (2, 4, 5))
    op = work(graph).split()[0]
    check(fold_scales, graph, f"{op} add subtract multiply add", f"{op} add")


def test_a_scale_stays_out_of_a_product_that_others_read():
    graph = graph_of(lambda x: [y := x @ weights(3, 4), y * weights(4)], (2, 3))
    check(fold_scales, graph, "matmul multiply", "matmul multiply")


def test_gates_become_one_product():
    graph = graph_of(lambda x: G.tanh(x @ weights(3, 4)) * (x @ weights(3, 4, seed=1)), (2, 3))
    check(merge_products, graph, "matmul tanh matmul multiply", "matmul tanh multiply")


@pytest.mark.parametrize(("taps", "centre"), [(64, 32), (64, 31.5), (65, 32)])
def test_a_fourier_basis_takes_half_the_terms(taps, centre):
    times = np.arange(taps) - centre
    angles, window = np.outer(np.arange(33), times) * np.pi / 32, 1 - abs(times) / 32
    basis = (np.concatenate([np.cos(angles), np.sin(angles)]) * window)[:, None]

    def graph(filters):
        return graph_of(lambda x: conv(x, G.constant(filters, "f"), 9, (3, 0)), (2, 1, 99))

    after = "pad add matmul subtract matmul concat"
    folded = check(fold_mirrored_filters, graph(basis), "conv", after)
    assert shapes_of("constant", folded) == [(1, 32, 33)] * 2
    basis[40, 0, 9] += 1e-5
    check(fold_mirrored_filters, graph(basis), "conv", "conv")


@pytest.mark.parametrize(
    ("function", "before", "after"),
    [
        (lambda x: x @ weights(7, 9), "matmul", "contiguous panel_product"),
        (lambda x: x @ weights(7, 1), "matmul", "multiply sum"),
        (lambda x: conv(x, weights(4, 4, 3), 2, (1, 1)), "conv", "pad contiguous panel_product"),
        (lambda x: conv(x, weights(4, 1, 3), groups=4), "conv", "multiply sum"),
        (
            lambda x: conv(x, weights(4, 3, 5), 3, (2, 1), transposed=True),
            "conv_transpose",  # two phases have two taps, and the third has one
            "pad contiguous contiguous panel_product contiguous panel_product concat contiguous",
        ),
    ],
)
def test_products_take_panels_or_become_sums(function, before, after):
    check(
        lambda graph: products_on_panels(graph, GENERIC),
        graph_of(function, (2, 4, 7)),
        before,
        after,
    )


@pytest.mark.parametrize(("last", "dtype"), [(-128, "i1"), (128, "e"), (0.5, "e"), (0.1, "f")])
def test_weights_are_stored_as_narrow_as_is_exact(last, dtype):
    values = np.arange(400.0).reshape(50, 8) % 99
    values[-1, -1] = last
    graph = products_on_panels(graph_of(lambda x: x @ G.constant(values, "f"), (1, 50)), GENERIC)
    narrowed = check(narrow_exact_weights, graph, *["contiguous panel_product"] * 2)
    assert [x.dtype for x in narrowed.nodes if x.op == "constant"] == [np.dtype(dtype)]


def test_a_dilation_adds_no_taps_to_a_transposed_convolution():
    def convolved(x):
        return G.conv(x, weights(4, 4, 3), [2], [4096], [(0, 0)], is_transposed=True)

    nodes = products_on_panels(graph_of(convolved, (1, 4, 9)), GENERIC).nodes
    assert sum(x.inputs[1].shape[-2] for x in nodes if x.op == "panel_product") == 4 * 3


@pytest.mark.parametrize(("pads", "is_shared"), [(1, False), (0, False), (1, True)])
def test_a_convolution_leaves_out_what_its_pool_never_reads(pads, is_shared):
    def network(x):
        y = G.relu(G.conv(x, weights(4, 3, 3, 3), [1, 1], [1, 1], [(pads, pads)] * 2))
        pooled = G.reduce("max", G.windows(G.windows(y, 2, 2, 2), 3, 2, 2), [4, 5])
        return [pooled, y] if is_shared else pooled

    graph = graph_of(network, (1, 3, 9 - 2 * pads, 11 - 2 * pads))
    changed = check(fit_convolutions_to_pools, graph, "conv relu max", "conv relu max")
    assert shapes_of("conv", changed) == [(1, 4, 7, 9) if is_shared else (1, 4, 6, 8)]


def test_winograd_s_form_takes_16_products_for_4_outputs():
    w = weights(30, 24, 3, 3)
    graph = graph_of(lambda x: G.conv(x, w, [1, 1], [1, 1], [(1, 1), (0, 2)]), (1, 24, 20, 21))
    changed, arrays = winograd_convolutions(graph), random_inputs(graph)
    assert shapes_of("matmul", changed) == [(1, 10, 4, 4, 11, 30)]
    assert_same(G.evaluate(changed, arrays), G.evaluate(graph, arrays))


def test_padded_parts_that_are_added_are_concatenated():
    def function(a, b):
        parts = [G.pad(x, [(0, 0), (n, 7 - n)]) for x, n in ((a, 6), (b, 0), (a, 2))]
        return sum(parts[1:], parts[0])

    check(join_pads, graph_of(function, (3, 2), (3, 2)), "pad pad add pad add", "concat")
    overlapping = graph_of(lambda a: G.pad(a, [(1, 0)]) + G.pad(a, [(0, 1)]), (3,))
    check(join_pads, overlapping, "pad pad add", "pad pad add")


def test_a_product_computes_only_the_columns_that_are_read():
    graph = graph_of(lambda x: G.narrow(G.transposed(x @ weights(4, 9)), 0, 2, 3), (5, 4))
    assert shapes_of("matmul", check(crop_products, graph, "matmul", "matmul")) == [(5, 3)]
    graph = graph_of(lambda x: G.narrow(conv(x, weights(6, 2, 3)), 1, 4, 2), (1, 2, 8))
    assert shapes_of("conv", check(crop_products, graph, "conv", "conv")) == [(1, 2, 6)]
    shared = graph_of(lambda x: G.split(x @ weights(4, 9), [2, 7], 1), (5, 4))
    assert crop_products(shared) is shared
