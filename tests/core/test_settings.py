import subprocess
import sys

import numpy as np
import pytest

import pydnn
from pydnn.core import cgroups, settings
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
    monkeypatch.setattr(settings, "_variable_threads", settings._variable_threads.__wrapped__)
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


def v1(group, quota):
    return {f"cpu/{group}/cpu.cfs_quota_us": quota, f"cpu/{group}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        (None, {}, 16),
        (None, {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "9900000 100000"}, 16),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "350000 100000"}, 3),
        ("0::/a/b", {"a/b/cpu.max": "200000 100000", "a/cpu.max": "500000 100000"}, 2),
        ("0::/a/b", {"a/c/cpu.max": "200000 100000", "cpu.max": "damaged"}, 16),
        ("3:cpuset:/c\n2:cpu,cpuacct:/a/b\n0::/", v1("a/b", "-1") | v1("a", "400000"), 4),
        ("2:cpu:/not/mounted/here", v1(".", "500000"), 5),
    ],
)
def test_the_tightest_cpu_quota_limits_the_cores(membership, files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(16), raising=False)
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        if text:
            (tmp_path / name).write_text(f"{text}\n")
    assert settings.usable_cores(tmp_path, tmp_path / "membership") == cores


def test_memory_limits_come_from_all_groups_above(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    files = {"own": "0::/a/b", "a/b/memory.max": "max", "a/memory.max": "8589934592"}
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    assert cgroups.memory_limits(tmp_path, tmp_path / "own") == [2**33]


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


def logged_calls(capsys):
    return [line.split() for line in capsys.readouterr().err.splitlines() if ",exec," in line]


def test_the_verbose_log_has_the_layouts_of_the_call(environment, capsys):
    environment(PYDNN_VERBOSE="1")
    pd, inputs = pydnn.rnn_fwd_pd(small()), generate(small()).inputs
    primitive, names = pd.create(), ("weights_layer", "weights_iter")
    ldgoi = pydnn.MemoryDesc(pd.md("weights_iter").dims, "f32", "ldgoi")
    ntc = pydnn.reorder(inputs["src_layer"], pydnn.MemoryDesc((3, 4, 5), "f32", "ntc"))
    packed = {name: pydnn.reorder(inputs[name], pd.md(name)) for name in names}
    primitive.execute(**inputs)
    primitive.execute(**inputs | packed)
    primitive.bind(**inputs | {name: pydnn.reorder(inputs[name], ldgoi) for name in names})()
    primitive.execute(**inputs | packed | {"src_layer": ntc})
    tags = ["any:abcde:any", "any:any:any", "any:abdec:any", "bac:any:any"]
    assert [words[2] for words in logged_calls(capsys)] == [f"--tag={tag}" for tag in tags]


def test_the_verbose_log_tells_a_plain_filter_from_a_packed_one(environment, capsys):
    environment(PYDNN_VERBOSE="1")
    x, weights = np.ones((2, 8), "f"), np.ones((3, 8), "f")
    pd = pydnn.inner_product_pd(pydnn.InnerProductDesc(x, weights))
    for form in weights, pydnn.reorder(weights, pd.md("weights")):
        pd.create().execute(src=x, weights=form)
    assert ["--wtag=ab" in words for words in logged_calls(capsys)] == [True, False]


def test_errors_are_also_the_builtin_ones():
    assert {pydnn.Error, ValueError} <= set(pydnn.InvalidArguments.__mro__)
    assert {pydnn.Error, NotImplementedError} <= set(pydnn.Unimplemented.__mro__)


def test_slow_modules_wait_for_their_first_use():
    code = "import sys, pydnn.testing; print({'scipy', 'ml_dtypes', 'tabulate'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
