"""The families that the one decoder runs: what each one's config means, and where it keeps its tensors."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from torchchat.models.config import ModelConfig
from torchchat.models.sources.weights import HEAD, weight_shapes


@dataclass(frozen=True)
class Family:
    architectures: tuple[str, ...]
    # transformers' defaults for config.json. A setting of `OPTIONS` that is not here is refused.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    always: Mapping[str, Any] = field(default_factory=dict)  # fields of `ModelConfig` that no setting changes
    # Which layers slide when there is a window and no `layer_types`.
    sliding: Literal["all", "last", "pattern", "unrotated"] = "all"
    scales_embedding: bool = False  # by the root of the width
    norms_add_one: bool = False
    fused: bool = False  # qkv_proj and gate_up_proj
    renamed: Mapping[str, str] = field(default_factory=dict)  # a layer's modules, from our name to theirs
    rope_aliases: Mapping[str, str] = field(default_factory=dict)


_QWEN = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_GEMMA_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_GEMMA2 = Family(
    ("Gemma2ForCausalLM",),
    {
        **_GEMMA_DEFAULTS,
        "vocab_size": 256000,
        "max_position_embeddings": 8192,
        "sliding_window_pattern": 2,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    {"output_norms": True},
    sliding="pattern",
    scales_embedding=True,
    norms_add_one=True,
    renamed={
        "attention_output_norm": "post_attention_layernorm",
        "post_attention_layernorm": "pre_feedforward_layernorm",
        "mlp_output_norm": "post_feedforward_layernorm",
    },
)

# By the Hub's model_type.
FAMILIES = {
    "llama": Family(("LlamaForCausalLM", "LLaMAForCausalLM")),
    "mistral": Family(
        ("MistralForCausalLM",),
        {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    ),
    "granite": Family(
        ("GraniteForCausalLM",),
        {"embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1},
    ),
    "qwen2": Family(
        ("Qwen2ForCausalLM",), _QWEN, {"qkv_bias": True, "attention_output_bias": False}, sliding="last"
    ),
    "qwen3": Family(("Qwen3ForCausalLM",), {**_QWEN, "head_dim": 128}, {"qk_norm": True}, sliding="last"),
    "phi3": Family(
        ("Phi3ForCausalLM",),
        {
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            "sliding_window": None,
        },
        fused=True,
        rope_aliases={"su": "longrope", "yarn": "longrope"},
    ),
    "gemma2": _GEMMA2,
    "gemma3_text": replace(
        _GEMMA2,
        architectures=("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"),
        defaults={
            **_GEMMA_DEFAULTS,
            "vocab_size": 262208,
            "max_position_embeddings": 131072,
            "sliding_window_pattern": 6,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "final_logit_softcapping": None,
        },
        always={"output_norms": True, "qk_norm": True},
    ),
    "smollm3": Family(
        ("SmolLM3ForCausalLM",),
        {
            "num_key_value_heads": 4,
            "max_position_embeddings": 32768,
            "rope_theta": 2e6,
            "tie_word_embeddings": True,
            "use_sliding_window": False,
            "sliding_window": None,
            "no_rope_layers": None,
            "no_rope_layer_interval": 4,
        },
        sliding="unrotated",
    ),
}
# Models whose `text_config` is a language model of one of those families.
MULTIMODAL = {"gemma3": "gemma3_text"}
# Settings that change the mathematics in the families that have them.
OPTIONS = (
    "sliding_window",
    "embedding_multiplier",
    "attention_multiplier",
    "residual_multiplier",
    "logits_scaling",
    "query_pre_attn_scalar",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "rope_local_base_freq",
    "no_rope_layers",
    "no_rope_layer_interval",
)

_VISION = ("vision_tower.", "multi_modal_projector.")


class Origin(NamedTuple):
    name: str
    rows: slice | None = None
    add_one: bool = False  # The gain is 1 + the stored value, summed in fp32.


def canonical_tensors(config: ModelConfig, stored_names: Collection[str]) -> dict[str, Origin]:
    """Where a checkpoint in the Hub's layout would keep each tensor, the head included even if it is tied.

    `stored_names` only settles the prefix of a multimodal checkpoint: an origin may be absent from it.
    """
    family = FAMILIES[config.family]
    body, head = "model.", HEAD
    if any(name.startswith("language_model.") for name in stored_names):
        body, head = "language_model.model.", f"language_model.{HEAD}"
    elif any(name.startswith("model.language_model.") for name in stored_names):
        body = "model.language_model."
    fused = _fused_rows(config) if family.fused else {}

    origins = {}
    for name in weight_shapes(replace(config, tied_head=True)):
        *path, module, leaf = name.removeprefix("model.").split(".")
        stored, rows = fused.get(module, (family.renamed.get(module, module), None))
        add_one = family.norms_add_one and module.endswith("norm")
        origins[name] = Origin(body + ".".join([*path, stored, leaf]), rows, add_one)
    return origins | {HEAD: Origin(head)}


def is_ignorable(name: str) -> bool:
    """Whether the decoder has no use for a stored tensor: a derived RoPE table, or a vision tower's."""
    return name.endswith("rotary_emb.inv_freq") or name.removeprefix("model.").startswith(_VISION)


def _fused_rows(config: ModelConfig) -> dict[str, tuple[str, slice]]:
    queries, keys, mlp = config.heads * config.head_dim, config.kv_heads * config.head_dim, config.mlp_width
    return {
        "q_proj": ("qkv_proj", slice(0, queries)),
        "k_proj": ("qkv_proj", slice(queries, queries + keys)),
        "v_proj": ("qkv_proj", slice(queries + keys, queries + 2 * keys)),
        "gate_proj": ("gate_up_proj", slice(0, mlp)),
        "up_proj": ("gate_up_proj", slice(mlp, 2 * mlp)),
    }
