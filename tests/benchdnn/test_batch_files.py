import pytest

from benchdnn import script, words
from tests.support.command import assert_refused, benchdnn

CLEAN = '# shapes\n--alg=LBR_GRU,VANILLA_LSTM --prop=BWD_DW\nt3sic4n"語_é"\n--reset sic5\n'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run_file(folder, content):
    (folder / "batch").write_bytes(content if isinstance(content, bytes) else content.encode())
    return benchdnn("--rnn --mode=L --batch=batch")


@pytest.mark.parametrize(
    "untidy",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN,
        CLEAN.replace(" ", "\t"),
        CLEAN.replace(" ", "\xa0"),
        CLEAN.replace("\n", "  \n\n \n"),
        CLEAN.replace("LBR_GRU", "lbr_Gru").replace("BWD_DW", "bwd_dw"),
        CLEAN.rstrip(),
        CLEAN.replace("\n", " # a comment \\\n"),
        CLEAN.replace(",", ",\\\r\n   "),
        CLEAN.rstrip() + "\\",
    ],
)
def test_untidy_files_give_the_result_of_a_clean_one(folder, untidy):
    want = run_file(folder, CLEAN).repros
    assert len(want) == 3 and want[0].endswith('n"語_é"')
    assert run_file(folder, untidy).repros == want


def test_a_hash_inside_a_word_is_no_comment(folder):
    assert "na#b" in run_file(folder, "sic1na#b").repros[0]


def test_state_carries_into_and_out_of_a_file(folder):
    (folder / "batch").write_text("sic1 --direction=sum")
    inside, after = benchdnn("--rnn --mode=L --alg=gru --batch=batch sic1").repros
    assert "GRU" in inside and "sum" not in inside
    assert "GRU --direction=sum" in after


def test_a_file_may_name_the_driver_or_come_before_it(folder):
    (folder / "whole").write_text("--rnn --mode=L sic1")
    assert benchdnn("--batch=whole").statuses == ["LISTED"]
    assert benchdnn("--mode=L --batch=smoke --rnn").lines


def test_a_name_is_looked_up_as_given_then_beside_other_files_then_among_ours(folder):
    (folder / "set").mkdir()
    (folder / "set/top").write_text("--batch=smoke")
    assert len(benchdnn("--rnn --mode=L --batch=set/top").lines) > 1
    (folder / "set/smoke").write_text("sic1nbeside")
    run = benchdnn("--rnn --mode=L --batch=set/top --batch=smoke")
    assert [repro[-6:] for repro in run.repros] == ["beside"] * 2
    (folder / "smoke").write_text("sic1ngiven")
    assert benchdnn("--rnn --mode=L --batch=set/top").repros[0].endswith("given")


def test_a_mistake_names_the_innermost_file_and_its_line(folder):
    (folder / "inner").write_bytes(b"# one\r\n\r\nsic1 --cfg=f23\r\n")
    assert_refused(run_file(folder, "sic1\n--batch=inner"), "inner:3: ", "did you mean f32?")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n--batch=./batch", "batch:2: '--batch=./batch': this batch file includes itself"),
        ("--batch=.", "got a folder"),
        ("--batch=absent", "no such batch file"),
        (bytes(range(256)), "binary file"),
        (b"sic1\0", "binary file"),
        ("sic1".encode("utf-16"), "expected UTF-8"),
        ("sic" + "1" * 5000, "18 digits"),
        ("# nothing", "expected a problem"),
    ],
    ids=range(8),
)
def test_bad_files(folder, content, message):
    assert_refused(run_file(folder, content), message)


def test_two_files_that_include_each_other(folder):
    (folder / "other").write_text("--batch=batch")
    assert_refused(run_file(folder, "--batch=other"), "other:1", "includes itself")


def test_the_limit_on_nesting(folder):
    for level in range(script.MAX_NESTING):
        (folder / str(level)).write_text(f"--batch={level + 1}")
    (folder / str(script.MAX_NESTING)).write_text("sic1")
    assert benchdnn("--rnn --mode=L --batch=1").statuses == ["LISTED"]
    assert_refused(benchdnn("--rnn --mode=L --batch=0"), "at most 32 deep")


def test_the_limit_on_size(folder):
    content = "sic1 #".ljust(words.MAX_FILE_BYTES, "-")
    assert run_file(folder, content).statuses == ["LISTED"]
    assert_refused(run_file(folder, content + "-"), "at most 16 MiB")


def test_files_that_multiply_each_other_meet_a_limit(folder):
    for level in range(20):
        (folder / str(level)).write_text(f"--batch={level + 1} " * 10)
    (folder / "20").write_text("")
    assert_refused(benchdnn("--rnn --batch=0"), "at most 10,000 batch files")
