"""The Hub's `tokenizer.json`, byte-level or converted from SentencePiece."""

import functools
import json
import re
import uuid
from collections.abc import Sequence
from typing import Any

import tokenizers

from torchchat.models.errors import TorchchatError
from torchchat.models.text.assets import TextAssets
from torchchat.models.text.tokenizer import Tokenizer

# Byte-level vocabularies spell printable bytes as themselves, and the others as U+0100 onwards.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF = {chr(0x100 + _UNPRINTABLE.index(b) if b in _UNPRINTABLE else b): b for b in range(256)}
_BYTE_PIECE = re.compile("<0x([0-9A-Fa-f]{2})>")


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, assets: TextAssets) -> None:
        data = assets.tokenizer_file
        try:
            native = self._native = tokenizers.Tokenizer.from_str(data.decode(json.detect_encoding(data)))
        except Exception as error:  # The library raises nothing narrower.
            raise TorchchatError(f"tokenizer.json cannot be read ({error}). Download it again.") from error
        # Left over from training in many files. They would cut or pad a prompt.
        native.no_truncation()
        native.no_padding()

        steps = _decoder_steps(native)
        self._byte_level = "ByteLevel" in steps
        self._byte_fallback = "ByteFallback" in steps
        self.strips_leading_space = (
            steps.get("Strip", {}).get("start", 0) > 0
            or steps.get("Metaspace", {}).get("prepend_scheme", "never") != "never"
        )
        if assets.space_prefix is not None and self._byte_fallback:
            # As in transformers, a Llama tokenizer's config overrules the file on the leading space.
            native.normalizer = tokenizers.normalizers.Sequence([])
            native.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace("▁", assets.space_prefix, split=False)
            self.strips_leading_space = assets.space_prefix != "never"

        marked = {token.content for token in native.get_added_tokens_decoder().values() if token.special}
        named = {token for token in assets.special_tokens.values() if native.token_to_id(token) is not None}
        native.add_special_tokens(sorted(named - marked))
        added = native.get_added_tokens_decoder()
        self._specials = {i: token for i, token in added.items() if token.special}
        self.special_ids = {token.content: i for i, token in self._specials.items()}
        # Spare special tokens may lie past the model's vocabulary, as Gemma 3's for images does.
        ends = {assets.special_tokens.get(role) for role in ("bos_token", "eos_token")}
        needed = [i for i, token in added.items() if not token.special or token.content in ends]
        self.size = max(native.get_vocab_size(with_added_tokens=False), max(needed, default=0) + 1)
        # The file's post-processor marks what it puts before a text. An EOS after it would end the prompt.
        probe = native.encode("a", add_special_tokens=assets.add_bos)
        self.prompt_prefix = tuple(probe.ids[: [*probe.special_tokens_mask, 0].index(0)])

    def encode_pieces(self, pieces: Sequence[str]) -> list[int]:
        # Always one call on the whole text, as spaces beside a special token depend on their context.
        text = "".join(pieces)
        if self.split_specials(text) == list(pieces):
            return _encode(self._native, text)
        twin, aliases, original_ids = self._twin
        text = "".join(aliases[piece] if index % 2 else piece for index, piece in enumerate(pieces))
        return [original_ids.get(i, i) for i in _encode(twin, text)]

    def token_bytes(self, token_id: int) -> bytes:
        if not 0 <= token_id < self.size or token_id in self._specials:
            return b""
        piece: str = self._native.id_to_token(token_id) or ""
        if self._byte_level:
            try:
                return bytes(map(_BYTE_OF.__getitem__, piece))
            except KeyError:  # An added token, which is spelled plainly.
                return piece.encode()
        if self._byte_fallback and (match := _BYTE_PIECE.fullmatch(piece)):
            return bytes.fromhex(match[1])
        return piece.replace("▁", " ").encode()

    @functools.cached_property
    def _twin(self) -> tuple[Any, dict[str, str], dict[int | None, int]]:
        """A copy that reads special tokens as text, and knows each by an alias that no text holds."""
        twin = tokenizers.Tokenizer.from_str(self._native.to_str())
        twin.encode_special_tokens = True
        secret = uuid.uuid4().hex
        aliases = {token.content: f"<{secret}{i}>" for i, token in self._specials.items()}
        twin.add_tokens(
            [
                tokenizers.AddedToken(
                    aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized
                )
                for t in self._specials.values()
            ]
        )
        return twin, aliases, {twin.token_to_id(aliases[name]): i for name, i in self.special_ids.items()}


def _encode(native: Any, text: str) -> list[int]:
    """Unlike `encode`, the batch call releases the GIL, so a long text does not stall a server's engine."""
    return list(native.encode_batch_fast([text], add_special_tokens=False)[0].ids)


def _decoder_steps(native: Any) -> dict[str, dict[str, Any]]:
    """The decoder's steps by type. Only decoders that treat each token alone can stream."""
    decoder = json.loads(native.decoder.__getstate__()) if native.decoder else {"type": "none"}
    steps = {step["type"]: step for step in decoder.get("decoders", [decoder])}
    spaces = steps.get("Replace", {}).get("pattern", {}).get("String") or steps.get("Metaspace", {}).get(
        "replacement"
    )
    from_sentencepiece = spaces == "▁" and set(steps) <= {
        "Replace",
        "Metaspace",
        "ByteFallback",
        "Fuse",
        "Strip",
    }
    if set(steps) != {"ByteLevel"} and not from_sentencepiece:
        raise TorchchatError(
            f"tokenizer.json's decoder ({', '.join(steps)}) is not supported. "
            "Name a byte-level or SentencePiece tokenizer with --tokenizer-path."
        )
    return steps
