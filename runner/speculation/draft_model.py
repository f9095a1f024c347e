"""Drafts from a smaller model."""

from typing import TYPE_CHECKING

import numpy as np

from torchchat.models.sampling.row import Row
from torchchat.runner.backends.base import Backend
from torchchat.runner.prefixes import shared_length

if TYPE_CHECKING:
    from torchchat.runner.engine.job import Job

_PRIOR_CHANCE, _PRIOR_WEIGHT = 0.7, 6.0
_MEMORY = 0.98  # of the evidence, with each token: a model that was set aside is tried again


class Agreement:
    """How often one job has drawn the draft model's tokens."""

    def __init__(self) -> None:
        self._right = self._tried = 0.0
        self._known = 0
        self._draft: list[int] = []

    def follow(self, tokens: list[int]) -> None:
        fading = _MEMORY ** (len(tokens) - self._known)
        right = shared_length(tokens[self._known :], self._draft)
        self._right = self._right * fading + right
        self._tried = self._tried * fading + min(right + 1, len(self._draft), len(tokens) - self._known)
        self._known, self._draft = len(tokens), []

    def expect(self, draft: list[int]) -> None:
        self._draft = draft

    def chances(self, count: int) -> list[float]:
        chance = (self._right + _PRIOR_CHANCE * _PRIOR_WEIGHT) / (self._tried + _PRIOR_WEIGHT)
        return [chance**length for length in range(1, count + 1)]


class DraftModel:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.held: dict[int, list[int]] = {}  # the tokens in each slot of its cache

    def draft(self, job: "Job", count: int) -> list[int]:
        """Drawn with the job's own noise, so that models that nearly agree draw the same token."""
        backend, drawer = self.backend, self.backend.drawer
        vocab_size = backend.description.config.vocab_size
        # One model's vocabulary may be padded further than the other's, with ids that spell nothing.
        common = range(min(vocab_size, job.description.config.vocab_size))

        def known(token: int) -> int:
            return token if token in common else 0

        def last_row(draft: list[int]) -> Row:
            row = job.rows(draft)[-1]
            return row if row.seen is None else row._replace(seen=np.resize(row.seen, vocab_size))

        shared = shared_length(self.held.pop(job.slot, []), job.tokens[:-1])
        logits = backend.read(list(map(known, job.tokens[shared:])), shared, job.slot)
        (step := drawer.after_prompt(last_row([]), logits)).draw()
        draft = [known(step.token(0))]
        while len(draft) < count:
            draft.append(known(drawer.start([last_row(draft)], True).token(0)))
        self.held[job.slot] = job.tokens + draft[:-1]
        return draft
