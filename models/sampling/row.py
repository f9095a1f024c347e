"""One token of a decode step."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchchat.models.sampling.settings import Sampling


class Row(NamedTuple):
    """A token to feed, and how to draw the one after it.

    Rows of one slot are neighbours, with consecutive positions, and each sees those before it.
    """

    token: int
    position: int
    slot: int = 0
    sampling: Sampling = Sampling()
    key: tuple[int, int] = (0, 0)
    seen: NDArray[np.bool_] | None = None  # [vocab_size]: what the repetition penalty applies to, if it is on
