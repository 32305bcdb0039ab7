"""Sequences of tensors. Where data decides their length or an index, they run outside graphs."""

import pydnn.graph as G
from pydnn.core.sizes import equal
from pydnn.frontends.onnx.known import DependsOnData, dim
from pydnn.frontends.onnx.operators.shapes import sizes_of
from pydnn.frontends.onnx.reader import Stacks
from pydnn.frontends.onnx.table import axis_of, expect, operator, without
from pydnn.frontends.onnx.tensors import widened
from pydnn.graph import Node
from pydnn.graph.operators.views import moved

_MOST_PARTS = 256


@operator("SequenceEmpty", is_typed=True)
def sequence_empty(*, dtype: int = 0) -> Stacks:
    return Stacks(())


@operator("SequenceConstruct", is_typed=True)
def sequence_construct(*parts: Node) -> Stacks:
    return Stacks(tuple(G.cast(G.stack([widened(x)], 0), x.dtype) for x in parts))


@operator("SequenceInsert", is_typed=True)
def sequence_insert(sequence: Stacks, x: Node, position: Node | None = None) -> Stacks:
    if position is not None:
        raise DependsOnData
    return Stacks(sequence.nodes + sequence_construct(x).nodes, sequence.earlier)


@operator("SequenceLength", is_typed=True)
def sequence_length(sequence: Stacks) -> Node:
    return G.size_value(sum(x.shape[0] for x in sequence.whole))


@operator("SequenceAt", is_typed=True)
def sequence_at(sequence: Stacks, position: Node) -> Node:
    index, length = dim(position), dim(sequence_length(sequence))
    expect(-length <= index < length, "an index is out of range")
    index = index + length if index < 0 else index
    for x in sequence.nodes:
        if index < x.shape[0]:
            break
        index -= x.shape[0]
    return G.cast(without(G.narrow(widened(x), 0, index, 1), [0]), x.dtype)


@operator("SplitToSequence", is_typed=True)
def split_to_sequence(x: Node, split: Node | None = None, *, axis: int, keepdims: int) -> Stacks:
    size, wide = x.shape[axis := axis_of(x, axis)], widened(x)
    if split is None:
        wide = (
            G.reshape(wide, (*x.shape[: axis + 1], 1, *x.shape[axis + 1 :])) if keepdims else wide
        )
        return Stacks((G.cast(moved(wide, axis, 0), x.dtype),))
    sizes = sizes_of(split)
    if split.ndim == 0:
        expect((each := sizes[0]) > 0, "cannot split into parts of 0")
        if size > each * _MOST_PARTS:
            raise DependsOnData
        sizes = [min(each, size - index * each) for index in range(int(-(-size // each)))]
    expect(equal(sum(sizes), size), f"cannot split {size} into {sizes}")
    return sequence_construct(*(G.cast(y, x.dtype) for y in G.split(wide, sizes, axis)))


@operator("ConcatFromSequence", is_typed=True)
def concat_from_sequence(sequence: Stacks, *, axis: int, new_axis: int) -> Node:
    expect(sequence.whole, "the sequence is empty")
    axis = axis_of(sequence.nodes[0].ndim - (not new_axis), axis)

    def joined(x: Node) -> Node:
        n = x.shape
        return x if new_axis else G.reshape(x, (*n[:axis], n[axis] * n[axis + 1], *n[axis + 2 :]))

    parts = [joined(moved(widened(x), 0, axis)) for x in sequence.nodes]
    return G.cast(G.concat(parts, axis), sequence.nodes[0].dtype)
