"""A loaded model: from a prompt and keywords to the engine's requests."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torchchat.models.description import Description
from torchchat.models.errors import TorchchatError
from torchchat.models.sampling.settings import Sampling
from torchchat.runner.engine import Completion, Engine, Piece, Request


@dataclass(frozen=True)
class Model:
    """A loaded model. It holds one sequence: starting a generation ends the one before it."""

    engine: Engine
    mode: str  # eager, compile, compile-prefill, or an artifact's
    load_s: float

    @property
    def description(self) -> Description:
        return self.engine.backend.description

    def request(
        self,
        prompt: str | Sequence[int],
        *,
        max_new_tokens: int = Request.max_new_tokens,
        seed: int | None = None,
        sample: int = 0,
        stop: str | Sequence[str] | None = None,
        ignore_eos: bool = False,
        apply_chat_template: bool = False,
        schema: Mapping[str, Any] | None = None,
        **sampling: Any,
    ) -> Request:
        """A checked request for `engine`. `sampling` takes the fields of `Sampling`."""
        engine = self.engine
        if not isinstance(prompt, str):
            if apply_chat_template:
                raise TorchchatError("A chat template needs the prompt as text, not as token ids.")
            ids = list(prompt)
        elif apply_chat_template:
            from torchchat.models.text.chat import encode_chat

            ids = encode_chat(engine.text, engine.tokenizer, [{"role": "user", "content": prompt}])
        else:
            ids = engine.tokenizer.encode(prompt)
        stops = (stop,) if isinstance(stop, str) else tuple(stop or ())
        request = Request(ids, max_new_tokens, Sampling(**sampling), seed, sample, stops, ignore_eos)
        engine.check(request)
        if schema is None:
            return request
        from torchchat.runner.structured.schemas import json_schema_constraint

        if ignore_eos:
            raise TorchchatError("A schema decides where the text ends. Leave --ignore-eos out.")
        return replace(request, constraint=json_schema_constraint(engine, schema))

    def warm_up(self, request: Request) -> float:
        """Pays the one-time costs that would count in that request's times. Returns the seconds they took."""
        started = time.perf_counter()
        self.engine.warm_up(request)
        return time.perf_counter() - started

    def stream(self, prompt: str | Sequence[int], **options: Any) -> Iterator[str]:
        """The completion's text, piece by piece. The options are those of `request`."""
        events = self.engine.generate(self.request(prompt, **options))
        return (event.text for event in events if isinstance(event, Piece))

    def generate(self, prompt: str | Sequence[int], **options: Any) -> Completion:
        """The whole completion, with its tokens and times. The options are those of `request`."""
        *_, completion = self.engine.generate(self.request(prompt, **options))
        assert isinstance(completion, Completion)
        return completion
