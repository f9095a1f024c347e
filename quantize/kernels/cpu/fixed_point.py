"""Rows as 16-bit integers, whose products cost half of what float32's do.

Each row is scaled by a norm that bounds its sums, so none can overflow.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from torchchat.models.compiling.materialize import materialize

# No element of a row exceeds its Euclidean length, and no dot product the product of two lengths.
LENGTH = 32767
LARGEST_BYTE = 127
_SMALLEST_STEP = 1e-30  # for a row of zeros
_CACHE_LINE = 64  # bytes

Store = Callable[[Tensor], Tensor]


def step_for(norm: Tensor, limit: int = LENGTH) -> Tensor:
    """The unit in which `norm` measures `limit`."""
    return (norm / limit).clamp(min=_SMALLEST_STEP)


def length(rows: Tensor) -> Tensor:
    return rows.float().square().sum(-1, keepdim=True).sqrt()


def spaced(rows: Tensor) -> Tensor:
    """As `materialize`, with a cache line after each row. Rows 4 KiB apart would evict one another."""
    gap = rows.new_zeros(*rows.shape[:-1], _CACHE_LINE // rows.dtype.itemsize)
    return materialize(torch.cat([rows, gap], dim=-1))[..., : rows.shape[-1]]


def to_int16(rows: Tensor, step: Tensor, store: Store = materialize) -> Tensor:
    return store((rows * materialize(1 / step)).round().to(torch.int16))


def to_int16_pairs(rows: Tensor, step: Tensor, store: Store = materialize) -> Tensor:
    """As `to_int16`, with the halves of each row shuffled together.

    Inductor has vector code for 16-bit floats only in a loop with no int16, so this one writes int32.
    """
    inverse = materialize(1 / step)
    low, high = ((half * inverse).round().int() for half in rows.chunk(2, dim=-1))
    return store(low & 0xFFFF | high << 16).view(torch.int16)


def dot(first: Tensor, second: Tensor) -> Tensor:
    """The compiler knows this loop as a multiply-and-add of 16-bit pairs."""
    return (first.int() * second.int()).sum(-1, dtype=torch.int32)


def pad_to(x: Tensor, rows: int, columns: int) -> Tensor:
    return F.pad(x, (0, columns - x.shape[1], 0, rows - x.shape[0]))
