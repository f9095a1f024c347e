"""Cuts a text as llama.cpp's perplexity tool does, so that the two tools' figures can be compared."""

from collections.abc import Sequence

from torchchat.models.errors import TorchchatError
from torchchat.models.text.tokenizer import Tokenizer

_SHORTEST = 3  # tokens, of which one is scored


def cut_windows(tokenizer: Tokenizer, text: str, size: int, limit: int | None = None) -> list[list[int]]:
    """Whole windows that do not overlap, or a shorter text as one. BOS replaces each one's first token."""
    if size < _SHORTEST:
        raise TorchchatError(f"--max-seq-length is {size}, but a window needs at least {_SHORTEST} tokens.")
    prefix = list(tokenizer.prompt_prefix)
    tokens = prefix + tokenizer.encode_pieces([text])  # text that spells a special token stays text
    if len(tokens) < _SHORTEST:
        raise TorchchatError(f"The text has {len(tokens)} tokens, too few to score. Give a longer one.")
    size = min(size, len(tokens))
    starts = range(0, len(tokens) - size + 1, size)[:limit]
    return [prefix + tokens[start + len(prefix) : start + size] for start in starts]


def first_scored(window: Sequence[int]) -> int:
    """The first position whose prediction counts: the half before it is only context."""
    return len(window) // 2


def scored_tokens(window: Sequence[int]) -> Sequence[int]:
    return window[first_scored(window) + 1 :]
