"""Splits a reply into text and calls as it arrives. The grammar has made sure that calls are well formed."""

from collections.abc import Iterator
from dataclasses import dataclass

from torchchat.runner.structured.tools import Calling


@dataclass(frozen=True)
class CallPiece:
    index: int
    name: str | None  # in a call's first piece
    arguments: str


class CallReader:
    """Holds back what may be the head of a call: all that comes before its arguments."""

    def __init__(self, calling: Calling) -> None:
        self._calling = calling
        form = calling.form
        self._openings = [form.marker + lead for lead in form.leads] + list(form.leads) * form.bare
        self._held = ""
        self._depth, self._in_string, self._escaped = 0, False, False
        self._in_arguments = False
        self.calls = 0

    @property
    def complete(self) -> bool:
        """Whether there are calls, and none was cut short."""
        return self.calls > 0 and not self._in_arguments

    def push(self, text: str) -> Iterator[str | CallPiece]:
        self._held += text
        while self._held:
            if self._in_arguments:
                yield CallPiece(self.calls - 1, None, self._take(self._arguments_length()))
            elif (head := self._head()) is not None:
                self._take(len(head[0]))
                self._openings, self._in_arguments = [self._calling.form.between], True
                self.calls += 1
                yield CallPiece(self.calls - 1, head[1], "")
            elif self.calls or any(head.startswith(self._held) for head, _ in self._heads()):
                return
            else:
                yield self._take(self._text_length())

    def flush(self) -> str:
        """Text that only looked like the start of a call."""
        return "" if self.calls or self._calling.required else self._take(len(self._held))

    def _heads(self) -> Iterator[tuple[str, str]]:
        """Those that the held text may be, with their tools' names."""
        after_name = self._calling.form.after_name
        for opening in self._openings:
            if opening.startswith(self._held[: len(opening)]):
                yield from ((opening + tool.name + after_name, tool.name) for tool in self._calling.tools)

    def _head(self) -> tuple[str, str] | None:
        return next((each for each in self._heads() if self._held.startswith(each[0])), None)

    def _text_length(self) -> int:
        """The held text starts no call. From here on, only a marker can."""
        form = self._calling.form
        self._openings = [form.marker + lead for lead in form.leads] if self._calling.text_first else []
        start = self._held.find(form.marker[0], 1)
        return start if start > 0 else len(self._held)

    def _arguments_length(self) -> int:
        for index, character in enumerate(self._held):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    self._in_arguments = False
                    return index + 1
        return len(self._held)

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken
