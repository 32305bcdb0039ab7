"""Lyra's WaveGRU vocoder: two primitives, and the generator that is made of their kernels.

problems        what each of the three computes, and its tensors
matrix          a sparse matrix, whatever form it came in
ref             all three in NumPy
packing         the order in which kernels read a sparse matrix
kernels, jit    the generated code, and the two primitives' programs
    schedule        the generator's program
pd, generator   what users call
"""

from pydnn.wavegru.generator import WaveGru
from pydnn.wavegru.pd import gru_gates_pd, sparse_matvec_pd

__all__ = ["WaveGru", "gru_gates_pd", "sparse_matvec_pd"]
