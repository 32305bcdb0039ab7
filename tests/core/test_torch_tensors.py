"""PyTorch's tensors as arguments: their memory can move, and need not hold their values."""

import numpy as np
import pytest

import pydnn
import pydnn.layers
from pydnn import InvalidArguments

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.frameworks

MOVES = {
    "shared": lambda t: t.share_memory_(),
    "data": lambda t: setattr(t, "data", t.clone()),
    "set": lambda t: t.set_(t.clone()),
    "grown_and_shrunk": lambda t: t.resize_(4096, 64).resize_(64, 64),
    "transposed": lambda t: t.t_(),
}


def relu(x, impl=None):
    return pydnn.relu_pd(pydnn.ReluDesc(x), impl=impl).create()


@pytest.mark.parametrize("impl", ["jit", "ref"])
@pytest.mark.parametrize("move", MOVES)
def test_a_bound_call_follows_its_tensors(move, impl):
    x, y = torch.zeros(64, 64), torch.zeros(64, 64)
    into_y, into_own = relu(x, impl).bind(src=x, dst=y), relu(x, impl).bind(src=x)
    own = into_own()["dst"]
    MOVES[move](x), MOVES[move](y)
    x.copy_(torch.arange(-2048, 2048).reshape(64, 64))
    np.testing.assert_array_equal(into_y()["dst"], x.relu())
    assert into_own()["dst"] is own
    np.testing.assert_array_equal(own, x.relu())
    assert y.equal(x.relu())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: t.resize_(4096, 64), "shape"),
        (lambda t: t.resize_(2, 64), "shape"),
        (lambda t: setattr(t, "data", t.double()), "type f32"),
        (lambda t: t.untyped_storage().resize_(0), "a tensor with memory"),
    ],
)
def test_a_bound_tensor_that_no_longer_fits_is_refused(spoil, message):
    x = torch.ones(65, 64)[1:]
    call = relu(x).bind(src=x)
    spoil(x)
    for _ in range(2):
        with pytest.raises(InvalidArguments, match=f"src: expected {message}"):
            call()
    x.data = torch.full((64, 64), 3.0)
    assert (call()["dst"] == 3).all()


def test_lazily_negated_and_conjugated_tensors_are_refused():
    conjugate, plain = torch.ones(2, 5, dtype=torch.complex64).conj(), np.ones((2, 5), "f")
    layer = pydnn.layers.from_torch(torch.nn.GRU(5, 5))
    for use in (
        lambda x: relu(plain).execute(src=x),
        lambda x: relu(plain).bind(src=plain, dst=x),
        lambda x: pydnn.reorder(x, pydnn.MemoryDesc((2, 5))),
        layer,
    ):
        with pytest.raises(InvalidArguments, match="lazily negated"):
            use(conjugate.imag)
        with pytest.raises(InvalidArguments, match="conjugate"):
            use(conjugate)


def test_a_module_reads_lazily_negated_tensors_with_their_sign():
    import pydnn.torch

    def results(module):
        y, _ = module(x, h)
        return y, torch.autograd.grad(y, [*module.parameters()], dy)

    ours, theirs = pydnn.torch.GRU(5, 5), torch.nn.GRU(5, 5)
    ours.load_state_dict(theirs.state_dict())
    x, h, dy = (torch.randn(T, 2, 5, dtype=torch.complex64).conj().imag for T in (3, 1, 3))
    torch.testing.assert_close(results(ours), results(theirs))
    with torch.no_grad():
        torch.testing.assert_close(ours(x, h), theirs(x, h))
