"""A conversation's turns, on a small random model. transformers says what each prompt should be."""

from dataclasses import replace
from itertools import pairwise

import pytest
from transformers import AutoTokenizer

from tests.tiny_models import save_tiny_llama
from torchchat.models.errors import TorchchatError
from torchchat.runner.api import load
from torchchat.runner.conversation import Conversation, Dropped, Turn, check_template
from torchchat.runner.engine import Completion, Piece

CONTEXT = 256
SYSTEM = "keep the rules"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("roomy"), max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def model(folder):
    return load(folder, device="cpu", dtype="fp32")


@pytest.fixture(scope="module")
def prompt(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def ids(turns, message):
        messages = [{"role": "system", "content": SYSTEM}]
        for turn in turns:
            messages += [
                {"role": "user", "content": turn.message},
                {"role": "assistant", "content": turn.answer},
            ]
        messages.append({"role": "user", "content": message})
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    return ids


@pytest.fixture
def chat(model):
    return Conversation(model, SYSTEM, max_new_tokens=6, temperature=0)


def test_each_answer_is_that_of_the_whole_conversation_read_afresh(chat, model, prompt):
    messages = ["Hello", "a question", "the old stone bridge"]
    answers = [chat.ask(message) for message in messages]
    assert chat.turns == list(map(Turn, messages, answers))
    for index, message in enumerate(messages):
        afresh = model.generate(prompt(chat.turns[:index], message), max_new_tokens=6, temperature=0)
        assert answers[index] == afresh.text != ""
    chat.clear()
    assert chat.ask("Hello") == answers[0] and len(chat.turns) == 1


def test_an_answer_lacks_the_space_that_sentencepiece_starts_a_text_with(model, monkeypatch):
    monkeypatch.setattr(model.engine.tokenizer, "strips_leading_space", True)
    word = model.engine.tokenizer.encode(" the")[-1]
    assert Conversation(model, max_new_tokens=2, logit_bias={word: 100}).ask("Hello") == "the the"


def test_only_the_new_turn_is_read(chat):
    *_, before = chat.events("Hello")
    for message in "a question", "the old stone bridge":
        *_, after = chat.events(message)
        assert before.prompt_tokens <= after.cached_tokens < after.prompt_tokens
        before = after


def test_a_full_context_drops_the_oldest_turns_seldom_and_keeps_the_system_prompt(chat, prompt):
    messages, drops = [f"day {number}" for number in range(24)], []
    for number, message in enumerate(messages):
        held = len(chat.turns)
        first, *_, completion = chat.events(message)
        if isinstance(first, Dropped):
            drops.append(number)
            held -= first.turns
        assert [turn.message for turn in chat.turns] == messages[number - held : number + 1]
        assert completion.prompt_tokens == len(prompt(chat.turns[:-1], message)) <= CONTEXT - 6
    assert len(drops) >= 2 and all(b - a >= 3 for a, b in pairwise(drops))


@pytest.mark.parametrize(("words", "left"), [(170, 1), (250, 0)])
def test_a_long_latest_turn_stays_whenever_it_fits(chat, words, left):
    chat.turns = [Turn(" the" * 60, "a"), Turn(" the" * words, "b")]
    first, *_ = chat.events("Hello")
    assert first == Dropped(2 - left) and len(chat.turns) == left + 1


def test_without_a_limit_an_answer_is_left_a_quarter_of_the_room(model, prompt):
    chat = Conversation(model, SYSTEM, temperature=0)
    room = CONTEXT - len(prompt([], "Hello"))
    for share, drops in (0.7, False), (0.8, True):
        chat.turns = [Turn(" the" * (int(room * share) - 10), "a")]
        assert isinstance(next(chat.events("Hello")), Dropped) == drops


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (" the" * 300, r"has 3\d\d tokens.*holds 256"),
        ("a" * 10**7, "10000000 characters"),
        ("\udcff", "UTF-8"),
    ],
    ids=["long", "huge", "not text"],
)
def test_a_refused_message_leaves_the_conversation_as_it_was(chat, message, reason):
    answer = chat.ask("Hello")
    with pytest.raises(TorchchatError, match=reason):
        chat.ask(message)
    assert chat.turns == [Turn("Hello", answer)]
    assert chat.ask("a question") and len(chat.turns) == 2


@pytest.mark.parametrize("how", ["stop", "close"])
def test_a_stopped_answer_is_kept_as_far_as_it_got_and_the_next_is_sound(chat, model, prompt, how):
    events = chat.events("Hello")
    first = next(events)
    chat.stop() if how == "stop" else events.close()
    assert isinstance(first, Piece) and list(events) == []
    assert chat.turns == [Turn("Hello", first.text)]
    *_, completion = chat.events("a question")
    assert isinstance(completion, Completion)
    afresh = model.generate(prompt(chat.turns[:1], "a question"), max_new_tokens=6, temperature=0)
    assert completion.token_ids == afresh.token_ids


def test_a_stop_does_not_wait_for_the_rest_of_a_long_prompt(folder, monkeypatch):
    model = load(folder, device="cpu", dtype="fp32")
    chat, fill = Conversation(model), model.engine.backend.fill
    monkeypatch.setattr("torchchat.runner.engine.loop._PROMPT_BUDGET", {"cpu": (16, 16)})
    monkeypatch.setattr(model.engine.backend, "fill", lambda *chunk: (fill(*chunk), chat.stop()))
    assert list(chat.events(" the" * 100)) == chat.turns == [] and model.engine.idle


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (None, "no chat template"),
        ("{{ messages[-1].content }}", "ignores a system prompt"),
        ("{{ raise_exception('No system role') if messages[0].role == 'system' }}", "No system role"),
    ],
)
def test_a_template_that_cannot_serve_is_refused_at_the_start(model, template, reason):
    with pytest.raises(TorchchatError, match=reason):
        check_template(replace(model.engine.text, chat_template=template), SYSTEM)


def test_a_system_prompt_that_fills_the_context_is_refused_at_the_start(model):
    with pytest.raises(TorchchatError, match="Shorten the system prompt"):
        Conversation(model, " the" * CONTEXT)
