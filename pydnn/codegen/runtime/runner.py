"""A model's plan at one size, called on arrays."""

import time
from collections.abc import Callable, Container, Sequence
from itertools import starmap
from typing import Any

import numpy as np

from pydnn.codegen.abi import Clock
from pydnn.codegen.program import Timing
from pydnn.codegen.runtime.entry import expected
from pydnn.codegen.runtime.loader import KernelFailure, Program
from pydnn.codegen.runtime.threads import allowed_threads
from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments
from pydnn.core.memory import address_of

_PROFILE_SECONDS = 0.2


class Runner:
    """Any number of threads may call it at once."""

    def __init__(self, program: Program) -> None:
        self.program, self._image = program, program.plan.image
        self._in_place = self._image.in_place.items()
        dtypes = (np.dtype(y.dtype.char) for y in self._image.outputs)  # See `expected`.
        self._types = [*zip(program.shapes, dtypes, strict=True)]

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        """Fresh outputs, but for those that the image writes in place. The caller vouches that each
        input is an ndarray of the type and shape that it takes. Strides are free."""
        program, outputs = self.program, [*starmap(np.empty, self._types)]
        inputs = [x if x.flags.c_contiguous else x.copy() for x in inputs]
        try:
            program.launch(program.pack(*map(address_of, outputs + inputs)))
        except KernelFailure as failure:
            raise InvalidArguments(self._image.failures[failure.code]) from None
        for output, source in self._in_place:
            outputs[output] = inputs[source]
        return outputs

    def shortcut(
        self, like: Sequence[Array], taken: Container[int], fixed: Container[int]
    ) -> Callable[[Sequence[Any]], list[Array] | None]:
        """A quicker call for as many values as `like` has, which gives None unless they are dense
        arrays like those. The image takes some of them, and some must have the same elements."""
        types, failures, threads = self._types, self._image.failures, allowed_threads()
        arrays = [expected(dtype, shape) for shape, dtype in types]
        arrays += (
            expected(x.dtype, x.shape, n in taken, x.tobytes() if n in fixed else b"")
            for n, x in enumerate(like)
        )
        launch = self.program.launcher(arrays)

        def call(values: Sequence[Any]) -> list[Array] | None:
            if allowed_threads() != threads:
                return None
            outputs = [*starmap(np.empty, types)]
            try:
                return outputs if launch((*outputs, *values)) else None
            except KernelFailure as failure:
                raise InvalidArguments(failures[failure.code]) from None

        return call

    def profile(self, inputs: Sequence[Array]) -> list[Timing]:
        """The mean of many calls of an image that is timed."""
        timings = self._image.timings
        counters = np.zeros(Clock.FIRST_STEP + len(timings), np.int64)
        self([*inputs, counters])
        counters[Clock.IDLE :], calls, start = 0, 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < _PROFILE_SECONDS or not calls:
            self([*inputs, counters])
            calls += 1
        # The program's clock runs at a rate of its own.
        shares = counters[Clock.FIRST_STEP :] / max(1, counters[Clock.IDLE :].sum())
        pairs = zip(timings, (shares * elapsed / calls).tolist(), strict=True)
        return [timing._replace(seconds=seconds) for timing, seconds in pairs]
