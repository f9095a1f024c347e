"""Chooses codes, scales and zeros by rounding to the nearest step."""

from typing import NamedTuple

import torch
from torch import Tensor


class Quantized(NamedTuple):
    """A weight is `(code - zero) * scale`."""

    codes: Tensor  # int8 [rows, groups, group_size], signed
    scales: Tensor  # float16 [rows, groups, 1]
    zeros: Tensor | None  # like scales; None when symmetric


def round_to_nearest(groups: Tensor, bits: int, symmetric: bool) -> Quantized:
    """Quantize float32 `[rows, groups, group_size]`."""
    highest = (1 << bits - 1) - 1
    lowest = -highest - 1
    low, high = groups.aminmax(dim=-1, keepdim=True)
    low, high = low.clamp(max=0), high.clamp(min=0)  # keeps the zero within the codes' range
    if symmetric:
        scales = _round_up_to_half(torch.maximum(high / highest, low / lowest))
        zeros = None
        steps = groups / scales
    else:
        scales = _round_up_to_half((high - low) / (highest - lowest))
        zeros = (lowest - low / scales).half()
        steps = groups / scales + zeros
    return Quantized(steps.round_().clamp_(lowest, highest).to(torch.int8), scales, zeros)


def _round_up_to_half(scales: Tensor) -> Tensor:
    """A scale that was rounded down would clip the largest weight, and one of zero would divide by it."""
    half = scales.abs().half()
    return (half.view(torch.int16) + ((half < scales) | (half == 0))).view(torch.float16)
