"""The examples that train through pydnn.torch."""

import os
import re
import runpy
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.frameworks

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


def test_training_follows_pytorchs_loss_and_plots_it(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    pytest.importorskip("matplotlib")
    import pydnn.torch

    example = runpy.run_path(EXAMPLES / "train_gru.py")
    ours, theirs = example["train"](pydnn.torch.GRU, 300), example["train"](torch.nn.GRU, 40)
    assert ours[:40] == pytest.approx(theirs, rel=1e-3)
    assert max(ours[-10:]) < example["GUESSING"] / 10

    lines = example["plot"](ours[:40], theirs).axes[0].lines
    drawn = {line.get_label(): list(line.get_ydata()) for line in lines}
    assert (drawn["pydnn.torch.GRU"], drawn["torch.nn.GRU"]) == (ours[:40], theirs)
    monkeypatch.setattr(sys, "argv", ["train_gru.py", "--steps=3", f"--plot={tmp_path}/loss.png"])
    example["main"]()
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_two_gloo_processes_reach_the_weights_of_one(tmp_path):
    torch = pytest.importorskip("torch")
    script, steps = EXAMPLES / "train_distributed.py", 20
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    place = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    subprocess.run(
        [*launcher, *place, script, f"--steps={steps}", f"--save={tmp_path / 'two.pt'}"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        check=True,
        timeout=240,
    )

    example = runpy.run_path(script)
    torch.manual_seed(0)
    model = example["Estimator"]()
    start = model.gru.weight_hh_l0.detach().clone()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for _ in range(steps):
        waves, frequency = example["draw_batch"]()
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(waves), frequency).backward()
        optimizer.step()
    assert (model.gru.weight_hh_l0 - start).abs().max() > 1e-3
    two = torch.load(tmp_path / "two.pt")
    torch.testing.assert_close(two, model.state_dict(), rtol=0, atol=1e-6)


def test_a_cell_of_one_s_own_gives_the_same_numbers_from_c(tmp_path):
    pytest.importorskip("torch"), pytest.importorskip("onnx")
    if not shutil.which("cc"):
        pytest.skip("no C compiler")
    command = [sys.executable, "-W", "error:pydnn.torch.scan", EXAMPLES / "own_cell.py", tmp_path]
    words = subprocess.check_output(command, text=True).replace(",", "").split()
    assert float(words[2]) < float(words[-1]) / 2
    sources, program = [EXAMPLES / "own_cell.c", tmp_path / "smoother.o"], tmp_path / "smoother"
    subprocess.run(["cc", "-Wall", "-Werror", f"-I{tmp_path}", *sources, "-o", program], check=True)
    noisy, want = ((tmp_path / f"{name}.txt").read_text() for name in ("noisy", "smoothed"))
    got = subprocess.check_output([program], input=noisy, text=True)
    assert [*map(float, got.split())] == pytest.approx([*map(float, want.split())], abs=2e-5)
    assert subprocess.run([program], input=b"1 x", capture_output=True).returncode == 1


def test_a_causal_denoiser_goes_from_training_to_a_c_program(tmp_path):
    exports = pytest.importorskip("tests.support.exports")
    source = (EXAMPLES / "causal_denoiser.py").read_text("utf-8")
    script = "\n".join(re.findall(r"^    ((?:python|pydnn|cc|\./).*)", source, re.M))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    (tmp_path / "docs").symlink_to(EXAMPLES.parent)
    words = (
        exports.sh("bash", "-ec", script, cwd=tmp_path, env=environment).replace(",", "").split()
    )
    assert float(words[2]) < float(words[6]) / 4
    got, want = (np.fromfile(tmp_path / name, "f") for name in ("clean.raw", "build/clean.raw"))
    assert got.shape == (16_000,) and np.allclose(got, want, atol=1e-5)


def test_each_step_of_the_benchmark_compiles():
    pytest.importorskip("torch")
    from tests.support.torch_scans import compiled

    for make in runpy.run_path(EXAMPLES.parents[1] / "benchmarks" / "steps.py")["WORKLOADS"]:
        assert len(compiled(*make(T=3, N=2)[:3])[1]) == 3
