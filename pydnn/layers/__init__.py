"""Cells with weights, the layers that run them, and the ways to bring a trained model."""

from pydnn.layers.cell import Cell
from pydnn.layers.keras_import import from_keras
from pydnn.layers.layer import Layer
from pydnn.layers.onnx_import import from_onnx
from pydnn.layers.rnn import Bidirectional, Rnn, Stack
from pydnn.layers.saved import load, save
from pydnn.layers.torch_import import from_torch
from pydnn.layers.weights import read_weights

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
