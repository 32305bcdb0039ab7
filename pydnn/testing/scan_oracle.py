"""What a scan should give, and how far a correct one may lie from that.

An unknown cell may amplify rounding errors by any factor. So its graph runs in f32 and in f64, and
their distance, the drift, widens the bounds. A wrong graph or derivative is the same in both, and
widens nothing.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

import pydnn.graph as G
from pydnn.core.dtypes import Array, DataType
from pydnn.core.lazy import lazy
from pydnn.graph.graph import in_order
from pydnn.scan.cell import TracedCell
from pydnn.scan.desc import ScanDesc, desc_of
from pydnn.scan.pd import scan_bwd_pd, scan_fwd_pd
from pydnn.testing.differences import Differences
from pydnn.testing.report import Row, compare
from pydnn.testing.scan_data import draw_seeds, finite_problem, loop, widened
from pydnn.testing.tolerance import largest, magnitude, tolerance

Arrays = Mapping[str, Array]

# The drift is one sample of a random walk, and with activations that are rounded correctly.
_DRIFTS = 16
# A finite difference moves values by less than this.
_NUDGE = 1e-5


class ScanOracle:
    """Once a row has come near a kink, its side cannot be known: it is judged no further."""

    def __init__(self, desc: ScanDesc, seed: int, values: Mapping[str, object]) -> None:
        self._desc, self._seed = desc, seed
        self.arguments, self._results = finite_problem(desc, seed, values)
        nodes = desc.cell.step.graph.nodes
        self._width = max([1, *(n for x in nodes for n in x.shape if isinstance(n, int))])
        self._precision = tolerance(desc.dtype, 0, 1) / tolerance(DataType.f32, 0, 1)
        gaps = _gaps(desc.cell)
        narrow, wide = (self._run(_with_outputs(desc.cell, gaps), each) for each in "fd")
        self._is_judged = self._before_kinks([(narrow[name], wide[name]) for name in gaps])
        self._drifts = {
            name: largest([self._judged(name, narrow[name] - wide[name])]) for name in self._results
        }
        self.seeds = {
            name: self._judged(name.removeprefix("diff_"), array)
            for name, array in draw_seeds(desc, seed).items()
        }

    def check_results(self, results: Arrays) -> list[Row]:
        rows, peers = [], 0.01 * largest(self._results.values())
        for name, want in self._results.items():
            bound = self._bound(self._width, magnitude(want, peers), self._drifts[name])
            got = self._judged(name, results[name])
            rows.append(compare(name, got, self._judged(name, want), bound))
        return rows

    def check_gradients(self, gradients: Arrays) -> list[Row]:
        """Element by element, against the derived pass in f64."""
        return [
            compare(name, got, want, self._bound(self._depth, size, drift))
            for name, got in gradients.items()
            for want, size, drift in [self._gradients[name]]
        ]

    def check_differences(self, gradients: Arrays, full: bool) -> list[Row]:
        point, real = widened(self.arguments), self._desc.cell.real_results

        def losses(moved: Arrays) -> Array:
            [(name, points)] = moved.items()
            each = (loop(self._desc, point | {name.removeprefix("diff_"): x}) for x in points)
            return np.array(
                [sum(np.vdot(self.seeds[f"diff_{n}"], y[n]) for n in real) for y in each]
            )

        def bound(name: str, slope: float) -> float:
            _, size, drift = self._gradients[name]
            growth = max(slope / size, 1) if size else 1
            return (tolerance(DataType.f32, self._depth, size) + _DRIFTS * drift) * growth

        named = {name: point[name.removeprefix("diff_")] for name in gradients}
        return Differences(losses, named).check(gradients, bound, self._seed, full)

    @property
    def _depth(self) -> int:
        return self._width + self._desc.T * self._desc.MB

    def _bound(self, depth: int, size: float, drift: float) -> float:
        return tolerance(self._desc.dtype, depth, size) + _DRIFTS * drift * self._precision

    @lazy
    def _gradients(self) -> dict[str, tuple[Array, float, float]]:
        """Each in f64, with the size of its terms and its drift."""
        narrow, wide = (self._run(self._desc.cell, each, self.seeds) for each in "fd")
        peers = 0.01 * largest([*wide.values(), *self.seeds.values()])
        return {
            name: (want, magnitude(want, peers), largest([narrow[name] - want]))
            for name, want in wide.items()
        }

    def _run(self, cell: TracedCell, dtype: str, seeds: Arrays | None = None) -> dict[str, Array]:
        """The graph's results in this type, or with `seeds` its gradients."""
        real, desc = np.dtype(dtype), self._desc
        desc = desc_of(desc.step, _retyped(cell, real), desc.T, desc.MB)
        arguments = widened(self.arguments, real.type)
        fwd_pd = scan_fwd_pd(desc, "forward_training", impl="ref")
        results = fwd_pd.create().execute(**arguments)
        if seeds is None:
            return results
        backward = scan_bwd_pd(fwd_pd).create()
        return backward.execute(**arguments, **results, **widened(seeds, real.type))

    def _before_kinks(self, gaps: list[tuple[Array, Array]]) -> Array:
        """[T, MB]. Exact ties, such as those of two rectified zeros, fall alike in every type."""
        is_near = np.zeros((self._desc.T, self._desc.MB), bool)
        for narrow, wide in gaps:
            axes = tuple(range(2, wide.ndim))
            narrow, wide = (np.nan_to_num(x, nan=0, posinf=0, neginf=0) for x in (narrow, wide))
            margin = _DRIFTS * self._precision * abs(narrow - wide).max(axes, keepdims=True)
            margin += _NUDGE * min(largest([wide]), 1)
            is_near |= ((abs(wide) < margin) & ((narrow != 0) | (wide != 0))).any(axes)
        order = slice(None, None, -1 if self._desc.reverse else 1)
        is_judged = ~np.logical_or.accumulate(is_near[order])[order]
        # A false alarm is better than a check of nothing.
        return is_judged if is_judged.any() else ~is_judged

    def _judged(self, name: str, array: Array) -> Array:
        """A result or its gradient, with zeros where it is not judged."""
        mask = self._is_judged if name in self._desc.cell.outputs else self._is_judged.all(0)
        return np.where(mask.reshape(mask.shape + (1,) * (array.ndim - mask.ndim)), array, 0)


def _gaps(cell: TracedCell) -> dict[str, G.Node]:
    """The values that are 0 at a kink or a jump of the step."""
    gaps = []
    for node in cell.step.graph.nodes:
        if node.shape[:1] == (G.ROWS,) and node.inputs and (x := node.inputs[0]).dtype.kind == "f":
            if node.op in ("relu", "abs", "sign"):
                gaps.append(x)
            elif node.op in ("floor", "rint"):
                gaps.append((y := x + 0.5 * (node.op == "rint")) - G.rint(y))
            elif node.op in ("less", "less_equal", "equal", "maximum", "minimum"):
                gaps.append(x - node.inputs[1])
            elif node.op in ("max", "min"):
                gaps.append(x - node)
    return {f"gap {index}": gap for index, gap in enumerate(dict.fromkeys(gaps))}


def _with_outputs(cell: TracedCell, more: Mapping[str, G.Node]) -> TracedCell:
    step = replace(cell.step, outputs=(*cell.step.outputs, *more.values()))
    return replace(cell, step=step, outputs=(*cell.outputs, *more))


def _retyped(cell: TracedCell, real: np.dtype[np.floating]) -> TracedCell:
    with G.for_any_rows():
        return replace(cell, step=G.Step.of(_in_type(cell.step.graph, real), cell.step.counts))


def _in_type(graph: G.Graph, real: np.dtype[np.floating]) -> G.Graph:
    new: dict[G.Node, G.Node] = {}
    for node in in_order([*graph.inputs, *graph.outputs]):
        inputs = [new[x] for x in node.inputs]
        if "rule" in node.attrs:
            new[node] = G.apply(node.op, *inputs, rule=_in_type(node.attrs["rule"], real))
        elif node.dtype.kind != "f" or node.op not in ("parameter", "constant", "cast"):
            new[node] = node.on(*inputs)
        elif node.op == "parameter":
            new[node] = G.parameter(node.attrs["name"], node.shape, real)
        elif node.op == "cast":
            new[node] = G.cast(inputs[0], real)
        else:
            new[node] = G.constant(node.attrs["value"].array, real)
    return G.Graph(tuple(new[x] for x in graph.inputs), tuple(new[y] for y in graph.outputs))
