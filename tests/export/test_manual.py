"""The manual's exports, from the model's file to the programs' output."""

import os
import sys
from pathlib import Path

import pytest

from tests.test_docs import ROOT, blocks, programs

pytestmark = pytest.mark.frameworks
exports = pytest.importorskip("tests.support.exports")


def run_page(page, folder):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    exports.sh(sys.executable, "-c", programs(page, True)[0], cwd=folder)
    for language, file in ("c", "main.c"), ("js", "main.mjs"):
        (folder / file).write_text("".join(blocks(page, language, False)))
    script = "".join(blocks(page, "sh export", False))
    return exports.sh("bash", "-ec", script, cwd=folder, env=environment).splitlines()


def test_the_readme(tmp_path):
    run_page(ROOT / "README.md", tmp_path)
    assert {"model.o", "model.wasm"} <= {file.name for file in (tmp_path / "build").iterdir()}


def test_both_commands_tell_what_8_bits_cost(tmp_path):
    lines = run_page(ROOT / "docs" / "int8.md", tmp_path)
    assert sum("against f32, on your inputs" in line for line in lines) == 2


def test_an_offline_model_exports_as_a_stream(tmp_path):
    run_page(ROOT / "docs" / "streams.md", tmp_path)
    assert "offline_out_y_DELAY 2" in (tmp_path / "build" / "offline.h").read_text()


def test_the_c_program_and_the_script_agree(tmp_path):
    lines = run_page(ROOT / "docs" / "export.md", tmp_path)
    from_c, from_javascript = lines[lines.index("passed") - 3], lines[-1]
    assert float(from_c) == pytest.approx(float(from_javascript), abs=1e-5) != 0
