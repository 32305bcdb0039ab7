import subprocess
import sys

import pytest

import pydnn
from pydnn.core import settings
from pydnn.testing.data import generate
from tests.support.rnn import each_impl, small


@pytest.fixture
def environment(monkeypatch):
    """Sets variables as if before the first call."""

    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    monkeypatch.setattr(settings, "_chosen_threads", None)
    monkeypatch.setattr(settings, "_default_threads", settings._default_threads.__wrapped__)
    set_variables(PYDNN_NUM_THREADS="", OMP_NUM_THREADS="", PYDNN_VERBOSE="")
    return set_variables


def test_where_the_thread_count_comes_from(environment):
    environment(OMP_NUM_THREADS="many")
    assert pydnn.get_num_threads() == settings.usable_cores()
    environment(OMP_NUM_THREADS="5,2")
    assert pydnn.get_num_threads() == 5
    environment(PYDNN_NUM_THREADS="3")
    assert pydnn.get_num_threads() == 3
    pydnn.set_num_threads(7)
    assert pydnn.get_num_threads() == 7


@pytest.mark.parametrize("n", [0, -1, 1.0, "2", True])
def test_bad_thread_counts(n, environment):
    with pytest.raises(pydnn.InvalidArguments, match="n: expected an integer of at least 1"):
        pydnn.set_num_threads(n)


@pytest.mark.parametrize("text", ["0", "-2", "two", "9" * 5000], ids=lambda text: text[:3])
def test_a_bad_thread_variable(text, environment):
    environment(PYDNN_NUM_THREADS=text)
    with pytest.raises(pydnn.InvalidArguments, match="PYDNN_NUM_THREADS"):
        pydnn.get_num_threads()


def test_a_cpu_quota_limits_the_cores(tmp_path):
    unlimited = settings.usable_cores(tmp_path)
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert settings.usable_cores(tmp_path) == unlimited
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    assert settings.usable_cores(tmp_path) == 1


@each_impl
@pytest.mark.parametrize("verbose", ["0", "1"])
def test_the_verbose_log(verbose, impl, environment, capsys):
    environment(PYDNN_VERBOSE=verbose)
    pd, inputs = pydnn.rnn_fwd_pd(small(), impl=impl), generate(small()).inputs
    primitive = pd.create()
    primitive.execute(**inputs)
    primitive.bind(**inputs)()
    out, err = capsys.readouterr()
    lines = [line.split(",", 4) for line in err.splitlines()]
    assert not out
    assert [line[1] for line in lines] == ["create", "exec", "exec"] * int(verbose)
    for prefix, _, impl_name, time, repro in lines:
        assert (prefix, impl_name) == ("pydnn_verbose", pd.impl_name) and time.endswith(" ms")
        assert "--alg=VANILLA_GRU" in repro and repro.endswith("l1t3mb4sic5slc5dhc5dic5")


def test_errors_are_also_the_builtin_ones():
    assert {pydnn.Error, ValueError} <= set(pydnn.InvalidArguments.__mro__)
    assert {pydnn.Error, NotImplementedError} <= set(pydnn.Unimplemented.__mro__)


def test_slow_modules_wait_for_their_first_use():
    code = "import sys, pydnn.testing; print({'scipy', 'ml_dtypes', 'tabulate'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
