"""Weights in 8 bits, and products of integers in each format."""

import numpy as np
import pytest

import pydnn.graph as G
from pydnn.codegen.program import Constant
from pydnn.core.sizes import symbol
from pydnn.graph.passes.codes import MATRIX, fitted, in_blocks
from tests.support.graphs import Engine, assert_runs_right, graph_of, random_inputs, weights
from tests.support.guarded import INTEGER_GEOMETRIES, guarded

RNG = np.random.default_rng(0)
each_geometry = pytest.mark.parametrize(
    "geometry", INTEGER_GEOMETRIES.values(), ids=INTEGER_GEOMETRIES
)


def error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def test_rows_and_columns_of_any_size_keep_their_precision():
    rows, columns = np.logspace(-4, 4, 100)[:, None], np.logspace(-3, 3, 90)
    plain = RNG.uniform(-1, 1, (100, 90))
    decoded = fitted(np.float32(plain * rows * columns), MATRIX).decoded()
    assert error(decoded / rows / columns, plain) < 0.015


def test_the_errors_of_a_column_cancel():
    matrix = RNG.normal(0, 1, (400, 50)).astype("f")
    lost = fitted(matrix, MATRIX).decoded() - matrix
    assert np.linalg.norm(lost.sum(0)) < np.linalg.norm(lost) / 5


def test_blocks_come_where_one_scale_for_a_column_is_too_coarse():
    matrix = RNG.normal(0, 1, (512, 512)).astype("f")
    assert len(in_blocks(matrix, MATRIX)) == 1
    matrix[np.diag_indices(512)] = 30
    blocks = in_blocks(matrix, MATRIX)
    decoded = np.concatenate([block.decoded() for block in blocks])
    assert error(decoded, matrix) < 0.8 * error(fitted(matrix, MATRIX).decoded(), matrix)


def test_a_fourier_basis_and_weights_with_outliers_stay():
    basis = np.cos(2 * np.pi * np.outer(np.arange(256), np.arange(129)) / 256).astype("f")
    assert in_blocks(basis, MATRIX) == []
    for outlier in 200, np.inf:
        matrix = RNG.normal(0, 1, (200, 200)).astype("f")
        matrix[3, 4] = outlier
        assert in_blocks(matrix, MATRIX) == []


def recurrence(x, first):
    inner, h = G.parameter("x", (G.ROWS, 70)), G.parameter("h", (G.ROWS, 61))
    W, U = G.parameter("W", (70, 122)), G.parameter("U", (61, 122))
    gate, candidate = G.split(inner @ W + h @ U, [61, 61], 1)
    new = h + G.logistic(gate) * (G.tanh(candidate) - h)
    step = G.Step((inner,), (h,), (), (W, U), (new,), (new,))
    return G.scan(step, [x, first, weights(70, 122) / 4, weights(61, 122) / 4], x.shape[0])


def convolution(x, w, groups=1, **options):
    ones = [1] * (x.ndim - 2)
    return G.conv(x, w, [2, *ones[1:]], ones, [(1, 2)] * len(ones), groups, **options)


MODELS = {
    "row": (lambda x: x @ weights(131, 77), (1, 131)),
    "rows": (lambda x: G.tanh(x @ weights(130, 100) / 8) @ weights(100, 90), (symbol("n"), 130)),
    "conv": (lambda x: convolution(x, weights(50, 35, 5)), (2, 35, 19)),
    "image": (lambda x: convolution(x, weights(40, 36, 2, 3)), (1, 36, 6, 7)),
    "groups": (lambda x: convolution(x, weights(100, 32, 3), 2), (1, 64, 11)),
    "transposed": (lambda x: convolution(x, weights(48, 50, 4), is_transposed=True), (1, 48, 9)),
    "scan": (recurrence, (6, symbol("n"), 70), (symbol("n"), 61)),
}


def weights_bytes(engine):
    return sum(x.data.nbytes for x in engine.plans[0][1].image.table if isinstance(x, Constant))


@each_geometry
@pytest.mark.parametrize("name", MODELS)
def test_the_error_is_small_and_so_are_the_weights(name, geometry):
    graph, sizes = graph_of(*MODELS[name]), {"n": 3}
    narrow, wide = (Engine(lambda _: graph, None, each, geometry) for each in ("int8", "strict"))
    arrays = random_inputs(graph, sizes)
    got, want = (engine.runner(sizes)([*map(guarded, arrays)]) for engine in (narrow, wide))
    assert all(error(*pair) < 0.015 for pair in zip(got, want, strict=True))
    if not geometry.multiplies_by_lane or name in ("row", "rows", "scan"):
        assert weights_bytes(narrow) < 0.32 * weights_bytes(wide)


@each_geometry
def test_no_sum_wraps_and_rows_stay_apart(geometry):
    signs = RNG.choice(np.float32([-1, 1]), (20_000, 32))
    graph = graph_of(lambda x: x @ G.constant(signs), (6, 20_000))
    x = signs.T[:6] * np.float32([1, -1e30, 1e-25, 0, 1, 1])[:, None]
    x[4, 7], x[5, 7] = np.nan, np.inf
    (y,) = Engine(lambda _: graph, None, "int8", geometry).runner({})([x])
    for got, row in zip(y[:3], np.float64(x), strict=False):
        assert error(np.float64(got), row @ signs) < 1e-3
    assert not y[3].any() and np.isnan(y[4]).all() and not np.isfinite(y[5]).any()


@each_geometry
@pytest.mark.parametrize("data", ["u1", "i1"])
@pytest.mark.parametrize("held", ["u1", "i1"])
def test_products_of_codes_are_exact(held, data, geometry):
    def extremes(dtype, *shape):
        return RNG.choice(np.array([np.iinfo(dtype).min, 3, np.iinfo(dtype).max], dtype), shape)

    def centred(codes, zero):
        return G.cast(codes, "i4") - G.cast(zero, "i4")

    matrix = centred(G.constant(extremes(held, 301, 37)), G.constant(extremes(held, 37)))
    filters = centred(G.constant(extremes(held, 9, 7, 3)), G.constant(extremes(held, 9, 1, 1)))

    def function(x, image, zero, zeros):
        products = (centred(x, each) @ matrix for each in (zero, zeros))
        return *products, convolution(centred(image, zero), filters)

    shapes = (11, 301), (2, 7, 10), (), (11, 1)
    graph = graph_of(function, *(G.Type(shape, np.dtype(data)) for shape in shapes))
    arrays = [np.asarray(extremes(data, *shape)) for shape in shapes]
    assert_runs_right(graph, arrays, engine=Engine(lambda _: graph, geometry=geometry))
