"""How well a model predicts a text, and how far its predictions are from a reference's."""

from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor

from torchchat.runner.backends.base import Backend
from torchchat.runner.evaluation.windows import first_scored


def scored_logits(backend: Backend, windows: Iterable[Sequence[int]]) -> Iterator[Tensor]:
    """The predictions of the windows' `scored_tokens`."""
    for window in windows:
        unscored = first_scored(window)
        for logits in backend.score(window[:-1]):
            yield logits[max(unscored, 0) :]
            unscored -= len(logits)
