"""Each field that shapes a reply, seen through the official client."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from pydantic import BaseModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from torchchat.runner.api import load

EOS = 2
NO_EOS = {"extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def theirs(tiny_folder):
    return AutoTokenizer.from_pretrained(tiny_folder)


def chat_ids(theirs, content="Hello"):
    messages = [{"role": "user", "content": content}]
    return theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def letters(theirs, bias):
    return {str(theirs.convert_tokens_to_ids(letter)): value for letter, value in bias.items()}


def test_a_reply_is_the_engines_own_with_openais_defaults(served, tiny_artifact, theirs):
    prompt = chat_ids(theirs)
    expected = load(tiny_artifact).generate(prompt, seed=1, temperature=1, top_k=0)
    reply = served.chat()
    choice, usage = reply.choices[0], reply.usage
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(prompt), len(expected.token_ids))
    assert usage.total_tokens == len(prompt) + len(expected.token_ids)
    assert (reply.object, reply.model, choice.message.role) == ("chat.completion", "tiny", "assistant")


def test_a_stream_has_the_role_one_id_stable_indexes_reasons_and_usage(served):
    whole = served.chat(n=3, max_tokens=12)
    *chunks, last = served.chat(n=3, max_tokens=12, stream=True, stream_options={"include_usage": True})
    assert len({(chunk.id, chunk.object) for chunk in [*chunks, last]}) == 1
    assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens
    assert all(chunk.usage is None for chunk in chunks)
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [choice.finish_reason]
    assert len({choice.message.content for choice in whole.choices}) == 3


def test_a_stream_ends_with_done_and_has_no_usage_unasked(served):
    response = served.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 3, "stream": "true"})
    assert response.headers["content-type"].startswith("text/event-stream")
    assert response.text.endswith("}\n\ndata: [DONE]\n\n") and "usage" not in response.text


def test_parts_the_developer_role_and_null_content_are_accepted(served):
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    given = served.chat(messages=[{"role": "developer", "content": parts}], user="me", stop=None, store=False)
    assert given.choices == served.chat(messages=[{"role": "system", "content": "Hello"}]).choices

    # This template knows no calls, so they reach it as text.
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None},
        {"role": "tool", "content": "done", "tool_call_id": "1"},
    ]
    tokens = served.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    assert '"f", "arguments": {"a": 1}}\n</tool_call>\nuser\ndone' in served.engine.tokenizer.decode(tokens)


def test_limits_on_tokens(served):
    for options, count in ({"max_tokens": 3}, 3), ({"max_tokens": 3, "max_completion_tokens": 5}, 5):
        reply = served.chat(**options, **NO_EOS)
        assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (count, "length")
    for options in {}, {"max_tokens": 10**9}:
        assert served.complete(**options, **NO_EOS).usage.total_tokens == 64
    reply = served.chat(logit_bias={EOS: 100})
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("", "stop")
    assert served.chat(logit_bias={EOS: 100}, max_tokens=4, **NO_EOS).usage.completion_tokens == 4


@pytest.mark.parametrize(
    ("said", "stop", "text"), [("ok END more", "END", "ok "), ("ok EN", ["x", "END"], "ok EN")]
)
def test_stop_strings(served, said, stop, text):
    with served.saying(said):
        whole, chunks = served.complete(stop=stop), list(served.complete(stop=stop, stream=True))
    assert whole.choices[0].text == "".join(chunk.choices[0].text for chunk in chunks) == text
    assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "stop"


def test_characters_survive_the_stream(served):
    with served.saying(text := 'naïve 日本\n\ndata: "\u2028'):
        assert "".join(chunk.choices[0].delta.content or "" for chunk in served.chat(stream=True)) == text


def test_the_space_that_sentencepiece_adds_is_no_part_of_a_chat_reply(served, monkeypatch):
    monkeypatch.setattr(served.engine.tokenizer, "strips_leading_space", True)
    with served.saying(" a b"):
        assert (served.chat().choices[0].message.content, served.text()) == ("a b", " a b")


@pytest.mark.parametrize(
    "options", [{"top_p": 0}, {"top_p": 1e-4}, {"extra_body": {"top_k": 1}}, {"extra_body": {"min_p": 1}}]
)
def test_each_filter_can_leave_only_the_likeliest_token(served, options):
    assert served.text(**options) == served.text(temperature=0, seed=2) != served.text()


def test_bias_and_penalties(served, theirs):
    def counts(**options):
        return Counter(served.text(temperature=0, max_tokens=40, **options))

    assert counts(logit_bias=letters(theirs, {"a": 100, "b": 80})) == {"a": 40}
    assert counts(logit_bias=letters(theirs, {"a": 100, "b": 80}), frequency_penalty=2)["b"] > 10
    assert counts(logit_bias=letters(theirs, {"a": 100, "b": 80}), presence_penalty=2) == {"a": 40}
    near = letters(theirs, dict.fromkeys("abcdefghijklmnopqrstuvwxyz", 30))
    assert len(counts(logit_bias=near, presence_penalty=2)) > len(counts(logit_bias=near))
    assert counts(extra_body={"repetition_penalty": 0.2}).most_common(1) != counts().most_common(1)


def test_logprobs_are_those_of_transformers(served, tiny_folder, theirs):
    options = {"max_tokens": 5, "logit_bias": letters(theirs, dict.fromkeys("abcdef", 100))}
    choice = served.chat(logprobs=True, top_logprobs=3, **options).choices[0]
    prompt, drawn = chat_ids(theirs), theirs.convert_tokens_to_ids(list(choice.message.content))
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(tiny_folder)(torch.tensor([prompt + drawn])).logits
    rows = logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    for entry, token, row in zip(choice.logprobs.content, drawn, rows, strict=True):
        assert (entry.token, bytes(entry.bytes).decode()) == (theirs.decode(token),) * 2
        found = [entry.logprob, *(top.logprob for top in entry.top_logprobs)]
        assert found == pytest.approx([row[token].item(), *row.topk(3).values.tolist()], abs=1e-4)

    chunks = [chunk.choices[0] for chunk in served.chat(logprobs=True, stream=True, **options)]
    streamed = [entry.logprob for chunk in chunks if chunk.logprobs for entry in chunk.logprobs.content]
    table = served.complete(prompt, logprobs=2, **options).choices[0].logprobs
    expected = pytest.approx(rows[range(5), drawn].tolist(), abs=1e-4)
    assert streamed == expected and table.token_logprobs == expected
    assert (table.tokens, table.text_offset) == (list(choice.message.content), [0, 1, 2, 3, 4])
    assert max(table.top_logprobs[0].values()) == pytest.approx(rows[0].max().item(), abs=1e-4)


def test_several_prompts_as_text_or_ids_with_echo(served, theirs):
    prompts = ["Once upon", "Hello, my"]
    reply = served.complete(prompts, n=2, max_tokens=16, echo=True)
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert [choice.text for choice in reply.choices[::2]] == [each + served.text(each) for each in prompts]
    assert reply.usage.prompt_tokens == sum(len(theirs.encode(each)) for each in prompts)
    chunks = served.complete([theirs.encode(prompts[1])], max_tokens=16, echo=True, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == reply.choices[2].text


def test_seeded_requests_repeat_in_turn_and_at_once(served):
    prompts = ["Once upon a time", "Hello, my name", "Once upon a time"] * 2
    in_turn = [served.text(prompt) for prompt in prompts]
    with ThreadPoolExecutor(6) as threads, served.held():  # all six start together, on four slots
        at_once = threads.map(served.text, prompts)
        served.wait_for(waiting=6)
    assert list(at_once) == in_turn
    assert in_turn[0] == in_turn[2] != in_turn[1]
    assert len({served.text(seed=None) for _ in range(3)}) > 1


def test_a_prefix_is_reused_across_requests(served):
    prefix = list(range(100, 140))
    first, second = (served.complete([*prefix, last], max_tokens=2).usage for last in (7, 8))
    assert first.prompt_tokens_details.cached_tokens == 0
    assert second.prompt_tokens_details.cached_tokens >= 32


def test_a_model_that_prefers_whitespace_fits_its_schema_within_30_tokens(served, theirs):
    class Verdict(BaseModel):
        ok: bool

    reply = served.client.chat.completions.parse(
        model="any",
        messages=[{"role": "user", "content": "Hello"}],
        response_format=Verdict,
        logit_bias=letters(theirs, dict.fromkeys("ĠĊĉč", 100)),
        max_tokens=30,
    )
    assert isinstance(reply.choices[0].message.parsed, Verdict) and reply.choices[0].finish_reason == "stop"


def test_a_json_object(served, theirs):
    wanted = {"response_format": {"type": "json_object"}}
    assert json.loads(served.text(extra_body=wanted, logit_bias=letters(theirs, {"}": 100}))) == {}


def test_models_tokenize_and_metrics(served, theirs):
    assert [model.id for model in served.client.models.list()] == ["tiny"]
    assert served.client.models.retrieve("tiny").max_model_len == 64
    assert served.http.post("/tokenize", json={"prompt": "Once"}).json()["tokens"] == theirs.encode("Once")
    chat = served.http.post("/tokenize", json={"messages": [{"role": "user", "content": "Hello"}]}).json()
    assert chat == {"tokens": chat_ids(theirs), "count": len(chat_ids(theirs)), "max_model_len": 64}

    served.text()
    before = served.metrics()
    served.complete([5, 6, 7], max_tokens=4, n=2, **NO_EOS)
    gained = served.metrics() - before
    assert gained["torchchat_generated_tokens_total"] == 8
    assert gained["torchchat_sequences_total length"] == 2
    assert gained["torchchat_requests_total /v1/completions 200"] == 1
    assert gained["torchchat_time_to_first_token_seconds_count"] == 1
    assert before["torchchat_slots"] == 4
