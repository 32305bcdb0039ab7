"""The scan as a primitive: its tensors, and every way to call it."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pydnn
from pydnn import InvalidArguments, Unimplemented, scan_bwd_pd, scan_fwd_pd
from pydnn.testing import check_scan
from pydnn.testing.scan_data import draw, draw_seeds
from tests.support.guarded import Fenced, guarded
from tests.support.scans import assert_close, both_passes, desc_of, normed, normed_desc

DESC = normed_desc(T=4, MB=3, with_lengths=True)
WEIGHTS = "W", "U", "gain"

each_impl = pytest.mark.parametrize("impl", ["jit", "ref"])


def test_tensors():
    fwd_pd = scan_fwd_pd(DESC, "forward_training", impl="ref", wanted=["U", "x"])
    bwd_pd = scan_bwd_pd(fwd_pd)
    assert fwd_pd.inputs == ("x", "reset", "h", "context", *WEIGHTS, "lengths")
    assert fwd_pd.outputs == ("y", "score", "dst_h", "workspace")
    assert {*bwd_pd.inputs} - {*fwd_pd.inputs, *fwd_pd.outputs} == {
        "diff_y",
        "diff_score",
        "diff_dst_h",
    }
    assert bwd_pd.outputs == ("diff_x", "diff_U")
    assert [bwd_pd.md(name).dims for name in ("diff_score", "dst_h")] == [(4, 3), (3, 19)]
    assert (bwd_pd.T, bwd_pd.MB, bwd_pd.desc, bwd_pd.impl_name) == (4, 3, DESC, "ref")


@each_impl
def test_printing_shows_the_schedule(impl):
    text = str(scan_fwd_pd(DESC, "forward_training", impl=impl))
    assert all(word in text for word in ("--cell=normed", "dst_h", "hoisted", "stage", "saved"))


@pytest.mark.parametrize(("T", "MB"), [(0, 3), (4, 0), (1, 1), (9, 1), (2, 17), (5, 40)])
def test_other_sizes(T, MB):
    assert check_scan(DESC.resized(T=T, MB=MB))


def test_a_new_size_does_not_trace():
    calls = []
    desc = desc_of(lambda x, h: calls.append(0) or {"h": h + x}, {"x": ()}, {"h": ()}, {})
    calls.clear()
    results = scan_fwd_pd(desc.resized(T=5, MB=4)).create().execute(x=np.ones((5, 4), "f"))
    assert results["dst_h"].tolist() == [5] * 4 and not calls


@each_impl
def test_padding_is_never_read_and_omitted_tensors_are_zeros(impl):
    arguments, seeds = draw(DESC) | {"lengths": np.int32([2, 4, 0])}, draw_seeds(DESC)
    zeros = {"h": 0 * arguments.pop("h")}, {"diff_score": 0 * seeds.pop("diff_score")}
    want = both_passes(DESC, arguments | zeros[0], seeds | zeros[1], "ref")
    padding = np.arange(4)[:, None] >= arguments["lengths"]
    arguments["x"][padding] = seeds["diff_y"][padding] = np.nan
    assert_close(got := both_passes(DESC, arguments, seeds, impl), want)
    assert not got["y"][padding].any() and not got["diff_x"][padding].any()


@each_impl
@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_nan_stays_in_its_row(impl, special):
    arguments, seeds = draw(DESC) | {"lengths": None}, draw_seeds(DESC)
    arguments["x"][2, 1, 0] = special
    got = both_passes(DESC, arguments, seeds, impl)
    assert np.isnan(got["y"]).any(2).nonzero()[1].tolist() in ([1], [1, 1])
    assert np.isfinite(got["diff_x"][:, ::2]).all() and np.isnan(got["diff_W"]).any()


@each_impl
def test_any_strides_between_guards(impl):
    arguments, seeds = draw(DESC), draw_seeds(DESC)
    want = both_passes(DESC, arguments, seeds, "ref")
    fwd_pd = scan_fwd_pd(DESC, "forward_training", impl=impl)
    for lay in (
        guarded,
        lambda x: guarded(x.T, at_start=True).T,
        lambda x: np.flip(guarded(np.flip(x))),
    ):
        given = {name: lay(x) for name, x in arguments.items()}
        for pd in fwd_pd, scan_bwd_pd(fwd_pd, diff_weights_overwrite=True):
            fences = {n: Fenced(pd.md(n).dims, "f") for n in pd.outputs if n != "workspace"}
            given |= pd.create().execute(**given, **{n: f.array for n, f in fences.items()})
            given |= {name: lay(x) for name, x in seeds.items()}
            assert all(fence.is_intact() for fence in fences.values())
        assert_close(given, want)


@each_impl
def test_weight_gradients_accumulate(impl):
    fwd_pd = scan_fwd_pd(DESC, "forward_training", impl=impl)
    given = draw(DESC) | draw_seeds(DESC)
    given |= fwd_pd.create().execute(**draw(DESC))
    assert given["workspace"].size == 0 or given["workspace"].ctypes.data % 4096 == 0
    once = scan_bwd_pd(fwd_pd).create().execute(**given)
    for overwrites in False, True:
        again = scan_bwd_pd(fwd_pd, overwrites).create().execute(**given, **copy.deepcopy(once))
        twice = [] if overwrites else [f"diff_{name}" for name in WEIGHTS]
        assert_close(again, once | {name: 2 * once[name] for name in twice})


@each_impl
def test_only_what_is_wanted(impl):
    arguments, seeds = draw(DESC), draw_seeds(DESC)
    got = both_passes(DESC, arguments, seeds, impl, wanted=["gain"])
    assert [name for name in got if name.startswith("diff")] == ["diff_gain"]
    assert_close(both_passes(DESC, arguments, seeds, "ref"), got)


@each_impl
def test_streaming_with_packed_weights_and_the_state_in_place(impl):
    arguments = draw(DESC) | {"lengths": None}
    want = scan_fwd_pd(DESC, impl="ref").create().execute(**arguments)
    pd = scan_fwd_pd(DESC.resized(T=1), impl=impl)
    packed = {name: pydnn.reorder(arguments[name], pd.md(name)) for name in WEIGHTS}
    assert all(
        (pydnn.reorder(w, pd.md(n).plain()) == arguments[n]).all() for n, w in packed.items()
    )
    frame = {name: arguments[name][:1].copy() for name in ("x", "reset")}
    call = pd.create().bind(**arguments | packed | frame, dst_h=arguments["h"])
    for t in range(DESC.T):
        for name, array in frame.items():
            array[0] = arguments[name][t]
        assert_close(call(), {"y": want["y"][t, None]})
    assert_close({"h": arguments["h"]}, {"h": want["dst_h"]})
    seeds, plain = draw_seeds(DESC), draw(DESC)
    assert_close(
        both_passes(DESC, plain | packed, seeds, impl), both_passes(DESC, plain, seeds, "ref")
    )


def test_from_many_threads():
    primitive, problems = scan_fwd_pd(DESC).create(), [draw(DESC, seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = [*pool.map(lambda arguments: primitive.execute(**arguments), problems * 4)]
    for arguments, got in zip(problems * 4, results, strict=True):
        assert_close(got, primitive.execute(**arguments), 0)


def test_the_reference_follows_any_forward_pass():
    fwd_pd, arguments, seeds = scan_fwd_pd(DESC, "forward_training"), draw(DESC), draw_seeds(DESC)
    results = fwd_pd.create().execute(**arguments)
    got = scan_bwd_pd(fwd_pd, impl="ref").create().execute(**arguments, **results, **seeds)
    assert_close(both_passes(DESC, arguments, seeds), got)
    with pytest.raises(Unimplemented, match="workspace of a jit forward pass"):
        scan_bwd_pd(scan_fwd_pd(DESC, "forward_training", impl="ref"), impl="jit")


def test_f64_runs_on_generated_code():
    desc = normed_desc(dtype="f64")
    assert scan_fwd_pd(desc).impl_name.startswith("jit") and check_scan(desc)


def test_a_copy_is_the_same_cell():
    for other in pickle.loads(pickle.dumps(DESC)), copy.deepcopy(DESC):
        assert other == DESC != other.resized(T=9) and other.step is normed


def test_the_log(capfd, monkeypatch):
    monkeypatch.setattr("pydnn.core.primitive.is_verbose", lambda: True)
    scan_fwd_pd(DESC, impl="ref").create().execute(**draw(DESC))
    assert capfd.readouterr().err.count("--scan --prop=FWD_I --cell=normed") == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: scan_fwd_pd(normed), "desc: expected a ScanDesc"),
        (lambda: scan_fwd_pd(DESC, "backward"), "prop: expected one of"),
        (lambda: scan_fwd_pd(DESC, impl="fast"), "impl: expected one of"),
        (lambda: scan_fwd_pd(DESC, wanted="x"), "wanted: expected a list"),
        (lambda: scan_fwd_pd(DESC, wanted=["reset"]), "wanted: expected one of x, h, context"),
        (lambda: scan_bwd_pd(scan_fwd_pd(DESC)), "fwd_pd: expected .* got forward_inference"),
        (lambda: DESC.resized(T=-1), "T: expected an integer"),
    ],
)
def test_bad_requests(call, message):
    with pytest.raises(InvalidArguments, match=message):
        call()


def test_bad_tensors_are_refused_before_anything_is_written():
    primitive, good = scan_fwd_pd(DESC).create(), draw(DESC) | {"y": np.full((4, 3, 19), 7, "f")}
    wrong = [(name, bad) for name, x in good.items() for bad in (x[:-1], x.astype("d"))]
    wrong += [("lengths", np.int32([0, 5, 1])), ("W", None), ("dst_h", good["y"][0])]
    for name, value in wrong:
        with pytest.raises(InvalidArguments, match=f"^{name}: |overlap with {name}"):
            primitive.execute(**good | {name: value})
    assert (good["y"] == 7).all()
