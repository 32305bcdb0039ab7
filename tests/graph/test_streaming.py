"""The pass from whole sequences to pulses: the operators and the states of one call."""

import pytest

import pydnn.graph as G
from pydnn.core.sizes import guarding
from pydnn.graph.node import name_of
from pydnn.graph.streaming import TIME, Streamer
from tests.support.graphs import graph_of, weights


def conv(x, taps, pads, stride=1, dilation=1, **options):
    return G.conv(x, weights(2, 2, taps), [stride], [dilation], [pads], **options)


def shifted(x, by):
    return G.narrow(G.pad(x, [(0, 0), (0, 0), (by, 0)]), 2, 0, TIME)


@pytest.mark.parametrize(
    ("function", "stride", "delay", "work", "histories"),
    [
        (lambda x: G.tanh(x), 1, 0, "tanh", []),
        (lambda x: conv(x, 3, (2, 0)), 1, 0, "concat conv", [2]),
        (lambda x: conv(x, 3, (2, 0)) + conv(x, 5, (4, 0)), 1, 0, "concat conv conv add", [4]),
        (lambda x: x + conv(x, 3, (1, 1)), 1, 1, "concat conv add where", [2]),
        (lambda x: conv(x, 4, (2, 0), stride=2), 2, 0, "concat conv", [2]),
        (
            lambda x: conv(x, 4, (0, 2), stride=2, is_transposed=True),
            1,
            0,
            "concat conv_transpose",
            [1],
        ),
        (lambda x: x - shifted(x, 1), 1, 0, "concat subtract", [1]),
        (lambda x: G.cumsum(x, 2), 1, 0, "concat cumsum", [1]),
        (lambda x: conv(x, 2, (500, 0), dilation=500), 1, 0, "scatter gather concat conv", [501]),
    ],
)
def test_a_call_does_what_one_would_write_by_hand(function, stride, delay, work, histories):
    with guarding({repr(TIME): 2000}):
        streamer = Streamer(graph_of(function, (1, 2, TIME)), ["y"])
    outputs, states, _ = streamer.call(1, 1)
    nodes = G.Graph((), (outputs["y"],)).nodes
    steps = [x.op for x in nodes if x.dtype == G.F32 and x.kind not in ("leaf", "view")]
    assert (streamer.stride, streamer.tracks["y"].delay, " ".join(steps)) == (stride, delay, work)
    assert [x.size // 2 for x in states if x.dtype == G.F32] == histories
    assert streamer.rings == {name_of(x) for x in states if x.size > 1000}
