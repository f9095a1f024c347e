"""Where the tokens of one pass stand, and the cache that they read and write."""

from typing import NamedTuple

from torch import Tensor


class Placement(NamedTuple):
    """A token writes its key and value at its position in its slot, and attends up to there."""

    positions: Tensor  # int32 [sequences, tokens]; -1 marks padding, which comes last and writes nothing
    slots: Tensor  # int32 [sequences]


class LayerCache(NamedTuple):
    keys: Tensor  # [slots, kv_heads, context_length, head_dim]
    values: Tensor


def cache_names(layers: int) -> list[str]:
    """What a file that owns its cache calls the tensors: each layer's keys, then its values."""
    return [f"cache.{layer}.{part}" for layer in range(layers) for part in LayerCache._fields]


def split_heads(qkv: Tensor, cache: LayerCache) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each `[tokens, its heads, head_dim]`."""
    _, kv_heads, _, head_dim = cache.keys.shape
    heads = qkv.unflatten(1, (-1, head_dim))
    return heads[:, : -2 * kv_heads], heads[:, -2 * kv_heads : -kv_heads], heads[:, -kv_heads:]
