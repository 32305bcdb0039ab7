"""Compiling never hangs or crashes: beside other threads, across a fork, on a small stack."""

import re
from pathlib import Path

import pytest

import pydnn
from tests.support.child import run_child

# `stall()` returns once another thread is inside the compiler, where it stays until `go` is set.
STALL = """
        from pydnn.codegen.compile import kernel
        from pydnn.codegen.host import current_isa
        inside, go = threading.Event(), threading.Event()

        @kernel
        def slow(args, isa):
            inside.set()
            go.wait()
            problem("lstm", T=2, DIC=8)[0].create()

        def stall():
            threading.Thread(target=slow(current_isa()).binary).start()
            inside.wait()
            threading.Timer(0.3, go.set).start()

        def check(pd, args, primitive=None):
            want = pydnn.rnn_fwd_pd(pd.desc, impl="ref").create().execute(**args)["dst_layer"]
            got = (primitive or pd.create()).execute(**args)["dst_layer"]
            np.testing.assert_allclose(got, want, atol=1e-5)
"""


def test_threads_and_forks_wait_for_a_compile_and_then_compile_too(tmp_path):
    code = """
        pd, args = problem(MB=32)
        primitive = pd.create()
        stall()
        first_threaded_call = threading.Thread(target=check, args=[pd, args, primitive])
        first_threaded_call.start()
        if not (child := os.fork()):
            signal.alarm(100)
            check(*problem("vanilla_rnn", MB=32))
            os._exit(0)
        first_threaded_call.join()
        assert os.waitpid(child, 0)[1] == 0
    """
    assert run_child(STALL + code, PYDNN_CACHE_DIR=str(tmp_path)).stderr == ""


def test_a_small_stack_and_a_large_array_are_no_obstacles(tmp_path):
    """Beside 5 GiB, code and constants can load further apart than 32 bits reach."""
    code = """
        from concurrent.futures import ThreadPoolExecutor
        def work():
            held = []
            for cell in ("vanilla_rnn", "gru", "lstm"):
                check(*problem(cell, MB=3))
                held.append(np.zeros(5 << 30, "u1"))
        threading.stack_size(48 << 10)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(work).result()
    """
    run_child(STALL + code, gigabytes=24, PYDNN_CACHE_DIR=str(tmp_path))


@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_workers_do_not_inherit_a_small_stack_size(cell):
    code = f"""
        from concurrent.futures import ThreadPoolExecutor
        threading.stack_size(40 << 10)
        with ThreadPoolExecutor(1) as pool:
            for rows in (1, 32, 32, 32):
                pool.submit(check, *problem("{cell}", MB=rows, SLC=256, DIC=512)).result()
        assert threading.stack_size() == 40 << 10
    """
    run_child(STALL + code)


def test_threads_that_make_one_node_together_get_one_object():
    run_child("""
        from concurrent.futures import ThreadPoolExecutor
        from pydnn.graph import parameter
        sys.setswitchinterval(1e-6)
        def make(start):
            start.wait()
            return [parameter(f"x{index}", [1]) for index in range(2000)]
        with ThreadPoolExecutor(4) as pool:
            for _ in range(5):
                first, *others = pool.map(make, [threading.Barrier(4)] * 4)
                assert all(nodes == first for nodes in others)
                del first, others
    """)


@pytest.mark.parametrize("pattern", [r"cached_property", r"\b(R?Lock|Condition|Semaphore)\("])
def test_there_are_no_locks_but_the_listed_ones(pattern):
    """`pydnn/codegen/locks.py` has the reasons."""
    package = Path(pydnn.__file__).parent
    files = [p for p in package.rglob("*.py") if re.search(pattern, p.read_text("utf-8"))]
    assert {p.relative_to(package).as_posix() for p in files} <= {
        "codegen/locks.py",
        "core/interning.py",
        "core/lazy.py",
        "torch/scanning/overriding.py",
    }
