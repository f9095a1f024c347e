"""What /metrics reports, and the log of requests. Neither holds any text that a client sent."""

import logging
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from torchchat.runner.engine import Completion

_log = logging.getLogger("torchchat.server")
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_GAUGES = {
    "slots": "Sequences that can run at once.",
    "running": "Sequences that hold a slot.",
    "waiting": "Sequences that wait for a slot.",
}


class Metrics:
    def __init__(self, status: Callable[[], Mapping[str, int]]) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter = partial(Counter, namespace="torchchat", registry=self.registry)
        self.requests = counter("requests", "HTTP requests.", ["path", "status"])
        self.finished = counter("sequences", "Sequences that have ended.", ["reason"])
        self._prompt = counter("prompt_tokens", "Prompt tokens of completed sequences.")
        self._cached = counter("cached_tokens", "Those of them that were not read again.")
        self._generated = counter("generated_tokens", "New tokens of completed sequences.")
        self.first_token = Histogram(
            "torchchat_time_to_first_token_seconds",
            "From a request's admission to its first text.",
            registry=self.registry,
            buckets=_SECONDS,
        )
        for name, meaning in _GAUGES.items():
            gauge = Gauge(f"torchchat_{name}", meaning, registry=self.registry)
            gauge.set_function(partial(lambda name: status()[name], name))

    def record(self, completion: Completion) -> None:
        self.finished.labels(completion.finish_reason).inc()
        self._prompt.inc(completion.prompt_tokens)
        self._cached.inc(completion.cached_tokens)
        self._generated.inc(len(completion.token_ids))


class Counting:
    def __init__(self, app: ASGIApp, metrics: Metrics, paths: Collection[str]) -> None:
        self._app, self._metrics, self._paths = app, metrics, paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, started = scope["path"] if scope["path"] in self._paths else "other", time.perf_counter()
        status = 500

        def noting(message: Message) -> Awaitable[None]:
            nonlocal status
            status = message.get("status", status)
            return send(message)

        try:
            await self._app(scope, receive, noting)
        finally:
            self._metrics.requests.labels(path, status).inc()
            _log.info("%s %d in %.3f s", path, status, time.perf_counter() - started)
