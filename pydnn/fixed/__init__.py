"""NNoM's fixed-point recurrent cells, bit for bit, and the way to them from a float layer.

formats, tables     fraction bits with their preconditions; the activations' tables
problem             checked weights, and a run of them over a batch
ref, jit            that run in NumPy, and as a generated kernel
header              the weights as NNoM stores them, in C
cell, quantizer     what users call
"""

from pydnn.fixed.cell import Cell
from pydnn.fixed.formats import Formats
from pydnn.fixed.quantizer import QuantizationWarning, quantize

__all__ = ["Cell", "Formats", "QuantizationWarning", "quantize"]
