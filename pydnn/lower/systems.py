"""The kernel that solves small systems of equations: Gauss's elimination, with pivoting."""

from collections.abc import Sequence

import numpy as np

from pydnn.codegen.compile import kernel
from pydnn.codegen.dsl import Arguments, Pointer, Value, Variable, fma, loop, select, when
from pydnn.codegen.machine import Isa
from pydnn.codegen.program import Command, Tensor, copy_elements, parallel, useful_threads
from pydnn.core.arithmetic import divide
from pydnn.core.sizes import example
from pydnn.graph.node import Node, volume
from pydnn.graph.operators.elementwise import element_of
from pydnn.graph.operators.systems import SINGULAR
from pydnn.lower.nests.context import Context


def solve_commands(
    node: Node, inputs: Sequence[Tensor], outputs: Sequence[Tensor], context: Context, _: object
) -> list[Command]:
    """Both sides are copied into one matrix, whose right part ends as the solution."""
    planning, isa, (a, b), (x,) = context.planning, context.isa, inputs, outputs
    *batch, size, columns = node.shape
    work = planning.scratch_tensor((*batch, size, width := size + columns), node.dtype)
    right = work._replace(address=work.address.plus(size * node.dtype.itemsize), dims=b.dims)
    count, pitch, order = volume(batch), size * width * node.dtype.itemsize, range(node.ndim)
    threads = useful_threads(example(count * size * size * (10 + width // 4)), planning.threads)
    code, failure = _eliminate(isa, node.dtype.name), planning.failure(SINGULAR)
    tasks = [
        [code(first=work.address.plus(at * pitch), shape=(stop - at, size, width), failure=failure)]
        for at, stop in divide(count, threads)
    ]
    return [
        copy_elements(isa.portable, a, work._replace(dims=a.dims), order),
        copy_elements(isa.portable, b, right, order),
        *parallel(tasks),
        copy_elements(isa.portable, right, x, order),
    ]


@kernel
def _eliminate(args: Arguments, isa: Isa, dtype: str) -> None:
    first = args.pointer("first", element_of(np.dtype(dtype)))
    count, size, width = args.integers("shape", 3)
    with loop(count, is_outer=True) as index:
        matrix = first + index * size * width
        with loop(size, is_outer=True) as k:
            row, best = matrix + k * width, Variable(k)
            with loop(k + 1, size) as i:
                is_larger = abs(matrix[i * width + k]) > abs(matrix[best.value * width + k])
                best.value = select(is_larger, i, best.value)
            with when(best.value > k), loop(k, width) as j:
                other = matrix + best.value * width
                row[j], other[j] = other[j], row[j]
            with when(row[k].equals(0)):
                args.fail(args.integer("failure"))
            with loop(k + 1, size) as i:
                below = matrix + i * width
                _subtract(below, row, below[k] / row[k], k + 1, width)
        with loop(size, is_outer=True) as done:
            row = matrix + (k := size - 1 - done) * width
            with loop(size, width) as j:
                row[j] /= row[k]
            with loop(k) as i:
                _subtract(matrix + i * width, row, matrix[i * width + k], size, width)


def _subtract(row: Pointer, other: Pointer, factor: Value, start: Value, stop: Value) -> None:
    """One at a time, since a vector would wait for the stores that it overlaps."""
    with loop(start, stop) as j:
        row[j] = fma(other[j], -factor, row[j])
