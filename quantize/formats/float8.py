"""A matrix of 8-bit floats (e4m3), with a scale for each row."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torchchat.models.matrix import Matrix, weight
from torchchat.quantize.kernels.packings import packing_for

LARGEST = torch.finfo(torch.float8_e4m3fn).max
SMALLEST_SCALE = 1e-30  # a row of zeros must not divide by zero
MOST_TOKENS_UNROUNDED = 32  # a decode step waits for memory, so rounding its activations would gain nothing


class Float8Matrix(Matrix):
    """Its bytes lie in words as 8-bit integer codes do, so that the same kernels read both."""

    packing = packing_for("cuda", 8, 0)

    def __init__(self, rows: int, columns: int) -> None:
        super().__init__(rows, columns)
        self.padded_columns = columns + -columns % self.packing.block
        self.words = weight(rows, self.padded_columns // self.packing.planes, dtype=self.packing.word)
        self.scales = weight(rows, 1, dtype=torch.float32)

    def dense(self, rows: Tensor | slice = slice(None)) -> Tensor:
        fields = (self.packing.unpack(self.words[rows]) + 128).to(torch.uint8)
        return fields.view(torch.float8_e4m3fn).float()[:, : self.columns] * self.scales[rows]

    def encode(self, values: Tensor) -> dict[str, Tensor]:
        rounded, scales = _round_rows(F.pad(values, (0, self.padded_columns - self.columns)))
        codes = rounded.view(torch.uint8).to(self.packing.word) - 128
        return {"words": self.packing.pack(codes), "scales": scales}

    def rounds(self, x: Tensor) -> bool:
        """Whether these activations become e4m3 too, with a scale for each token."""
        return not statically_known_true(x.shape[0] <= MOST_TOKENS_UNROUNDED)

    def operand(self, x: Tensor) -> Tensor:
        if not self.rounds(x):
            return x
        rounded, scales = _round_rows(x)
        return (rounded.float() * scales).to(x.dtype)


def _round_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    """e4m3 values, and the float32 `[rows, 1]` that they are multiples of."""
    scales = (values.abs().amax(-1, keepdim=True).float() / LARGEST).clamp(min=SMALLEST_SCALE)
    return (values / scales).to(torch.float8_e4m3fn), scales
