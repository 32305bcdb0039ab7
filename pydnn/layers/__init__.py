"""Cells with weights, the layers that run them, and the ways to bring a trained model."""

from pydnn.layers.cell import Cell
from pydnn.layers.importers.keras_import import from_keras
from pydnn.layers.importers.onnx_import import from_onnx
from pydnn.layers.importers.torch_import import from_torch
from pydnn.layers.importers.weights import read_weights
from pydnn.layers.layer import Layer
from pydnn.layers.rnn import Bidirectional, Rnn, Stack
from pydnn.layers.saved import load, save

__all__ = [
    "Bidirectional",
    "Cell",
    "Layer",
    "Rnn",
    "Stack",
    "from_keras",
    "from_onnx",
    "from_torch",
    "load",
    "read_weights",
    "save",
]
