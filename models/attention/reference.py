"""The plain PyTorch twin of the tuned attention kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchchat.models.attention.cache import LayerCache, Placement, split_heads
from torchchat.models.attention.rule import AttentionRule, soft_cap
from torchchat.models.rope import rotate


def attend(qkv: Tensor, rule: AttentionRule, placement: Placement, cache: LayerCache) -> Tensor:
    outputs: list[Tensor] = []
    for rows, padded, slot in zip(
        qkv.unflatten(0, placement.positions.shape), placement.positions, placement.slots, strict=True
    ):
        positions = padded[padded >= 0].long()
        if not len(positions):
            outputs.append(torch.zeros_like(outputs[0]))
            continue
        queries, keys, values = split_heads(rows[: len(positions)], cache)
        angles = rule.angles(positions)
        slot_keys, slot_values = cache.keys[int(slot)], cache.values[int(slot)]
        slot_keys[:, positions] = rotate(keys, angles).transpose(0, 1).to(slot_keys.dtype)
        slot_values[:, positions] = values.transpose(0, 1).to(slot_values.dtype)
        length = int(padded.max()) + 1
        attended = mix_values(
            rotate(queries, angles),
            slot_keys[:, :length].to(qkv.dtype),
            slot_values[:, :length].to(qkv.dtype),
            rule.visible(torch.arange(length, device=qkv.device), positions),
            rule,
        )
        outputs.append(F.pad(attended, (0, 0, 0, len(rows) - len(positions))))
    return torch.cat(outputs)


def mix_values(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, rule: AttentionRule) -> Tensor:
    """`[tokens, heads, head_dim]` over `[kv_heads, places, head_dim]` to `[tokens, heads * head_dim]`."""
    queries = queries.transpose(0, 1)
    if rule.softcap is None:
        mixed = F.scaled_dot_product_attention(
            queries[None], keys[None], values[None], attn_mask=visible, scale=rule.scale, enable_gqa=True
        )[0]
    else:
        scores = queries.unflatten(0, (keys.shape[0], -1)) @ keys[:, None].mT * rule.scale
        weights = torch.where(visible, soft_cap(scores.float(), rule.softcap), -torch.inf).softmax(-1)
        mixed = (weights.to(values.dtype) @ values[:, None]).flatten(0, 1)
    return mixed.transpose(0, 1).flatten(1)
