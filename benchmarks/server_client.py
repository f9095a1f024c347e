"""Starts a server, and calls it with little work of its own, since the two share their cores."""

import asyncio
import json
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

TORCHCHAT = [sys.executable, str(Path(__file__).resolve().parents[1] / "torchchat.py")]


@dataclass
class Exchange:
    """One request's response. It is parsed only when asked, after the timing."""

    sent: float
    first: float = 0.0  # when the first event came
    last: float = 0.0
    raw: bytes = b""

    @property
    def status(self) -> int:
        return int(self.raw[9:12] or 0)

    @property
    def body(self) -> str:
        return self.raw.partition(b"\r\n\r\n")[2].decode()

    @cached_property
    def objects(self) -> list[Any]:
        """A stream's events, or the whole reply. The server never cuts an event across HTTP chunks."""
        events = [line[6:] for line in self.body.splitlines() if line.startswith("data: {")]
        return [json.loads(each) for each in events or [self.body]]

    @property
    def text(self) -> str:
        choices = (choice for each in self.objects for choice in each["choices"] if choice["index"] == 0)
        return "".join(
            each["text"]
            if "text" in each
            else (each.get("delta") or each.get("message", {})).get("content", "")
            for each in choices
        )

    @property
    def usage(self) -> Any:
        return self.objects[-1]["usage"]

    @property
    def first_token_s(self) -> float:
        return self.first - self.sent

    @property
    def decode_tokens_per_s(self) -> float:
        return float(self.usage["completion_tokens"] - 1) / (self.last - self.first)


@dataclass
class Client:
    port: int
    log: list[str]  # the server's stderr

    async def send(self, path: str, body: object = None, leave_after_s: float | None = None) -> Exchange:
        data = b"" if body is None else body if isinstance(body, bytes) else json.dumps(body).encode()
        head = (
            f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n"
        )
        exchange, loop = Exchange(time.perf_counter()), asyncio.get_running_loop()
        transport, recorder = await loop.create_connection(
            lambda: _Recorder(exchange), "127.0.0.1", self.port
        )
        transport.write(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        await asyncio.wait([recorder.closed], timeout=leave_after_s)
        transport.abort()
        exchange.raw = b"".join(recorder.pieces)
        return exchange

    async def stream(self, prompt: str | Sequence[int], tokens: int, **fields: object) -> Exchange:
        """A plain completion, whose first event is its first token."""
        body = {
            "prompt": prompt,
            "max_tokens": tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        exchange = await self.send("/v1/completions", body | {"ignore_eos": True} | fields)
        if b"data: [DONE]" not in exchange.raw:
            raise RuntimeError(f"The request failed: {exchange.body[-500:]}")
        return exchange

    async def get(self, path: str, body: object = None) -> Any:
        return (await self.send(path, body)).objects[0]


class _Recorder(asyncio.Protocol):
    def __init__(self, exchange: Exchange) -> None:
        self.exchange, self.closed = exchange, asyncio.get_running_loop().create_future()
        self.pieces: list[bytes] = []

    def data_received(self, data: bytes) -> None:
        self.exchange.last = time.perf_counter()
        if not self.exchange.first and b"data: " in data:
            self.exchange.first = self.exchange.last
        self.pieces.append(data)

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set_result(None)


@contextmanager
def running_server(flags: Sequence[str]) -> Iterator[Client]:
    with subprocess.Popen(
        [*TORCHCHAT, "server", "--port", "0", *flags], stderr=subprocess.PIPE, text=True
    ) as server:
        assert server.stderr is not None
        log = []
        try:
            for line in server.stderr:
                log.append(line)
                if line.startswith("Listening on "):
                    threading.Thread(target=log.extend, args=(server.stderr,), daemon=True).start()
                    yield Client(int(line.rpartition(":")[2]), log)
                    return
            sys.exit("".join(log))
        finally:
            server.terminate()
            server.wait()
