"""Running programs on a framework's OpenMP threads, instead of the team's own.

Those threads spin for milliseconds after each of the framework's operators. Workers of ours would
have to fight them for the cores, and lose a third of their speed.
"""

import contextlib
import contextvars
import ctypes
import os
from collections.abc import Iterator

import numpy as np

from pydnn.codegen.isa import GENERIC, Isa, host_target
from pydnn.codegen.runtime.team import address_of_function, team
from pydnn.codegen.runtime.walker import SeatField, TeamField, join_in
from pydnn.core.memory import address_of, aligned_zeros


class OpenMp:
    """The runtime that a library is linked to. GNU's, LLVM's and Intel's all have these names."""

    def __init__(self, library: ctypes.CDLL) -> None:
        word, count = ctypes.c_size_t, ctypes.c_uint
        self._parallel = ctypes.CFUNCTYPE(None, word, word, count, count)(
            ("GOMP_parallel", library)
        )
        self._thread_number = address_of_function(library.omp_get_thread_num)
        self._max_threads, self._process = library.omp_get_max_threads, os.getpid()

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """This thread's calls of `execute` may use the runtime meanwhile."""
        token = lender.set(self)
        try:
            yield
        finally:
            lender.reset(token)

    def can_lend(self, threads: int) -> bool:
        """After a fork, GNU's runtime would wait for threads that are gone."""
        return threads <= self._max_threads() and os.getpid() == self._process

    def run(self, frame: int, threads: int) -> None:
        words = aligned_zeros(TeamField.SIZE + threads * SeatField.SIZE, np.int64)
        words[TeamField.YIELD] = team().yield_address
        words[TeamField.FRAME], words[TeamField.THREAD_NUMBER] = frame, self._thread_number
        code = join_in(Isa(GENERIC, host_target()))
        # All its threads, even if some find no seat: asking for fewer would end the others.
        self._parallel(code.address, address_of(words), 0, 0)


lender = contextvars.ContextVar[OpenMp | None]("lender", default=None)
