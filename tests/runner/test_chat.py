"""The `chat` verb, on a pipe and in a terminal. Random weights write every byte, control characters too."""

import io
import json
import os
import pty
import re
import select
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from torchchat.runner.api import load
from torchchat.runner.cli.main import main
from torchchat.runner.cli.terminal import inert
from torchchat.runner.conversation import Conversation

LAUNCHER = Path(__file__).parents[2] / "torchchat.py"
PATIENCE_S = 120  # only so that a hang fails
SIZES = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("noise")
    config = SIZES | {"model_type": "llama", "num_attention_heads": 2, "max_position_embeddings": 100_000}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def arguments(folder, *flags):
    return [
        "chat",
        str(folder),
        "--random-weights",
        "--device",
        "cpu",
        "--dtype",
        "fp32",
        "--seed",
        "1",
        *flags,
    ]


@pytest.fixture
def piped(folder, monkeypatch, capsys):
    def run(data, *flags, status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), "ascii", newline="\n"))
        assert main(arguments(folder, "--max-seq-length", "256", "--max-new-tokens", "8", *flags)) == status
        return capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def transcript(folder):
    """What the Python API's answers would look like."""
    model = load(folder, random_weights=True, device="cpu", dtype="fp32", max_seq_length=256)

    def text(*messages, system=None, tokens=8):
        chat = Conversation(model, system, max_new_tokens=tokens, seed=1)
        return "".join(f"User: {message}\nModel: {inert(chat.ask(message))}\n" for message in messages)

    return text


@pytest.mark.parametrize("data", ["hi\nnaïve\n", "\ufeffhi\r\nnaïve"], ids=["clean", "windows"])
def test_each_piped_line_is_a_turn(piped, transcript, data):
    output = piped(data.encode(), "--system-prompt", "Be brief")
    assert output.out == transcript("hi", "naïve", system="Be brief") + "User: \n"
    assert "cut off by --max-new-tokens" in output.err


def test_clear_forgets_and_bye_leaves(piped, transcript):
    output = piped(b"hi\n/clear\n\n/cler\nhi\n/bye\nunread\n")
    assert (
        output.out == f"{transcript('hi')}User: /clear\nUser: \nUser: /cler\n{transcript('hi')}User: /bye\n"
    )
    assert "/clear forgets" in output.err


@pytest.mark.parametrize(
    ("opening", "system"), [("n\n", None), ("no\n", None), ("Y\nBe brief\n", "Be brief")]
)
def test_a_script_for_torchchat_first_answers_its_question(piped, transcript, opening, system):
    output = piped(f"{opening}hi\nn\n".encode())
    assert output.out.endswith(transcript("hi", "n", system=system) + "User: \n")
    assert output.out.count("Model: ") == 2


def test_a_refused_message_fails_the_script_but_not_the_chat(piped, transcript):
    output = piped(b"x" * 300 + b"\n\xff\nhi\n", status=2)
    assert re.search(r"has 3\d\d tokens, and the context holds 256(.|\n)*UTF-8", output.err)
    assert output.out.endswith(transcript("hi") + "User: \n")


def test_a_full_context_is_reported(piped):
    output = piped(b"a message of some length\n" * 6, "--system-prompt", "Be brief")
    assert re.search(r"dropped the \d oldest turns, and kept the system prompt", output.err)
    assert "cut off as the context is full" in piped(b"hi\n", "--max-new-tokens", "999").err


def test_control_characters_are_spelled_out(piped):
    assert inert("\x1b]0;title\x07a\r\n\tb\x9b2J é") == "\\x1b]0;title\\x07a\n\tb\\x9b2J é"
    output = piped(b"hi\n", "--max-new-tokens", "200").out
    assert "\\x" in output and not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f]", output)


def test_on_a_pipe_ctrl_c_stops_one_answer_and_a_second_in_a_row_leaves(piped, monkeypatch):
    events = Conversation.events

    def interrupted(chat, message):
        for event in events(chat, message):
            if message == "stop":
                signal.raise_signal(signal.SIGINT)
            yield event

    monkeypatch.setattr(Conversation, "events", interrupted)
    assert piped(b"stop\nhi\nstop\nhi\n").err.count("Stopped.") == 2
    assert "unread" not in piped(b"stop\nstop\nunread\n", status=130).out


def test_a_model_with_no_template_is_refused_before_it_loads(tiny_folder, tmp_path, capsys):
    bare = shutil.copytree(tiny_folder, tmp_path / "bare", ignore=shutil.ignore_patterns("*.jinja"))
    assert main(["chat", str(bare)]) == 2
    assert capsys.readouterr().err.startswith("torchchat: error: This model has no chat template")


def test_an_artifact_answers_as_its_model_does(tiny_folder, tiny_artifact, monkeypatch, capsys):
    outputs = []
    for model in tiny_folder, tiny_artifact:
        monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\nthe river\n" * 3))
        flags = ["--device", "cpu", "--dtype", "fp32", "--temperature", "0", "--max-new-tokens", "4"]
        assert main(["chat", str(model), *flags]) == 0
        outputs.append(capsys.readouterr())
    assert outputs[0].out == outputs[1].out and "dropped" in outputs[1].err


class Terminal:
    def __init__(self, descriptor):
        self.descriptor, self.unread = descriptor, b""

    def type(self, keys):
        os.write(self.descriptor, keys.encode())

    def until(self, text):
        """What is shown before `text`."""
        while text.encode() not in self.unread:
            assert select.select([self.descriptor], [], [], PATIENCE_S)[0], self.unread
            self.unread += os.read(self.descriptor, 65536)
        before, _, self.unread = self.unread.partition(text.encode())
        return before.decode(errors="replace").replace("\r\n", "\n")  # Ctrl-C may cut a character

    def until_prompt(self):
        self.until("\x1b[?2004h")  # bracketed paste is turned on once for each line, which is drawn often
        self.until("User:")


@contextmanager
def in_terminal(folder, *flags, stdout=None):
    ours, theirs = pty.openpty()

    def attach():
        os.login_tty(theirs)
        if stdout:
            os.dup2(os.open(stdout, os.O_WRONLY | os.O_CREAT), 1)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a test run in the background inherits an ignored one

    command = [sys.executable, LAUNCHER, *arguments(folder, *flags)]
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "LC_ALL": "C.UTF-8"}
    with subprocess.Popen(command, preexec_fn=attach, env=environment) as process:
        os.close(theirs)
        try:
            yield Terminal(ours), process
        finally:
            process.kill()
            os.close(ours)


@pytest.fixture
def terminal(folder):
    with in_terminal(folder, "--max-seq-length", "100000") as both:
        yield both


def test_a_file_gets_the_transcript_of_what_is_typed(folder, transcript, tmp_path):
    with in_terminal(folder, "--max-new-tokens", "4", stdout=tmp_path / "log") as (screen, process):
        screen.until_prompt()
        screen.type("Hello\r")
        screen.until_prompt()
        screen.type("\x04")
        assert process.wait(PATIENCE_S) == 0
    assert (tmp_path / "log").read_text() == transcript("Hello", tokens=4) + "\n"


def test_a_terminal_has_line_editing_ctrl_c_and_ctrl_d(terminal, transcript):
    screen, process = terminal

    def answer_starts_as_that_to(message, keys):
        screen.until_prompt()
        screen.type(keys)
        start = transcript(message, tokens=20).partition("Model: ")[2].removesuffix("\n")
        screen.until("Model: ")
        assert screen.until(start.replace("\n", "\r\n")) == ""
        screen.type("\x03")  # the answer would otherwise go on for 100,000 tokens
        screen.until("Stopped.")
        screen.until_prompt()
        screen.type("/clear\r")
        screen.until("forgotten")

    answer_starts_as_that_to("naïve", "naïeX\x7f\x1b[Dv\r")  # backspace, and left
    answer_starts_as_that_to("naïve", "\x1b[A\x1b[A\r")  # up, twice
    answer_starts_as_that_to("two\nlines", "\x1b[200~two\rlines\x1b[201~\r")  # pasted
    screen.until_prompt()
    screen.type("half a thought")
    screen.until("thought")
    screen.type("\x03")
    screen.until("Ctrl-D leaves")
    screen.until_prompt()
    screen.type("\x04")
    assert process.wait(PATIENCE_S) == 0
