"""Drafts from the sequence itself: what followed the place that best resembles its end."""

from collections.abc import Sequence

import numpy as np

_REMEMBERED = 16  # tokens of the end that are compared
_FADING = np.float32(0.4)  # of a match's length, at a token that differs: an edit does not end a copy
# By a match's length: how often its next token is right, before this sequence has shown otherwise.
_PRIOR_CHANCES = (0.0, 0.17, 0.35, 0.55, 0.68, 0.76, 0.82, 0.86, 0.92)
_PRIOR_WEIGHT = 6.0  # in guesses


class Lookup:
    """Every guess is checked against the token that came, drafted or not, so learning costs no pass."""

    def __init__(self, capacity: int) -> None:
        self._tokens = np.zeros(capacity, dtype=np.int32)
        self._matches = np.zeros(capacity + 1, dtype=np.float32)  # [i]: of the text before i with the end
        self._known = 0
        self._source = self._length = 0  # the best of them
        self._right = [chance * _PRIOR_WEIGHT for chance in _PRIOR_CHANCES]
        self._tried = [_PRIOR_WEIGHT] * len(_PRIOR_CHANCES)

    def follow(self, tokens: Sequence[int], prompt_tokens: int) -> None:
        """Catch up with a sequence that has grown. Only guesses at the completion teach anything."""
        if (skipped := len(tokens) - _REMEMBERED) > self._known:
            self._tokens[self._known : skipped] = tokens[self._known : skipped]
            self._matches[:], self._known, self._length = 0, skipped, 0
        for token in tokens[self._known :]:
            if self._length and self._known >= prompt_tokens:
                self._tried[self._length] += 1
                self._right[self._length] += int(self._tokens[self._source]) == token
            self._append(token)

    def _append(self, token: int) -> None:
        count = self._known
        before = self._matches[:count]
        matches = np.where(
            self._tokens[:count] == token, np.minimum(before + 1, _REMEMBERED), before * _FADING
        )
        self._matches[1 : count + 1] = matches
        self._tokens[count] = token
        self._known += 1
        self._source = count - int(matches[::-1].argmax()) if count else 0  # the latest of equals
        self._length = min(int(self._matches[self._source]), len(_PRIOR_CHANCES) - 1)

    def chances(self, count: int) -> list[float]:
        """For each token of a draft, the chance that it and all before it are right."""
        chances, chance = [], 1.0
        for length in range(self._length, self._length + count) if self._length else ():
            length = min(length, len(_PRIOR_CHANCES) - 1)
            chances.append(chance := chance * self._right[length] / self._tried[length])
        return chances

    def draft(self, count: int) -> list[int]:
        """A copy that reaches the sequence's end goes on with itself."""
        return list(np.resize(self._tokens[self._source : self._known][:count], count).tolist())
