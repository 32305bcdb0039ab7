"""Graphs on generated code, beside their meaning in NumPy."""

import numpy as np

import pydnn.graph as G
from pydnn.codegen.host import current_isa, host_machine
from pydnn.codegen.machine import Isa
from pydnn.codegen.program import Planning
from pydnn.codegen.runtime.loader import Plan
from pydnn.codegen.runtime.runner import Runner
from pydnn.codegen.runtime.threads import allowed_threads
from pydnn.core.attr import FpMath
from pydnn.core.sizes import substitute
from pydnn.lower.graphs import arguments_for, steps_of
from pydnn.lower.model import planned
from pydnn.lower.nests.context import Context
from pydnn.lower.pipeline import prepared
from tests.support.guarded import guarded


class Engine:
    """The plans of the graphs that `build(key)` gives. Each serves all sizes that it is right for,
    tuned or not."""

    def __init__(self, build, threads=None, fpmath="strict", geometry=None):
        self.isa = geometry and Isa(geometry, current_isa().target)
        self.build, self.threads, self.fpmath, self.plans = build, threads, FpMath(fpmath), []

    def runner(self, sizes, key=None, is_timed=False):
        machine = host_machine(self.threads or allowed_threads(), self.isa)
        for its, plan, graph in self.plans:
            if its == (key, machine, is_timed) and (program := plan.at([*sizes.values()])):
                (runner := Runner(program)).graph = graph
                return runner
        graphs = []

        def build():
            graphs.append(self.build(key))
            return graphs[0]

        plan = Plan(planned(build, machine, sizes, fpmath=self.fpmath, is_timed=is_timed))
        if not plan.at([*sizes.values()]):
            raise MemoryError
        self.plans.append(((key, machine, is_timed), plan, graphs[0]))
        return self.runner(sizes, key, is_timed)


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
    context = Context(planning := Planning(host_machine()))
    outputs, inputs = (arguments_for(nodes, planning) for nodes in (graph.outputs, graph.inputs))
    steps = steps_of(prepared(graph, context.isa.geometry), inputs, outputs, context)
    return [step.description for step in steps]
