"""Compares two models' vocabularies."""

from torchchat.models.text.assets import TextAssets
from torchchat.models.text.tokenizer import load_tokenizer


def same_vocabulary(first: TextAssets, second: TextAssets) -> bool:
    """By each token's text, since one vocabulary may be published in two kinds of file, or padded."""
    if first.tokenizer_file == second.tokenizer_file:
        return True
    ids = range(max(first.vocab_size, second.vocab_size))
    ours, theirs = (list(map(load_tokenizer(assets).token_bytes, ids)) for assets in (first, second))
    return ours == theirs
