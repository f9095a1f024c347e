"""Attention for Inductor's C++ back end. Its cost follows the position, which it reads at run time."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torchchat.models.attention.cache import LayerCache, Placement, split_heads
from torchchat.models.attention.reference import mix_values
from torchchat.models.attention.rule import AttentionRule, soft_cap
from torchchat.models.compiling.materialize import materialize

FEW_TOKENS = 8  # up to here, a pass waits for memory and not for arithmetic


def attend(qkv: Tensor, rule: AttentionRule, placement: Placement, cache: LayerCache) -> Tensor:
    """One sequence with its padding already cut off, or the rows of a step."""
    positions, slots = placement.positions.flatten(), placement.slots
    if (rows := len(slots)) > 1:  # padding repeats the first row's write, and attends to one place
        source = torch.where(positions >= 0, torch.arange(rows), 0)
        qkv, positions, slots = qkv[source], positions[source], slots[source]
    queries, keys, values = split_heads(qkv, cache)
    angles = rule.angles(positions)
    where = (slots[:, None], torch.arange(cache.keys.shape[1]), positions[:, None])
    cache.keys.index_put_(where, _rotate(keys, angles).to(cache.keys.dtype))
    cache.values.index_put_(where, values.to(cache.values.dtype))
    queries = _rotate(queries, angles)
    if rows == 1:
        return _attend_in_slot(queries, positions, slots, rule, cache)
    each_row = zip(
        materialize(queries).split(1), placement.positions.clamp(min=0), slots.split(1), strict=True
    )
    return torch.cat([_attend_in_slot(*row, rule, cache) for row in each_row])


def _attend_in_slot(
    queries: Tensor, positions: Tensor, slot: Tensor, rule: AttentionRule, cache: LayerCache
) -> Tensor:
    context_length = cache.keys.shape[2]
    few = statically_known_true(queries.shape[0] <= FEW_TOKENS)
    shortest = 1 if few else 2  # torch 2.11 must know that the fused kernel's keys have a second row
    first: Any = 0
    if rule.variant is not None:  # a sliding layer reads its window alone
        first = (positions.min() + 1 - rule.variant[1]).clamp(0, context_length - shortest).item()
        torch._check(first >= 0)
        torch._check(first <= context_length - shortest)
    length: Any = (positions.max() + 1 - first).clamp(min=shortest).item()
    torch._check(length >= shortest)
    torch._check(first + length <= context_length)

    # [1, kv_heads, length, head_dim]
    keys, values = (stored.narrow(2, first, length)[slot] for stored in cache)
    visible = rule.visible(torch.arange(length) + first, positions)
    if few or rule.softcap is not None:  # the fused kernel cannot cap scores
        return _streamed(queries * rule.scale, keys, values, visible, rule.softcap)
    return mix_values(queries, keys[0].float(), values[0].float(), visible, rule)


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _streamed(
    queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, softcap: float | None
) -> Tensor:
    """Reads the cache where it lies, widening it in registers."""
    count, heads, head_dim = queries.shape
    # With query heads outermost in every step, Inductor fuses the steps into one loop over them.
    own = torch.arange(heads) // (heads // keys.shape[1])
    keys, values = keys[0, own, None], values[0, own, None]
    queries = materialize(queries).transpose(0, 1)[:, :, None]
    scores = soft_cap((queries * keys).sum(-1), softcap)  # [heads, count, length]
    if not statically_known_true(count == 1):
        scores = scores.where(visible, -math.inf)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    # Fused into one loop, the parts' sums take in a whole value at each step.
    parts = [(weights[..., None] * part).sum(-2) for part in values.chunk(math.gcd(head_dim, 4), dim=-1)]
    attended = torch.cat(parts, dim=-1) / weights.sum(-1, keepdim=True)
    return attended.transpose(0, 1).flatten(1)
