"""pydnn as an ONNX backend. Needs the onnx package."""

from pydnn.onnx.backend import Backend

__all__ = ["Backend"]
