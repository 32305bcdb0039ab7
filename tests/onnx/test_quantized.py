"""Files that come in 8 bits, as ONNX Runtime's quantizers write them."""

import logging

import numpy as np
import pytest

pytestmark = pytest.mark.frameworks
support = pytest.importorskip("tests.support.onnx_models")
quantization = pytest.importorskip("onnxruntime.quantization")
normal, parsed, Type = support.normal, support.parsed, quantization.QuantType


def network():
    text = """(float[1, 48, T] x) => (float[?, 96] y) {
        filtered = Conv <pads = [2, 0]> (x, filter, bias)
        bent = LeakyRelu (filtered)
        pooled = AveragePool <kernel_shape = [2]> (bent)
        rows = Squeeze (pooled, zero)
        frames = Transpose (rows)
        dense = Gemm <transB = 1> (frames, first, bias)
        gate = Sigmoid (dense)
        gated = Mul (gate, frames)
        sum = Add (gated, dense)
        both = Concat <axis = 1> (sum, frames)
        y = MatMul (both, second)
    }"""
    shapes = {"filter": (96, 48, 3), "bias": (96,), "first": (96, 96), "second": (192, 96)}
    return parsed(text, zero=[0], **{k: normal(*n, scale=0.1) for k, n in shapes.items()})


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = iter([{"x": normal(1, 48, 30)} for _ in range(4)])

    def get_next(self):
        return next(self.feeds, None)


def weights_bytes(session, feeds):
    return sum(step.weights_bytes for step in session.profile(feeds))


def assert_close_in_few_bytes(path, original, feeds):
    """ONNX Runtime's sums saturate without VNNI, unless its weights keep to 7 bits."""
    session = support.InferenceSession(path)
    for got, want in zip(
        *(x.run(None, feeds) for x in (session, support.oracle(path))), strict=True
    ):
        assert np.linalg.norm(got - want) < 0.02 * np.linalg.norm(want)
    assert support.numpy_steps(session, feeds) == []
    floats = weights_bytes(support.InferenceSession(original), feeds)
    assert weights_bytes(session, feeds) < 0.3 * floats


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("format", "activations", "weights"),
    [
        ("QDQ", Type.QInt8, Type.QInt8),
        ("QDQ", Type.QUInt8, Type.QUInt8),
        ("QDQ", Type.QUInt16, Type.QInt8),
        ("QOperator", Type.QUInt8, Type.QInt8),
        ("QOperator", Type.QUInt8, Type.QUInt8),
    ],
)
def test_static_quantization(format, activations, weights, per_channel, tmp_path, caplog):
    caplog.set_level(logging.ERROR)
    options = {"activation_type": activations, "weight_type": weights, "per_channel": per_channel}
    quantization.quantize_static(
        network(),
        path := tmp_path / "small.onnx",
        Calibration(),
        quantization.QuantFormat[format],
        reduce_range=True,
        extra_options={"UseQDQContribOps": activations is Type.QUInt16},
        **options,
    )
    support.reseed()
    assert_close_in_few_bytes(path, network(), {"x": normal(1, 48, 25)})


@pytest.mark.parametrize("weights", [Type.QInt8, Type.QUInt8])
def test_dynamic_quantization(weights, tmp_path):
    text = """(float[T, N, 64] x) => (float[?, ?, ?, 80] y) {
        all = LSTM <hidden_size = 128, direction = "bidirectional"> (x, W, R, B)
        y = MatMul (all, dense)
    }"""
    stored = {k: w / 5 for k, w in support.recurrent_weights("LSTM", 64, 128, 2).items()}
    stored["dense"] = normal(128, 80)
    options = {"weight_type": weights, "reduce_range": True, "per_channel": True}
    quantization.quantize_dynamic(
        parsed(text, **stored), path := tmp_path / "small.onnx", **options
    )
    assert_close_in_few_bytes(path, parsed(text, **stored), {"x": normal(9, 3, 64)})


@pytest.mark.parametrize("dtype", ["u1", "i1"])
@pytest.mark.parametrize(
    "line",
    [
        "QLinearAdd (a, s, z, b, t, low, u, z)",
        "QLinearMul (a, s, z, row, t, z, u)",
        "QLinearSigmoid (a, s, z, unit, z)",
        "QLinearLeakyRelu <alpha = 0.3> (a, s, z, t, z)",
        "QLinearSoftmax <opset = 13, axis = -1> (a, s, z, unit, low)",
        "QLinearConcat <axis = -2> (u, z, a, s, z, b, t, low)",
        "QLinearAveragePool <kernel_shape = [2], pads = [1, 0]> (a, s, z, t, z)",
        "QLinearAveragePool <kernel_shape = [2], channels_last = 1> (a, s, z, t, z)",
        "QLinearGlobalAveragePool <channels_last = 0> (a, s, z, t, z)",
        "QLinearWhere (mask, a, s, z, b, t, z, u, z)",
        "QGemm <alpha = 0.5, transB = 1> (matrix, s, z, matrix, t, z, bias, wide, z)",
        "QGemm <transA = 1> (matrix, s, z, matrix, t, z)",
    ],
)
def test_an_operator_on_codes(line, dtype):
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    shapes = {"a": (2, 5, 9), "b": (2, 5, 9), "row": (9,), "matrix": (6, 6)}
    feeds = {k: rng.integers(limits.min, limits.max, n, dtype) for k, n in shapes.items()}
    scales = {"s": 0.02, "t": 0.031, "u": 0.05, "unit": 1 / 256, "wide": 0.2}
    stored = {name: np.float32(scale) for name, scale in scales.items()}
    stored |= {"z": np.array(limits.min + 100, dtype), "low": np.array(limits.min, dtype)}
    stored |= {"bias": np.arange(6, dtype="i4") * 900, "mask": rng.random((2, 5, 9)) > 0.5}
    kind, is_real = limits.dtype.name, line.startswith("QGemm <transA")
    inputs = ", ".join(f"{kind}[] {name}" for name in feeds)
    text = f"({inputs}) => ({'float' if is_real else kind}[] y) {{ y = com.microsoft.{line} }}"
    model = parsed(text, **stored)
    (got,), (want,) = (
        load(model).run(None, feeds) for load in (support.InferenceSession, support.oracle)
    )
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    assert abs(np.float32(got) - want).max() <= (1e-4 if is_real else 1)
    assert is_real or (got == want).mean() > 0.9
