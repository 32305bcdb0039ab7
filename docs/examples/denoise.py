"""Remove the noise from a recording with GTCRN (MIT), one 16 ms frame a call.

    python docs/examples/denoise.py gtcrn_simple.onnx NOISY.wav CLEAN.wav

The model is stream/onnx_models/gtcrn_simple.onnx in https://github.com/Xiaobin-Rong/gtcrn. It takes
a frame's spectrum and three caches, and gives the clean spectrum and the next caches. The result is
mono, at 16 kHz. Needs `pip install onnx`.
"""

import argparse
import time

import numpy as np
from numpy.typing import NDArray
from scipy import signal
from scipy.io import wavfile

import pydnn
from pydnn.onnx import InferenceSession

Floats = NDArray[np.float32]

RATE, FRAME, HOP = 16_000, 512, 256
WINDOW = np.sqrt(signal.windows.hann(FRAME, sym=False)).astype(np.float32)
FEEDBACK = {f"{name}_out": name for name in ("conv_cache", "tra_cache", "inter_cache")}


def read_recording(path: str) -> Floats:
    """Mono at 16 kHz, between -1 and 1."""
    rate, samples = wavfile.read(path)
    if not samples.size:
        raise ValueError(f"{path} is empty")
    audio = samples.astype(np.float32)
    if samples.dtype.kind != "f":
        audio = audio / 2 ** (8 * samples.itemsize - 1) - (samples.dtype.kind == "u")
    return signal.resample_poly(audio.reshape(len(audio), -1).mean(1), RATE, rate)


def denoise(model: InferenceSession, audio: Floats) -> Floats:
    stream = model.stream(FEEDBACK)
    noisy = np.pad(audio, (HOP, FRAME))
    clean = np.zeros_like(noisy)
    for start in range(0, len(audio) + HOP, HOP):
        spectrum = np.fft.rfft(noisy[start : start + FRAME] * WINDOW)
        (enhanced,) = stream.run(None, {"mix": spectrum.view(np.float32).reshape(1, -1, 1, 2)})
        clean[start : start + FRAME] += np.fft.irfft(enhanced.view(np.complex64).ravel()) * WINDOW
    return clean[HOP : HOP + len(audio)]


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    for name in ("model", "noisy", "clean"):
        parser.add_argument(name)
    paths = parser.parse_args()
    try:
        model, audio = InferenceSession(paths.model), read_recording(paths.noisy)
        denoise(model, audio[:HOP])  # the first call compiles
        start = time.perf_counter()
        clean = denoise(model, audio)
        seconds = time.perf_counter() - start
        wavfile.write(paths.clean, RATE, (clean.clip(-1, 1) * 32767).round().astype(np.int16))
    except (OSError, ValueError, pydnn.Error) as error:
        raise SystemExit(error) from None
    length = len(audio) / RATE
    print(f"{length:.1f} s of sound in {seconds:.2f} s: {length / seconds:.0f} times real time")


if __name__ == "__main__":
    main()
