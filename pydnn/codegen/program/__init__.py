"""Programs of kernel calls: what a builder makes, and the `Image` that holds the result as data.

commands        calls, loops, branches, cursors, parallel tasks, steps in NumPy
tensors         strided tensors
constants       weights and tables, one copy of each
planning        a call's machine, arguments and scratch
encoding        commands as words
image           a plan as a value
"""

from pydnn.codegen.program.commands import (
    Aim,
    Branch,
    Command,
    NumpyStep,
    Parallel,
    Repeat,
    While,
    at_step_zero,
    parallel,
    side_by_side,
)
from pydnn.codegen.program.constants import Constant, shared
from pydnn.codegen.program.image import Image, image_of
from pydnn.codegen.program.planning import BRIEF_CYCLES, Planning, Timing, useful_threads
from pydnn.codegen.program.tensors import Tensor, copy_elements, row_pitch

__all__ = [
    "BRIEF_CYCLES",
    "Aim",
    "Branch",
    "Command",
    "Constant",
    "Image",
    "NumpyStep",
    "Parallel",
    "Planning",
    "Repeat",
    "Tensor",
    "Timing",
    "While",
    "at_step_zero",
    "copy_elements",
    "image_of",
    "parallel",
    "row_pitch",
    "shared",
    "side_by_side",
    "useful_threads",
]
