"""One sequence's events as OpenAI's `choices`, for a chat or a plain completion."""

import codecs
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

from torchchat.models.text.tokenizer import Tokenizer
from torchchat.runner.engine import Completion, Logprob, Piece
from torchchat.runner.structured.call_reader import CallPiece, CallReader
from torchchat.runner.structured.tools import Calling

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Choice(ABC):
    """One sequence. Its methods give entries of `choices`."""

    id_prefix: str
    chunk_object: str
    whole_object: str

    def __init__(self, index: int, tokenizer: Tokenizer, with_logprobs: bool) -> None:
        self._index, self._tokenizer, self._with_logprobs = index, tokenizer, with_logprobs

    @abstractmethod
    def opening(self) -> Iterator[Json]: ...

    @abstractmethod
    def piece(self, piece: Piece) -> Iterator[Json]: ...

    @abstractmethod
    def closing(self, completion: Completion) -> Iterator[Json]: ...

    @abstractmethod
    def whole(self, piece: Piece, completion: Completion) -> Json:
        """Called instead of the others, with all the pieces as one."""

    def _entry(
        self, key: str, value: object, logprobs: Json | None = None, reason: str | None = None
    ) -> Json:
        return {"index": self._index, key: value, "logprobs": logprobs, "finish_reason": reason}

    def _spelling(self, token: int) -> str:
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode() or self._tokenizer.special_names.get(token, "")
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ChatChoice(Choice):
    id_prefix, chunk_object, whole_object = "chatcmpl", "chat.completion.chunk", "chat.completion"

    def __init__(
        self, index: int, tokenizer: Tokenizer, with_logprobs: bool, calling: Calling | None
    ) -> None:
        super().__init__(index, tokenizer, with_logprobs)
        self._reader = None if calling is None else CallReader(calling)

    def opening(self) -> Iterator[Json]:
        yield self._entry("delta", {"role": "assistant", "content": ""})

    def piece(self, piece: Piece) -> Iterator[Json]:
        if (delta := self._delta(piece.text)) or piece.logprobs:
            yield self._entry("delta", delta, self._logprobs(piece.logprobs))

    def closing(self, completion: Completion) -> Iterator[Json]:
        if self._reader is not None and (text := self._reader.flush()):
            yield self._entry("delta", {"content": text})
        yield self._entry("delta", {}, reason=self._reason(completion))

    def whole(self, piece: Piece, completion: Completion) -> Json:
        delta = self._delta(piece.text)
        text = delta.get("content", "") + ("" if self._reader is None else self._reader.flush())
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if calls := delta.get("tool_calls"):
            calls = [{key: value for key, value in call.items() if key != "index"} for call in calls]
            message |= {"content": text or None, "tool_calls": calls}
        return self._entry("message", message, self._logprobs(piece.logprobs), self._reason(completion))

    def _delta(self, text: str) -> Json:
        if self._reader is None:
            return {"content": text} if text else {}
        delta: Json = {}
        for part in self._reader.push(text):
            if isinstance(part, str):
                delta["content"] = delta.get("content", "") + part
            else:
                _add_to_calls(delta.setdefault("tool_calls", []), part)
        return delta

    def _reason(self, completion: Completion) -> str:
        called = self._reader is not None and self._reader.complete
        return "tool_calls" if called and completion.finish_reason == "stop" else completion.finish_reason

    def _logprobs(self, logprobs: Iterable[Logprob]) -> Json | None:
        if not self._with_logprobs:
            return None
        content = [
            self._token(each.token, each.logprob) | {"top_logprobs": [self._token(*top) for top in each.top]}
            for each in logprobs
        ]
        return {"content": content, "refusal": None}

    def _token(self, token: int, logprob: float) -> Json:
        data = list(self._tokenizer.token_bytes(token)) or None
        return {"token": self._spelling(token), "logprob": max(logprob, _LEAST_LOGPROB), "bytes": data}


def _add_to_calls(calls: list[Json], piece: CallPiece) -> None:
    if piece.name is not None:
        identity = {"index": piece.index, "id": f"call_{secrets.token_hex(12)}", "type": "function"}
        calls.append(identity | {"function": {"name": piece.name, "arguments": ""}})
    elif not calls:
        calls.append({"index": piece.index, "function": {"arguments": ""}})
    calls[-1]["function"]["arguments"] += piece.arguments


class TextChoice(Choice):
    id_prefix, chunk_object, whole_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, index: int, tokenizer: Tokenizer, with_logprobs: bool, echo: str) -> None:
        super().__init__(index, tokenizer, with_logprobs)
        self._echo = echo
        self._utf8, self._offset = codecs.getincrementaldecoder("utf-8")(errors="ignore"), 0

    def opening(self) -> Iterator[Json]:
        if self._echo:
            yield self._entry("text", self._echo)

    def piece(self, piece: Piece) -> Iterator[Json]:
        yield self._entry("text", piece.text, self._logprobs(piece.logprobs))

    def closing(self, completion: Completion) -> Iterator[Json]:
        yield self._entry("text", "", reason=completion.finish_reason)

    def whole(self, piece: Piece, completion: Completion) -> Json:
        logprobs = self._logprobs(piece.logprobs)
        return self._entry("text", self._echo + piece.text, logprobs, completion.finish_reason)

    def _logprobs(self, logprobs: Iterable[Logprob]) -> Json | None:
        if not self._with_logprobs:
            return None
        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for each in logprobs:
            listed = (*each.top, (each.token, each.logprob))  # here the drawn token is always among them
            top = {self._spelling(token): max(logprob, _LEAST_LOGPROB) for token, logprob in listed}
            spelling = self._spelling(each.token)
            for column, value in zip(
                table.values(), (spelling, top[spelling], top, self._offset), strict=True
            ):
                column.append(value)
            self._offset += len(self._utf8.decode(self._tokenizer.token_bytes(each.token)))
        return table
