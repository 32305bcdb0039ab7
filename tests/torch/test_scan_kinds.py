"""The kinds of step that people publish, each against the loop, when watched and when only
traced."""

# ruff: noqa: E402

import math

import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.frameworks

import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from pydnn.torch import scan
from pydnn.torch.scanning import compiled as execution
from pydnn.torch.scanning import recorder
from tests.support.torch_scans import assert_as_loop, compiled, drawn, loop, with_gradients

T, N, H = 6, 3, 4


def twice(step, state, xs, closed=(), **options):
    closed = [*closed]
    for _ in range(2):
        assert_as_loop(step, state, xs, closed, **options)


def floats(*shape):
    return drawn(*shape, dtype=torch.float32)


class Masked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, u):
        ctx.save_for_backward(u)
        out = torch.zeros_like(u)
        out[u > 0] = 1.0
        return out

    @staticmethod
    def backward(ctx, g):
        (u,) = ctx.saved_tensors
        g = g.clone()
        g[u.abs() > 1] = 0
        return g / (1 + u.abs()).pow_(2)


class Learned(torch.autograd.Function):
    """Its threshold is a weight, and its backward reads its result."""

    @staticmethod
    def forward(u, threshold, slope=2.0):
        return (u - threshold).sigmoid()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.slope = inputs[2]
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, g):
        g = ctx.slope * g * ctx.saved_tensors[0]
        return g, -g if ctx.needs_input_grad[1] else None, None


class Paired(torch.autograd.Function):
    """Its backward is not linear, and takes both gradients together."""

    @staticmethod
    def forward(ctx, u, w):
        ctx.save_for_backward(u, w)
        ctx.mark_non_differentiable(signs := u.sign())
        return u @ w, u.sum(1), signs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, g, of_sum, _):
        u, w = ctx.saved_tensors
        return (g @ w.T + of_sum[:, None]).clamp(-0.5, 0.5), u.T @ g


def paired(u, w):
    product, total, signs = Paired.apply(u, w)
    return product + total[:, None] * signs


FUNCTIONS = {
    "masked": lambda u, w, fire=Masked.apply: fire(u),
    "learned": lambda u, w: Learned.apply(u, w[0]),
    "paired": paired,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_with_its_own_backward(name, dtype):
    w = drawn(H, H, dtype=dtype)

    def step(v, x):
        y = FUNCTIONS[name](v := 0.5 * v + x, w)
        return (v - y).tanh(), y

    twice(step, drawn(N, H, dtype=dtype), drawn(T, N, H, dtype=dtype), [w])
    assert "apply" not in vars(torch.autograd.Function.__base__)


@pytest.mark.parametrize("name", ["masked", "learned"])
def test_second_derivatives_of_a_function(name):
    w, xs, results = drawn(H, H), drawn(T, N, H), []
    for how in compiled, loop:
        ys = how(lambda v, x: (FUNCTIONS[name](v + x, w),) * 2, xs[0], xs)[1]
        (slope,) = torch.autograd.grad(ys.square().sum(), xs, create_graph=True)
        results.append(with_gradients(slope, [xs, w]))
    assert_close(*results)


@pytest.mark.parametrize("is_hidden", [False, True])
def test_snntorch(is_hidden):
    snn = pytest.importorskip("snntorch")
    linear, leaky = nn.Linear(H, 8), snn.Leaky(0.9, 0.5, learn_beta=True, init_hidden=is_hidden)

    def step(potential, x):
        return (None, leaky(linear(x))) if is_hidden else leaky(linear(x), potential)[::-1]

    for rows in N, N, N + 2:
        xs, results = floats(T, rows, H), []
        for how in compiled, loop:
            potential = leaky.reset_mem()
            made = how(step, None if is_hidden else potential, xs), leaky.mem, leaky.reset
            results.append(with_gradients(made, [xs, leaky.beta, *linear.parameters()]))
        assert_close(*results)
        assert 0 < results[0][0][-3].mean() < 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("is_recurrent", [False, True])
def test_norse(is_recurrent):
    norse = pytest.importorskip("norse.torch")
    cell, xs = norse.LIFRecurrentCell(H, 8) if is_recurrent else norse.LIFCell(), floats(20, N, H)
    step = lambda state, x: cell(5 * x, state)[::-1]  # noqa: E731
    twice(step, None, xs, cell.parameters())
    assert compiled(step, None, xs)[1].any()


LAYERS = {
    "lstm": lambda: nn.LSTM(H, 5),
    "stacked": lambda: nn.LSTM(H, 5, 2, bias=False, batch_first=True),
    "projected": lambda: nn.LSTM(H, 5, proj_size=3),
    "gru": lambda: nn.GRU(H, 5, bidirectional=True),
    "rnn": lambda: nn.RNN(H, 5, 2, "relu"),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_on_one_step(name):
    layer = LAYERS[name]()

    def step(state, x):
        y, state = layer(x.unsqueeze(int(layer.batch_first)), state)
        return state, y

    twice(step, None, floats(T, N, H), layer.parameters())


def test_fake_quantization():
    scales, zeros = torch.tensor([0.1, 0.2, 0.3, 0.4]), torch.arange(H, dtype=torch.int32)

    def step(h, x):
        y = torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, -3, 4)
        return torch.fake_quantize_per_tensor_affine(0.37 * h + x, 0.1, 2, -8, 7), y

    twice(step, floats(N, H), floats(T, N, H))


def test_attention_among_slots():
    attention = nn.MultiheadAttention(H, 2, batch_first=True).double()

    def step(slots, x):
        return (slots + attention(slots, x, x)[0]).tanh(), slots

    twice(step, drawn(N, 5, H), drawn(T, N, 2, H), attention.parameters())


def test_viterbi_is_exact_in_integers():
    moves, scores = drawn(H, H), drawn(T, N, H)

    def forward(state, x):
        best, source = (state[0][:, :, None] + moves).max(1)
        return (best + x, state[1] * 3 + source[:, 0], state[2] ^ (source > 1)), source

    def back(tag, source):
        return source.gather(1, tag[:, None])[:, 0], tag

    first = drawn(N, H), torch.full((N,), 2**40 + 1), torch.zeros(N, H, dtype=torch.bool)
    twice(forward, first, scores, [moves])
    (last, *_), sources = compiled(forward, first, scores)
    arguments = back, last.argmax(1), sources
    assert_close(compiled(*arguments, reverse=True), loop(*arguments, reverse=True))


@pytest.mark.parametrize("wrong", [-1, 7])
def test_an_index_out_of_range_is_the_loop_s_error(wrong):
    table, tokens = nn.Embedding(7, H), torch.randint(7, (T, N))
    step = lambda h, token: (h + table(token), None)  # noqa: E731
    twice(step, floats(N, H), tokens, table.parameters())
    tokens[-1, 1] = wrong
    with pytest.raises(IndexError):
        compiled(step, floats(N, H), tokens)
    h = compiled(step, torch.zeros(N, H), tokens, lengths=[T, T - 1, 0])[0]
    assert_close(h[1], table(tokens[:-1, 1]).sum(0))


def test_a_singular_matrix_is_the_loop_s_error():
    step, xs = lambda h, x: (h + x.inverse(), None), drawn(T, N, 16, 16)
    twice(step, drawn(N, 16, 16), xs)
    with pytest.raises(torch.linalg.LinAlgError):
        compiled(step, xs[0], xs * torch.arange(T).view(T, 1, 1, 1))


def test_complex_states_inputs_outputs_and_weights():
    pole, mix = (drawn(*shape, dtype=torch.cdouble) for shape in ((H,), (H, H)))

    def step(h, x):
        h = pole / (1 + pole.abs()) * h + x @ mix
        h[:, 0] = h[:, 1].conj()
        return h, (h, h.real)

    h, xs = (drawn(*shape, dtype=torch.cdouble) for shape in ((N, H), (T, N, H)))
    results = [torch.view_as_real(how(step, h, xs)[1][0]) for how in (compiled, compiled, loop)]
    *got, want = (with_gradients(y, [pole, mix, h, xs]) for y in results)
    assert_close(got, [want] * 2)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("shape", [(), (H,), (1, H), (N, 1)])
def test_a_first_state_that_broadcasts(shape, reverse):
    twice(lambda h, x: ((h * x).tanh(),) * 2, drawn(*shape), drawn(T, N, H), reverse=reverse)


def branching(weights):
    def step(h, x):
        z, gate = x
        assert not h.isnan().any()
        if gate.sum() > 100:
            h = (z - 1000).log() @ weights[0] + weights[1][(z[:, 0] + 99).long()]
        elif gate.mean() > 0:
            h = h * weights[2][0]
        if gate[0] > 0:
            z = z.flip(1)
        return (h @ weights[3] + z).tanh(), h

    return step


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_arm_that_is_not_taken_adds_no_nan_no_error_and_no_gradient(dtype):
    weights = [drawn(H, H, dtype=dtype) for _ in range(4)]
    step, h, zs = branching(weights), drawn(N, H, dtype=dtype), drawn(T, N, H, dtype=dtype)
    for gates in torch.randn(T, N), torch.randn(T, N), -torch.ones(T, N):
        results = [how(step, h, (zs, gates))[1].square().sum() for how in (compiled, loop)]
        got, want = (torch.autograd.grad(y, [h, zs, *weights], allow_unused=True) for y in results)
        assert_close(got, want, rtol=1e-4, atol=1e-4)
        assert got[2] is None and (got[4] is None) == bool(gates.max() < 0)


def test_an_arm_that_raises_does_so_when_it_is_taken():
    step, xs = branching([drawn(H, H) for _ in range(4)]), (drawn(T, N, H), torch.randn(T, N))
    compiled(step, drawn(N, H), xs)
    with pytest.raises(AssertionError):
        compiled(step, drawn(N, H) * math.nan, xs)


def test_an_arm_that_counts_in_a_module_runs_as_the_loop():
    module = nn.Identity()
    module.count = 0

    def step(h, x):
        if x.sum() > 0:
            module.count += 1
        return h + module(x), None

    for sign, count in (-1, 0), (-1, 0), (1, T):
        with pytest.warns(RuntimeWarning) if count else torch.no_grad():
            scan(step, torch.zeros(N, H), sign * torch.ones(T, N, H))
        assert module.count == count


def test_too_many_paths():
    def step(h, x):
        for each in x[0]:
            h = h + x if each > 0 else h * x
        return h.tanh(), None

    twice(step, drawn(N, 4), drawn(T, N, 4))
    with pytest.warns(RuntimeWarning, match="more than 16 paths"):
        assert_as_loop(step, drawn(N, 5), drawn(T, N, 5), scan=scan)


def cells_run(monkeypatch):
    cells, forward = set(), execution._forward
    monkeypatch.setattr(execution, "_forward", lambda c, *a: cells.add(c) or forward(c, *a))
    return cells


def test_a_closed_over_tensor_of_changing_length_is_compiled_twice(monkeypatch):
    cells, score = cells_run(monkeypatch), nn.Linear(H, H).double()
    for length in 20, 21, 9, 64, 33, 21:
        memory, is_padding = drawn(N, length, H), torch.rand(N, length) < 0.2

        def step(h, x, memory=memory, is_padding=is_padding):
            scores = (score(memory + h[:, None]).tanh().sum(2) / len(memory[0]) ** 0.5).exp()
            shares = scores.masked_fill(is_padding, 0)
            read = (shares[:, None] @ memory)[:, 0] / shares.mean(1, keepdim=True)
            return (x + read / 20).tanh(), (shares, shares.argmax(1))

        assert_as_loop(step, drawn(N, H), drawn(T, N, H), [memory, *score.parameters()])
    assert len(cells) <= 3  # the number in the scores becomes a weight on the way


def test_a_new_length_is_not_even_worked_out_unless_the_step_cuts_it(monkeypatch):
    def problem(length, most=None):
        memory = drawn(N, length, H)

        def step(h, x):
            scores = (memory @ h[..., None]).softmax(1)
            shares = scores if most is None else scores[:, :most].mean(1, keepdim=True)
            return ((x + (shares * memory).sum(1)).tanh(),) * 2

        return step, drawn(N, H), drawn(T, N, H), [memory]

    for length in 20, 21, 22:
        assert_as_loop(*problem(length))
    with monkeypatch.context() as patch:
        patch.setattr(recorder, "worked_out", None)
        for length in 23, 2, H, 100:
            assert_as_loop(*problem(length))
    for length in 1, 20, 21, 22, 30, 5:
        assert_as_loop(*problem(length, 25))


def test_a_step_that_mixes_its_rows_is_compiled_twice_for_all_batches(monkeypatch):
    cells, w = cells_run(monkeypatch), drawn(H, H)
    for rows in 5, 7, 12, 6:
        step = lambda h, x: ((h - h.mean(0)) @ w / 4 + x, h)  # noqa: E731
        assert_as_loop(step, drawn(rows, H), drawn(T, rows, H), [w])
    assert len(cells) == 2


def test_layers_of_other_widths_get_cells_of_their_own(monkeypatch):
    cells = cells_run(monkeypatch)
    for width in 5, 7, 12:
        w = drawn(width, width)
        step = lambda h, x, w=w: ((h @ w + x).tanh(), None)  # noqa: E731
        assert_as_loop(step, drawn(N, width), drawn(T, N, width), [w])
    assert len(cells) == 3 and not any(cell.symbols for cell in cells)


@pytest.mark.parametrize("reverse", [False, True])
def test_lengths_with_a_convolution_and_a_look_up(reverse):
    conv, table, lengths = nn.Conv1d(2, 2, 3, padding=1), nn.Embedding(5, H), [T, 0, 2]

    def step(h, x):
        h = (conv(h) + table(x[0])[:, None] * x[1][:, None]).tanh()
        return h, h

    h, tokens, zs = floats(N, 2, H), torch.randint(5, (T, N)), floats(T, N, H)
    wanted, is_real = (
        [h, zs, conv.weight, table.weight],
        torch.arange(T)[:, None] < torch.tensor(lengths),
    )
    xs = tokens.where(is_real, -1), zs.where(is_real[..., None], math.nan)
    got = compiled(step, h, xs, reverse=reverse, lengths=lengths)
    rows = [
        loop(step, h[[i]], (tokens[:n, [i]], zs[:n, [i]]), reverse)
        if n
        else (h[[i]], h[None, [i]][:0])
        for i, n in enumerate(lengths)
    ]
    ys = [F.pad(y, (0,) * 7 + (T - len(y),)) for _, y in rows]
    want = torch.cat([last for last, _ in rows]), torch.cat(ys, 1)
    assert_close(with_gradients(got, wanted), with_gradients(want, wanted), rtol=1e-4, atol=1e-5)


def test_a_tensor_of_the_step_s_own_that_it_fills_and_keeps():
    kept, xs = [], drawn(T, N, H)

    def step(h, x):
        out = torch.zeros(N, H, dtype=h.dtype)
        out[:, :2] = (h * x)[:, 2:]
        out[torch.arange(N), x.argmax(1)] += h[:, 0]
        kept.append(out if keeps else None)
        return out + x, out

    keeps = False
    twice(step, drawn(N, H), xs)
    keeps, kept[:] = True, []
    with pytest.warns(RuntimeWarning, match="keeps one of its values"):
        ys = scan(lambda h, x: step(h, x * 1), xs[0], xs)[1]
    assert_close(with_gradients(torch.stack(kept), [xs], True), with_gradients(ys, [xs]))
