"""Writes a GGUF's vocabulary as the file that it was converted from: tokenizer.json or tokenizer.model."""

import json
import struct
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torchchat.models.errors import TorchchatError
from torchchat.models.text.assets import TextAssets
from torchchat.models.text.tokenizer import load_tokenizer

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)  # as in SentencePiece
# A GGUF names one EOS where a chat model has several, so llama.cpp also stops at these.
_ENDINGS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"),
    *("<|im_end|>", "<|end|>", "<end_of_turn>", "<EOT>"),
)
_NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


class _Splitting(NamedTuple):
    patterns: tuple[str, ...]  # applied one after another
    whole_words: bool = False  # A word that is in the vocabulary is not merged from its bytes.
    composes: bool = False  # NFC
    adds_bos: bool = False  # unless the file says otherwise


_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _SIGNS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"


def _gpt4(digits: str) -> tuple[str]:
    return (rf"(?i:{_CONTRACTION})|{_LEAD}\p{{L}}+|\p{{N}}{digits}|{_SIGNS}[\r\n]*|{_SPACES}",)


def _cased(suffix: str, digits: str) -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return (rf"{words}|\p{{N}}{digits}|{_SIGNS}[\r\n/]*|{_SPACES}",)


_SPLITTINGS = {
    name: splitting
    for names, splitting in (
        ("gpt-2", _Splitting((_GPT2,))),
        ("smollm starcoder refact", _Splitting((r"\p{N}", _GPT2))),
        ("llama-bpe llama3 llama-v3 falcon3", _Splitting(_gpt4("{1,3}"), whole_words=True, adds_bos=True)),
        ("dbrx smaug-bpe", _Splitting(_gpt4("{1,3}"))),
        ("qwen2 deepseek-r1-qwen", _Splitting(_gpt4(""), composes=True)),
        ("tekken", _Splitting(_cased("", ""), whole_words=True, adds_bos=True)),
        ("gpt-4o", _Splitting(_cased(f"(?i:{_CONTRACTION})?", "{1,3}"))),
    )
    for name in names.split()
}


def embedded_text(path: Path, metadata: Mapping[str, Any], vocab_size: int) -> TextAssets:
    try:
        assets = _assets(metadata, vocab_size)
    except (AttributeError, LookupError, TypeError, ValueError, struct.error) as error:
        raise TorchchatError(
            f"The tokenizer in {path} is damaged ({error!r}). Name the model's own with --tokenizer-path."
        ) from error
    except TorchchatError as error:
        raise TorchchatError(f"{path}: {error} Name the model's own with --tokenizer-path.") from None
    tokenizer = load_tokenizer(assets)
    endings = [i for token, i in tokenizer.special_ids.items() if token in _ENDINGS]
    stop_ids = {*tokenizer.end_ids, *endings, *named_stop_ids(metadata, vocab_size)}
    return replace(assets, stop_ids=tuple(sorted(stop_ids)))


def named_stop_ids(metadata: Mapping[str, Any], vocab_size: int) -> list[int]:
    named = (metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom"))
    return [i for i in named if type(i) is int and 0 <= i < vocab_size]


def _assets(metadata: Mapping[str, Any], vocab_size: int) -> TextAssets:
    fields = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    model = fields.get("model", "none")
    if model not in ("llama", "gpt2"):
        raise TorchchatError(f"the tokenizer {model!r} is not supported. Supported: llama, gpt2.")
    tokens: list[str] = fields["tokens"]
    types = zip(tokens, fields.get("token_type", [_NORMAL] * len(tokens)), strict=True)
    kinds = [_CONTROL if token in _ENDINGS else kind for token, kind in types]
    defaults = {"unknown": 0, "bos": 1, "eos": 2} if model == "llama" else {}
    ids = {name: fields.get(f"{key}_token_id", defaults.get(key, -1)) for name, key in _NAMED_TOKENS.items()}
    ids = {name: i for name, i in ids.items() if 0 <= i < len(tokens)}
    template = metadata.get("tokenizer.chat_template")
    if not isinstance(template, str | None):
        raise TypeError("the chat template is not text")
    named = {name: tokens[i] for name, i in ids.items()}
    assets = TextAssets("huggingface", vocab_size, chat_template=template or None, special_tokens=named)
    if model == "gpt2":
        return replace(assets, tokenizer_file=_tokenizer_json(fields, kinds, ids.get("bos_token")))
    # Phi-3's own tokenizer drops the whitespace after a turn's marks, which a GGUF has no field for.
    marks = (token for token, kind in zip(tokens, kinds, strict=True) if kind in (_CONTROL, _USER_DEFINED))
    stripping = (mark for mark in marks if mark not in ("<unk>", "<s>", "<|endoftext|>"))
    return replace(
        assets,
        kind="sentencepiece",
        tokenizer_file=_sentencepiece_model(fields, kinds, ids),
        add_bos=bool(fields.get("add_bos_token", True)),
        strip_after=tuple(stripping) if metadata.get("general.architecture") == "phi3" else (),
    )


def _tokenizer_json(fields: Mapping[str, Any], kinds: list[int], bos: int | None) -> bytes:
    name, tokens = fields.get("pre", "default"), fields["tokens"]
    if name not in _SPLITTINGS:
        raise TorchchatError(f"the pre-tokenizer {name!r} is not one of {', '.join(_SPLITTINGS)}.")
    splitting = _SPLITTINGS[name]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    split = {"type": "Split", "behavior": "Isolated", "invert": False}
    steps = [split | {"pattern": {"Regex": pattern}} for pattern in splitting.patterns]
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    description = {
        "added_tokens": [
            {"id": i, "content": tokens[i], "special": kind != _USER_DEFINED, **plain}
            for i, kind in enumerate(kinds)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ],
        "normalizer": {"type": "NFC"} if splitting.composes else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*steps, byte_level]},
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "ignore_merges": splitting.whole_words,
            "vocab": {token: i for i, token in enumerate(tokens[: _without_padding(kinds)])},
            "merges": fields["merges"],
        },
    }
    if bos is not None and fields.get("add_bos_token", splitting.adds_bos):
        prompt = [{"SpecialToken": {"id": "bos", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        description["post_processor"] = {
            "type": "TemplateProcessing",
            "single": prompt,
            "pair": prompt,
            "special_tokens": {"bos": {"id": "bos", "ids": [bos], "tokens": [tokens[bos]]}},
        }
    return json.dumps(description, ensure_ascii=False, separators=(",", ":")).encode()


def _sentencepiece_model(fields: Mapping[str, Any], kinds: list[int], ids: Mapping[str, int]) -> bytes:
    """SentencePiece's ModelProto: pieces (1), the trainer's settings (2) and the normalizer's (3)."""
    tokens = fields["tokens"]
    scores = fields.get("scores", [0.0] * len(tokens))
    pieces, seen = [], set()
    for i, kind in enumerate(kinds[: _without_padding(kinds)]):
        token = tokens[i].replace(" ", "▁") if kind == _USER_DEFINED else tokens[i]
        if not token or token in seen or "\0" in token:  # SentencePiece refuses these.
            token, kind = f"<unused id {i}>", _CONTROL
        if i == ids["unk_token"]:  # It also wants exactly one unknown piece.
            kind = _UNKNOWN
        elif kind in (_UNKNOWN, _UNUSED):
            kind = _CONTROL
        seen.add(token)
        pieces.append(
            _field(1, _field(1, token.encode()) + struct.pack("<BfBB", 0x15, scores[i], 0x18, kind))
        )
    trainer = _field(3, 2) + _field(35, _BYTE in kinds)  # BPE, and whether it falls back on bytes
    for number, name in enumerate(("unk_token", "bos_token", "eos_token"), start=45):
        trainer += _field(number, tokens[ids[name]].encode()) if name in ids else b""
    normalizer = _field(3, bool(fields.get("add_space_prefix", True))) + _field(4, False)  # keeps all spaces
    return b"".join([*pieces, _field(2, trainer), _field(3, normalizer)])


def _without_padding(kinds: list[int]) -> int:
    """The converter invents tokens for the embedding's spare rows."""
    return next(i for i in range(len(kinds), -1, -1) if i == 0 or kinds[i - 1] != _UNUSED)


def _field(number: int, value: bytes | int) -> bytes:
    if isinstance(value, bytes):
        return _varint(number << 3 | 2) + _varint(len(value)) + value
    return _varint(number << 3) + _varint(value)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
