"""A conversation with a model: its turns, kept within the context. It prints nothing."""

from bisect import bisect_left
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from torchchat.models.errors import TorchchatError
from torchchat.models.sampling.settings import Sampling
from torchchat.models.text.assets import TextAssets
from torchchat.models.text.chat import encode_chat
from torchchat.models.text.tokenizer import load_tokenizer
from torchchat.runner.api import Model
from torchchat.runner.engine import Completion, Piece, Request

_MOST_CHARACTERS_A_TOKEN = 64  # on average; a longer message is refused without the wait for its tokens


@dataclass
class Turn:
    message: str
    answer: str = ""


@dataclass(frozen=True)
class Dropped:
    """Comes before an answer for which the oldest turns made room."""

    turns: int


def check_template(text: TextAssets, system_prompt: str | None) -> None:
    """Raises unless the model can chat with this system prompt. It needs no weights."""
    tokenizer = load_tokenizer(text)
    ids = encode_chat(text, tokenizer, _messages(system_prompt, [], "Hello"))
    if system_prompt and ids == encode_chat(text, tokenizer, _messages(None, [], "Hello")):
        raise TorchchatError(
            "This model's chat template ignores a system prompt. Put its words in your first message."
        )


class Conversation:
    """Each answer sees the system prompt and as many of the latest turns as fit.

    With no `max_new_tokens`, an answer may fill the context. `sampling` takes the fields of `Sampling`.
    """

    def __init__(
        self,
        model: Model,
        system_prompt: str | None = None,
        *,
        max_new_tokens: int | None = None,
        seed: int | None = None,
        **sampling: Any,
    ) -> None:
        self.system_prompt = system_prompt
        self.turns: list[Turn] = []
        self._engine, self._context = model.engine, model.description.context_length
        self._stopped = False
        check_template(self._engine.text, system_prompt)
        prompt = self._encode([], "Hello")
        if len(prompt) >= self._context:
            raise TorchchatError(
                f"The template and system prompt take {len(prompt)} tokens with a one-word message, and the "
                f"context holds {self._context}. Shorten the system prompt, or raise --max-seq-length."
            )
        limit = self._context if max_new_tokens is None else max_new_tokens
        self._request = Request(prompt, limit, Sampling(**sampling), seed, reuse_prefix=True, reply=True)
        self._engine.check(self._request)

    def clear(self) -> None:
        """Forgets every turn, and keeps the system prompt."""
        self.turns = []

    def stop(self) -> None:
        """Ends the answer in progress after its current step. Safe in a signal handler or another thread."""
        self._stopped = True

    def ask(self, message: str) -> str:
        """The whole answer."""
        return "".join(event.text for event in self.events(message) if isinstance(event, Piece))

    def events(self, message: str) -> Generator[Dropped | Piece | Completion, None, None]:
        """The answer as it comes. One that is stopped has no `Completion`, and is kept as far as it got."""
        self._stopped = False
        dropped, request = self._fit(message)
        if dropped:
            del self.turns[:dropped]
            yield Dropped(dropped)
        turn = None
        with closing(self._engine.generate(request, lambda: self._stopped)) as events:
            for event in events:
                if turn is None:
                    self.turns.append(turn := Turn(message))
                if isinstance(event, Piece):
                    turn.answer += event.text
                yield event

    def _fit(self, message: str) -> tuple[int, Request]:
        """How many turns must go, and the request with the others."""
        if len(message) > _MOST_CHARACTERS_A_TOKEN * self._context:
            raise TorchchatError(
                f"The message has {len(message)} characters, and the context holds {self._context} tokens. "
                "Shorten it."
            )
        alone = replace(self._request, prompt=self._encode([], message))
        self._engine.check(alone)
        room = self._context - len(alone.prompt)  # for earlier turns and the answer
        limit = self._context - min(alone.max_new_tokens, max(1, room // 4))

        def without(count: int) -> list[int]:
            return self._encode(self.turns[count:], message)

        if len(whole := without(0)) <= limit:
            return 0, replace(alone, prompt=whole)
        # A drop costs a whole prefill, so it frees half of the room and the next turns need none.
        target, latest = self._context - (room + 1) // 2, len(self.turns) - 1
        count = bisect_left(range(latest), True, key=lambda count: len(without(count)) <= target)
        if len(rest := without(count)) <= limit:  # the latest turn stays whenever it can
            return count, replace(alone, prompt=rest)
        return len(self.turns), alone

    def _encode(self, turns: Sequence[Turn], message: str) -> list[int]:
        engine = self._engine
        return encode_chat(engine.text, engine.tokenizer, _messages(self.system_prompt, turns, message))


def _messages(system_prompt: str | None, turns: Sequence[Turn], message: str) -> list[dict[str, str]]:
    said = [] if system_prompt is None else [("system", system_prompt)]
    for turn in turns:
        said += [("user", turn.message), ("assistant", turn.answer)]
    return [{"role": role, "content": content} for role, content in (*said, ("user", message))]
