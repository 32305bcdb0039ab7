"""Damaged and unusual models get a message that names the cause, never wrong numbers."""

import contextlib

import numpy as np
import pytest

import pydnn
from pydnn.layers import from_onnx, from_torch, read_weights
from tests.support.models import assert_close, normal, onnx_inputs, onnx_model

frameworks = pytest.mark.frameworks
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


@pytest.fixture
def onnx():
    return pytest.importorskip("onnx")


@pytest.mark.parametrize("value", [[0.5] * 6, 0.5, "0.5"])
def test_a_bias_that_is_no_array_is_not_dropped(rng, value):
    weights = {"weight_ih_l0": normal(rng, 6, 3), "weight_hh_l0": normal(rng, 6, 2)}
    with pytest.raises(pydnn.InvalidArguments, match=r"rnn\.bias_ih_l0: expected a tensor"):
        from_torch({"rnn": weights | {"bias_ih_l0": value, "bias_hh_l0": value}})


@frameworks
@pytest.mark.parametrize("read", [from_torch, read_weights])
def test_one_wrong_bit_in_a_pytorch_tensor(torch, tmp_path, read):
    weights, path = torch.nn.GRU(3, 4).state_dict(), tmp_path / "gru.pt"
    torch.save(weights, path)
    data = bytearray(path.read_bytes())
    data[data.index(weights["weight_hh_l0"].numpy().tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(pydnn.InvalidArguments, match=r"gru\.pt: damaged.*checksum"):
        read(path)


@frameworks
@pytest.mark.parametrize("is_zip", [False, True])
def test_pytorch_files_without_checksums_open(torch, tmp_path, is_zip):
    weights, path = torch.nn.GRU(3, 4).state_dict(), tmp_path / "gru.pt"
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        torch.save(weights, path, _use_new_zipfile_serialization=is_zip)
    assert_close(read_weights(path)["weight_hh_l0"], weights["weight_hh_l0"].numpy(), 0)


@frameworks
@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_named_and_its_layout_is_not_guessed(torch, tmp_path):
    module, x, path = torch.nn.GRU(3, 4, batch_first=True), torch.randn(2, 5, 3), tmp_path / "gru"
    torch.jit.trace(module, x).save(path)
    with pytest.raises(pydnn.InvalidArguments, match="got a TorchScript archive"):
        from_torch(path)
    traced = torch.jit.load(path)
    with pytest.raises(pydnn.InvalidArguments, match="which axis is time"):
        from_torch(traced)(x)
    assert_close(from_torch(traced, batch_first=True)(x), module(x)[0].detach().numpy())


@frameworks
def test_onnx_weights_in_another_file(onnx, rng, tmp_path):
    from pydnn.onnx import Backend

    model, _ = onnx_model("GRU", onnx_inputs(rng, "GRU", 2, 2, 2, 2))
    want, path = from_onnx(model).cells[0].weights["weights_iter"], tmp_path / "gru.onnx"
    onnx.save(model, path, save_as_external_data=True, location="gru.data", size_threshold=0)
    assert_close(from_onnx(path).cells[0].weights["weights_iter"], want, 0)
    for read in from_onnx, Backend.prepare:
        with pytest.raises(pydnn.InvalidArguments, match="with its external data"):
            read(onnx.load(path, load_external_data=False))
    (tmp_path / "gru.data").unlink()
    with pytest.raises(pydnn.InvalidArguments, match=r"weights are in another file.*gru\.data"):
        from_onnx(path)


@frameworks
def test_a_damaged_model_proto_raises_only_our_errors(onnx, rng):
    from google.protobuf.message import DecodeError

    from pydnn.onnx import Backend

    inputs = onnx_inputs(rng, "RNN", 1, 1, 1, 1)
    model, feeds = onnx_model("RNN", inputs, activations=["Tanh"], direction="forward")
    data, causes = model.SerializeToString(), set()
    for at in range(len(data)):
        with contextlib.suppress(DecodeError):
            damaged = onnx.load_from_string(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :])
            for use in from_onnx, lambda proto: Backend.run_model(proto, feeds):
                try:
                    use(damaged)
                except pydnn.Error as error:
                    causes.add(str(error).partition(" (")[0])
    assert causes >= {
        "source: not a valid ONNX model",
        "model: not a valid ONNX model",
    }
    with pytest.raises(pydnn.InvalidArguments, match=r"inputs: expected .* got NoneType"):
        Backend.run_model(model, None)
