"""An import costs what the file holds and the layer uses, whatever else the file declares."""

import io
import json
import tracemalloc
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save_file

import pydnn
from pydnn.layers import from_keras, from_torch, read_weights
from pydnn.layers.importers import torch_import
from tests.support.models import assert_close, normal

frameworks = pytest.mark.frameworks
W = normal(np.random.default_rng(0), 12, 4)
GRU = {"weight_ih_l0": W, "weight_hh_l0": W}
HUGE = 1_000_000


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def keras_file(path, units, fill, others=()):
    h5py, weights = pytest.importorskip("h5py"), io.BytesIO()
    with h5py.File(weights, "w") as file:
        fill(file)
    config = {"name": "rnn", "units": units, "use_bias": False, "go_backwards": False}
    config |= {"activation": "tanh", "recurrent_activation": "sigmoid", "return_sequences": True}
    layers = [*others, {"class_name": "GRU", "config": config}]
    model = {"class_name": "Sequential", "config": {"layers": layers}}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model.weights.h5", weights.getvalue())
        archive.writestr("config.json", json.dumps(model))
        archive.writestr("metadata.json", json.dumps({"keras_version": "3.10.0"}))
    return path


@frameworks
def test_keras_arrays_that_are_declared_and_not_stored(tmp_path):
    def unused(file):
        file["layers/gru/cell/vars/0"] = file["layers/gru/cell/vars/1"] = W.T
        file.create_dataset("optimizer/vars/0", (HUGE, HUGE), "f", chunks=(100, 100))

    def used(file):
        for index in "01":
            file.create_dataset(f"layers/gru/cell/vars/{index}", (HUGE, 3 * HUGE), "f", chunks=True)

    path = keras_file(tmp_path / "unused.keras", 4, unused)
    assert_close(from_keras(path).cells[0].weights["weights_iter"].reshape(4, 12), W.T, 0)
    with pytest.raises(pydnn.InvalidArguments, match="optimizer/vars/0: declares 4,000,000,000,0"):
        read_weights(path)
    with pytest.raises(pydnn.InvalidArguments, match="stores only 0"):
        from_keras(keras_file(tmp_path / "used.keras", HUGE, used))


@frameworks
def test_a_keras_config_of_very_many_layers(tmp_path):
    def fill(file):
        file["layers/gru/cell/vars/0"] = file["layers/gru/cell/vars/1"] = W.T

    idle = [{"class_name": "Dropout", "config": {"name": f"d{n}"}} for n in range(30_000)]
    assert from_keras(keras_file(tmp_path / "model.keras", 4, fill, idle)).units == 4


@frameworks
def test_shared_and_circular_parts_of_a_checkpoint(tmp_path):
    torch = pytest.importorskip("torch")
    weights = {name: torch.from_numpy(array) for name, array in GRU.items()}
    history, circle = [torch.ones(1)], []
    circle.append(circle)
    for _ in range(60):
        history = [history, history]
    aliases = {f"epoch{n}": weights for n in range(20)}
    torch.save({"history": history, "circle": circle} | aliases, path := tmp_path / "run.pt")
    assert from_torch(path, "epoch19").units == 4
    assert_close(read_weights(path)["epoch1.weight_hh_l0"], W, 0)


@frameworks
def test_expanded_tensors(tmp_path):
    torch = pytest.importorskip("torch")
    weights = {name: torch.from_numpy(array) for name, array in GRU.items()}
    huge = torch.ones(1, 1, dtype=torch.bfloat16).expand(3 * HUGE, HUGE)
    others = {"huge": dict.fromkeys(GRU, huge), "sparse": torch.eye(2).to_sparse()}
    torch.save({"rnn": weights} | others, path := tmp_path / "run.pt")
    assert from_torch(path, "rnn").units == 4
    with pytest.raises(pydnn.InvalidArguments, match=r"huge\.weight_hh_l0: declares"):
        from_torch(path, "huge")


def test_unused_arrays_are_not_read(tmp_path):
    arrays = {f"rnn.{name}": array for name, array in GRU.items()} | {"table": np.zeros(HUGE)}
    np.savez_compressed(tmp_path / "model.npz", **arrays)
    save_file(arrays, tmp_path / "model.safetensors")
    for path in tmp_path.iterdir():
        assert from_torch(path, "rnn").units == 4
        assert peak_bytes(lambda path=path: from_torch(path, "rnn")) < HUGE
        assert peak_bytes(lambda path=path: read_weights(path)) > 8 * HUGE


def test_archives_that_declare_more_than_they_store(tmp_path):
    header = io.BytesIO()
    fields = {"descr": "<f4", "fortran_order": False, "shape": (3 * HUGE, HUGE)}
    np.lib.format.write_array_header_1_0(header, fields)
    for data, method in (header.getvalue(), 0), (bytes(HUGE), zipfile.ZIP_BZIP2):
        with zipfile.ZipFile(tmp_path / "model.npz", "w", method) as archive:
            archive.writestr("weight_hh_l0.npy", data)
        with pytest.raises(pydnn.InvalidArguments, match="declares"):
            from_torch(tmp_path / "model.npz")


@pytest.mark.parametrize(
    "error", [MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")]
)
def test_a_lack_of_memory_is_not_blamed_on_the_file(tmp_path, monkeypatch, error):
    def fail(*args, **options):
        raise error

    np.savez(tmp_path / "model.npz", **GRU)
    monkeypatch.setattr(torch_import, "cell_from_blocks", fail)
    with pytest.raises(MemoryError):
        from_torch(tmp_path / "model.npz")
