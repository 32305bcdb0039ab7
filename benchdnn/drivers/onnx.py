"""--onnx: a user's model file. The onnx package is loaded only when a problem runs."""

import itertools
import math
import os
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

import pydnn
from benchdnn import compare
from benchdnn.driver import UNSUPPORTED, Arrays, Call, Case, Problem, RaceEntry, Skip, Verdict
from benchdnn.options import Option, UsageError, checked_name, choice, integer, quoted, real
from benchdnn.peers import libraries
from pydnn import graph as G
from pydnn.core.attr import FpMath
from pydnn.core.dtypes import Array
from pydnn.core.lazy import lazy
from pydnn.core.values import unknown
from pydnn.graph.work import multiply_adds
from pydnn.testing import report
from pydnn.testing.tolerance import largest

_TOLERANCE = 1e-3
"""Of an output's largest value. Nothing is known of how a model amplifies rounding errors."""
_NARROW_TOLERANCE = 2e-2
_INT8_TOLERANCE = 0.1
"""The reference has the weights in f32. Beyond this, 8 bits are too few for the model."""


def _number(text: str) -> float:
    return integer(text, -(10**18) + 1) if text.lstrip("+-").isdecimal() else real(text)


def _file(text: str) -> str:
    if not os.path.isfile(checked_name(text)):
        raise UsageError(f"expected an .npz file, and there is none named {quoted(text)}")
    return text


def _named(name: str, parse: Callable[[str], float], example: str, help: str) -> Option:
    """An option of NAME:1x2x3, for any number of inputs."""

    def entry(text: str) -> tuple[tuple[str, tuple[float, ...]]]:
        key, _, numbers = text.rpartition(":")
        if not key:
            raise UsageError(f"expected an input's name, as in {example}; got {quoted(text)}")
        return ((checked_name(key), tuple(map(parse, numbers.split("x") if numbers else ()))),)

    def show(entries: Any) -> str:
        return ",".join(f"{key}:{'x'.join(map(str, each))}" for key, each in dict(entries).items())

    return Option(name, "", entry, f"{help}, as in {example}", show, accumulates=True)


def _onnxruntime(problem: "OnnxDriver", threads: int) -> RaceEntry:
    return problem.entry(
        lambda feeds: libraries.onnxruntime_entry(problem.shape, feeds, threads, problem.named)
    )


def _openvino(problem: "OnnxDriver", threads: int) -> RaceEntry:
    free = problem.given("vary")
    return problem.entry(
        lambda feeds: libraries.openvino_entry(problem.shape, feeds, threads, problem.named, free)
    )


class OnnxDriver(Problem[str]):
    """A whole ONNX model, checked against what its graph means in NumPy.

    A problem is a file. Options may also follow the last files. A size that neither the file nor
    --shape gives is 1. Without --value or --inputs, floats are random, and arrays of integers
    hold 1. With --attr-fpmath, it tells each output's error against f32, and the bytes saved.
    """

    takes_files = True
    families = ()
    options = (
        _named("shape", integer, "input:1x576", "an input's shape"),
        _named("value", _number, "sr:16000", "an input's one value, or all of them with x between"),
        _named("vary", integer, "input:0", "in a race, an axis with a new length on each call"),
        Option("inputs", "", _file, "an .npz file with real inputs, by name"),
        choice("attr-fpmath", list(FpMath), "the lowest precision to compute in"),
    )
    examples = (
        "gtcrn.onnx --mode=P --peers=all",
        "silero_vad.onnx --shape=input:1x576 --value=sr:16000",
    )
    peers = MappingProxyType({"onnxruntime": _onnxruntime, "openvino": _openvino})

    @classmethod
    def parse(cls, text: str) -> str:
        if not os.path.isfile(checked_name(text)):
            raise UsageError("expected an ONNX file, and there is none of this name")
        return text

    def __getstate__(self) -> dict[str, Any]:
        return {"shape": self.shape, "values": self.values}

    def desc(self) -> str:
        return self.shape

    @property
    def name(self) -> str:
        return os.path.basename(self.shape)

    def short_words(self) -> list[str]:
        return [self.name, *self.words()[:-1]]

    @lazy
    def model(self) -> Any:
        if advice := libraries.how_to_install("onnx"):
            raise pydnn.Unimplemented(f"--onnx needs another package: {advice}")
        from pydnn.frontends.onnx.entry import load

        return load(self.shape)

    def named(self, outputs: Any) -> Arrays:
        return dict(zip(self.model.body.outputs, outputs, strict=True))

    def given(self, option: str) -> dict[str, tuple[Any, ...]]:
        given = dict(self.values[option] or ())
        names = [port.name for port in self.model.interface.inputs]
        for name in given.keys() - names:
            raise unknown(f"--{option}", name, names)
        return given

    @lazy
    def calls(self) -> list[dict[str, Array]]:
        """What --inputs has for each."""
        from pydnn.onnx.samples import calls_in

        path = self.values["inputs"]
        return calls_in(path, self.model.interface.inputs) if path else [{}]

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """A free size that has a name is the same in all inputs."""
        given, ports = self.given("shape"), self.model.interface.inputs
        given |= {name: x.shape for name, x in self.calls[0].items()}
        pairs = (zip(p.shape or (), given.get(p.name, ()), strict=False) for p in ports)
        free = {name: size for pair in pairs for name, size in pair if isinstance(name, str)}
        for port in ports:
            if port.dtype is None:
                raise Skip(UNSUPPORTED, f"{port.name} is no tensor")
            if port.name not in given and port.shape is None:
                raise pydnn.InvalidArguments(f"{port.name}: the file leaves its --shape open")
            sizes = (n if isinstance(n, int) else free.get(n, 1) for n in port.shape or ())
            given.setdefault(port.name, tuple(sizes))
        return given

    def inputs(self) -> dict[str, Array]:
        shapes, values, rng = self._shapes(), self.given("value"), np.random.default_rng(0)
        arrays = {}
        for name, dtype, *_ in self.model.interface.inputs:
            shape, is_whole = shapes[name], dtype.kind in "biu"
            if name in self.calls[0]:
                arrays[name] = self.calls[0][name]
            elif name in values:
                arrays[name] = _filled(name, values[name], shape, dtype)
            elif is_whole and not shape:
                raise pydnn.InvalidArguments(f"{name}: the file leaves its --value open")
            else:
                drawn = np.ones(shape) if is_whole else rng.uniform(-0.5, 0.5, shape)
                arrays[name] = drawn.astype(dtype)
        return arrays

    def entry(self, contestant: Callable[[dict[str, Array]], RaceEntry]) -> RaceEntry:
        """With --vary, two calls are timed, at lengths equally far from the usual one."""
        usual, free = self.inputs(), self.given("vary")
        entry = contestant(feeds := dict(usual))
        if not free:
            return entry
        if any(len(axes) != 1 or axes[0] >= usual[name].ndim for name, axes in free.items()):
            raise pydnn.InvalidArguments("--vary: expected one of each input's axes")
        doubled = {name: np.concatenate([usual[name]] * 2, *free[name]) for name in free}
        shortest = min(usual[name].shape[axis] for name, (axis,) in free.items())
        offsets = itertools.cycle(np.random.default_rng(0).permutation(shortest * 3 // 4 or 1))

        def pair() -> None:
            for change in (offset := next(offsets), -offset):
                for name, (axis,) in free.items():
                    part = (*[slice(None)] * axis, slice(usual[name].shape[axis] + change))
                    feeds[name] = np.ascontiguousarray(doubled[name][part])
                entry.run()
            feeds.update(usual)

        return entry._replace(run=pair)

    def race_ops(self) -> int:
        return self.ops() * (2 if self.values["vary"] else 1)

    def memory(self) -> int:
        return 4 * os.path.getsize(self.shape) + 16 * sum(map(math.prod, self._shapes().values()))

    def ops(self) -> int:
        """Those of the products, in a model that is one graph. Of a loop, one iteration counts."""
        from pydnn.frontends.onnx.entry import parameter, read
        from pydnn.frontends.onnx.model import Interrupted

        inputs = {
            name: G.constant(x) if x.dtype.kind in "biu" else parameter(name, x.shape, x.dtype)
            for name, x in self.inputs().items()
        }
        try:
            return 2 * multiply_adds(read(self.model.body, inputs).graph)
        except Interrupted:
            return 0

    def race_tolerance(self) -> float:
        if self.values["attr-fpmath"] == FpMath.int8:
            return _INT8_TOLERANCE
        is_narrow = self.values["attr-fpmath"] != "strict" or any(
            "Quantize" in op.op_type for op in self.model.body.walk()
        )
        is_half = any(x.dtype.kind not in "biu" and x.itemsize < 4 for x in self.inputs().values())
        return _NARROW_TOLERANCE if is_narrow or is_half else _TOLERANCE

    def case(self, impl: str | None) -> Case:
        return OnnxCase(self)


def _filled(name: str, numbers: tuple[float, ...], shape: tuple[int, ...], dtype: Any) -> Array:
    with np.errstate(all="ignore"):
        array = np.array(numbers).astype(dtype)
    is_held = dtype.kind not in "biu" or array.tolist() == list(numbers)
    if not is_held or len(numbers) not in (1, math.prod(shape)):
        raise pydnn.InvalidArguments(
            f"--value: {list(numbers)} is no {dtype}{list(shape)} for {name}"
        )
    return np.resize(array, shape)


def _compared(name: str, got: Array, want: Array, tolerance: float) -> report.Row:
    """A model may give infinities and NaN, which must then be the same."""
    is_alike = ~np.isfinite(want) & ((got == want) | (np.isnan(got) & np.isnan(want)))
    got, want = np.where(is_alike, 0, got), np.where(is_alike, 0, want)
    return report.compare(
        name, got, want, 0 if want.dtype.kind in "biu" else tolerance * largest([want])
    )


class OnnxCase(Case):
    impl_name = "jit"

    def __init__(self, problem: OnnxDriver) -> None:
        from pydnn.onnx import InferenceSession

        self.problem = problem
        self.session = InferenceSession(problem.shape, fpmath=problem.values["attr-fpmath"])

    def create(self) -> None:
        self.run()  # which compiles

    def arguments(self) -> dict[str, Any]:
        return self.problem.inputs()

    def bind(self, arguments: Mapping[str, Any]) -> Call:
        return lambda: self.problem.named(self.session.run(None, arguments))

    def entry(self) -> RaceEntry:
        run = self.session.run
        return self.problem.entry(
            lambda feeds: RaceEntry(lambda: run(None, feeds), self.bind(feeds))
        )

    def notes(self) -> list[str]:
        from pydnn.onnx import InferenceSession
        from pydnn.onnx.samples import relative_errors

        problem, feeds = self.problem, self.arguments()
        if problem.values["attr-fpmath"] == FpMath.strict:
            return []
        sessions = self.session, InferenceSession(problem.shape)
        outputs = ([each.run(None, feeds | call) for call in problem.calls] for each in sessions)
        errors = relative_errors(problem.model.body.outputs, *outputs)
        narrow, wide = (sum(x.weights_bytes for x in each.profile(feeds)) for each in sessions)
        data = "your inputs" if problem.values["inputs"] else "made-up inputs; see --inputs"
        return [
            f"saved {wide - narrow:,} of the {wide:,} bytes of weights in f32",
            f"relative RMS error against f32, on {data}:",
            *(f"  {quoted(name)}: {error:.3%}" for name, error in errors.items()),
        ]

    def check(self, full: bool) -> Verdict:
        from pydnn.onnx.reference import meaning

        feeds, tolerance = self.arguments(), self.problem.race_tolerance()
        got, want = self.run(), self.problem.named(meaning(self.problem.shape)(feeds))
        verdict = compare.judge(_compared(name, got[name], want[name], tolerance) for name in want)
        verdict.details += str(self.session.profile(feeds)).splitlines()
        if not any(y.any() for y in want.values()):
            verdict.doubt = "every output is 0"
        return verdict


DRIVER = OnnxDriver
