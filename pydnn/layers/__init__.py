"""Cells with weights, the layers that run them, and the ways to bring a trained model."""

from pydnn.layers.cell import Cell
from pydnn.layers.layer import Layer
from pydnn.layers.rnn import Bidirectional, Rnn, Stack

__all__ = ["Bidirectional", "Cell", "Layer", "Rnn", "Stack"]
