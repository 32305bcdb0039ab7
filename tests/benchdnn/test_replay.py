"""Given a line of the PYDNN_VERBOSE log, benchdnn makes the call that was logged."""

import numpy as np
import pytest

import pydnn
from benchdnn.drivers.sparse import synthetic_matrix
from pydnn import fixed, layers, wavegru
from tests.support.command import benchdnn
from tests.support.fixed_cells import cell_arguments, codes
from tests.support.operators import inputs_of, md, pd_of, placed

X = md(2, 6, 5, 4)


def last_call(log):
    return [line.split(",", 4)[4] for line in log.splitlines() if ",exec," in line][-1]


@pytest.fixture
def replay(monkeypatch, capsys):
    """Runs the latest call's arguments, which must log themselves. Gives their words."""
    monkeypatch.setenv("PYDNN_VERBOSE", "1")

    def replaying():
        logged = last_call(capsys.readouterr().err)
        run = benchdnn(f"--mode=R {logged}")
        assert run.statuses == ["EXECUTED"] and last_call(run.err) == logged
        return logged.split()

    return replaying


@pytest.mark.parametrize("place", ["last", "last_gaps"])
@pytest.mark.parametrize(
    ("desc", "words"),
    [
        (pydnn.ConvDesc(X, md(3, 6, 2, 2)), "--stag=acdb --wtag=acdb --dtag=abcd"),
        (pydnn.SoftmaxDesc(X), "--stag=acdb --dtag=abcd"),
        (pydnn.AddDesc(X, X), "--stag=acdb:acdb"),
        (pydnn.ConcatDesc([X, X]), "--stag=acdb:acdb"),
    ],
    ids=["conv", "softmax", "add", "concat"],
)
def test_an_operator_on_other_layouts_than_those_described(replay, desc, words, place):
    pd = pd_of(desc, impl="ref")
    pd.create().execute(**{name: placed(x, place)[0] for name, x in inputs_of(pd).items()})
    assert set(words.split()) <= set(replay())


@pytest.mark.parametrize(("start", "end", "sizes"), [(2, 6, "head2tail3"), (5, 1, "head5tail4")])
def test_gates_on_a_range_of_units(replay, start, end, sizes):
    sums = dict.fromkeys(["recurrent", "conditioning"], np.ones((3, 9), "f"))
    wavegru.gru_gates_pd(9).create().execute(**sums, h=np.ones(9, "f"), start=start, end=end)
    assert replay()[-1] == f"dhc9{sizes}"


@pytest.mark.parametrize("pattern", ["blocks", "scattered", "diagonal"])
def test_a_sparse_matrix_is_replayed_in_its_form(pattern):
    pd = wavegru.sparse_matvec_pd(
        synthetic_matrix(np.random.default_rng(1), 512, 512, pattern, 1 / 16)
    )
    assert f"--pattern={pattern}" in pd.repro.split()
    assert f"stored as {pd.storage}" in benchdnn(f"-v2 {pd.repro}").out


def test_a_fixed_point_cell_with_lengths(replay):
    rng = np.random.default_rng(0)
    layer = layers.Rnn(fixed.Cell(*cell_arguments(rng, "gru", 3, 4)))
    layer.run(codes(rng, 6, 3, 3), lengths=[6, 2, 4])
    assert "--with-lengths=true" in replay()
