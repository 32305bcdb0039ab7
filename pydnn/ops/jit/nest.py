"""Loops over several tensors of one shape: as data while planning, and as code in a kernel."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from pydnn.codegen.compile import Call, Kernel
from pydnn.codegen.dsl import Address, Arguments, Pointer, Value, loop
from pydnn.codegen.runtime import Node, parallel
from pydnn.core.arithmetic import ceil_div, split
from pydnn.ops.jit import blocking
from pydnn.ops.jit.views import View

Shares: TypeAlias = list[list[Call]]


class Loop(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """In bytes, one for each tensor."""


class Nest(NamedTuple):
    addresses: tuple[Address, ...]
    loops: tuple[Loop, ...]
    """From the outermost."""

    @classmethod
    def over(cls, views: Sequence[View], without: int | None = None) -> "Nest":
        """As few loops as will do, and at least one, in the memory order of the first view."""
        loops: list[Loop] = []
        for axis in views[0].order:
            size, strides = views[0].dims[axis], tuple(view.strides[axis] for view in views)
            if size > 1 and axis != without:
                if loops and loops[-1].strides == tuple(size * step for step in strides):
                    size *= loops.pop().size
                loops.append(Loop(size, strides))
        single = Loop(1, tuple(view.dtype.size for view in views))
        return cls(tuple(view.address for view in views), tuple(loops or [single]))

    @property
    def size(self) -> int:
        return math.prod(each.size for each in self.loops)

    def part(self, level: int, indices: range) -> "Nest":
        loops = list(self.loops)
        strides = loops[level].strides
        loops[level] = Loop(len(indices), strides)
        moved = (a.plus(indices.start * s) for a, s in zip(self.addresses, strides, strict=True))
        return Nest(tuple(moved), tuple(loops))

    def sink(self, level: int, below: int = 0) -> "Nest":
        """Move a loop inwards, until only `below` others are inside it."""
        loops = list(self.loops)
        moved = loops.pop(level)
        loops.insert(len(loops) - below, moved)
        return self._replace(loops=tuple(loops))

    def shares(
        self, kernel: Kernel, threads: int, grains: Sequence[int], **arguments: object
    ) -> Shares:
        """A call for each thread. The innermost loops are cut only at multiples of `grains`."""
        if not self.size:
            return []
        grains = [*[1] * (len(self.loops) - len(grains)), *grains]
        counts = [ceil_div(each.size, g) for each, g in zip(self.loops, grains, strict=True)]
        level = blocking.axis_to_split(counts, threads)
        cuts = split(self.loops[level].size, threads, grains[level])
        return [[kernel(self.part(level, cut), arguments)] for cut in cuts]


def together(*jobs: Shares) -> list[Node]:
    """Jobs that do not depend on each other, without a barrier between them."""
    merged = itertools.zip_longest(*jobs, fillvalue=list[Call]())
    return parallel([list(itertools.chain(*shares)) for shares in merged])


@contextlib.contextmanager
def nested(
    args: Arguments, tensors: int, depth: int, inner: int
) -> Iterator[tuple[list[Pointer], list[list[Value]]]]:
    """Run all but the `inner` last loops of a `Nest`. Gives the tensors' places, and those loops as
    [size, stride of each tensor]."""
    places = [args.scope("addresses").pointer(index) for index in range(tensors)]
    words = args.integers("loops", depth * (tensors + 1))
    loops = [words[at : at + tensors + 1] for at in range(0, len(words), tensors + 1)]
    with contextlib.ExitStack() as stack:
        for size, *strides in loops[: depth - inner]:
            index = stack.enter_context(loop(size))
            places = [p.plus_bytes(index * step) for p, step in zip(places, strides, strict=True)]
        yield places, loops[depth - inner :]
