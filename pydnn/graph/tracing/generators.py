"""Seeing whether a random generator has drawn, and taking that back.

Asking a Mersenne Twister for its state takes longer than tracing a step. So this compares the
memory of the generator's object, where the state lies, and asks only when that has changed.
"""

import ctypes
import random
from typing import Any

import numpy as np

_KINDS = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
_HEADER = object.__basicsize__
_TWISTER_SIZE = random.Random.__mro__[1].__basicsize__
_MOST_STATES = 32

_states: dict[bytes, Any] = {}


def is_generator(kind: type) -> bool:
    return issubclass(kind, _KINDS) and not issubclass(kind, random.SystemRandom)


def global_generators() -> list[Any]:
    return [random._inst, np.random.mtrand._rand]


class Mark:
    """A generator's state at one moment."""

    def __init__(self, generator: Any) -> None:
        is_wrapper = isinstance(generator, np.random.Generator)
        self._generator = generator.bit_generator if is_wrapper else generator
        self._memory = _memory_of(self._generator)
        if (state := _states.get(self._memory)) is None:
            if len(_states) >= _MOST_STATES:
                _states.clear()
            state = _states[self._memory] = _state_of(self._generator)
        self._state = state

    def has_moved(self) -> bool:
        return _memory_of(self._generator) != self._memory

    def restore(self) -> None:
        if isinstance(generator := self._generator, random.Random):
            generator.setstate(self._state)
        elif isinstance(generator, np.random.RandomState):
            generator.set_state(self._state)
        else:
            generator.state = self._state


def _memory_of(generator: Any) -> bytes:
    """With the second of a pair of normal numbers, which both older kinds keep for later."""
    if isinstance(generator, random.Random):
        size, more = _TWISTER_SIZE, repr(vars(generator).get("gauss_next")).encode()
    elif isinstance(generator, np.random.RandomState):
        size, more = np.random.RandomState.__basicsize__, _memory_of(generator._bit_generator)
    else:
        size, more = type(generator).__basicsize__, b""
    return ctypes.string_at(id(generator) + _HEADER, size - _HEADER) + more


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.state
