"""One-step latency: a stateful layer, and `execute` on packed weights, against ONNX Runtime.

    python benchmarks/streaming.py [--units 32 128 256] [--rows 1] [--threads 1]

Each contestant takes one frame and carries its state to the next call, on the same weights. They
take short turns in rotating order, and a ratio is the median over the rounds, so that a machine
whose speed drifts treats them alike. Needs `pip install onnx onnxruntime`.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from tabulate import tabulate

import pydnn
from pydnn.core.dtypes import Array
from pydnn.layers import Layer, from_onnx

Step = Callable[[], Array]
CELLS = {"lbr_gru": ("GRU", 3), "gru": ("GRU", 3), "lstm": ("LSTM", 4)}


def onnx_model(cell: str, units: int, rows: int) -> Any:
    from onnx import TensorProto, helper, numpy_helper

    (op, gates), rng = CELLS[cell], np.random.default_rng(0)
    shapes = {"W": (gates * units, units), "R": (gates * units, units), "B": (2 * gates * units,)}
    weights = [
        numpy_helper.from_array(rng.normal(0, units**-0.5, (1, *shape)).astype(np.float32), name)
        for name, shape in shapes.items()
    ]
    states = ["h", "c"][: 1 + (op == "LSTM")]
    results = [f"next_{name}" for name in states]
    # Y is left out: after one step it equals h, and ONNX Runtime is faster without it.
    options = {"hidden_size": units, "linear_before_reset": 1 if cell == "lbr_gru" else None}
    node = helper.make_node(op, ["x", *shapes, "", *states], ["", *results], **options)
    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, rows, units)) for name in names]
        for names in (["x", *states], results)
    )
    graph = helper.make_graph([node], cell, inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)], ir_version=10)


def onnxruntime_step(model: Any, x: Array, threads: int) -> Step:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    run = onnxruntime.InferenceSession(model.SerializeToString(), options).run
    results = [value.name for value in model.graph.output]
    feeds = {value.name: np.zeros_like(x) for value in model.graph.input} | {"x": x}

    def gru() -> Array:
        (feeds["h"],) = run(results, feeds)
        return feeds["h"]

    def lstm() -> Array:
        feeds["h"], feeds["c"] = run(results, feeds)
        return feeds["h"]

    return lstm if "c" in feeds else gru


def execute_step(layer: Layer, x: Array) -> Step:
    cell: Any = layer.cells[0]
    _, rows, units = x.shape
    pd = pydnn.rnn_fwd_pd(pydnn.RnnDesc.from_sizes(cell.kind, T=1, MB=rows, SLC=units, DIC=units))
    execute = pd.create().execute
    args = {name: pydnn.reorder(w[None, None], pd.md(name)) for name, w in cell.weights.items()}
    args |= {name: np.zeros_like(x[None]) for name in pd.inputs if name.startswith("src_iter")}
    args["src_layer"] = x

    def gru() -> Array:
        out = execute(**args)
        args["src_iter"] = out["dst_iter"]
        return out["dst_layer"]

    def lstm() -> Array:
        out = execute(**args)
        args["src_iter"], args["src_iter_c"] = out["dst_iter"], out["dst_iter_c"]
        return out["dst_layer"]

    return lstm if "src_iter_c" in args else gru


def microseconds(step: Step, calls: int) -> float:
    for _ in range(1 + calls // 10):  # bring this contestant's weights back into the cache
        step()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    return (time.perf_counter() - start) / calls * 1e6


def race(cell: str, units: int, options: argparse.Namespace) -> list[float]:
    """The three median times, then our two as shares of ONNX Runtime's."""
    model = onnx_model(cell, units, options.rows)
    x = np.random.default_rng(1).standard_normal((1, options.rows, units), np.float32)
    layer = from_onnx(model, stateful=True)
    steps = [onnxruntime_step(model, x, options.threads), lambda: layer(x), execute_step(layer, x)]
    for _ in range(4):
        want, *ours = (step() for step in steps)
        np.testing.assert_allclose(ours, [want, want], atol=1e-5, equal_nan=False)
    times = np.empty((options.rounds, len(steps)))
    for index, row in enumerate(times):
        for turn in np.roll(range(len(steps)), index):
            row[turn] = microseconds(steps[turn], options.calls)
    return [statistics.median(column) for column in np.c_[times, times[:, 1:] / times[:, :1]].T]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--cells", nargs="+", choices=CELLS, default=list(CELLS))
    parser.add_argument("--units", nargs="+", type=int, default=[32, 64, 128, 256, 512])
    parser.add_argument("--rows", type=int, default=1, help="streams in a frame")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--calls", type=int, default=300, help="steps in a turn")
    options = parser.parse_args()
    pydnn.set_num_threads(options.threads)
    rows = [[c, units, *race(c, units, options)] for c in options.cells for units in options.units]
    headers = ["cell", "units", "ORT us", "layer us", "execute us", "layer/ORT", "execute/ORT"]
    print(tabulate(rows, headers, floatfmt=".2f"))


if __name__ == "__main__":
    main()
