"""Gathers `TextAssets` from a tokenizer and the files beside it."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchchat.models.errors import TorchchatError
from torchchat.models.json_files import read_file, read_json_object
from torchchat.models.text.assets import SpacePrefix, TextAssets, TokenizerKind
from torchchat.models.text.tokenizer import Tokenizer, load_tokenizer

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model")  # In order of preference.
SIDE_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
# These name Llama's tokenizer class, but transformers runs their tokenizer.json as it is.
_KEEP_THEIR_FILE = ("mistral", "phi3")


def find_tokenizer(folder: Path) -> Path | None:
    return next((folder / name for name in TOKENIZER_FILES if (folder / name).is_file()), None)


def read_text_assets(tokenizer_path: Path, vocab_size: int, configs: Iterable[Path] = ()) -> TextAssets:
    """Reads and checks a tokenizer, a file or its folder. `configs` are files that may name stop ids."""
    file = find_tokenizer(tokenizer_path) if tokenizer_path.is_dir() else tokenizer_path
    if file is None:
        raise TorchchatError(
            f"{tokenizer_path} has no {' or '.join(TOKENIZER_FILES)}. Name one with --tokenizer-path."
        )
    data = read_file(file)
    kind = _kind(file, data)
    settings = _optional_json(file.with_name("tokenizer_config.json"))
    if "added_tokens_decoder" not in settings:  # The older layout, in which this file has the last word.
        settings |= _optional_json(file.with_name("special_tokens_map.json"))
    try:
        added = (settings.get("added_tokens_decoder") or {}) if kind == "sentencepiece" else {}
        specials = {i: token for i, token in added.items() if token.get("special")}
        assets = TextAssets(
            kind,
            vocab_size,
            data,
            chat_template=_chat_template(file.with_name("chat_template.jinja"), settings, kind),
            special_tokens=_special_tokens(settings),
            added_tokens={token["content"]: int(i) for i, token in specials.items()},
            strip_after=tuple(token["content"] for token in specials.values() if token.get("rstrip")),
            # As in transformers, tokenizer.json's own post-processor overrules the setting.
            add_bos=kind == "huggingface" or settings.get("add_bos_token") is not False,
            space_prefix=_space_prefix(file, kind, settings),
        )
        tokenizer = load_tokenizer(assets)
        _check_added_tokens(added, tokenizer)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise TorchchatError(
            f"The tokenizer settings or chat template in {file.parent} are malformed ({error!r}). "
            "Download them again."
        ) from error

    stop_ids = {*tokenizer.end_ids, *(i for path in configs for i in _eos_ids(path))}
    if (eos := assets.special_tokens.get("eos_token")) in tokenizer.special_ids:
        stop_ids.add(tokenizer.special_ids[eos])
    return replace(assets, stop_ids=tuple(sorted(i for i in stop_ids if 0 <= i < vocab_size)))


def _kind(file: Path, data: bytes) -> TokenizerKind:
    if file.suffix == ".json" or data.startswith(b"{"):
        return "huggingface"
    # Llama 2 and Llama 3 both call theirs tokenizer.model.
    return "tiktoken" if re.match(rb"[A-Za-z0-9+/=]+ \d+\s", data) else "sentencepiece"


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}


def _chat_template(file: Path, settings: dict[str, Any], kind: TokenizerKind) -> str | None:
    if file.is_file():
        data = read_file(file)
        return data.decode(json.detect_encoding(data))
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    if not isinstance(template, str | None):
        raise TypeError("chat_template is not text")
    if kind == "tiktoken" and not settings:  # Meta's own downloads keep the format in code.
        from torchchat.models.text.kinds.llama3 import CHAT_TEMPLATE

        return CHAT_TEMPLATE
    return template or None


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    named = {key: value for key, value in settings.items() if key.endswith("_token")}
    spellings = {key: value["content"] if isinstance(value, dict) else value for key, value in named.items()}
    return {key: value for key, value in spellings.items() if value and isinstance(value, str)}


def _check_added_tokens(added: dict[str, Any], tokenizer: Tokenizer) -> None:
    """SentencePiece knows only its own ordinary pieces, and strips space only after a special one."""
    for token_id, token in added.items():
        known = token.get("special") or tokenizer.token_bytes(int(token_id))
        if not known or token.get("lstrip") or (token.get("rstrip") and not token.get("special")):
            raise TorchchatError(
                f"The added token {token['content']!r} is not supported with a SentencePiece model. "
                "Save the tokenizer with transformers to get a tokenizer.json."
            )


def _space_prefix(file: Path, kind: TokenizerKind, settings: dict[str, Any]) -> SpacePrefix | None:
    model_type = _optional_json(file.with_name("config.json")).get("model_type")
    if kind == "huggingface" and model_type in _KEEP_THEIR_FILE:
        return None
    if settings.get("tokenizer_class") not in ("LlamaTokenizer", "LlamaTokenizerFast"):
        return None
    if settings.get("add_prefix_space") is False:
        return "never"
    return "always" if settings.get("legacy") else "first"


def _eos_ids(path: Path) -> list[int]:
    value = _optional_json(path).get("eos_token_id")
    ids = value if isinstance(value, list) else [] if value is None else [value]
    if any(type(token_id) is not int for token_id in ids):
        raise TorchchatError(f"{path}: eos_token_id must be a token id or a list of them, not {value!r}.")
    return ids
