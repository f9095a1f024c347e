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


def encode_chat(assets: TextAssets, tokenizer: Tokenizer, messages: Sequence[Mapping[str, str]]) -> list[int]:
    """The prompt for the assistant's next turn. Only the template can write a special token."""
    if assets.chat_template is None:
        raise TorchchatError(
            "This model has no chat template. Give `generate` a plain prompt, or use a chat model."
        )
    if not messages:
        raise TorchchatError("A conversation needs at least one message.")

    # Special tokens that messages quote pass through the template in disguise.
    secret = uuid.uuid4().hex
    quoted: list[str] = []

    def disguise(text: str) -> str:
        pieces = tokenizer.split_specials(text)
        for index in range(1, len(pieces), 2):
            quoted.append(pieces[index])
            pieces[index] = f"<{secret}{len(quoted) - 1}>"
        return "".join(pieces)

    disguised = [{key: disguise(value) for key, value in message.items()} for message in messages]
    pieces = tokenizer.split_specials(_render(assets.chat_template, assets.special_tokens, disguised))
    if quoted:
        pieces = [re.sub(rf"<{secret}(\d+)>", lambda match: quoted[int(match[1])], piece) for piece in pieces]
    return tokenizer.encode_pieces(pieces)


def _render(template: str, special_tokens: Mapping[str, str], messages: list[dict[str, str]]) -> str:
    try:
        return _compile(template).render(
            special_tokens, messages=messages, add_generation_prompt=True, tools=None, documents=None
        )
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
