"""Rotary position embedding, in the Hub's convention: element i pairs with i + head_dim / 2."""

import math

import torch
from torch import Tensor

from torchchat.models.config import ModelConfig


def rotation_table(config: ModelConfig, context_length: int) -> Tensor:
    """float32 `[context_length, head_dim]`: the cosines of a position's angles, then their sines."""
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
    frequencies = 1.0 / config.rope_base**exponents
    if scaling := config.rope_scaling:
        turns = frequencies * scaling.original_context_length / (2 * math.pi)
        kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
        frequencies = torch.lerp(frequencies / scaling.factor, frequencies, kept.clamp(0, 1))
    angles = torch.outer(torch.arange(context_length, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def rotate(heads: Tensor, rotations: Tensor) -> Tensor:
    """Rotate `[tokens, heads, head_dim]` by those tokens' rows of the table."""
    cos, sin = rotations[:, None].chunk(2, dim=-1)
    first, second = heads.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)
