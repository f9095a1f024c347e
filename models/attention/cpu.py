"""Attention for Inductor's C++ back end. Its cost follows the position, which it reads at run time."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torchchat.models.attention.cache import LayerCache, Placement, split_heads
from torchchat.models.attention.reference import mix_values
from torchchat.models.attention.rule import AttentionRule, soft_cap
from torchchat.models.compiling.materialize import materialize
from torchchat.models.compiling.splitting import equal_parts

FEW_TOKENS = 8  # up to here, a pass waits for memory and not for arithmetic
_HEADS_TOGETHER = 4

# Rotated queries `[tokens, heads, head_dim]`, their positions and slot, to `[tokens, heads * head_dim]`.
AttendInSlot = Callable[[Tensor, Tensor, Tensor, AttentionRule, LayerCache], Tensor]


def attend_in_slot(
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


def attend(
    qkv: Tensor,
    rule: AttentionRule,
    placement: Placement,
    cache: LayerCache,
    attend_row: AttendInSlot = attend_in_slot,
) -> Tensor:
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
        return attend_in_slot(queries, positions, slots, rule, cache)
    each_row = zip(
        materialize(queries).split(1), placement.positions.clamp(min=0), slots.split(1), strict=True
    )
    return torch.cat([attend_row(*row, rule, cache) for row in each_row])


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _streamed(
    queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, softcap: float | None
) -> Tensor:
    """Reads the cache where it lies, widening it in registers."""
    count, heads, head_dim = queries.shape
    group = heads // keys.shape[1]
    # A token's query heads that share a key go together, in sums that Inductor fuses, and read it once.
    single = statically_known_true(count == 1)
    together = max(size for size in range(1, _HEADS_TOGETHER + 1) if group % size == 0) if single else 1
    # With these teams outermost in every step, the steps become one loop over them.
    own = torch.arange(heads // together) // (group // together)
    keys, values = keys[0, own, None], values[0, own, None]
    members = materialize(queries).transpose(0, 1)[:, :, None].unflatten(0, (-1, together)).unbind(1)
    scores = [soft_cap((member * keys).sum(-1), softcap) for member in members]  # [teams, count, length]
    if not single:
        scores = [each.where(visible, -math.inf) for each in scores]
    weights = [(each - each.amax(-1, keepdim=True)).exp() for each in scores]
    # Fused into one loop, the parts' sums take in a whole value at each step.
    parts = values.chunk(equal_parts(head_dim, 4), dim=-1)
    attended = [
        torch.cat([(each[..., None] * part).sum(-2) for part in parts], dim=-1) / each.sum(-1, keepdim=True)
        for each in weights
    ]
    return torch.stack(attended, dim=1).flatten(0, 1).transpose(0, 1).flatten(1)
