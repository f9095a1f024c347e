"""The engine as one of lm-eval's models. Tokens and truncation follow its transformers back end."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from torchchat.models.errors import TorchchatError
from torchchat.models.progress import track
from torchchat.runner.engine import Completion, Engine, Request
from torchchat.runner.engine.checks import overflow
from torchchat.runner.engine.job import Job
from torchchat.runner.evaluation.generation import generation_request
from torchchat.runner.prefixes import shared_length


class HarnessModel(TemplateLM):  # type: ignore[misc]
    def __init__(self, engine: Engine, window: int) -> None:
        super().__init__()
        self._engine = engine
        self._window = window
        self._cached: list[int] = []  # the choices of a question share its tokens

    @property
    def eot_token_id(self) -> int:
        return self._special("eos_token", self._engine.text.stop_ids or [0])

    @property
    def prefix_token_id(self) -> int:
        return self._special("bos_token", self._engine.tokenizer.prompt_prefix or [self.eot_token_id])

    def _special(self, name: str, otherwise: Sequence[int]) -> int:
        spelling = self._engine.text.special_tokens.get(name, "")
        return self._engine.tokenizer.special_ids.get(spelling, otherwise[0])

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        tokenizer = self._engine.tokenizer
        tokens = tokenizer.encode_pieces(tokenizer.split_specials(string))
        bare = add_special_tokens is False or tokens[:1] == [self.prefix_token_id]
        return tokens if bare else [*tokenizer.prompt_prefix, *tokens]

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        self._take_cache(self._engine.backend.slots)
        return [self._likelihood(context, answer) for _, context, answer in track(requests, "Scoring")]

    def loglikelihood_rolling(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[float]:
        self._take_cache(self._engine.backend.slots)
        totals = []
        for request in track(requests, "Scoring"):
            tokens = self.tok_encode(request.args[0])
            windows = get_rolling_token_windows(tokens, self.prefix_token_id, self._window, context_len=1)
            totals.append(math.fsum(self._likelihood(*make_disjoint_window(each))[0] for each in windows))
        return totals

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        checked = [self._request(index, *request.args) for index, request in enumerate(requests)]
        self._take_cache(None)
        jobs = [self._engine.submit(request) for request in checked]
        texts = dict(track(self._finished(), "Generating", len(jobs)))
        return [texts[job] for job in jobs]

    def _take_cache(self, slots: int | None) -> None:
        """Scoring and the engine write to the same slot, so each must forget what it held."""
        self._engine.reserve(slots)
        self._cached = []

    @torch.inference_mode()
    def _likelihood(self, context: list[int], answer: list[int]) -> tuple[float, bool]:
        """The answer's log-probability, and whether greedy decoding would give it."""
        if not 1 <= len(answer) <= self._window:
            raise TorchchatError(
                f"A task's answer has {len(answer)} tokens of its own, and must have 1 to {self._window}. "
                "Check its target_delimiter, or raise --max-seq-length."
            )
        backend, tokens = self._engine.backend, (context + answer)[-self._window - 1 : -1]
        first = len(tokens) - len(answer)
        kept = shared_length(tokens[:first], self._cached)
        if kept < first:
            backend.fill(tokens[kept:first], kept, 0)
        self._cached = tokens
        total, greedy, rest = 0.0, True, torch.tensor(answer, device=backend.device)[:, None]
        for logits in backend.score(tokens[first:], first):
            targets, rest = rest[: len(logits)], rest[len(logits) :]
            total += float(logits.log_softmax(-1).gather(1, targets).sum())
            greedy = greedy and torch.equal(logits.argmax(-1, keepdim=True), targets)
        if not math.isfinite(total):
            raise overflow(backend.description)
        return total, greedy

    def _request(self, index: int, context: str, generation_kwargs: dict[str, Any]) -> Request:
        request = generation_request(generation_kwargs)
        room = self._window - request.max_new_tokens
        if room < 1:
            raise TorchchatError(
                f"A task generates up to {request.max_new_tokens} tokens, which leaves no room for its "
                f"prompt in a window of {self._window}. Raise --max-seq-length."
            )
        return replace(
            request, prompt=self.tok_encode(context)[-room:] or [self.prefix_token_id], sample=index
        )

    def _finished(self) -> Iterator[tuple[Job, str]]:
        while not self._engine.idle:
            for job, event in self._engine.step():
                if isinstance(event, TorchchatError):
                    raise event
                if isinstance(event, Completion):
                    yield job, event.text
