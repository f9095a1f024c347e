"""One interface over every kind of tokenizer."""

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace

from torchchat.models.errors import TorchchatError
from torchchat.models.text.assets import TextAssets


class Tokenizer(ABC):
    """Decoding is defined by `token_bytes` alone, so streamed and one-shot text cannot differ."""

    size: int
    special_ids: dict[str, int]  # Control tokens, by their spelling.
    prompt_prefix: tuple[int, ...] = ()  # BOS, where the model has one.
    end_ids: tuple[int, ...] = ()  # What the tokenizer's own file says ends a text.
    strips_leading_space = False  # SentencePiece adds one space to a text, which decoding removes.

    @abstractmethod
    def encode_pieces(self, pieces: Sequence[str]) -> list[int]:
        """Encodes alternating text and special tokens, adding no BOS. Text stays text, whatever it spells."""

    @abstractmethod
    def token_bytes(self, token_id: int) -> bytes:
        """What a token shows, perhaps part of a character. Empty for control tokens and ids past `size`."""

    def encode(self, text: str) -> list[int]:
        """A plain prompt's ids. Special tokens that it spells out are special, as in transformers."""
        return [*self.prompt_prefix, *self.encode_pieces(self.split_specials(text))]

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without control tokens and without bytes that form no character."""
        data = b"".join(map(self.token_bytes, ids))
        return (data.removeprefix(b" ") if self.strips_leading_space else data).decode(errors="ignore")

    def split_specials(self, text: str) -> list[str]:
        """Gives [text, special, text, ..., text], in which a text may be empty."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise TorchchatError(
                f"The text is not valid Unicode at character {error.start}. Pass it as UTF-8."
            ) from None
        return self._special_pattern.split(text) if self.special_ids else [text]

    @functools.cached_property
    def special_names(self) -> dict[int, str]:
        return {token: spelling for spelling, token in self.special_ids.items()}

    @functools.cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.special_ids, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first))})")


def load_tokenizer(assets: TextAssets) -> Tokenizer:
    tokenizer = _build(replace(assets, stop_ids=(), chat_template=None))
    if tokenizer.size > assets.vocab_size:
        raise TorchchatError(
            f"The tokenizer has {tokenizer.size} tokens, but the model's vocabulary has only "
            f"{assets.vocab_size}. Pass the model's own tokenizer with --tokenizer-path."
        )
    return tokenizer


@functools.lru_cache(maxsize=1)  # Opening a model checks its tokenizer, and generating then wants it again.
def _build(assets: TextAssets) -> Tokenizer:
    match assets.kind:
        case "huggingface":
            from torchchat.models.text.kinds.huggingface import HuggingFaceTokenizer

            return HuggingFaceTokenizer(assets)
        case "sentencepiece":
            from torchchat.models.text.kinds.sentence_piece import SentencePieceTokenizer

            return SentencePieceTokenizer(assets)
        case "tiktoken":
            from torchchat.models.text.kinds.llama3 import Llama3Tokenizer

            return Llama3Tokenizer(assets)
        case "bytes":
            from torchchat.models.text.kinds.raw_bytes import ByteTokenizer

            return ByteTokenizer(assets)
