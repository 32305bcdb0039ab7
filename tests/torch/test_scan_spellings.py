"""Each of PyTorch's spellings means, in a scan, what it means in a loop."""

# ruff: noqa: E402, E501

import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.frameworks

import torch.nn.functional as F  # noqa: F401  # for the expressions
from torch import nn

from tests.support.torch_scans import assert_as_loop, drawn

T, N, H = 2, 3, 4

# Of h and x [N, H], a matrix W [H, H], a vector b [H], and weights by head, R [2, 2, 2].
EXPRESSIONS = """
h + x - h * x / (2 + x * x) + 1 - (3 - h) + 2 / (h * h + 1) - h / 3 + (-h) + (+x)
b + h + (b - x) + b * h + b / (x * x + 1) + W[0] ** 2 * h
torch.add(h, x, alpha=2) + torch.sub(h, b, alpha=0.5) + h.mul(x).div(3) + torch.rsub(h, 2)
h ** 2 + h ** 3 + (h * h + 1) ** -0.5 + 2 ** x + (h * h + 1) ** x + h.abs().pow(1.5)
(h > x) * h + (h <= 0.1) * x + (h >= b).float() + (0 < h).to(h.dtype) + (h == x) + (h != x)
torch.where((h > 0) & (x < 0) | ~(h > x) ^ (x > 1), h, x) + h.where(x > 0, b)
torch.where(torch.logical_and(h > 0, torch.logical_not(x > 0)), h, 0.5) + x.masked_fill(h > 0, 2)
h.exp() + h.expm1() + (h * h + 1).log() + h.square().log1p() + h.sinh() + h.cosh()
h.sin() + x.cos() + h.tanh() + h.sigmoid() + h.erf() + torch.special.expit(x) + h.sign() * x
(h * h + 1).sqrt() + (x * x + 1).rsqrt() + (2 + h * h).reciprocal() + abs(h) + h.neg()
torch.maximum(h, x) + torch.minimum(h, b) + torch.max(h, x) + torch.logaddexp(h, x)
h.clamp(-0.5, 0.5) + x.clip(min=0) + h.clamp(max=b) + x.clamp_min(0.1) + x.clamp_max(0.1)
torch.lerp(h, x, b) + h.lerp(x, 0.25) + torch.addcmul(b, h, x, value=2) + h.addcdiv(x, b * b + 1)
h.sum(-1, keepdim=True) + x.mean(1)[:, None] + h.amax(-1, True) + h.amin(axis=1, keepdims=True)
h.var(-1, keepdim=True) + x.std(-1, unbiased=False, keepdim=True) + h.var(1, correction=2)[:, None]
h.norm(dim=-1) + torch.linalg.norm(x, dim=1) + torch.linalg.vector_norm(h, 1, -1) + x.logsumexp(1)
h.max(-1).values + x.min(1)[0] + h.max(-1).indices + (h > 0).sum(-1) + (x > 0).any(1) + (h > -1).all(1)
h @ W + x @ W.T + (W @ h.T).T + torch.mm(h, W.t()) + torch.addmm(b, x, W, alpha=2)
F.linear(h, W) + F.linear(x, W, b) + (h @ b)[:, None] + torch.mv(x, b).unsqueeze(1)
torch.einsum("nhi,hij->nhj", h.view(N, 2, 2), R) + torch.einsum("ni,nj->nij", h[:, :2], x[:, 2:])
torch.bmm(h.view(-1, 2, 2).transpose(0, 1), R).transpose(0, 1) + h.view(N, 2, 2) @ x.view(N, 2, 2).mT
torch.cat([x, h], -1) @ torch.cat([W, W]) + torch.stack([h, x], 1).sum(1) + torch.stack([h, x])[1]
torch.cat(h.chunk(3, 1)[::-1], 1) + torch.cat(x.split([1, 3], dim=-1)[::-1], dim=1) + h.flip(-1)
torch.cat([h[:, 1:], torch.zeros(N, 1)], 1) + torch.stack(x.unbind(1)[::-1], -1) + h[..., ::2].repeat(1, 2)
h.unflatten(1, (2, 2)).permute(0, 2, 1).flatten(1) + x.reshape(x.shape[0], 1, -1).squeeze(1)
h.narrow(1, -2, 2) + x.select(1, -1)[:, None] + h[:, :1].expand(-1, 2) + b[:2].expand_as(h[:, 2:])
h.movedim(0, 1).contiguous().swapaxes(0, 1).clone().view_as(x) + h.detach() * x + x.data * h
torch.zeros_like(h) + torch.ones_like(x) * h + torch.full_like(h, 2) + h.new_ones(h.size(0), H) * x
h * h.shape[0] + x / len(x) + h.numel() + h.dim() + torch.ones(H, device=h.device, dtype=h.dtype)
F.relu(h) + x.relu() + F.relu6(4 * h) + F.leaky_relu(h, 0.2) + F.elu(x, 0.5) + F.selu(h) + F.celu(x, 2)
F.gelu(h) + F.gelu(x, approximate="tanh") + F.silu(h) + F.mish(x) + F.softsign(h) + F.logsigmoid(x)
F.softplus(h) + F.softplus(x, 2, 1) + F.hardtanh(h, -0.5, 0.3) + F.prelu(x, b) + F.hardswish(h)
F.softmax(h, -1) + x.softmax(1) + F.log_softmax(h, dim=1) + F.normalize(x) + F.glu(torch.cat([h, x], 1))
F.layer_norm(h, (H,), b, b) + F.layer_norm(x, x.shape[-1:]) + F.rms_norm(h, (H,), b, 1e-3)
F.rms_norm(x, (H,)) + F.group_norm(h, 2, b, b) + F.dropout(h, 0.5, training=False) + b.type_as(h)
(h * 1).mul_(x).add_(b).sigmoid_() + F.relu(h + x, inplace=True) + (h + 0).clamp_(min=0)
h > x
h - x.mean(0) + h / (1 + h.abs().sum()) + (h @ x.T).sum(1, keepdim=True) + x.reshape(-1).flip(0).view(N, H)
h[torch.arange(N), x.argmax(1)][:, None] + h[range(N), (x > 0).sum(1) - 1, None] + W[h.argmin(1)] + h[:, [3, 0, 0, -1]]
R[(h[:, 0] > 0).long(), :, (x[:, 0] > 0).long()] + h.view(N, 2, 2)[:, torch.tensor([1, 0]), [0, 0]] + W[:N, :2][torch.arange(N), (h[:, 1] > 0).long()][:, None]
torch.zeros(N, H).scatter_(1, h.argmax(1, True), 1) * x + torch.zeros(N, H).add_(h).mul_(x) + h.new_zeros(N, H).copy_(x)
(h * 1).unsqueeze_(0).transpose_(1, 2).squeeze_(0).T + h.type(x.type()) + x.float().tanh().float().round() + (h == None)
h.prod(1, True) + x.cumprod(-1) + h.nan_to_num() + F.softmin(h, 1) + F.tanhshrink(x) + F.cosine_similarity(h, x)[:, None]
h.repeat_interleave(2, 1)[:, 2:6] + h.detach().heaviside(x.detach()) + h.sum(1, dtype=torch.float64)[:, None] + (h.T @ x).trace()
F.mse_loss(h, x, reduction="none") + F.l1_loss(h, x) + F.binary_cross_entropy_with_logits(h, x.sigmoid(), reduction="none")
F.max_pool2d(h.view(N, 1, 2, 2), 2, 1, 1).flatten(1)[:, 2:6] + F.avg_pool1d(x[:, None], 3, 1, 1)[:, 0]
F.conv2d(h.view(N, 1, 2, 2), W.view(4, 1, 2, 2), b, padding="same", dilation=2).sum(1) + F.conv_transpose2d(x.view(N, 4, 1, 1), W.view(4, 1, 2, 2))[:, 0]
F.conv1d(h.view(N, 2, 2), R.view(4, 1, 2), groups=2, padding=1).sum(2) + F.conv1d(x, W[:N, :N, None])
F.batch_norm(h, b.detach(), b.detach().exp(), b, b) + F.batch_norm(x, None, None, training=True)
F.scaled_dot_product_attention(h.view(N, 2, 2), x.view(N, 2, 2), R[0], is_causal=True) + F.scaled_dot_product_attention(h.view(N, 2, 2), R[1], R[0], x.view(N, 2, 2) > 0)
torch.einsum("ni,ij,nj->n", h, W, x) + torch.einsum("ni->n", h) + torch.linalg.solve(W + 3 * torch.eye(H), h.T).sum(0)
(torch.complex(h, x) @ torch.complex(W, W.T) * torch.polar(b, b) + 1j).sum(1).abs() + (h.to(torch.cdouble) * 2j).mean(1).imag
torch.distributions.Categorical(logits=h).log_prob(x.argmax(1)) + torch.distributions.Bernoulli(logits=h).log_prob((x > 0).double()).sum(1)
torch.distributions.Normal(h, b.exp()).log_prob(x) + torch.distributions.kl_divergence(*(torch.distributions.Normal(y, 2) for y in (h, x)))
"""

# Whole numbers meet every kink.
KINKS = """
F.relu(h) + h.abs() + F.leaky_relu(h, 0.2) + F.elu(h, 0.5) + F.hardtanh(h) + F.relu6(3 * h)
torch.maximum(h, x) + 3 * torch.minimum(h, x) + h.clamp(-1, 1) + h.clamp(min=0)
h.amax(-1) + 3 * h.max(-1).values + 5 * x.min(-1).values
(0 * h).norm(dim=-1) + (0 * h).std(-1) + F.normalize(h).sum(-1)
"""


def step_of(expression, **closed):
    return lambda h, x: (h + x, eval(expression, globals() | closed | {"h": h, "x": x}))


@pytest.mark.parametrize("expression", EXPRESSIONS.strip().splitlines())
def test_expression(expression):
    closed = {"W": drawn(H, H), "b": drawn(H), "R": drawn(2, 2, 2)}
    torch.set_default_dtype(torch.float64)
    try:
        step = step_of(expression.replace(".float()", ".double()"), **closed)
        assert_as_loop(step, drawn(N, H), drawn(T, N, H), closed.values())
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("expression", KINKS.strip().splitlines())
def test_gradients_at_kinks(expression):
    h, xs = (torch.randint(-1, 2, shape).double().requires_grad_() for shape in ((9, H), (T, 9, H)))
    assert_as_loop(step_of(expression), h, xs)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    "kind", [nn.GRUCell, nn.RNNCell, lambda *a: nn.RNNCell(*a, "relu"), nn.LSTMCell]
)
def test_cells(kind, bias):
    cell, context = kind(5, H, bias).double(), drawn(N, 5)
    state = (drawn(N, H), drawn(N, H)) if kind is nn.LSTMCell else drawn(N, H)

    def step(state, x):
        state = cell(context, cell(x, state))
        return state, (state, cell(x))

    assert_as_loop(step, state, drawn(T, N, 5), [*cell.parameters(), context])


def test_modules():
    linear = nn.utils.parametrizations.weight_norm(nn.Linear(H, H))
    layers = [nn.Linear(2 * H, H), nn.LayerNorm(H), nn.ReLU(inplace=True), linear, nn.RMSNorm(H)]
    body = nn.Sequential(*layers, nn.Dropout().eval(), nn.Identity(), nn.GELU(), nn.Tanh()).double()
    xs = drawn(T, N, H)
    assert_as_loop(
        lambda h, x: (body(torch.cat([x, h], -1)), h), drawn(N, H), xs, body.parameters()
    )


def test_writes_into_temporaries():
    def step(h, x):
        z, scale = h * x, torch.ones(H, dtype=h.dtype)
        scale[1:] *= 2
        z += x
        z[:, :2] = h[:, 2:]
        z[:, 3] -= x[:, 0]
        with torch.no_grad():
            level = z.abs().mean(-1, keepdim=True)
        return z * scale / level, None

    assert_as_loop(step, drawn(N, H), drawn(T, N, H))
