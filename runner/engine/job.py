"""One request's progress: its tokens, its text, and what bends its logits."""

import secrets
import time
from collections import Counter
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from torchchat.models.description import Description
from torchchat.models.sampling.row import Row
from torchchat.models.sampling.settings import noise_key
from torchchat.models.text.stream import TextStream
from torchchat.models.text.tokenizer import Tokenizer
from torchchat.runner.engine.events import Completion, Logprob, Piece, Request


class Job:
    def __init__(
        self, request: Request, description: Description, tokenizer: Tokenizer, stop_ids: Sequence[int]
    ) -> None:
        self.request, self.description = request, description
        self.tokens = list(request.prompt)
        self.slot = -1  # none yet
        self.cached = 0  # how many of `tokens` the slot holds
        self.reused = 0
        self.passes = 0
        self.done = False
        # The most tokens that may be fed: the last one that is drawn never is.
        self.feed_limit = min(len(self.tokens) + request.max_new_tokens, description.context_length) - 1
        self._vocab_size = description.config.vocab_size
        self._seed = secrets.randbits(53) if request.seed is None else request.seed
        self._key = noise_key(self._seed, request.sample)
        self.constraint = request.constraint and request.constraint()
        endless = request.ignore_eos or description.random_weights
        self._stop_ids = () if endless and not self.constraint else stop_ids
        continued = () if request.reply else request.prompt
        self._stream = TextStream(tokenizer, continued, request.stop, request.shown_specials)
        self._pieces: list[str] = []
        self._counts: Counter[int] = Counter()  # of the completion's tokens
        self._seen: NDArray[np.bool_] | None = None
        sampling = request.sampling
        if sampling.repetition_penalty != 1:
            self._seen = np.zeros(self._vocab_size, dtype=np.bool_)
            self._seen[self.tokens] = True
        self.offsets_logits = bool(
            sampling.logit_bias or sampling.presence_penalty or sampling.frequency_penalty
        )
        self.needs_logits = bool(self.offsets_logits or self.constraint) or request.logprobs is not None
        self._draws = 0
        self._started = self._first = self._last = time.perf_counter()

    def rows(self, draft: Sequence[int] = ()) -> list[Row]:
        """The last token, then each token of the draft as if those before it had been drawn."""
        position, sampling, seen = len(self.tokens) - 1, self.request.sampling, self._seen
        rows = [Row(self.tokens[-1], position, self.slot, sampling, self._key, seen)]
        for token in draft:
            if seen is not None:
                seen = seen.copy()
                seen[token] = True
            rows.append(Row(token, position + len(rows), self.slot, sampling, self._key, seen))
        return rows

    def offsets(self, draft: Sequence[int]) -> NDArray[np.float32]:
        """What to add to the logits of `rows(draft)`."""
        sampling = self.request.sampling
        offsets = np.zeros((1 + len(draft), self._vocab_size), dtype=np.float32)
        if sampling.logit_bias:
            offsets[:, list(sampling.logit_bias)] += list(sampling.logit_bias.values())
        if sampling.presence_penalty or sampling.frequency_penalty:
            for index, row in enumerate(offsets):
                counts = self._counts + Counter(draft[:index]) if index else self._counts
                times = np.fromiter(counts.values(), np.float32)
                row[list(counts)] -= sampling.presence_penalty + sampling.frequency_penalty * times
        return offsets

    def record(self, token: int, logprob: Logprob | None) -> list[Piece | Completion]:
        """Take in the draw that followed the last token."""
        self._last = time.perf_counter()
        self._first = self._first if self._draws else self._last
        self._draws += 1
        self.cached = len(self.tokens)
        if token in self._stop_ids:
            return self._finish("stop")
        self.tokens.append(token)
        self._counts[token] += 1
        if self._seen is not None:
            self._seen[token] = True
        if self.constraint:
            self.constraint.accept(token)
        events = self._emit(self._stream.push(token), logprob)
        if self._stream.stopped or (self.constraint and self.constraint.finished):
            return events + self._finish("stop")
        return events + self._finish("length") if len(self.tokens) > self.feed_limit else events

    def _emit(self, text: str, logprob: Logprob | None = None) -> list[Piece | Completion]:
        self._pieces.append(text)
        return [Piece(text, (logprob,) if logprob else ())] if text or logprob else []

    def _finish(self, reason: Literal["stop", "length"]) -> list[Piece | Completion]:
        self.done = True
        events = self._emit(self._stream.flush())
        prompt_tokens = len(self.request.prompt)
        completion = Completion(
            text="".join(self._pieces),
            token_ids=self.tokens[prompt_tokens:],
            prompt_tokens=prompt_tokens,
            finish_reason=reason,
            seed=self._seed,
            draws=self._draws,
            time_to_first_token_s=self._first - self._started,
            decode_s=self._last - self._first,
            passes=self.passes,
            cached_tokens=self.reused,
        )
        return [*events, completion]
