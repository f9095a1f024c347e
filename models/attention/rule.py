"""How one layer attends: its rotation, its scale and how far back it sees."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchchat.models.attention.cache import LayerCache, Placement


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


def soft_cap(values: Tensor, limit: float | None) -> Tensor:
    return values if limit is None else torch.tanh(values / limit) * limit


# Queries, keys and values `[sequences * tokens, (heads + 2 * kv_heads) * head_dim]` to
# `[sequences * tokens, heads * head_dim]`.
Attend = Callable[[Tensor, AttentionRule, Placement, LayerCache], Tensor]
