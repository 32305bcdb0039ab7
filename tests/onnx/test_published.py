"""Published models on real speech. Silero's wheel is downloaded on first use."""

import importlib
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.io import wavfile

from tests.conftest import ROOT

pytestmark = pytest.mark.frameworks
support = pytest.importorskip("tests.support.onnx_models")


@pytest.fixture
def published(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs" / "examples")
    module = importlib.import_module("tests.support.published")
    if not module.SOUNDS.is_dir():
        pytest.skip("the recordings are absent: install alsa-utils")
    return module


def assert_streams_natively(published, name, folder):
    assert published.disagreement(name, folder) < 1e-4
    model = published.STREAMING[name]
    feeds = model.frames(1)[0] | {x: np.zeros(shape, "f") for x, shape in model.states.values()}
    assert not support.numpy_steps(support.InferenceSession(published.path_of(name, folder)), feeds)


def test_silero_agrees_over_1000_frames(published):
    assert_streams_natively(published, "silero", Path())


@pytest.mark.parametrize("name", ["dtln_1", "dtln_2", "gtcrn"])
def test_a_denoiser_agrees_over_1000_frames(published, denoisers, name):
    assert_streams_natively(published, name, denoisers)


def test_the_example_removes_noise(published, denoisers, tmp_path, monkeypatch, capsys):
    voice, noisy = (published.speech(64_100, noise) for noise in (0, 2))
    paths = [denoisers / "gtcrn.onnx", tmp_path / "noisy.wav", tmp_path / "clean.wav"]
    wavfile.write(paths[1], 16_000, np.int16(np.stack([noisy, noisy], 1) * 32767))
    monkeypatch.setattr(sys, "argv", ["denoise.py", *map(str, paths)])
    importlib.import_module("denoise").main()
    assert re.fullmatch(r"4\.0 s of sound in .*: \d+ times real time\n", capsys.readouterr().out)
    clean = wavfile.read(paths[2])[1] / 32767
    assert np.square(clean - voice).sum() < np.square(noisy - voice).sum() / 4


def heard_in_both_precisions(path, frames, initial=None):
    """The first output over a stream, in 8 bits and in f32."""
    sessions = (support.InferenceSession(path, fpmath=each) for each in ("int8", None))
    streams = [session.stream("auto", initial) for session in sessions]
    return [np.array([stream.run(None, frame)[0] for frame in frames]) for stream in streams]


def test_silero_decides_alike_in_8_bits(published):
    path, frames = published.path_of("silero", Path()), published.STREAMING["silero"].frames(1000)
    got, want = heard_in_both_precisions(path, frames, {"state": np.zeros((2, 1, 128), "f")})
    assert 0.2 < (want > 0.5).mean() < 0.8 and not np.array_equal(got, want)
    assert ((got > 0.5) == (want > 0.5)).mean() >= 0.995


@pytest.mark.parametrize(
    ("name", "like"),
    [
        *((name, name) for name in ("dtln_1", "dtln_2", "gtcrn")),
        *((name, "gtcrn") for name in ("ulunas", "fspen", "bsrnn")),
        ("fastenhancer_b", "dtln_2"),
    ],
)
def test_a_denoiser_stays_within_30_db_in_8_bits(published, denoisers, name, like):
    path = published.path_of(name, denoisers)
    signal, *states = support.InferenceSession(path).get_inputs()
    shapes = {x.name: [n if isinstance(n, int) else 1 for n in x.shape] for x in (signal, *states)}
    model = published.STREAMING[like]._replace(hop=128 if "dtln" in name else 256)
    frames = [
        {signal.name: x.reshape(shapes[signal.name])}
        for frame in model.frames(1000)
        for x in frame.values()
    ]
    initial = {x.name: np.zeros(shapes[x.name], "f") for x in states}
    got, want = heard_in_both_precisions(path, frames, initial)
    print(name, 20 * np.log10(np.linalg.norm(got - want) / np.linalg.norm(want) + 1e-20))
    assert np.linalg.norm(got - want) < 10 ** (-30 / 20) * np.linalg.norm(want)
