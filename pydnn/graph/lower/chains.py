"""Passes over the same rows, as in a softmax or a norm, go through them a block at a time.

Each block then stays in the cache from pass to pass, and threads need not wait for each other.
"""

from collections.abc import Sequence

from pydnn.codegen.isa import Isa
from pydnn.core.sizes import Dim, example
from pydnn.graph.lower.buffers import View
from pydnn.graph.lower.steps import Chain, Nest, Role, Step
from pydnn.graph.lower.tiling import WIDEST, tiling

_BLOCK_ELEMENTS = 2048  # a few such blocks fit the first cache of any core


def chained(steps: Sequence[Step], isa: Isa, threads: int) -> list[Step]:
    done: list[Step] = []
    at = 0
    while at < len(steps):
        first = steps[at]
        axes = first.axes(Role.FREE) if isinstance(first, Nest) and first.epilogue else []
        chains = filter(None, (_longest(steps, at, axis, isa, threads) for axis in axes))
        chain = max(chains, key=lambda each: (len(each.nests), example(each.rows)), default=None)
        done.append(chain or first)
        at += len(chain.nests) if chain else 1
    return done


def _longest(steps: Sequence[Step], at: int, axis: int, isa: Isa, threads: int) -> Chain | None:
    nests, axes = list[Nest](), list[int]()
    for nest in steps[at:]:
        if not isinstance(nest, Nest) or not _can_step(nest, isa):
            break
        free = nest.axes(Role.FREE) if nests else [axis]
        row = next((a for a in free if not nests or _follows(nest, a, nests, axes)), None)
        if row is None:
            break
        nests.append(nest)
        axes.append(row)
    if len(nests) < 2:
        return None
    rows, pairs = nests[0].sizes[axis], [*zip(nests, axes, strict=True)]
    grain = WIDEST * isa.lanes if any(tiling(n, isa).lane_axis == a for n, a in pairs) else 1
    width = max(example(n.size(b for b in range(len(n.sizes)) if b != a)) for n, a in pairs)
    block = max(1, _BLOCK_ELEMENTS // max(1, width * grain)) * grain
    if example(rows) < 2 * threads * block:
        return None
    later = {buffer for step in steps[at + len(nests) :] for buffer in step.reads}
    own = {b for nest in nests for b in nest.writes if b.is_temporary and b not in later}
    return Chain(tuple(nests), tuple(axes), block, frozenset(own))


def _can_step(nest: Nest, isa: Isa) -> bool:
    is_plain = all(
        each.op != "within" and len(each.operands) <= (each.op == "store")
        for each in nest.statements
        if each.view
    )
    return is_plain and set(nest.roles) <= {Role.FREE, Role.REDUCED} and tiling(nest, isa).rows == 1


def _follows(nest: Nest, axis: int, nests: Sequence[Nest], axes: Sequence[int]) -> bool:
    """Whether it reads what those write, and for each row only what they write for that row."""
    if nest.sizes[axis] != nests[0].sizes[axes[0]]:
        return False
    pairs = [
        (_rows(each.view, earlier, row), _rows(view, nest, axis))
        for earlier, row in zip(nests, axes, strict=True)
        for each in earlier.statements
        if each.view and each.op == "store" and each.view.buffer in nest.reads
        for view in nest.views
        if view.buffer is each.view.buffer
    ]
    return bool(pairs) and all(written and written == read for written, read in pairs)


def _rows(view: View, nest: Nest, axis: int) -> tuple[Dim, Dim, frozenset[tuple[Dim, Dim]]] | None:
    """Where the rows begin, their pitch, and the loops through one."""
    loops = enumerate(zip(nest.sizes, view.strides, strict=True))
    within = frozenset((size, stride) for a, (size, stride) in loops if a != axis and stride != 0)
    return (view.offset, view.strides[axis], within) if view.strides[axis] != 0 else None
