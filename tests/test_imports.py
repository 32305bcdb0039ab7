"""Imports point one way."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

# From the bottom up, for each folder. Those on one level do not know each other.
LEVELS = {
    "": ["pydnn", "benchdnn"],
    "pydnn": [
        "core", "codegen", "graph", "frontends", "lower", "scan", "rnn ops wavegru",
        "__init__", "testing", "layers", "fixed", "torch onnx", "cli", "__main__",
    ],
    "pydnn.codegen": [
        "machine abi locks", "cache host", "dsl", "compile", "gemm", "program", "runtime export",
    ],
    "pydnn.graph": [
        "node", "graph denormals", "operators listing evaluation work",
        "composite cells derivative",
        "passes streaming __init__",
    ],
    "pydnn.frontends": ["einsum", "tracing onnx"],
    "pydnn.lower": [
        "emit", "nests", "scans", "quantization", "pipeline scan_steps systems", "loops",
        "control", "graphs", "model",
    ],
}  # fmt: skip
HOST = ("pydnn.codegen.host", "pydnn.codegen.runtime")
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for top in ("pydnn", "benchdnn")
    for path in (ROOT / top).rglob("*.py")
}


def imported_by(module):
    for node in ast.walk(ast.parse(FILES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in FILES else node.module


IMPORTS = {module: set(imported_by(module)) for module in FILES}


def level(folder, module):
    """Of the part of a folder that holds the module."""
    name = module.removeprefix(folder).lstrip(".").partition(".")[0] or "__init__"
    return name, next(n for n, names in enumerate(LEVELS[folder]) if name in names.split())


@pytest.mark.parametrize("folder", LEVELS)
def test_imports_point_down(folder):
    inside = {module for module in FILES if f"{module}.".startswith(folder and f"{folder}.")}
    upward = [
        (module, other)
        for module in inside
        for other in IMPORTS[module] & inside
        for ours, theirs in [(level(folder, module), level(folder, other))]
        if ours != theirs and theirs[1] >= ours[1]
    ]
    assert upward == []


def test_planning_does_not_know_the_host():
    planners = ("pydnn.lower", "pydnn.graph", "pydnn.codegen.program", "pydnn.codegen.gemm")
    for module in (module for module in FILES if module.startswith(planners)):
        assert not [x for x in IMPORTS[module] if x.startswith(HOST)], module


def test_a_class_has_a_name_of_its_own():
    """Users, and the pickles that they keep, know two of each of these by their modules."""
    public = {"Cell", "Stack"}
    names = Counter(
        node.name.lstrip("_")
        for path in FILES.values()
        for node in ast.parse(path.read_text("utf-8")).body
        if isinstance(node, ast.ClassDef)
    )
    assert {name for name, count in names.items() if count > 1} == public


def test_no_modules_import_each_other():
    graph = {module: others & FILES.keys() for module, others in IMPORTS.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(FILES)


def test_references_and_kernels_share_no_code():
    for module, others in IMPORTS.items():
        if "ref" in module.split("."):
            assert not [o for o in others if {"jit", "codegen"} & set(o.split("."))], module
        if "jit" in module.split("."):
            assert not [o for o in others if "ref" in o.split(".")], module


def test_only_the_compiler_knows_llvmlite():
    users = {m for m, others in IMPORTS.items() if any(o.startswith("llvmlite") for o in others)}
    assert users == {f"pydnn.codegen.{m}" for m in ("compile.compiler", "host")}
