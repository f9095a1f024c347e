"""The sizes of a checkpoint in Meta's layout: from a params.json, from torchchat's table, or from a name."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchchat.models.config import ModelConfig
from torchchat.models.errors import TorchchatError
from torchchat.models.json_files import read_json_object
from torchchat.models.sources.aliases import find_known_model
from torchchat.models.sources.hub_config import read_config, translate_config
from torchchat.models.sources.hub_config.settings import Settings

# As Meta, Mistral, torchchat and llama2.c spell them. Of two that are both given, the later counts.
_SETTINGS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_layers": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "n_local_heads": "num_key_value_heads",
    "max_seq_len": "max_position_embeddings",
    "max_seq_length": "max_position_embeddings",
    "block_size": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
    "rope_base": "rope_theta",
    "feed_forward_bias": "mlp_bias",
    **{key: key for key in ("vocab_size", "head_dim", "rope_theta", "rope_scaling", "sliding_window")},
    **{key: key for key in ("tie_word_embeddings", "attention_bias")},
}
_GRANITE = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
_DERIVING = ("multiple_of", "ffn_dim_multiplier", "use_scaled_rope", "rope_scaling_factor")
# For training, or for choosing a tokenizer, whose own files say the same.
_INFORMATIVE = ("dropout", "max_batch_size", "use_tiktoken", "use_hf_tokenizer", "tokenizer_prepend_bos")
# Meta's files give no context length, but each release has its own RoPE base.
_CONTEXT_BY_ROPE_BASE = {5e5: 8192, 1e6: 16384}
_LLAMA32_SIZES = ((2048, 16), (3072, 28))  # width and layers

_TABLE = {
    "7B": "llama2-7b",
    "13B": "llama2-13b-chat",
    "30B": "llama2-7b",
    "34B": "codellama-34b",
    "70B": "llama2-70b-chat",
    "CodeLlama-7b-Python-hf": "codellama-7b",
    "Mistral-7B": "mistral-7b-v01-base",
    "Meta-Llama-3-8B": "llama3-base",
    "Meta-Llama-3-70B": "llama3-70b",
    "Meta-Llama-3.1-8B": "llama3.1-base",
    "Meta-Llama-3.1-70B": "llama3.1-70b",
    "Meta-Llama-3.2-1B": "llama3.2-1b-base",
    "Meta-Llama-3.2-3B": "llama3.2-3b-base",
    "Granite-3B-Code": "granite-code-3b",
    "Granite-8B-Code": "granite-code-8b",
    "Granite-3.0-2B-Instruct": "granite3-2b",
    "Granite-3.0-8B-Instruct": "granite3-8b",
    "Granite-3.1-2B-Instruct": "granite3.1-2b",
    "Granite-3.1-8B-Instruct": "granite3.1-8b",
    "Llama-Guard-3-1B": "llama3-1b-guard",
    **{name: name for name in ("stories15M", "stories42M", "stories110M")},
}
_WITHOUT_ALIAS: dict[str, dict[str, Any]] = {
    "30B": {"width": 6656, "mlp_width": 17920, "layers": 60, "heads": 52, "kv_heads": 52}
}


def read_params(path: Path, vocab_size: int | None = None) -> ModelConfig:
    """Reads a params.json or a config.json. `vocab_size` is that of a checkpoint in Meta's layout."""
    values = read_json_object(path)
    if "dim" not in values or "hidden_size" in values:
        return read_config(path)
    try:
        return translate_params(values, vocab_size)
    except TorchchatError as error:
        raise TorchchatError(f"{path}: {error}") from None


def translate_params(values: Mapping[str, Any], vocab_size: int | None) -> ModelConfig:
    params = Settings({key: value for key, value in values.items() if value != -1})  # -1 is Meta's null
    for key, value in params.values.items():
        if value and key not in (*_SETTINGS, *_GRANITE, *_DERIVING, *_INFORMATIVE):
            raise params.unsupported(key, "Use a model without it.")
    given = {theirs: params.values[key] for key, theirs in _SETTINGS.items() if key in params}
    multipliers = {key: params.values[key] for key in _GRANITE if key in params}
    width = params.count("dim")
    mlp_width = int(params.number("ffn_dim_multiplier", 1) * (8 * width // 3))
    settings = {
        "model_type": "granite" if multipliers else "mistral" if "sliding_window" in params else "llama",
        "vocab_size": vocab_size or 32000,
        "intermediate_size": mlp_width + -mlp_width % params.count("multiple_of", 256),
        "num_key_value_heads": given.get("num_attention_heads"),
        "max_position_embeddings": _CONTEXT_BY_ROPE_BASE.get(Settings(given).number("rope_theta", 1e4), 4096),
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": vocab_size is not None,  # until the checkpoint shows a head of its own
        "attention_multiplier": (width // params.count("n_heads")) ** -0.5 if multipliers else None,
    }
    if "rope_scaling" in params:
        given["rope_scaling"] = {"rope_type": "llama3"} | params.section("rope_scaling").values
    elif params.switch("use_scaled_rope"):
        usual = 32 if (width, given.get("num_hidden_layers")) in _LLAMA32_SIZES else 8
        given["rope_scaling"] = {
            "rope_type": "llama3",
            "factor": params.number("rope_scaling_factor", usual),
            "low_freq_factor": 1,
            "high_freq_factor": 4,
            "original_max_position_embeddings": 8192,
        }
    if "rope_scaling" in given:
        settings["max_position_embeddings"] = 131072
    return translate_config(settings | given | multipliers)


def table_config(name: str) -> ModelConfig:
    for key, alias in _TABLE.items():
        if key.lower() == name.lower() and (known := find_known_model(alias)):
            return replace(known.config, **_WITHOUT_ALIAS.get(key, {}))
    if known := find_known_model(name):
        return known.config
    raise TorchchatError(f"--params-table {name} is unknown. Give an alias, or one of {', '.join(_TABLE)}.")


def table_entry(folder: Path) -> str | None:
    """The model that a folder's name suggests: a known one's own name, else the longest entry within it."""
    for name in f"{folder.parent.name}/{folder.name}", folder.name:
        if find_known_model(name):
            return name
    spelled = folder.name.lower()
    return max((key for key in _TABLE if key.lower().removeprefix("meta-") in spelled), key=len, default=None)
