"""A tensor in a file: known from a header, and read some rows at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

Rows = slice | Tensor
ALL_ROWS = slice(None)
FLOAT_KINDS = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


class Codes(NamedTuple):
    """A weight is `(code - zero) * scale`."""

    codes: Tensor  # int8 [rows, columns], from -8 to 7
    scales: Tensor  # float16 [rows, groups]
    zeros: Tensor  # like scales


@dataclass(frozen=True)
class Int4:
    group_size: int
    read: Callable[[Rows], Codes]


@dataclass(frozen=True)
class Stored:
    file: Path
    shape: tuple[int, ...]
    kind: str  # as the file's format calls it: BF16, Q4_0, GPTQ
    read: Callable[[Rows], Tensor]  # The values. They may map the file: never write to them.
    quantized: bool = False
    int4: Int4 | None = None  # the same values, where our int4 format holds them exactly

    def select(self, rows: Rows) -> "Stored":
        """The tensor that those rows make, in that order."""
        order = torch.arange(self.shape[0])[rows]
        own = self.int4
        return replace(
            self,
            shape=(len(order), *self.shape[1:]),
            read=lambda wanted: self.read(order[wanted]),
            int4=own and replace(own, read=lambda wanted: own.read(order[wanted])),
        )

    def plus(self, addend: float) -> "Stored":
        return replace(self, read=lambda rows: self.read(rows).float() + addend, int4=None)

    def rotating_halves(self, head_dim: int) -> "Stored":
        """Reorders a query or key projection that was made for a RoPE which rotates adjacent pairs."""
        if self.shape[0] % head_dim:
            return self  # The check of shapes will name it.
        return self.select(torch.arange(self.shape[0]).view(-1, head_dim // 2, 2).mT.flatten())

    def slabs(self, values: int = 1 << 22) -> list[slice]:
        """Runs of rows with about that many values each."""
        step = max(1, values // self.shape[-1])
        return [slice(first, first + step) for first in range(0, self.shape[0], step)]
