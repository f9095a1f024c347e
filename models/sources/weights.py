"""The names and shapes of a model's tensors, and seeded random values for them."""

import zlib
from typing import TYPE_CHECKING, Protocol

from torchchat.models.config import ModelConfig

if TYPE_CHECKING:  # Names and shapes are read by verbs that never import torch.
    import torch

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class Weights(Protocol):
    def load(self, name: str, device: "torch.device") -> "torch.Tensor":
        """A tensor of `weight_shapes`, in any float dtype. It may map the file: never write to it."""
        ...


def weight_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """Every tensor that `config` calls for. Matrices are [outputs, inputs]."""
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    linears = {
        "self_attn.q_proj": (queries, config.width, config.qkv_bias),
        "self_attn.k_proj": (keys, config.width, config.qkv_bias),
        "self_attn.v_proj": (keys, config.width, config.qkv_bias),
        "self_attn.o_proj": (config.width, queries, config.attention_output_bias),
        "mlp.gate_proj": (config.mlp_width, config.width, config.mlp_bias),
        "mlp.up_proj": (config.mlp_width, config.width, config.mlp_bias),
        "mlp.down_proj": (config.width, config.mlp_width, config.mlp_bias),
    }
    norms = dict.fromkeys(["input_layernorm", "post_attention_layernorm"], config.width)
    if config.qk_norm:
        norms |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], config.head_dim)
    if config.output_norms:
        norms |= dict.fromkeys(["attention_output_norm", "mlp_output_norm"], config.width)
    shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (config.vocab_size, config.width)}
    for layer in range(config.layers):
        prefix = f"model.layers.{layer}"
        for norm, size in norms.items():
            shapes[f"{prefix}.{norm}.weight"] = (size,)
        for linear, (outputs, inputs, has_bias) in linears.items():
            shapes[f"{prefix}.{linear}.weight"] = (outputs, inputs)
            if has_bias:
                shapes[f"{prefix}.{linear}.bias"] = (outputs,)
    shapes["model.norm.weight"] = (config.width,)
    if not config.tied_head:
        shapes[HEAD] = (config.vocab_size, config.width)
    return shapes


class RandomWeights:
    """Seeded by name, so the order of loading does not matter. A CPU and a GPU draw different values."""

    def __init__(self, config: ModelConfig) -> None:
        self._shapes = weight_shapes(config)

    def load(self, name: str, device: "torch.device") -> "torch.Tensor":
        import torch

        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        mean, std = (1.0, 0.1) if name.endswith("norm.weight") else (0.0, 0.02)
        tensor = torch.empty(self._shapes[name], dtype=torch.bfloat16, device=device)
        return tensor.normal_(mean, std, generator=generator)
