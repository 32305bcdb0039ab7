"""ONNX's own node tests, for every operator that pydnn has."""

import importlib
import pkgutil
import re
import warnings

import numpy as np
import pytest

import pydnn
from tests.conftest import ROOT

pytestmark = pytest.mark.frameworks
onnx = pytest.importorskip("onnx")
OPERATORS = pytest.importorskip("pydnn.frontends.onnx.table").OPERATORS
meaning = pytest.importorskip("pydnn.onnx.reference").meaning

STANDARD = [name for name in OPERATORS if onnx.defs.has(name)]
# Some that pydnn has only through their function bodies.
FUNCTIONS = ["Celu", "CenterCropPad", "MeanVarianceNormalization", "Mish", "ThresholdedRelu"]
# These have no cases of their own, or ones that take seconds to make. Other tests have them.
WITHOUT_CASES = {
    "ConcatFromSequence", "GlobalLpPool", "LpPool", "SequenceAt", "SequenceConstruct",
    "SequenceEmpty", "SequenceLength", "Optional", "Bernoulli", "Multinomial", "RandomNormal",
    "RandomNormalLike", "RandomUniform", "RandomUniformLike",
}  # fmt: skip
# ONNX Runtime and PyTorch leave what a window overhangs out of the count. This case counts it.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
LACKED = re.compile(r"the type |with to=|cast to bfloat16|'cubic'|antialias|training mode")
# Where the exact result is 0, these expect the rounding errors of another algorithm.
NOISE = {"DFT": 1e-3, "STFT": 1e-3}
NATIVE_CASES = 3
"""Of each operator, this many run on generated code, and all on the graph's meaning in NumPy."""


def cases_of(op):
    """Importing a module makes its cases."""
    names = op.lower(), op.lower().removesuffix("ization"), f"{op.lower()}op"
    with warnings.catch_warnings(action="ignore"):
        package = importlib.import_module("onnx.backend.test.case.node")
        for module in pkgutil.iter_modules(package.__path__):
            if module.name.replace("_", "") in names:
                importlib.import_module(f"{package.__name__}.{module.name}")
    return [
        case
        for case in package._NodeTestCases
        if case.model.graph.node[-1].op_type == op
        and "_expanded" not in case.name
        and case.name != DISPUTED
    ]


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def assert_same(got, want, case, noise):
    if isinstance(want, list | tuple):
        for ours, theirs in zip(got, want, strict=True):
            assert_same(ours, theirs, case, noise)
        return
    want = np.asarray(as_array(want))
    assert (got.shape, got.dtype) == (want.shape, want.dtype), case.name
    if want.dtype.kind in "biu":
        np.testing.assert_array_equal(got, want, case.name)
    else:
        rtol = 2**-6 if want.dtype.name == "bfloat16" else case.rtol  # as ONNX's runner has it
        wide = got.astype("d"), want.astype("d")
        np.testing.assert_allclose(*wide, rtol, noise or case.atol, err_msg=case.name)


def check(case, run, noise):
    for inputs, want in case.data_sets:
        feeds = {
            port.name: as_array(x) for port, x in zip(case.model.graph.input, inputs, strict=False)
        }
        assert_same(run(feeds), want, case, noise)


@pytest.mark.parametrize("op", sorted({*STANDARD, *FUNCTIONS} - WITHOUT_CASES))
def test_node(op):
    passed = []
    for case in cases_of(op):
        try:
            check(case, meaning(case.model), NOISE.get(op))
            passed.append(case)
        except pydnn.Unimplemented as error:
            assert LACKED.search(str(error)), case.name
    assert passed
    for case in passed[:: -(-len(passed) // NATIVE_CASES)]:
        session = pydnn.onnx.InferenceSession(case.model)
        check(case, lambda feeds, session=session: session.run(None, feeds), NOISE.get(op))


def test_the_manual_lists_every_operator():
    section = (ROOT / "docs" / "onnx.md").read_text("utf-8").partition("| Family |")[2]
    rows = section.partition("\n\n")[0].splitlines()[2:]
    listed = [name for row in rows for name in row.split("|")[2].split()]
    assert {*listed} == {"Constant", *(x.rpartition(".")[2] for x in OPERATORS)}
