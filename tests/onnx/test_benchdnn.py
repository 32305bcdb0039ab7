"""benchdnn --onnx."""

import re
import shlex

import numpy as np
import pytest

from tests.support.command import assert_refused, benchdnn

pytestmark = pytest.mark.frameworks
onnx = pytest.importorskip("onnx")
support = pytest.importorskip("tests.support.onnx_models")
OPEN = "--shape=x:5x2x3 --value=steps:0:4"


@pytest.fixture
def path(tmp_path):
    text = """(float[T,N,3] x, float[1,N,4] h, int64 "steps:0") => (float[?,1,N,4] y) {
        end = Unsqueeze("steps:0", zero)
        head = Slice(x, zero, end)
        y = GRU<hidden_size=4>(head, W, R, B, "", h)
    }"""
    model = support.parsed(text, zero=[0], **support.recurrent_weights("GRU", 3, 4))
    onnx.save(model, path := tmp_path / "a model.onnx")
    return path


def test_options_may_follow_the_file_and_the_repro_line_repeats_them(path):
    run = benchdnn("--onnx", path, "--shape=h:1x2x4", *OPEN.split())
    assert (run.code, run.statuses, run.err) == (0, ["PASSED"], "")
    assert "--shape=h:1x2x4,x:5x2x3 --value=steps:0:4" in run.repros[0]
    assert benchdnn("", *shlex.split(run.repros[0])).lines == run.lines


def test_a_wrong_result_fails(path, monkeypatch):
    run = support.InferenceSession.run
    monkeypatch.setattr(support.InferenceSession, "run", lambda *a: [y * 1.01 for y in run(*a)])
    assert benchdnn(f"--onnx {OPEN}", path).statuses == ["FAILED"]


def test_a_race_counts_the_products_and_times_the_peer(path):
    run = benchdnn(
        "--onnx",
        path,
        *OPEN.split(),
        "--mode=F",
        "--peers=onnxruntime",
        "--vary=x:0",
        "--perf-template=ops=%ops%",
    )
    assert run.code == 0 and "onnxruntime ms" in run.out and "speed-up over" in run.out
    assert f"ops={2 * 2 * 4 * 2 * (3 + 4) * 12}\n" in run.out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "steps:0: the file leaves its --value open"),
        (f"{OPEN} --shape=X:1", "did you mean 'x'"),
        (f"{OPEN} --shape=x:5x2x9", "x: expected float32[T, N, 3]"),
        ("--value=steps:0:1.5", "[1.5] is no int64[]"),
    ],
)
def test_what_does_not_fit_the_file_is_named(path, words, message):
    run = benchdnn(f"--onnx {words}", path)
    assert (run.code, run.statuses) == (1, ["INVALID_ARGUMENTS"]) and message in run.out


def test_mistakes_in_the_arguments(path):
    assert_refused(benchdnn("--onnx absent.onnx"), "expected an ONNX file")
    assert_refused(benchdnn("--onnx --shape=1x576", path), "as in input:1x576")


def test_8_bits_report_their_error_on_the_user_s_inputs_and_the_bytes_saved(tmp_path):
    text = "(float[N, 128] x) => (float[N, 128] y) { y = MatMul (x, w) }"
    onnx.save(support.parsed(text, w=support.normal(128, 128)), path := tmp_path / "net.onnx")
    np.savez(file := tmp_path / "real.npz", x=(calls := support.normal(3, 5, 128) + 1))
    sessions = (support.InferenceSession(path, fpmath=each) for each in ("int8", None))
    got, want = (each.run(None, {"x": calls.reshape(-1, 128)})[0] for each in sessions)
    run = benchdnn("--onnx --attr-fpmath=int8", path, f"--inputs={file}")
    assert run.statuses == ["PASSED"] and re.search("saved 48,... of the 65,536 bytes", run.out)
    assert f"'y': {np.linalg.norm(got - want) / np.linalg.norm(want):.3%}" in run.out
    assert_refused(benchdnn("--onnx --inputs=absent.npz", path), "expected an .npz file")
