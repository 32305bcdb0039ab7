"""The examples that run published weights, which they download on first use."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.frameworks


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "docs" / "examples")
    return importlib.import_module


@pytest.fixture
def silero(example):
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    return example("silero_stream")


def test_g2p_prints_known_pronunciations(example, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["g2p.py", "Cat", "network", "activationist"])
    example("g2p").main()
    assert capsys.readouterr().out.splitlines() == [
        "Cat           K AE1 T",
        "network       N EH1 T W ER2 K",
        "activationist AE2 K T IH0 V EY1 SH AH0 N IH0 S T",  # as in g2p-en's own description
    ]


def test_g2p_in_a_batch_equals_pytorch_word_by_word(example):
    torch = pytest.importorskip("torch")
    g2p = example("g2p")
    pronouncer = g2p.Pronouncer()
    weights = {name: torch.tensor(array) for name, array in pronouncer.weights.items()}
    encoder, decoder = torch.nn.GRU(256, 256), torch.nn.GRU(256, 256)
    for part, gru in (("enc", encoder), ("dec", decoder)):
        gru.load_state_dict({key: weights[f"{part}_{name}"] for key, name in g2p.KEYS.items()})

    def pronounce(word):
        _, h = encoder(weights["enc_emb"][[g2p.LETTERS.index(c) for c in (*word, "</s>")]])
        tokens = [g2p.START]
        while tokens[-1] != g2p.END and len(tokens) < 40:
            y, h = decoder(weights["dec_emb"][tokens[-1:]], h)
            tokens.append(int((weights["fc_w"] @ y[0] + weights["fc_b"]).argmax()))
        return [g2p.PHONEMES[token] for token in tokens[1:-1]]

    words = ["a", "through", "recurrent", "zyzzyva", "internationalization", "kernel", "ox"]
    assert pronouncer(words) == list(map(pronounce, words))


def test_silero_streamed_equals_onnx_runtime(silero):
    streamed, expected = silero.detect(silero.synthetic_vowels())
    np.testing.assert_allclose(streamed, expected, rtol=0, atol=1e-5)
    noise, vowels, _ = np.array_split(streamed, 3)
    assert noise.max() < 0.5 < np.median(vowels)


def test_silero_reads_a_recording_and_refuses_another_rate(silero, tmp_path, monkeypatch, capsys):
    path, samples = tmp_path / "vowels.wav", (silero.synthetic_vowels() * 32767).astype(np.int16)
    monkeypatch.setattr(sys, "argv", ["silero_stream.py", str(path)])
    silero.wavfile.write(path, 16_000, samples)
    silero.main()
    assert capsys.readouterr().out.startswith("speech from 1.")
    silero.wavfile.write(path, 8_000, samples)
    with pytest.raises(SystemExit, match=r"at 16000 Hz, got .* at 8000 Hz"):
        silero.main()


def test_a_wheel_with_another_hash_is_not_kept(example, tmp_path, monkeypatch):
    published = example("published")
    monkeypatch.setenv("PYDNN_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(published.WHEELS, "g2p-en==2.1.0", "0" * 64)
    with pytest.raises(SystemExit, match="SHA-256 differs"):
        published.fetch("g2p-en==2.1.0", "g2p_en/checkpoint20.npz")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
