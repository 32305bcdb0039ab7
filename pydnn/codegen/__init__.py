"""Machine code for the host, made at run time. Nothing here knows what a gate is.

From the bottom up:

    isa                     a kernel's geometry, and the processor it is compiled for
    ir, values, control     a tracing DSL: running Python emits LLVM IR
    compiler, cache         IR to object code, and object code on disk
    kernel                  a traced function with named arguments, compiled on first use
    program, team           a tree of kernel calls, and the threads that walk it
    executor                runs a primitive's program on checked tensors
    formats, functions      narrow types to and from f32; exp, logistic and tanh
    precision, tile         the one GEMM tile
    packing, matmul, peak   kernels that any primitive can use
"""
