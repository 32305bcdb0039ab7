"""Passes over the same rows, as in a softmax or a norm, go through them a block at a time.

Each block then stays in the cache from pass to pass, and threads need not wait for each other. Nor
need they between the copies that put one tensor together.
"""

from collections.abc import Sequence

from pydnn.codegen.isa import Isa
from pydnn.core.sizes import Dim, example
from pydnn.graph.lower.buffers import Buffer, View
from pydnn.graph.lower.steps import Chain, Group, Nest, Role, Step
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
        group = chain or _parts_of_one_tensor(steps[at:])
        done.append(group or first)
        at += len(group.nests) if group else 1
    return done


def _parts_of_one_tensor(steps: Sequence[Step]) -> Group | None:
    """Together they may be worth more threads than each is, and they need only one barrier."""
    nests: list[Nest] = []
    for nest in steps:
        is_part = isinstance(nest, Nest) and nest.is_map and nest.writes == steps[0].writes
        if not isinstance(nest, Nest) or not is_part or nest.reads & nest.writes:
            break
        nests.append(nest)
    return Group(tuple(nests)) if len(nests) > 1 else None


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
    return Chain(tuple(_through_the_result(nests, axes, own)), tuple(axes), block, frozenset(own))


def _through_the_result(nests: list[Nest], axes: list[int], own: set[Buffer]) -> list[Nest]:
    """If the last pass only rescales what the one before it stores, that goes where the result
    will. The result's lines are then fetched while there is arithmetic to do."""
    last, axis = nests[-1], axes[-1]
    *loads, result = last.views
    passed = [view for view in loads if view.buffer in own and view.strides == result.strides]
    is_safe = (
        last.is_map
        and len(last.writes) == 1
        and all(buffer in own or buffer.constant is not None for buffer in last.reads)
    )
    if not (is_safe and passed and _rows(result, last, axis)):
        return nests
    old = passed[0]
    if old.buffer not in nests[-2].writes or old.buffer.dtype != result.buffer.dtype:
        return nests

    def moved(view: View) -> View:
        return View(*result[:2], view.strides) if view.buffer is old.buffer else view

    return [nest.with_views(moved) for nest in nests]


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
