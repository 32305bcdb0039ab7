"""The cells compute what torch.nn's do."""

import inspect

import pytest

torch = pytest.importorskip("torch")

import pydnn.torch  # noqa: E402
from tests.support.torch_layers import assert_agree, leaves, results, twins  # noqa: E402

pytestmark = pytest.mark.frameworks

CELLS = pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("GRUCell", {}),
        ("LSTMCell", {}),
        ("LSTMCell", {"bias": False}),
        ("RNNCell", {}),
        ("RNNCell", {"nonlinearity": "relu"}),
    ],
)


def unrolled(cell):
    def call(x, state=None):
        outputs = []
        for frame in x:
            state = cell(frame, state)
            outputs.append(leaves(state)[0])
        return torch.stack(outputs), state

    return call


@pytest.mark.parametrize("kind", ["GRUCell", "LSTMCell", "RNNCell"])
def test_signatures_and_initial_weights(kind):
    modules = []
    for package in (pydnn.torch, torch.nn):
        torch.manual_seed(3)
        modules.append(getattr(package, kind)(3, 4))
    ours, theirs = modules
    assert inspect.signature(type(ours)) == inspect.signature(type(theirs))
    assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)
    assert repr(ours) == repr(theirs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@CELLS
@pytest.mark.parametrize("rows", [(), (1,), (11,), (0,)])
def test_a_loop_gives_the_same_values_and_gradients(kind, options, rows):
    (ours, theirs), x = twins(kind, 5, 19, **options), torch.randn(6, *rows, 5, requires_grad=True)
    assert_agree(*(results(cell, x, call=unrolled(cell)) for cell in (ours, theirs)))
    with torch.no_grad():
        assert_agree(unrolled(ours)(x), unrolled(theirs)(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_any_strides_and_a_learned_first_state(dtype):
    ours, theirs = twins("LSTMCell", 5, 19, dtype=dtype)
    x = torch.randn(5, 3, 4, dtype=dtype).permute(2, 1, 0)
    first = torch.randn(19, dtype=dtype, requires_grad=True)

    def call(cell):
        return lambda x, first: unrolled(cell)(x, (first.expand(3, 19), first.expand(3, 19)))

    assert_agree(*(results(cell, x, first, call=call(cell)) for cell in (ours, theirs)))


@pytest.mark.parametrize(
    "args",
    [
        (torch.zeros(2, 4),),
        (torch.zeros(1, 2, 5),),
        (torch.zeros(2, 5), torch.zeros(3, 19)),
        (torch.zeros(2, 5), torch.zeros(2, 18)),
        (torch.zeros(2, 5).double(),),
    ],
)
def test_errors_are_pytorchs(args):
    messages = []
    for cell in twins("GRUCell", 5, 19):
        with pytest.raises((RuntimeError, ValueError)) as caught:
            cell(*args)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]
