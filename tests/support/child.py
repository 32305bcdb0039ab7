"""Running what could crash or hang in a process of its own, under caps on memory and time."""

import os
import subprocess
import sys
import textwrap

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
import pydnn

def problem(cell="gru", T=20, MB=1, SLC=64, DIC=256, **options):
    desc = pydnn.RnnDesc.from_sizes(cell, T=T, MB=MB, SLC=SLC, DIC=DIC, **options)
    pd, rng = pydnn.rnn_fwd_pd(desc), np.random.default_rng(0)
    return pd, {n: rng.uniform(-0.1, 0.1, pd.md(n).dims).astype("f") for n in pd.inputs}

def resident_megabytes():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20
"""


def command(code):
    return [sys.executable, "-X", "faulthandler", "-c", PRELUDE + textwrap.dedent(code)]


def run_child(code, gigabytes=8, seconds=120, **environment):
    """The child must exit with status 0. It gets two threads, whatever the machine has."""

    def cap():
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (gigabytes << 30,) * 2)

    env = os.environ | {"PYDNN_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"} | environment
    caps = {"timeout": seconds, "preexec_fn": None if sys.platform == "win32" else cap}
    done = subprocess.run(command(code), env=env, capture_output=True, text=True, **caps)
    assert done.returncode == 0, f"status {done.returncode}\n{done.stdout}{done.stderr}"
    return done
