"""The example server, with Silero VAD and callers that behave in different ways."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.conftest import ROOT

pytestmark = pytest.mark.frameworks
support = pytest.importorskip("tests.support.onnx_models")
published = pytest.importorskip("tests.support.published")

FRAMES = 60


@pytest.fixture
def port():
    script, model = ROOT / "docs" / "examples" / "server.py", published.path_of("silero", Path())
    command = [sys.executable, script, model, "--hop=512", "--window=576"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield int(server.stdout.readline().split()[-1])
        finally:
            server.kill()


def test_each_caller_gets_what_it_would_alone(port):
    speech = np.float32(published.speech(512 * (FRAMES + 20)))
    recordings = [speech[500 * n :][: 512 * FRAMES] for n in range(20)]

    def call(index):
        data, piece = recordings[index].tobytes(), [1 << 20, 2048, 999][index % 3]
        with socket.create_connection(("127.0.0.1", port), timeout=60) as rude:
            rude.sendall(data[:5001])
        with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
            for start in range(0, len(data), piece):
                connection.sendall(data[start : start + piece])
            connection.shutdown(socket.SHUT_WR)
            return np.frombuffer(connection.makefile("rb").read(), "f")

    with ThreadPoolExecutor(20) as pool:
        answers = [*pool.map(call, range(20))]
    model, oracle = (
        published.STREAMING["silero"],
        support.oracle(published.path_of("silero", Path())),
    )
    for got, recording in zip(answers, recordings, strict=True):
        step, audio = model.stream(oracle), np.pad(recording, (64, 0))
        want = [step(model.inputs(audio[512 * t :][:576]))[0].item() for t in range(FRAMES)]
        np.testing.assert_allclose(got, want, atol=1e-4)
