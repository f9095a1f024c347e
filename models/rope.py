"""Rotary position embedding, in the Hub's convention: element i pairs with i + head_dim / 2."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchchat.models.config import Llama3RopeScaling, ModelConfig


class Rope(NamedTuple):
    base: float
    scaling: Llama3RopeScaling | None


def layer_ropes(config: ModelConfig) -> tuple[list[Rope | None], list[int]]:
    """The distinct RoPEs of a model, where None does not rotate, and each layer's index among them."""
    ropes: list[Rope | None] = [Rope(config.rope_base, config.rope_scaling)] * config.layers
    for layer in config.sliding_layers if config.sliding_rope_base else ():
        ropes[layer] = Rope(config.sliding_rope_base or config.rope_base, None)
    for layer in config.unrotated_layers:
        ropes[layer] = None
    distinct = list(dict.fromkeys(ropes))
    return distinct, [distinct.index(rope) for rope in ropes]


def rotation_tables(config: ModelConfig, context_length: int) -> Tensor:
    """float32 `[ropes, context_length, head_dim]`: the cosines of a position's angles, then their sines."""
    positions = torch.arange(context_length, dtype=torch.float32)
    angles = torch.stack(
        [torch.outer(positions, _frequencies(rope, config.head_dim)) for rope in layer_ropes(config)[0]]
    )
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def _frequencies(rope: Rope | None, head_dim: int) -> Tensor:
    if rope is None:
        return torch.zeros(head_dim // 2)
    frequencies: Tensor = 1.0 / rope.base ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
    if scaling := rope.scaling:
        turns = frequencies * scaling.original_context_length / (2 * math.pi)
        kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
        frequencies = torch.lerp(frequencies / scaling.factor, frequencies, kept.clamp(0, 1))
    return frequencies


def rotate(heads: Tensor, rotations: Tensor) -> Tensor:
    """Rotate `[tokens, heads, head_dim]` by those tokens' rows of the table."""
    cos, sin = rotations[:, None].chunk(2, dim=-1)
    first, second = heads.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)
