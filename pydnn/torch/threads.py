"""Running on PyTorch's threads: as many as `torch.set_num_threads` allows, and the same ones."""

import ctypes
from collections.abc import Callable
from typing import TypeVar

import torch

from pydnn.codegen.runtime.openmp import OpenMp, lender
from pydnn.codegen.runtime.threads import offered

Result = TypeVar("Result")

try:
    OPENMP: OpenMp | None = OpenMp(ctypes.CDLL(torch._C.__file__))
except AttributeError:  # a build with threads of another kind
    OPENMP = None


def on_torch_threads(function: Callable[..., Result], *args: object) -> Result:
    """`function(*args)`. A context manager would cost a single step a tenth of its time."""
    count, runtime = offered.set(torch.get_num_threads()), lender.set(OPENMP)
    try:
        return function(*args)
    finally:
        offered.reset(count)
        lender.reset(runtime)
