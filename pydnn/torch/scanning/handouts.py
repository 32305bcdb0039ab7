"""The values that a step is handed, and which of them it has kept."""

import gc
import weakref
from typing import Any


class Handouts(list[weakref.ref[Any]]):
    """It must be made before the step runs."""

    def __init__(self) -> None:
        self._collections = _ageing_collections()

    def survivors(self) -> list[Any]:
        """What is still referred to, other than by garbage."""
        if not (alive := [each for each in self if each() is not None]):
            return []
        # A full collection takes a tenth of a second, and only garbage that has aged needs one.
        gc.collect(1 if _ageing_collections() == self._collections else 2)
        return [found for each in alive if (found := each()) is not None]


def _ageing_collections() -> int:
    """The number of those that have moved objects into the oldest generation."""
    _, middle, oldest = gc.get_stats()
    return int(middle["collections"] + oldest["collections"])
