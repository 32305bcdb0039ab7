"""Whole ONNX models, with the interface of onnxruntime or of an ONNX backend. Needs onnx."""

from typing import TYPE_CHECKING

from pydnn.core.lazy import imported_on_use
from pydnn.core.version import VERSION
from pydnn.onnx.binding import IOBinding
from pydnn.onnx.draws import set_seed
from pydnn.onnx.lacking import refuse
from pydnn.onnx.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    ModelMetadata,
    NodeArg,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_device,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from pydnn.onnx.session import InferenceSession
from pydnn.onnx.streams.stream import Stream
from pydnn.onnx.values import OrtValue

if TYPE_CHECKING:
    from pydnn.onnx.backend import Backend
else:
    _imported = imported_on_use(globals(), {"Backend": "pydnn.onnx.backend"})

    def __getattr__(name: str) -> object:
        return _imported(name) if name in __all__ else refuse("onnxruntime", name)


__version__ = VERSION

__all__ = [
    "Backend",
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "Stream",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]
