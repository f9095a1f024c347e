"""Several tokens times a packed matrix: its codes become floats, in registers or in memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchchat.models.compiling.launching import launchable, pipeline_stages
from torchchat.quantize.formats import IntegerMatrix
from torchchat.quantize.kernels.cuda.stored import stored_arguments

_WIDENED_ROWS, _WIDENED_SEGMENTS = 32, 2
_PRODUCT_ROWS = 128
_PRODUCT_PROGRAMS = 264  # two for each multiprocessor of an H100


def widen(matrix: IntegerMatrix, dtype: torch.dtype) -> Tensor:
    dense = matrix.words.new_empty(matrix.rows, matrix.columns, dtype=dtype)
    rows, segments = _WIDENED_ROWS, _WIDENED_SEGMENTS
    grid = (triton.cdiv(matrix.columns, segments * matrix.packing.block), triton.cdiv(matrix.rows, rows), 1)
    launchable(widen_matrix)[grid](dense, **stored_arguments(matrix), TILE_ROWS=rows, SEGMENTS=segments)
    return dense


def multiply_packed(x: Tensor, matrix: IntegerMatrix) -> Tensor:
    """float32 `[tokens, rows]`. The columns are split until there are enough programs to fill the GPU."""
    tokens = x.shape[0]
    tiles, steps = triton.cdiv(matrix.rows, _PRODUCT_ROWS), triton.cdiv(matrix.columns, matrix.packing.block)
    steps_each = triton.cdiv(steps, max(1, min(steps, _PRODUCT_PROGRAMS // tiles)))
    partial = x.new_empty(triton.cdiv(steps, steps_each), tokens, matrix.rows, dtype=torch.float32)
    launchable(packed_product)[tiles, partial.shape[0], 1](
        x.contiguous(),
        partial,
        **stored_arguments(matrix),
        TOKENS=tokens,
        TILE_TOKENS=max(16, triton.next_power_of_2(tokens)),
        TILE_ROWS=_PRODUCT_ROWS,
        SEGMENTS=steps_each,
        num_warps=8,
        num_stages=pipeline_stages(x),
    )
    return partial.sum(0)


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


@triton.jit
def packed_product(
    x: tl.tensor,
    partial: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PADDED: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    ASYMMETRIC: tl.constexpr,
    TOKENS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    SEGMENTS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    token = tl.arange(0, TILE_TOKENS)[None, :]
    split = tl.program_id(1)
    total = tl.zeros([TILE_ROWS, TILE_TOKENS], tl.float32)
    for segment in range(split * SEGMENTS, (split + 1) * SEGMENTS):
        planes = _segment(
            words, scales, zeros, tl.minimum(row, ROWS - 1), segment, PADDED, BITS, GROUP, ASYMMETRIC
        )
        for plane in tl.static_range(len(planes)):
            column = (segment * len(planes) + plane) * 32 + tl.arange(0, 32)[:, None]
            inputs = tl.load(x + token * COLUMNS + column, (token < TOKENS) & (column < COLUMNS), 0.0)
            total = tl.dot(planes[plane].to(inputs.dtype), inputs, total)
    tl.store(
        partial + (split * TOKENS + token) * ROWS + row[:, None],
        total,
        (token < TOKENS) & (row[:, None] < ROWS),
    )
