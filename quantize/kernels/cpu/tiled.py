"""Products with many tokens, which wait for arithmetic: `[tokens, columns]` to `[tokens, rows]`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchchat.models.compiling.materialize import materialize
from torchchat.models.compiling.splitting import equal_parts
from torchchat.models.matrix import Matrix
from torchchat.quantize.formats import FloatMatrix, IntegerMatrix
from torchchat.quantize.kernels.cpu.fixed_point import (
    dot,
    length,
    pad_to,
    spaced,
    step_for,
    to_int16,
    to_int16_pairs,
)
from torchchat.quantize.kernels.cpu.widening import as_floats, as_integers, pieces

_TILE_ROWS, _TILE_TOKENS = 4, 3  # 12 accumulators and their operands fit AVX2's 16 registers
_PANEL_BYTES = 1 << 17  # rows that stay in the L2 cache while all tokens pass


def multiply_floats(x: Tensor, matrix: Matrix) -> Tensor:
    if isinstance(matrix, FloatMatrix) and matrix.values.dtype == torch.float32:
        return F.linear(x, matrix.values)
    parts = [F.linear(x, as_floats(matrix, rows)[:, : matrix.columns]) for rows in pieces(matrix, 4)]
    return torch.cat(parts, dim=-1)[:, : matrix.rows]


def multiply_integers(x: Tensor, matrix: Matrix) -> Tensor:
    count = x.shape[0]
    tiles = (count + _TILE_TOKENS - 1) // _TILE_TOKENS
    if isinstance(matrix, IntegerMatrix):
        columns, convert = matrix.padded_columns, to_int16
    else:
        columns, convert = matrix.columns + matrix.columns % 2, to_int16_pairs
    x = materialize(pad_to(x, tiles * _TILE_TOKENS, columns))
    step = step_for(length(x))
    tokens = convert(x, step, spaced).unflatten(0, (tiles, _TILE_TOKENS))
    parts = [_products(tokens, step, *as_integers(matrix, rows)) for rows in pieces(matrix, 2)]
    return torch.cat(parts, dim=-1).narrow(0, 0, count)[:, : matrix.rows]


def _products(tokens: Tensor, token_steps: Tensor, weights: Tensor, row_steps: Tensor) -> Tensor:
    """`[tiles, tile's tokens, columns]` by `[rows, columns]`.

    Inductor fuses the sums into one loop nest: panels, token tiles, a panel's rows, columns.
    """
    bands = equal_parts(len(weights), _TILE_ROWS)
    fitting = max(1, _PANEL_BYTES // (bands * weights.shape[1] * weights.itemsize))
    height = equal_parts(len(weights) // bands, min(16, 1 << fitting.bit_length() - 1))
    panels = weights.unflatten(0, (-1, 1, bands, height)).unbind(2)
    sums = [dot(rows, token[:, None]) for token in tokens.unbind(1) for rows in panels]
    ordered = torch.cat(sums, dim=2).unflatten(2, (_TILE_TOKENS, -1)).permute(1, 2, 0, 3)
    scaled = ordered * token_steps.view(-1, _TILE_TOKENS, 1, 1) * row_steps.view(-1, bands * height)
    return materialize(scaled).view(-1, len(weights))
