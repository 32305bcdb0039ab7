"""Every entry of the operator table: its code against its meaning, and its derivative against
finite differences. A new entry fails here until it has a case."""

import dataclasses
import itertools

import numpy as np
import pytest

import pydnn.graph as G
from pydnn.codegen.host import current_isa
from pydnn.core.sizes import guarding, symbol
from pydnn.scan.cell import TracedCell
from pydnn.scan.desc import desc_of
from pydnn.testing import check_gradients, check_scan
from tests.support.graphs import Engine, graph_of, weights
from tests.support.guarded import guarded

LANES = current_isa().lanes
WIDTHS = [1, LANES - 1, LANES, LANES + 1, 2 * LANES, 83]
SPECIALS = [np.nan, np.inf, -np.inf, 0, 1, -1, 2, 0.5, -2.5, 1e-6, -1e-20, 20, -80, 88.5, 1e4]
PAIRS = np.array([*itertools.product(SPECIALS, repeat=2)])


def whole(x):
    return G.cast(G.where(abs(x) < 1e6, 3 * x, 0), G.S64)


def indices(count):
    return G.constant([2, 0, 2, 1][:count], G.S64)


def scan(x, y):
    a, h = (G.parameter(name, (G.ROWS,)) for name in "ah")
    return G.scan(
        G.Step((a,), (h,), (), (), (a - h,), (a * h,)),
        [x, G.reshape(G.narrow(y, 0, 0, 1), y.shape[1:])],
        3,
    )[1]


def branch(x, y):
    then, otherwise = (graph_of(f, x.type) for f in (G.tanh, abs))
    return G.branch(
        G.reshape(G.narrow(G.narrow(y, 0, 0, 1), 1, 0, 1) > 0, ()), then, otherwise, [x]
    )[0]


def loop(x, y):
    body = graph_of(lambda go, n, z: (n < 2, n + 1, z + z), G.Type((), G.BOOL), (), x.type)
    return G.loop(body, [G.constant(True), G.constant(0, "f"), x])[2]


def filtered(x, y, is_transposed):
    """In a step, filters belong to no row."""
    image = G.stack([x, y], 1)
    filters = G.cast(weights(2, 2, 3), x.dtype)
    if x.shape[0] != G.ROWS:
        filters = filters * G.reshape(G.narrow(y, 1, 0, 1), (1, 1, 3))
    return G.conv(image, filters, [1], [1], [(1, 0)], 1, is_transposed)


def scattered(x, y):
    columns = G.transposed(G.concat([x, y, x], 1))
    return G.transposed(G.scatter(columns, indices(3), G.narrow(columns, 0, 0, 3), "add"))


def sweep(x, y):
    frame, total = (G.parameter(name, x.shape[1:]) for name in ("frame", "total"))
    start = G.reshape(G.narrow(y, 0, 0, 1), total.shape)
    return G.sweep(3, {frame: x}, {total: (start, frame - total)}, [frame * total], True)[1][0]


def solved(x, y):
    """Three systems in each row, whose first pivot is small."""
    a, b = (G.tanh(G.where(z.equals(z), z, 0)) for z in (x, y))
    matrices = G.stack([G.stack([a, b + 3], 2), G.stack([a * b - 3, b], 2)], 2)
    return G.solve(matrices, G.reshape(G.stack([b, a], 2), (*x.shape, 2, 1)))


def surrogate(x, y, is_general):
    """Its rule is the true derivative, which finite differences can see."""
    seed = G.parameter("seed", x.shape, x.dtype)
    if is_general:
        return G.surrogate(
            G.detach(G.cumsum(x, 1)), x, seed, G.gradients([(G.cumsum(x, 1), seed)], [x])[0], [x]
        )
    return G.surrogate(G.detach(x * x), x, seed, 2 * x * seed, [x])


UNARY = """negative abs sign exp expm1 log log1p sqrt root sin cos atan erf tanh logistic softplus
    relu floor rint detach"""
BINARY = "add subtract multiply divide maximum minimum power less less_equal equal"
# Functions of two [rows, width] values.
CASES = {
    **{op: lambda x, y, op=op: G.apply(op, x) for op in UNARY.split()},
    **{op: lambda x, y, op=op: G.apply(op, x, y) for op in BINARY.split()},
    **{op: lambda x, y, op=op: G.apply(op, whole(x), whole(y)) for op in ["quotient"]},
    "remainder": lambda x, y: (
        G.remainder(3 * x, abs(y) + 1) + G.cast(G.remainder(whole(x), whole(y)), x.dtype)
    ),
    **{op: lambda x, y, op=op: G.apply(op, x > 0, y > 0) for op in ("and", "or", "xor")},
    **{op: lambda x, y, op=op: G.reduce(op, x, [1]) for op in ("sum", "prod", "max", "min")},
    "not": lambda x, y: ~(x < y),
    "where": lambda x, y: G.where(x < 0.7, x, y),
    "cast": lambda x, y: G.cast(G.cast(x, "d" if x.dtype == "f" else "f"), x.dtype),
    "checked": lambda x, y: G.checked(x, ~(y < y), "never"),
    "constant": lambda x, y: G.concat(
        [x, G.broadcast(G.constant([1, 2], x.dtype), (x.shape[0], 2))], 1
    ),
    "size": lambda x, y: x * G.cast(G.size_value(x.shape[1]), x.dtype),
    "iota": lambda x, y: x + G.cast(G.iota(x.shape[1]), x.dtype),
    "reshape": lambda x, y: G.reshape(x, (x.shape[0], 1, x.shape[1])),
    "broadcast": lambda x, y: G.broadcast(G.narrow(x, 1, 0, 1), y.shape),
    "transpose": lambda x, y: G.transposed(G.stack([x, y], 1)),
    "slice": lambda x, y: G.narrow(G.concat([x, y], 1), 1, 2 * x.shape[1] - 1, x.shape[1], -2),
    "windows": lambda x, y: G.windows(x, 0, 2),
    "concat": lambda x, y: G.concat([x, y, x], 1),
    "pad": lambda x, y: G.pad(x, [(0, 0), (2, 1)], -1),
    "gather": lambda x, y: G.gather(G.concat([x, y, x], 1), indices(4), 1),
    "scatter": scattered,
    "cumsum": lambda x, y: G.cumsum(x, 1),
    "matmul": lambda x, y: x @ G.cast(weights(x.shape[1], x.shape[1]), x.dtype),
    "conv": lambda x, y: filtered(x, y, False),
    "conv_transpose": lambda x, y: filtered(x, y, True),
    "solve": solved,
    "surrogate": lambda x, y: surrogate(x, y, False),
    "general_surrogate": lambda x, y: surrogate(x, y, True),
    "sweep": sweep,
    "scan": scan,
    "branch": branch,
    "loop": loop,
}
DERIVED = [op for op in CASES if G.TABLE[op].pullback]
FLAT = ["sign", "floor", "rint", "detach"]
# These give 0 for results below the smallest normal number, or an error near their zeros.
ABSOLUTE = {"sin": 2e-6, "cos": 2e-6, "tanh": 5e-7, "logistic": 3e-7, "softplus": 3e-7, "erf": 5e-7}


def test_every_entry_has_a_case():
    # Only passes make these, and the tests of those passes cover them.
    lowered = {
        "contiguous",
        "panel_product",
        "products",
        "operand",
        "gate",
        "rounded",
        "column_sums",
    }
    assert G.TABLE.keys() - lowered == CASES.keys() | {"parameter", "item"}
    for op, case in CASES.items():
        shape = (3, 5 if op == "matmul" else symbol("n") + 1)
        with guarding({"n": 4}):
            assert op in [node.op for node in graph_of(case, shape, shape).nodes]


def with_derivatives(op):
    def function(x, y):
        result = CASES[op](x, y)
        if op not in DERIVED:
            return [result]
        seed = G.full(result.shape, 0.75)
        return [result, *(g for g in G.gradients([(result, seed)], [x, y]) if g is not None)]

    return function


def operands(op, width):
    """Ordinary numbers with some NaN and infinity; where they fit, all pairs of special ones."""
    arrays = np.random.default_rng(width).normal(0, 2, (2, 3, width))
    if G.TABLE[op].kind == "elementwise" and 3 * width >= len(PAIRS):
        arrays.reshape(2, -1)[:, -len(PAIRS) :] = PAIRS.T
    else:
        arrays[0, 1, -1], arrays[0, 2, 0] = SPECIALS[width % 3], SPECIALS[(width + 1) % 3]
    return [guarded(np.float32(x)) for x in arrays]


@pytest.mark.parametrize("op", CASES)
def test_generated_code(op):
    is_fixed = G.TABLE[op].kind == "product"
    engine = Engine(lambda n: graph_of(with_derivatives(op), *[(3, n or symbol("n") + 1)] * 2))
    for width in WIDTHS[1::2] if is_fixed else WIDTHS:
        sizes = {"n": width - 1}
        runner = engine.runner(sizes, width if is_fixed else None)
        arrays = operands(op, width)
        for got, want in zip(runner(arrays), G.evaluate(runner.graph, arrays, sizes), strict=True):
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            is_summed = G.TABLE[op].kind in ("reduce", "product")
            absolute = 2e-5 if is_summed else ABSOLUTE.get(op, 1e-36)
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=absolute)
    timed = engine.runner(sizes, width if is_fixed else None, is_timed=True)
    assert all(step.is_native for step in timed.profile(arrays))


@pytest.mark.parametrize("op", [op for op in DERIVED if op not in ("detach", "cast")])
def test_derivative(op):
    graph = graph_of(CASES[op], *[G.Type((3, 5), np.dtype("d"))] * 2)
    rng, [result] = np.random.default_rng(0), graph.outputs
    seed, point = rng.normal(size=result.shape), rng.uniform(-2, 2, (2, 3, 5))
    point = [*(abs(point) if op in ("log", "log1p", "sqrt", "root", "power") else point)]
    found = G.gradients([(result, G.constant(seed))], graph.inputs)
    diffs = G.Graph(graph.inputs, tuple(G.full((3, 5), 0, "d") if g is None else g for g in found))

    def loss(*arrays):
        return np.vdot(seed, G.evaluate(graph, arrays)[0])

    assert check_gradients(loss, point, G.evaluate(diffs, point), full=True)


def scan_over(op, name):
    """A cell whose only path to x leads through the operator. `name` keeps caches apart."""
    x, h = (G.parameter(each, (G.ROWS, 5), "d") for each in (name, "h"))
    with G.for_any_rows():
        y = CASES[op](x, h)
    step = G.Step((x,), (h,), (), (), (h,), (y,))

    def function(**tensors):
        return {"h": tensors["h"], "y": G.evaluate(step.graph, [tensors[name], tensors["h"]])[1]}

    return desc_of(function, TracedCell(step, ("y",)), 2, 3)


@pytest.mark.parametrize("op", [op for op in DERIVED if op not in (*FLAT, "cast")])
def test_check_scan_finds_a_fault_of_one_percent(op, monkeypatch):
    assert check_scan(scan_over(op, "x"))
    entry = G.TABLE[op]

    def pullback(*args, **attrs):
        return [None if g is None else g * 1.01 for g in entry.pullback(*args, **attrs)]

    monkeypatch.setitem(G.TABLE, op, dataclasses.replace(entry, pullback=pullback))
    failures = check_scan(scan_over(op, f"x_{op}")).failures
    assert (f"diff_x_{op}", "differences") in [(row.tensor, row.check) for row in failures]


def test_cast_and_detach():
    """Finite differences see the rounding of the one, and do not see the other."""
    x, seed = G.parameter("x", (2,), "d"), G.constant([1, 2], "f")
    [diff] = G.gradients([(G.cast(x, "f"), seed)], [x])
    assert diff.dtype == "d" and G.evaluate(G.Graph((), (diff,)), [])[0].tolist() == [1, 2]
    assert G.gradients([(G.detach(x), x)], [x]) == [None]
