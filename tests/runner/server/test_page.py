"""The chat page in headless Chromium, against `browser` on the loopback interface."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
LAUNCHER = Path(__file__).parents[3] / "torchchat.py"
PATIENCE_MS = 120_000  # only so that a hang fails
KEY, CONTEXT = "not-a-real-key", 50_000
SIZES = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")
driver = pytest.importorskip("playwright.sync_api")
expect = driver.expect
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    """The model has random weights and a token for each byte, and never ends an answer."""
    folder = tmp_path_factory.mktemp("model") / "noise"
    folder.mkdir()
    config = SIZES | {"model_type": "llama", "num_attention_heads": 2, "max_position_embeddings": CONTEXT}
    (folder / "config.json").write_text(json.dumps(config))
    model = [folder, "--random-weights", "--device", "cpu", "--dtype", "fp32", "--threads", "1"]
    flags = ["--max-seq-length", str(CONTEXT), "--port", "0", "--api-key", KEY, "--no-open"]
    command = [sys.executable, LAUNCHER, "browser", *model, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(found[1] for line in server.stderr if (found := re.match(r"Listening on (\S+)", line)))
        finally:
            server.kill()


@pytest.fixture(scope="module")
def browser():
    with driver.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE, timeout=PATIENCE_MS)


@pytest.fixture
def locked(browser, address):
    """The page as it opens. It must raise no error, break no policy and ask no other site for anything."""
    with browser.new_page() as page:
        page.set_default_timeout(PATIENCE_MS)
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.on(
            "request", lambda request: request.url.startswith(f"{address}/") or faults.append(request.url)
        )
        page.goto(address)
        yield page
    assert faults == []


@pytest.fixture
def page(locked):
    give_key(locked, KEY)
    expect(locked.locator("#model")).to_have_text("noise")
    return locked


def give_key(page, key):
    page.get_by_label("API key", exact=True).fill(key)
    page.keyboard.press("Enter")


def steer(page, **fields):
    """Adds fields to the page's requests on their way to the server. Gives the list of their messages."""
    sent = []

    def forward(route):
        body = route.request.post_data_json
        sent.append([(message["role"], message["content"]) for message in body["messages"]])
        route.continue_(post_data=json.dumps(body | fields))

    page.route("**/v1/chat/completions", forward)
    return sent


def say(page, message):
    page.get_by_label("Message").fill(message)
    page.keyboard.press("Enter")


def answer(page, note):
    """The latest answer's text, once `note` is beneath it."""
    expect(page.locator(".assistant .note").last).to_contain_text(note)
    return page.locator(".assistant .text").last.text_content()


def test_a_conversation_is_sent_whole_and_shown_as_text(page):
    sent = steer(page, max_tokens=150, seed=1, temperature=2, logit_bias={ord(c): 100 for c in "<b>"})
    page.get_by_text("System prompt").click()
    page.get_by_label("System prompt").fill("Be brief")
    page.get_by_label("Message").fill("<i>naïve</i>")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("two")
    page.keyboard.press("Enter")
    first = answer(page, re.compile(r"^150 tokens · \d+\.\d tokens/s · cut off"))
    assert len(first) == 150 and "<b>" in first and page.locator("#log b, #log i").count() == 0
    say(page, "more")
    answer(page, "150 tokens")
    page.get_by_role("button", name="Clear").click()
    expect(page.locator("#log")).to_be_empty()
    say(page, "anew")
    answer(page, "150 tokens")
    system, question = ("system", "Be brief"), ("user", "<i>naïve</i>\ntwo")
    assert sent == [
        [system, question],
        [system, question, ("assistant", first), ("user", "more")],
        [system, ("user", "anew")],
    ]


def test_an_answer_streams_until_it_is_stopped_or_cleared(page):
    sent = steer(page, logit_bias={ord("a"): 100})
    answers = []
    for stop in page.get_by_role("button", name="Stop").click, lambda: page.keyboard.press("Escape"):
        say(page, "go")
        expect(page.locator(".assistant .text").last).to_contain_text("aaa")
        stop()
        answers.append(answer(page, "Stopped"))
        expect(page.get_by_label("Message")).to_be_focused()
    say(page, "go")
    expect(page.locator(".assistant .text").last).to_contain_text("aaa")
    page.get_by_role("button", name="Clear").click()
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    say(page, "anew")
    expect(page.locator(".assistant .text")).to_contain_text("aaa")
    assert [text for role, text in sent[2] if role == "assistant"] == answers
    assert sent[3] == [("user", "anew")]


def test_a_failure_is_explained_and_gives_the_message_back(page):
    say(page, "x" * CONTEXT)
    expect(page.get_by_role("alert")).to_contain_text(re.compile(f"The context is full.*{CONTEXT}"))
    expect(page.get_by_label("Message")).to_have_value("x" * CONTEXT)
    page.route("**/v1/chat/completions", lambda route: route.abort())
    say(page, "hello")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(page.get_by_label("Message")).to_have_value("hello")
    expect(page.locator("#log")).to_be_empty()


def test_the_key_is_asked_for_until_it_is_right(locked):
    steer(locked, max_tokens=2)
    give_key(locked, "wrong")
    expect(locked.get_by_role("dialog")).to_contain_text("refused that key")
    locked.get_by_role("button", name="Cancel").click()
    expect(locked.get_by_role("alert")).to_contain_text("key")
    say(locked, "hello")
    give_key(locked, KEY)
    answer(locked, "2 tokens")
    expect(locked.get_by_role("alert")).to_be_hidden()
