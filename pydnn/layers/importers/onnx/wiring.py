"""The proof, at one choice of sizes, that some recurrent nodes are wired as a stack of layers."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import pydnn.graph as G
from pydnn.graph import Node
from pydnn.graph.graph import in_order
from pydnn.graph.operators.views import moved
from pydnn.layers.importers.onnx.node import RecurrentNode
from pydnn.layers.importers.onnx.reading import ModelFacts, Unreadable, as_Y, time_major
from pydnn.layers.importers.onnx.views import Views

NO_STACK = "recurrent nodes that do not form one stack"


class NoLayer(Exception):
    """The graph does what no layer does. The text says what, and `name` is the value."""

    def __init__(self, problem: str, name: str = "") -> None:
        self.problem, self.name = problem, name


class Arrangement(NamedTuple):
    batch_first: bool
    return_sequences: bool


class Wiring:
    def __init__(self, nodes: Sequence[RecurrentNode], reading: ModelFacts, views: Views) -> None:
        self._nodes, self._reading, self._views = nodes, reading, views

    def check_stack(self) -> None:
        for below, above in pairwise(self._nodes):
            x = self._x(above)
            self._x(below)  # raises the cause, if that has no results
            y = self._reading.results[below].sequence
            if x.shape != y.shape or not self._views.are_same(x, y):
                problem = "the steps, rows or channels between them are changed or rearranged"
                raise NoLayer(f"{NO_STACK}: {problem}", above.inputs["X"])

    def takes_all_steps(self, node: RecurrentNode) -> bool:
        """Some exporters fill sequence_lens with T."""
        if "sequence_lens" not in node.inputs:
            return True
        T, origins = self._x(node).shape[0], self._origins(node.inputs["sequence_lens"])
        return all(
            x.attrs["size"] == T
            if x.op == "size"
            else x.op == "constant" and isinstance(T, int) and (x.attrs["value"].array == T).all()
            for x in origins
        )

    def identity(self, name: str) -> object:
        """What is equal for values that are known to be."""
        try:
            return self._views.of(self._reading[name])
        except Unreadable:
            return name

    def forms(self, outputs: Sequence[str], has_lengths: bool) -> list[Arrangement]:
        """The options with which a layer is the whole graph. At sizes of 1, several may fit."""
        reading, views, first = self._reading, self._views, self._nodes[0]
        x = self._x(first)
        given = next(
            (v for v in reading.inputs.values() if views.of(v).base is views.of(x).base), None
        )
        layouts = [
            batch_first
            for batch_first, form in ((False, x), (True, moved(x, 0, 1)), (False, _only_row(x)))
            if given is not None and given.shape == form.shape and views.are_same(given, form)
        ]
        if given is None or not layouts:
            raise NoLayer("operators that change or rearrange its input", first.inputs["X"])
        self._check_side_inputs(given)

        finals = {views.of(h).base for results in reading.results.values() for h in results.states}
        shown = [name for name in outputs if not self._origins(name) <= finals] or outputs[:1]
        forms = [
            Arrangement(layout, sequences) for sequences in (True, False) for layout in layouts
        ]
        for name in shown:
            forms = [
                form
                for form in forms
                if any(views.are_same(reading[name], y) for y in self._outputs(form, has_lengths))
            ]
            if not forms and self._origins(name) <= finals:
                raise NoLayer("an output of final states, which is not the top layer's h", name)
            if not forms:
                problem = "operators that change or rearrange its output, or a layout unlike x's"
                raise NoLayer(problem, name)
        return forms

    def _outputs(self, form: Arrangement, has_lengths: bool) -> Iterator[Node]:
        """What the graph may show for the layer's output. ONNX has an axis for the directions."""
        top = self._nodes[-1]
        y, (h, *_) = self._reading.results[top]
        T, N, width = y.shape
        if form.return_sequences:
            # A graph for one frame at a time may show h in place of Y.
            for steps in [y, G.reshape(h, y.shape)] if T == 1 else [y]:
                for each in steps, G.reshape(steps, (T, N, top.D, width // top.D)):
                    yield moved(each, 0, 1) if form.batch_first else each
                if form.batch_first == top.batch_first:
                    yield as_Y(top, steps)
            return
        yield h
        if top.reversals == (True,):
            yield G.narrow(y, 0, 0, 1)
        elif top.reversals == (False,) and not has_lengths:
            yield G.narrow(y, 0, T - 1, 1)

    def _check_side_inputs(self, x: Node) -> None:
        """States and lengths are stored, or are the caller's, who gives them to the layer."""
        others = {self._views.of(v).base for v in self._reading.inputs.values() if v is not x}
        for node in self._nodes:
            for role in node.inputs.keys() & {*node.states, "sequence_lens"}:
                name = node.inputs[role]
                is_stored = all(v.op != "parameter" for v in in_order([self._reading[name]]))
                if not is_stored and not self._origins(name) <= others:
                    raise NoLayer(f"operators that compute {role}", name)

    def _origins(self, name: str) -> set[Node]:
        return self._views.origins(self._reading[name])

    def _x(self, node: RecurrentNode) -> Node:
        x = self._reading[node.inputs["X"]]
        if node not in self._reading.results:
            self._reading[next(filter(None, node.op.outputs))]
        return time_major(node, x)


def _only_row(x: Node) -> Node:
    """[T, C], which a layer takes for one sequence, if x is one."""
    return G.reshape(x, x.shape[::2]) if x.shape[1] == 1 else x
