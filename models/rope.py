"""Rotary position embedding, in the Hub's convention: element i pairs with i + head_dim / 2."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchchat.models.config import (
    LinearRopeScaling,
    Llama3RopeScaling,
    LongRopeScaling,
    ModelConfig,
    RopeScaling,
    YarnRopeScaling,
)


class Rope(NamedTuple):
    base: float
    scaling: RopeScaling | None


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
    tables = []
    for rope in layer_ropes(config)[0]:
        frequencies, gain = _frequencies_and_gain(rope, config.head_dim, context_length)
        angles = torch.outer(positions, frequencies)
        tables.append(torch.cat([angles.cos(), angles.sin()], dim=-1) * gain)
    return torch.stack(tables)


def _frequencies_and_gain(rope: Rope | None, head_dim: int, context_length: int) -> tuple[Tensor, float]:
    if rope is None:
        return torch.zeros(head_dim // 2), 1.0
    plain: Tensor = 1.0 / rope.base ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
    match scaling := rope.scaling:
        case None:
            return plain, 1.0
        case LinearRopeScaling():
            return plain / scaling.factor, 1.0
        case Llama3RopeScaling():
            turns = plain * scaling.original_context_length / (2 * math.pi)
            kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
            return torch.lerp(plain / scaling.factor, plain, kept.clamp(0, 1)), 1.0
        case YarnRopeScaling():
            slowed = _yarn_ramp(scaling, rope.base, head_dim)
            return torch.lerp(plain, plain / scaling.factor, slowed), scaling.attention_factor
        case LongRopeScaling():
            # One choice for the whole context: cached keys cannot be rotated again when a text grows.
            long = context_length > scaling.original_context_length
            factors = torch.tensor(scaling.long_factors if long else scaling.short_factors)
            return plain / factors, scaling.attention_factor


def _yarn_ramp(scaling: YarnRopeScaling, base: float, head_dim: int) -> Tensor:
    """How much of the slowing each pair takes, from 0 to 1."""
    first, last = (
        head_dim / 2 * math.log(scaling.original_context_length / (2 * math.pi * turns), base)
        for turns in (scaling.beta_fast, scaling.beta_slow)
    )
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = float(max(first, 0)), float(min(last, head_dim - 1))
    return ((torch.arange(head_dim // 2) - first) / (last - first or 0.001)).clamp(0, 1)


def rotate(heads: Tensor, rotations: Tensor) -> Tensor:
    """Rotate `[tokens, heads, head_dim]` by those tokens' rows of the table."""
    cos, sin = rotations[:, None].chunk(2, dim=-1)
    first, second = heads.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)
