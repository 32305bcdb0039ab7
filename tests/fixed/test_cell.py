import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pydnn import InvalidArguments
from pydnn.fixed import Cell, Formats
from pydnn.layers import Rnn, Stack
from tests.support.fixed_cells import KINDS, cell_arguments, codes


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=KINDS)
def cell(request, rng):
    return Cell(*cell_arguments(rng, request.param, 5, 11))


@pytest.mark.parametrize("reverse", [False, True])
def test_each_row_of_a_ragged_batch_is_a_sequence_of_its_own(cell, rng, reverse):
    x, lengths, layer = codes(rng, 6, 3, 5), [6, 0, 2], Rnn(cell, go_backwards=reverse)
    y = layer(x, lengths=lengths)
    for row, length in enumerate(lengths):
        assert_array_equal(y[:length, row], layer(x[:length, row]))
        assert not y[length:, row].any()


def test_streaming_and_single_steps_equal_the_whole(cell, rng):
    x, stream, state = codes(rng, 6, 2, 5), Rnn(cell, stateful=True), cell.initial_state(2)
    for frame, want in zip(x, Rnn(cell)(x), strict=True):
        y, state = cell.step(frame, state)
        assert_array_equal(y, want)
        assert_array_equal(stream(frame[None])[0], want)
    assert_array_equal(stream.state, state)


def test_stacks_and_summarizes(cell, rng, capsys):
    top, x = Cell(*cell_arguments(rng, "gru", 11, 4, dx=7)), codes(rng, 6, 5)
    assert_array_equal(Stack([cell, top])(x), Rnn(top)(Rnn(cell)(x)))
    Stack([cell, top]).summary()
    assert str(cell.macc + top.macc) in capsys.readouterr().out


def test_serves_many_threads(cell, rng):
    layer, inputs = Rnn(cell), codes(rng, 16, 50, 2, 5)
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(layer, inputs)), [layer(x) for x in inputs])


def test_keeps_its_own_weights_and_pickles(rng):
    arguments, x = cell_arguments(rng, "gru", 5, 3), codes(rng, 4, 5)
    cell = Cell(*arguments, impl="ref")
    want = Rnn(Cell(*arguments))(x)
    arguments[1][:] = 0
    copy = pickle.loads(pickle.dumps(cell))
    assert copy.impl_name == "ref" and not copy.weights["w"].flags.writeable
    assert_array_equal(Rnn(copy)(x), want)


def test_encode_rounds_to_even_and_saturates(cell):
    x = np.array([0.5, 1.5, -2.5, 200, -np.inf]) / 2**cell.formats.dx
    assert_array_equal(cell.encode(x), np.int8([0, 2, -2, 127, -128]), strict=True)
    for wrong in (np.array([np.nan]), np.int8([1])):
        with pytest.raises(InvalidArguments, match="x: expected"):
            cell.encode(wrong)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.int16])
def test_inputs_are_never_cast(cell, dtype):
    with pytest.raises(InvalidArguments, match="x: expected type s8"):
        Rnn(cell)(np.zeros((2, 5), dtype))


@pytest.mark.parametrize(
    ("kind", "bits", "message"),
    [
        ("gru", {"dx": 1, "dw": 2, "db": 3}, r"si = dx \+ dw - dz: .* got -1"),
        ("gru", {"du": -4}, r"sh = dh \+ du - dz: .* got -1"),
        ("gru", {"db": 14}, r"sb = dx \+ dw - db: .* got -1"),
        ("simple", {"du": 29}, r"sh = dh \+ du - dz: .* got 32"),
        ("gru", {"dz": 8}, "dz: expected a value from 0 to 7, got 8"),
        ("lstm", {"dz": -1}, "dz: expected a value from 0 to 7, got -1"),
        ("lstm", {"dc": 8}, "dc: expected a value from 0 to 7, got 8"),
        ("lstm", {"dc": None}, "dc: expected with an LSTM"),
        ("gru", {"dc": 4}, "dc: expected with an LSTM, and only then"),
        ("gru", {"dx": 6.0}, "dx: expected an integer"),
        ("gru", {"db": -10}, "w: expected sums that fit 32 bits"),
    ],
)
def test_formats_that_break_a_precondition(rng, kind, bits, message):
    with pytest.raises(InvalidArguments, match=message):
        Cell(*cell_arguments(rng, kind, 3, 4, **bits))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kind": "rnn"}, "kind: expected one of simple, gru, lstm"),
        ({"w": np.zeros((7, 3), np.int8)}, r"w: expected shape \[3 \* units"),
        ({"w": np.zeros((6, 3))}, "w: expected type s8"),
        ({"u": np.zeros((2, 6), np.int8)}, r"u: expected shape \(6, 2\)"),
        ({"b": np.zeros(6, np.int8)}, r"b: expected shape \(12,\)"),
        ({"formats": {"dx": 7}}, "formats: expected Formats"),
        ({"activation": "sigmoid"}, "activation: expected one of tanh"),
        ({"impl": "fast"}, "impl: expected one of jit, ref"),
    ],
)
def test_wrong_arguments(rng, change, message):
    names = "kind", "w", "u", "b", "formats"
    arguments = dict(zip(names, cell_arguments(rng, "gru", 3, 2), strict=True))
    with pytest.raises(InvalidArguments, match=message):
        Cell(**arguments | change)


def test_formats_are_values():
    formats = Formats(dx=np.int8(7), dw=6, du=8, db=7, dh=7, dz=5)
    assert (formats.si, formats.sh, formats.sb) == (8, 10, 6)
    assert type(formats.dx) is int and {formats} == {replace(formats)}
