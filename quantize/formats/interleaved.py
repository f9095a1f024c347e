"""The CPU's layout of 4-bit codes, in which a vector of words runs across rows."""

import torch.nn.functional as F
from torch import Tensor

from torchchat.models.matrix import weight
from torchchat.quantize.formats import IntegerMatrix
from torchchat.quantize.packing import Packing

LANES = 16  # rows in a tile
_ROW_MULTIPLE = 4 * LANES  # kernels read four bands of tiles at once
SIGN_BIT = -0x8000


class InterleavedMatrix(IntegerMatrix):
    """Words, scales and zeros are each `[tiles, its usual width, LANES]`, with rows of padding at the end.

    A word's top field holds its code with no offset, which makes a signed word linear in its codes.
    """

    def __init__(self, rows: int, columns: int, packing: Packing, group_size: int, symmetric: bool) -> None:
        super().__init__(rows, columns, packing, group_size, symmetric)
        self._padding = -rows % _ROW_MULTIPLE
        for name, plain in list(self.named_parameters()):
            setattr(
                self, name, weight((rows + self._padding) // LANES, plain.shape[1], LANES, dtype=plain.dtype)
            )

    def arrange(self, stacked: Tensor) -> Tensor:
        if not stacked.is_floating_point():
            stacked = stacked ^ SIGN_BIT
        return F.pad(stacked, (0, 0, 0, self._padding)).view(-1, LANES, stacked.shape[1]).mT.contiguous()

    def _select(self, stored: Tensor, rows: Tensor | slice) -> Tensor:
        if isinstance(rows, slice):
            selected = stored.mT.flatten(0, 1)[: self.rows][rows]
        else:
            selected = stored[rows // LANES, :, rows % LANES]
        return selected if selected.is_floating_point() else selected ^ SIGN_BIT
