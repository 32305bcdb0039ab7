"""Graphs on generated code, beside their meaning in NumPy."""

import numpy as np

import pydnn.graph as G
from pydnn.codegen.isa import current_isa
from pydnn.codegen.runtime import Planning
from pydnn.core.sizes import substitute
from pydnn.graph.lower import Engine
from pydnn.graph.lower.context import Context
from pydnn.graph.lower.program import arguments_for, steps_of
from pydnn.graph.passes import prepared
from tests.support.guarded import guarded


def weights(*shape, seed=0):
    return G.constant(np.random.default_rng([seed, *shape]).normal(0, 0.5, shape), "f")


def graph_of(function, *types):
    """Each type is a shape of f32, or a `G.Type`."""
    types = [t if isinstance(t, G.Type) else G.Type(t, G.F32) for t in types]
    inputs = tuple(G.parameter(f"x{n}", *type) for n, type in enumerate(types))
    outputs = function(*inputs)
    return G.Graph(inputs, (outputs,) if isinstance(outputs, G.Node) else tuple(outputs))


def random_inputs(graph, sizes=None, seed=0):
    rng, arrays = np.random.default_rng(seed), []
    for x in graph.inputs:
        values = rng.normal(0, 1, [substitute(n, sizes or {}) for n in x.shape])
        values = {"f": values, "b": values > 0, "i": values * 3, "u": abs(values) * 3}
        arrays.append(np.asarray(values[x.dtype.kind]).astype(x.dtype))
    return arrays


def assert_same(got, want, tolerance=2e-5):
    for ours, theirs in zip(got, want, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if theirs.dtype.kind != "f":
            np.testing.assert_array_equal(ours, theirs)
        else:
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1e-30)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)


def assert_runs_right(graph, arrays=None, sizes=None, engine=None, tolerance=2e-5):
    """Each input ends at a page that cannot be read."""
    arrays = random_inputs(graph, sizes) if arrays is None else arrays
    runner = (engine or Engine(lambda key: graph)).runner(sizes or {})
    got = runner([guarded(array) if array.size else array for array in arrays])
    assert_same(got, G.evaluate(runner.graph, arrays, sizes), tolerance)


def descriptions(graph):
    """Of the steps that are left after fusion."""
    context = Context(planning := Planning(1), current_isa())
    outputs, inputs = (arguments_for(nodes, planning) for nodes in (graph.outputs, graph.inputs))
    steps = steps_of(prepared(graph, context.isa.lanes), inputs, outputs, context)
    return [step.description for step in steps]
