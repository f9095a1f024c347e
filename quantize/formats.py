"""The stored formats of a matrix."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torchchat.models.matrix import Matrix, weight
from torchchat.quantize.packing import Packing
from torchchat.quantize.rounding import Quantized, round_to_nearest


class FloatMatrix(Matrix):
    def __init__(self, rows: int, columns: int, dtype: torch.dtype) -> None:
        super().__init__(rows, columns)
        self.values = weight(rows, columns, dtype=dtype)

    def dense(self, rows: Tensor | slice = slice(None)) -> Tensor:
        return self.values[rows]

    def encode(self, values: Tensor) -> dict[str, Tensor]:
        return {"values": values.to(self.values.dtype)}


class IntegerMatrix(Matrix):
    """Signed codes of 8 or 4 bits, with a float16 scale and, unless symmetric, zero for each group.

    Rows are padded to whole groups and whole packing blocks.
    """

    int8_activations = False

    def __init__(self, rows: int, columns: int, packing: Packing, group_size: int, symmetric: bool) -> None:
        super().__init__(rows, columns)
        self.packing = packing
        whole_row = group_size == 0 or group_size >= columns
        self.padded_columns = _round_up(columns, math.lcm(packing.block, 1 if whole_row else group_size))
        self.group_size = self.padded_columns if whole_row else group_size
        self.groups = self.padded_columns // self.group_size
        self.words = weight(rows, self.padded_columns // packing.planes, dtype=packing.word)
        self.scales = weight(rows, self.groups, dtype=torch.float16)
        self.zeros = None if symmetric else weight(rows, self.groups, dtype=torch.float16)

    def dense(self, rows: Tensor | slice = slice(None)) -> Tensor:
        codes = self.packing.unpack(self._select(self.words, rows))
        steps: Tensor = codes.unflatten(1, (self.groups, self.group_size)).float()
        if self.zeros is not None:
            steps = steps - self._select(self.zeros, rows)[..., None]
        return torch.flatten(steps * self._select(self.scales, rows)[..., None], 1)[:, : self.columns]

    def operand(self, x: Tensor) -> Tensor:
        if not self.int8_activations:
            return x
        step = (x.abs().amax(-1, keepdim=True).float() / 127).clamp(min=1e-30)
        return ((x / step).round() * step).to(x.dtype)

    def _select(self, stored: Tensor, rows: Tensor | slice) -> Tensor:
        return stored[rows]

    def encode(self, values: Tensor) -> dict[str, Tensor]:
        groups = F.pad(values.float(), (0, self.padded_columns - self.columns)).unflatten(
            1, (self.groups, -1)
        )
        return self.store(round_to_nearest(groups, self.packing.bits, symmetric=self.zeros is None))

    def store(self, quantized: Quantized) -> dict[str, Tensor]:
        """Like `encode`, for values that are chosen already."""
        codes, scales, zeros = quantized
        stored = {"words": self.packing.pack(codes.flatten(1)), "scales": scales[..., 0]}
        return stored if zeros is None else stored | {"zeros": zeros[..., 0]}


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
