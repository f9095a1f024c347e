"""Bad input, limits, guards, and what happens when a client or the engine fails."""

import asyncio
import http.client
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from torchchat.runner.api import load
from torchchat.runner.engine import Request
from torchchat.runner.server.worker import Worker

TOOL = {"type": "function", "function": {"name": "f"}}
USER = {"role": "user", "content": "Hi"}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


@pytest.fixture(scope="module")
def guarded(serve, tiny_artifact):
    access = {"api_key": "sesame", "hosts": {"llm.example"}, "origins": ["http://app.example"]}
    return serve(load(tiny_artifact).engine, slots=1, max_queue=2, with_page=True, **access)


CHAT_FAULTS = [
    *{"audio": {"voice": "x"}, "modalities": ["audio"], "web_search_options": {}, "moderation": {}}.items(),
    *{"functions": [{"name": "f"}], "function_call": "auto", "reasoning_effort": "low"}.items(),
    *{"verbosity": "low", "temprature": 1, "temperature": 2.5, "top_p": -1, "top_k": -2, "n": 33}.items(),
    *{"max_tokens": 0, "max_completion_tokens": "many", "seed": 2**70, "presence_penalty": 3}.items(),
    *{"frequency_penalty": -3, "top_logprobs": 2, "stream": "perhaps", "tools": [TOOL]}.items(),
    *(("stop", each) for each in ("", ["a"] * 17, "a" * 257, 5)),
    *(
        ("logit_bias", each)
        for each in ({"512": 1}, {"-1": 1}, {"a": 1}, {"5": 101}, dict.fromkeys(range(1025), 1))
    ),
    *(("tool_choice", each) for each in ("required", TOOL, "any", {"type": "allowed_tools"})),
    *(
        ("messages", each)
        for each in ([], [USER] * 2049, [{"role": "user"}], [USER | {"role": "robot"}], "Hi")
    ),
    ("messages", [USER | {"content": [IMAGE]}]),
    (
        "messages",
        [{"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{"}}]}],
    ),
    ("response_format", {"type": "json_schema"}),
    ("response_format", schema_format({"type": "array", "uniqueItems": True})),
    ("response_format", schema_format(json.loads('{"items":' * 33 + "{}" + "}" * 33))),
]


@pytest.mark.parametrize(("field", "value"), CHAT_FAULTS, ids=[field for field, _ in CHAT_FAULTS])
def test_a_field_that_cannot_be_honoured_is_named(served, field, value):
    with pytest.raises(openai.BadRequestError, match=f"`{field}") as caught:
        served.chat(extra_body={field: value})
    assert caught.value.param.startswith(field) and caught.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    "fields",
    [
        *({"prompt": each} for each in ([], [512], [-1], [1, "a"], [[1.5]], [True], ["a"] * 33, None)),
        {"suffix": "end"},
        {"best_of": 2},
        {"logprobs": 21},
        {"echo": True, "logprobs": 0},
        {"n": 17, "prompt": ["a", "b"]},
        {"ignore_eos": True, "response_format": {"type": "json_object"}},
    ],
)
def test_a_completions_field_that_cannot_be_honoured_is_named(served, fields):
    with pytest.raises(openai.BadRequestError, match=f"`{next(iter(fields))}`"):
        served.complete(extra_body=fields)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', "no NaN"),
        (b'{"prompt": "a", "temperature": 1e999}', "temperature"),
        (b'{"prompt": "\\ud800"}', "prompt"),
        (b'{"\\ud800": 1}', "not supported"),
        (b"[1]", "JSON object"),
        (b'{"metadata":' + b"[" * 64 + b"]" * 64 + b"}", "64 levels"),
        (b"[" * 100_000, "64 levels"),
    ],
    ids=range(9),
)
def test_a_malformed_body(served, body, cause):
    response = served.http.post("/v1/completions", content=body)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_a_body_with_a_bom_and_crlf_is_as_a_clean_one(served):
    body = b'\xef\xbb\xbf{\r\n"prompt": "Once upon", "seed": 1, "max_tokens": 16\r\n}\r\n'
    assert served.http.post("/v1/completions", content=body).json()["choices"][0]["text"] == served.text()


def test_a_large_body_is_refused_with_or_without_its_length(served):
    for content in b" " * (2**20 + 1), iter([b" " * 2**19] * 3):
        response = served.http.post("/v1/completions", content=content)
        assert response.status_code == 413 and "1048576" in response.json()["error"]["message"]


def test_unknown_routes_answer_in_openais_shape(served):
    for path, status in ("/", 404), ("/docs", 404), ("/v1/models/other", 404), ("/v1/completions", 405):
        response = served.http.get(path)
        assert response.status_code == status and response.json()["error"]["message"]


def test_a_prompt_past_the_context_and_then_one_that_fits(served):
    for stream in False, True:
        with pytest.raises(openai.BadRequestError, match=r"70 tokens.* 64") as caught:
            served.complete([5] * 70, stream=stream)
        assert caught.value.code == "context_length_exceeded"
    assert served.complete([5] * 63, logit_bias={9: 100}).usage.completion_tokens == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_slots_without_another_step(served, stream):
    cancelled = served.metrics()["torchchat_sequences_total cancelled"]
    connection = http.client.HTTPConnection("127.0.0.1", served.port)
    with served.held(after=3):
        body = {"prompt": "a", "n": 6, "ignore_eos": True, "stream": stream}
        connection.request("POST", "/v1/completions", json.dumps(body))
        served.wait_for(running=4, waiting=2)
        connection.close()
        served.wait_for(running=0, waiting=0)
    assert served.text()
    assert served.metrics()["torchchat_sequences_total cancelled"] == cancelled + 6


def test_a_full_queue_answers_429_and_then_recovers(guarded):
    with ThreadPoolExecutor(1) as thread, guarded.held():
        queued = thread.submit(guarded.complete, n=3, max_tokens=2)
        guarded.wait_for(waiting=3)
        with pytest.raises(openai.RateLimitError) as caught:
            guarded.complete(stream=True)
    assert caught.value.response.headers["retry-after"] == "1"
    assert len(queued.result().choices) == 3 and guarded.text()


def test_a_constraint_that_fails_ends_only_its_own_request(served):
    expected = served.text()
    with ThreadPoolExecutor(2) as threads, served.held():
        sound = threads.submit(served.text)
        served.wait_for(waiting=1)
        with served.saying("{abc"):
            failing = threads.submit(served.chat, response_format={"type": "json_object"})
            served.wait_for(waiting=2)
    assert sound.result() == expected
    with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
        failing.result()


def test_the_server_outlives_a_failed_step(served, monkeypatch):
    expected = served.text()
    with monkeypatch.context() as patch:
        patch.setattr(served.engine, "step", lambda: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
            served.text()
        with pytest.raises(openai.APIError, match="ZeroDivisionError"):
            list(served.chat(stream=True))
    assert served.text() == expected


def test_the_engines_thread_ends_when_the_device_is_lost(tiny_folder, monkeypatch):
    def lost():
        raise RuntimeError("device lost")

    async def ask():
        return worker.open([Request([1, 2])], streamed=False)

    engine = load(tiny_folder, device="cpu").engine
    worker = Worker(engine, 1, 1)
    mailbox = asyncio.run(ask())
    monkeypatch.setattr(engine, "step", lost)
    monkeypatch.setattr(engine.backend, "synchronize", lost)
    with pytest.raises(RuntimeError, match="device lost"):
        worker.run()
    assert "The engine failed" in str(mailbox.error)


def test_the_key_guards_all_but_health_and_the_page(guarded):
    with pytest.raises(openai.AuthenticationError):
        guarded.client.with_options(api_key="sesam").models.list()
    assert guarded.text()
    statuses = {"/v1/models": 401, "/metrics": 401, "/absent": 401, "/health": 200}
    assert {path: guarded.http.get(path).status_code for path in statuses} == statuses
    assert guarded.http.post("/tokenize", headers={"Authorization": b"Bearer \xe9"}).status_code == 401


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "other.example", "Origin": "http://other.example"}, 403),
        ({"Host": "localhost.other.example"}, 403),
        ({"Host": "[bad"}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "http://localhost:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_another_sites_page_cannot_drive_a_default_server(served, headers, status):
    response = served.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}, headers=headers)
    assert response.status_code == status and "access-control-allow-origin" not in response.headers


def test_a_named_host_and_origin_are_let_in(guarded):
    headers = {"Host": "LLM.example:1", "Origin": "http://app.example"}
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for response in (
        guarded.http.options("/v1/completions", headers=headers | asking),
        guarded.http.get("/v1/models", headers=headers | {"Authorization": "Bearer sesame"}),
    ):
        assert response.status_code == 200
        assert response.headers["access-control-allow-origin"] == "http://app.example"


def test_the_page_needs_no_key_and_may_load_nothing_from_elsewhere(guarded):
    for path, kind in ("/", "text/html"), ("/chat.js", "text/javascript"), ("/chat.css", "text/css"):
        headers = guarded.http.get(path).raise_for_status().headers
        assert headers["content-type"].startswith(kind)
        assert headers["content-security-policy"].startswith("default-src 'none'")
