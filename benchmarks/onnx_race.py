"""Published models beside ONNX Runtime and OpenVINO, through benchdnn's race.

    python benchmarks/onnx_race.py DENOISERS [--suites streaming offline]

onnx_published.py says what the folder DENOISERS holds. Needs
`pip install onnx onnxruntime openvino huggingface_hub`.
"""

import argparse
from pathlib import Path

from onnx_published import path_of

from benchdnn import cli

_SILERO = "--value=sr:16000 --shape=input:{0}x576,state:2x{0}x128"
_SEQUENCE, _PYANNOTE = "--shape=input:300x576", "--shape=input_values:1x1x160000"
SUITES = {
    "streaming": [
        ("silero", _SILERO.format(1)),
        ("silero", _SILERO.format(32)),
        ("dtln_1", ""),
        ("dtln_2", ""),
        ("gtcrn", ""),
    ],
    "offline": [
        ("silero_sequence", _SEQUENCE),
        ("pyannote", _PYANNOTE),
        ("silero_sequence", f"{_SEQUENCE} --vary=input:0"),
        ("pyannote", f"{_PYANNOTE} --vary=input_values:2"),
    ],
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("denoisers", type=Path)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    options, status = parser.parse_args(), 0
    for suite in options.suites:
        words = ["--onnx", "--mode=P", "--peers=all", "--max-ms-per-prb=6000"]
        for name, given in SUITES[suite]:
            words += ["--reset", *given.split(), path_of(name, options.denoisers)]
        status |= cli.main(words)
    return status


if __name__ == "__main__":
    raise SystemExit(main())
