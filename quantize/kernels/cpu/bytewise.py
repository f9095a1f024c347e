"""Products with many tokens on a CPU with VNNI, whose int8 arithmetic is four times as fast as float32's.

Activations have outliers, so one int8 for each of them is not accurate enough.
"""

import math

import torch
from torch import Tensor

from torchchat.models.compiling.materialize import materialize
from torchchat.quantize.formats import IntegerMatrix
from torchchat.quantize.formats.interleaved import InterleavedMatrix
from torchchat.quantize.kernels.cpu.fixed_point import LARGEST_BYTE, pad_to, step_for
from torchchat.quantize.kernels.cpu.widening import as_byte_columns, pieces

_TOKEN_MULTIPLE = 8  # oneDNN generates code for each shape that it meets
_OUTLIERS = 16  # a vector's lanes, so that finding them takes one pass


def serves(matrix: IntegerMatrix) -> bool:
    """8-bit codes in groups would lose their accuracy under one scale for each row."""
    return isinstance(matrix, InterleavedMatrix) or matrix.groups == 1


def multiply(x: Tensor, matrix: IntegerMatrix) -> Tensor:
    """`[tokens, columns]` to `[tokens, rows]`."""
    count = x.shape[0]
    padded = (count + _TOKEN_MULTIPLE - 1) // _TOKEN_MULTIPLE * _TOKEN_MULTIPLE
    x = materialize(pad_to(x, padded, matrix.padded_columns))
    parts = _int4(x, matrix) if isinstance(matrix, InterleavedMatrix) else _int8(x, matrix)
    return torch.cat(parts, dim=-1).narrow(0, 0, count)[:, : matrix.rows]


def _in_steps(x: Tensor) -> tuple[Tensor, Tensor]:
    step = step_for(x.abs().amax(-1, keepdim=True), LARGEST_BYTE)
    return x * materialize(1 / step), materialize(step)


def _int8(x: Tensor, matrix: IntegerMatrix) -> list[Tensor]:
    """Each token is two rows of int8: its rounded value, and what rounding left over."""
    steps, step = _in_steps(x)
    finer = 2 * LARGEST_BYTE
    halves = [steps.round(), ((steps - steps.round()) * finer).round()]
    tokens = torch.cat([half.to(torch.int8) for half in halves], dim=1).view(-1, x.shape[1])
    parts = []
    for rows in pieces(matrix, 1):
        whole, rest = torch._int_mm(tokens, matrix.words[rows].T).unflatten(0, (-1, 2)).float().unbind(1)
        parts.append((whole + rest * (1 / finer)) * step * materialize(matrix.scales[rows, 0].float()))
    return parts


def _int4(x: Tensor, matrix: InterleavedMatrix) -> list[Tensor]:
    """Each token is one row of int8, but for its outliers, which are multiplied in float32."""
    lanes = math.gcd(x.shape[1], _OUTLIERS)
    runs = x.unflatten(1, (-1, lanes))
    places = torch.arange(runs.shape[1], dtype=torch.int32)[:, None]
    mask = 2 ** len(places).bit_length() - 1
    # Magnitudes compare as integers, so a place can ride in their low bits. That is faster than argmax.
    largest = materialize((runs.abs().view(torch.int32) & ~mask | places).amax(1) & mask)
    columns = materialize(largest * lanes + torch.arange(lanes))
    outliers = materialize(x.gather(1, columns))
    steps, step = _in_steps(materialize(runs.where(places != largest[:, None], 0)).flatten(1))
    tokens = steps.round().to(torch.int8)
    parts = []
    for rows in pieces(matrix, 1):
        weights, row_steps = as_byte_columns(matrix, rows)
        sums = torch._int_mm(tokens, weights) * step
        for lane in range(lanes):
            sums = sums + outliers[:, lane, None] * torch.ops.aten._unsafe_index(weights, [columns[:, lane]])
        parts.append(sums * row_steps)
    return parts
