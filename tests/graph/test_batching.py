"""A graph for several streams gives what each would get alone."""

import numpy as np
import pytest

import pydnn.graph as G
from pydnn.graph.passes.batching import batched
from tests.support.breadth import seeds
from tests.support.graphs import assert_runs_right, assert_same, graph_of, random_inputs, weights
from tests.support.random_graphs import Drawing

INDICES = G.Type((3,), G.S64)


def checked(graph):
    together, each = batched(graph, 3), [random_inputs(graph, seed=seed) for seed in range(3)]
    arrays = [*map(np.stack, zip(*each, strict=True))]
    want = map(np.stack, zip(*(G.evaluate(graph, own) for own in each), strict=True))
    assert_same(G.evaluate(together, arrays), [*want], 1e-4)
    assert_runs_right(together, arrays, tolerance=1e-4)
    return together


def work(graph):
    nodes = (x for x in graph.nodes if x.kind not in ("leaf", "view") and x.op != "item")
    return [(x.op, (x.results or [x.type])[-1].shape) for x in nodes]


def recurrence(x, h, U, lengths=None):
    frame, state, matrix = (
        G.parameter(n, shape)
        for n, shape in [("x", (G.ROWS, 4)), ("h", (G.ROWS, 4)), ("U", (4, 4))]
    )
    new = G.tanh(frame + state @ matrix)
    return G.scan(
        G.Step((frame,), (state,), (), (matrix,), (new,), (new,)), [x, h, U], 5, True, lengths
    )


@pytest.mark.parametrize(
    ("function", "types", "after"),
    [
        (lambda x: x @ weights(5, 7), [(1, 5)], [("matmul", (3, 7))]),
        (lambda x: weights(7, 5) @ x, [(5, 2)], [("matmul", (6, 7))]),
        (lambda x: x @ weights(4, 5, 7), [(4, 2, 5)], [("matmul", (4, 6, 7))]),
        (lambda x, y: x @ y, [(2, 5), (5, 4)], [("matmul", (3, 2, 4))]),
        (
            lambda x: G.conv(x, weights(4, 2, 3), [1], [1], [(0, 0)]),
            [(1, 2, 9)],
            [("conv", (3, 4, 7))],
        ),
        (
            lambda x, w: G.conv(x, w, [1], [1], [(0, 0)]),
            [(1, 2, 9), (4, 2, 3)],
            [("sweep", (3, 1, 4, 7))],
        ),
        (lambda x, h: recurrence(x, h, weights(4, 4)), [(5, 2, 4), (2, 4)], [("scan", (5, 6, 4))]),
        (recurrence, [(5, 2, 4), (2, 4), (4, 4)], [("sweep", (3, 5, 2, 4))]),
    ],
)
def test_streams_share_a_product_where_they_share_its_weights(function, types, after):
    assert work(checked(graph_of(function, *types))) == after


def branching(x):
    arms = (graph_of(f, x.shape) for f in (G.tanh, lambda y: y @ weights(4, 4)))
    return G.branch(G.reshape(G.reduce("sum", x, [0, 1]), ()) > 0, *arms, [x])


@pytest.mark.parametrize(
    ("function", "types"),
    [
        (lambda x, i: G.gather(x, i, 1), [(2, 4, 3), INDICES]),
        (lambda i: G.gather(weights(2, 4), i, 1), [INDICES]),
        (lambda x, i, new: G.scatter(x, i, new, "add"), [(4, 2), INDICES, (3, 2)]),
        (lambda new: G.scatter(weights(4, 2), G.constant([3, 0, 1]), new), [(3, 2)]),
        (
            lambda x, n: recurrence(x, weights(3, 4), weights(4, 4), G.clip(n, 0, 5)),
            [(5, 3, 4), INDICES],
        ),
        (lambda b: (G.solve(weights(3, 3), b), weights(2)), [(3, 2)]),
        (branching, [(2, 4)]),
    ],
)
def test_indices_lengths_and_branches_are_each_stream_s_own(function, types):
    checked(graph_of(function, *types))


@pytest.mark.parametrize("seed", seeds(20))
def test_a_random_graph(seed):
    checked(Drawing(seed, most_elements=1500).graph(8))
