"""Translates the Hub's `config.json` into a `ModelConfig`."""

import reprlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchchat.models.config import Activation, ModelConfig, YarnRopeScaling
from torchchat.models.errors import TorchchatError
from torchchat.models.json_files import read_json_object
from torchchat.models.sources.families import FAMILIES, MULTIMODAL, OPTIONS, Family
from torchchat.models.sources.hub_config.layers import with_layer_kinds
from torchchat.models.sources.hub_config.rope import read_rope
from torchchat.models.sources.hub_config.settings import Settings

# Settings that change the mathematics, with the only values that the decoder implements.
_FIXED: dict[str, tuple[object, ...]] = {
    "quantization": (),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "use_bidirectional_attention": (False,),
    "per_layer_config": ({},),
}
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


def read_config(path: Path) -> ModelConfig:
    settings = read_json_object(path)
    try:
        return translate_config(settings)
    except TorchchatError as error:
        raise TorchchatError(f"{path}: {error}") from None


def translate_config(values: Mapping[str, Any]) -> ModelConfig:
    """Absent settings take transformers' defaults, except the sizes, which only Gemma's configs omit."""
    name, settings = _language_model(values)
    family = FAMILIES[name]
    width = settings.count("hidden_size")
    heads = settings.count("num_attention_heads")
    kv_heads = settings.count("num_key_value_heads", heads)
    head_dim = settings.count("head_dim", width // heads if width % heads == 0 else None)
    if heads % kv_heads:
        raise settings.wrong("num_attention_heads", f"a multiple of num_key_value_heads ({kv_heads})")
    if head_dim % 2:
        raise TorchchatError(f"head_dim ({head_dim}) must be even, as RoPE rotates pairs.")
    context_length = settings.count("max_position_embeddings", 2048)
    rope = read_rope(settings, family, head_dim, context_length)
    if isinstance(rope.scaling, YarnRopeScaling):  # Qwen's users add YaRN and leave the length as it was.
        stretched = int(rope.scaling.factor * rope.scaling.original_context_length)
        context_length = max(context_length, min(stretched, 2**31 - 1))
    score_divisor = settings.optional_number("query_pre_attn_scalar")
    config = ModelConfig(
        vocab_size=settings.count("vocab_size"),
        width=width,
        mlp_width=settings.count("intermediate_size"),
        layers=settings.count("num_hidden_layers", limit=4096),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context_length=context_length,
        norm_eps=settings.number("rms_norm_eps", 1e-6),
        rope_base=rope.base,
        rope_scaling=rope.scaling,
        tied_head=settings.switch("tie_word_embeddings"),
        qkv_bias=settings.switch("attention_bias"),
        attention_output_bias=settings.switch("attention_bias"),
        mlp_bias=settings.switch("mlp_bias"),
        activation=_activation(settings, family),
        embedding_scale=width**0.5 if family.scales_embedding else settings.number("embedding_multiplier", 1),
        attention_scale=score_divisor**-0.5
        if score_divisor
        else settings.optional_number("attention_multiplier"),
        residual_scale=settings.number("residual_multiplier", 1),
        logit_scale=1 / settings.number("logits_scaling", 1),
        attention_softcap=settings.optional_number("attn_logit_softcapping"),
        logit_softcap=settings.optional_number("final_logit_softcapping"),
        sliding_rope_base=rope.sliding_base,
        family=name,
    )
    return with_layer_kinds(replace(config, **family.always), settings, family)


def _language_model(values: Mapping[str, Any]) -> tuple[str, Settings]:
    """The family's name, and its settings over its defaults. Refuses what it does not implement."""
    model_type = values.get("model_type")
    if model_type is None:
        raise TorchchatError("there is no model_type. Give a config.json as transformers writes it.")
    supported = [*FAMILIES, *MULTIMODAL]
    if model_type not in supported:
        raise TorchchatError(
            f"the architecture {reprlib.repr(model_type)} is not supported. "
            f"Supported: {', '.join(supported)}."
        )
    name = MULTIMODAL.get(model_type, model_type)
    family = FAMILIES[name]
    if model_type in MULTIMODAL:
        outer = Settings(values)
        outer.section("text_config")
        values = {**outer.values.get("text_config", {}), **outer.values}
    settings = Settings({**family.defaults, **values})

    fixed = _FIXED | {"architectures": tuple([architecture] for architecture in family.architectures)}
    for key, allowed in fixed.items():
        if key in settings and settings.values[key] not in allowed:
            raise settings.unsupported(
                key, f"Use a model with {key} = {allowed[0]!r}." if allowed else f"Use a model with no {key}."
            )
    quantization = settings.section("quantization_config")
    if quantization.values and quantization.values.get("quant_method") not in ("gptq", "awq"):
        raise settings.unsupported("quantization_config", "Use GPTQ, AWQ, a GGUF or the 16-bit model.")
    for key in OPTIONS:
        if key in settings and key not in family.defaults:
            raise settings.unsupported(key, f"A {name} model has no such setting: check model_type.")
    return name, settings


def _activation(settings: Settings, family: Family) -> Activation:
    key = "hidden_activation" if "hidden_activation" in family.defaults else "hidden_act"
    spelling = str(settings.values.get(key, family.defaults.get(key, "silu")))
    if spelling not in _ACTIVATIONS:
        raise settings.unsupported(key, f"Supported: {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[spelling]
