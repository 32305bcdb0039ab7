"""Imports point one way."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parent.parent

# From the bottom up. Packages on one level do not know each other.
LEVELS = [
    ["pydnn.core"],
    ["pydnn.codegen"],
    ["pydnn.graph"],
    ["pydnn.rnn", "pydnn.scan", "pydnn.ops", "pydnn.wavegru"],
    ["pydnn"],
    ["pydnn.testing"],
    ["pydnn.layers"],
    ["pydnn.fixed"],
    ["pydnn.torch", "pydnn.onnx"],
    ["benchdnn"],
]
LEVEL = {package: level for level, packages in enumerate(LEVELS) for package in packages}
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


def package_of(module):
    return max((p for p in LEVEL if f"{module}.".startswith(f"{p}.")), key=len)


def test_packages_import_only_from_below():
    upward = [
        (module, other)
        for module, others in IMPORTS.items()
        for other in others & FILES.keys()
        if package_of(other) != package_of(module)
        and LEVEL[package_of(other)] >= LEVEL[package_of(module)]
    ]
    assert upward == []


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
    assert users == {"pydnn.codegen.compile.compiler", "pydnn.codegen.isa"}
