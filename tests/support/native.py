"""Running a hand-made program on some arrays."""

from pydnn import MemoryDesc
from pydnn.codegen.runtime import NativeExecutor
from pydnn.core.signature import Slot


def run(program, **arrays):
    """`program(addresses by name, planning)` gives the nodes."""
    slots = {name: Slot(name, MemoryDesc.of(name, array)) for name, array in arrays.items()}

    def plan(planning):
        return program({n: planning.tensor(n, contiguous=None).address for n in arrays}, planning)

    NativeExecutor(slots, plan).run(arrays)
