"""Every entry of the table of spellings, on generated code, against PyTorch on odd values."""

# ruff: noqa: E402

import itertools
import math

import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.frameworks

import torch.nn.functional as F  # noqa: F401  # for the expressions

from pydnn.torch.scanning import layers, moves, recorder, spellings
from tests.support.torch_scans import compiled, loop

FINITE = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0, 3.0, -3.0, 6.0, 15.0, -15.0, 1e-3, 0.3, -7.7]
ODD = [math.nan, math.inf, -math.inf, 1e30, -1e30, 88.5, -88.5, 2.0**24, -1e9, 1e-30]
WHOLE = [0, 1, -1, 2, 3, 15, 2**24 + 1, -(2**24) - 1, 2**30, 1_700_000_001]

# Of a and b [N, 4], which hold each pair of values, and a constant matrix W [4, 4].
ANY_TYPE = {
    "add": "torch.add(a, b, alpha=2); a + 1",
    "sub": "torch.sub(a, b, alpha=2); a - b",
    "rsub": "1 - a",
    "mul": "a * b; a * 0; 0.5 * a",
    "div": "a / b; a / 41; a / 0",
    "__rtruediv__": "3 / a",
    "floor_divide": "a.detach() // 3; a.detach() // -2; (small(a) // divisor(b)).detach()",
    "remainder": "a % 3; a % -2; a % divisor(b)",
    "fmod": "a.fmod(3); a.fmod(divisor(b))",
    "floor": "a.floor()",
    "ceil": "a.ceil()",
    "trunc": "a.trunc(); small(a).div(2, rounding_mode='trunc'); a.div(2, rounding_mode='floor')",
    "round": "a.round()",
    "isinf": "a.isinf()",
    "isfinite": "a.isfinite()",
    "argmax": "a.argmax(-1); a.argmax(1, True)",
    "argmin": "a.argmin(-1)",
    "cumsum": "a[:, :2].cumsum(1); (a > 0).cumsum(-1)",
    "copy": "a.clone().copy_(b[:, :1])",
    "fill": "a.clone().fill_(2)",
    "zero": "a.clone().zero_()",
    "roll": "a.roll(1, 1); a.roll(-6, -1); square(a).roll((1, 1), (1, 2))",
    "diag": "a + torch.diag(a.new_ones(4))[0]; square(a).diagonal(0, 1, 2)",
    "diag_embed": "a.diag_embed(); a.diag_embed(-1)",
    "diagonal": "square(a).diagonal(1, 1, 2); a.diag_embed(1).diagonal(-1, 2, 1)",
    "tril": "square(a).tril(); square(a).tril(-1)",
    "triu": "square(a).triu(1)",
    "gather": "a.gather(1, places(b))",
    "take_along_dim": "square(a).take_along_dim(places(b)[:, :1, None] % 2, 1)",
    "index_select": "a.index_select(1, torch.tensor([3, 0, 3]))",
    "scatter": "a.scatter(1, places(b)[:, :1], b[:, :1]); a.scatter(1, places(b), 2)",
    "scatter_add": "small(a).scatter_add(1, places(b), small(b))",
    "broadcast_tensors": "torch.broadcast_tensors(a[:, :1], b)[0]",
    "embedding": "F.embedding(places(a), W); F.embedding(places(a), W, 1)",
    "one_hot": "F.one_hot(places(a), 5)",
    "pad": "F.pad(a, (1, -1), value=2); F.pad(square(a), (0, 2, 1, 0))",
    "contiguous": "a.T.contiguous()",
    "conj": "a.conj()",
    "real": "a.real",
    "lt": "a < b; a < 0.5",
    "le": "a <= b",
    "gt": "a > b; a > 2**24",
    "ge": "a >= b",
    "eq": "a == b",
    "ne": "a != b",
    "clamp": "a.clamp(-1, 2); a.clamp(min=b); a.clamp(max=b); a.clamp(2, -1)",
    "clamp_min": "a.clamp_min(b); a.clamp_min(0)",
    "clamp_max": "a.clamp_max(b); a.clamp_max(1)",
    "where": "torch.where(a > 0, a, b); torch.where(a > 0, 1, b)",
    "masked_fill": "a.masked_fill(b > 0, 3)",
    "addcmul": "torch.addcmul(a, a, b, value=2)",
    "pow": "a**2; a**3; a**0; a**1; a**5",
    "square": "a.square()",
    "sign": "a.sign()",
    "neg": "-a",
    "abs": "a.abs()",
    "maximum": "torch.maximum(a, b)",
    "minimum": "torch.minimum(a, b)",
    "isnan": "a.isnan()",
    "logical_and": "a.logical_and(b)",
    "logical_or": "a.logical_or(b)",
    "logical_xor": "a.logical_xor(b)",
    "logical_not": "a.logical_not()",
    "bitwise_and": "(a > 0) & (b > 0)",
    "bitwise_or": "(a > 0) | (b > 0)",
    "bitwise_xor": "(a > 0) ^ (b > 0)",
    "bitwise_not": "~(a > 0)",
    "sum": "a[:, :2].sum(-1); (a > 0).sum(-1)",
    "amax": "a.amax(-1); (a > 0).amax(-1)",
    "amin": "a.amin(-1)",
    "any": "a.any(-1); a.any(())",
    "all": "a.all(-1)",
    "max": "a.max(-1).values; a.max(-1).indices; (a > 0).max(-1).indices; torch.max(a, b)",
    "min": "a.min(-1).values; a.min(-1).indices",
    "outer": "(a[:, :, None] * b[:, None]).flatten(1)",
    "einsum": "torch.einsum('ni,ni->n', a[:, :1], b[:, :1])",
    "cat": "torch.cat([a, b > 0], 1)",
    "hstack": "torch.hstack([a, b])",
    "stack": "torch.stack([a, b], 1)",
    "zeros_like": "torch.zeros_like(a)",
    "ones_like": "torch.ones_like(a)",
    "full_like": "torch.full_like(a, 2**24 + 1)",
    "clone": "a.clone()",
    "flip": "a.flip(1)",
    "repeat": "a.repeat(1, 2)",
    "relu": "a.relu()",
    "reshape": "a.reshape(-1, 2, 2)",
    "reshape_as": "a.view_as(b)",
    "flatten": "a[:, None].flatten(1)",
    "unflatten": "a.unflatten(1, (2, 2))",
    "unsqueeze": "a.unsqueeze(-1)",
    "squeeze": "a[:, :1].squeeze(1)",
    "expand": "a[:, :1].expand(-1, 3)",
    "expand_as": "a[:, :1].expand_as(b)",
    "transpose": "a.transpose(0, 1)",
    "permute": "a.permute(1, 0)",
    "movedim": "a.movedim(0, 1)",
    "t": "a.t()",
    "mT": "a.mT",
    "split": "a.split(3, 1)[1]",
    "chunk": "a.chunk(3, 1)[1]",
    "unbind": "a.unbind(1)[2]",
    "narrow": "a.narrow(1, -3, 2)",
    "select": "a.select(1, -1)",
    "__getitem__": "a[:, 1::2]",
    "detach": "a.detach() * b",
    "to": "a.bool(); a.float(); a.clamp(-9, 9).where(a == a, 0).long()",
}
FLOATS = {
    "clamp": "a.clamp(min=math.nan); a.clamp(b - 1, b.abs())",
    "lerp": "torch.lerp(a, b, 1.0); a.lerp(b, 0.0); a.lerp(b, 0.25); a.lerp(b, a.sign().abs())",
    "addcdiv": "torch.addcdiv(a, a, b, value=2)",
    "pow": "a**b; a**0.5; a**-0.5; a**-1; a**-2; a**1.5",
    "__rpow__": "2**a; 10**a",
    **{name: f"a.{name}()" for name in ("exp", "expm1", "log", "log1p", "tanh", "sinh", "cosh")},
    **{name: f"a.{name}()" for name in ("sqrt", "erf", "reciprocal", "sigmoid", "rsqrt")},
    **{name: f"a.{name}()" for name in ("log2", "log10", "exp2", "asin", "acos", "atan", "atanh")},
    "tan": "small(a).tan()",
    "atan2": "a.atan2(b)",
    "hypot": "a.hypot(a.where(b.isnan(), b))",
    "round": "small(a).round(decimals=1)",
    "pad": "F.pad(a[:, None], (2, 1), 'reflect'); F.pad(a[:, None], (1, 3), 'circular');"
    "F.pad(a[:, None], (2, 2), 'replicate')",
    "complex": "pair(a, b).abs(); (pair(a, b) * pair(b, a)).real; (1 / (pair(a, b) + 0.1j)).imag",
    "imag": "(pair(a, b) ** 2 - 1j).imag; (pair(a, b).conj() / 9).exp().imag",
    "polar": "torch.polar(small(a).abs() + 1, small(b)).real",
    "angle": "pair(a, b).angle(); (pair(a, b) + 0.1).log().real",
    "view_as_real": "torch.view_as_real(pair(a, b))",
    "view_as_complex": "torch.view_as_complex(square(a)).imag",
    "inv": "torch.linalg.inv(regular(a))",
    "solve": "torch.linalg.solve(regular(a), square(small(b))); "
    "torch.linalg.solve(regular(a), small(b)[:, :2])",
    "conv1d": "F.conv1d(square(small(a)), W.view(4, 2, 2), W[0], padding=1, stride=2)",
    "conv_transpose1d": "F.conv_transpose1d(square(small(a)), W.view(2, 2, 4), None, 2, 1, 1)",
    "sin": "a.clamp(-4e9, 4e9).sin()",
    "cos": "a.clamp(-4e9, 4e9).cos()",
    "expit": "torch.special.expit(a)",
    "logaddexp": "torch.logaddexp(a, b)",
    "mean": "a[:, :2].mean(-1)",
    "logsumexp": "a.logsumexp(-1)",
    "var": "small(a).var(-1); small(a).var(-1, correction=1.5); small(a).var(1, correction=0)",
    "std": "small(a).std(-1, correction=0.5)",
    "norm": "small(a).norm(dim=-1); a.norm(1, -1); a.norm(math.inf, -1)",
    "linalg.norm": "torch.linalg.norm(small(a), dim=-1)",
    "vector_norm": "torch.linalg.vector_norm(a, 1, -1)",
    "matmul": "a @ W",
    "__rmatmul__": "a.T.__rmatmul__(W)",
    "addmm": "torch.addmm(b, a, W, beta=0); torch.addmm(b, a, W, beta=2, alpha=0.5)",
    "linear": "F.linear(a, W, W[0])",
    **{name: f"F.{name}(a)" for name in ("relu6", "selu", "silu", "mish", "softsign", "glu")},
    **{name: f"F.{name}(a)" for name in ("logsigmoid", "hardsigmoid", "hardswish")},
    "leaky_relu": "F.leaky_relu(a); F.leaky_relu(a, -2.0)",
    "elu": "F.elu(a); F.elu(a, -2.0)",
    "celu": "F.celu(a, 2.0); F.celu(a, -2.0)",
    "gelu": "F.gelu(small(a)); F.gelu(a, approximate='tanh')",
    "softplus": "F.softplus(a); F.softplus(a, 2, 1); F.softplus(a, -1.0)",
    "hardtanh": "F.hardtanh(a, -2.0, 0.5)",
    "prelu": "F.prelu(a, W[0])",
    "softmax": "a.softmax(-1)",
    "log_softmax": "a.log_softmax(-1)",
    "layer_norm": "F.layer_norm(small(a), (4,))",
    "rms_norm": "F.rms_norm(small(a), (4,))",
    "group_norm": "F.group_norm(small(a), 1)",
    "normalize": "F.normalize(small(a))",
    "rnn_tanh_cell": "torch.rnn_tanh_cell(a, b, W, W)",
    "rnn_relu_cell": "torch.rnn_relu_cell(a, b, W, W)",
    "gru_cell": "torch.gru_cell(a, b, W.repeat(3, 1), W.repeat(3, 1))",
    "lstm_cell": "torch.lstm_cell(a, (b, b), W.repeat(4, 1), W.repeat(4, 1))[0]",
}
W = torch.diag(torch.tensor([1.0, -2.0, 0.5, 4.0]))


@pytest.fixture(autouse=True)
def _numbers_are_constants(monkeypatch):
    """All cases share the code of one step, whose numbers would seem to keep changing."""
    monkeypatch.setattr(recorder, "_first_numbers", {})


def small(x):
    """A square of more would overflow, which PyTorch's kernels sometimes avoid in f64."""
    return x.where(~(x.abs() > 100), 1)


def divisor(x):
    return x.where((x.abs() >= 0.5) & (x.abs() < 7), 1)


def square(x):
    return x.unflatten(1, (2, 2))


def places(x):
    return (x > 0).long() + 2 * (x.abs() > 1)


def pair(a, b):
    return torch.complex(small(a).nan_to_num(), small(b).nan_to_num())


def regular(x):
    """Its first pivot is the smaller one."""
    return square(x.nan_to_num().tanh()) + 4 * torch.eye(2).flip(0)


def pairs(values, dtype):
    a, b = torch.tensor([*itertools.product(values, values)], dtype=dtype).T
    return tuple(x.reshape(1, -1, 4).repeat(2, 1, 1) for x in (a, b))


def step_of(expressions):
    def exact(y):
        """Integers as two floats, neither of which is rounded."""
        return y if y.dtype in (torch.float32, torch.bool) else [(y & 0xFFFF) * 1.0, y * 1.0]

    def step(h, x):
        names = globals() | dict(zip("ab", x, strict=True))
        return h, [exact(eval(each, names)) for each in expressions.split(";")]

    return step


def both(expressions, xs):
    h, step = torch.zeros(xs[0].shape[1], 1), step_of(expressions)
    return [scan(step, h, xs)[1] for scan in (compiled, loop)]


def test_every_entry_has_a_case():
    entries = spellings.COMPUTING | moves.COPIES | moves.VIEWS | layers.LAYERS
    assert {names.split()[0] for names in entries} == ANY_TYPE.keys() | FLOATS.keys()


CASES = [pytest.param(text, id=name) for name, text in [*ANY_TYPE.items(), *FLOATS.items()]]


@pytest.mark.parametrize("expressions", CASES)
def test_odd_floats(expressions):
    got, want = both(expressions, pairs(FINITE + ODD, torch.float32))
    torch.testing.assert_close(got, want, rtol=3e-6, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("expressions", CASES)
def test_gradients_at_kinks(expressions):
    xs = tuple(x.requires_grad_() for x in pairs(FINITE, torch.float32))
    for got, want in zip(*both(expressions, xs), strict=True):
        if isinstance(want, list) or not want.requires_grad:
            continue
        seed = torch.linspace(1, 2, want.numel()).view(want.shape)
        slopes = [torch.autograd.grad(y, xs, seed, True, allow_unused=True) for y in (got, want)]
        for ours, theirs in zip(*slopes, strict=True):
            assert (ours is None) == (theirs is None)
            if theirs is not None:
                is_number = theirs.isfinite()
                torch.testing.assert_close(ours[is_number], theirs[is_number], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("name", ANY_TYPE)
def test_large_integers(name, dtype):
    torch.testing.assert_close(
        *both(ANY_TYPE[name], pairs(WHOLE, dtype)), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize(("at_a_number", "at_a_tensor"), [(1, 1), (0, 0.5)])
def test_clamp_has_the_slope_of_either_release(at_a_number, at_a_tensor, monkeypatch):
    monkeypatch.setattr(spellings, "_AT_A_NUMBER", at_a_number)
    monkeypatch.setattr(spellings, "_AT_A_TENSOR", at_a_tensor)
    width = 5 + at_a_number  # so that no trace of the other release is remembered
    for limit in 1.0, 2.0, 3.0:  # a number that keeps changing becomes a weight

        def step(h, x, limit=limit):
            return h, (x.clamp(max=limit), x.clamp(min=torch.tensor(limit)))

        xs = torch.full((2, 3, width), limit, requires_grad=True)
        ys = compiled(step, torch.zeros(3, 1), xs)[1]
        slopes = [
            torch.autograd.grad(y.sum(), xs, retain_graph=True)[0].unique().item() for y in ys
        ]
        assert slopes == [at_a_number, at_a_tensor]
