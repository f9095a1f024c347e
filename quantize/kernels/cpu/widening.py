"""Turns some rows of a stored matrix into a short-lived operand for a prompt's product."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torchchat.models.compiling.materialize import materialize
from torchchat.models.matrix import Matrix
from torchchat.quantize.formats import IntegerMatrix
from torchchat.quantize.formats.interleaved import LANES, SIGN_BIT, InterleavedMatrix
from torchchat.quantize.kernels.cpu.fixed_point import (
    LARGEST_BYTE,
    length,
    step_for,
    to_int16,
    to_int16_pairs,
)

_PIECE_BYTES = 1 << 24  # malloc would map a much larger buffer afresh each time
_MOST_PIECES = 16  # each costs compile time
# Times a token's length, this stays below 2^31. It is spread over a group at least, so elements fit too.
_GROUPED_LENGTH = 60000


def pieces(matrix: Matrix, itemsize: int) -> list[slice]:
    """The runs of rows that are widened at once."""
    count = min(math.ceil(matrix.rows * matrix.columns * itemsize / _PIECE_BYTES), _MOST_PIECES)
    size = 4 * LANES * math.ceil(matrix.rows / count / (4 * LANES))
    return [slice(first, first + size) for first in range(0, matrix.rows, size)]


def as_floats(matrix: Matrix, rows: slice) -> Tensor:
    """The exact values, with the matrix's padding."""
    if isinstance(matrix, InterleavedMatrix):
        scales, zeros = _int4_groups(matrix, rows)
        return _int4_values(matrix, rows, scales, scales * (zeros + 8))
    if isinstance(matrix, IntegerMatrix):
        # By way of int16, which leaves the loop to the compiler: Inductor's vector load of int8 stalls.
        codes = matrix.words[rows].short().unflatten(1, (matrix.groups, -1))
        return torch.flatten(codes * materialize(matrix.scales[rows].float())[..., None], 1)
    return matrix.dense(rows).float()


def as_integers(matrix: Matrix, rows: slice) -> tuple[Tensor, Tensor]:
    """int16 values, and each row's step. Floats come in the order of `to_int16_pairs`."""
    if isinstance(matrix, InterleavedMatrix):
        scales, zeros = _int4_groups(matrix, rows)
        bound = ((scales * (zeros.abs() + 8)).square().sum(1, keepdim=True) * matrix.group_size).sqrt()
        step = materialize(step_for(bound, _GROUPED_LENGTH))
        factors = materialize((scales / step).round())
        offsets = materialize((factors * (zeros + 8)).round())
        return _int4_values(matrix, rows, factors.int().short(), offsets.int().short()), step
    if isinstance(matrix, IntegerMatrix):
        codes, scales = matrix.words[rows], materialize(matrix.scales[rows].float())
        if matrix.groups == 1:
            return materialize(codes.short()), scales
        step = step_for(length(scales) * (128 * math.sqrt(matrix.group_size)))  # as if every code were -128
        return to_int16(codes.unflatten(1, (matrix.groups, -1)), (step / scales)[..., None]).flatten(1), step
    values = F.pad(matrix.dense(rows), (0, matrix.columns % 2))
    step = step_for(length(values))
    return to_int16_pairs(values, step), step


def as_bfloat16_columns(matrix: InterleavedMatrix, rows: slice) -> Tensor:
    """`[columns, rows]`, rounded by hand: Inductor's scalar conversion would keep the loop scalar."""
    scales, zeros = _groups_across_rows(matrix, rows)
    offsets = materialize(scales * (zeros + 8))
    values = (field * scales - offsets for field in _fields_across_rows(matrix, rows))
    planes = [(each.view(torch.int32) + 0x8000 >> 16).short() for each in values]
    return torch.cat(planes, dim=2).flatten(0, 3).view(torch.bfloat16)


def as_byte_columns(matrix: InterleavedMatrix, rows: slice) -> tuple[Tensor, Tensor]:
    """int8 values `[columns, rows]`, and each row's step. They are worked out in int16, to 1/256 of it."""
    scales, zeros = _groups_across_rows(matrix, rows)
    step = materialize(step_for((scales.abs() * ((zeros + 0.5).abs() + 7.5)).amax(0), LARGEST_BYTE))
    exact = scales * materialize(256 / step)
    factors = materialize(exact.round().int().short())
    # The middle of a group's fields is exact, and 128 makes the shift round to the nearest.
    offsets = materialize((exact * (zeros + 0.5) + exact.round() * 7.5 - 128).round().int().short())
    planes = [(field * factors - offsets >> 8).to(torch.int8) for field in _fields_across_rows(matrix, rows)]
    return torch.cat(planes, dim=2).flatten(0, 3), step.flatten()


def _groups_across_rows(matrix: InterleavedMatrix, rows: slice) -> list[Tensor]:
    """Scales and zeros, `[groups, 1, 1, 1, rows]`."""
    both = _int4_groups(matrix, rows)
    return [materialize(each.transpose(0, 1)).view(matrix.groups, 1, 1, 1, -1) for each in both]


def _fields_across_rows(matrix: InterleavedMatrix, rows: slice) -> list[Tensor]:
    """Each of a word's four codes plus 8, `[groups, a group's blocks, 1, a block's words, rows]`."""
    words = materialize(_tiles(matrix.words, rows).transpose(0, 1) ^ SIGN_BIT).flatten(1)
    words = words.view(matrix.groups, -1, 1, matrix.packing.block // 4, words.shape[1])
    return [words >> 4 * plane & 15 for plane in range(4)]


def _tiles(stored: Tensor, rows: slice) -> Tensor:
    return stored[rows.start // LANES : rows.stop // LANES]


def _int4_groups(matrix: InterleavedMatrix, rows: slice) -> tuple[Tensor, Tensor]:
    """Scales and zeros, `[tiles, groups, lanes]`."""
    scales = _tiles(matrix.scales, rows).float()
    return scales, torch.zeros_like(scales) if matrix.zeros is None else _tiles(matrix.zeros, rows).float()


def _int4_values(matrix: InterleavedMatrix, rows: slice, factors: Tensor, offsets: Tensor) -> Tensor:
    """`field * factor - offset`. Words are put in row order first, while they are small."""
    block = matrix.packing.block
    words = materialize(_tiles(matrix.words, rows).mT ^ SIGN_BIT)
    words = words.view(-1, matrix.groups, matrix.group_size // block, 1, block // 4)
    factors, offsets = (materialize(each.mT).view(-1, matrix.groups, 1, 1, 1) for each in (factors, offsets))
    return torch.cat([(words >> 4 * plane & 15) * factors - offsets for plane in range(4)], dim=3).flatten(1)
