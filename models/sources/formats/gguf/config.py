"""Translates a GGUF's metadata into the Hub's settings, so that one translation checks them all."""

import reprlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from torchchat.models.config import Llama3RopeScaling, ModelConfig
from torchchat.models.errors import TorchchatError
from torchchat.models.rope import rotation_tables
from torchchat.models.sources.formats.gguf.tensors import ROPE_TENSORS
from torchchat.models.sources.formats.stored import ALL_ROWS, Stored
from torchchat.models.sources.hub_config import translate_config
from torchchat.models.sources.hub_config.settings import Settings

# Mistral's files say llama.
_ARCHITECTURES = ("llama", "granite", "qwen2", "qwen3", "phi3", "gemma2", "gemma3", "smollm3")
_SETTINGS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "attention.rope_pattern": "no_rope_layers",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
}
_ROPE_SETTINGS = {
    "rope.scale_linear": "factor",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.attn_factor": "attention_factor",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
_WHOLE_HEAD = ("attention.value_length", "rope.dimension_count")
_INFORMATIVE = ("vocab_size", "tensor_data_layout", "rope.scaling.finetuned", "attention.causal")
_KNOWN = (*_SETTINGS, *_ROPE_SETTINGS, *_WHOLE_HEAD, *_INFORMATIVE)
# A GGUF omits what Gemma divides its scores by: the head's size, except in the 27B models, of these depths.
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}


def translate_metadata(metadata: Mapping[str, Any], tensors: Mapping[str, Stored]) -> ModelConfig:
    architecture = metadata.get("general.architecture")
    if architecture not in _ARCHITECTURES:
        raise TorchchatError(
            f"the architecture {reprlib.repr(architecture)} is not supported. "
            f"Supported: {', '.join(_ARCHITECTURES)}."
        )
    if "token_embd.weight" not in tensors:
        raise TorchchatError("there is no token_embd.weight. Name the GGUF of a whole model.")
    prefix = f"{architecture}."
    own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    # A zero stands for a setting that the model lacks.
    fields = Settings({key: value for key, value in own.items() if value is False or value != 0}, prefix)
    # Granite borrows `finetuned` as its switch for RoPE.
    needed = (
        ("attention.causal", "rope.scaling.finetuned") if architecture == "granite" else ("attention.causal",)
    )
    for key, value in fields.values.items():
        if key not in _KNOWN or (key in needed and not value):
            raise fields.unsupported(key, "Use a model without it.")

    width, heads = fields.count("embedding_length"), fields.count("attention.head_count")
    head_dim = fields.count("attention.key_length", width // heads)
    for key in _WHOLE_HEAD:
        if fields.count(key, head_dim) != head_dim:
            raise fields.unsupported(key, f"Use a model in which it is the size of a head, {head_dim}.")
    settings: dict[str, Any] = {
        "model_type": "gemma3_text" if architecture == "gemma3" else architecture,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "head_dim": head_dim,
        "num_key_value_heads": heads,
        "sliding_window": None,
        "original_max_position_embeddings": None,
        "rope_theta": 1e4,
        "rope_scaling": _rope(fields, tensors),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
    } | _renamed(fields, _SETTINGS)
    if architecture in _GEMMA_27B_LAYERS:
        largest = fields.count("block_count") == _GEMMA_27B_LAYERS[architecture]
        settings["query_pre_attn_scalar"] = width // heads if largest else head_dim
    if isinstance(pattern := settings.get("sliding_window_pattern"), list):
        settings["layer_types"] = ["sliding_attention" if slides else "full_attention" for slides in pattern]
    config = translate_config(settings)
    return _as_llama3(config, settings["rope_scaling"]) if ROPE_TENSORS[0] in tensors else config


def _renamed(fields: Settings, names: Mapping[str, str]) -> dict[str, Any]:
    return {theirs: fields.values[key] for key, theirs in names.items() if key in fields}


def _rope(fields: Settings, tensors: Mapping[str, Stored]) -> dict[str, Any]:
    """Tensors may hold a divisor for each frequency: one set, or LongRoPE's short and long ones."""
    rope = _renamed(fields, _ROPE_SETTINGS)
    kind = rope.pop("rope_type", "linear" if "factor" in rope else "none")
    if kind == "linear":  # It scales every position alike, whatever the original context was.
        rope.pop("original_max_position_embeddings", None)
    both, short, long = (tensors[n].read(ALL_ROWS).tolist() if n in tensors else None for n in ROPE_TENSORS)
    if not (both or short or long):
        return {} if kind == "none" else rope | {"rope_type": kind}
    if kind not in ("none", "longrope"):
        raise TorchchatError(
            f"the RoPE type {kind!r} beside RoPE tensors is not supported. Convert it again."
        )
    factors = {"short_factor": short or both, "long_factor": long or both}
    return {"rope_type": "longrope", "attention_factor": 1.0} | factors | rope


def _as_llama3(config: ModelConfig, rope: Mapping[str, Any]) -> ModelConfig:
    """Names the scaling that Llama 3.1 and 3.2 publish, so that their configs equal the Hub's."""
    named = replace(config, rope_scaling=Llama3RopeScaling(max(rope["long_factor"]), 1.0, 4.0, 8192))
    same = torch.allclose(rotation_tables(named, 2), rotation_tables(config, 2), rtol=1e-5, atol=0)
    return named if same else config
