"""How one layer attends: its rotation, its scale and how far back it sees."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchchat.models.attention.cache import LayerCache, Placement
from torchchat.models.matrix import rms_norm


class AttentionRule(NamedTuple):
    """What differs between a model's layers is a tensor, so that one compiled block serves them all."""

    rotations: Tensor  # float32 [ropes, context_length, head_dim]
    scale: float
    softcap: float | None = None
    variant: Tensor | None = None  # int32 [2]: the layer's RoPE and window. None: RoPE 0, and no window

    def angles(self, positions: Tensor) -> Tensor:
        """`[tokens]` to their rows of the layer's table."""
        return (
            self.rotations[0, positions]
            if self.variant is None
            else self.rotations[self.variant[:1], positions]
        )

    def visible(self, places: Tensor, positions: Tensor) -> Tensor:
        """bool `[tokens, places]`."""
        seen = places <= positions[:, None]
        return seen if self.variant is None else seen & (places > positions[:, None] - self.variant[1])


class HeadNorms(NamedTuple):
    """RMS norms of each query and each key, before their rotation."""

    query_gain: Tensor  # [head_dim]
    key_gain: Tensor
    eps: float

    def apply(self, qkv: Tensor, kv_heads: int) -> Tensor:
        # One expression over all heads, values included, compiles to one kernel.
        heads = qkv.unflatten(1, (-1, self.query_gain.shape[0]))
        first_value = heads.shape[1] - kv_heads
        head = torch.arange(heads.shape[1], device=qkv.device)[:, None]
        gain = torch.where(head < first_value - kv_heads, self.query_gain, self.key_gain)
        return torch.where(head >= first_value, heads, rms_norm(heads, gain, self.eps)).flatten(1)


def soft_cap(values: Tensor, limit: float | None) -> Tensor:
    return values if limit is None else torch.tanh(values / limit) * limit


# Queries, keys and values `[sequences * tokens, (heads + 2 * kv_heads) * head_dim]` to
# `[sequences * tokens, heads * head_dim]`.
Attend = Callable[[Tensor, AttentionRule, Placement, LayerCache], Tensor]
AttendNormed = Callable[[Tensor, AttentionRule, Placement, LayerCache, HeadNorms], Tensor]
