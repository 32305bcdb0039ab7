"""Calls that are like an earlier one, straight into native code: for one stream, or for many."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import starmap
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pydnn.codegen.runtime.batches import PLACES, BlockRunner, Transfer, Use
from pydnn.codegen.runtime.entry import expected
from pydnn.codegen.runtime.loader import KernelFailure, Program
from pydnn.codegen.runtime.threads import allowed_threads
from pydnn.core.dtypes import Array
from pydnn.core.lazy import lazy
from pydnn.onnx.compiled import Native, picker
from pydnn.onnx.streams.states import NEXT, NOW, RINGS, Side, StateLayout

_BLOCKS = 1, 4, 16
_COPIES = 4
"""Of a ring, in a block of several streams."""

Attempt: TypeAlias = Callable[[Any, tuple[Array, ...], list[Array] | None], list[Array] | None]
"""From a feed, a side's arrays, and perhaps room for the outputs: those, or None if it does not
serve these or they make it fail."""


class NativeWiring(NamedTuple):
    """How a stream's call was one of a native program."""

    native: Native
    inputs: Sequence[str]
    """For each of its part's, a name in the feed or in the state."""
    outputs: Sequence[str | None]
    """For each, the state that it becomes, unless it is returned."""
    deciding: Sequence[str]
    """The inputs that must have the same values."""


class QuickCall:
    """For feeds like this one, and states of this layout. Any number of threads may use it."""

    def __init__(
        self, wiring: NativeWiring, feed: Mapping[str, Array], layout: StateLayout
    ) -> None:
        self._wiring, self.layout, self._threads = wiring, layout, allowed_threads()
        self._feeds = {name: (x.shape, x.dtype) for name, x in feed.items()}
        self._fixed = {name: feed[name].tobytes() for name in wiring.deciding}
        program = wiring.native.program
        results = zip(wiring.outputs, program.shapes, program.plan.image.outputs, strict=True)
        self.types = [(shape, np.dtype(y.dtype.char)) for to, shape, y in results if to is None]
        """Of the outputs that are returned."""
        self._taken = [wiring.inputs[index] for index in wiring.native.taken]
        self.attempt = self._attempt(())
        self.attempt_row = self._attempt((1,))

    def takes(self, feed: Mapping[str, Array], count: int = 1) -> bool:
        """Whether it has the values that decide, in each of so many rows."""
        return all(feed[name].tobytes() == data * count for name, data in self._fixed.items())

    def takes_rows(self, feed: Any, count: int) -> bool:
        """Whether it is a feed for so many streams, all dense."""
        if (
            type(feed) is not dict
            or len(feed) != len(self._feeds)
            or allowed_threads() != self._threads
        ):
            return False
        for name, (shape, dtype) in self._feeds.items():
            x: Any = feed.get(name)
            is_alike = type(x) is np.ndarray and x.shape == (count, *shape)
            if not (is_alike and x.dtype == dtype and x.flags.c_contiguous):
                return False
        return not self._fixed or self.takes(feed, count)

    def run_many(
        self, sides: Sequence[Side], rows: Mapping[str, Array], outputs: Sequence[Array]
    ) -> bool:
        """The caller vouches for the arrays, which are dense. The next states are on the other
        side if the program `may_stop`, and else in place. It tells whether all came to an end."""
        if self.may_stop:
            places = b"".join([side.to_other for side in sides])
        else:
            places = b"".join([side.in_place for side in sides])
        return self.batch.run(len(sides), places, [*outputs, *map(rows.__getitem__, self._feeds)])

    @lazy
    def may_stop(self) -> bool:
        return any(program.plan.image.may_stop for program in self._blocks.values())

    @lazy
    def batch(self) -> BlockRunner:
        blocks = {n: (program, self._transfers(n)) for n, program in self._blocks.items()}
        return BlockRunner(blocks, min(self._wiring.native.threads, self._threads))

    @lazy
    def _blocks(self) -> dict[int, Program]:
        """A block's values must stay in the cache, unless the weights that it shares weigh more.
        The rings of one stream are not copied."""
        native, layout = self._wiring.native, self.layout
        image = native.program.plan.image
        each = native.for_block(1).memory_size + 2 * layout.side_size + _COPIES * layout.rings_size
        room = max(image.machine.caches.l2_bytes // 2, image.weights_bytes)
        return {n: native.for_block(n) for n in _BLOCKS if n == 1 or n * each <= room}

    def _transfers(self, streams: int) -> list[Transfer]:
        layout, returned = self.layout, iter(enumerate(self.types))

        def of_state(name: str, place: int, use: Use) -> Transfer:
            if name in layout.rings:
                place, use = RINGS, Use.IN_PLACE if streams == 1 else use
            return Transfer(place, layout.offsets[name], layout.sizes[name], use)

        def of_rows(index: int, type: tuple[Sequence[int], np.dtype[Any]], use: Use) -> Transfer:
            return Transfer(PLACES + index, 0, math.prod(type[0]) * type[1].itemsize, use)

        feeds = {name: len(self.types) + index for index, name in enumerate(self._feeds)}
        return [
            *(
                of_rows(*next(returned), Use.WRITTEN)
                if to is None
                else of_state(to, NEXT, Use.WRITTEN)
                for to in self._wiring.outputs
            ),
            *(
                of_rows(feeds[x], self._feeds[x], Use.READ)
                if x in feeds
                else of_state(x, NOW, Use.READ)
                for x in self._taken
            ),
        ]

    def _attempt(self, lead: tuple[int, ...]) -> Attempt:
        """With these axes in front of each feed and output."""
        layout, threads, count = self.layout, self._threads, len(self._feeds)
        types = [((*lead, *shape), dtype) for shape, dtype in self.types]
        feeds = [((*lead, *shape), dtype) for shape, dtype in self._feeds.values()]
        every = [*types, *feeds, *[(shape, dtype) for _, shape, dtype in layout.types] * 2]
        names, returned = [*self._feeds, *layout.names], iter(range(len(types)))
        places = {name: len(types) + index for index, name in enumerate(names)}
        states = len(layout.names)
        order = [
            next(returned) if to is None else places[to] + states for to in self._wiring.outputs
        ]
        order += map(places.__getitem__, self._taken)
        arrays = [expected(every[index][1], every[index][0]) for index in order]
        for name, (shape, dtype) in zip(self._feeds, feeds, strict=True):
            if name in self._fixed or name not in self._taken:
                order.append(places[name])
                arrays.append(expected(dtype, shape, False, self._fixed.get(name, b"")))
        launch = self._wiring.native.program.launcher(arrays)
        pick, arrange = picker([*self._feeds]), picker(order)

        def attempt(
            feed: Any, side: tuple[Array, ...], room: list[Array] | None
        ) -> list[Array] | None:
            try:
                if len(feed) != count or allowed_threads() != threads:
                    return None
                outputs = room or [*starmap(np.empty, types)]
                return outputs if launch(arrange((*outputs, *pick(feed), *side))) else None
            except (LookupError, TypeError, KernelFailure):
                return None

        return attempt
