"""Renders a conversation with the model's own template, in Jinja's sandbox."""

import functools
import json
import re
import uuid
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from torchchat.models.errors import TorchchatError
from torchchat.models.text.assets import TextAssets
from torchchat.models.text.tokenizer import Tokenizer

Message = Mapping[str, Any]


def encode_chat(
    assets: TextAssets,
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    tools: Sequence[Mapping[str, Any]] = (),
    variables: Mapping[str, Any] | None = None,
) -> list[int]:
    """The prompt for the assistant's next turn. Only the template can write a special token.

    Messages and tools are in transformers' form. `variables` are further names that the template reads.
    """
    if not messages:
        raise TorchchatError("A conversation needs at least one message.")

    # Special tokens that the conversation quotes pass through the template in disguise.
    secret = uuid.uuid4().hex
    quoted: dict[str, int] = {}

    def disguise(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {disguise(key): disguise(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [disguise(item) for item in value]
        if not isinstance(value, str):
            return value
        pieces = tokenizer.split_specials(value)
        pieces[1::2] = [f"<{secret}{quoted.setdefault(special, len(quoted))}>" for special in pieces[1::2]]
        return "".join(pieces)

    flat = [_join_parts(message) for message in messages]
    rendered = render_chat(assets, disguise(flat), disguise(list(tools)), disguise(variables))
    pieces = tokenizer.split_specials(rendered)
    if spellings := list(quoted):
        pieces = [
            re.sub(rf"<{secret}(\d+)>", lambda match: spellings[int(match[1])], each) for each in pieces
        ]
    return tokenizer.encode_pieces(pieces)


def _join_parts(message: Message) -> Message:
    """Joined before the disguise, or two parts could spell a special token between them."""
    content = message.get("content")
    if not isinstance(content, list | tuple):
        return message
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
        raise TorchchatError("This model reads only text. Remove the other parts of the message's content.")
    return {**message, "content": "".join(part["text"] for part in content)}


def render_chat(
    assets: TextAssets,
    messages: Sequence[Message],
    tools: Sequence[Mapping[str, Any]] = (),
    variables: Mapping[str, Any] | None = None,
) -> str:
    """The template's text, in which a quoted special token cannot be told from its own."""
    if assets.chat_template is None:
        raise TorchchatError(
            "This model has no chat template. Give `generate` a plain prompt, or use a chat model."
        )
    names = dict(assets.special_tokens, messages=messages, tools=tools or None, add_generation_prompt=True)
    if taken := sorted(names.keys() & (variables or {})):
        raise TorchchatError(f"The chat template's `{taken[0]}` cannot be replaced. Leave it out.")
    try:
        return _compile(assets.chat_template).render({"documents": None, **(variables or {}), **names})
    except TorchchatError:
        raise
    except Exception as error:  # A template is a program, and can fail in any way.
        raise TorchchatError(
            f"The model's chat template failed ({type(error).__name__}: {error}). "
            "Fix the template, or use a plain prompt."
        ) from error


@functools.lru_cache(maxsize=4)
def _compile(template: str) -> Template:
    """Templates are written for transformers, so these are its settings and names."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(template)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Unlike Jinja's own filter, this neither sorts keys nor escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(reason: object) -> NoReturn:
    raise TorchchatError(f"The model's chat template refused the conversation: {reason}")


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))
