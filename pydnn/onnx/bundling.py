"""From a fixed model to a `Bundle`: the images that cover its sizes, and the tensors of a call."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

import pydnn.graph as G
from pydnn.codegen.export.bundle import Argument, Bundle, Variant
from pydnn.codegen.machine import Machine
from pydnn.codegen.program import Constant, Image
from pydnn.core.attr import FpMath
from pydnn.core.dtypes import Array
from pydnn.core.errors import Error, InvalidArguments, Unimplemented
from pydnn.core.sizes import Dim, Guards, symbol, values_at
from pydnn.graph.node import are_equal
from pydnn.lower.model import planned
from pydnn.onnx.fixing import FixedModel
from pydnn.onnx.ranges import Domain, least_for

_MOST_VARIANTS = 16


class CallNames(NamedTuple):
    """Names, in the order of an exported call."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    feedback: Mapping[str, str]


def call_graph(model: FixedModel, call_names: CallNames, fixed: Mapping[str, int]) -> G.Graph:
    """It takes the inputs and then the states, and gives the outputs and then the next states."""
    graph, names = model.reading(fixed).graph, model.subgraph.body().outputs
    inputs = {x.attrs["name"]: x for x in graph.inputs}
    outputs = dict(zip(names, graph.outputs, strict=True))
    for output, name in call_names.feedback.items():
        new, old = outputs[output], inputs[name]
        if new.dtype != old.dtype or not are_equal(new.shape, old.shape):
            raise InvalidArguments(
                f"feedback: {output!r} is {new.type}, and cannot go back to {name!r}, which is "
                f"{old.type}"
            )
    taken = (inputs[name] for name in (*call_names.inputs, *call_names.feedback.values()))
    given = (outputs[name] for name in (*call_names.outputs, *call_names.feedback))
    return G.Graph(tuple(taken), tuple(given), graph.labels)


def refuse_numpy_steps(image: Image) -> None:
    if labels := dict.fromkeys(step.label for step in image.numpy_steps):
        raise Unimplemented(f"these nodes would need Python during a call: {', '.join(labels)}")


class Covering:
    """Images that together serve every combination of the free sizes."""

    def __init__(
        self, model: FixedModel, call_names: CallNames, machine: Machine, fpmath: FpMath
    ) -> None:
        self._model = model
        self._call_names = call_names
        self._machine = machine
        self._fpmath = fpmath
        self._symbols = [size.symbol for size in model.sizes]
        grids = np.meshgrid(*(np.array(size.values) for size in model.sizes), indexing="ij")
        rows = np.stack([grid.ravel() for grid in grids], 1) if grids else np.empty((1, 0), int)
        self._rows = rows = rows[np.argsort(rows.prod(1, float), kind="stable")]
        self._served = list[tuple[Variant, Array]]()
        while len(rows):
            if len(self._served) == _MOST_VARIANTS:
                raise Unimplemented(
                    "sizes: the model needs other code for too many of them, such as "
                    f"{self._named(rows[-1])}; "
                    "give a narrower range, or one with a step"
                )
            rows = self._serve_greatest(rows)

    def bundle(self, name: str, initial: Callable[[Argument], Array]) -> Bundle:
        call_names, image = self._call_names, self._served[0][0].image
        inputs = [
            self._argument(name, x.dtype, self._model.shapes[name])
            for name, x in zip(
                (*call_names.inputs, *call_names.feedback.values()), image.inputs, strict=True
            )
        ]
        outputs = [self._output(index, name) for index, name in enumerate(call_names.outputs)]
        inputs, states = inputs[: len(call_names.inputs)], inputs[len(call_names.inputs) :]
        variants = tuple(variant for variant, _ in self._served)
        first = tuple(map(initial, states))
        return Bundle(name, self._model.sizes, (*inputs,), (*outputs,), (*states,), first, variants)

    def _serve_greatest(self, rows: Array) -> Array:
        """Add a variant, and give the rows that are left."""
        example = dict(zip(self._symbols, rows[-1].tolist(), strict=True))
        fixed = {name: n for name, n in example.items() if n < 2 or len(rows) == 1}
        dims = tuple(fixed.get(name, symbol(name)) for name in example)
        least = least_for(rows[Domain(dims, Guards([], [])).holds(rows)])
        free = {name: n for name, n in example.items() if name not in fixed}
        try:
            image = self._image(fixed, free, dict(zip(self._symbols, least, strict=True)))
        except Error as error:
            error.args = (f"{error} (at {self._named(rows[-1])})" if example else str(error),)
            raise
        refuse_numpy_steps(image)
        is_served = Domain(dims, image.guards).holds(rows)
        scratch = int(np.max(self._at(sum(image.scratch), rows[is_served])))
        self._served.append((Variant(image, fixed, scratch), rows[is_served]))
        return rows[~is_served]

    def _image(
        self, fixed: Mapping[str, int], free: Mapping[str, int], least: Mapping[str, int]
    ) -> Image:
        """A single step runs best as no scan, unless that would bring its weights a second time."""
        graph = functools.partial(call_graph, self._model, self._call_names, fixed)
        plan = functools.partial(
            planned, graph, self._machine, free, least=least, fpmath=self._fpmath
        )
        held = {entry for variant, _ in self._served for entry in variant.image.table}

        def new_bytes(image: Image) -> int:
            return sum(
                x.data.nbytes for x in image.table if isinstance(x, Constant) and x not in held
            )

        image = plan()
        if held and 1 in fixed.values() and new_bytes(image):
            image = min(image, plan(keeps_scans=True), key=new_bytes)
        return image

    def _output(self, index: int, name: str) -> Argument:
        """Its shape is one formula that holds for all variants."""
        tensors = [(variant.image.outputs[index], rows) for variant, rows in self._served]
        for candidate, _ in tensors:
            if all(self._agree(candidate.dims, tensor.dims, rows) for tensor, rows in tensors):
                return self._argument(name, candidate.dtype, candidate.dims)
        raise Unimplemented(f"sizes: no one formula gives the shape of {name!r} for all of them")

    def _agree(self, a: Sequence[Dim], b: Sequence[Dim], rows: Array) -> bool:
        pairs = zip(a, b, strict=False)
        return len(a) == len(b) and not any(np.any(self._at(m - n, rows)) for m, n in pairs)

    def _argument(self, name: str, dtype: np.dtype[np.generic], shape: tuple[Dim, ...]) -> Argument:
        return Argument(
            name, dtype, shape, tuple(int(np.max(self._at(n, self._rows))) for n in shape)
        )

    def _at(self, size: Dim, rows: Array) -> Array:
        return values_at(size, dict(zip(self._symbols, rows.T, strict=True)))

    def _named(self, row: Array) -> str:
        return ", ".join(
            f"{size.name} = {n}" for size, n in zip(self._model.sizes, row, strict=True)
        )
