"""Attention in ExecuTorch's own operators, at a cost that follows the position and not the context length."""

import torch
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401 (it registers torch.ops.llama)
from torch import Tensor

from torchchat.models.attention.cache import LayerCache, Placement
from torchchat.models.attention.rule import AttentionRule, soft_cap


class PassAttention:
    """For one pass of consecutive tokens, whose layers share angles and masks.

    A cache is `[1, context_length, kv_heads, head_dim]`, as the operators want it.
    """

    def __init__(self, positions: Tensor, start: int, variants: dict[Tensor, list[int]]) -> None:
        self._positions = positions
        self._start = start
        self._variants = variants  # the values of each layer's `variant`, which choose its operators
        self._turns: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        self._reaches: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, qkv: Tensor, rule: AttentionRule, placement: Placement, cache: LayerCache) -> Tensor:
        _, context_length, kv_heads, head_dim = cache.keys.shape
        rope, window = (0, context_length) if rule.variant is None else self._variants[rule.variant]
        heads = qkv.view(1, qkv.shape[0], qkv.shape[1] // head_dim, head_dim)
        cos, sin, partners = self._turn(rule.rotations, rope)
        rotated = heads * cos + heads.index_select(3, partners) * sin
        queries = rotated[:, :, : -2 * kv_heads]
        torch.ops.llama.update_cache(rotated[:, :, -2 * kv_heads : -kv_heads], cache.keys, self._start)
        torch.ops.llama.update_cache(heads[:, :, -kv_heads:], cache.values, self._start)
        mixed: Tensor
        if window >= context_length and rule.softcap is None:
            mixed = torch.ops.llama.custom_sdpa(queries, *cache, self._start, None, 0.0, True, rule.scale)
        else:
            places, mask = self._reach(min(window, context_length), context_length)
            keys, values = (stored.index_select(1, places) for stored in cache)
            if rule.softcap is None:
                mixed = torch.ops.llama.custom_sdpa(queries, keys, values, 0, mask, 0.0, False, rule.scale)
            else:
                mixed = _mix_capped(queries[0], keys[0], values[0], mask, rule)
        return mixed.reshape(qkv.shape[0], queries.shape[2] * head_dim)

    def _turn(self, rotations: Tensor, rope: int) -> tuple[Tensor, Tensor, Tensor]:
        """Factors `[tokens, 1, head_dim]` and each element's partner: `rotate` would double the graph."""
        if rope not in self._turns:
            _, context_length, head_dim = rotations.shape
            rows = rotations.view(-1, 1, head_dim)[self._positions + rope * context_length]
            cos, sin = rows.chunk(2, dim=-1)
            partners = (torch.arange(head_dim) + head_dim // 2) % head_dim
            self._turns[rope] = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1), partners
        return self._turns[rope]

    def _reach(self, window: int, context_length: int) -> tuple[Tensor, Tensor]:
        """The places that any of the tokens sees, and a mask to add to the scores, `[tokens, places]`."""
        if window not in self._reaches:
            positions = self._positions
            first = (positions[:1] - (window - 1)).clamp(min=0)
            count = (positions[-1:] + 1 - first).item()
            torch._check(count >= 1)
            torch._check(count <= context_length)
            places = torch.arange(count) + first
            visible = (places <= positions[:, None]) & (places > positions[:, None] - window)
            self._reaches[window] = places, torch.where(visible, 0.0, -torch.inf)
        return self._reaches[window]


def _mix_capped(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, rule: AttentionRule) -> Tensor:
    """`[tokens, heads, head_dim]` over `[places, kv_heads, head_dim]`, to the queries' shape."""
    owners = torch.arange(queries.shape[1]) // (queries.shape[1] // keys.shape[1])
    keys, values = (each.transpose(0, 1).index_select(0, owners) for each in (keys, values))
    scores = soft_cap(torch.bmm(queries.transpose(0, 1) * rule.scale, keys.mT), rule.softcap)
    return torch.bmm((scores + mask).softmax(-1), values).transpose(0, 1)
