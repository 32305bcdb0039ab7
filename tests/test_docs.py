"""The examples in the README and the docs run, and their links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language, with_frameworks):
    """Blocks fenced as `LANGUAGE frameworks` run only in the tests that have them."""
    mark = "(?: frameworks)?" if with_frameworks else ""
    return re.findall(rf"^```{language}{mark}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def programs(page, with_frameworks):
    return blocks(page, "python", with_frameworks)


def commands(page, with_frameworks):
    text = "".join(blocks(page, "sh", with_frameworks)).replace("\\\n", " ")
    return re.findall(r"^(?:\./run |benchdnn )(.*)", text, re.M)


def pages_with(examples):
    for page in PAGES:
        if plain := examples(page, False):
            yield pytest.param(page, False, id=page.name)
        if examples(page, True) != plain:
            yield pytest.param(page, True, id=f"{page.name}+", marks=pytest.mark.frameworks)


def run(arguments, folder):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, f"{arguments}\n{done.stdout}{done.stderr}"
    return done.stdout


@pytest.mark.parametrize(("page", "with_frameworks"), list(pages_with(programs)))
def test_python_examples(page, with_frameworks, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(programs(page, with_frameworks)), "utf-8")
    run(["page.py"], tmp_path)


@pytest.mark.parametrize(("page", "with_frameworks"), list(pages_with(commands)))
def test_benchdnn_examples(page, with_frameworks, tmp_path):
    for line in commands(page, with_frameworks):
        output = run(["-m", "benchdnn", *shlex.split(line, comments=True)], tmp_path)
        assert " passed:0 " not in output or " listed:0" not in output, f"nothing ran: {line}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.S)
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
