"""The `pydnn` command."""

import argparse
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from pydnn.codegen.export.targets import PLATFORMS
from pydnn.core.attr import FpMath
from pydnn.core.errors import Error
from pydnn.core.version import VERSION
from pydnn.onnx import InferenceSession

_EXAMPLES = """examples:
  pydnn export gtcrn.onnx --target wasm --feedback auto --out build
  pydnn export nsnet2.onnx --along input:1 --shape input:1x1x161 --fpmath int8
  pydnn export silero_vad.onnx --name vad --feedback stateN:state --value sr:16000 \\
      --shape input:Nx576 --shape state:2xNx128 --size N:1..32

The report ends with the line that links the result. To time a model first, run
  benchdnn --onnx gtcrn.onnx --mode=P --peers=all
"""


class _CommandParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(
            2, f"{self.prog}: {message}\nRun `pydnn export --help` for the options and examples.\n"
        )


def _number(text: str) -> float:
    return int(text) if re.fullmatch(r"[+-]?\d+", text) else float(text)


def _numbers(text: str) -> float | list[float]:
    numbers = [*map(_number, text.split("x"))]
    return numbers if len(numbers) > 1 else numbers[0]


def _shape(text: str) -> list[int | str]:
    if not all(sizes := text.split("x") if text else []):
        raise ValueError
    return [int(size) if size[0] in "+-0123456789" else size for size in sizes]


def _range(text: str) -> range:
    first, last, *step = map(int, text.split(".."))
    return range(first, last + 1, *step[:1]) if len(step) < 2 else range(0)


def _entries(parse: Callable[[str], Any], example: str) -> Callable[[str], list[tuple[str, Any]]]:
    """For an option of NAME:VALUE, or of several with commas between."""

    def entries(text: str) -> list[tuple[str, Any]]:
        parts = [entry.strip().rpartition(":") for entry in text.split(",")]
        try:
            if all(name for name, _, _ in parts):
                return [(name, parse(value)) for name, _, value in parts]
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected something like {example}, got {text!r}")

    return entries


def _parser() -> argparse.ArgumentParser:
    layout: dict[str, Any] = {
        "epilog": _EXAMPLES,
        "formatter_class": argparse.RawDescriptionHelpFormatter,
    }
    parser = _CommandParser("pydnn", description="Compile models for CPUs.", **layout)
    parser.add_argument("--version", action="version", version=VERSION)
    summary = "Turn an ONNX model into code for C or JavaScript that needs no runtime."
    export = parser.add_subparsers(dest="command", required=True).add_parser(
        "export", help=summary, description=summary, **layout
    )
    add = export.add_argument
    add("model", help="an .onnx file")
    add("--out", default=".", metavar="FOLDER", help="where the files go; by default, here")
    add("--name", help="the prefix of files and symbols; by default, that of the model's file")
    targets = ["native", *PLATFORMS]
    add("--target", default="native", choices=targets, metavar="TARGET", help=", ".join(targets))
    add("--fpmath", choices=[*map(str, FpMath)], help="the lowest precision of the weights")
    add("--inputs", metavar="FILE.npz", help="real inputs, on which to measure what --fpmath costs")
    add("--feedback", action="append", metavar="OUTPUT:INPUT", help="a state's two ends, or auto")
    for option, parse, example, text in (
        ("--along", int, "input:1", "an input's axis of time, to stream an offline model along"),
        ("--shape", _shape, "input:1x576", "an input's shape, where a name is a free size"),
        ("--size", _range, "N:1..32", "a free size's range, and after two more dots its step"),
        ("--value", _numbers, "sr:16000", "a fixed input's one value, or all with x between"),
        ("--initial", _numbers, "h:0.5", "a state's first value, spelled likewise"),
    ):
        add(
            option,
            action="extend",
            type=_entries(parse, example),
            default=[],
            metavar=example,
            help=text,
        )
    return parser


def _feedback(words: Sequence[str], session: InferenceSession) -> dict[str, str] | str:
    """Names may hold colons, as TensorFlow's do, so the model says where a pair divides."""
    if list(words) == ["auto"]:
        return "auto"
    pairs = {}
    for entry in (entry.strip() for word in words for entry in word.split(",")):
        names = (port.name for port in session.get_outputs() if entry.startswith(f"{port.name}:"))
        output = max(names, key=len, default=entry.partition(":")[0])
        pairs[output] = entry[len(output) + 1 :]
    return pairs


def main(words: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(words)
    try:
        session = InferenceSession(options.model, fpmath=options.fpmath)
        report = session.export(
            options.out,
            name=options.name,
            target=options.target,
            feedback=_feedback(options.feedback or [], session),
            initial=dict(options.initial),
            along=dict(options.along) or None,
            shapes=dict(options.shape),
            sizes=dict(options.size),
            values=dict(options.value),
            inputs=options.inputs,
        )
    except (Error, OSError, MemoryError) as error:
        print(f"pydnn export: {error}", file=sys.stderr)
        return 1
    except ModuleNotFoundError as error:
        print(f"pydnn export: {error}; run `pip install {error.name}`", file=sys.stderr)
        return 1
    print(report)
    return 0
