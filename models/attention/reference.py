"""The plain PyTorch twin of the tuned attention kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchchat.models.attention.cache import LayerCache, Placement, split_heads
from torchchat.models.rope import rotate


def attend(qkv: Tensor, rotations: Tensor, placement: Placement, cache: LayerCache) -> Tensor:
    outputs = []
    for rows, padded, slot in zip(
        qkv.unflatten(0, placement.positions.shape), placement.positions, placement.slots, strict=True
    ):
        positions = padded[padded >= 0].long()
        queries, keys, values = split_heads(rows[: len(positions)], cache)
        angles = rotations[positions]
        slot_keys, slot_values = cache.keys[int(slot)], cache.values[int(slot)]
        slot_keys[:, positions] = rotate(keys, angles).transpose(0, 1).to(slot_keys.dtype)
        slot_values[:, positions] = values.transpose(0, 1).to(slot_values.dtype)
        length = int(padded.max()) + 1
        attended = F.scaled_dot_product_attention(
            rotate(queries, angles).transpose(0, 1)[None],
            slot_keys[None, :, :length].to(qkv.dtype),
            slot_values[None, :, :length].to(qkv.dtype),
            attn_mask=torch.arange(length, device=qkv.device) <= positions[:, None],
            enable_gqa=True,
        )
        outputs.append(F.pad(attended[0].transpose(0, 1).flatten(1), (0, 0, 0, len(rows) - len(positions))))
    return torch.cat(outputs)
