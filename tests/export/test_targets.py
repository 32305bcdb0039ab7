"""Each target is linked, and run beside ONNX Runtime where an emulator exists."""

import re

import numpy as np
import pytest

from pydnn.codegen.export.targets import PLATFORMS
from pydnn.codegen.gemm import WeightFormat, multiply
from tests.support.targets import ISAS, inner_loops, spills

pytestmark = pytest.mark.frameworks
support = pytest.importorskip("tests.support.onnx_models")
exports = pytest.importorskip("tests.support.exports")
sh, zig = exports.sh, exports.zig

RUNS = [(target, ()) for target in exports.RUNNABLE]
RUNS.append(("x86_64-linux", ("qemu-x86_64", "-cpu", "qemu64")))  # It has only SSE2 and SSE3.
OBJECTS = ["native", *(target for target in PLATFORMS if target != "wasm")]


@pytest.mark.parametrize(("target", "emulator"), RUNS)
def test_a_stream_whose_rows_change_agrees_with_onnx_runtime(exported, target, emulator):
    report, rows = exported(target), [3, 3, 19, 1, 1, 2, 9, 19]
    if target != "wasm":
        assert "passed" in exports.run_check_program(report, target, emulator)
    calls = exports.frames(*rows)
    want = exports.expected(
        exports.streaming_model(), calls, exports.FEEDBACK, exports.first_state(19)
    )
    got = exports.run_export(report, target, calls, want, [(n,) for n in rows], emulator)
    for ours, theirs in zip(got, want, strict=True):
        support.assert_same(ours, [*theirs.values()])


def test_the_check_program_fails_for_a_wrong_weight(tmp_path):
    weights = support.normal(8)
    model = support.parsed("(float[8] x) => (float[8] y) { y = Mul (x, w) }", w=weights)
    report = support.InferenceSession(model).export(tmp_path)
    code = report.files[1].read_bytes()
    report.files[1].write_bytes(code.replace(weights.tobytes(), (weights * 1.01).tobytes()))
    with pytest.raises(AssertionError, match=r"error: [\d.]+ millionths.*\n.*us\nFAILED"):
        exports.run_check_program(report, "native")


@pytest.mark.parametrize("target", ["x86_64-macos", "aarch64-macos"])
def test_a_program_links_for_macos(exported, target, tmp_path):
    _, code, check = exported(target).files
    zig("cc", "-target", target, check, code, "-o", tmp_path / "program")
    assert (tmp_path / "program").read_bytes()[:4] == b"\xcf\xfa\xed\xfe"


@pytest.mark.parametrize(
    ("target", "linker"),
    [
        ("aarch64-ios", "cc -target aarch64-ios -nostdlib -shared -o library"),
        ("aarch64-android", "ld.lld -shared --no-undefined -z text -o library"),
        ("aarch64-android-dotprod", "ld.lld -shared --no-undefined -z text -o library"),
        ("x86_64-windows", "lld-link -dll -noentry -export:net_run -out:library.dll"),
    ],
)
def test_a_library_links_without_the_system(exported, target, linker, tmp_path):
    zig(*linker.split(), exported(target).files[1], cwd=tmp_path)
    assert b"net_run" in max(tmp_path.iterdir(), key=lambda x: x.stat().st_size).read_bytes()


@pytest.mark.parametrize("target", OBJECTS)
def test_an_object_s_symbols_and_writable_data(exported, target):
    lines = sh("llvm-nm-22", "--format=posix", exported(target).files[1]).splitlines()
    symbols = {name.removeprefix("_"): kind for name, kind, *_ in map(str.split, lines)}
    needed = {name for name, kind in symbols.items() if kind == "U"}
    assert all(re.fullmatch(r"mem(cpy|move|set)|_aeabi_\w+|_\w+[sd][if]\d", x) for x in needed)
    public = {name for name, kind in symbols.items() if kind.isupper()} - needed
    assert public == {"net_run", "net_reset", "net_error"}
    writable = {x for x, kind in symbols.items() if kind in "bBdD" and x[0] not in ".l"}
    assert writable == ({"net_processor"} if target.startswith("x86") else set())
    # The others are labels of the assembler's.
    assert all(
        re.match(r"net_|[.@$]|l?tmp|l?CPI|_[xy]mm@|_real@", x) for x in symbols.keys() - needed
    )


def test_both_kinds_of_x86_code_share_the_weights(tmp_path):
    weights = support.normal(300, 400)
    model = support.parsed(
        "(float[1, 300] x) => (float[1, 400] y) { y = MatMul (x, w) }", w=weights
    )
    report = support.InferenceSession(model).export(tmp_path, target="x86_64-linux")
    assert weights.nbytes < report.files[1].stat().st_size < 1.2 * weights.nbytes
    assert report.multiply_adds == weights.size


def test_a_state_does_not_decay_into_denormals_in_webassembly(tmp_path):
    text = """(float[1] x, float[5] h) => (float[5] y, float[5] h_out) {
        y = Identity (h)
        h_out = Mul (h, x)
    }"""
    session = support.InferenceSession(support.parsed(text))
    report = session.export(tmp_path, target="wasm", feedback="auto", initial={"h": 2.0**-120})
    calls = [{"x": np.float32([2.0**-5])}] * 3
    got = exports.run_export(report, "wasm", calls, [{"y": np.zeros(5, "f")}] * 3)
    assert [y[4] for (y,) in got] == [2.0**-120, 2.0**-125, 0]


@pytest.mark.parametrize("isa", [ISAS["neon"], PLATFORMS["aarch64-linux"].machine.isa])
def test_the_neon_tile_nears_the_predicted_peak(isa):
    """LLVM describes the Cortex-A76 by an older core's tables, which have one unit."""
    loops = inner_loops(multiply(isa, WeightFormat()).assembly())
    assert [line for loop in loops for line in spills(loop)] == []
    tall = [loop for loop in loops if loop.count("fmla") >= 6 * 8]
    assert len(tall) == 3
    for processor, units in ("neoverse-n1", 2), ("cortex-a76", 1):
        for loop in tall:
            text = sh("llvm-mca-22", "-mtriple=aarch64", f"-mcpu={processor}", input=loop)
            cycles = int(re.search(r"Total Cycles:\s+(\d+)", text)[1]) / 100
            assert 0.85 <= loop.count("fmla") / cycles / units <= 1
