"""How many callers docs/examples/server.py holds in real time, on pydnn and on ONNX Runtime.

    python benchmarks/server.py fastenhancer_b.onnx --hop 256

Each caller sends a hop whenever one has passed, and their clocks are spread evenly. A number of
callers is held if 99% of the frames come back within a hop's time of when they were due to be sent.
The callers are one process, which shares the cores with the server.
"""

import asyncio
import multiprocessing
import os
import runpy
import selectors
import socket
import sys
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

import pydnn
from pydnn.onnx import InferenceSession

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "examples" / "server.py"))
SECONDS, SETTLING, TRIES = 3.0, 0.5, 2


class OnnxRuntime:
    """A call for each stream, on a pool of threads."""

    def __init__(self, path: str, feedback: dict[str, str]) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self._session, self._feedback = onnxruntime.InferenceSession(path, options), feedback
        self.get_inputs, self.get_outputs = self._session.get_inputs, self._session.get_outputs
        self._pool = ThreadPoolExecutor(threads := pydnn.get_num_threads())
        self._threads = threads

    def stream(self, feedback: str, first: dict[str, Any]) -> dict[str, Any]:
        return dict(first)

    def run_streams(self, streams: list[Any], names: list[str], feed: dict[str, Any]) -> list[Any]:
        def one(row: int) -> Any:
            own = {name: x[row, ...] for name, x in feed.items()} | streams[row]
            y, *states = self._session.run([*names, *self._feedback], own)
            streams[row].update(zip(self._feedback.values(), states, strict=True))
            return y

        shares = np.array_split(range(len(streams)), min(self._threads, len(streams)))
        parts = (self._pool.map if len(shares) > 1 else map)(lambda rows: [*map(one, rows)], shares)
        return [[y for part in parts for y in part]]


def serve(library: str, options: Any, port: int) -> None:
    sys.stdout = None
    session = InferenceSession(options.model)
    if library != "pydnn":
        pairs = EXAMPLE["Service"](session, options.hop, options.window).new_stream().feedback
        session = OnnxRuntime(options.model, pairs)  # type: ignore[assignment]
    asyncio.run(EXAMPLE["serve"](session, options.hop, options.window, port))


def connected(port: int) -> socket.socket:
    for _ in range(600):
        try:
            connection = socket.create_connection(("127.0.0.1", port))
        except ConnectionRefusedError:
            time.sleep(0.1)
        else:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return connection
    raise SystemExit("the server did not start")


def delay(port: int, callers: int, hop: int) -> float:
    """The 99th percentile, in seconds. It is infinite if the server falls far behind."""
    frame, period = np.random.default_rng(0).normal(0, 0.1, hop).astype("f").tobytes(), hop / 16_000
    with ExitStack() as stack:
        connections = [stack.enter_context(connected(port)) for _ in range(callers)]
        selector, delays, dues = (
            selectors.DefaultSelector(),
            [],
            [deque[float]() for _ in connections],
        )
        for index, connection in enumerate(connections):
            connection.sendall(frame)
            size = len(connection.recv(1 << 20))
            selector.register(connection, selectors.EVENT_READ, index)
        start, sent, received = time.perf_counter(), 0, [0] * callers
        while (now := time.perf_counter() - start) < SECONDS:
            while (due := sent * period / callers) <= now:
                if len(waiting := dues[sent % callers]) > 12:
                    return np.inf
                connections[sent % callers].sendall(frame)
                waiting.append(due)
                sent += 1
            for key, _ in selector.select(due - now):
                index = key.data
                data = connections[index].recv(1 << 20)
                answers, received[index] = divmod(received[index] + len(data), size)
                arrival = time.perf_counter() - start
                answered = [dues[index].popleft() for _ in range(answers)]
                delays += (arrival - due for due in answered if due > SETTLING)
    return float(np.percentile(delays, 99))


def capacity(port: int, hop: int) -> tuple[int, float]:
    """The most callers that are held, to within a tenth, and the delay with those."""
    low, high, held = 0, None, np.inf
    while high is None or high - low > max(low // 10, 1):
        callers = max(2 * low, 16) if high is None else (low + high) // 2
        tries = (delay(port, callers, hop) for _ in range(TRIES))
        if (seconds := next((x for x in tries if x <= hop / 16_000), None)) is None:
            high = callers
        else:
            low, held = callers, seconds
    return low, held


def main() -> None:
    options, rows = EXAMPLE["parser"]().parse_args(), []
    for library in "pydnn", "ONNX Runtime":
        with socket.create_server(("127.0.0.1", options.port)) as free:
            port = free.getsockname()[1]
        server = multiprocessing.Process(target=serve, args=(library, options, port), daemon=True)
        server.start()
        callers, seconds = capacity(port, options.hop)
        rows.append((library, callers, 1e3 * seconds))
        server.kill()
    print(
        tabulate(rows, ["library", "callers", "99th percentile of the delay, ms"], floatfmt=".1f")
    )


if __name__ == "__main__":
    main()
