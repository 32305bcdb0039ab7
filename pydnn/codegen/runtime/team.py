"""The process's one thread team, as Python sees it. `runtime` is its native side.

Workers are native threads that never touch the interpreter. They start when a program first wants
them, sleep soon after the last call, and end with the process.
"""

import ctypes
import functools
import os
import sys
from typing import Any

import numpy as np

from pydnn.codegen.compile import compiler
from pydnn.codegen.isa import GENERIC, Isa, host_target
from pydnn.codegen.runtime.walker import SeatField, TeamField, run_program, serve
from pydnn.core.memory import PAGE, address_of, aligned_zeros
from pydnn.core.settings import MAX_THREADS

_WORD = ctypes.c_size_t


class Team:
    def __init__(self) -> None:
        self._isa = Isa(GENERIC, host_target())
        self._words = aligned_zeros(TeamField.SIZE + MAX_THREADS * SeatField.SIZE, np.int64, PAGE)
        self._seats = self._words[TeamField.SIZE :].reshape(MAX_THREADS, -1)
        self._kernels = [run_program(self._isa)]
        self.address = address_of(self._words)
        self.run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._kernels[0].address)
        """Run the program of a frame, with the GIL released."""
        self.size = 1
        """The most threads asked for so far. The system may have granted fewer."""
        if sys.platform == "win32":
            self.yield_address = address_of_function(ctypes.windll.kernel32.SwitchToThread)
        else:
            self.yield_address = address_of_function(ctypes.CDLL(None).sched_yield)
        self._reset()
        compiler.make_immortal(self)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def grow(self, size: int) -> None:
        with compiler.lock:
            self._kernels.append(worker := serve(self._isa))
            while self.size < size:
                # Counted first: if Ctrl-C lands in here, a seat stays empty but is never shared.
                seat, self.size = self._seats[self.size], self.size + 1
                seat[SeatField.LOCK] = lock = _python("PyThread_allocate_lock")
                _python("PyThread_acquire_lock", lock, 1)
                _python("PyThread_start_new_thread", worker.address, address_of(seat))
            self._words[TeamField.WORKERS] = self.size - 1

    def _reset(self) -> None:
        """Have no workers, which is also how a child finds itself after a fork."""
        words, self.size = self._words, 1
        words[:] = 0
        words[TeamField.WAIT] = address_of_function(ctypes.pythonapi.PyThread_acquire_lock)
        words[TeamField.WAKE] = address_of_function(ctypes.pythonapi.PyThread_release_lock)
        words[TeamField.YIELD] = self.yield_address
        self._seats[:, SeatField.INDEX] = range(MAX_THREADS)
        self._seats[:, SeatField.TEAM] = self.address


def team() -> Team:
    with compiler.lock:
        return _the_team()


_the_team = functools.cache(Team)


def _python(name: str, *words: int) -> int:
    """Call a function of Python's C API whose arguments and result are each a word."""
    prototype = ctypes.PYFUNCTYPE(_WORD, *[_WORD] * len(words))
    return prototype((name, ctypes.pythonapi))(*words)


def address_of_function(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
