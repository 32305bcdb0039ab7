"""The drivers of the feed-forward operators."""

import importlib
import re

import numpy as np
import pytest

import pydnn
from benchdnn.script import Script
from pydnn.core.primitive import Primitive
from tests.support.command import assert_refused, benchdnn
from tests.support.operators import md, pd_of

PROBLEMS = {
    "conv": "ic5ih7oc6kh3ph1",
    "ip": "ic5ih3oc6",
    "pool": "ic5ih7kh3sh2",
    "softmax": "3x19",
    "concat": "2x3x5:2x4x5",
    "binary": "2x19:2x19",
    "bnorm": "ic5ih7",
    "eltwise": "2x19",
    "reorder": "2x19x3",
    "l2norm": "2x19x3",
}
every_driver = pytest.mark.parametrize("driver", PROBLEMS)


def driver_class(driver):
    return importlib.import_module(f"benchdnn.drivers.{driver}").DRIVER


@every_driver
@pytest.mark.parametrize("impl", ["jit", "ref"])
def test_smoke(driver, impl):
    run = benchdnn(f"--{driver} --impl={impl} --batch=smoke")
    assert (run.code, set(run.statuses)) == (0, {"PASSED"}), run.out


@every_driver
def test_repro_lines_repeat_their_problems(driver):
    repros = benchdnn(f"--{driver} --mode=L --batch=smoke").repros
    assert len(set(repros)) == len(repros) > 1
    for repro in repros:
        assert benchdnn(f"--mode=L {repro}").repros == [repro]


@every_driver
def test_the_examples_in_the_help_are_valid(driver):
    for example in driver_class(driver).examples:
        run = benchdnn(f"--{driver} --mode=I {example}")
        assert (run.code, set(run.statuses)) == (0, {"INITIALIZED"}), run.out


@every_driver
@pytest.mark.parametrize("error", [1e-3, np.nan])
def test_one_wrong_element_fails(monkeypatch, driver, error):
    bind = Primitive.bind

    def faulty(self, **args):
        def call():
            outputs = bind(self, **args)()
            outputs["dst"][(1,) * outputs["dst"].ndim] += error
            return outputs

        return call

    monkeypatch.setattr(Primitive, "bind", faulty)
    run = benchdnn(f"--{driver} {PROBLEMS[driver]}")
    assert (run.code, run.statuses) == (1, ["FAILED"])
    assert re.search(r"^    dst at \W1(, 1)+\W: got ", run.out, re.MULTILINE), run.out


def test_a_zero_that_is_never_written_fails(monkeypatch):
    def bind(self, src, dst):
        def call():
            np.copyto(dst, src, where=src > 0)
            return {"dst": dst}

        return call

    monkeypatch.setattr(Primitive, "bind", bind)
    run = benchdnn("--eltwise --alg=relu 4x9")
    assert run.statuses == ["FAILED"] and "got nan, want 0 " in run.out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        *[(f"--conv --dir={d} ic4ih5oc4kh3", "backward") for d in ("BWD_D", "BWD_W", "BWD_WB")],
        *[
            (f"--{driver} --dir=BWD_D {PROBLEMS[driver]}", "backward")
            for driver in ("ip", "pool", "softmax", "bnorm", "eltwise", "l2norm")
        ],
        ("--conv ic4id5oc4kd3", "3-D"),
        ("--ip ic4id5oc4", "3-D"),
        ("--pool ic4id5kd3", "3-D"),
        ("--conv --dt=bf16 ic4ih5oc4kh3", "got bf16"),
        ("--conv --stag=aBcd16b ic4ih5oc4kh3", "blocked layouts"),
        ("--conv --attr-post-ops=relu+sum ic4ih5oc4kh3", "post-ops"),
        ("--conv --attr-post-ops=relu:0.5 ic4ih5oc4kh3", "post-ops"),
        ("--eltwise --alg=tanh 2x3", "only relu"),
        ("--binary 2x3:1x3", "broadcasting"),
        ("--softmax --alg=LOGSOFTMAX 2x3", "LOGSOFTMAX"),
        ("--bnorm --flags=CH ic4ih5", "need G"),
    ],
)
def test_what_is_not_implemented_is_skipped_with_its_cause(words, cause):
    run = benchdnn(words)
    assert (run.code, [line[1:3] for line in run.lines]) == (0, [("SKIPPED", "Case not supported")])
    assert cause in run.out.splitlines()[1]


@pytest.mark.parametrize(
    "words",
    [
        "--conv g3ic4ih5oc4kh3",
        "--softmax --axis=2 2x3",
        "--softmax --inplace=true --ddt=f16 2x3",
        "--concat 2x3:3x3",
        "--concat --sdt=f32:f16 2x3:2x3:2x3",
        "--reorder --dtag=acb 2x3",
    ],
)
def test_contradictions_are_invalid_cases(words):
    assert [line[1:3] for line in benchdnn(words).lines] == [("SKIPPED", "Invalid case")]


@pytest.mark.parametrize(
    ("words", "part"),
    [
        ("--conv ih5oc4kh3", "expected ic"),
        ("--conv ic4ih5oc4", "expected kh"),
        ("--conv ic4ih5oc4kh3sh0", "expected sh"),
        ("--conv ic4ih2oc4kh5", "room for the kernel"),
        ("--conv --dt=f32:f32 ic4ih5oc4kh3", "src:weights:dst"),
        ("--conv --attr-post-ops=rule ic4ih5oc4kh3", "rule"),
        ("--pool --alg=min ic4ih5kh3", "avg_np"),
        ("--bnorm --flags=Q ic4", "GCHRA"),
        ("--bnorm ic4eps-1", "eps"),
        ("--binary 2x3", "2 source"),
        ("--softmax 2xx3", "expected"),
    ],
)
def test_mistakes_are_refused(words, part):
    assert_refused(benchdnn(words), part)


@pytest.mark.parametrize(
    ("driver", "given", "printed"),
    [
        ("conv", "ic3ih9oc4kh3", "ic3ih9oc4oh7kh3ph0"),
        ("conv", "ic3ih9oc4oh9kh3", "ic3ih9oc4oh9kh3ph1"),
        ("conv", "ic3oc4_iw9kw3dw1", "ic3iw9oc4ow5kw3pw0dw1"),
        ("conv", "mb1g2ic4oc4ih9kh3sh2iw5kw1", "g2mb1ic4ih9iw5oc4oh4ow5kh3kw1sh2sw1ph0pw0"),
        ("pool", 'ic3ih8iw8kh2kw2sh2sw2_n"a"', 'ic3ih8oh4kh2sh2ph0n"a"'),
        ("ip", "mb2oc5ic3ih2iw4", "ic3ih2iw4oc5"),
        ("bnorm", "ic3iw5eps1e-5_nsteps1", "ic3iw5eps1e-05nsteps1"),
        ("concat", "2X3:2x4_nboth", "2x3:2x4_nboth"),
    ],
)
def test_parsing_deduces_sizes_and_reads_what_is_printed(driver, given, printed):
    (repro,) = benchdnn(f"--{driver} --mode=L {given}").repros
    assert repro.split()[-1] == printed
    assert driver_class(driver).parse(printed) == driver_class(driver).parse(given)


X, HALF = md(2, 6, 9, 8), pydnn.MemoryDesc((2, 6, 9, 8), "f16", "acdb")


@pytest.mark.parametrize(
    "desc",
    [
        pydnn.ConvDesc(HALF, md(4, 3, 3, 2), groups=2, padding=[(1, 0), 2], dilations=(1, 2)),
        pydnn.ConvDesc(X, md(4, 6, 1, 1, dtype="s8"), with_scale=True, with_residual=True),
        pydnn.InnerProductDesc(X, md(5, 6, 9, 8), with_bias=True, relu=True),
        pydnn.PoolDesc("avg", HALF, kernel=3, strides=1, padding=1, count_padding=False),
        pydnn.BatchNormDesc(HALF, epsilon=1e-5, relu=True),
        pydnn.ReluDesc(HALF),
        pydnn.AddDesc(X, HALF, relu=True),
        pydnn.ConcatDesc([HALF, X], axis=2),
        pydnn.SoftmaxDesc(HALF, X),
        pydnn.L2NormDesc(X, axis=2, epsilon=0.5),
        pydnn.ReorderDesc(X, HALF),
    ],
    ids=lambda desc: type(desc).__name__,
)
def test_the_library_logs_arguments_that_give_its_descriptor(desc):
    (task,) = Script(pd_of(desc).repro.split()).tasks()
    assert pd_of(task.problem.descriptor()).repro == pd_of(desc).repro
    assert task.problem.descriptor().dst == desc.dst


@pytest.mark.parametrize(
    ("driver", "name", "passed", "volumes"),
    [
        ("conv", "shapes_basic", 36, 18),
        ("conv", "shapes_mobilenet", 11, 0),
        ("ip", "shapes_dlrm", 7, 0),
        ("ip", "shapes_resnet_50", 1, 0),
        ("pool", "shapes_basic", 21, 11),
        ("pool", "shapes_resnet_50", 2, 0),
    ],
)
def test_upstream_files(upstream, driver, name, passed, volumes):
    run = benchdnn(f"--{driver} --dir=FWD_I --mb=1", f"--batch={upstream / driver / name}")
    assert (run.code, run.statuses) == (0, ["PASSED"] * passed + ["SKIPPED"] * volumes)
    assert run.out.count("3-D problems are not implemented") == volumes


@pytest.mark.frameworks
@pytest.mark.parametrize("driver", [driver for driver in PROBLEMS if driver != "reorder"])
def test_onnx_runtime_gets_the_same_problem(driver):
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    options = {"conv": "--attr-scales=wei:per_oc --attr-post-ops=sum+relu", "bnorm": "--flags=GCHR"}
    words = f"--{driver} {options.get(driver, '')} {PROBLEMS[driver]}"
    (task,) = Script(words.split()).tasks()
    case = task.problem.case(None)
    case.create()
    theirs = task.problem.peers["onnxruntime"](task.problem, 1).results()
    np.testing.assert_allclose(theirs["dst"], case.run()["dst"], rtol=0, atol=1e-5)
