"""A cell: all of a scan that holds for every T and MB."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pydnn.core.dtypes import DataType
from pydnn.core.lazy import lazy
from pydnn.core.sizes import Dim, Size
from pydnn.graph import ROWS, Graph, Node, Step, apply
from pydnn.graph.graph import in_order
from pydnn.graph.node import name_of
from pydnn.graph.operators.control import Counts


@dataclass(frozen=True)
class TracedCell:
    """Each parameter of the step has the name of its tensor."""

    step: Step
    outputs: tuple[str, ...]
    """The names of `step.outputs`."""
    reverse: bool = False
    with_lengths: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Equal nodes must be one object, so a copy makes them anew, each after its inputs."""
        graph = self.step.graph
        places = {x: i for i, x in enumerate(in_order([*graph.inputs, *graph.outputs]))}
        nodes = [(x.op, [places[each] for each in x.inputs], x.attrs) for x in places]
        ends = [[places[x] for x in each] for each in (graph.inputs, graph.outputs)]
        return _rebuilt, (
            nodes,
            ends,
            self.step.counts,
            self.outputs,
            self.reverse,
            self.with_lengths,
        )

    def __hash__(self) -> int:
        return self._hash

    @lazy
    def _hash(self) -> int:
        return hash((self.step, self.outputs, self.reverse, self.with_lengths))

    @lazy
    def parameters(self) -> Mapping[str, Node]:
        return {name_of(x): x for x in self.step.graph.inputs}

    @lazy
    def results(self) -> Mapping[str, Node]:
        """By the names of their tensors: the outputs, and then `dst_<state>`."""
        finals = [f"dst_{name_of(x)}" for x in self.step.states]
        nodes = (*self.step.outputs, *self.step.next_states)
        return dict(zip((*self.outputs, *finals), nodes, strict=True))

    @lazy
    def differentiable(self) -> tuple[str, ...]:
        return tuple(name for name, x in self.parameters.items() if x.dtype.kind == "f")

    @lazy
    def dtype(self) -> DataType:
        """The widest of its floats."""
        reals = (self.parameters[name].dtype for name in self.differentiable)
        return DataType.of("dtype", np.result_type(np.float32, *reals))

    @lazy
    def real_results(self) -> tuple[str, ...]:
        """Those that can have a gradient."""
        return tuple(name for name, y in self.results.items() if y.dtype.kind == "f")

    @lazy
    def symbols(self) -> Mapping[str, tuple[str, int]]:
        """Sizes that are free besides T and MB. Each is that of a parameter along some axis, which
        is counted from the end."""
        return {
            repr(size): (name, axis)
            for name, x in self.parameters.items()
            for axis, size in enumerate(x.shape, -x.ndim)
            if isinstance(size, Size) and size != ROWS
        }

    @lazy
    def _forms(self) -> Mapping[str, tuple[int, tuple[Dim, ...], DataType]]:
        """How many of MB and T lead each tensor's shape, the rest of that, and its type."""
        sequences = {*map(name_of, self.step.inputs), *self.outputs}
        weights = set(map(name_of, self.step.weights))
        forms = {
            name: (0, x.shape, x.dtype)
            if name in weights
            else (1 + (name in sequences), x.shape[1:], x.dtype)
            for name, x in {**self.parameters, **self.results}.items()
        }
        if self.with_lengths:
            forms["lengths"] = 1, (), np.dtype(np.int32)
        return {name: (*form, DataType.of(name, dtype)) for name, (*form, dtype) in forms.items()}  # type: ignore[misc]

    def type_of(self, name: str, T: Dim, MB: Dim) -> tuple[tuple[Dim, ...], DataType]:
        """The shape and type of a parameter's or a result's tensor, or of `lengths`."""
        leading, rest, dtype = self._forms[name]
        return (*(T, MB)[2 - leading :], *rest), dtype


def _rebuilt(recipes: list[Any], ends: list[list[int]], counts: Counts, *fields: Any) -> TracedCell:
    nodes: list[Node] = []
    for op, inputs, attrs in recipes:
        nodes.append(apply(op, *(nodes[place] for place in inputs), **attrs))
    inputs, outputs = (tuple(nodes[place] for place in places) for places in ends)
    return TracedCell(Step.of(Graph(inputs, outputs), counts), *fields)
