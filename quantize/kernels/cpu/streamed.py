"""Products with a few tokens, which wait for memory: each weight is read once, as it is stored.

A matrix is cut into bands of rows, and Inductor fuses the sums of all bands and tokens into one loop.
That gives independent accumulators, and several streams, which a core reads faster than one.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from torchchat.models.compiling.materialize import materialize
from torchchat.models.compiling.splitting import equal_parts
from torchchat.models.matrix import Matrix
from torchchat.quantize.formats import IntegerMatrix
from torchchat.quantize.formats.interleaved import InterleavedMatrix
from torchchat.quantize.kernels.cpu.fixed_point import dot, length, pad_to, spaced, step_for

_MOST_BANDS, _TILE_TOKENS, _ACCUMULATORS = 4, 4, 8
# Codes reach -8, and rounding adds up to a half for each of a run's columns: 8 * (4030 + 128 / 2) < 2^15.
_RUN_MAGNITUDE = 4030


def multiply(x: Tensor, matrix: Matrix, count: int, precise: bool) -> Tensor:
    """`[at most count, columns]` to `[as many, rows]`."""
    if isinstance(matrix, IntegerMatrix):
        padded = pad_to(x, count, matrix.padded_columns)
        y = (
            _int4(padded, matrix, precise)
            if isinstance(matrix, InterleavedMatrix)
            else _int8(padded, matrix, precise)
        )
        if precise:
            y = y[:count] + y[count:]
    else:
        y = _floats(pad_to(x, count, matrix.columns), matrix.dense())
    return y.narrow(0, 0, x.shape[0])


def _round(x: Tensor, step_of: Callable[[Tensor], Tensor], precise: bool) -> tuple[Tensor, Tensor]:
    """Whole numbers, and their steps. If `precise`, what rounding left over follows as more tokens."""
    step = materialize(step_of(x))
    whole = materialize((x / step).round())
    if not precise:
        return whole, step
    rest, finer = _round(x - whole * step, step_of, precise=False)
    return torch.cat([whole, rest]), torch.cat([step, finer])


def _in_tiles(stored: Tensor, tokens: Tensor, product: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """`product` of each token with each row: `[count, rows, ...]`.

    A tile is up to four tokens by as many bands as leave it 8 accumulators. Further tokens follow on the
    same rows, which are in the cache by then. Where the bands do not divide the rows, the last overlaps.
    """
    rows, together = len(stored), min(len(tokens), _TILE_TOKENS)
    height = -(-rows // min(_MOST_BANDS, _ACCUMULATORS // together))
    starts = [min(start, rows - height) for start in range(0, rows, height)]
    bands = [stored[start : start + height, None] for start in starts]
    members = tokens.unflatten(0, (-1, together)).unbind(1)
    # A band at a time, so that only its widened weights need registers.
    by_band = [[product(band, token) for token in members] for band in bands]
    sums = materialize(torch.cat([each for by_token in zip(*by_band, strict=True) for each in by_token]))
    # [together, bands * height, turns, ...] to [turns * together, bands * height, ...]
    ordered: Tensor = sums.unflatten(0, (together, -1)).movedim(2, 0).flatten(0, 1)
    whole = (len(bands) - 1) * height
    if whole + height == rows:
        return ordered
    return torch.cat([ordered[:, :whole], ordered[:, whole - rows :]], dim=1)


def _floats(x: Tensor, values: Tensor) -> Tensor:
    if values.dtype != torch.bfloat16 or values.shape[1] % 2:
        return _in_tiles(values, spaced(x), lambda band, token: (band * token).sum(-1))

    # A bfloat16 is the top of a float32, so a shift and a mask widen two neighbours with no shuffle.
    def product(pairs: Tensor, token: Tensor) -> Tensor:
        even, odd = (pairs << 16).view(torch.float32), (pairs & -0x10000).view(torch.float32)
        return (even * token[:, 0] + odd * token[:, 1]).sum(-1)

    return _in_tiles(values.view(torch.int32), spaced(x.unflatten(1, (-1, 2)).mT), product)


def _int8(x: Tensor, matrix: IntegerMatrix, precise: bool) -> Tensor:
    whole, step = _round(x, lambda rows: step_for(length(rows)), precise)
    words, tokens = (each.unflatten(1, (matrix.groups, -1)) for each in (matrix.words, spaced(whole.short())))
    return (_in_tiles(words, tokens, dot) * matrix.scales.float()).sum(-1) * step


def _int4(x: Tensor, matrix: InterleavedMatrix, precise: bool) -> Tensor:
    """Sums each run of columns (a packing block) in int16, for a tile's rows at once, then scales the sums.

    With s[p] = word >> 4p, field p is s[p] - 16 s[p + 1]. So the fields' products with x add up to the sum of
    s[p] * (x[p] - 16 x[p - 1]), which needs no masks. It wraps around on the way, but ends in range.
    """
    runs = x.unflatten(1, (-1, matrix.packing.block))
    whole, step = _round(runs, lambda run: step_for(run.abs().sum(-1, keepdim=True), _RUN_MAGNITUDE), precise)
    count, planes = len(whole), whole.unflatten(2, (4, -1))  # [count, runs, 4, words]
    factors = materialize((planes - 16 * F.pad(planes[:, :, :3], (0, 0, 1, 0))).int().short())[..., None]
    excess = materialize(8 * planes[:, :, :3].sum((2, 3)).int())[..., None]  # the low fields hold code + 8

    bands = equal_parts(len(matrix.words), min(_MOST_BANDS, max(1, _ACCUMULATORS // count)))
    sums = []
    for token in range(count):
        for band in matrix.words.unflatten(1, (runs.shape[1], -1)).chunk(bands):
            terms = band * factors[token, :, 0]  # [tiles, runs, words, lanes]
            for plane in range(1, 4):
                terms = terms + (band >> 4 * plane) * factors[token, :, plane]
            sums.append((terms.sum(2, dtype=torch.int16) - excess[token]).short().float())

    # Tiles stay outermost, so that each thread scales the sums that it made.
    grouped = (matrix.groups, -1)

    def by_tile(stored: Tensor) -> Tensor:
        return torch.unflatten(stored, 0, (bands, -1)).transpose(0, 1)[:, None, :, :, None].float()

    totals = torch.stack(sums, dim=1).unflatten(1, (count, bands)).unflatten(3, grouped)
    if matrix.zeros is not None:  # totals are [tiles, count, bands, groups, runs, lanes]
        run_sums = materialize(whole.sum(2, keepdim=True)).unflatten(1, grouped)
        totals = totals - by_tile(matrix.zeros) * run_sums[:, None]
    scaled = materialize((totals * step.unflatten(1, grouped)[:, None] * by_tile(matrix.scales)).sum((3, 4)))
    return materialize(scaled.permute(1, 2, 0, 3)).flatten(1)[:, : matrix.rows]
