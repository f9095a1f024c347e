"""Schemas and calls, on masks alone: a stand-in model walks whatever they allow."""

import json
import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from pydantic import BaseModel, Field

from tests.models.conftest import tokenizer_folders  # noqa: F401
from torchchat.models.errors import TorchchatError
from torchchat.models.sources.text_files import read_text_assets
from torchchat.models.text.kinds.raw_bytes import byte_assets
from torchchat.models.text.tokenizer import load_tokenizer
from torchchat.runner.structured.call_formats import FORMATS, LLAMA3, QWEN
from torchchat.runner.structured.call_reader import CallReader
from torchchat.runner.structured.schemas import ANY_OBJECT, json_schema_constraint
from torchchat.runner.structured.tools import Calling, Tool

OK = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
TOOLS = [Tool("get", OK), Tool("get_all", {"properties": {"text": {"type": "string"}}}), Tool("now", {})]
CALLS = [
    {"name": "get_all", "arguments": {"text": 'a "} {\\ 日本 <tool_call>'}},
    {"name": "get", "arguments": {"ok": True}},
]
each_format = pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.signs[0][:20])


class Place(BaseModel, extra="forbid"):
    name: str = Field(max_length=4)
    floor: int = Field(ge=-3, le=120)


class Trip(BaseModel, extra="forbid"):
    stops: list[Place] = Field(min_length=1, max_length=2)
    paid: bool | None


def engine_of(text):
    return SimpleNamespace(text=text, tokenizer=load_tokenizer(text))


BYTES = engine_of(replace(byte_assets(300), stop_ids=(299,)))


@pytest.fixture(params=["byte-level", "converted", "sentencepiece", "tiktoken", "bytes"])
def engine(request, tokenizer_folders):  # noqa: F811
    name = request.param
    return engine_of(byte_assets(608) if name == "bytes" else read_text_assets(tokenizer_folders / name, 600))


def allowed(constraint):
    return np.flatnonzero(np.unpackbits(constraint.allowed().view(np.uint8), bitorder="little")).tolist()


def walk(factory, choose):
    constraint, tokens = factory(), []
    while not constraint.finished:
        tokens.append(choose(allowed(constraint)))
        constraint.accept(tokens[-1])
    return tokens


def admits(factory, text):
    constraint = factory()
    for token in [*text.encode(), 299]:
        if token not in allowed(constraint):
            return False
        if token != 299:
            constraint.accept(token)
    return True


def read(calling, text, size):
    reader, content, calls = CallReader(calling), "", []
    for start in range(0, len(text), size):
        for piece in reader.push(text[start : start + size]):
            if isinstance(piece, str):
                content += piece
            elif piece.name:
                calls.append([piece.name, ""])
            else:
                calls[piece.index][1] += piece.arguments
    return content + reader.flush(), [{"name": name, "arguments": json.loads(text)} for name, text in calls]


def test_any_allowed_tokens_fit_the_schema(engine):
    factory = json_schema_constraint(engine, Trip.model_json_schema())
    assert len(factory().allowed()) == 19
    for seed in range(5):
        Trip.model_validate_json(engine.tokenizer.decode(walk(factory, random.Random(seed).choice)))


def test_a_model_that_prefers_whitespace_is_done_within_30_tokens(engine):
    data = engine.tokenizer.token_bytes
    tokens = walk(
        json_schema_constraint(engine, OK),
        lambda ids: max(
            ids, key=lambda token: (data(token).isspace(), data(token) == b",", -len(data(token)))
        ),
    )
    assert len(tokens) <= 30
    assert list(json.loads(engine.tokenizer.decode(tokens))) == ["ok"]


def test_a_json_object_is_any_object():
    factory = json_schema_constraint(BYTES, ANY_OBJECT)
    assert admits(factory, '{"a": [1, {"b":null}], "c": "日本"}')
    assert not admits(factory, "[1]")


@pytest.mark.parametrize(
    ("schema", "more"),
    [
        (OK, False),
        (OK | {"additionalProperties": True}, True),
        (OK | {"required": ["ok", "more"]}, True),
        ({"allOf": [OK, {"properties": {"more": {"type": "integer"}}}]}, True),
    ],
)
def test_unlisted_properties_come_only_where_the_schema_asks(schema, more):
    assert admits(json_schema_constraint(BYTES, schema), '{"ok": true, "more": 1}') == more


def test_every_stop_id_may_end_a_value_that_could_go_on():
    constraint = json_schema_constraint(
        engine_of(replace(BYTES.text, stop_ids=(7, 299))), {"type": "integer"}
    )()
    assert not {7, 299} & set(allowed(constraint))
    constraint.accept(ord("4"))
    assert {7, 299} <= set(allowed(constraint))


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "objet"}, "objet"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"const": float("nan")}, "not JSON"),
        (json.loads('{"items":' * 33 + "{}" + "}" * 33), "32 levels"),
        ({"description": "x" * 200_000}, "65536"),
        ([], "must be an object"),
        ({"name": "answer", "schema": OK}, "wrapper"),
        ({"ok": "boolean"}, "example"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(schema, cause):
    with pytest.raises(TorchchatError, match=cause):
        json_schema_constraint(BYTES, schema)


def test_a_long_chain_of_references_does_not_overflow_the_stack():
    links = {str(i): {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(1600)}
    schema = {"$defs": links | {"1600": {}}, "$ref": "#/$defs/0"}
    assert admits(json_schema_constraint(BYTES, schema), "[[1]]")


@each_format
def test_the_choice_of_tools_is_enforced(form):
    one, two = form.write(CALLS[:1]), form.write(CALLS)
    auto, required, single = (
        Calling(form, TOOLS, *choice).constraint(BYTES)
        for choice in ((False, True), (True, True), (True, False))
    )
    for text, expected in {
        one: [True, True, True],
        two: [True, True, False],
        "Let me look. " + two: [True, False, False],
        "No call is needed.": [True, False, False],
        form.write([{"name": "now", "arguments": {}}]): [True, True, True],
        form.write([{"name": "now", "arguments": {"a": 1}}]): [False] * 3,
        form.write([{"name": "absent", "arguments": {}}]): [False] * 3,
        form.write([{"name": "get", "arguments": {"ok": 1}}]): [False] * 3,
        one[:-1]: [False] * 3,
    }.items():
        assert [admits(factory, text) for factory in (auto, required, single)] == expected, text


@each_format
@pytest.mark.parametrize("size", [1, 3, 1000])
def test_calls_are_read_however_the_text_is_cut(form, size):
    calling = Calling(form, TOOLS, required=False, parallel=True)
    for text in "", f'a < b [c] {{"name": "get"}} {form.marker[:-1]} ':
        assert read(calling, text + form.write(CALLS), size) == (text, CALLS)
        assert read(calling, text + form.marker[:3], size) == (text + form.marker[:3], [])


def test_llama3_may_start_a_call_without_its_marker():
    calling = Calling(LLAMA3, TOOLS, required=False, parallel=True)
    factory, text = calling.constraint(BYTES), '{"name": "get", "parameters": {"ok": true}}'
    assert admits(factory, text) and admits(factory, '{"other": 1}')
    assert not admits(factory, text.replace("true", "1"))
    assert read(calling, text, 1) == ("", CALLS[1:])
    assert read(calling, f"Write {text}", 1) == (f"Write {text}", [])


@each_format
def test_a_reply_is_calls_or_the_answers_schema(form):
    calling = Calling(form, TOOLS, False, True, answer={"properties": {"name": {"type": "string"}}})
    factory, answer = calling.constraint(BYTES), '{"name": "get [TOOL_CALLS]get[ARGS]{}"}'
    assert admits(factory, answer) and admits(factory, form.write(CALLS)) and not admits(factory, "Hello")
    assert read(calling, answer, 1) == (answer, [])


def test_only_a_strict_tool_must_be_enforced_in_full():
    parameters = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    factory = Calling(QWEN, [Tool("f", parameters)], True, False).constraint(BYTES)
    assert admits(factory, QWEN.write([{"name": "f", "arguments": {"a": [1]}}]))
    with pytest.raises(TorchchatError, match="uniqueItems"):
        Calling(QWEN, [Tool("f", parameters, strict=True)], True, False).constraint(BYTES)
