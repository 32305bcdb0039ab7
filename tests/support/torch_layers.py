"""Running a pydnn.torch module and its torch.nn twin alike. Import it after importorskip."""

import torch
from torch.nn.utils.rnn import PackedSequence

import pydnn.torch


def twins(kind, *args, **options):
    """Ours and PyTorch's, with the same weights."""
    torch.manual_seed(0)
    theirs = getattr(torch.nn, kind)(*args, **options)
    ours = getattr(pydnn.torch, kind)(*args, **options)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def random_state(module, *rows):
    count = module.num_layers * (1 + module.bidirectional)
    h, c = (
        torch.randn(count, *rows, width, dtype=module.weight_ih_l0.dtype, requires_grad=True)
        for width in (module.proj_size or module.hidden_size, module.hidden_size)
    )
    return (h, c) if module.mode == "LSTM" else h


def leaves(value):
    if isinstance(value, PackedSequence):
        return [value.data]
    if isinstance(value, tuple | list):
        return [leaf for part in value for leaf in leaves(part)]
    return [] if value is None else [value]


def results(module, *args, call=None):
    """Every output, then the gradient of every input and parameter under a seeded loss."""
    torch.manual_seed(1)
    outputs = leaves((module if call is None else call)(*args))
    grads = [torch.randn(output.shape).to(output.dtype) for output in outputs]
    inputs = [tensor for tensor in (*leaves(args), *module.parameters()) if tensor.requires_grad]
    return [*outputs, *torch.autograd.grad(outputs, inputs, grads)]


def assert_agree(got, want, tolerance=1e-5):
    """Each tensor within `tolerance` of its twin's largest value."""
    for ours, theirs in zip(leaves(got), leaves(want), strict=True):
        largest = theirs.abs().max().item() if theirs.numel() else 0
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * largest)
