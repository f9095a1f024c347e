"""Calls of tools in each format. They need a longer context than the shared artifact has."""

import json
from dataclasses import replace

import openai
import pytest
from pydantic import BaseModel, Field
from tokenizers import Tokenizer

from tests.tiny_models import save_tiny_llama, save_tiny_tokenizer
from torchchat.runner.api import load
from torchchat.runner.engine import Engine


class Lamp(BaseModel, extra="forbid"):
    on: bool
    room: str = Field(max_length=3)


class Fan(BaseModel, extra="forbid"):
    speed: int = Field(ge=0, le=3)


MODELS = {"Lamp": Lamp, "Fan": Fan}
TOOLS = [openai.pydantic_function_tool(model) for model in MODELS.values()]
USER = {"role": "user", "content": "Hi"}
LAMP, FAN = '{"on": true, "room": "}\\""}', '{"speed": 2}'
# What each family's template writes for a message's calls, and what its model says for two.
FAMILIES = {
    "llama3": (
        "{% if m.tool_calls | length > 1 %}{{ raise_exception('One call') }}{% endif %}"
        '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}',
        f'<|python_tag|>{{"name": "Lamp", "parameters": {LAMP}}}; {{"name": "Fan", "parameters": {FAN}}}',
    ),
    "qwen": (
        "<tool_call>\n{{ c.function | tojson }}\n</tool_call>",
        f'<tool_call>\n{{"name": "Lamp", "arguments": {LAMP}}}\n</tool_call>\n'
        f'<tool_call>\n{{"name": "Fan", "arguments": {FAN}}}\n</tool_call>',
    ),
    "mistral": (
        "{% if c.id | length != 9 %}{{ raise_exception('Nine') }}{% endif %}"
        "[TOOL_CALLS][{{ c.function | tojson }}]",
        f'[TOOL_CALLS][{{"name": "Lamp", "arguments": {LAMP}}}, {{"name": "Fan", "arguments": {FAN}}}]',
    ),
    "mistral-args": (
        "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}",
        f"[TOOL_CALLS]Lamp[ARGS]{LAMP}[TOOL_CALLS]Fan[ARGS]{FAN}",
    ),
}
TEMPLATE = (
    "{% for t in tools or () %}Tool {{ t.function.name }}: {{ t.function.description }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.content }}{% for c in m.tool_calls or () %}CALL{% endfor %}"
    "{% endfor %}<|im_start|>{{ note }}"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"vocab_size": 520, "max_position_embeddings": 1024, "num_hidden_layers": 1}
    return save_tiny_tokenizer(save_tiny_llama(tmp_path_factory.mktemp("long"), **sizes))


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def served(serve, folder, family):
    plain = load(folder, device="cpu", dtype="fp32").engine
    tokenizer = Tokenizer.from_str(plain.text.tokenizer_file.decode())
    tokenizer.add_special_tokens(["<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"])
    template = TEMPLATE.replace("CALL", FAMILIES[family][0])
    text = replace(plain.text, chat_template=template, tokenizer_file=tokenizer.to_str().encode())
    return serve(Engine(plain.backend, text))


def calls_of(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]


def test_two_calls_in_one_reply_whole_and_streamed(served, family):
    with served.saying("Let me see." + FAMILIES[family][1]):
        whole = served.chat(tools=TOOLS).choices[0]
        chunks = [chunk.choices[0] for chunk in served.chat(tools=TOOLS, stream=True)]
        with served.client.chat.completions.stream(model="any", messages=[USER], tools=TOOLS) as stream:
            gathered = stream.get_final_completion().choices[0]
    assert calls_of(whole.message) == calls_of(gathered.message) == [("Lamp", LAMP), ("Fan", FAN)]
    assert whole.message.content == "".join(chunk.delta.content or "" for chunk in chunks) == "Let me see."
    assert whole.finish_reason == chunks[-1].finish_reason == "tool_calls"

    deltas = [delta for chunk in chunks for delta in chunk.delta.tool_calls or ()]
    heads = [delta for delta in deltas if delta.id]
    assert [(head.index, head.function.name) for head in heads] == [(0, "Lamp"), (1, "Fan")]
    assert heads[0].id != heads[1].id and len(deltas) > 10
    for index, arguments in enumerate([LAMP, FAN]):
        assert "".join(delta.function.arguments for delta in deltas if delta.index == index) == arguments

    results = [
        {"role": "tool", "tool_call_id": call.id, "content": "Done"} for call in whole.message.tool_calls
    ]
    messages = [whole.message.model_dump() | {"content": None}, *results]
    assert served.chat(messages=messages, tools=TOOLS, max_tokens=1).choices
    prompt = served.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    assert all(part in served.engine.tokenizer.decode(prompt) for part in (LAMP, FAN, "Done"))


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"tool_choice": {"type": "function", "function": {"name": "Fan"}}}, {"Fan"}),
        ({"tool_choice": "required", "parallel_tool_calls": False}, {"Lamp", "Fan"}),
    ],
    ids=["named", "single"],
)
def test_one_forced_call_fits_its_schema(served, options, names):
    for choice in served.chat(tools=TOOLS, n=4, **options).choices:
        [(name, arguments)] = calls_of(choice.message)
        assert name in names and MODELS[name].model_validate_json(arguments)
        assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")


def test_without_a_call_the_reply_is_text(served, family):
    with served.saying("No need <tool"):
        choice = served.chat(tools=TOOLS).choices[0]
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (
        "No need <tool",
        None,
        "stop",
    )
    with served.saying(FAMILIES[family][1]):
        assert served.chat(tools=TOOLS, tool_choice="none").choices[0].message.tool_calls is None


def test_tools_and_variables_reach_the_template(served):
    def prompt(**fields):
        body = {"messages": [USER], "tools": TOOLS[1:]} | fields
        return served.engine.tokenizer.decode(served.http.post("/tokenize", json=body).json()["tokens"])

    assert prompt(chat_template_kwargs={"note": "!"}) == "Tool Fan: Hi!"
    assert prompt(tool_choice="none") == "Hi"


def test_random_weights_make_forced_calls(serve, folder):
    served = serve(load(folder, device="cpu", dtype="fp32", random_weights=True).engine)
    only_fan = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    choice = served.chat(tools=TOOLS, tool_choice=only_fan, parallel_tool_calls=False).choices[0]
    assert [name for name, text in calls_of(choice.message) if Fan(**json.loads(text))] == ["Fan"]
    assert served.chat(tools=TOOLS, tool_choice="required", max_tokens=9).choices[0].finish_reason == "length"
    for tools in (
        TOOLS * 2,
        [{"type": "function", "function": {"name": "f", "parameters": {"type": "array"}}}],
    ):
        with pytest.raises(openai.BadRequestError, match="`tools`"):
            served.chat(tools=tools)
