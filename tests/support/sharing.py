"""Make the engine divide a scan in a given way, whatever it would have chosen."""

import functools

from pydnn.graph.recurrence import program
from pydnn.rnn import jit as rnn_jit
from pydnn.scan import jit as scan_jit


def share(monkeypatch, way, chunk=None, turns=None):
    """The plans that this leads to are kept apart from all others, and end with the test."""

    def partition(job, chains, *_):
        return way._replace(chains=min(way.chains, chains))

    monkeypatch.setattr(program, "partition", partition)
    if chunk:
        monkeypatch.setattr(program, "chunk_steps", lambda *_: chunk)
    if turns:
        monkeypatch.setattr(program, "groups_per_team", lambda *_: turns)
    for module in (rnn_jit, scan_jit):
        monkeypatch.setattr(module, "_lowered", functools.cache(module._lowered.__wrapped__))
