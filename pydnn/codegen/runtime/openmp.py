"""Running programs on a framework's OpenMP threads, instead of the team's own.

Those threads spin for milliseconds after each of the framework's operators. Workers of ours would
have to fight them for the cores, and lose a third of their speed.
"""

import contextvars
import ctypes
import os
import threading

from pydnn.codegen.runtime.team import address_of_c_function, new_team_words
from pydnn.codegen.runtime.workers import TeamField
from pydnn.core.memory import address_of


class OpenMp:
    """The runtime that a library is linked to. GNU's, LLVM's and Intel's all have these names."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._fork = address_of_c_function(library.GOMP_parallel)
        self._thread_number = address_of_c_function(library.omp_get_thread_num)
        self.can_lend = True
        """Until a fork, after which GNU's runtime would wait for threads that are gone."""
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "can_lend", False))
        self._own = threading.local()  # OpenMP gives each calling thread a team of its own

    def team(self, threads: int) -> int:
        """The address of a team of exactly so many of its threads."""
        teams = vars(self._own)
        if (key := str(threads)) not in teams:
            words = new_team_words(threads)
            words[TeamField.WORKERS] = threads - 1
            words[TeamField.FORK], words[TeamField.THREAD_NUMBER] = self._fork, self._thread_number
            teams[key] = words
        return address_of(teams[key])


lender = contextvars.ContextVar[OpenMp | None]("lender", default=None)
"""While this is set, the calls that this thread makes may use that runtime."""
