"""The stored formats of a matrix."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torchchat.models.alignment import round_up
from torchchat.models.matrix import Matrix, weight
from torchchat.quantize.methods.rounding import Quantized, spanning_grid, stack_rows
from torchchat.quantize.methods.search import search_grid
from torchchat.quantize.packing import Packing
from torchchat.quantize.scheme import Method

# Values quantized at once: a CPU wants them in its cache, a GPU wants few launches.
_BLOCK_VALUES = {"cpu": 1 << 18, "cuda": 1 << 25}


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
    method: Method = "nearest"

    def __init__(self, rows: int, columns: int, packing: Packing, group_size: int, symmetric: bool) -> None:
        super().__init__(rows, columns)
        self.packing = packing
        whole_row = group_size == 0 or group_size >= columns
        self.padded_columns = round_up(columns, math.lcm(packing.block, 1 if whole_row else group_size))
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

    def quantize(self, values: Tensor, importance: Tensor | None = None) -> Quantized:
        """`[any rows, columns]`, on grids that are searched if each column's `importance` is given."""
        bits, symmetric = self.packing.bits, self.zeros is None
        parts = []
        for block in values.split(block_rows(values)):
            groups = self._grouped(block)
            if importance is None:
                grid = spanning_grid(groups, bits, symmetric)
            else:
                grid = search_grid(groups, self._grouped(importance), bits, symmetric)
            parts.append(grid.nearest(groups, bits))
        return stack_rows(parts)

    def _grouped(self, values: Tensor) -> Tensor:
        padded = F.pad(values.float(), (0, self.padded_columns - self.columns))
        return torch.unflatten(padded, -1, (self.groups, -1))

    def encode(self, values: Tensor) -> dict[str, Tensor]:
        return self.store(self.quantize(values))

    def store(self, quantized: Quantized) -> dict[str, Tensor]:
        """Like `encode`, for values that are chosen already."""
        codes, scales, zeros = quantized
        stored = {"words": self.packing.pack(codes.flatten(1)), "scales": scales[..., 0]}
        return stored if zeros is None else stored | {"zeros": zeros[..., 0]}


def block_rows(values: Tensor) -> int:
    return max(1, _BLOCK_VALUES[values.device.type] // values.shape[1])
