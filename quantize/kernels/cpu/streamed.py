"""Products with a few tokens, which wait for memory: each weight is read once, as it is stored.

A matrix is cut into bands of rows, and Inductor fuses the sums of all bands and tokens into one loop.
That gives independent accumulators, and several streams, which a core reads faster than one.
"""

import math

import torch
from torch import Tensor

from torchchat.models.materialize import materialize
from torchchat.models.matrix import Matrix
from torchchat.quantize.formats import FloatMatrix, IntegerMatrix
from torchchat.quantize.interleaved import InterleavedMatrix
from torchchat.quantize.kernels.cpu.fixed_point import dot, length, pad_to, step_for, to_int16

# Codes reach -8, and rounding adds up to a half for each of a run's columns: 8 * (4030 + 128 / 2) < 2^15.
_RUN_MAGNITUDE = 4030


def multiply(x: Tensor, matrix: Matrix, count: int) -> Tensor:
    """`[at most count, columns]` to `[as many, rows]`."""
    bands = 4 if count == 1 else 2
    if isinstance(matrix, InterleavedMatrix):
        y = _int4(pad_to(x, count, matrix.padded_columns), matrix, bands)
    elif isinstance(matrix, IntegerMatrix):
        y = _int8(pad_to(x, count, matrix.padded_columns), matrix, bands)
    else:
        assert isinstance(matrix, FloatMatrix)
        y = _floats(pad_to(x, count, matrix.columns), matrix.values, bands)
    return y.narrow(0, 0, x.shape[0])


def _cut(stored: Tensor, bands: int) -> tuple[Tensor, ...]:
    return stored.chunk(math.gcd(len(stored), bands))


def _join(sums: list[Tensor], count: int) -> Tensor:
    """Each token's bands, in order, to `[count, all rows, ...]`."""
    return torch.unflatten(torch.cat(sums), 0, (count, -1))


def _floats(x: Tensor, values: Tensor, bands: int) -> Tensor:
    if values.dtype != torch.bfloat16 or values.shape[1] % 2:
        return _join(
            [(band * token).sum(-1) for token in materialize(x) for band in _cut(values, bands)], len(x)
        )
    # A bfloat16 is the top of a float32, so a shift and a mask widen two neighbours with no shuffle.
    widened = [
        ((pairs << 16).view(torch.float32), (pairs & -0x10000).view(torch.float32))
        for pairs in _cut(values.view(torch.int32), bands)
    ]
    tokens = materialize(x.unflatten(1, (-1, 2)).mT)  # [count, 2, columns / 2]
    return _join(
        [(even * token[0] + odd * token[1]).sum(-1) for token in tokens for even, odd in widened], len(x)
    )


def _int8(x: Tensor, matrix: IntegerMatrix, bands: int) -> Tensor:
    step = step_for(length(x))
    tokens = to_int16(x, step).unflatten(1, (matrix.groups, -1))
    codes = matrix.words.unflatten(1, (matrix.groups, -1))
    sums = _join([dot(band, token) for token in tokens for band in _cut(codes, bands)], len(x))
    return (sums * matrix.scales.float()).sum(-1) * step


def _int4(x: Tensor, matrix: InterleavedMatrix, bands: int) -> Tensor:
    """Sums each run of columns (a packing block) in int16, for a tile's rows at once, then scales the sums.

    With s[p] = word >> 4p, field p is s[p] - 16 s[p + 1]. So the fields' products with x add up to the sum of
    s[p] * (x[p] - 16 x[p - 1]), which needs no masks. It wraps around on the way, but ends in range.
    """
    count, words_in_run = len(x), matrix.packing.block // 4
    runs = x.unflatten(1, (-1, matrix.packing.block))
    step = materialize(step_for(runs.abs().sum(-1, keepdim=True), _RUN_MAGNITUDE))  # [count, runs, 1]
    planes = materialize((runs / step).round()).unflatten(2, (4, words_in_run))
    factors = materialize(
        (planes - 16 * torch.nn.functional.pad(planes[:, :, :3], (0, 0, 1, 0))).int().short()
    )
    excess = materialize(8 * planes[:, :, :3].sum((2, 3))[..., None].int())  # of the unsigned fields

    sums = []
    for token in range(count):
        for band in _cut(matrix.words.unflatten(1, (-1, words_in_run)), bands):  # [tiles, runs, words, lanes]
            terms = band * factors[token, :, 0, :, None]
            for plane in range(1, 4):
                terms = terms + (band >> 4 * plane) * factors[token, :, plane, :, None]
            sums.append((terms.sum(2, dtype=torch.int16) - excess[token]).short().float())

    steps = _join(sums, count)  # [count, tiles, runs, lanes]
    grouped = (matrix.groups, -1)
    steps = steps.unflatten(2, grouped)
    if matrix.zeros is not None:
        totals = materialize(planes.sum((2, 3))).unflatten(1, grouped)
        steps = steps - matrix.zeros[:, :, None].float() * totals[:, None, :, :, None]
    scaled: Tensor = steps * step.unflatten(1, grouped)[:, None] * matrix.scales[:, :, None].float()
    return scaled.sum((2, 3)).flatten(1)[:, : matrix.rows]
