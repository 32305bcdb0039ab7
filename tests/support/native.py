"""Running a hand-made program on some arrays."""

from pydnn.codegen.runtime import run_once


def run(program, **arrays):
    """`program(addresses by name, planning)` gives the nodes."""

    def plan(planning):
        return program({n: planning.tensor(n, contiguous=None).address for n in arrays}, planning)

    run_once(plan, {}, arrays)
