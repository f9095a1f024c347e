"""Decode steps: feed each row's token, and draw the next."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from torchchat.models.sampling.host import draw
from torchchat.models.sampling.row import Row


class Step(Protocol):
    """One pass over the weights, which may still be running."""

    logits: Tensor  # float32 [at least the rows, vocab_size]. The caller may change them before `draw`

    def draw(self) -> None:
        """Start drawing, unless that has been done."""

    def token(self, row: int) -> int:
        """Wait for that row's draw."""


class Drawer(Protocol):
    lookahead: int  # how many steps are worth starting before the oldest one's tokens are known

    def after_prompt(self, row: Row, logits: Tensor) -> Step:
        """The draw from a prompt's logits. `row` is its last token."""

    def start(self, rows: Sequence[Row], draw_at_once: bool) -> Step:
        """With `draw_at_once`, the caller will not look at the logits."""

    def repeat(self) -> Step:
        """As the last `start`, with each row fed its own draw, one position further. Needs a `lookahead`."""


class HostStep:
    """Draws only the rows that are asked for: those after a draft's first miss never are."""

    def __init__(self, rows: Sequence[Row], logits: Tensor) -> None:
        self._rows = rows
        self.logits = logits.cpu()

    def draw(self) -> None:
        pass

    def token(self, row: int) -> int:
        _, position, _, sampling, key, seen = self._rows[row]
        return draw(self.logits.numpy()[row], seen, sampling, key, position)


class HostDrawer:
    lookahead = 0

    def __init__(self, step: Callable[[Sequence[Row]], Tensor]) -> None:
        self._step = step

    def after_prompt(self, row: Row, logits: Tensor) -> Step:
        return HostStep([row], logits)

    def start(self, rows: Sequence[Row], draw_at_once: bool) -> Step:
        return HostStep(rows, self._step(rows))

    def repeat(self) -> Step:
        raise NotImplementedError("the host draws each token before it can feed it")
