import re
import shutil
import subprocess

import numpy as np
import pytest

from pydnn import InvalidArguments
from pydnn.fixed import Cell
from pydnn.fixed.formats import Kind
from pydnn.fixed.header import stored_order
from tests.support.fixed_cells import KINDS, cell_arguments


@pytest.mark.parametrize(
    ("kind", "shape", "order"),
    [
        (
            "simple", (5, 6),
            "00 10 02 12 20 30 22 32 01 11 03 13 21 31 23 33 04 14 24 34 05 15 25 35 "
            "40 41 42 43 44 45",
        ),
        (
            "gru", (9, 3),
            "00 10 01 11 20 30 21 31 02 12 22 32 40 50 41 51 60 70 61 71 42 52 62 72 80 81 82",
        ),
        ("lstm", (4, 4), "00 10 01 11 20 30 21 31 02 12 03 13 22 32 23 33"),
        ("lstm", (4, 1), "00 10 20 30"),
        ("gru", (3, 2), "00 01 10 11 20 21"),
    ],
)  # fmt: skip
def test_stored_order(kind, shape, order):
    rows, columns = np.indices(shape)
    assert stored_order(10 * rows + columns, Kind(kind)).tolist() == list(map(int, order.split()))


@pytest.mark.parametrize("kind", KINDS)
def test_contents(kind):
    cell = Cell(*cell_arguments(np.random.default_rng(0), kind, 7, 9, dx=-1, db=3))
    header, (w, u, b) = cell.c_header("kws"), cell.weights.values()
    numbers = {key: int(n) for key, n in re.findall(r"#define KWS_(\w+) \((.*)\)", header)}
    want = {"FEATURES": 7, "UNITS": 9, "DX": -1, "DW": 7, "DU": 7, "DB": 3, "DH": 7, "DZ": 4}
    assert numbers == want | ({"DC": 5} if kind == "lstm" else {})
    arrays = re.findall(r"int8_t kws_(\w+)\[\d+\] = {([^}]*)}", header)
    assert {name: list(map(int, text.split(","))) for name, text in arrays} == {
        "weights": stored_order(w, cell.kind).tolist(),
        "recurrent_weights": stored_order(u, cell.kind).tolist(),
        "bias": b.tolist(),
    }


@pytest.mark.frameworks
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_compiles_when_included_twice(tmp_path):
    cell = Cell(*cell_arguments(np.random.default_rng(0), "gru", 30, 9))
    (tmp_path / "rnn.h").write_text(cell.c_header())
    source = (
        '#include "rnn.h"\n' * 2 + "typedef int fits[sizeof rnn_bias == 6 * RNN_UNITS ? 1 : -1];"
    )
    (tmp_path / "main.c").write_text(source + "\n")
    command = ["cc", "-std=c99", "-pedantic", "-Werror", "-fsyntax-only", "main.c"]
    assert subprocess.run(command, cwd=tmp_path).returncode == 0


@pytest.mark.parametrize("name", ["", "2x", "a b", "a\n", "x[1]; //", "é", None])
def test_a_name_is_an_identifier(name):
    with pytest.raises(InvalidArguments, match="name: expected a C identifier"):
        Cell(*cell_arguments(np.random.default_rng(0), "gru", 1, 1)).c_header(name)
