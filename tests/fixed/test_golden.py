"""Against the real NNoM."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pydnn.fixed import Cell, Formats, ref
from pydnn.fixed.tables import table
from pydnn.layers import Rnn

DATA = Path(__file__).parents[1] / "data" / "nnom"
FILES = sorted(DATA.glob("*_*.npz"))


def test_all_files_are_there():
    assert len(FILES) == 36


@pytest.mark.parametrize("impl", ["jit", "ref"])
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_layer(path, impl):
    data = dict(np.load(path))
    given = {key: array.item() for key, array in data.items() if array.ndim == 0}
    formats = Formats(**{key: bits for key, bits in given.items() if key.startswith("d")})
    activation = given.get("act", "tanh")
    cell = Cell(given["cell"], data["w"], data["u"], data["b"], formats, activation, impl=impl)
    layer = Rnn(cell, given["return_sequence"], given["stateful"], given["go_backwards"])
    for x, y, state in zip(data["x"], data["y"], data["state"], strict=True):
        assert_array_equal(np.hstack(layer.run(x)[1])[0], state, strict=True)
        assert_array_equal(layer(x), y, strict=True)
    sizes = cell.state_size, cell.comp_buf_size, cell.macc * len(x)
    assert sizes == (given["state_size"], given["comp_buf_size"], given["macc"])


@pytest.mark.parametrize("name", ["sigmoid", "tanh"])
@pytest.mark.parametrize(("bits", "activate"), [(8, ref.activate8), (16, ref.activate16)])
def test_activations(name, bits, activate):
    data = np.load(DATA / "activations.npz")
    for d, want in zip(data[f"d{bits}"], data[f"{name}{bits}"], strict=True):
        assert_array_equal(activate(name, data[f"v{bits}"].astype(np.int64), int(d)), want)


@pytest.mark.parametrize("name", ["sigmoid", "tanh"])
def test_the_kernels_8_bit_activations(name):
    data, one, zero = np.load(DATA / "activations.npz"), *np.int8([[[1]], [[0]]])
    for d, want in zip(data["d8"], data[f"{name}8"], strict=True):
        formats = Formats(dx=d, dw=0, du=7, db=0, dz=d)
        layer = Rnn(Cell("simple", one, zero, zero[0], formats, name, impl="jit"))
        assert_array_equal(layer(data["v8"][:, None])[:, 0], want)


def test_table_sums():
    sums = [table(name, bits).sum() for bits in (8, 16) for name in ("sigmoid", "tanh")]
    assert sums == [16281, -206, 4177931, -32801]
