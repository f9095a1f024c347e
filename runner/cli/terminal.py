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


def line_reader() -> Callable[[str], str]:
    """Like `input`, with line editing in a terminal. Piped text is read as UTF-8, from Windows too."""
    if sys.stdin.isatty() and sys.stdout.isatty():
        # Not readline: where Python is built with libedit, each pasted line would be a message.
        from prompt_toolkit import PromptSession

        return PromptSession[str]().prompt
    if isinstance(sys.stdin, io.TextIOWrapper):
        # The tokenizer refuses a message with stray bytes, and the chat goes on.
        encoding = sys.stdin.encoding if sys.stdin.isatty() else "utf-8-sig"
        sys.stdin.reconfigure(encoding=encoding, errors="surrogateescape", newline=None)
    return input


@contextmanager
def on_interrupt(handle: Callable[[], None]) -> Iterator[None]:
    """Ctrl-C calls `handle` and raises nothing, since an exception could land in the middle of a step."""
    previous = signal.signal(signal.SIGINT, lambda *_: handle())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
