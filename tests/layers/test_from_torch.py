import subprocess
import sys

import numpy as np
import pytest

import pydnn
from pydnn.layers import from_torch, read_weights
from tests.support.models import assert_close, normal

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore:LSTM with projections")]
X = normal(np.random.default_rng(0), 5, 4, 3, scale=1)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    with torch.no_grad():
        yield torch


def flat(state):
    """PyTorch's h or (h, c), each [L·D, N, H], in our order."""
    parts = state if isinstance(state, tuple) else (state,)
    return tuple(part[index].numpy() for index in range(len(parts[0])) for part in parts)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_layers": 3, "bidirectional": True},
        {"num_layers": 2, "bias": False, "batch_first": True},
    ],
)
@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("RNN", {}),
        ("RNN", {"nonlinearity": "relu"}),
        ("GRU", {}),
        ("LSTM", {}),
        ("LSTM", {"proj_size": 2}),
    ],
)
def test_modules(torch, name, own, options):
    module, x = getattr(torch.nn, name)(3, 6, **own, **options), torch.from_numpy(X)
    model, (_, start) = from_torch(module), module(x)
    y, final = module(x, start)
    assert_close(model.run(X, flat(start)), (y.numpy(), flat(final)))
    assert_close(model(x[0]), module(x[0])[0].numpy())

    utils, first = torch.nn.utils.rnn, module.batch_first
    lengths = [2, 4, 1, 3, 4] if first else [2, 5, 1, 3]
    y, final = module(utils.pack_padded_sequence(x, lengths, first, enforce_sorted=False), start)
    y = utils.pad_packed_sequence(y, first)[0]
    assert_close(model.run(X, flat(start), lengths), (y.numpy(), flat(final)))


@pytest.mark.parametrize("name", ["RNNCell", "GRUCell", "LSTMCell"])
def test_cells(torch, name):
    cell, state = getattr(torch.nn, name)(3, 6), None
    model = from_torch(cell, stateful=True)
    for frame in X:
        state = cell(torch.from_numpy(frame), state)
        assert_close(model(frame[None])[0], (state[0] if name == "LSTMCell" else state).numpy())


@pytest.mark.parametrize("lbr", [True, False])
def test_augru_is_not_taken_for_a_gru(torch, lbr):
    from pydnn.torch import AUGRU

    module, attention = AUGRU(3, 4, 2, linear_before_reset=lbr), torch.rand(5, 4, 1)
    want = module(torch.from_numpy(X), attention)[0].numpy()
    assert_close(from_torch(module)(X, attention=attention), want)


@pytest.mark.parametrize(
    ("dtype", "ours"), [("float64", "f64"), ("bfloat16", "bf16"), ("float16", "f16")]
)
def test_the_precision_is_the_modules(torch, dtype, ours):
    module = torch.nn.GRU(3, 4).to(getattr(torch, dtype))
    model = from_torch(module)
    assert model.cells[0].dtype == ours
    assert_close(model.astype("f32")(X), module.float()(torch.from_numpy(X))[0].numpy())


def test_files(torch, tmp_path):
    from safetensors.torch import save_file

    module = torch.nn.LSTM(3, 4, 2)
    weights, want = module.state_dict(), module(torch.from_numpy(X))[0].numpy()
    torch.save({"epoch": 3, "model": weights, "loss": [torch.ones(2)]}, tmp_path / "run.ckpt")
    torch.save(weights, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    save_file(weights, tmp_path / "w.safetensors")
    for name, prefix in ("run.ckpt", "model"), ("old.pt", ""), ("w.safetensors", ""):
        assert_close(from_torch(tmp_path / name, prefix, batch_first=False)(X), want)
        (tmp_path / "cut").write_bytes((tmp_path / name).read_bytes()[:-40])
        with pytest.raises(pydnn.InvalidArguments, match="damaged"):
            from_torch(tmp_path / "cut")
    assert_close(read_weights(tmp_path / "run.ckpt")["loss.0"], np.ones(2))
    program = (
        "import sys; sys.modules['torch'] = None; from pydnn.layers import *;"
        "from_torch(sys.argv[1]); from_torch(read_weights(sys.argv[1]))"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "w.safetensors"], check=True)


def test_pickled_objects_are_never_loaded(torch, tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    for thing, name in (Marker(), "open"), (torch.nn.GRU(1, 1), "GRU"):
        torch.save(thing, tmp_path / "model.pt")
        with pytest.raises(pydnn.InvalidArguments, match=rf"pickled .*{name}.*state_dict"):
            from_torch(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


def test_choosing_a_part(torch):
    nn = torch.nn
    whole = nn.ModuleDict({"rnn": nn.GRU(3, 4), "rnn2": nn.LSTM(3, 2), "head": nn.Linear(4, 1)})
    for source in whole, whole.state_dict():
        for prefix in "rnn", "rnn.", "rnn2":
            want = whole[prefix.strip(".")](torch.from_numpy(X))[0].numpy()
            assert_close(from_torch(source, prefix, batch_first=False)(X), want)
        for prefix in "", "head", "r", "absent":
            with pytest.raises(pydnn.InvalidArguments, match=r"'rnn', 'rnn2'.*prefix='rnn'"):
                from_torch(source, prefix)
    for other in nn.Linear(4, 1), nn.ReLU():
        with pytest.raises(pydnn.InvalidArguments, match=r"other layers too \(1.*prefix='0'"):
            from_torch(nn.Sequential(nn.GRU(3, 4), other))
    with pytest.raises(pydnn.InvalidArguments, match="got weight, bias"):
        from_torch(nn.Linear(1, 1))


def test_nothing_is_guessed(torch):
    module = torch.nn.RNN(3, 4, nonlinearity="relu")
    with pytest.raises(pydnn.InvalidArguments, match="nonlinearity: missing"):
        from_torch(module.state_dict())
    with pytest.raises(pydnn.InvalidArguments, match="the module's 'relu'"):
        from_torch(module, nonlinearity="tanh")
    with pytest.raises(pydnn.InvalidArguments, match="nonlinearity: expected none"):
        from_torch(torch.nn.GRU(3, 4), nonlinearity="relu")
    model = from_torch(module.state_dict(), nonlinearity="relu")
    assert_close(model(X[0]), module(torch.from_numpy(X[0]))[0].numpy())
    with pytest.raises(pydnn.InvalidArguments, match="batch_first=True or"):
        model(X)


def test_any_missing_misshapen_or_extra_tensor_is_named(torch):
    weights = torch.nn.LSTM(3, 4, 2, bidirectional=True).state_dict()
    for key in weights:
        with pytest.raises(pydnn.InvalidArguments, match=r"missing|unused"):
            from_torch({name: w for name, w in weights.items() if name != key})
        with pytest.raises(pydnn.InvalidArguments, match=f"{key}: expected shape"):
            from_torch(weights | {key: weights[key][1:]})
    with pytest.raises(pydnn.InvalidArguments, match=r"unused tensors.*: h0"):
        from_torch(weights | {"h0": torch.zeros(4)})
