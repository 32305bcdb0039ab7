"""The front end for ONNX. Needs the onnx package.

`load` parses a model. `read` makes a graph of it, or of a part, for given types of inputs.
"""

from pydnn.graph.onnx import operators
from pydnn.graph.onnx.model import Body, Model, Operation, Port
from pydnn.graph.onnx.parser import load
from pydnn.graph.onnx.reader import Interrupted, Reading, parameter, read

__all__ = [
    "Body",
    "Interrupted",
    "Model",
    "Operation",
    "Port",
    "Reading",
    "load",
    "operators",
    "parameter",
    "read",
]
