"""Earlier calls and their results, in the shape that a model's template can write."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

from torchchat.runner.structured.call_formats import QWEN, CallFormat

Message = dict[str, Any]


def fit_history(messages: Sequence[Message], template: str, form: CallFormat | None) -> list[Message]:
    if "tool_calls" not in template:  # it would drop the calls, and perhaps their results
        messages = [_as_text(message, form) for message in messages]
    elif form is not None and form.family == "llama3":
        messages = [each for message in messages for each in _a_call_each(message)]
    elif form is not None and form.family == "mistral":
        messages = [_with_short_ids(message) for message in messages]
    return list(messages)


def _as_text(message: Message, form: CallFormat | None) -> Message:
    if message["role"] == "tool" and form is None:
        return {"role": "user", "content": message["content"]}
    if calls := message.get("tool_calls"):
        written = (form or QWEN).write([call["function"] for call in calls])
        return {"role": "assistant", "content": message["content"] + written}
    return message


def _a_call_each(message: Message) -> Iterator[Message]:
    """Llama 3's template takes one call a message, and no text beside it."""
    calls = message.get("tool_calls", ())
    if not calls or message["content"].strip():
        yield {key: value for key, value in message.items() if key != "tool_calls"}
    for call in calls:
        yield message | {"content": "", "tool_calls": [call]}


def _with_short_ids(message: Message) -> Message:
    """Mistral's templates demand ids of nine letters or digits."""
    if "tool_call_id" in message:
        return message | {"tool_call_id": _shorten(message["tool_call_id"])}
    if "tool_calls" in message:
        return message | {
            "tool_calls": [call | {"id": _shorten(call["id"])} for call in message["tool_calls"]]
        }
    return message


def _shorten(identifier: str) -> str:
    if len(identifier) == 9 and identifier.isalnum():
        return identifier
    return hashlib.sha256(identifier.encode(errors="replace")).hexdigest()[:9]
