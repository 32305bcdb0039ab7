"""The public names and signatures, pinned in data/public_api.txt. A pin may grow, never shrink."""

import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import numpy as np
import pytest

import pydnn

ROOT = Path(__file__).parent.parent
PINS = {
    line.partition("(")[0]: line
    for line in (ROOT / "tests/data/public_api.txt").read_text("utf-8").splitlines()
    if line
}
MODULES = ["pydnn", "pydnn.layers", "pydnn.testing", "pydnn.fixed"]
ADAPTERS = ["pydnn.torch", "pydnn.onnx"]

each_module = pytest.mark.parametrize(
    "module", [*MODULES, *(pytest.param(name, marks=pytest.mark.frameworks) for name in ADAPTERS)]
)


def described(name, thing):
    """The name, with the parameters that it has in this package."""
    function = thing.__init__ if inspect.isclass(thing) else thing
    home = getattr(function, "__module__", "") if inspect.isroutine(function) else ""
    if inspect.isabstract(thing) or not home.startswith("pydnn") or not callable(thing):
        return name
    parameters = inspect.signature(thing).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def pins_in(module):
    """Names without the module's, such as `Layer` and `Layer.run`."""
    inner = tuple(f"{other}." for other in MODULES + ADAPTERS if other.startswith(f"{module}."))
    return [
        name.removeprefix(f"{module}.")
        for name in PINS
        if name.startswith(f"{module}.") and not name.startswith(inner)
    ]


@each_module
def test_names(module):
    pinned = [name for name in pins_in(module) if "." not in name]
    assert sorted(importlib.import_module(module).__all__) == sorted(pinned)


@each_module
def test_signatures(module):
    for name in pins_in(module):
        thing = pkgutil.resolve_name(f"{module}:{name}")
        assert described(f"{module}.{name}", thing) == PINS[f"{module}.{name}"]


def test_what_the_public_functions_return():
    rnn_pd = pydnn.rnn_fwd_pd(pydnn.RnnDesc.from_sizes("gru", T=1, MB=1, SLC=1, DIC=1), impl="ref")
    pd = pydnn.relu_pd(pydnn.ReluDesc(np.zeros(1, np.float32)), impl="ref")
    objects = {"rnn_pd": rnn_pd, "pd": pd, "primitive": pd.create()}
    for name in PINS:
        if not name.startswith("pydnn."):
            owner, member = name.split(".")
            assert described(name, getattr(objects[owner], member)) == PINS[name]


@pytest.mark.parametrize("module", MODULES + ADAPTERS)
def test_the_reference_mentions_each_name(module):
    page = (ROOT / "docs/api.md").read_text("utf-8")
    section = page.partition(f"\n## `{module}`\n")[2].partition("\n## ")[0]
    mentioned = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", section))))
    assert {name.rpartition(".")[2] for name in pins_in(module)} - mentioned == set()
