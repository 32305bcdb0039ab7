"""From a traced function to machine code, which is kept in memory and on disk."""

from pydnn.codegen.compile.kernels import Call, Kernel, kernel, routine

__all__ = ["Call", "Kernel", "kernel", "routine"]
