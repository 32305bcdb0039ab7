"""The options of an export, in Python and in the command."""

import os
import re
import sys

import numpy as np
import pytest

import pydnn

pytestmark = pytest.mark.frameworks
support = pytest.importorskip("tests.support.onnx_models")
exports = pytest.importorskip("tests.support.exports")
cli = pytest.importorskip("pydnn.cli")

_BRANCHES = """(float[N, 4] x, int64 rate, float[N, 4] "h:0")
    => (float[N, 4] y, float[N, 4] "g:0") {
    fast = Constant <value = int64 {16000}> ()
    is_fast = Equal (rate, fast)
    y = If (is_fast) <
        then_branch = a () => (float[N, 4] sum) { sum = Add (x, "h:0") },
        else_branch = b () => (float[N, 8] both) { both = Concat <axis = 1> (x, x) }>
    "g:0" = Mul (y, w)
}"""
GOOD = {"shapes": {"x": (2, 4)}, "values": {"rate": 16000}, "feedback": {"g:0": "h:0"}}
FREE = {"shapes": {"x": ("N", 4)}, "sizes": {"N": range(1, 4)}}


@pytest.fixture
def path(tmp_path):
    model = support.parsed(_BRANCHES, w=np.float32([1, 2, 3, 4]))
    (path := tmp_path / "net.onnx").write_bytes(model.SerializeToString())
    return path


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_the_command_takes_every_option(path, tmp_path, capsys):
    options = "--name vad --shape x:Nx4 --size N:2..6..2 --value rate:16000 --feedback g:0:h:0"
    words = [*options.split(), "--initial", "h:0:0.5", "--fpmath", "bf16"]
    assert cli.main(["export", str(path), "--out", str(tmp_path / "a"), *words]) == 0
    options = GOOD | FREE | {"sizes": {"N": range(2, 7, 2)}, "initial": {"h:0": 0.5}}
    report = support.InferenceSession(path, fpmath="bf16").export(
        tmp_path / "b", name="vad", **options
    )
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert capsys.readouterr() == (f"{report}\n".replace(f"{os.sep}b{os.sep}", "/a/"), "")
    library, y = exports.Library(report), np.empty((4, 4), "f")
    state, scratch = library.state(), library.scratch()
    assert library.run(state, scratch, 3, np.ones_like(y), y) == "a size is out of range"
    for _ in range(2):
        assert library.run(state, scratch, 4, np.ones_like(y), y) is None
    assert y.tolist() == [[2.5, 4, 5.5, 7]] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "arm"}, "target.*cortex-m4.*'arm'"),
        *(({"name": name}, "name: expected a letter") for name in ("", "a-b", "../a", "1a", 3)),
        ({"shapes": {}}, "x: the file leaves its shape open.*--shape x:1x4"),
        ({"shapes": {"z": (1, 4)}}, "shapes.*'z'"),
        ({"shapes": {"x": (2, 5)}}, r"shapes: x: expected .*4\], got \[2, 5\]"),
        ({"shapes": {"x": (2,)}}, "shapes: x: expected"),
        ({"shapes": {"x": (-1, 4)}}, "shapes: x"),
        ({"shapes": {"x": (1.5, 4)}}, "shapes: x"),
        ({"shapes": {"x": (2**40, 4)}}, "too large"),
        ({"shapes": {"x": (2**26, 4)}, "target": "wasm"}, "32-bit target"),
        ({"shapes": {"x": ("N", 4)}}, "'N' needs a range.*--size N:1..32"),
        ({"shapes": {"x": (2, 4), "h:0": (3, 4)}}, "Add"),
        ({"shapes": [2, 4]}, "shapes: expected a dict"),
        ({"sizes": {"M": range(1, 4)}}, "no input's shape has 'M'"),
        (FREE | {"sizes": {"N": range(4, 1)}}, "sizes: expected a name with a range"),
        (FREE | {"sizes": {"N": (1, 4)}}, "sizes: expected a name with a range"),
        (FREE | {"sizes": {"N": range(1, 10**9)}}, "sizes: expected at most"),
        ({"values": {}}, "'rate' decides a shape or a branch.*--value rate:"),
        ({"values": {"rate": "fast"}}, "rate"),
        ({"values": {"rate": 8000}}, "Mul"),
        ({"values": {"rate": 16000, "h:0": np.zeros((2, 4), "f")}}, "'h:0' is fed back"),
        ({"feedback": {"z": "h:0"}}, "feedback: an output.*'z'"),
        ({"feedback": {"g:0": "z"}}, "feedback: an input.*'z'"),
        ({"feedback": {"g:0": "h:0", "y": "h:0"}}, "two outputs go to one input"),
        ({"feedback": "all"}, 'expected a dict or "auto"'),
        ({"initial": {"x": 1}}, "initial.*'x'"),
        ({"initial": {"h:0": np.zeros((3, 4), "f")}}, r"h:0.*\[2, 4\]"),
    ],
)
def test_a_refusal_writes_nothing(path, tmp_path, options, message):
    with pytest.raises(pydnn.Error, match=message):
        support.InferenceSession(path).export(tmp_path / "out", **GOOD | options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "text",
    [
        "(float[4] x, float[1] n) => (float[?] y) "
        "{ k = Cast <to = 7> (n) [culprit] y = Tile (x, k) }",
        "(double[4] x) => (double[4] y) { [culprit] y = Mod <fmod = 1> (x, x) }",
    ],
)
def test_what_would_need_python_is_refused_by_its_name(text, tmp_path):
    with pytest.raises(pydnn.Error, match="culprit"):
        support.InferenceSession(support.parsed(text)).export(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_failure_leaves_an_earlier_export_whole(path, tmp_path, monkeypatch):
    session, folder = support.InferenceSession(path), tmp_path / "out"
    session.export(folder, **GOOD)
    before, write = contents(folder), type(path).write_bytes

    def fill_the_disk(file, data):
        if file.suffix == ".c":
            raise OSError("no space left")
        write(file, data)

    monkeypatch.setattr(type(path), "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        session.export(folder, **GOOD | FREE)
    assert contents(folder) == before
    with pytest.raises(pydnn.InvalidArguments, match=r"net\.h.* is a file"):
        session.export(folder / "net.h" / "below", **GOOD)


def test_a_missing_linker_is_explained(path, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(pydnn.Unimplemented, match="pip install ziglang"):
        support.InferenceSession(path).export(tmp_path / "out", target="wasm", **GOOD)


@pytest.mark.parametrize("target", ["native", "wasm"])
def test_two_runs_give_the_same_bytes(target, tmp_path):
    (path := tmp_path / "net.onnx").write_bytes(exports.streaming_model().SerializeToString())
    options = f"--target {target} --feedback auto --shape x:Nx40 --size N:1..3".split()
    for run, more in ("1", {"PYDNN_CACHE_DIR": str(tmp_path / "cache")}), ("2", {}):
        environment = os.environ | more | {"PYDNN_NUM_THREADS": run, "PYTHONHASHSEED": run}
        command = sys.executable, "-m", "pydnn", "export", path, "--out", tmp_path / run
        exports.sh(*command, *options, env=environment)
    assert contents(tmp_path / "1") == contents(tmp_path / "2")


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("--help", 0, "pydnn export gtcrn.onnx"),
        ("", 2, "pydnn export --help"),
        ("export MODEL --targt wasm", 2, "--targt.*\nRun `pydnn export --help`"),
        ("export MODEL --target arm", 2, "cortex-m4"),
        ("export MODEL --shape x", 2, "something like input:1x576, got 'x'"),
        ("export MODEL --size N:1-4", 2, r"something like N:1\.\.32"),
        ("export MODEL", 1, "--shape x:1x4"),
        ("export absent.onnx", 1, "absent.onnx"),
    ],
)
def test_the_command_says_what_to_do(path, words, status, message, capsys):
    with pytest.raises(SystemExit, match=f"^{status}$"):
        sys.exit(cli.main([str(path) if x == "MODEL" else x for x in words.split()]))
    assert re.search(message, "".join(capsys.readouterr()))


def test_a_terminal_shows_progress(path, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    support.InferenceSession(path).export(tmp_path, **GOOD)
    assert "compiling for native" in capsys.readouterr().err
