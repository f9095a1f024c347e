"""How signed integer codes lie in machine words."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Packing:
    """A block of columns is cut into as many planes as a word has fields; plane p fills field p.

    One shift and mask of a vector of words therefore gives a run of neighbouring columns. A field holds its
    code plus half the range, so that it needs no sign extension.
    """

    bits: int
    word: torch.dtype
    block: int  # columns

    @property
    def planes(self) -> int:
        return self.word.itemsize * 8 // self.bits

    def pack(self, codes: Tensor) -> Tensor:
        """int8 `[rows, columns]` to words `[rows, columns / planes]`."""
        if self.planes == 1:
            return codes.to(self.word)
        fields = codes.unflatten(1, (-1, self.planes, self.block // self.planes)).to(self.word)
        fields = (fields + (1 << self.bits - 1)) << self._shifts(codes.device)
        return torch.sum(fields, 2, dtype=self.word).flatten(1)

    def unpack(self, words: Tensor) -> Tensor:
        if self.planes == 1:
            return words
        blocks = words.unflatten(1, (-1, 1, self.block // self.planes))
        fields = (blocks >> self._shifts(words.device)) & (1 << self.bits) - 1
        return torch.flatten(fields - (1 << self.bits - 1), 1)

    def _shifts(self, device: torch.device) -> Tensor:
        return torch.arange(self.planes, dtype=self.word, device=device)[:, None] * self.bits
