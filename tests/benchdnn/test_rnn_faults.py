"""Proof that the driver can fail."""

import re

import numpy as np
import pytest

from pydnn.core.primitive import Primitive
from pydnn.rnn.ref import cells, grid
from tests.support.command import benchdnn

BACKWARD = "--rnn --prop=BWD_DW --alg=gru t3mb2sic4"
both_modes = pytest.mark.parametrize("mode", ["--mode=C", "--mode=G"])


@pytest.fixture
def plant(monkeypatch):
    """`plant(name, spoil)` has every implementation end with `spoil(array, what_it_held)`."""

    def planting(name, spoil):
        execute = Primitive.execute

        def faulty(self, **args):
            before = np.array(args.get(name))
            outputs = execute(self, **args)
            if name in outputs:
                spoil(outputs[name], before)
            return outputs

        monkeypatch.setattr(Primitive, "execute", faulty)

    return planting


def failures(words):
    run = benchdnn(words)
    assert (run.code, set(run.statuses)) == (1, {"FAILED"})
    return re.findall(r"^    (\w+) at (.*): got (\S+), want (\S+) \((\w+)\)", run.out, re.MULTILINE)


@both_modes
@pytest.mark.parametrize("name", ["weights_iter", "src_layer", "bias"])
def test_a_gradient_one_percent_off_in_both_implementations(monkeypatch, plant, mode, name):
    backward = grid.backward

    def faulty(*args):
        diffs = backward(*args)
        return diffs | {name: diffs[name] * 1.01}

    monkeypatch.setattr(grid, "backward", faulty)
    found = failures(f"{mode} --impl=ref {BACKWARD}")
    plant(f"diff_{name}", lambda array, _: np.multiply(array, 1.01, out=array))
    found += failures(f"{mode} --impl=jit --flags=O {BACKWARD}")
    assert [(row[0], row[4]) for row in found] == [(f"diff_{name}", "differences")] * 2
    assert {row[1].startswith("(") for row in found} == {mode == "--mode=G"}  # an element


@both_modes
@pytest.mark.parametrize("name", ["dst_iter", "diff_src_layer", "diff_weights_layer"])
def test_a_nan(plant, mode, name):
    plant(name, lambda array, _: array.put(5, np.nan))
    tensor, index, got, want, _ = failures(f"{mode} {BACKWARD}")[0]
    assert (tensor, got) == (name, "nan") and index.endswith("1, 1)") and np.isfinite(float(want))


@both_modes
@pytest.mark.parametrize("alg", ["augru", "lbr_augru"])
def test_upstreams_augru_formulas_in_the_reference_too(monkeypatch, mode, alg):
    right = cells.gru_bwd_pregemm_part1

    def upstreams(ops, saved, dh, a):
        u = saved.gates[cells.UPDATE]
        d_u, *_ = right(ops, saved, dh, a)
        _, d_o, diff_h, _ = right(ops, saved, dh, None)
        diff_a = -((saved.before.h - saved.gates[2]) * dh * u * u * (1 - u)).sum(-1, keepdims=True)
        return d_u, d_o, diff_h, diff_a

    monkeypatch.setattr(cells, "gru_bwd_pregemm_part1", upstreams)
    found = failures(f"{mode} --rnn --impl=ref --prop=BWD_DW --alg={alg} t3mb2sic4")
    assert {row[4] for row in found} == {"differences"} and len(found) == 6


@pytest.mark.parametrize(
    ("cfg", "error"),
    [
        ("f64", 1e-11),
        ("f32", 1e-4),
        ("f16", 0.005),
        ("f16f32", 0.005),
        ("bf16", 0.04),
        ("bf16f32", 0.04),
        ("u8u8u8u8", 3),
        ("s8s8s8s8", 3),
        ("f32u8f32f32", 0.03),
    ],
)
def test_one_wrong_element_in_each_precision(plant, cfg, error):
    def spoil(array, _):
        array[2, 1, 3] += array.dtype.type(error)

    words = f"--rnn --alg=lbr_gru,lstm --cfg={cfg} t3mb2sic16"
    assert benchdnn(words).statuses == ["PASSED"] * 2
    plant("dst_layer", spoil)
    assert [row[:2] for row in failures(words)] == [("dst_layer", "(2, 1, 3)")] * 2


@pytest.mark.parametrize(
    ("problem", "codes"),
    [("t50mb4sic32", 3), ("--direction=sum t30mb4sic32", 5), ("--direction=concat l2t30sic32", 5)],
)
def test_a_few_codes_late_in_a_long_8_bit_sequence(plant, problem, codes):
    def spoil(array, _):
        array[-1, 1, 3] += codes

    words = f"--rnn --alg=gru,lstm --cfg=u8u8u8u8,s8s8s8s8 {problem}"
    assert benchdnn(words).statuses == ["PASSED"] * 4
    plant("dst_layer", spoil)
    assert [row[0] for row in failures(words)] == ["dst_layer"] * 4


@pytest.mark.parametrize(("cfg", "factor"), [("f16", 1.01), ("bf16f32", 1.03)])
def test_a_wrong_gradient_in_each_narrow_precision(plant, cfg, factor):
    plant("diff_src_layer", lambda array, _: np.multiply(array, factor, out=array))
    assert {row[0] for row in failures(f"--cfg={cfg} {BACKWARD}")} == {"diff_src_layer"}


def test_an_element_that_is_not_written(plant):
    plant("dst_layer", lambda array, before: array.put(0, before.flat[0]))
    assert failures("--rnn --cfg=f32,u8u8u8u8 sic4")


def test_a_sum_that_is_overwritten(plant):
    plant("diff_bias", lambda array, before: np.subtract(array, before, out=array))
    assert {row[0] for row in failures(BACKWARD)} == {"diff_bias"}


def test_a_sum_that_is_not_overwritten(plant):
    plant("diff_bias", lambda array, before: np.add(array, before, out=array))
    assert {row[0] for row in failures(f"--flags=O {BACKWARD}")} == {"diff_bias"}


def test_a_write_into_the_padding(plant):
    plant("dst_layer", lambda array, _: array.base.put(4, 1))
    run = benchdnn("--rnn --trivial-strides=false sic4")
    assert run.statuses == ["FAILED"] and "dst_layer: the padding" in run.out
