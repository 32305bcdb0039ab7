"""`check_scan` passes what is right, on any cell, and finds what is wrong."""

import numpy as np
import pytest

from pydnn import InvalidArguments
from pydnn.frontends.tracing import ufuncs
from pydnn.testing import check_scan
from pydnn.testing.scan_oracle import ScanOracle
from tests.support.scans import both_passes, desc_of, normed_desc


def simple(step, dtype="f64", **sizes):
    return desc_of(step, {"x": (8,)}, {"h": (8,)}, {"W": (8, 8)}, dtype=dtype, **sizes)


def test_it_checks_the_tracer(monkeypatch):
    monkeypatch.setitem(ufuncs.OF_REALS, "sinh", ufuncs.OF_REALS["sin"])
    report = check_scan(simple(lambda x, h, W: {"h": h @ W + np.sinh(x / 10)}))
    assert {"dst_h", "dst_h (inference)", "diff_x"} <= {row.tensor for row in report.failures}


def test_each_tensor_is_judged_in_f32():
    oracle = ScanOracle(desc := normed_desc(T=6, with_lengths=True), 0, {})
    right = both_passes(desc, oracle.arguments, oracle.seeds, "ref")
    for name in [None, *right]:
        got = right | ({name: right[name] * np.float32(1.001)} if name else {})
        gradients = {each: x for each, x in got.items() if each.startswith("diff")}
        rows = oracle.check_results(got) + oracle.check_gradients(gradients)
        assert {row.tensor for row in rows if not row.ok} == {name} - {None}


def test_full_differences_every_element():
    desc = desc_of(lambda x, h: {"h": h * x}, {"x": (2,)}, {"h": (2,)}, {}, dtype="f64")
    report = check_scan(desc, full=True)
    assert report and all(isinstance(row.index, tuple) for row in report.rows)


def test_a_cell_that_amplifies_errors():
    desc = simple(lambda x, h, W: {"h": np.tanh(4 * h @ W + x), "y": h}, "f32", T=25)
    oracle = ScanOracle(desc, 0, {})
    got = both_passes(desc, oracle.arguments, oracle.seeds, "ref")
    gradients = {name: got[name] for name in ("diff_x", "diff_h", "diff_W")}
    assert all(
        row.ok for row in oracle.check_results(got) + oracle.check_differences(gradients, False)
    )


def test_a_row_at_a_kink_is_judged_no_further():
    x = np.ones((3, 2, 8))
    x[1, 0, 3] = 1e-9
    desc = simple(lambda x, h, W: {"h": h @ W + np.maximum(x, 0), "y": h})
    seeds = ScanOracle(desc, 0, {"x": x}).seeds
    assert seeds["diff_y"].any(2).tolist() == [[True, True], [False, True], [False, True]]
    assert check_scan(desc, full=True, values={"x": x})


def test_it_finds_data_or_asks_for_it():
    assert check_scan(
        simple(lambda x, h, W: {"h": np.sqrt(h @ W) + np.log1p(x) * np.log(x + 0) ** 2})
    )
    desc = simple(lambda x, h, W: {"h": h @ W + np.log(x - 5)})
    with pytest.raises(InvalidArguments, match=r"values: .* NaN or infinity in dst_h"):
        check_scan(desc)
    assert check_scan(desc, values={"x": np.full((3, 2, 8), 7.0)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"desc": None}, "desc: expected a ScanDesc"),
        ({"seed": -1}, "seed: expected an integer"),
        ({"values": [1]}, "values: expected a dict"),
        ({"values": {"w": np.ones(1)}}, "values: expected one of x, h, W"),
        ({"values": {"W": np.ones(1)}}, r"W: expected shape \(8, 8\)"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(InvalidArguments, match=message):
        check_scan(**{"desc": simple(lambda x, h, W: {"h": h})} | options)
