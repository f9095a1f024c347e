"""The values that a group's codes can stand for, and rounding to the nearest of them."""

from typing import NamedTuple

import torch
from torch import Tensor


class Quantized(NamedTuple):
    """A weight is `(code - zero) * scale`."""

    codes: Tensor  # int8 [rows, groups, group_size], signed
    scales: Tensor  # float16 [rows, groups, 1]
    zeros: Tensor | None  # like scales; None when symmetric

    @property
    def grid(self) -> "Grid":
        return Grid(self.scales, self.zeros)

    def values(self) -> Tensor:
        """float32 `[rows, groups * group_size]`."""
        steps = self.codes.float() if self.zeros is None else self.codes.float() - self.zeros
        return torch.flatten(steps * self.scales, 1)


class Grid(NamedTuple):
    """The scales and zeros of a `Quantized`, before its codes are chosen."""

    scales: Tensor
    zeros: Tensor | None

    def steps(self, groups: Tensor) -> Tensor:
        """The codes of float32 `[rows, groups, group_size]`, if codes could have any value."""
        steps = groups / self.scales.float()
        return steps if self.zeros is None else steps.add_(self.zeros.float())

    def nearest(self, groups: Tensor, bits: int) -> Quantized:
        return Quantized(self.steps(groups).round_().clamp_(*code_range(bits)).to(torch.int8), *self)


def stack_rows(parts: list[Quantized]) -> Quantized:
    if len(parts) == 1:
        return parts[0]
    codes, scales, zeros = zip(*parts, strict=True)
    return Quantized(torch.cat(codes), torch.cat(scales), None if zeros[0] is None else torch.cat(zeros))


def code_range(bits: int) -> tuple[int, int]:
    return -(1 << bits - 1), (1 << bits - 1) - 1


def spanning_grid(groups: Tensor, bits: int, symmetric: bool) -> Grid:
    """The finest grid that reaches each group's extremes."""
    lowest, highest = code_range(bits)
    # Taking in 0 keeps the zero within the codes' range.
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    if symmetric:
        return Grid(_round_up_to_half(torch.maximum(high / highest, low / lowest)), None)
    scales = _round_up_to_half((high - low) / (highest - lowest))
    return Grid(scales, (lowest - low / scales).half())


def _round_up_to_half(scales: Tensor) -> Tensor:
    """A scale that was rounded down would clip the largest weight, and one of zero would divide by it."""
    half = scales.abs().half()
    return (half.view(torch.int16) + ((half < scales) | (half == 0))).view(torch.float16)
