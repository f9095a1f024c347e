"""Attention for Inductor's C++ back end. Its cost follows the position, which it reads at run time."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torchchat.models.attention.cache import LayerCache, Placement, split_heads
from torchchat.models.rope import rotate


def attend(qkv: Tensor, rotations: Tensor, placement: Placement, cache: LayerCache) -> Tensor:
    """One sequence, with its padding already cut off."""
    positions, slot = placement.positions[0], placement.slots
    _, kv_heads, context_length, head_dim = cache.keys.shape
    queries, keys, values = split_heads(qkv, cache)
    angles = rotations[positions]
    where = (slot, torch.arange(kv_heads), positions[:, None])
    cache.keys.index_put_(where, rotate(keys, angles).to(cache.keys.dtype))
    cache.values.index_put_(where, values.to(cache.values.dtype))

    length = positions.max().item() + 1
    torch._check(length >= 1)
    torch._check(length <= context_length)
    keys = cache.keys.narrow(2, 0, length)[slot].float()  # [1, kv_heads, length, head_dim]
    values = cache.values.narrow(2, 0, length)[slot].float()
    queries = rotate(queries, angles)
    if statically_known_true(qkv.shape[0] == 1):
        grouped = queries.view(kv_heads, -1, 1, head_dim) * head_dim**-0.5
        weights = (grouped * keys[0, :, None]).sum(-1).softmax(-1)
        return (weights[..., None] * values[0, :, None]).sum(-2).view(1, -1)
    visible = torch.arange(length) <= positions[:, None]
    attended = F.scaled_dot_product_attention(
        queries.transpose(0, 1)[None], keys, values, attn_mask=visible, enable_gqa=True
    )
    return attended[0].transpose(0, 1).flatten(1)
