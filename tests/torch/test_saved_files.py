"""What the first release saved keeps opening. Never write data/saved_torch anew.

Its pickles name `pydnn.torch.modules`, and its exported programs the operator `pydnn::rnn_forward`.
"""

from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from tests.support.torch_layers import assert_agree, results  # noqa: E402

pytestmark = pytest.mark.frameworks

FOLDER = Path(__file__).parent.parent / "data" / "saved_torch"


@pytest.mark.parametrize("name", ["gru", "lstm", "rnn", "augru", "augru_reset_first"])
def test_a_pickled_module_computes_what_it_did(name):
    case = torch.load(FOLDER / "modules.pt", weights_only=False)[name]
    module = case["module"]
    assert repr(module).startswith(name.partition("_")[0].upper())
    with torch.no_grad():
        assert_agree(module(*case["args"]), case["results"])
    got = results(module, *case["args"])
    want = results(module.double(), *(x.double() for x in case["args"]))
    assert_agree(got, [tensor.float() for tensor in want])


@pytest.mark.parametrize("name", ["gru", "lstm", "augru"])
def test_an_exported_program_computes_what_it_did(name):
    """The GRU was exported with gradients on, and for any length."""
    case = torch.load(FOLDER / "programs.pt")[name]
    program = torch.export.load(FOLDER / f"{name}.pt2").module()
    assert_agree(program(*case["args"]), case["results"])


def test_the_schema_that_programs_name():
    assert str(torch.ops.pydnn.rnn_forward.default._schema) == (
        "pydnn::rnn_forward(str mode, Tensor? lengths, Tensor[] tensors, bool training) -> Tensor[]"
    )
