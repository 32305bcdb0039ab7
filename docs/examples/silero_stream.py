"""Stream the LSTM of Silero's voice detector (MIT) frame by frame, and check it with ONNX Runtime.

    python docs/examples/silero_stream.py [RECORDING.wav]

pydnn runs the LSTM, one 32 ms frame a call, and keeps its state. ONNX Runtime runs the convolutions
before it and, as the check, the whole model on the whole recording. A recording is 16-bit mono at
16 kHz; without one, synthetic vowels are used. Needs `pip install onnx onnxruntime`.
"""

import argparse
import os

import numpy as np
import onnx
from numpy.typing import NDArray
from published import fetch
from scipy import signal, special
from scipy.io import wavfile

import pydnn.layers

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when ONNX Runtime is imported
import onnxruntime

Floats = NDArray[np.float32]

RATE, FRAME, CONTEXT, UNITS = 16_000, 512, 64, 128


def synthetic_vowels() -> Floats:
    """A second of faint noise, one of four syllables, and another of noise."""
    time = np.arange(RATE // 4) / RATE
    syllables = []
    for formants in ((730, 1090, 2440), (270, 2290, 3010), (570, 840, 2410), (530, 1840, 2480)):
        sound = signal.sawtooth(2 * np.pi * np.cumsum(150 - 160 * time) / RATE)
        for formant in formants:
            pole = np.exp((2j * np.pi * formant - np.pi * 90) / RATE)
            sound = signal.lfilter([1], [1, -2 * pole.real, abs(pole) ** 2], sound)
        syllables.append(0.5 * sound / abs(sound).max() * signal.windows.tukey(len(time)))
    noise = np.random.default_rng(0).normal(0, 0.002, 3 * RATE)
    return (np.pad(np.concatenate(syllables), RATE) + noise).astype(np.float32)


def read_recording(path: str) -> Floats:
    try:
        rate, samples = wavfile.read(path)
    except (OSError, ValueError) as error:
        raise SystemExit(f"{path}: {error}") from None
    if (rate, samples.dtype, samples.ndim) != (RATE, np.int16, 1) or len(samples) < FRAME:
        raise SystemExit(
            f"{path}: expected at least {FRAME} int16 mono samples at {RATE} Hz, "
            f"got {samples.dtype} of shape {samples.shape} at {rate} Hz"
        )
    return samples.astype(np.float32) / 32768


def detect(audio: Floats) -> tuple[Floats, Floats]:
    """Each frame's probability of speech: streamed through pydnn, and from ONNX Runtime."""
    path = fetch("silero-vad==6.3", "silero_vad/data/silero_vad_16k_sequence.onnx")
    model = onnx.load(path)
    (node,) = (node for node in model.graph.node if node.op_type == "LSTM")
    model.graph.output.add(name=node.input[0])  # the features that the LSTM reads

    windows = np.lib.stride_tricks.sliding_window_view(np.pad(audio, (CONTEXT, 0)), CONTEXT + FRAME)
    zeros = np.zeros((1, 1, UNITS), np.float32)
    expected, features = onnxruntime.InferenceSession(model.SerializeToString()).run(
        ["speech_probs", node.input[0]], {"input": windows[::FRAME].copy(), "h": zeros, "c": zeros}
    )

    lstm = pydnn.layers.from_onnx(path, prefix=node.name, stateful=True)
    weights = pydnn.layers.read_weights(path)
    head, bias = weights["output.weight"].ravel(), weights["output.bias"][0]
    logits = [np.maximum(lstm(frame[None]).ravel(), 0) @ head + bias for frame in features]
    return special.expit(logits), expected


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("recording", nargs="?")
    path = parser.parse_args().recording
    streamed, expected = detect(read_recording(path) if path else synthetic_vowels())
    edges = np.flatnonzero(np.diff(streamed > 0.5, prepend=False, append=False))
    for start, end in edges.reshape(-1, 2) * FRAME / RATE:
        print(f"speech from {start:.2f} s to {end:.2f} s")
    difference = abs(streamed - expected).max()
    print(f"{len(streamed)} frames; largest difference from ONNX Runtime: {difference:.1e}")


if __name__ == "__main__":
    main()
