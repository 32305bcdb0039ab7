import itertools
import os
import shlex
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pydnn
from benchdnn import drivers
from benchdnn.script import Script
from benchdnn.settings import COMMON
from tests.support.command import COMMAND, assert_refused, benchdnn, in_a_child

PREFIX = "--mode=L --rnn --tag=any:any:any "


def listed(words):
    run = benchdnn(f"--mode=L --rnn {words}")
    assert run.code == 0 and set(run.statuses) == {"LISTED"}
    return [repro.removeprefix(PREFIX) for repro in run.repros]


@pytest.mark.parametrize(
    ("text", "whole"),
    [
        ("sic8", "l1t1mb2sic8slc8dhc8dic8"),
        ("dhc5_sic3__t7", "l1t7mb2sic3slc3dhc5dic5"),
        ("L2MB3Sic4DIC6slc1", "l2t1mb3sic4slc1dhc4dic6"),
        ('sic1_n"mb3_t2:x*2"', 'l1t1mb2sic1slc1dhc1dic1n"mb3_t2:x*2"'),
        ("--l=3 --t=4 --mb=5 l9t9mb9sic2", "l3t4mb5sic2slc2dhc2dic2"),
    ],
)
def test_problem_strings(text, whole):
    assert listed(text) == [whole]


def test_options_hold_until_they_are_set_again():
    one = "l1t1mb2sic1slc1dhc1dic1"
    assert listed("--alg=gru --flags=o sic1 sic1 --flags= sic1 --reset sic1") == [
        f"--alg=VANILLA_GRU --flags=O {one}",
        f"--alg=VANILLA_GRU --flags=O {one}",
        f"--alg=VANILLA_GRU {one}",
        one,
    ]


def test_the_order_of_a_sweep_does_not_follow_the_command_line():
    assert listed("--mb=3,4 --direction=sum, sic1") == [
        "--direction=sum l1t1mb3sic1slc1dhc1dic1",
        "--direction=sum l1t1mb4sic1slc1dhc1dic1",
        "l1t1mb3sic1slc1dhc1dic1",
        "l1t1mb4sic1slc1dhc1dic1",
    ]


def test_aliases_print_as_upstream_does():
    [repro] = listed("--prop=fwd_b --tag=NTC:ldgoi:tnc --alg=augru sic1")
    assert "--prop=FWD_D --tag=bac:abdec:abc --alg=VANILLA_AUGRU " in repro


def test_a_sweep_is_expanded_lazily():
    sizes = ",".join(map(str, range(1, 401)))
    script = Script(["--rnn", f"--l={sizes}", f"--t={sizes}", f"--mb={sizes}", "sic1"])
    assert script.size == 400**3
    assert [task.problem.sizes.MB for task in itertools.islice(script.tasks(), 3)] == [1, 2, 3]


def test_options_after_the_last_problem_draw_a_warning():
    run = benchdnn("--rnn --mode=L sic1 --alg=gru")
    assert run.code == 0 and "warning: argument 4" in run.err and "--alg=gru" in run.err
    assert benchdnn("--rnn --mode=L sic1 --summary=impl").err == ""


MANY = ",".join(["1"] * 500)
MISTAKES = {
    "": "expected a problem",
    "--rnn": "expected a problem",
    "sic4": "expected a driver first: ",
    "--alg=gru sic4": "name a driver first",
    "--rrn sic4": "did you mean --rnn?",
    "--rnn=1 sic4": "without a value",
    "--rnn --alg=VANILA_GRU sic4": "argument 2: '--alg=VANILA_GRU': expected one of VANILLA_RNN",
    "--rnn --alg=gru,LBRGRU sic4": "did you mean LBR_GRU?",
    "--rnn --alg=ltsm sic4": "did you mean lstm?",
    "--rnn --direcion=sum sic4": "did you mean --direction?",
    "--rnn --alg gru sic4": "expected --alg=VALUE",
    "--rnn -alg=gru sic4": "did you mean --alg?",
    "--rnn --zzz sic4": "see benchdnn --rnn --help",
    "--rnn - sic4": "unknown option",
    "--rnn --mode=X sic4": "expected one of C, G, P",
    "--rnn --engine=gpu sic4": "expected one of cpu",
    "--rnn --tag=tnc sic4": "SRC:WEIGHTS:DST",
    "--rnn --tag=ldigo:any:any sic4": "expected one of any, abc, bac",
    "--rnn --mb=-1 sic4": "whole number from 0",
    "--rnn --mb=٣ sic4": "whole number from 0",
    f"--rnn --mb={'9' * 5000} sic4": "at most 18 digits",
    f"--rnn sic{'9' * 5000}": "sic: expected a whole number",
    "--rnn --with-peephole=maybe sic4": "expected one of true, false",
    "--rnn --alpha=nan sic4": "finite number",
    "--rnn --clip=1e999 sic4": "finite number",
    "--rnn --activations=than sic4": "did you mean 'tanh'?",
    "--rnn --activations=tanh:1 sic4": "at most 0 parameters",
    "--rnn --types=bais:f32 sic4": "did you mean bias?",
    "--rnn --strides=bias:1xx sic4": "whole number",
    "--rnn sic4" + "\udcff" * 80: "with a number",
    "--rnn t3": "expected a problem with sic",
    "--rnn sic0": "sic: expected at least 1",
    "--rnn l0sic1": "l: expected at least 1",
    "--rnn sic-3": "sic: expected a whole number",
    "--rnn sic4sic4": "twice",
    "--rnn sic4mb": "with a number",
    "--rnn sic4dlc3": "did you mean",
    "--rnn sic4n\x1b[2J": "printable",
    "--rnn --max-ms-per-prb=0 sic4": "positive",
    "--rnn --jobs=0 sic4": "from 1 to 256",
    "--rnn --repeats-per-prb=0 sic4": "from 1 to",
    "--rnn --summary=all sic4": "expected one of failures",
    "--rnn --jobs=2 --mode=P sic4": "--jobs: expected a mode that does not time",
    "--rnn --mode=P --perf-template=%tiem% sic4": "did you mean time?",
    "--rnn --mode=P --perf-template=%time sic4": "both sides",
    "--rnn --peers=torch sic4": "--peers: expected --mode=P",
    "--rnn --mode=P --peers=pytorch sic4": "did you mean torch?",
    "--rnn --mode=P --peers=all --cold-cache=wei sic4": "run warm",
    "--rnn --mode=P --plot=a.png sic4": "--plot: expected --peers",
    "--rnn --mode=P --peers=all --plot=a.doc sic4": "ends in .png",
    "--rnn --junit=. sic4": "got a folder",
    "--rnn --junit=absent/a.xml sic4": "cannot write there",
    "--rnn --batch= sic4": "the name of a batch file",
    "--rnn --batch=smok": "did you mean smoke?",
    f"--rnn --batch={'x' * 5000}": "no such batch file",
    f"--rnn --l={MANY} --t={MANY} --mb={MANY} sic4": "at most 100,000,000 problems",
    "--rnn sic4 sic4 --alg=wrong sic4": "argument 4",
}


@pytest.mark.parametrize("words", MISTAKES, ids=lambda words: ascii(words[:40]))
def test_a_mistake_is_refused_before_anything_runs(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_refused(benchdnn(words), MISTAKES[words])
    assert not list(tmp_path.iterdir())


def test_a_mistake_in_the_environment_has_no_traceback():
    run = in_a_child("--rnn sic4", env=os.environ | {"PYDNN_NUM_THREADS": "many"})
    assert_refused(run, "PYDNN_NUM_THREADS")


def test_version():
    assert benchdnn("--version") == (0, f"benchdnn {pydnn.__version__}\n", "")


@pytest.mark.parametrize("driver", drivers.names())
def test_help_has_every_option_and_examples_that_parse(driver, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run, kind = benchdnn(f"--{driver} --help"), drivers.load(driver)
    assert run.code == 0 and f"--{driver}" in benchdnn("--help").out
    for option in (*kind.options, *COMMON.values()):
        assert f"--{option.name}=" in run.out
    for example in kind.examples:
        if kind.takes_files:
            (tmp_path / example.split()[0]).touch()
        assert example in run.out and Script([f"--{driver}", *shlex.split(example)]).size


def test_a_closed_pipe_ends_quietly():
    command = [*COMMAND, "--rnn", "--mode=L", "--repeats-per-prb=1000000", "sic4"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        assert child.stdout.readline().startswith(b"0:LISTED")
        child.stdout.close()
        assert (child.stderr.read(), child.wait(60)) == (b"", 141)


def test_a_name_survives_an_output_that_cannot_encode_it():
    run = in_a_child("--rnn --mode=L sic1n語", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert run.code == 0 and run.repros[0].endswith("n\\u8a9e")


@pytest.mark.parametrize("name", ["a;b", "$(id)", '"`id`"', "a b", "it's", '"', "a|b>c"])
def test_a_shell_reads_a_name_in_a_repro_line_as_text(name):
    [repro] = benchdnn("--rnn --mode=L", f"sic1n{name}").repros
    assert repro.endswith(shlex.quote(f"l1t1mb2sic1slc1dhc1dic1n{name}"))


FRAGMENTS = st.sampled_from([*"=,:+-_nx0127. ", "sic", "mb", "tanh", "bias", "any", "e9", "%"])


@given(
    st.sampled_from(["", *(f"--{option.name}=" for option in drivers.load("rnn").options)]),
    st.lists(FRAGMENTS, max_size=8).map("".join) | st.text(max_size=8),
)
def test_any_word_is_accepted_or_refused(start, rest):
    run = benchdnn("--rnn --mode=L", start + rest, "sic1")
    if run.code:
        assert_refused(run, "argument 3")
    else:
        assert set(run.statuses) == {"LISTED"}
