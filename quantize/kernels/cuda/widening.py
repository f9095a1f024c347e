"""A packed matrix written out as floats, for cuBLAS to multiply a long prompt by."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchchat.models.compiling.launching import launchable
from torchchat.quantize.formats import IntegerMatrix
from torchchat.quantize.kernels.cuda.stored import stored_arguments

_WIDENED_ROWS, _WIDENED_SEGMENTS = 32, 2


def widen(matrix: IntegerMatrix, dtype: torch.dtype) -> Tensor:
    dense = matrix.words.new_empty(matrix.rows, matrix.columns, dtype=dtype)
    rows, segments = _WIDENED_ROWS, _WIDENED_SEGMENTS
    grid = (triton.cdiv(matrix.columns, segments * matrix.packing.block), triton.cdiv(matrix.rows, rows), 1)
    launchable(widen_matrix)[grid](dense, **stored_arguments(matrix), TILE_ROWS=rows, SEGMENTS=segments)
    return dense


@triton.jit
def _segment(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row: tl.tensor,
    segment: tl.tensor,
    PADDED: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    ASYMMETRIC: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The float32 weights in 32 words of those rows: `[rows, 32]` for each plane."""
    PLANES: tl.constexpr = 16 // BITS
    SIGN: tl.constexpr = 1 << BITS - 1
    segment = tl.minimum(segment, PADDED // PLANES // 32 - 1)
    packed = tl.load(words + row[:, None] * (PADDED // PLANES) + segment * 32 + tl.arange(0, 32)[None, :])
    packed = packed.to(tl.uint16, bitcast=True).to(tl.int32)
    planes = ()
    for plane in tl.static_range(PLANES):
        if plane * 32 % GROUP == 0 or GROUP % 32 != 0 or GROUP % (32 * PLANES) != 0:
            column = (segment * PLANES + plane) * 32
            if GROUP % 32 != 0:
                column += tl.arange(0, 32)[None, :]
            group = row[:, None] * (PADDED // GROUP) + column // GROUP
            scale = tl.load(scales + group).to(tl.float32)
            zero = tl.load(zeros + group).to(tl.float32) if ASYMMETRIC else 0.0
        # A field in the mantissa of 2**23 is a float, without the slow conversion instruction.
        offset = (packed >> plane * BITS & 2 * SIGN - 1) | 0x4B000000
        planes += ((offset.to(tl.float32, bitcast=True) - (2.0**23 + SIGN)) * scale - zero * scale,)
    return planes


@triton.jit
def widen_matrix(
    dense: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PADDED: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    ASYMMETRIC: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    SEGMENTS: tl.constexpr,
) -> None:
    row = tl.minimum(tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS), ROWS - 1).to(tl.int64)
    first = tl.program_id(0) * SEGMENTS
    planes = ()
    for index in tl.static_range(SEGMENTS):
        planes += _segment(words, scales, zeros, row, first + index, PADDED, BITS, GROUP, ASYMMETRIC)
    for index in tl.static_range(len(planes)):
        column = (first * (16 // BITS) + index) * 32 + tl.arange(0, 32)[None, :]
        tl.store(dense + row[:, None] * COLUMNS + column, planes[index], column < COLUMNS)
