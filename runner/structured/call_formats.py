"""How each family of models writes a call of a tool, and which of them a chat template speaks."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torchchat.models.errors import TorchchatError
from torchchat.models.text.assets import TextAssets
from torchchat.models.text.chat import render_chat
from torchchat.models.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class CallFormat:
    """Calls read: marker, lead, NAME, after_name, ARGUMENTS, (between, NAME, after_name, ARGUMENTS)*, end."""

    family: str
    signs: tuple[str, ...]  # one of which a template of this format writes for `_PROBE`
    marker: str  # a token of its own in most vocabularies
    leads: tuple[str, ...]
    after_name: str
    between: str
    end: str
    bare: bool = False  # a reply may start with a lead, and no marker

    def shown_specials(self, tokenizer: Tokenizer) -> tuple[int, ...]:
        """The control tokens that calls hold."""
        text = self.marker + self.after_name + self.between
        return tuple(token for spelling, token in tokenizer.special_ids.items() if spelling in text)

    def write(self, functions: Sequence[Mapping[str, Any]]) -> str:
        calls = (
            each["name"] + self.after_name + json.dumps(each["arguments"], ensure_ascii=False)
            for each in functions
        )
        return self.marker + self.leads[0] + self.between.join(calls) + self.end


LLAMA3 = CallFormat(
    "llama3",
    signs=('{"name": "probe", "parameters": ',),
    marker="<|python_tag|>",
    leads=('{"name": "', '{"type": "function", "name": "'),
    after_name='", "parameters": ',
    between='}; {"name": "',
    end="}",
    bare=True,
)
QWEN = CallFormat(
    "qwen",
    signs=('<tool_call>\n{"name": ',),
    marker="<tool_call>",
    leads=('\n{"name": "',),
    after_name='", "arguments": ',
    between='}\n</tool_call>\n<tool_call>\n{"name": "',
    end="}\n</tool_call>",
)
MISTRAL_LIST = CallFormat(
    "mistral",
    signs=("[TOOL_CALLS][{", "[TOOL_CALLS] [{"),
    marker="[TOOL_CALLS]",
    leads=('[{"name": "', ' [{"name": "'),
    after_name='", "arguments": ',
    between='}, {"name": "',
    end="}]",
)
MISTRAL_ARGS = CallFormat(
    "mistral", ("[TOOL_CALLS]probe[ARGS]",), "[TOOL_CALLS]", ("",), "[ARGS]", "[TOOL_CALLS]", ""
)
# This model expects an id after the name. Clients are given ours, so one serves for all.
MISTRAL_ID = CallFormat(
    "mistral", ("[TOOL_CALLS]probe[CALL_ID]",), "[TOOL_CALLS]", ("",), "[CALL_ID]a1b2c3d4e[ARGS]",
    "[TOOL_CALLS]", "",
)  # fmt: skip
FORMATS = (QWEN, MISTRAL_LIST, MISTRAL_ARGS, MISTRAL_ID, LLAMA3)

_PURPOSE = "Shows how calls are written."
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "A number."}}}
_TOOL = {
    "type": "function",
    "function": {"name": "probe", "description": _PURPOSE, "parameters": _PARAMETERS},
}
_CALL = {"id": "123456789", "type": "function", "function": {"name": "probe", "arguments": {"a": 1}}}
_PROBE: list[dict[str, Any]] = [
    {"role": "user", "content": "Call it."},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "2", "tool_call_id": _CALL["id"]},
]


def detect_format(text: TextAssets) -> CallFormat | None:
    """None unless the template tells the model of its tools, and writes calls in a form that we know."""
    try:
        rendered = render_chat(text, _PROBE, [_TOOL])
    except TorchchatError:
        return None
    known = (each for each in FORMATS if any(sign in rendered for sign in each.signs))
    return next(known, None) if _PURPOSE in rendered else None
