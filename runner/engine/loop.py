"""Choose, run, record: prompts are read in chunks, between steps that decode all the other sequences."""

import threading
from collections import deque
from collections.abc import Callable, Generator

import torch

from torchchat.models.errors import TorchchatError
from torchchat.models.text.assets import TextAssets
from torchchat.models.text.tokenizer import load_tokenizer
from torchchat.runner.backends.base import Backend
from torchchat.runner.engine.checks import check_request, pool_size
from torchchat.runner.engine.events import Completion, Event, Piece, Request
from torchchat.runner.engine.flight import Flight
from torchchat.runner.engine.job import Job
from torchchat.runner.engine.slots import Slots
from torchchat.runner.speculation.planner import Speculator

Events = list[tuple[Job, Event]]

# The prompt tokens that one `step` reads, when nothing is decoding and when something is.
_PROMPT_BUDGET = {"cpu": (256, 64), "cuda": (2048, 1024)}


class Engine:
    """`generate` runs one sequence. For many, one thread calls `reserve`, then `submit` and `step`."""

    def __init__(self, backend: Backend, text: TextAssets, speculator: Speculator | None = None) -> None:
        self.backend = backend
        self.text = text
        self.tokenizer = load_tokenizer(text)
        self.speculator = speculator
        self._lock = threading.RLock()
        self._waiting: deque[Job] = deque()
        self._reading: Job | None = None
        self._decoding: list[Job] = []
        self._flights: deque[Flight] = deque()
        self._slots = Slots(backend)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def running(self) -> int:
        return len(self._decoding) + (self._reading is not None)

    @property
    def idle(self) -> bool:
        return not (self.running or self.waiting)

    def check(self, request: Request) -> None:
        check_request(request, self.backend)

    def reserve(self, max_batch_size: int | None = None) -> int:
        """Size the cache for that many sequences, or for as many as fit. Ends every job. Gives the count."""
        backends = [self.backend, *(self.speculator.backends if self.speculator else ())]
        slots = pool_size(backends, max_batch_size)
        if slots != self.backend.slots:
            for backend in backends:
                backend.reserve(slots)
        self._forget()
        return slots

    def warm_up(self, request: Request) -> None:
        """Pay the one-time costs that would otherwise count in this request's times. Ends every job."""
        self.check(request)
        with self._lock:
            self._forget()
            rows = self.backend.slots * (1 + (self.speculator.longest if self.speculator else 0))
            self.backend.warm_up(len(request.prompt), min(rows, self.backend.step_sizes[-1]))
            for backend in self.speculator.backends if self.speculator else ():
                backend.warm_up(min(len(request.prompt), backend.description.context_length), 1)
            self.backend.synchronize()

    def generate(
        self, request: Request, stopped: Callable[[], bool] = lambda: False
    ) -> Generator[Piece | Completion, None, None]:
        """Ends every job before it. `stopped` is asked before each step, also within a long prompt."""
        with self._lock:
            self.check(request)
            self._cancel_all()
            self.backend.synchronize()
            job = self.submit(request)
        try:
            while not stopped():
                with self._lock:
                    if job.done:
                        raise TorchchatError(
                            "A newer generation has taken this model's cache. Finish one before the next."
                        )
                    events = self.step()
                for _, event in events:
                    if isinstance(event, TorchchatError):
                        raise event
                    yield event
                    if isinstance(event, Completion):
                        return
        finally:
            with self._lock:
                self.cancel(job)

    def submit(self, request: Request) -> Job:
        self.check(request)
        job = Job(request, self.backend.description, self.tokenizer, self.text.stop_ids)
        self._waiting.append(job)
        return job

    def cancel(self, job: Job) -> None:
        """No more events follow for it, and its slot is free."""
        job.done = True
        if job in self._waiting:
            self._waiting.remove(job)
        self._retire()

    @torch.inference_mode()
    def step(self) -> Events:
        """Do a bounded amount of work. A job's last event is a `Completion` or an error."""
        was_decoding = bool(self._decoding)
        events = self._read_prompts(_PROMPT_BUDGET[self.backend.device.type][was_decoding])
        # A first token does not wait for a step that nothing else needs.
        return events + self._decode() if was_decoding else events

    def _read_prompts(self, budget: int) -> Events:
        events: Events = []
        while budget > 0:
            if self._reading is None:
                if not (self._waiting and self._slots.admit(self._waiting[0])):
                    break
                self._reading = self._waiting.popleft()
            job = self._reading
            chunk = job.tokens[job.cached : job.cached + budget]
            budget -= len(chunk)
            if job.cached + len(chunk) < len(job.tokens):
                self.backend.fill(chunk, job.cached, job.slot)
                job.cached += len(chunk)
                break
            logits = self.backend.read(chunk, job.cached, job.slot)
            self._reading = None
            self._decoding.append(job)
            flight = Flight(self.backend.drawer.after_prompt(job.rows()[0], logits), {job: ()}, drawn=False)
            flight.draw()
            events += self._land(flight)
        return events

    def _decode(self) -> Events:
        """On a GPU, further steps are started first, so that it works while the host does."""
        if not self._flights:
            self._start()
        self._flights[0].draw()
        self._run_ahead(self.backend.drawer.lookahead + 1)
        events = self._land(self._flights.popleft())
        if self.backend.drawer.lookahead and self._decoding and not self._flights:
            self._start()
        return events

    def _start(self) -> None:
        jobs = self._decoding
        drafts = self.speculator.drafts(jobs) if self.speculator else dict.fromkeys(jobs, ())
        rows = [row for job, draft in drafts.items() for row in job.rows(draft)]
        at_once = not any(job.needs_logits for job in jobs)
        self._flights.append(Flight(self.backend.drawer.start(rows, at_once), drafts, at_once))

    def _run_ahead(self, depth: int) -> None:
        """Repeat the last step, while it holds just the jobs that are decoding and none has a draft."""
        jobs, last = self._decoding, self._flights[-1]
        if len(self._flights) >= depth or list(last.drafts) != jobs or any(last.drafts.values()):
            return
        if self.speculator and self.speculator.wants_drafts(jobs):
            return
        room = min(job.feed_limit - job.cached for job in jobs)
        while len(self._flights) < min(depth, room) and self._flights[-1].drawn:
            at_once = not any(job.needs_logits for job in jobs)
            self._flights.append(Flight(self.backend.drawer.repeat(), last.drafts, at_once))

    def _land(self, flight: Flight) -> Events:
        events = list(flight.land())
        self._retire()
        return events

    def _retire(self) -> None:
        if self._reading and self._reading.done:
            self._reading = None
        self._decoding = [job for job in self._decoding if not job.done]
        if self._flights and all(job.done for job in self._flights[0].drafts):
            self._flights.clear()

    def _cancel_all(self) -> None:
        for job in [*self._waiting, *self._decoding, *filter(None, [self._reading])]:
            self.cancel(job)

    def _forget(self) -> None:
        self._cancel_all()
        self._slots = Slots(self.backend)
        if self.speculator:
            self.speculator.forget()
