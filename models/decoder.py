"""The one decoder. Decode, prefill and scoring are this forward pass at different shapes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from torchchat.models.attention import reference
from torchchat.models.attention.cache import Attend, LayerCache, Placement
from torchchat.models.config import ModelConfig
from torchchat.models.matrix import Fusion, Matrix, Project, project_reference, weight

Role = Literal["layer", "head", "embedding"]
MakeMatrix = Callable[[Role, int, int], Matrix]


@dataclass(frozen=True)
class Kernels:
    project: Project
    attend: Attend
    activation_dtype: torch.dtype | None = None  # None: the model's own


REFERENCE_KERNELS = Kernels(project_reference, reference.attend)


class Block(nn.Module):
    def __init__(self, config: ModelConfig, dtype: torch.dtype, make: MakeMatrix, kernels: Kernels) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.kernels = kernels
        width, mlp_width = config.width, config.mlp_width
        qkv_rows = (config.heads + 2 * config.kv_heads) * config.head_dim

        def bias(rows: int, present: bool) -> nn.Parameter | None:
            return weight(rows, dtype=dtype) if present else None

        self.attention_norm = weight(width, dtype=dtype)
        self.qkv = make("layer", qkv_rows, width)
        self.qkv_bias = bias(qkv_rows, config.qkv_bias)
        self.out = make("layer", width, config.heads * config.head_dim)
        self.out_bias = bias(width, config.attention_output_bias)
        self.mlp_norm = weight(width, dtype=dtype)
        self.gate_up = make("layer", 2 * mlp_width, width)
        self.gate_up_bias = bias(2 * mlp_width, config.mlp_bias)
        self.down = make("layer", width, mlp_width)
        self.down_bias = bias(width, config.mlp_bias)

    def forward(self, hidden: Tensor, rotations: Tensor, placement: Placement, cache: LayerCache) -> Tensor:
        """`[sequences * tokens, width]` to the same."""
        project = self.kernels.project
        qkv = project(hidden, self.qkv, Fusion(self.attention_norm, self.eps, self.qkv_bias))
        attended = self.kernels.attend(qkv, rotations, placement, cache)
        hidden = project(attended, self.out, Fusion(bias=self.out_bias, residual=hidden))
        gated = project(hidden, self.gate_up, Fusion(self.mlp_norm, self.eps, self.gate_up_bias, gated=True))
        return project(gated, self.down, Fusion(bias=self.down_bias, residual=hidden))


class Decoder(nn.Module):
    """Built with empty weights, on torch's current default device."""

    def __init__(
        self, config: ModelConfig, context_length: int, dtype: torch.dtype, make: MakeMatrix, kernels: Kernels
    ) -> None:
        super().__init__()
        self.config = config
        self.dtype = dtype
        self.kernels = kernels
        self.activation_dtype = kernels.activation_dtype or dtype
        self.embedding = make("embedding", config.vocab_size, config.width)
        self.rotations = weight(context_length, config.head_dim, dtype=torch.float32)
        self.blocks = nn.ModuleList(Block(config, dtype, make, kernels) for _ in range(config.layers))
        self.norm = weight(config.width, dtype=dtype)
        self.head = None if config.tied_head else make("head", config.vocab_size, config.width)

    def empty_cache(self, slots: int = 1) -> list[LayerCache]:
        shape = (slots, self.config.kv_heads, len(self.rotations), self.config.head_dim)
        return [LayerCache(self.norm.new_zeros(shape), self.norm.new_zeros(shape)) for _ in self.blocks]

    def embed(self, tokens: Tensor) -> Tensor:
        """int32 `[sequences, tokens]` to `[sequences * tokens, width]`."""
        return self.embedding.dense(tokens.flatten()).to(self.activation_dtype)

    def forward(self, tokens: Tensor, placement: Placement, cache: Sequence[LayerCache]) -> Tensor:
        """The last block's output, `[sequences * tokens, width]`."""
        hidden = self.embed(tokens)
        for block, layer_cache in zip(self.blocks, cache, strict=True):
            hidden = block(hidden, self.rotations, placement, layer_cache)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """`[tokens, width]` to float32 `[tokens, vocab_size]`."""
        fusion = Fusion(self.norm, self.config.norm_eps, float32_output=True)
        return self.kernels.project(hidden, self.embedding if self.head is None else self.head, fusion)


_BLOCK_MATRICES = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}


def checkpoint_names(decoder: Decoder) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each matrix, norm and bias, with the checkpoint tensors that are stacked to make it."""
    yield "embedding", ("model.embed_tokens.weight",)
    for index, block in enumerate(decoder.blocks):
        ours, theirs = f"blocks.{index}", f"model.layers.{index}"
        yield f"{ours}.attention_norm", (f"{theirs}.input_layernorm.weight",)
        yield f"{ours}.mlp_norm", (f"{theirs}.post_attention_layernorm.weight",)
        for name, parts in _BLOCK_MATRICES.items():
            yield f"{ours}.{name}", tuple(f"{theirs}.{part}.weight" for part in parts)
            if getattr(block, f"{name}_bias") is not None:
                yield f"{ours}.{name}_bias", tuple(f"{theirs}.{part}.bias" for part in parts)
    yield "norm", ("model.norm.weight",)
    if decoder.head is not None:
        yield "head", ("lm_head.weight",)
