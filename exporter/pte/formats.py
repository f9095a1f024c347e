"""The schemes that XNNPACK multiplies by, and the layout in which it reads them."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from torchchat.models.errors import TorchchatError
from torchchat.models.matrix import Matrix, weight
from torchchat.quantize.formats import IntegerMatrix
from torchchat.quantize.methods.rounding import Quantized
from torchchat.quantize.packing import Packing
from torchchat.quantize.plan import Plan
from torchchat.quantize.scheme import Scheme

_BLOCK_MULTIPLE = 32  # columns
_PACKINGS = {8: Packing(8, torch.int8, 1), 4: Packing(4, torch.uint8, 2)}
_SERVED = (
    "Use --quantize mobile, linear:a8w4dq in groups of a multiple of 32, or linear:a8w8 or linear:int8 with "
    "a scale for each row."
)


def require_product(scheme: Scheme | None, subject: str = "") -> None:
    if scheme is None:
        return
    if scheme.floating or not scheme.symmetric:
        raise TorchchatError(f"A .pte cannot hold {subject or scheme.linear_key}. {_SERVED}")
    size = scheme.group_size
    if size and not (scheme.bits == 4 and scheme.int8_activations and size % _BLOCK_MULTIPLE == 0):
        raise TorchchatError(
            f"A .pte cannot hold {subject or scheme.linear_key} in groups of {size}. {_SERVED}"
        )


class XnnpackMatrix(IntegerMatrix):
    """Its values are chosen as its twin's are. Only their layout differs.

    A block divides both a group and the width, and repeats its group's scale: groups of 256 on a width of
    576 become blocks of 64, with no columns of padding to store and multiply.
    """

    def __init__(self, twin: IntegerMatrix, multiplied: bool) -> None:
        super().__init__(twin.rows, twin.columns, twin.packing, twin.group_size, symmetric=True)
        self.int8_activations, self.method = twin.int8_activations, twin.method
        self.layout = _PACKINGS[twin.packing.bits]
        self.stored_columns, self.block = self.padded_columns, self.group_size
        scale_dtype = torch.float32 if multiplied else torch.float16
        if multiplied and self.groups > 1:
            self.stored_columns = self.columns + -self.columns % _BLOCK_MULTIPLE
            self.block, scale_dtype = math.gcd(self.group_size, self.stored_columns), torch.bfloat16
        self.words = weight(self.rows, self.stored_columns // self.layout.planes, dtype=self.layout.word)
        self.scales = weight(self.rows, self.stored_columns // self.block, dtype=scale_dtype)

    def store(self, quantized: Quantized) -> dict[str, Tensor]:
        groups = torch.arange(0, self.stored_columns, self.block) // self.group_size
        return {
            "words": self.layout.pack(quantized.codes.flatten(1)[:, : self.stored_columns]),
            "scales": quantized.scales[:, groups, 0].to(self.scales.dtype),
        }

    def dense(self, rows: Tensor | slice = slice(None)) -> Tensor:
        codes = self.words[rows]
        if self.layout.planes > 1:
            codes = F.embedding(codes.long(), _CODES_OF_BYTE)
        blocks = codes.float().view(codes.shape[0], self.scales.shape[1], self.block)
        return torch.flatten(blocks * self.scales[rows].float()[..., None], 1)[:, : self.columns]


# [256, 2]. Looking codes up needs only the kernels that every build of ExecuTorch has.
_CODES_OF_BYTE = _PACKINGS[4].unpack(torch.arange(256)[:, None]).float()


@dataclass(frozen=True)
class _XnnpackPlan(Plan):
    def _matrix(self, name: str, rows: int, columns: int) -> Matrix:
        twin = super()._matrix(name, rows, columns)
        if not isinstance(twin, IntegerMatrix):
            return twin
        return XnnpackMatrix(twin, multiplied=name != "embedding" or self.config.tied_head)


def xnnpack_plan(plan: Plan) -> Plan:
    """Refuses what the recipe alone did not show."""
    for scheme in plan.kept.values():
        require_product(scheme, "this checkpoint's own 4-bit values, which have zero points")
    if plan.config.tied_head:
        require_product(plan.scheme("embedding"), "this model's head, which is tied to an embedding")
    return _XnnpackPlan(**vars(plan))
