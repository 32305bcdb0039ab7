"""Programs of kernel calls, and the threads that run them."""

from pydnn.codegen.runtime.executor import JitImplementation, NativeExecutor
from pydnn.codegen.runtime.openmp import OpenMp
from pydnn.codegen.runtime.planning import Planning, Tensor, byte_strides, row_pitch
from pydnn.codegen.runtime.program import Node, Parallel, Program, Repeat, parallel, side_by_side

__all__ = [
    "JitImplementation",
    "NativeExecutor",
    "Node",
    "OpenMp",
    "Parallel",
    "Planning",
    "Program",
    "Repeat",
    "Tensor",
    "byte_strides",
    "parallel",
    "row_pitch",
    "side_by_side",
]
