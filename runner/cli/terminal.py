"""The terminal's side of a chat: reading lines, showing a model's text, and Ctrl-C."""

import io
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"}
_CONTROLS[ord("\r")] = ""


def inert(text: str) -> str:
    """Spells out control characters, so that no escape sequence reaches the terminal, even in pieces."""
    return text.translate(_CONTROLS)


def line_reader(label: str) -> Callable[[], str]:
    """Like `input`, but stdout gets each line too. A pipe is read as UTF-8, from Windows too."""
    if sys.stdin.isatty():
        return _line_editor(label)
    if isinstance(sys.stdin, io.TextIOWrapper):
        # The tokenizer refuses a message with stray bytes, and the chat goes on.
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)

    def read() -> str:
        print(inert(line := input(label)), flush=True)
        return line

    return read


def _line_editor(label: str) -> Callable[[], str]:
    # Not readline: where Python is built with libedit, each pasted line would be a message.
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    redirected = not sys.stdout.isatty()
    session = PromptSession[str](
        label, output=create_output(always_prefer_tty=True), erase_when_done=redirected
    )

    def read() -> str:
        line = session.prompt()
        if redirected:
            print(label + inert(line), flush=True)
        return line

    return read


@contextmanager
def on_interrupt(handle: Callable[[], None]) -> Iterator[None]:
    """Ctrl-C calls `handle` and raises nothing, since an exception could land in the middle of a step."""
    previous = signal.signal(signal.SIGINT, lambda *_: handle())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
