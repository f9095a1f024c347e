"""Llama 3's `tokenizer.model`: tiktoken ranks, followed by 256 special ids that the file does not list."""

import base64
from collections.abc import Sequence

import tiktoken

from torchchat.models.errors import TorchchatError
from torchchat.models.text.assets import TextAssets
from torchchat.models.text.tokenizer import Tokenizer

SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CHAT_TEMPLATE = (
    "<|begin_of_text|>{% for message in messages %}"
    "<|start_header_id|>{{ message.role }}<|end_header_id|>\n\n{{ message.content | trim }}<|eot_id|>"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
_NAMED_SPECIALS = {
    0: "begin_of_text",
    1: "end_of_text",
    4: "finetune_right_pad_id",
    5: "step_id",
    6: "start_header_id",
    7: "end_header_id",
    8: "eom_id",
    9: "eot_id",
    10: "python_tag",
    11: "image",
}


class Llama3Tokenizer(Tokenizer):
    def __init__(self, assets: TextAssets) -> None:
        ranks = _parse_ranks(assets.tokenizer_file)
        self._tokens = sorted(ranks, key=ranks.__getitem__)
        self._encoding = tiktoken.Encoding(
            "llama3", pat_str=SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens={}
        )
        reserved = (f"reserved_special_token_{number}" for number in range(256))
        names = [_NAMED_SPECIALS.get(offset) or next(reserved) for offset in range(256)]
        self.special_ids = {f"<|{name}|>": len(ranks) + offset for offset, name in enumerate(names)}
        self.size = len(ranks) + len(names)
        self.prompt_prefix = (self.special_ids["<|begin_of_text|>"],) if assets.add_bos else ()
        self.end_ids = tuple(
            self.special_ids[name] for name in ("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>")
        )

    def encode_pieces(self, pieces: Sequence[str]) -> list[int]:
        ids = []
        for index, piece in enumerate(pieces):
            ids += [self.special_ids[piece]] if index % 2 else self._encode_text(piece)
        return ids

    def _encode_text(self, text: str) -> list[int]:
        try:
            return self._encoding.encode(text, disallowed_special=())  # `encode_ordinary` panics instead
        except ValueError as error:  # Its pattern overflows on about a million spaces.
            raise TorchchatError(f"The text cannot be tokenized ({error}). Shorten it.") from error

    def token_bytes(self, token_id: int) -> bytes:
        return self._tokens[token_id] if 0 <= token_id < len(self._tokens) else b""


def _parse_ranks(data: bytes) -> dict[bytes, int]:
    """Each line is a token in base64 and its rank."""
    try:
        fields = data.split()
        ranks = dict(zip(map(base64.b64decode, fields[::2]), map(int, fields[1::2]), strict=True))
        # tiktoken panics on a repeated rank, and on a byte that has no token.
        if set(ranks.values()) != set(range(len(ranks))) or any(bytes([b]) not in ranks for b in range(256)):
            raise ValueError("some ranks are missing")
    except ValueError as error:
        raise TorchchatError(f"The tiktoken file is damaged ({error}). Download it again.") from error
    return ranks
