"""The steps after a prompt: feed the last token, draw the next."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from torch import Tensor

from torchchat.models.sampling.host import draw
from torchchat.models.sampling.settings import Sampling

Read = Callable[[Sequence[int], int], Tensor]


class Drawer(Protocol):
    lookahead: int  # how many steps are worth starting before the last one's token is taken

    def begin(self, read: Read, prompt: Sequence[int], sampling: Sampling, key: tuple[int, int]) -> None:
        """Forget any earlier sequence, read the prompt and start the first draw."""

    def advance(self, read: Read) -> None:
        """Start the next step."""

    def take(self) -> int:
        """Wait for the oldest draw that has not been taken."""


class HostDrawer:
    lookahead = 0

    def __init__(self, vocab_size: int) -> None:
        self._seen = np.zeros(vocab_size, dtype=np.bool_)
        self._drawn: deque[int] = deque()

    def begin(self, read: Read, prompt: Sequence[int], sampling: Sampling, key: tuple[int, int]) -> None:
        logits = read(prompt, 0)
        self._sampling, self._key, self._position = sampling, key, len(prompt) - 1
        self._drawn.clear()
        self._seen[:] = False
        self._seen[list(prompt)] = True
        self._draw(logits)

    def advance(self, read: Read) -> None:
        self._position += 1
        self._draw(read([self._token], self._position))

    def take(self) -> int:
        return self._drawn.popleft()

    def _draw(self, logits: Tensor) -> None:
        token = draw(logits.cpu().numpy()[0], self._seen, self._sampling, self._key, self._position)
        self._drawn.append(token)
        self._token = max(token, 0)
        self._seen[self._token] = True
