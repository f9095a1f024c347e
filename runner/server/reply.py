"""One HTTP request's answer, as server-sent events or whole."""

import json
import secrets
import time
from collections.abc import Iterable, Sequence

from torchchat.runner.engine import Completion, Logprob, Piece, Request
from torchchat.runner.server.choices import Choice, Json
from torchchat.runner.server.fields import Generating


class Reply:
    """The sequences of one HTTP request. Each event comes with the index of its sequence."""

    def __init__(self, model: str, body: Generating, requests: Sequence[Request], choices: Sequence[Choice]):
        self.requests, self.streamed = requests, body.stream
        self._choices, self._with_usage = choices, body.stream_options.include_usage
        self._completions: dict[int, Completion] = {}
        identifier = f"{choices[0].id_prefix}-{secrets.token_hex(12)}"
        self._header = {"id": identifier, "created": int(time.time()), "model": model}
        self._chunk_header = self._header | {"object": choices[0].chunk_object}
        # All that a chunk repeats is serialized once.
        constant = self._chunk_header | ({"usage": None} if self._with_usage else {})
        self._chunk_start = f'data: {json.dumps(constant)[:-1]}, "choices": ['

    @property
    def ended(self) -> bool:
        return len(self._completions) == len(self._choices)

    def opening(self) -> str:
        return self._chunks(entry for choice in self._choices for entry in choice.opening())

    def chunks(self, index: int, event: Piece | Completion) -> str:
        if isinstance(event, Piece):
            return self._chunks(self._choices[index].piece(event))
        self._completions[index] = event
        text = self._chunks(self._choices[index].closing(event))
        if not self.ended:
            return text
        if self._with_usage:
            text += f"data: {json.dumps(self._chunk_header | {'choices': [], 'usage': self._usage()})}\n\n"
        return text + "data: [DONE]\n\n"

    def whole(self, events: Iterable[tuple[int, Piece | Completion]]) -> Json:
        logprobs: list[list[Logprob]] = [[] for _ in self._choices]
        for index, event in events:
            if isinstance(event, Piece):
                logprobs[index] += event.logprobs
            else:
                self._completions[index] = event
        choices = [
            self._choices[index].whole(Piece(completion.text, tuple(logprobs[index])), completion)
            for index, completion in sorted(self._completions.items())
        ]
        return self._header | {
            "object": self._choices[0].whole_object,
            "choices": choices,
            "usage": self._usage(),
        }

    def _chunks(self, entries: Iterable[Json]) -> str:
        return "".join([f"{self._chunk_start}{json.dumps(entry)}]}}\n\n" for entry in entries])

    def _usage(self) -> Json:
        firsts = [each for index, each in self._completions.items() if self.requests[index].sample == 0]
        prompt = sum(each.prompt_tokens for each in firsts)
        completion = sum(len(each.token_ids) for each in self._completions.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in firsts)},
        }
