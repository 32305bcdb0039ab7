"""Building and running exports as their users do: from C for each target, and from Node.js."""

import ctypes
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.conftest import ROOT
from tests.support.onnx_models import normal, oracle, parsed, recurrent_weights, reseed

EXAMPLES = ROOT / "docs" / "examples"
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion", "-Werror"]
_EMULATORS = {"aarch64-linux": "qemu-aarch64", "armv7-linux": "qemu-arm"}
RUNNABLE = ["native", "x86_64-linux", *_EMULATORS, "cortex-m4", "cortex-m7", "wasm"]
_EMULATORS["aarch64-linux-dotprod"] = "qemu-aarch64"
FEEDBACK = {"tail_out": "tail", "h_out": "h", "c_out": "c", "count_out": "count"}
ROWS = {"shapes": {"x": ("N", 40)}, "sizes": {"N": range(1, 20)}}


def streaming_model():
    """A frame passes a causal convolution, a normalization, an LSTM and a GRU along its bands."""
    reseed()
    weights = recurrent_weights("LSTM", 24, 20)
    weights |= {f"g{name}": x for name, x in recurrent_weights("GRU", 4, 5, 2).items()}
    weights |= {"filter": normal(24, 40, 3, scale=0.2), "table": normal(5, 24)}
    weights |= {"gain": normal(24), "dense": normal(50, 33, scale=0.3)}
    text = """(float[N, 40] x, int64[1] speaker, float[N, 40, 2] tail, float[1, N, 20] h,
               float[1, N, 20] c, int64[1] count)
        => (float[N, 33] y, bool[N] is_loud, float[N, 40, 2] tail_out, float[1, N, 20] h_out,
            float[1, N, 20] c_out, int64[1] count_out) {
        zero = Constant <value = int64[1] {0}> ()
        one = Constant <value = int64[1] {1}> ()
        two = Constant <value = int64[1] {2}> ()
        three = Constant <value = int64[1] {3}> ()
        frame = Unsqueeze (x, two)
        window = Concat <axis = 2> (tail, frame)
        tail_out = Slice (window, one, three, two)
        filtered = Conv (window, filter)
        step = Transpose <perm = [2, 0, 1]> (filtered)
        voice = Gather (table, speaker)
        both = Add (step, voice)
        even = LayerNormalization (both, gain)
        all, h_out, c_out = LSTM <hidden_size = 20> (even, W, R, B, "", h, c)
        in_bands = Constant <value = int64[3] {-1, 5, 4}> ()
        rows = Reshape (h_out, in_bands)
        bands = Transpose <perm = [1, 0, 2]> (rows)
        swept = GRU <hidden_size = 5, direction = "bidirectional"> (bands, gW, gR, gB)
        by_row = Transpose <perm = [2, 0, 1, 3]> (swept)
        flat = Flatten (by_row)
        scores = MatMul (flat, dense)
        shares = Softmax (scores)
        count_out = Add (count, one)
        frames = Cast <to = 1> (count_out)
        root = Sqrt (frames)
        wave = Sin (root)
        y = Mul (shares, wave)
        peak = ReduceMax <axes = [1], keepdims = 0> (x)
        level = Constant <value = float {2.0}> ()
        is_loud = Greater (peak, level)
    }"""
    return parsed(text, **weights)


def frames(*rows):
    """One for `streaming_model` with each count of rows."""
    return [{"x": normal(n, 40), "speaker": np.array([at % 5])} for at, n in enumerate(rows)]


def expected(model, calls, feedback, state, values=None, shapes=None):
    """ONNX Runtime's outputs, without those that are fed back. `state` has the greatest shapes,
    of which a call with fewer rows takes and changes the first."""
    session, state, results = oracle(model), {k: x.copy() for k, x in state.items()}, []
    names = [port.name for port in session.get_outputs()]
    shapes = {port.name: port.shape for port in session.get_inputs()} | (shapes or {})
    for feeds in calls:
        sizes = {n: m for k, x in feeds.items() for n, m in zip(shapes[k], x.shape, strict=True)}
        used = {
            k: x[tuple(slice(sizes.get(n) if isinstance(n, str) else None) for n in shapes[k])]
            for k, x in state.items()
        }
        given = feeds | {k: x.copy() for k, x in used.items()} | (values or {})
        outputs = dict(zip(names, session.run(None, given), strict=True))
        for output, name in feedback.items():
            used[name][...] = outputs.pop(output)
        results.append(outputs)
    return results


def first_state(rows):
    shapes = {"tail": (rows, 40, 2), "h": (1, rows, 20), "c": (1, rows, 20)}
    return {name: np.zeros(shape, "f") for name, shape in shapes.items()} | {
        "count": np.zeros(1, "i8")
    }


def sh(*command, **options):
    """The command's output. A tool that is missing skips the test."""
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is absent")
    options = {"capture_output": True, "text": True, "timeout": 300} | options
    done = subprocess.run([*map(str, command)], **options)
    assert done.returncode == 0, f"{command}\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
    return done.stdout


def zig(*arguments, **options):
    pytest.importorskip("ziglang")
    return sh(sys.executable, "-m", "ziglang", *arguments, **options)


def run_check_program(report, target, emulator=()):
    """Built by the report's own line, or for a Cortex-M by the example's script."""
    folder, name = report.files[0].parent, report.files[0].stem
    if target.startswith("cortex"):
        pytest.importorskip("ziglang")
        sh("qemu-system-arm", "--version")
        environment = os.environ | {"PYTHON": sys.executable}
        return sh(str(EXAMPLES / "cortex_m" / "run"), folder, name, target, env=environment)
    if target == "x86_64-windows":
        zig("cc", "-target", "x86_64-windows-gnu", *report.files[:0:-1], "-o", folder / "a.exe")
        return sh("wine", folder / "a.exe")
    emulator = [_EMULATORS[target]] if target in _EMULATORS else emulator
    sh(*shlex.split(report.link), *["-static"] * bool(emulator), "-o", folder / "program")
    return sh(*emulator, str(folder / "program"))


def run_export(report, target, calls, like, sizes=None, emulator=()):
    """One stream takes the calls, each with its free `sizes`. The outputs of each call come in
    the types and shapes of `like`, which an export of another count fails to fill. A call that is
    None is a flush."""
    if target == "wasm":
        lines = _run_in_node(report, calls)
    else:
        check = report.files[-1].read_text()
        report.files[-1].write_text(_driver(report.files[0], calls, sizes or [()] * len(calls)))
        try:
            lines = run_check_program(report, target, emulator)
        finally:
            report.files[-1].write_text(check)
    tensors = iter(lines.split("end\n"))
    return [
        [np.frombuffer(bytes.fromhex(next(tensors)), y.dtype).reshape(y.shape) for y in x.values()]
        for x in like
    ]


_DRIVER = r"""
#include "NAME.h"
int puts(const char *text);
static NAME_state state;
static NAME_scratch scratch;

static void show(const void *tensor, unsigned long size) {
    char line[130];
    for (unsigned long at = 0; at < size; at++) {
        unsigned byte = ((const unsigned char *)tensor)[at], to = at % 64 * 2;
        line[to] = "0123456789abcdef"[byte / 16], line[to + 1] = "0123456789abcdef"[byte % 16];
        line[to + 2] = 0;
        if (to == 126 || at == size - 1) puts(line);
    }
    puts("end");
}

int main(void) {
    NAME_reset(&state);
    CALLS
    return 0;
}
"""


def _driver(header, calls, sizes):
    name, text = header.stem, header.read_text()
    inputs = re.findall(r"const (\w+) \*(in_\w+)", text)
    outputs = [*dict.fromkeys(re.findall(r"(\w+) \*(out_\w+)", text))]
    lines = [f"static {type} {word}[{name}_{word}_CAPACITY];" for type, word in outputs]
    for feeds, own in zip(calls, sizes, strict=True):
        if feeds is None:
            arguments = ", ".join(word for _, word in outputs)
            lines.append(f"if ({name}_flush(&state, &scratch, {arguments})) return 1;")
            lines += (f"show({x}, {name}_{x}_FLUSH_COUNT * sizeof({type}));" for type, x in outputs)
            continue
        lines.append("{")
        for (type, word), x in zip(inputs, feeds.values(), strict=True):
            values = ", ".join(map(str, (x.ravel() + 0).tolist() or [0]))
            lines.append(f"static const {type} {word}[] = {{{values}}};")
        arguments = ", ".join([*map(str, own), *(word for _, word in inputs + outputs)])
        lines.append(f"if ({name}_run(&state, &scratch, {arguments})) return 1;")
        for type, word in outputs:
            count = f"{name}_{word}_COUNT"
            count += f"({', '.join(map(str, own))})" if f"{count}(" in text else ""
            lines.append(f"show({word}, {count} * sizeof({type}));")
        lines.append("}")
    return _DRIVER.replace("NAME", name).replace("CALLS", "\n".join(lines))


def node(report, body, *options):
    """Run a module that has `assert`, the export's two functions, and its file as `wasm`."""
    wasm = report.files[0]
    (script := wasm.with_name("test.mjs")).write_text(
        f'import assert from "node:assert/strict";\nimport fs from "node:fs";\n'
        f'import {{ load, loadSync }} from "./{wasm.stem}.mjs";\n'
        f"const wasm = {json.dumps(str(wasm))};\n{body}"
    )
    return sh("node", *options, script)


def _run_in_node(report, calls):
    data = [c and [(name, x.dtype.name, x.tobytes().hex()) for name, x in c.items()] for c in calls]
    body = """
        const types = { float32: Float32Array, int64: BigInt64Array };
        const bytes = (hex) => Uint8Array.from(Buffer.from(hex, "hex")).buffer;
        const model = await load(), stream = model.stream();
        for (const call of calls) {
          const inputs = call?.map(([name, type, hex]) => [name, new types[type](bytes(hex))]);
          const outputs = call ? stream.run(Object.fromEntries(inputs)) : stream.flush();
          for (const { name } of model.outputs) {
            const hex = Buffer.from(outputs[name].buffer).toString("hex");
            fs.appendFileSync(wasm + ".txt", hex + "end\\n");
          }
        }"""
    (results := Path(f"{report.files[0]}.txt")).write_text("")
    node(report, f"const calls = {json.dumps(data)};{body}")
    return results.read_text()


class Library:
    """A native export as a shared library, which needs it to be position-independent."""

    def __init__(self, report):
        header, code, _ = report.files
        sh("cc", "-shared", "-Wl,-z,text,--no-undefined", code, "-o", code.with_suffix(".so"))
        library, self.report = ctypes.CDLL(str(code.with_suffix(".so"))), report
        self._run, self._reset, self._error = (
            library[f"{header.stem}_{word}"] for word in ("run", "reset", "error")
        )
        self._error.restype = ctypes.c_char_p

    def state(self, place=np.array):
        self._reset(_passed(state := place(np.full(self.report.state_bytes, 0xFF, "u1"))))
        return state

    def scratch(self, place=np.array):
        """It holds NaN."""
        return place(np.full(-(-self.report.scratch_bytes // 8), -1, "i8"))

    def run(self, *arguments):
        """The error's text, or None."""
        status = self._run(*map(_passed, arguments))
        return self._error(status).decode() if status else None


def _passed(x):
    return ctypes.c_void_p(x.ctypes.data) if isinstance(x, np.ndarray) else x
