"""A step that has been started for some jobs, and how its draws get back to them."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from torchchat.models.errors import TorchchatError
from torchchat.models.sampling.settings import NOT_FINITE
from torchchat.runner.backends.drawing import Step
from torchchat.runner.engine.checks import overflow
from torchchat.runner.engine.events import Event, Logprob
from torchchat.runner.engine.job import Job


class Flight:
    def __init__(self, step: Step, drafts: Mapping[Job, Sequence[int]], drawn: bool) -> None:
        """The step's rows are each job's `rows(draft)`, in order."""
        self.drafts, self.drawn = drafts, drawn
        self._step = step
        self._logprobs: dict[Job, Tensor] = {}
        self._failures: dict[Job, TorchchatError] = {}

    def _spans(self) -> Iterator[tuple[Job, Sequence[int], slice]]:
        first = 0
        for job, draft in self.drafts.items():
            rows = slice(first, first := first + 1 + len(draft))
            if not job.done:
                yield job, draft, rows

    def draw(self) -> None:
        """Offsets follow from a job's tokens, so every earlier flight must have landed."""
        if self.drawn:
            return
        logits = self._step.logits
        for job, draft, rows in self._spans():
            if job.request.logprobs is not None:
                self._logprobs[job] = logits[rows].log_softmax(-1)
            if job.offsets_logits:
                logits[rows] += _upload(job.offsets(draft), logits.device)
            try:
                if job.constraint:  # Such a job has no draft. Its mask travels as bits: a step waits for it.
                    mask = _upload(job.constraint.allowed().view(np.uint8), logits.device)
                    offsets = F.embedding(mask.int(), _offsets_of_byte(logits.device))
                    logits[rows].add_(offsets.view(-1)[: logits.shape[1]])
            except TorchchatError as error:  # its constraint's
                self._failures[job] = error
        self._step.draw()
        self.drawn = True

    def land(self) -> Iterator[tuple[Job, Event]]:
        for job, draft, rows in self._spans():
            job.passes += len(job.tokens) > len(job.request.prompt)
            try:
                if job in self._failures:
                    raise self._failures[job]
                yield from ((job, event) for event in self._accept(job, draft, rows.start))
            except TorchchatError as error:  # ends this job alone
                job.done = True
                yield job, error

    def _accept(self, job: Job, draft: Sequence[int], first_row: int) -> Iterator[Event]:
        """The job keeps its draws, up to the first that differs from its draft.

        A draw depends on its position and not on the pass, so these are the tokens of plain decoding.
        """
        for index, guess in enumerate([*draft, None]):
            token = self._step.token(first_row + index)
            if token == NOT_FINITE:
                raise overflow(job.description)
            yield from job.record(token, self._logprob(job, index, token))
            if job.done or token != guess:
                return

    def _logprob(self, job: Job, index: int, token: int) -> Logprob | None:
        if job.request.logprobs is None:
            return None
        row = self._logprobs[job][index]
        best = row.topk(min(job.request.logprobs, len(row)))
        top = zip(best.indices.tolist(), best.values.tolist(), strict=True)
        return Logprob(token, float(row[token]), tuple(top))


def _upload(values: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values)
    pinned = tensor.pin_memory() if device.type == "cuda" else tensor  # or the copy would wait
    return pinned.to(device, non_blocking=True)


@cache
def _offsets_of_byte(device: torch.device) -> Tensor:
    """`[256, 8]`: minus infinity for each bit that is not set, the lowest first."""
    bits = torch.arange(256)[:, None] >> torch.arange(8) & 1
    return torch.where(bits == 1, 0.0, -torch.inf).to(device)
