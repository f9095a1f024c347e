"""Turns tokens into text as they arrive."""

import codecs
from collections.abc import Sequence

from torchchat.models.errors import TorchchatError
from torchchat.models.text.tokenizer import Tokenizer


class TextStream:
    """Holds back unfinished characters and the possible start of a stop string, and nothing else."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        stop: Sequence[str] = (),
        shown: Sequence[int] = (),
    ) -> None:
        """`shown` names the control tokens that are spelled out."""
        self._stop = (stop,) if isinstance(stop, str) else tuple(stop)
        if "" in self._stop:
            raise TorchchatError("A stop string cannot be empty. Remove it.")
        self.stopped = False
        self._token_bytes = tokenizer.token_bytes
        specials = tokenizer.special_ids.items() if shown else ()
        self._spelled = {token: text.encode() for text, token in specials if token in shown}
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        self._held = ""
        # After a prompt, a leading space is part of the completion.
        self._strip_space = tokenizer.strips_leading_space and not any(map(self._token_bytes, prompt_ids))

    def push(self, token_id: int) -> str:
        """The text that is now safe to show. A stop string sets `stopped`, and is never shown."""
        if self.stopped:
            return ""
        data = self._spelled.get(token_id) or self._token_bytes(token_id)
        if self._strip_space and data:
            data, self._strip_space = data.removeprefix(b" "), False
        text = self._held + self._utf8.decode(data)

        # The match that ends first wins, so the result does not depend on where tokens split the text.
        matches = [(start + len(stop), start) for stop in self._stop if (start := text.find(stop)) >= 0]
        if matches:
            self.stopped, self._held = True, ""
            return text[: min(matches)[1]]
        safe = min((_unfinished_start(text, stop) for stop in self._stop), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held back when generation ended. A character that was cut short is dropped."""
        text, self._held = self._held, ""
        return text


def _unfinished_start(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
