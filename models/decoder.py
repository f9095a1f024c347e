"""The one decoder. Decode, prefill and scoring are this forward pass at different shapes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from torchchat.models.attention import reference
from torchchat.models.attention.cache import LayerCache, Placement
from torchchat.models.attention.rule import Attend, AttendNormed, AttentionRule, HeadNorms, soft_cap
from torchchat.models.config import ModelConfig
from torchchat.models.matrix import (
    AddNormed,
    Fusion,
    Matrix,
    Project,
    add_normed_reference,
    project_reference,
    weight,
)
from torchchat.models.rope import layer_ropes

MakeMatrix = Callable[[str, int, int], Matrix]  # from its name (head, blocks.3.qkv), rows and columns


@dataclass(frozen=True)
class Kernels:
    project: Project
    attend: Attend
    activation_dtype: torch.dtype | None = None  # None: the model's own
    attend_normed: AttendNormed | None = None  # None: the heads are normed first, for `attend`
    add_normed: AddNormed = add_normed_reference


REFERENCE_KERNELS = Kernels(project_reference, reference.attend)


class Block(nn.Module):
    def __init__(self, config: ModelConfig, dtype: torch.dtype, make: MakeMatrix, kernels: Kernels) -> None:
        super().__init__()
        self.config = config
        self.kernels = kernels
        width, mlp_width = config.width, config.mlp_width
        qkv_rows = (config.heads + 2 * config.kv_heads) * config.head_dim

        def vector(rows: int, present: bool) -> nn.Parameter | None:
            return weight(rows, dtype=dtype) if present else None

        self.attention_norm = weight(width, dtype=dtype)
        self.qkv = make("qkv", qkv_rows, width)
        self.qkv_bias = vector(qkv_rows, config.qkv_bias)
        self.out = make("out", width, config.heads * config.head_dim)
        self.out_bias = vector(width, config.attention_output_bias)
        self.mlp_norm = weight(width, dtype=dtype)
        self.gate_up = make("gate_up", 2 * mlp_width, width)
        self.gate_up_bias = vector(2 * mlp_width, config.mlp_bias)
        self.down = make("down", width, mlp_width)
        self.down_bias = vector(width, config.mlp_bias)
        self.query_norm = vector(config.head_dim, config.qk_norm)
        self.key_norm = vector(config.head_dim, config.qk_norm)
        self.out_norm = vector(width, config.output_norms)
        self.down_norm = vector(width, config.output_norms)
        varies = config.sliding_layers or len(layer_ropes(config)[0]) > 1
        self.variant = weight(2, dtype=torch.int32) if varies else None

    def forward(self, hidden: Tensor, rotations: Tensor, placement: Placement, cache: LayerCache) -> Tensor:
        """`[sequences * tokens, width]` to the same."""
        config, project = self.config, self.kernels.project
        qkv = project(hidden, self.qkv, Fusion(self.attention_norm, config.norm_eps, self.qkv_bias))
        scale = config.attention_scale or config.head_dim**-0.5
        rule = AttentionRule(rotations, scale, config.attention_softcap, self.variant)
        attended = self._attend(qkv, rule, placement, cache)
        hidden = self._add(
            hidden, attended, self.out, Fusion(bias=self.out_bias, upcoming=self.gate_up), self.out_norm
        )
        gate = Fusion(
            self.mlp_norm, config.norm_eps, self.gate_up_bias, gated=config.activation, upcoming=self.down
        )
        gated = project(hidden, self.gate_up, gate)
        return self._add(hidden, gated, self.down, Fusion(bias=self.down_bias), self.down_norm)

    def _attend(self, qkv: Tensor, rule: AttentionRule, placement: Placement, cache: LayerCache) -> Tensor:
        if self.query_norm is not None and self.key_norm is not None:
            norms = HeadNorms(self.query_norm, self.key_norm, self.config.norm_eps)
            if self.kernels.attend_normed:
                return self.kernels.attend_normed(qkv, rule, placement, cache, norms)
            qkv = norms.apply(qkv, self.config.kv_heads)
        return self.kernels.attend(qkv, rule, placement, cache)

    def _add(self, hidden: Tensor, x: Tensor, matrix: Matrix, fusion: Fusion, norm: Tensor | None) -> Tensor:
        """Add a product to the residual stream, in the product's own kernel unless a norm comes between."""
        scale = self.config.residual_scale
        if norm is None:
            return self.kernels.project(x, matrix, replace(fusion, scale=scale, residual=hidden))
        return self.kernels.add_normed(
            hidden, self.kernels.project(x, matrix, fusion), norm, self.config.norm_eps, scale
        )


def _within(module: str, make: MakeMatrix) -> MakeMatrix:
    return lambda name, rows, columns: make(f"{module}.{name}", rows, columns)


class Decoder(nn.Module):
    """Built with empty weights, on torch's current default device."""

    def __init__(
        self, config: ModelConfig, context_length: int, dtype: torch.dtype, make: MakeMatrix, kernels: Kernels
    ) -> None:
        super().__init__()
        self.config = config
        self.context_length = context_length
        self.dtype = dtype
        self.kernels = kernels
        self.activation_dtype = kernels.activation_dtype or dtype
        self.embedding = make("embedding", config.vocab_size, config.width)
        self.rotations = weight(
            len(layer_ropes(config)[0]), context_length, config.head_dim, dtype=torch.float32
        )
        self.blocks = nn.ModuleList(
            Block(config, dtype, _within(f"blocks.{layer}", make), kernels) for layer in range(config.layers)
        )
        self.norm = weight(config.width, dtype=dtype)
        self.head = None if config.tied_head else make("head", config.vocab_size, config.width)

    def empty_cache(self, slots: int = 1) -> list[LayerCache]:
        shape = (slots, self.config.kv_heads, self.context_length, self.config.head_dim)
        return [LayerCache(self.norm.new_zeros(shape), self.norm.new_zeros(shape)) for _ in self.blocks]

    def embed(self, tokens: Tensor) -> Tensor:
        """int32 `[sequences, tokens]` to `[sequences * tokens, width]`."""
        rows = self.embedding.dense(tokens.flatten()).to(self.activation_dtype)
        return rows if self.config.embedding_scale == 1 else rows * self.config.embedding_scale

    def forward(self, tokens: Tensor, placement: Placement, cache: Sequence[LayerCache]) -> Tensor:
        """The last block's output, `[sequences * tokens, width]`."""
        hidden = self.embed(tokens)
        for block, layer_cache in zip(self.blocks, cache, strict=True):
            hidden = block(hidden, self.rotations, placement, layer_cache)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """`[tokens, width]` to float32 `[tokens, vocab_size]`."""
        fusion = Fusion(self.norm, self.config.norm_eps, scale=self.config.logit_scale, float32_output=True)
        logits = self.kernels.project(hidden, self.embedding if self.head is None else self.head, fusion)
        return soft_cap(logits, self.config.logit_softcap)
