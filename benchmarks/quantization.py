"""The error of layers in 8 bits beside that of PyTorch's `quantize_dynamic`, on published models.

    python benchmarks/quantization.py --speech WAV... --models ONNX...

The models are Silero VAD's sequence model, DTLN and pyannote's segmentation; each is known by its
inputs. ONNX Runtime runs them on the recordings, end to end, and what each recurrent node gets is
kept. Errors are relative RMS, against f32.
"""

import argparse
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
import torch
from scipy.io import wavfile
from scipy.signal import resample_poly
from tabulate import tabulate

from pydnn.core.dtypes import Array
from pydnn.layers import from_torch, read_weights

Run: TypeAlias = Callable[..., list[Array]]
RATE = 16_000


def frames(audio: Array, width: int, hop: int) -> Array:
    return np.lib.stride_tricks.sliding_window_view(audio, width)[::hop].copy()


def silero(run: Run, audio: Array) -> None:
    zeros = np.zeros((1, 1, 128), np.float32)
    run(input=frames(audio, 576, 512), h=zeros, c=zeros)


def pyannote(run: Run, audio: Array) -> None:
    run(input_values=frames(audio, 5 * RATE, 5 * RATE)[:, None])


def dtln(run: Run, audio: Array) -> None:
    state = np.zeros((1, 2, 128, 2), np.float32)
    for spectrum in np.abs(np.fft.rfft(frames(audio, 512, 128))):
        _, state = run(input_2=spectrum[None, None], input_3=state)


DRIVERS = {"input": silero, "input_values": pyannote, "input_2": dtln}


def recurrent_layers(path: Path, audio: Array) -> Iterator[tuple[str, Any, Array]]:
    """Each recurrent node's name, a PyTorch module of its weights, and its input as [T, N, C]."""
    model, arrays = onnx.load(path), read_weights(path)
    nodes = [node for node in model.graph.node if node.op_type in ("GRU", "LSTM")]
    count, calls = len(model.graph.output), []
    model.graph.output.extend(onnx.ValueInfoProto(name=node.input[0]) for node in nodes)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def run(**feeds: Array) -> list[Array]:
        results = session.run(None, feeds)
        calls.append(results[count:])
        return results[:count]

    DRIVERS[session.get_inputs()[0].name](run, audio)
    for node, inputs in zip(nodes, zip(*calls, strict=True), strict=True):
        # A node that takes one step a call carries its state on; any other starts afresh.
        x = np.concatenate(inputs, 0 if len(inputs[0]) == 1 else 1)
        yield node.name, module_of(node.op_type, *(arrays[name] for name in node.input[1:4])), x


def module_of(kind: str, W: Array, R: Array, B: Array) -> Any:
    (D, _, C), H = W.shape, R.shape[2]
    module = getattr(torch.nn, kind)(C, H, bidirectional=D == 2)
    order = [1, 0, 2] if kind == "GRU" else [0, 2, 3, 1]
    arrays = [array for d in range(D) for array in (W[d], R[d], *np.split(B[d], 2))]
    for parameter, array in zip(module.parameters(), arrays, strict=True):
        parameter.data = torch.tensor(array.reshape(-1, H, *array.shape[1:])[order]).flatten(0, 1)
    return module


def errors(module: Any, x: Array) -> list[float]:
    """pydnn's and PyTorch's."""
    ours = from_torch(module).astype("f32", fpmath="int8")
    quantization: Any = torch.ao.quantization
    theirs = quantization.quantize_dynamic(torch.nn.Sequential(module))[0]
    want, dynamic = (m(torch.tensor(x))[0].detach().numpy() for m in (module, theirs))
    return [float(np.linalg.norm(y - want) / np.linalg.norm(want)) for y in (ours(x), dynamic)]


def recording(path: Path) -> Array:
    rate, samples = wavfile.read(path)
    if (samples.dtype, samples.ndim) != (np.int16, 1):
        raise SystemExit(f"{path}: expected one channel of 16 bits")
    return np.asarray(resample_poly(samples / 2**15, RATE, rate), np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--speech", type=Path, nargs="+", required=True)
    parser.add_argument("--models", type=Path, nargs="+", required=True)
    arguments = parser.parse_args()
    audio = np.concatenate([recording(path) for path in arguments.speech])
    warnings.simplefilter("ignore")  # PyTorch's deprecations
    rows = [
        [path.stem, name, f"{module.mode} {x.shape[2]} → {module.hidden_size}", *errors(module, x)]
        for path in arguments.models
        for name, module, x in recurrent_layers(path, audio)
    ]
    headers = ["model", "node", "cell", "pydnn", "PyTorch"]
    print(tabulate(rows, headers, "github", floatfmt=".1%"))


if __name__ == "__main__":
    main()
