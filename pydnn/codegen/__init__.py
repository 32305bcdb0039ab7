"""Machine code for the host, made at run time. Nothing here knows what a gate is.

From the bottom up:

    locks       the one lock, and the order of all
    isa         a kernel's geometry, and the processor it is compiled for
    dsl         a tracing language: running Python emits LLVM IR
    compile     kernels: traced functions that are compiled on first use, and cached
    runtime     programs of kernel calls, and the threads that run them
    gemm        matrix products: the one tile, and packed weights
"""
