"""Offline models as exports that take a chunk at a time."""

import re

import numpy as np
import pytest

import pydnn
from tests.support.breadth import seeds

pytestmark = pytest.mark.frameworks
support = pytest.importorskip("tests.support.onnx_models")
exports = pytest.importorskip("tests.support.exports")
causal = pytest.importorskip("tests.support.causal_models")
normal = support.normal


def assert_streams_right(model, feeds, target, chunk, folder):
    """Twice, since a flush begins anew."""
    shapes = {name: x.shape for name, x in feeds.items()} | {"x": (*feeds["x"].shape[:2], chunk)}
    session, want = support.InferenceSession(model), support.oracle(model).run(None, feeds)
    native = session.export(folder / "native", along={"x": 2}, shapes=shapes)
    report = session.export(folder, target=target, along={"x": 2}, shapes=shapes)
    if target != "wasm":
        assert "passed" in exports.run_check_program(report, target)
    header = native.files[0].read_text()

    def arrays(macro):
        found = re.findall(rf"_out_[a-z\d]+_{macro} {{(.*)}}", header)
        return {n: np.empty([*map(int, shape.split(","))], "f") for n, shape in enumerate(found)}

    calls = [*causal.chunks(feeds, {"x": 2}, range(0, feeds["x"].shape[2] + 1, chunk)), None]
    like = [arrays("SHAPE")] * (len(calls) - 1) + [arrays("FLUSH_SHAPE")]
    got, delays = (
        exports.run_export(report, target, calls * 2, like * 2),
        re.findall(r"_DELAY (\d+)", header),
    )
    padded = [np.pad(y, [(0, 0), (0, 0), (int(n), 0)]) for y, n in zip(want, delays, strict=True)]
    for parts in got[: len(calls)], got[len(calls) :]:
        support.assert_same([np.concatenate(y, 2) for y in zip(*parts, strict=True)], padded, 2e-4)
    return report, [*map(int, delays)]


def unet():
    """It looks ahead, halves and doubles its rate, and has a long history."""
    text = """(float[1, 4, T] x, float[4, 1] gain) => (float[1, 4, ?] y) {
        far = Conv <pads = [80, 0], dilations = [40]> (x, w)
        down = Conv <pads = [1, 2], strides = [2]> (far, wide)
        frames = Transpose <perm = [2, 0, 1]> (down)
        all = GRU <hidden_size = 4> (frames, W, R, B)
        rows = Squeeze (all, one)
        back = Transpose <perm = [1, 2, 0]> (rows)
        up = ConvTranspose <strides = [2], pads = [1, 1]> (back, wide)
        both = Add (up, far)
        y = Mul (both, gain)
    }"""
    support.reseed()
    filters = {"w": normal(4, 4, 3, scale=0.3), "wide": normal(4, 4, 4, scale=0.3)}
    return support.parsed(text, one=[1], **filters, **support.recurrent_weights("GRU", 4, 4))


@pytest.mark.parametrize("target", exports.RUNNABLE)
def test_each_target_equals_the_offline_model(target, tmp_path):
    feeds = {"x": normal(1, 4, 200), "gain": normal(4, 1)}
    _, delays = assert_streams_right(unet(), feeds, target, 4, tmp_path)
    assert (
        delays == [*support.InferenceSession(unet()).stream(along={"x": 2}).delay.values()] == [3]
    )


@pytest.mark.parametrize("seed", seeds(12))
def test_a_random_model(seed, tmp_path):
    drawn, target = causal.CausalModel(2000 + seed), ["native", "wasm"][seed % 2]
    assert_streams_right(drawn.model(), drawn.feeds(216), target, 36, tmp_path)


def test_a_chunk_is_one_stride_unless_it_is_given_and_weights_are_there_once(tmp_path):
    text = """(float[1, 64, T] x) => (float[1, 64, ?] y) {
        y = Conv <pads = [2, 9], strides = [3]> (x, w)
    }"""
    session = support.InferenceSession(support.parsed(text, w=(w := normal(64, 64, 12))))
    report = session.export(tmp_path, along={"x": -1})
    assert "model_in_x_SHAPE {1, 64, 3}" in report.files[0].read_text()
    assert w.nbytes < report.weights_bytes < 1.1 * w.nbytes
    exports.sh("cc", *exports.STRICT, "-fsyntax-only", report.files[2])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shapes": {"x": (1, 4, 3)}}, "multiple of the model's stride 2, got 3"),
        ({"shapes": {"x": (1, 4, 0)}}, "length of a chunk"),
        ({"shapes": {"x": (1, 4, "T")}, "sizes": {"T": range(2, 9)}}, "length of a chunk"),
        ({"values": {"x": 0}}, "'x' runs along time"),
        ({"along": {"x": 3}}, "no axis 3 among 3"),
        ({"along": {"X": 2}}, "did you mean 'x'"),
    ],
)
def test_wrong_options_write_nothing(options, cause, tmp_path):
    with pytest.raises(pydnn.InvalidArguments, match=cause):
        support.InferenceSession(unet()).export(tmp_path / "out", **{"along": {"x": 2}} | options)
    assert not (tmp_path / "out").exists()
