"""Serve a streaming model to many callers on the loopback address.

    python docs/examples/server.py fastenhancer_b.onnx --hop 256
    python docs/examples/server.py silero_vad.onnx --hop 512 --window 576

A caller sends audio as raw floats. For each hop of it, the model gets the latest window as its
first input, and the caller gets its first output back. All callers that are ready share one call.
"""

import argparse
import asyncio
import math
from typing import Any

import numpy as np

from pydnn.onnx import InferenceSession

RATE = 16_000
_MOST_HOPS = 16
"""A caller who is so far ahead has to wait."""


class Service:
    def __init__(self, session: Any, hop: int, window: int | None) -> None:
        signal, *others = session.get_inputs()
        self._session, self._signal, self._output = (
            session,
            signal.name,
            session.get_outputs()[0].name,
        )
        self._shape = *_sizes(signal)[:-1], window or _sizes(signal)[-1]
        self.hop, self.window = 4 * hop, 4 * math.prod(self._shape)
        """In bytes."""
        if not 0 < self.hop <= self.window:
            raise SystemExit(f"expected a hop from 1 to the window's {self.window // 4} samples")
        self._rates = [port.name for port in others if port.type == "tensor(int64)"]
        self._first = {
            x.name: np.zeros(_sizes(x), "f") for x in others if x.name not in self._rates
        }
        self._ready: dict[Caller, None] = {}
        self._run([self.new_stream()], bytes(self.window))  # It compiles for any number of callers.

    def new_stream(self) -> Any:
        return self._session.stream("auto", self._first)

    def consider(self, caller: "Caller") -> None:
        """Those who become ready in one turn of the event loop are served in the next."""
        if caller.is_ready:
            if not self._ready:
                asyncio.get_running_loop().call_soon(self._serve)
            self._ready[caller] = None

    def _serve(self) -> None:
        callers, self._ready = [caller for caller in self._ready if caller.is_ready], {}
        if not callers:
            return
        audio = b"".join([caller.audio[: self.window] for caller in callers])
        answers = self._run([caller.stream for caller in callers], audio)
        for caller, answer in zip(callers, answers, strict=True):
            caller.answer(answer.tobytes())

    def _run(self, streams: list[Any], audio: bytes) -> Any:
        feed = {name: np.full(len(streams), RATE) for name in self._rates}
        feed[self._signal] = np.frombuffer(audio, "f").reshape(len(streams), *self._shape)
        return self._session.run_streams(streams, [self._output], feed)[0]


def _sizes(port: Any) -> list[int]:
    return [size if isinstance(size, int) else 1 for size in port.shape]


class Caller(asyncio.Protocol):
    def __init__(self, service: Service) -> None:
        self._service, self.stream = service, service.new_stream()
        self.audio = bytearray(service.window - service.hop)
        self._is_listening, self._has_finished = True, False

    @property
    def is_ready(self) -> bool:
        return self._is_listening and len(self.audio) >= self._service.window

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport

    def data_received(self, data: bytes) -> None:
        self.audio += data
        if len(self.audio) > self._service.window + _MOST_HOPS * self._service.hop:
            self._transport.pause_reading()
        self._service.consider(self)

    def eof_received(self) -> bool:
        self._has_finished = True
        return len(self.audio) >= self._service.window

    def answer(self, data: bytes) -> None:
        self._transport.write(data)
        del self.audio[: self._service.hop]
        if len(self.audio) >= self._service.window:
            self._service.consider(self)
        elif self._has_finished:
            self._transport.close()
        else:
            self._transport.resume_reading()

    def pause_writing(self) -> None:
        self._is_listening = False

    def resume_writing(self) -> None:
        self._is_listening = True
        self._service.consider(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._is_listening = False


async def serve(session: Any, hop: int, window: int | None, port: int) -> None:
    service, loop = Service(session, hop, window), asyncio.get_running_loop()
    server = await loop.create_server(lambda: Caller(service), "127.0.0.1", port, backlog=4096)
    print(f"listening on port {server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--hop", type=int, required=True, help="the samples of a frame")
    parser.add_argument(
        "--window", type=int, help="those that the model takes, if it leaves that open"
    )
    parser.add_argument("--port", type=int, default=0, help="by default, any that is free")
    return parser


if __name__ == "__main__":
    options = parser().parse_args()
    asyncio.run(serve(InferenceSession(options.model), options.hop, options.window, options.port))
