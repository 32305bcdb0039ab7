"""An offline model as an export: a call for a chunk of a fixed length, and one that ends a
stream."""

from collections.abc import Callable, Mapping

import numpy as np

import pydnn.graph as G
from pydnn.codegen.export.bundle import Argument, Bundle, Flush, Variant
from pydnn.codegen.machine import Machine
from pydnn.core.arithmetic import ceil_div
from pydnn.core.attr import FpMath
from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments, Unimplemented
from pydnn.graph.node import name_of, with_axis
from pydnn.graph.operators.views import moved
from pydnn.graph.streaming import POSITION
from pydnn.graph.streaming.lengths import at
from pydnn.lower.model import planned
from pydnn.onnx.bundling import refuse_numpy_steps
from pydnn.onnx.fixing import FixedModel
from pydnn.onnx.streams.offline import Offline, last


class Chunked:
    """`graph` takes the inputs and then the states, and gives the outputs and the next states."""

    def __init__(self, model: FixedModel, feedback: Mapping[str, str]) -> None:
        if model.sizes:
            raise Unimplemented("sizes: an export with `along` has none, since its rows keep time")
        outputs = model.subgraph.body().outputs
        self._offline = Offline(model.reading_along, outputs, feedback, model.chunk or 0)
        self._fed, self._streamer = feedback.values(), self._offline.streamer
        stride, frames = self._streamer.stride, model.chunk or self._streamer.stride
        if frames % stride:
            raise InvalidArguments(
                f"shapes: expected a chunk of a multiple of the model's stride {stride}, got "
                f"{frames}"
            )
        self._pulses = frames // stride
        self.graph = self._offline.call(self._pulses, self._pulses)
        count = len(self.graph.outputs) - len(self._streamer.tracks)
        self._inputs, self._states = self.graph.inputs[:-count], self.graph.inputs[-count:]

    def bundle(
        self, name: str, initial: Callable[[Argument], Array], machine: Machine, fpmath: FpMath
    ) -> Bundle:
        def variant(graph: G.Graph) -> Variant:
            refuse_numpy_steps(image := planned(lambda: graph, machine, {}, fpmath=fpmath))
            return Variant(image, {}, int(sum(image.scratch)))

        def results(graph: G.Graph) -> tuple[Argument, ...]:
            return (*map(_argument, self._streamer.tracks, graph.outputs),)

        inputs, states = (
            (*(_argument(name_of(x), x) for x in xs),) for xs in (self._inputs, self._states)
        )
        first = (initial(x) if x.name in self._fed else np.zeros(x.most, x.dtype) for x in states)
        tracks, ending = self._streamer.tracks.values(), self._ending()
        lag = max(ceil_div(track.delay, track.rate * self._pulses) for track in tracks)
        flush = Flush(results(ending), variant(ending), (*(track.delay for track in tracks),), lag)
        return Bundle(
            name, (), inputs, results(self.graph), states, (*first,), (variant(self.graph),), flush
        )

    def _ending(self) -> G.Graph:
        """It repeats the usual call on filler, and so shares its weights and most of its code."""
        streamer, length = self._streamer, self._offline.length
        tracks, call = (
            streamer.tracks.values(),
            self._offline.call(self._pulses, self._pulses, True),
        )
        counts = [
            at(x.length, length) + x.delay - length // streamer.stride * x.rate for x in tracks
        ]
        calls = max(ceil_div(n, x.rate * self._pulses) for n, x in zip(counts, tracks, strict=True))
        kept = {name_of(x): x for x in self._states}
        inputs = (kept.get(last(name_of(x)), G.full(x.shape, 0, x.dtype)) for x in self._inputs)
        inner = [G.parameter(f"%{name}", *x.type) for name, x in kept.items()]
        made = call(*inputs, *inner, POSITION * streamer.stride)
        carried = dict(zip(inner, zip(self._states, made[len(tracks) :], strict=True), strict=True))
        _, stacks = G.sweep(calls, {}, carried, made[: len(tracks)])
        outputs = map(_joined, stacks, (x.axis for x in tracks), counts)
        return G.Graph(self._states, (*outputs,), call.labels)


def _joined(stack: G.Node, axis: int, count: int) -> G.Node:
    """The first frames of the calls' outputs."""
    calls, *shape = stack.shape
    if not count:
        return G.full(with_axis((*shape,), axis, 0), 0, stack.dtype)
    frames = G.reshape(moved(stack, 0, axis), with_axis((*shape,), axis, calls * shape[axis]))
    return G.narrow(frames, axis, 0, count)


def _argument(name: str, x: G.Node) -> Argument:
    return Argument(name, x.dtype, x.shape, (*map(int, x.shape),))
