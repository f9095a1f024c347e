"""Attention over a cache that comes in and goes out, so that a runtime can bind both to one buffer.

An object serves one pass, and traces once what its layers share.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchchat.exporter.onnx.operators import ORT_DOMAIN, operator
from torchchat.models.attention.cache import LayerCache
from torchchat.models.attention.rule import AttentionRule
from torchchat.models.config import ModelConfig


class StandardAttention:
    """Reads the cache only up to the last position, so a token costs what its position does."""

    def __init__(self, config: ModelConfig, positions: Tensor, context_length: int) -> None:
        self.config = config
        self.positions = positions.long()[None]
        self.length = positions[-1].item() + 1
        torch._check(self.length >= 1)
        torch._check(self.length <= context_length)
        behind = self.positions.T - torch.arange(self.length)
        self.visible: dict[int | None, Tensor] = {None: behind >= 0}  # by window
        if window := config.sliding_window:
            self.visible[window] = self.visible[None] & (behind < window)
        heads = torch.arange(config.kv_heads)[:, None]
        heads, places = torch.broadcast_tensors(heads, self.positions)
        self.places = torch.stack([heads * 0, heads, places], -1)[None]  # [1, kv_heads, tokens, 3]

    def __call__(
        self, qkv: Tensor, rule: AttentionRule, cache: LayerCache, table: Sequence[Tensor], window: int | None
    ) -> Sequence[Tensor]:
        """`table` is the cosines and the sines. Gives the mixed values, and the cache's keys and values."""
        config = self.config
        heads = qkv.reshape(1, -1, config.heads + 2 * config.kv_heads, config.head_dim).transpose(1, 2)
        queries, keys, values = heads.split([config.heads, config.kv_heads, config.kv_heads], 1)
        queries, keys = (operator("RotaryEmbedding", [x, *table, self.positions], x) for x in (queries, keys))
        updated = [
            operator("ScatterND", [held, self.places, new], held)
            for held, new in zip(cache, (keys, values), strict=True)
        ]
        inputs = [queries, *(held[:, :, : self.length] for held in updated), self.visible[window]]
        mixed = operator("Attention", inputs, queries, **_scoring(rule))
        return mixed.transpose(1, 2).reshape(-1, config.heads * config.head_dim), *updated


class FusedAttention:
    """ONNX Runtime's GroupQueryAttention, which rotates, writes the cache and attends."""

    def __init__(self, config: ModelConfig, positions: Tensor, context_length: int) -> None:
        self.config = config
        self.lengths = positions[-1:], positions[-1] + 1

    @staticmethod
    def serves(config: ModelConfig, device_type: str, dtype: torch.dtype) -> bool:
        return config.head_dim % 16 == 0 and (device_type == "cpu" or dtype == torch.float16)

    def __call__(
        self, qkv: Tensor, rule: AttentionRule, cache: LayerCache, table: Sequence[Tensor], window: int | None
    ) -> Sequence[Tensor]:
        config = self.config
        mixed, *updated = torch.onnx.ops.symbolic_multi_out(
            f"{ORT_DOMAIN}::GroupQueryAttention",
            [qkv[None], None, None, *cache, *self.lengths, *table],
            {
                "num_heads": config.heads,
                "kv_num_heads": config.kv_heads,
                "do_rotary": 1,
                **_scoring(rule),
                "local_window_size": window or -1,
            },
            dtypes=[qkv.dtype] * 3,
            shapes=[(1, qkv.shape[0], config.heads * config.head_dim), *(held.shape for held in cache)],
            version=1,
        )
        return mixed.squeeze(0), *updated


def _scoring(rule: AttentionRule) -> dict[str, Any]:
    """A config may give whole numbers, which would become attributes of the wrong type."""
    return {"scale": float(rule.scale), "softcap": float(rule.softcap or 0)}
