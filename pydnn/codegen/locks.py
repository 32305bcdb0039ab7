"""The compiler's lock, and the order of all those that a thread may hold.

    1. the import lock of a module of the user's, if pydnn is called while it loads
    2. the compiler's lock, here: for tracing, compiling, linking and starting workers
    3. the import locks of llvmlite and of the standard library, and the lock of `logging`
    4. llvmlite's own lock, for the length of one call into LLVM
    5. the locks of `core.interning` and `torch.scanning.overriding`, each for one insertion

A fork takes the compiler's lock first, so a child never inherits 3 or 4 in another thread's hands.
Nothing else may block: pools and caches rest on single atomic operations of lists and dicts, a
call that finds the team busy runs alone, and `functools.cached_property`, which on Python 3.11
holds one lock for all instances of a class, gives way to `pydnn.core.lazy`.
"""

import contextlib
import contextvars
import logging  # noqa: F401  # llvmlite will; and its fork handlers must be older than ours
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

_STACK_BYTES = 16 << 20
_MAIN_THREAD = threading.main_thread().ident

_lock = threading.RLock()
_is_inside = contextvars.ContextVar("is_inside", default=False)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def exclusively(work: Callable[[], T]) -> T:
    """Do `work` under the compiler's lock, and on a stack that is deep enough for LLVM."""
    if _is_inside.get():
        return work()
    context = contextvars.copy_context()
    context.run(_is_inside.set, True)
    with _lock:
        if threading.get_ident() == _MAIN_THREAD:
            return context.run(work)
        return _on_a_deep_stack(lambda: context.run(work))


def meanwhile(work: Callable[[], object]) -> None:
    """Begin `work` on another thread, under the compiler's lock. Python runs on beside LLVM.

    It only saves time later, so a failure is left to whoever needs its result.
    """

    def attempt() -> None:
        _is_inside.set(True)
        with _lock, contextlib.suppress(Exception):
            work()

    with contextlib.suppress(RuntimeError), _lock, deep_stacks():  # There may be no thread to have.
        threading.Thread(target=attempt).start()


@contextlib.contextmanager
def deep_stacks() -> Iterator[None]:
    """Threads that start inside get a stack of our size, whatever the program chose for its own.

    The setting belongs to the whole process, so only the holder of the compiler's lock changes it.
    """
    usual = threading.stack_size(_STACK_BYTES)
    try:
        yield
    finally:
        threading.stack_size(usual)


def _on_a_deep_stack(work: Callable[[], T]) -> T:
    outcome: dict[str, Any] = {}

    def attempt() -> None:
        has_started.wait()  # the work may change the size of stacks too
        try:
            outcome["result"] = work()
        except BaseException as error:
            outcome["error"] = error

    thread, has_started = threading.Thread(target=attempt), threading.Event()
    try:
        with deep_stacks():
            thread.start()
    except RuntimeError:  # the system grants no thread, or the interpreter is shutting down
        return work()
    finally:
        has_started.set()
    thread.join()
    if "error" in outcome:
        raise outcome.pop("error")
    return outcome["result"]
