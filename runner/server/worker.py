"""The one thread that drives the engine, and the way between it and the event loop."""

import asyncio
import logging
import queue
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial

from torchchat.models.errors import TorchchatError
from torchchat.runner.engine import Completion, Engine, Piece, Request
from torchchat.runner.engine.job import Job
from torchchat.runner.server.errors import ApiError
from torchchat.runner.server.metrics import Metrics
from torchchat.runner.structured.grammar import GrammarError

_log = logging.getLogger("torchchat")
# Each waking of the event loop takes the GIL from the engine, and on a small CPU a core. So between a reply's
# first and last events, which go at once, tokens gather for this long.
_GATHER_S = 0.04


class Mailbox:
    """One HTTP request's events. The engine's thread fills it, and the event loop sleeps on `changed`."""

    def __init__(self, requests: Sequence[Request], streamed: bool) -> None:
        self.requests, self.streamed = requests, streamed
        self.events: deque[tuple[int, Piece | Completion]] = deque()
        self.unfinished = len(requests)
        self.error: ApiError | None = None
        self.changed = asyncio.Event()
        self.opened, self.begun = time.perf_counter(), False


class Worker:
    """`run` is the engine's thread. The other public methods are for the event loop's."""

    _loop: asyncio.AbstractEventLoop

    def __init__(self, engine: Engine, slots: int, max_queue: int) -> None:
        self.slots, self.max_queue = slots, max_queue
        self.metrics = Metrics(self.status)
        self._engine = engine
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._open: set[Mailbox] = set()  # the event loop's
        # The engine thread's:
        self._jobs: dict[Job, tuple[Mailbox, int]] = {}
        self._gathering: set[Mailbox] = set()
        self._due = 0.0

    def status(self) -> dict[str, int]:
        return {"slots": self.slots, "running": self._engine.running, "waiting": self._engine.waiting}

    def admit(self, sequences: int) -> None:
        load = sum(mailbox.unfinished for mailbox in self._open)
        if load + sequences > self.slots + self.max_queue:
            message = f"The server runs {self.slots} sequences and queues {self.max_queue}, and has no room."
            raise ApiError(f"{message} Try again later, or with fewer.", code="queue_full", status=429)

    def open(self, requests: Sequence[Request], streamed: bool) -> Mailbox:
        self.admit(len(requests))
        self._loop = asyncio.get_running_loop()
        mailbox = Mailbox(requests, streamed)
        self._open.add(mailbox)
        self._commands.put(partial(self._submit, mailbox))
        return mailbox

    def close(self, mailbox: Mailbox) -> None:
        self._open.remove(mailbox)
        if mailbox.unfinished:
            self._commands.put(partial(self._cancel, mailbox))

    def stop(self) -> None:
        self._commands.put(None)

    def run(self) -> None:
        while True:
            while not self._jobs or not self._commands.empty():
                if (command := self._commands.get()) is None:
                    return
                command()
            try:
                self._step()
            except Exception as error:  # Nothing tells which of the step's sequences is at fault.
                self._fail({mailbox for mailbox, _ in self._jobs.values()}, error)
                self._engine.backend.synchronize()  # raises if the GPU is lost, so that the server ends

    def _submit(self, mailbox: Mailbox) -> None:
        try:
            for index, request in enumerate(mailbox.requests):
                self._jobs[self._engine.submit(request)] = mailbox, index
        except Exception as error:
            self._fail([mailbox], error)

    def _cancel(self, mailbox: Mailbox) -> None:
        for job in [job for job, (owner, _) in self._jobs.items() if owner is mailbox]:
            del self._jobs[job]
            self._engine.cancel(job)
            self.metrics.finished.labels("cancelled" if mailbox.error is None else "error").inc()

    def _step(self) -> None:
        changed = set()
        for job, event in self._engine.step():
            if job not in self._jobs:  # a sibling has just failed
                continue
            mailbox, index = self._jobs[job]
            if isinstance(event, TorchchatError):
                self._fail([mailbox], event)
                continue
            if first := not mailbox.begun:
                self.metrics.first_token.observe(time.perf_counter() - mailbox.opened)
                mailbox.begun = True
            mailbox.events.append((index, event))
            if isinstance(event, Completion):
                del self._jobs[job]
                self.metrics.record(event)
                mailbox.unfinished -= 1
            if not mailbox.unfinished or (first and mailbox.streamed):
                changed.add(mailbox)
            elif mailbox.streamed:
                self._gathering.add(mailbox)
        if self._gathering and (now := time.perf_counter()) >= self._due:
            changed |= self._gathering
            self._gathering, self._due = set(), now + _GATHER_S
        if changed:
            self._notify(changed)

    def _fail(self, mailboxes: Collection[Mailbox], error: Exception) -> None:
        if isinstance(error, TorchchatError):
            failure = ApiError(str(error), status=400 if isinstance(error, GrammarError) else 500)
        else:
            _log.error("The engine failed.", exc_info=error)
            failure = ApiError(
                f"The engine failed ({type(error).__name__}). See the server's log.", status=500
            )
        for mailbox in mailboxes:
            mailbox.error = failure
            self._cancel(mailbox)
        self._notify(mailboxes)

    def _notify(self, mailboxes: Collection[Mailbox]) -> None:
        with suppress(RuntimeError):  # the loop has closed during this step, so nobody listens
            self._loop.call_soon_threadsafe(_wake, mailboxes)


def _wake(mailboxes: Collection[Mailbox]) -> None:
    for mailbox in mailboxes:
        mailbox.changed.set()
