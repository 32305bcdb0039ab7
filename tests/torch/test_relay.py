"""Calls that share weights hand their gradients to each other. Nobody may be able to tell."""

import pytest

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

from pydnn.torch import relay  # noqa: E402
from tests.support.torch_layers import assert_agree, twins  # noqa: E402

pytestmark = pytest.mark.frameworks


def states(cell, x, h=None):
    found = []
    for frame in x:
        found.append(h := cell(frame, None if h is None else h * 0.9))
    return found


def only_some_steps(cell, x):
    early, unused, late = states(cell, x), states(cell, x), states(cell, x)
    (early[1].sum() + late[2].square().sum()).backward()
    return unused


def twice_and_in_parts(cell, x):
    found = states(cell, x)
    (first,) = torch.autograd.grad(found[3].sum(), found[1], retain_graph=True)
    (second,) = torch.autograd.grad(found[3].sum(), cell.weight_hh, retain_graph=True)
    found[2].sum().backward(retain_graph=True)
    found[3].sum().backward(inputs=[cell.bias_ih, found[0]])
    return first, second


def truncated(cell, x):
    found = states(cell, x)
    states(cell, x, found[-1].detach())[-1].sum().backward()
    found[-1].sum().backward()


def frozen_on_the_way(cell, x):
    h = states(cell, x)[-1]
    cell.weight_ih.requires_grad_(False)
    h = states(cell, x, h)[-1]
    cell.weight_ih.requires_grad_(True)
    states(cell, x, h)[-1].sum().backward()


def with_other_weights_between(cell, x):
    h = states(cell, x)[-1]
    h = torch.func.functional_call(cell, {"weight_hh": cell.weight_hh * 2}, (x[0], h))
    states(cell, x, h)[-1].sum().backward()


def checkpointed(cell, x):
    h = states(cell, x)[-1]
    for reenters in (True, False):
        h = checkpoint(lambda h: states(cell, x, h)[-1], h, use_reentrant=reenters)
    states(cell, x, h)[-1].sum().backward()


def with_a_hook(cell, x):
    seen = []
    cell.weight_hh.register_hook(lambda grad: seen.append(grad.clone()))
    states(cell, x)[-1].sum().backward()
    return seen


def after_a_failure(cell, x):
    found = states(cell, x)
    hook = found[1].register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        found[3].sum().backward(retain_graph=True)
    hook.remove()
    found[3].sum().backward()


def with_a_step_off_the_kernels(cell, x):
    def transposed(tensor):
        return tensor.t().contiguous().t()

    with torch.autograd.graph.saved_tensors_hooks(transposed, transposed):
        h = cell(x[0])
    states(cell, x, h)[-1].sum().backward()


@pytest.mark.parametrize(
    "train",
    [
        only_some_steps,
        twice_and_in_parts,
        truncated,
        frozen_on_the_way,
        with_other_weights_between,
        checkpointed,
        with_a_hook,
        after_a_failure,
        with_a_step_off_the_kernels,
    ],
)
def test_gradients_are_pytorchs(train, monkeypatch):
    handed, hand_on = [], relay.hand_on
    monkeypatch.setattr(relay, "hand_on", lambda *a: handed.append(hand_on(*a)) or handed[-1])
    cells, x = twins("GRUCell", 5, 19), torch.randn(4, 3, 5)
    got, want = ([train(cell, x), *(p.grad for p in cell.parameters())] for cell in cells)
    assert_agree(got, want)
    assert any(handed)
