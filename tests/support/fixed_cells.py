"""Random fixed-point cells, for tests that compare two ways of running one."""

import numpy as np

from pydnn.fixed import Formats

KINDS = "simple", "gru", "lstm"


def codes(rng, *shape, peak=128):
    return rng.integers(-peak, peak, shape, dtype=np.int8)


def cell_arguments(rng, kind, F, H, peak=40, **bits):
    G, biases = {"simple": (1, 1), "gru": (3, 6), "lstm": (4, 4)}[kind]
    usual = {"dx": 6, "dw": 7, "du": 7, "db": 7, "dz": 4, "dc": 5 if kind == "lstm" else None}
    w, u = codes(rng, G * H, F, peak=peak), codes(rng, G * H, H, peak=peak)
    return kind, w, u, codes(rng, biases * H), Formats(**usual | bits)


def random_state(rng, cell, N):
    return tuple(
        rng.integers(np.iinfo(s.dtype).min, np.iinfo(s.dtype).max, s.shape, s.dtype, endpoint=True)
        for s in cell.initial_state(N)
    )
