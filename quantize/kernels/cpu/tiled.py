"""Products with many tokens, which wait for arithmetic: 16-bit integers in small register tiles."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchchat.models.materialize import materialize
from torchchat.models.matrix import Matrix
from torchchat.quantize.formats import FloatMatrix, IntegerMatrix
from torchchat.quantize.interleaved import LANES, SIGN_BIT, InterleavedMatrix
from torchchat.quantize.kernels.cpu.fixed_point import dot, length, pad_to, step_for, to_int16, to_int16_pairs

_TILE_ROWS, _TILE_TOKENS = 2, 4  # 8 accumulators and their operands fit AVX2's 16 registers
_PANEL_BYTES = 1 << 17  # rows that stay in the L2 cache while all tokens pass
_PIECE_VALUES = 1 << 23  # widened at once: malloc would map a larger buffer afresh each time
_MOST_PIECES = 16  # each costs compile time


def multiply(x: Tensor, matrix: Matrix) -> Tensor:
    """`[tokens, columns]` to `[tokens, rows]`."""
    if isinstance(matrix, FloatMatrix) and matrix.values.dtype == torch.float32:
        return F.linear(x, matrix.values)
    count: Any = x.shape[0]
    tiles = (count + _TILE_TOKENS - 1) // _TILE_TOKENS
    columns = (
        matrix.padded_columns if isinstance(matrix, IntegerMatrix) else matrix.columns + matrix.columns % 2
    )
    x = materialize(pad_to(x, tiles * _TILE_TOKENS, columns))
    step = step_for(length(x))
    tokens = (to_int16 if isinstance(matrix, IntegerMatrix) else to_int16_pairs)(x, step)
    tokens = tokens.view(tiles, _TILE_TOKENS, columns)
    parts = []
    for rows in _pieces(matrix):
        weights, row_steps = _fixed_point(matrix, rows)
        parts.append(_products(tokens, weights, step, row_steps))
    return torch.cat(parts, dim=-1).narrow(0, 0, count)[:, : matrix.rows]


def _pieces(matrix: Matrix) -> list[slice]:
    count = min(math.ceil(matrix.rows * matrix.columns / _PIECE_VALUES), _MOST_PIECES)
    size = 64 * math.ceil(matrix.rows / count / 64)
    return [slice(first, first + size) for first in range(0, matrix.rows, size)]


def _fixed_point(matrix: Matrix, rows: slice) -> tuple[Tensor, Tensor]:
    """Those rows as integers, and the step of each, `[rows, 1]`."""
    if isinstance(matrix, InterleavedMatrix):
        return _widen_int4(matrix, slice(rows.start // LANES, rows.stop // LANES))
    if isinstance(matrix, FloatMatrix):
        values = F.pad(matrix.values[rows], (0, matrix.columns % 2))
        step = step_for(length(values))
        return to_int16_pairs(values, step), step
    assert isinstance(matrix, IntegerMatrix)
    codes, scales = matrix.words[rows], materialize(matrix.scales[rows].float())
    if matrix.groups == 1:
        return materialize(codes.short()), scales
    step = step_for(length(scales) * (128 * math.sqrt(matrix.group_size)))  # as if every code were -128
    return to_int16(codes.unflatten(1, (matrix.groups, -1)), (step / scales)[..., None]).flatten(1), step


def _widen_int4(matrix: InterleavedMatrix, tiles: slice) -> tuple[Tensor, Tensor]:
    """Each group's scale and offset become whole steps, so that a weight takes one multiply-and-add."""
    scales = matrix.scales[tiles].float()  # [tiles, groups, lanes]
    zeros = torch.zeros_like(scales) if matrix.zeros is None else matrix.zeros[tiles].float()
    largest = scales * (zeros.abs() + 8)
    step = materialize(step_for((largest.square().sum(1, keepdim=True) * matrix.group_size).sqrt()))
    factors = materialize(scales / step).round()
    offsets = materialize((factors * (zeros + 8)).round())

    def by_row(grouped: Tensor) -> Tensor:
        return materialize(grouped.mT.int().short()).flatten(0, 1)[..., None, None, None]

    words = materialize(matrix.words[tiles].mT ^ SIGN_BIT).view(
        -1, matrix.groups, matrix.group_size // matrix.packing.block, 1, matrix.packing.block // 4
    )
    factor, offset = by_row(factors), by_row(offsets)
    planes = [(words >> 4 * plane & 15) * factor - offset for plane in range(4)]
    return torch.cat(planes, dim=3).flatten(1), step.view(-1, 1)


def _products(tokens: Tensor, weights: Tensor, token_steps: Tensor, row_steps: Tensor) -> Tensor:
    """`[tiles, tile's tokens, columns]` by `[rows, columns]`, to `[tokens, rows]`.

    Inductor fuses the sums into one loop nest: panels, token tiles, a panel's rows, columns.
    """
    bands = math.gcd(len(weights), _TILE_ROWS)
    fitting = max(1, _PANEL_BYTES // (bands * weights.shape[1] * weights.itemsize))
    panel = math.gcd(len(weights) // bands, 16, 1 << fitting.bit_length() - 1)
    panels = weights.unflatten(0, (-1, 1, bands, panel)).unbind(2)
    sums = [
        dot(rows, token[:, None]) for token in tokens.unbind(1) for rows in panels
    ]  # [panels, tiles, panel]
    ordered = torch.cat(sums, dim=2).unflatten(2, (_TILE_TOKENS, -1)).permute(1, 2, 0, 3)
    scaled = ordered * token_steps.view(-1, _TILE_TOKENS, 1, 1) * row_steps.view(-1, bands * panel)
    return materialize(scaled).view(-1, len(weights))
