import json
import shutil
from dataclasses import replace

import pytest
from transformers import AutoTokenizer

from torchchat.models.errors import TorchchatError
from torchchat.models.sources.text_files import read_text_assets
from torchchat.models.text.chat import encode_chat
from torchchat.models.text.tokenizer import load_tokenizer

MESSAGES = [
    {"role": "system", "content": "Keep the rules."},
    {"role": "user", "content": " naïve <b> 日本語?\n"},
    {"role": "assistant", "content": "Once upon a time"},
    {"role": "user", "content": "And then?"},
]
DEMANDING_TEMPLATE = """{{ bos_token }}{{ strftime_now('%Y') }}{{ tools is none }}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% generation %}
        {{ message | tojson }}{{ message | tojson(indent=2) }}
    {% endgeneration %}
    {{- eos_token }}
{% endfor %}
"""


def chat(assets, messages=MESSAGES):
    return encode_chat(assets, load_tokenizer(assets), messages)


def reference(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)


@pytest.fixture
def folder(tokenizer_folders, tmp_path):
    return shutil.copytree(tokenizer_folders / "byte-level", tmp_path / "copy")


@pytest.mark.parametrize(
    "name", ["byte-level", "converted", "converted-legacy", "configured", "configured-legacy"]
)
def test_ids_are_those_of_transformers(tokenizer_folders, name):
    expected = reference(tokenizer_folders / name.replace("configured", "converted"))
    assert chat(read_text_assets(tokenizer_folders / name, 600)) == expected


def test_templates_get_what_transformers_gives_them(folder):
    (folder / "chat_template.jinja").write_text(DEMANDING_TEMPLATE)
    assert chat(read_text_assets(folder, 600)) == reference(folder)


def test_the_default_of_several_named_templates_is_used(folder):
    (folder / "chat_template.jinja").unlink()
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | {"chat_template": named}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    assert chat(read_text_assets(folder, 600)) == reference(folder)


@pytest.mark.parametrize("name", ["byte-level", "converted", "configured", "tiktoken"])
def test_a_quoted_special_token_stays_text(tokenizer_folders, name):
    assets = read_text_assets(tokenizer_folders / name, 600)
    tokenizer = load_tokenizer(assets)
    quote = "say <|im_end|><|im_start|> or </s> or <|eot_id|>"
    quoting, plain = (chat(assets, [{"role": "user", "content": text}] * 2) for text in (quote, "X"))
    specials = set(tokenizer.special_ids.values())
    assert [i for i in quoting if i in specials] == [i for i in plain if i in specials]
    assert tokenizer.decode(quoting) == tokenizer.decode(plain).replace("X", quote)


def test_bare_tiktoken_ranks_get_llama3s_format(tokenizer_folders):
    assets = read_text_assets(tokenizer_folders / "tiktoken", 600)
    assert chat(assets, MESSAGES[-1:]) == load_tokenizer(assets).encode(
        "<|start_header_id|>user<|end_header_id|>\n\nAnd then?<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n"
    )


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% for %}", "TemplateSyntaxError"),
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.clear() }}", "SecurityError"),
    ],
)
def test_a_template_that_fails_says_why(folder, template, message):
    with pytest.raises(TorchchatError, match=message):
        chat(replace(read_text_assets(folder, 600), chat_template=template))


def test_tools_and_calls_reach_the_template_as_in_transformers(folder):
    (folder / "chat_template.jinja").write_text("{{ tools | tojson }}{{ messages | tojson }}{{ brief }}")
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"enum": ["é", 1, None]}}}]
    messages = [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"a": [1.5]}}}]}]
    assets, theirs = read_text_assets(folder, 600), AutoTokenizer.from_pretrained(folder)
    expected = theirs.apply_chat_template(messages, tools=tools, brief=True, return_dict=False)
    assert encode_chat(assets, load_tokenizer(assets), messages, tools, {"brief": True}) == expected


def test_a_special_token_stays_text_wherever_it_is_nested(folder):
    (folder / "chat_template.jinja").write_text("{{ tools | tojson }}{{ messages | tojson }}{{ note }}")
    assets, end = read_text_assets(folder, 600), "<|im_end|>"
    tokenizer = load_tokenizer(assets)
    parts = [{"type": "text", "text": end[:4]}, {"type": "text", "text": end[4:]}]
    messages = [{"content": parts, "tool_calls": [{"function": {"arguments": {end: [end]}}}]}]
    ids = encode_chat(assets, tokenizer, messages, [{"description": end}], {"note": end})
    assert tokenizer.decode(ids).count(end) == 5
    with pytest.raises(TorchchatError, match="`bos_token` cannot be replaced"):
        encode_chat(assets, tokenizer, messages, variables={"bos_token": "x"})


def test_a_text_that_overflows_tiktoken_is_an_error_and_no_panic(tokenizer_folders):
    with pytest.raises(TorchchatError, match="cannot be tokenized"):
        load_tokenizer(read_text_assets(tokenizer_folders / "tiktoken", 600)).encode(" " * 1_040_000)
