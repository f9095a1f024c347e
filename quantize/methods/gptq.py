"""GPTQ: rounds a matrix a column at a time, and lets the later columns make up for each error.

With the inputs' Hessian as U Uᵀ, U upper triangular, errors e cost |e U|². Column k of e U holds only the
first k errors, so each column is rounded to bring its own term nearest to zero.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchchat.models.errors import TorchchatError
from torchchat.quantize.formats import IntegerMatrix
from torchchat.quantize.methods.rounding import Grid, Quantized, code_range

_BLOCK = 128  # columns whose errors reach the later ones in one product
_PANEL = 512  # rows of the Hessian in one product, which stops at the diagonal


class Hessian:
    """Of inputs `[tokens, columns]`. Columns of large inputs come first, while most others can still help."""

    def __init__(self, x: Tensor, damping: float | None) -> None:
        tokens, columns = x.shape
        energy = torch.linalg.vector_norm(x, dim=0).square()
        self.order = energy.argsort(descending=True, stable=True)
        products = x.new_empty(columns, columns)
        for first in range(0, columns, _PANEL):
            last = first + _PANEL
            products[first:last, :last] = x[:, first:last].T @ x[:, :last]
            products[:first, first:last] = products[first:last, :first].T
        # Each column is damped by a share of its own energy, since a few outliers dwarf the mean.
        # The fewer the tokens, the more of what they show about pairs of columns is chance.
        damping = 0.4 + 0.7 * columns / tokens if damping is None else damping
        products.diagonal().add_(damping * energy + 0.01 * energy.median() + 1e-20)
        ascending = self.order.flip(0)
        products = products[ascending[:, None], ascending]
        products, failed = torch.linalg.cholesky_ex(products)
        if failed or not products.diagonal().isfinite().all():
            raise TorchchatError(
                "GPTQ cannot use this model's activations, which are infinite or too alike. Check that the "
                'model runs unquantized, and raise the calibration\'s "damping" if you have set it.'
            )
        self.factor: Tensor = products.flip(0, 1)


def round_compensating(matrix: IntegerMatrix, values: Tensor, grid: Grid, hessian: Hessian) -> Quantized:
    """Codes on `grid` for float32 `[any rows, columns]`."""
    order, factor = hessian.order, hessian.factor
    lowest, highest = code_range(matrix.packing.bits)
    # From here on a matrix's column is a contiguous row, and they lie in the order of rounding.
    exact = values.T[order]
    group_scales = grid.scales[..., 0].T.float()
    group_zeros = torch.zeros_like(group_scales) if grid.zeros is None else grid.zeros[..., 0].T.float()
    errors, codes = torch.empty_like(exact), torch.empty_like(exact, dtype=torch.int8)
    for first in range(0, matrix.columns, _BLOCK):
        block = slice(first, first + _BLOCK)
        scales, zeros = (each[order[block] // matrix.group_size] for each in (group_scales, group_zeros))
        diagonal = factor.diagonal()[block, None]
        owed = factor[:first, block].T @ errors[:first] / diagonal
        steps = (exact[block] + owed) / scales + zeros
        feedback = (factor[block, block].T / diagonal).contiguous()
        offsets, own = exact[block] + zeros * scales, errors[block]
        for index, (step, scale, offset, error) in enumerate(zip(steps, scales, offsets, own, strict=True)):
            step.addcdiv_(feedback[index, :index] @ own[:index], scale).round_().clamp_(lowest, highest)
            torch.addcmul(offset, step, scale, value=-1, out=error)
        codes[order[block]] = steps.to(torch.int8)
    padded = F.pad(codes.T.contiguous(), (0, matrix.padded_columns - matrix.columns))
    return Quantized(padded.unflatten(1, (matrix.groups, -1)), *grid)
