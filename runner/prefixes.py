"""How far two sequences of tokens agree."""

import operator
from collections.abc import Sequence
from itertools import compress, count


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    return next(compress(count(), map(operator.ne, first, second)), min(len(first), len(second)))
