"""Small ONNX models, and ONNX Runtime as their oracle. Importing this needs both packages."""

import os
import types

import numpy as np
import onnx
from onnx import numpy_helper

from pydnn.onnx import Backend, InferenceSession

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

_RNG = np.random.default_rng(0)


def reseed():
    _RNG.bit_generator.state = np.random.default_rng(0).bit_generator.state


def normal(*shape, scale=1.0):
    return np.asarray(_RNG.normal(0, scale, shape), np.float32)


def recurrent_weights(op, channels, units, directions=1):
    rows = {"RNN": 1, "GRU": 3, "LSTM": 4}[op] * units
    shapes = {"W": (rows, channels), "R": (rows, units), "B": (2 * rows,)}
    return {name: normal(directions, *shape, scale=0.5) for name, shape in shapes.items()}


def parsed(text, opset=17, functions="", **initializers):
    """From a graph in ONNX's text syntax, without its name."""
    imports = f'["": {opset}, "com.microsoft": 1, "local": 1]'
    model = onnx.parser.parse_model(
        f"<ir_version: 10, opset_import: {imports}> g {text}{functions}"
    )
    for name, value in initializers.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def oracle(source):
    """It runs the graph as it is written."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    is_proto = isinstance(source, onnx.ModelProto)
    return onnxruntime.InferenceSession(source.SerializeToString() if is_proto else source, options)


def backend(model):
    """`Backend`, with a session's `run`."""
    prepared = Backend.prepare(model)
    return types.SimpleNamespace(run=lambda _, feeds: prepared.run(feeds))


def assert_same(got, want, tolerance=2e-5):
    """The tolerance is relative to an output's largest finite magnitude, if that is above 1."""
    assert [(y.shape, y.dtype) for y in got] == [(y.shape, y.dtype) for y in want]
    for ours, theirs in zip(got, want, strict=True):
        if theirs.dtype.kind == "f":
            scale = float(abs(theirs[np.isfinite(theirs)]).max(initial=1))
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(ours, theirs)


def assert_agrees(source, *calls, load=InferenceSession, tolerance=2e-5):
    """One model answers all the calls as ONNX Runtime does. Gives that model."""
    reference, model = oracle(source), load(source)
    for feeds in calls:
        assert_same(model.run(None, feeds), reference.run(None, feeds), tolerance)
    return model


def numpy_steps(model, feeds):
    return [step.description for step in model.profile(feeds) if not step.is_native]


_errors = onnxruntime.capi.onnxruntime_pybind11_state
REFUSALS = _errors.Fail, _errors.InvalidArgument, _errors.RuntimeException
