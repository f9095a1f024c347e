"""Translates the Hub's `config.json` into a `ModelConfig`."""

import reprlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchchat.models.config import Llama3RopeScaling, ModelConfig
from torchchat.models.errors import TorchchatError
from torchchat.models.json_files import read_json_object

# Settings that change the mathematics, with the only values that the decoder implements.
_FIXED: dict[str, tuple[object, ...]] = {
    "architectures": (["LlamaForCausalLM"], ["LLaMAForCausalLM"]),
    "hidden_act": ("silu", "swish"),
    "quantization_config": (),
    "quantization": (),
    "sliding_window": (),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
}
_LLAMA3_ROPE = {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"}


def read_config(path: Path) -> ModelConfig:
    settings = read_json_object(path)
    try:
        return translate_config(settings)
    except TorchchatError as error:
        raise TorchchatError(f"{path}: {error}") from None


def translate_config(settings: Mapping[str, Any]) -> ModelConfig:
    """Absent settings take transformers' defaults, except the sizes, which must be given."""
    model_type = settings.get("model_type")
    if model_type is None:
        raise TorchchatError("there is no model_type. Give a config.json as transformers writes it.")
    if model_type != "llama":
        raise TorchchatError(
            f"the architecture {reprlib.repr(model_type)} is not supported. Supported: llama."
        )
    for key, supported in _FIXED.items():
        if settings.get(key) is not None and settings[key] not in supported:
            remedy = f"{key} = {supported[0]!r}" if supported else f"no {key}"
            raise TorchchatError(
                f"{key} = {reprlib.repr(settings[key])} is not supported. Use a model with {remedy}."
            )

    width = _count(settings, "hidden_size")
    heads = _count(settings, "num_attention_heads")
    kv_heads = _count(settings, "num_key_value_heads", heads)
    head_dim = _count(settings, "head_dim", width // heads if width % heads == 0 else None)
    if heads % kv_heads:
        raise TorchchatError(
            f"num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({kv_heads})."
        )
    if head_dim % 2:
        raise TorchchatError(f"head_dim ({head_dim}) must be even, as RoPE rotates pairs.")
    context_length = _count(settings, "max_position_embeddings", 2048)
    rope_base, rope_scaling = _rope(settings, context_length)
    attention_bias = _switch(settings, "attention_bias")
    return ModelConfig(
        vocab_size=_count(settings, "vocab_size"),
        width=width,
        mlp_width=_count(settings, "intermediate_size"),
        layers=_count(settings, "num_hidden_layers", limit=4096),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context_length=context_length,
        norm_eps=_number(settings, "rms_norm_eps", 1e-6),
        rope_base=rope_base,
        rope_scaling=rope_scaling,
        tied_head=_switch(settings, "tie_word_embeddings"),
        qkv_bias=attention_bias,
        attention_output_bias=attention_bias,
        mlp_bias=_switch(settings, "mlp_bias"),
    )


def _rope(settings: Mapping[str, Any], context_length: int) -> tuple[float, Llama3RopeScaling | None]:
    # transformers 4 wrote rope_scaling beside rope_theta; 5 writes rope_parameters around it.
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    rope = settings.get(key) or {}
    if not isinstance(rope, Mapping):
        raise TorchchatError(f"{key} must be an object, not {reprlib.repr(rope)}.")
    base = _number(rope, "rope_theta", _number(settings, "rope_theta", 10000.0))
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "llama3"):
        raise TorchchatError(
            f"the RoPE type {reprlib.repr(kind)} is not supported. Supported: default, llama3."
        )
    unknown = set(rope) - {"rope_type", "type", "rope_theta"} - (_LLAMA3_ROPE if kind == "llama3" else set())
    if rope.get("partial_rotary_factor") == 1:
        unknown.remove("partial_rotary_factor")
    if unknown:
        raise TorchchatError(f"{key}.{min(unknown)} is not supported for the RoPE type {kind!r}.")
    if kind == "default":
        return base, None
    scaling = Llama3RopeScaling(
        factor=_number(rope, "factor"),
        low_freq_factor=_number(rope, "low_freq_factor"),
        high_freq_factor=_number(rope, "high_freq_factor"),
        original_context_length=_count(rope, "original_max_position_embeddings", context_length),
    )
    if scaling.high_freq_factor <= scaling.low_freq_factor:
        raise TorchchatError(f"{key}.high_freq_factor must be greater than low_freq_factor.")
    return base, scaling


def _value(settings: Mapping[str, Any], key: str, default: object) -> object:
    value = default if settings.get(key) is None else settings[key]
    if value is None:
        raise TorchchatError(f"{key} is missing. Add it.")
    return value


def _count(settings: Mapping[str, Any], key: str, default: int | None = None, limit: int = 2**31 - 1) -> int:
    value = _value(settings, key, default)
    if type(value) is not int or not 0 < value <= limit:
        raise TorchchatError(f"{key} must be a whole number from 1 to {limit}, not {reprlib.repr(value)}.")
    return value


def _number(settings: Mapping[str, Any], key: str, default: float | None = None) -> float:
    value = _value(settings, key, default)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= sys.float_info.max:
        raise TorchchatError(f"{key} must be a positive number, not {reprlib.repr(value)}.")
    return float(value)


def _switch(settings: Mapping[str, Any], key: str) -> bool:
    value = _value(settings, key, False)
    if not isinstance(value, bool):
        raise TorchchatError(f"{key} must be true or false, not {reprlib.repr(value)}.")
    return value
